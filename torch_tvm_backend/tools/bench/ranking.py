"""From the rounds' times to speed-ups: over the best peer, and over an earlier run."""

import math
from collections.abc import Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

from torch_tvm_backend.input_errors import InputError
from torch_tvm_backend.tools.bench.contenders import PEER_BACKENDS
from torch_tvm_backend.tools.bench.results import ContenderResult, ModelResult, Results

MIN_ROUNDS = 4
"""Fewer rounds cannot give a 95% interval."""
_TOLERATED_SLOWDOWN = 1.05


class Ratio(NamedTuple):
    value: float
    low: float
    high: float


def ratio_of_medians(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    """The ratio, with the 95% Mann-Whitney interval, which assumes no distribution and shrugs off an outlier."""
    pairs = sorted(above / below for above in numerators for below in denominators)
    deviation = math.sqrt(len(pairs) * (len(numerators) + len(denominators) + 1) / 12)
    rank = max(1, math.floor(len(pairs) / 2 - 1.96 * deviation + 0.5))
    value = median(numerators) / median(denominators)
    return Ratio(value, min(value, pairs[rank - 1]), max(value, pairs[-rank]))


def rank_contenders(model: ModelResult) -> None:
    """Fill in the medians, the best peer, and each correct contender's speed-up over it."""
    for contender in model.contenders:
        contender.median_ms = median(contender.round_ms) if contender.round_ms else None
    correct = [contender for contender in model.contenders if contender.status == "ok" and contender.round_ms]
    if any(contender.backend in PEER_BACKENDS for contender in model.contenders):
        peers = [contender for contender in correct if contender.backend in PEER_BACKENDS]
    else:
        peers = [contender for contender in correct if contender is model.contenders[0]]
    if not peers:
        return
    best = min(peers, key=lambda peer: median(peer.round_ms))
    model.best_peer = best.name
    for contender in correct:
        ratio = ratio_of_medians(best.round_ms, contender.round_ms)
        contender.speedup = ratio.value
        contender.speedup_interval = None if contender is best else [ratio.low, ratio.high]


def mean_speedup(results: Results, name: str) -> tuple[float | None, int]:
    """A contender's geometric-mean speed-up, and the number of models that it covers."""
    speedups = [entry.speedup for model in results.models if (entry := model.contender(name)) and entry.speedup]
    return geometric_mean(speedups) if speedups else None, len(speedups)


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
