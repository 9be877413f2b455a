"""The streaming template: one block on each multiprocessor reads its share of the weights once, at memory speed.

Weights do not depend on the kernel before, so under programmatic dependent launch they fill a ring of shared memory
while that kernel still runs. A block takes under half of a multiprocessor, which leaves room for its successor.
"""

from __future__ import annotations

from ...ir import expr as E
from ...ir.target import Target
from ...ir.view import ceil_div
from ...ops.projections import Projections
from ..codegen.code import GpuCode, div, equal, extern, mod
from ..family import Config
from . import epilogue, loader
from .loader import Loader, at_most
from .multiply import Multiplier
from .ring import Ring
from .tiling import Plan

_LINE = 128
_MAX_SIDE_BYTES = 2**20


def _prefetch_side_weights(code: GpuCode, op: Projections) -> None:
    """A norm's weights, biases and scales would else come from memory just when everything waits for them."""
    roots = (op.x, *(store.value for store in op.stores))
    views = [node.attr for root in roots for node in E.loads(root) if not node.args and node.attr.buffer.static]
    for view in {(view.buffer, view.offset, view.end): view for view in views}.values():
        size = (view.end - view.offset) * view.itemsize
        with code.loop(ceil_div(min(size, _MAX_SIDE_BYTES), _LINE * 32 * code.blocks)) as turn:
            byte = code.let(((turn * 32 + mod(code.thread, 32)) * code.blocks + code.block) * _LINE)
            with code.when(byte < size):
                code.call("prefetch", code.memory[view.buffer].address("uint8", view.offset * view.itemsize + byte))


def generate(op: Projections, config: Config, target: Target) -> GpuCode:
    plan = Plan(op, config, target)
    code = GpuCode(op, plan.blocks, plan.threads, min_blocks=config["resident"])
    weights = Ring(code, plan.stages, plan.layout.stage_bytes, fills=loader.arrivals(plan), readers=plan.warps)
    sums = Ring(code, plan.finishers, plan.slot_bytes, fills=plan.warps, readers=1)
    if plan.bulk:
        code.call("publish_shared_writes")
    code.call("sync_block")
    warp = code.let(extern("int32", "warp_uniform", div(code.thread, 32)), "warp")
    first = code.let(div(code.block * plan.tiles, plan.blocks), "first")
    tiles = code.let(div((code.block + 1) * plan.tiles, plan.blocks) - first, "tiles")
    turns = code.let(tiles * plan.steps, "turns")
    if op.early_weights:
        code.call("admit_successors")
    with code.when(equal(warp, plan.warps)):
        _prefetch_side_weights(code, op)
        if plan.bulk and not op.early_weights:
            Loader(code, plan, first, mod(code.thread, 32), 32).prefetch(at_most(turns, config["in_flight"]))
    if not op.early_weights:
        code.follow_predecessors()
    with code.when(warp >= plan.warps + plan.finishers):
        Loader(code, plan, first, code.thread - (plan.threads - plan.copiers), plan.copiers).fill(weights, turns)
    with code.otherwise():
        code.call("await_predecessors")
        with code.when(warp < plan.warps), code.when(plan.tiles >= plan.blocks or tiles > 0):
            Multiplier(code, plan, warp).run(weights, sums, tiles)
        with code.otherwise():
            epilogue.finish(code, plan, sums, code.let(warp - plan.warps), first, tiles)
    if plan.claims_share:
        code.reserve_shared(max(plan.shared_bytes - code.shared_bytes, 0), 1)
    return code
