"""The launches of attention's backward pass.

A first kernel works out each query's delta. Then, as in FlashAttention-3, one fused pass over the keys gives dK and dV,
and adds up dQ in float32 with atomics, for a last kernel to round. Or else dQ gets a pass of its own. That takes seven
products for five, but is deterministic, moves less memory, and leaves registers for wider heads. The widest get a pass
for each gradient.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ....ir import domain
from ....ir import expr as E
from ....ir.size import hint
from ....ir.steps import Launch, Loop, Step, copy
from ....ir.target import Feature, Target
from ....ir.view import View, allocate, round_up
from ....ops.attention_gradient import AttentionGradient
from ...family import TEMPLATE, Config, Family, distinct
from ..block_lists import longest_first
from ..masking import with_key_ranges
from ..softmax import is_tileable
from .main_loop import generate
from .masks import mask_tables
from .softmax import log_sum_unit
from .statistics import Preparation, Rounding, prepare, round_sums
from .tiling import MAX_TILE, Pass, Tiling

_MAX_WIDTH = 256
_PASSES: dict[int, list[tuple[str, ...]]] = {  # by their number
    1: [("query", "key", "value")],
    2: [("key", "value"), ("query",)],
    3: [("key",), ("value",), ("query",)],
}
_ROUNDS = 2  # of tiles for each multiprocessor, below which heads that share their keys are better taken one by one


def _passes(op: AttentionGradient, config: Config) -> Iterator[tuple[list[str], Config]]:
    """Each pass's gradients, and its `Tiling`'s settings."""
    sharing = op.forward.query.shape[1] // op.forward.key.shape[1] if config["grouped"] else 1
    for names, columns in zip(_PASSES[len(config["columns"])], config["columns"], strict=True):
        if wanted := [name for name in names if name in op.gradients]:
            settings = {key: config[key] for key in ("groups", "bulk")}
            yield wanted, settings | {"columns": columns, "sharing": 1 if wanted == ["query"] else sharing}


def _can_group(op: AttentionGradient) -> bool:
    """Whether the heads that share their keys also share their live tiles."""
    forward, blocks = op.forward, op.transposed_blocks
    mask_varies = forward.mask and not forward.has_bias and forward.mask.without_repeats().shape[1] != 1
    return forward.query.shape[1] != forward.key.shape[1] and not mask_varies and not (blocks and blocks.heads[1] != 1)


def _largest_tiles(op: AttentionGradient, target: Target, count: int, most: int, base: Config) -> Config | None:
    def fits(names: Sequence[str], columns: int) -> bool:
        return Tiling(op, target, names, base["groups"], columns, 1, base["bulk"]).is_valid()

    sizes = [next((n for n in (128, 64, 32) if n <= most and fits(names, n)), 0) for names in _PASSES[count]]
    return {"columns": sizes, **base} if all(sizes) else None


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, AttentionGradient) or not target.has(Feature.WGMMA):
        return []
    forward, outs = step.forward, step.gradients.values()
    if not is_tileable(forward, _MAX_WIDTH) or not all(out.rows_are_aligned() for out in outs):
        return []
    may_fuse = not step.deterministic and len(outs) == 3
    grouped = _can_group(step) and hint(math.prod(forward.key.shape[:3])) >= _ROUNDS * MAX_TILE * target.cores
    bulk = forward.key.shape[3] > 64  # for narrow heads, its shared memory is better spent on the next tile's K and V
    usual = {"bulk": bulk, "grouped": grouped}
    # (passes, the most columns, changes), the likeliest first
    ways: list[tuple[int, int, Config]] = [(1, 128, {}), (1, 128, {"bulk": not bulk})] * may_fuse + [(2, 128, {})]
    ways += [(1, 128, {"grouped": _can_group(step) and not grouped})] * may_fuse + [(2, 64, {}), (3, 128, {})]
    found: list[Config] = []
    for groups, (count, most, changes) in itertools.product((1, 2) if hint(forward.scores[3]) <= 64 else (2, 1), ways):
        if count < 3 or not found:
            found += filter(None, [_largest_tiles(step, target, count, most, usual | changes | {"groups": groups})])
    return distinct(found)


def _loadable(view: View, steps: list[Step]) -> View:
    """TMA needs aligned rows, and has no stride of 0."""
    if view.rows_are_aligned() and view.distinct == view.numel:
        return view
    steps.append(copy(view, dense := allocate(view.dtype, view.shape)))
    return dense


def _sum_over_heads(parts: View, out: View) -> Loop:
    groups = parts.split(1, out.shape[1], parts.shape[1] // out.shape[1])
    return domain.simplify(Loop(out.unsqueeze(2).expand(groups.shape), E.reduce("sum", E.load(groups)), (2,)))


def _launch(step: Pass, tiling: Tiling, settings: Config, ranges: View | None) -> list[Step]:
    """With the loops that its schedule needs, and those that sum the gradients of heads that it takes one by one."""
    op, before, after = step.op, list[Loop](), list[Loop]()
    if tiling.blocks and hint(tiling.tiles) > tiling.target.cores:
        before, order = longest_first(tiling.blocks, tiling.shape)
        step = replace(step, order=order)
    if ranges and not tiling.blocks:
        before, tables = mask_tables(ranges, tiling)
        step = replace(step, tables=tables)
    for name, out in op.gradients.items():
        if (heads := tiling.shape[1] // tiling.sharing) != out.shape[1]:
            parts = allocate(out.dtype, (out.shape[0], heads, *out.shape[2:]))
            op = replace(op, **{f"grad_{name}": parts})  # type: ignore[arg-type]
            after.append(_sum_over_heads(parts, out))
    return [*before, Launch("hopper_attention_gradient", generate, replace(step, op=op), settings), *after]


def expand(op: AttentionGradient, config: Config, target: Target) -> list[Step]:
    steps, masked = with_key_ranges(op.forward, few_keys=0)
    operands = {name: _loadable(getattr(op.forward, name), steps) for name in ("query", "key", "value", "out")}
    op = replace(op, forward=replace(op.forward, **operands), grad_out=_loadable(op.grad_out, steps))  # type: ignore[arg-type]
    forward, passes = op.forward, [(Tiling(op, target, names, **each), each) for names, each in _passes(op, config)]
    padded = round_up(forward.query.shape[2], math.lcm(MAX_TILE, forward.blocks.size[0] if forward.blocks else 1))
    rows, first = (*forward.query.shape[:2], padded), passes[0][0]
    statistics, counters = allocate("float32", (*rows, 2)), allocate("int32", (len(passes),))
    sums = allocate("float32", (*rows, first.pieces_across * first.piece_width)) if first.fused else None
    given = forward.out, op.grad_out, op.log_sums, op.grad_log_sums, log_sum_unit(forward)
    steps += [Loop(bias.out, E.const(0, "float32")) for bias in op.biases]
    steps.append(Launch("attention_statistics", prepare, Preparation(*given, statistics, counters, sums), {}))
    for number, (tiling, settings) in enumerate(passes):
        stored = set(tiling.names) - ({"query"} if sums else set())
        own = replace(op, **{f"grad_{name}": None for name in op.gradients.keys() - stored})  # type: ignore[arg-type]
        own = own if "key" in stored else replace(own, biases=())
        steps += _launch(Pass(own, statistics, counters.narrow(0, number, 1), sums), tiling, settings, masked.ranges)
    if sums and op.grad_query:
        steps.append(Launch("attention_query_gradient", round_sums, Rounding(sums, forward.scale, op.grad_query), {}))
    return steps


FAMILY = Family("hopper_attention_gradient", configs, expand, 5, lambda step, target: TEMPLATE)
