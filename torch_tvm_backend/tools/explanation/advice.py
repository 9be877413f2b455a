"""Advice, each piece with the measurement that justifies it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...options import Options
from ..bench.reports.tables import figure
from .report import Explanation, Op, count

_WORTH_SAYING = 0.05  # of the time in ops
_OVERHEAD_US = 50


def advise(facts: Explanation, options: Options, how_to_tune: str) -> list[str]:
    return [*_about_graphs(facts, options), *_about_ops(facts, options, how_to_tune)]


def _about_graphs(facts: Explanation, options: Options) -> Iterator[str]:
    if not facts.graphs:
        yield "Nothing was compiled, so the model ran in PyTorch. TORCH_LOGS=dynamo shows what Dynamo made of it."
        return
    for place in facts.graph_breaks:
        yield f"A graph break ends fusion and adds a call through Dynamo: {place}"
    for refusal in facts.refused_captures:
        yield f"A CUDA graph was refused, so each kernel is launched by itself: {refusal}"
    if facts.on_gpu and not options.cuda_graphs:
        yield "With cuda_graphs=False, each kernel is launched by itself."
    elif names := sorted({op.kernel for op in facts.ops if op.outside_cuda_graph}):
        yield f"{', '.join(names)} cannot be captured. Whatever depends on that runs outside the CUDA graph too."
    if facts.ops and facts.ops[0].us is None:
        yield "The ops were not timed, because torch.profiler did not see their kernels. Is another profiler running?"
    elif facts.ops and facts.host_us > max(1.5 * facts.total_us, facts.total_us + _OVERHEAD_US):
        yield (
            f"The host is the limit: it spends {figure(facts.host_us)} µs on a call whose ops take "
            f"{figure(facts.total_us)} µs. Faster kernels will not help much; a larger batch will."
        )


def _about_ops(facts: Explanation, options: Options, how_to_tune: str) -> Iterator[str]:
    def size(ops: Sequence[Op]) -> str:
        return f"{count(len(ops), 'op')} ({facts.share(sum(op.total_us for op in ops))} of the time)"

    def matter(ops: Sequence[Op]) -> bool:
        return sum(op.total_us for op in ops) > _WORTH_SAYING * facts.total_us

    if untuned := [op for op in facts.ops if op.untuned]:
        yield f"No candidate was timed for {size(untuned)}. To tune them: {how_to_tune}"
    if matter(slow := [op for op in facts.ops if op.slower_than_raced]):
        yield (
            f"The race did not predict the time of {size(slow)}. If the device is busy now, or was during tuning, "
            "try again while it is idle, with an empty cache_dir."
        )
    if not options.freeze and facts.weights_us > _WORTH_SAYING * facts.total_us:
        beside = " A CUDA graph hides part of that behind other work." if facts.cuda_graphs else ""
        yield (
            f"Each call spends {figure(facts.weights_us)} µs ({facts.share(facts.weights_us)}) preparing weights."
            f"{beside} If they do not change, freeze=True does it once."
        )
    wide = [op for op in facts.ops if op.float32_products]
    if facts.on_gpu and options.precision == "torch" and matter(wide):
        yield (
            f"Float32 convs and matmuls make up {size(wide)}. If less accuracy will do, "
            'precision="fp16" or "bf16" runs them on 16-bit tensor cores.'
        )
