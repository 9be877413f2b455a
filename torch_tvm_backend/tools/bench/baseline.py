"""Compares a run with an earlier one."""

from torch_tvm_backend.input_errors import InputError
from torch_tvm_backend.tools.bench.ranking import ratio_of_medians
from torch_tvm_backend.tools.bench.results import ContenderResult, Results

_TOLERATED_SLOWDOWN = 1.05


def find_regressions(baseline: Results, results: Results) -> list[str]:
    """Describe each contender that was correct, and is now wrong, crashed or clearly slower on the same model."""
    earlier = {model.name: model for model in baseline.models}
    pairs = [
        (model.name, old, new)
        for model in results.models
        for new in model.contenders
        if model.name in earlier and (old := earlier[model.name].contender(new.name))
    ]
    if not pairs:
        raise InputError(
            "the baseline shares no model and contender with this run; rerun with the baseline's arguments"
        )
    return [f"{name}, {new.name}: {change}" for name, old, new in pairs if (change := _regression(old, new))]


def _regression(old: ContenderResult, new: ContenderResult) -> str | None:
    if old.status != "ok" or not old.round_ms:
        return None
    if new.status != "ok":
        return f"was ok, now {new.status}"
    slowdown = ratio_of_medians(new.round_ms, old.round_ms)
    if slowdown.low > _TOLERATED_SLOWDOWN:
        return f"takes {slowdown.value:.2f}x as long (95% interval {slowdown.low:.2f} to {slowdown.high:.2f})"
    return None
