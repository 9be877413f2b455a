"""Advice, each piece with the measurement that justifies it and the time that it could save."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...options import Options
from ..text import count, figure
from .report import BEFORE_GRAPHS, BETWEEN_GRAPHS, COPIES, RUNTIME, WRAPPERS, Explanation, Op

_WORTH_SAYING = 0.05  # of a call
_DOMINANT = 0.3
_LEAST_HOST_US = 50


def advise(facts: Explanation, options: Options, how_to_tune: str) -> list[str]:
    if not facts.graphs:
        return ["Nothing was compiled, so the model ran in PyTorch. TORCH_LOGS=dynamo shows what Dynamo made of it."]
    return [*_against_eager(facts), *_about_graphs(facts, options), *_about_ops(facts, options, how_to_tune)]


def _at_most(facts: Explanation, us: float) -> str:
    return f"up to {figure(us)} µs ({facts.share(us)})"


def _against_eager(facts: Explanation) -> Iterator[str]:
    if facts.eager_us is None or facts.call_us <= (1 + _WORTH_SAYING) * facts.eager_us:
        return
    others = {**facts.overheads, "preparing weights": facts.weights_us}
    name = max(others, key=lambda name: others[name])
    if facts.total_us - facts.weights_us > facts.eager_us and facts.ops:
        slowest = max(facts.ops, key=lambda op: op.total_us)
        cause = f"The ops alone take longer; the slowest is {slowest.summary}, at {figure(slowest.total_us)} µs."
    else:
        cause = f"The largest cost outside the ops is {name}, at {figure(others[name])} µs."
    yield f"This is slower than eager, which would save {figure(facts.call_us - facts.eager_us)} µs. {cause}"


def _about_graphs(facts: Explanation, options: Options) -> Iterator[str]:
    def saving(*names: str) -> str:
        return _at_most(facts, sum(facts.overheads.get(name, 0) for name in names))

    if facts.graph_breaks:
        places = "; ".join(facts.graph_breaks)
        yield f"Without graph breaks, which also end fusion, a call could save {saving(BETWEEN_GRAPHS)}: {places}"
    for refusal in facts.refused_captures:
        yield f"A CUDA graph could save {saving(RUNTIME)} of launching, but was refused: {refusal}"
    if facts.on_gpu and not options.cuda_graphs:
        yield f"With cuda_graphs=False, each kernel is launched by itself. A graph could save {saving(RUNTIME)}."
    elif names := sorted({op.kernel for op in facts.ops if op.outside_cuda_graph}):
        yield f"{', '.join(names)} cannot be captured. In one CUDA graph, a call could save {saving(RUNTIME)}."
    if facts.ops and facts.ops[0].us is None:
        yield "The ops were not timed, because torch.profiler did not see their kernels. Is another profiler running?"
    elif abs(facts.unattributed_us) > max(_DOMINANT * facts.call_us, _LEAST_HOST_US):
        yield (
            f"The parts differ from the whole by {figure(abs(facts.unattributed_us))} µs. Ops are timed one at a time, "
            "by their medians, so that happens when other work keeps interrupting. Try again on an idle machine."
        )
    if facts.overheads.get(COPIES, 0) > 2 * _WORTH_SAYING * facts.call_us:
        yield f"Smaller inputs and outputs, or state that is written in place, could save {saving(COPIES)} of copies."
    fixed = sum(facts.overheads.get(name, 0) for name in (BEFORE_GRAPHS, WRAPPERS, RUNTIME))
    if fixed > max(_DOMINANT * facts.call_us, _LEAST_HOST_US):
        yield (
            "The host is the limit. Guards, wrappers and launches cost the same at any size, so more work in each "
            f"call could save {_at_most(facts, fixed)}."
        )


def _about_ops(facts: Explanation, options: Options, how_to_tune: str) -> Iterator[str]:
    def time_of(ops: Sequence[Op]) -> float:
        return sum(op.total_us for op in ops)

    def matters(us: float) -> bool:
        return us > _WORTH_SAYING * facts.call_us

    if untuned := [op for op in facts.ops if op.untuned]:
        size = f"{count(len(untuned), 'op')}, which could save {_at_most(facts, time_of(untuned))}"
        yield f"No candidate was timed for {size}. To tune them: {how_to_tune}"
    slow = [op for op in facts.ops if op.slower_than_raced]
    if matters(excess := time_of(slow) - sum((op.race_us or 0) * op.calls for op in slow)):
        yield (
            f"The race did not predict the time of {count(len(slow), 'op')}. If the device is busy now, or was during "
            f"tuning, an idle one and an empty cache_dir could save {_at_most(facts, excess)}."
        )
    if not options.freeze and not facts.training and matters(facts.weights_us):
        yield (
            "Each call prepares the weights. If they do not change, freeze=True does it once, and saves "
            f"{_at_most(facts, facts.weights_us)}."
        )
    copies = [op for op in facts.ops if op.only_copies]
    if time_of(copies) > _DOMINANT * facts.call_us:
        yield (
            f"{count(len(copies), 'op')} only copy. If torch.cat grows a KV cache there, a static cache that is "
            f"written in place could save {_at_most(facts, time_of(copies))}."
        )
    wide = time_of([op for op in facts.ops if op.float32_products])
    if facts.on_gpu and options.precision == "torch" and matters(wide):
        how = "autocast" if facts.training else 'precision="fp16" or "bf16"'
        yield (
            f"Float32 convs and matmuls take {figure(wide)} µs. If less accuracy will do, {how} runs them on 16-bit "
            f"tensor cores, which at twice the rate saves {figure(wide / 2)} µs."
        )
