"""How attention for few queries is split over the keys, and how the shares of several clusters are merged."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass

from ...ir import domain
from ...ir import expr as E
from ...ir.size import highest, hint
from ...ir.steps import Loop, Step
from ...ir.target import Feature, Target
from ...ir.view import Opaque, View, ceil_div
from ...ops.attention import Attention
from ..family import Config, distinct, power_of_two_above
from ..gemm.implicit import has_tensor_cores
from .softmax import is_tileable

ROWS = 8  # of one block
_MAX_QUERIES = 16
_MAX_WIDTH = 256
_MAX_CLUSTER = 8
_MAX_SHARES = 32
_MAX_SHARED = 40 * 1024  # bytes; the kernels before and after this one are resident beside it


@dataclass(frozen=True, eq=False)
class SplitAttention(Step):
    """Attention over each of several shares of the keys. `attention.out` has a leading axis for them."""

    attention: Attention
    statistics: View | None  # (share, batch, head, query, maximum or total); without it `out` is the final result

    def outputs(self) -> list[View | Opaque]:
        return [*self.attention.outputs(), *([self.statistics] if self.statistics else [])]


def group_rows(op: Attention) -> int:
    """The queries that share one head of keys."""
    return op.query.shape[1] // op.key.shape[1] * op.query.shape[2]


def block_rows(op: Attention) -> int:
    return min(highest(group_rows(op)), ROWS)


def shared_bytes(op: Attention, warps: int, cluster: int) -> int:
    rows = block_rows(op)
    inbox = cluster * ceil_div(rows, cluster) if cluster > 1 else 0
    return (warps * rows + inbox) * (op.value.shape[3] + 4) * 4


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, Attention) or not has_tensor_cores(step.query.dtype, target):
        return []
    if step.dropout or not is_tileable(step, _MAX_WIDTH) or highest(step.query.shape[2]) > _MAX_QUERIES:
        return []
    groups = hint(step.query.shape[0] * step.key.shape[1] * ceil_div(group_rows(step), ROWS))
    largest = 32 if step.key.shape[3] + step.value.shape[3] <= 256 else 16  # keys that fit in registers

    def config(warps: int, keys: int, blocks_per_core: int, most_in_cluster: int) -> Config:
        tiles = ceil_div(highest(step.scores[3]), keys)  # with fewer keys, idle warps cost next to nothing
        while warps > 1 and (warps >= 2 * tiles or shared_bytes(step, warps, _MAX_CLUSTER) > _MAX_SHARED):
            warps //= 2
        blocks = max(1, min(ceil_div(tiles, warps), target.cores * blocks_per_core // groups))
        cluster = min(power_of_two_above(blocks + 1) // 2, most_in_cluster) if target.has(Feature.CLUSTERS) else 1
        worth_merging = cluster == 1 or tiles > 2 * warps * cluster
        shares = min(blocks // cluster, _MAX_SHARES) if worth_merging else 1
        return {"warps": warps, "keys": keys, "cluster": cluster, "shares": shares}

    short, spread, crowded = config(4, 16, 1, _MAX_CLUSTER), config(8, 16, 1, 2), config(8, largest, 1, 2)
    in_one_launch = [config(8, keys, 1, _MAX_CLUSTER) | {"shares": 1} for keys in (16, largest)]
    likeliest = short if groups * hint(step.scores[3]) <= 128 * target.cores else crowded
    likeliest = spread if likeliest["shares"] > 1 and likeliest is crowded else likeliest
    return distinct([likeliest, short, spread, crowded, config(4, 16, 2, 4), *in_one_launch])


def merging(sums: View, statistics: View, out: View, log_sums: View | None) -> list[Loop]:
    """Unrolled over the shares, so that all loads are in flight at once."""
    shares = range(sums.shape[0])
    maxima, totals = (
        [E.load(statistics.select(0, s).narrow(3, n, 1).expand(out.shape)) for s in shares] for n in (0, 1)
    )
    row_max = functools.reduce(functools.partial(E.apply, "max"), maxima)
    origin = E.where(E.apply("eq", row_max, -math.inf), 0.0, row_max)
    probs = [E.apply("exp", each - origin) for each in maxima]
    total, result = (
        functools.reduce(operator.add, map(operator.mul, probs, terms))
        for terms in (totals, [E.load(sums.select(0, share)) for share in shares])
    )
    merged = Loop(out, E.where(E.apply("eq", total, 0.0), 0.0, result / total))
    if log_sums is None:
        return [merged]
    return [
        merged,
        domain.permute(Loop(log_sums.unsqueeze(3).expand(out.shape), origin + E.apply("log", total)), 0, 1, 2),
    ]
