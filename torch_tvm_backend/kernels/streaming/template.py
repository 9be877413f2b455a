"""The streaming template: one block on each multiprocessor reads its share of the weights once, at memory speed.

Weights do not depend on the kernel before, so under programmatic dependent launch they fill the pipeline's stages
while that kernel still runs. A block takes under half of a multiprocessor, which leaves room for the next kernel.

    producer warps -- weights --> MMA warps, which split K -- partial sums --> epilogue warps
"""

from __future__ import annotations

from ...ir import expr as E
from ...ir.size import smallest
from ...ir.target import Target
from ...ops.projections import Projections
from ..codegen.code import GpuCode, div, equal, extern, minimum
from ..cuda.mma_sync import prefetch_lines
from ..cuda.pipeline import Pipeline
from ..family import Config
from . import epilogue, loader
from .loader import Loader
from .main_loop import MainLoop
from .tiling import StreamingTiling

_MAX_SIDE_BYTES = 2**20


def _prefetch_side_weights(code: GpuCode, op: Projections) -> None:
    """A norm's weights, biases and scales would else come from memory just when everything waits for them."""
    roots = (op.x, *(store.value for store in op.stores))
    views = [node.attr for root in roots for node in E.loads(root) if not node.args and node.attr.buffer.static]
    for view in {(view.buffer, view.offset, view.end): view for view in views}.values():
        size = smallest((view.end - view.offset) * view.itemsize, _MAX_SIDE_BYTES)
        prefetch_lines(code, view, size, code.lane * code.blocks + code.block, 32 * code.blocks)


def _pipeline(code: GpuCode, stages: int, stage_bytes: int, consumers: int, producers: int) -> Pipeline:
    """A thread initializes each stage, since there may be many and the first copy waits for this."""
    pipeline = Pipeline(code, code.reserve_shared(stages * stage_bytes, 128), stages, stage_bytes, consumers, producers)
    with code.when(code.thread < stages):
        pipeline.initialize(code.thread if stages > 1 else 0)
    return pipeline


def generate(op: Projections, config: Config, target: Target) -> GpuCode:
    tiling = StreamingTiling(op, config, target)
    code = GpuCode(op, tiling.blocks, tiling.threads, min_blocks=config["resident"])
    weights = _pipeline(code, tiling.stages, tiling.layout.stage_bytes, tiling.warps, loader.arrivals(tiling))
    sums = _pipeline(code, tiling.epilogue_warps, tiling.sums_bytes, 1, tiling.warps)
    if tiling.bulk:
        code.call("fence_proxy_async")
    code.call("sync_block")
    warp = code.let(extern("int32", "warp_uniform", code.warp), "warp")
    first = code.let(div(code.block * tiling.tiles, tiling.blocks), "first")
    tiles = code.let(div((code.block + 1) * tiling.tiles, tiling.blocks) - first, "tiles")
    steps = code.let(tiles * tiling.steps, "steps")
    if op.early_weights:
        code.call("launch_dependents")
    with code.when(equal(warp, tiling.warps)):
        _prefetch_side_weights(code, op)
        if tiling.bulk and not op.early_weights:
            Loader(code, tiling, first, code.lane, 32).prefetch(minimum(steps, config["in_flight"]))
    if not op.early_weights:
        code.grid_dependency_sync()
    with code.when(warp >= tiling.warps + tiling.epilogue_warps):
        thread = code.thread - (tiling.threads - tiling.copiers)
        Loader(code, tiling, first, thread, tiling.copiers).fill(weights, steps)
    with code.otherwise():
        code.call("grid_dependency_wait")
        with code.when(warp < tiling.warps), code.when(tiling.tiles >= tiling.blocks or tiles > 0):
            MainLoop(code, tiling, warp).run(weights, sums, tiles)
        with code.otherwise():
            epilogue.finish(code, tiling, sums, code.let(warp - tiling.warps), first, tiles)
    if tiling.fills_shared_memory:
        code.reserve_shared(max(tiling.shared_bytes - code.shared_bytes, 0), 1)
    return code
