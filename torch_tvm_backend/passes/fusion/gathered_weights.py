"""Lets products of single rows read their weights in the pool from which they were gathered, as experts' are.

Before: bmm(pool[ids], x[..., None])
After:  sum(pool[ids] * x[:, None], -1)                            with the gather fused into the reduction
or:     grouped_matmul(x[order], pool, ends)[rank]                 where many rows are likely to share a weight
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.graph import Graph
from ...ir.size import highest, hint
from ...ir.steps import Loop, Step
from ...ir.view import FLOAT_TYPES, Buffer, View, allocate
from ...ops.contraction import Matmul
from ...ops.grouped_matmul import GroupedMatmul
from ...ops.sort import CountingSort
from ..simplify.definitions import Definitions
from .loops import MAX_NODES

_MIN_WEIGHT = 2**10  # elements; a smaller one costs little to copy
_MAX_SORTED = 2**15  # rows, each of which is compared with all others
_MAX_OPS = 16  # in a chain between the gather and the product


@dataclass(frozen=True)
class _Sorting:
    order: View  # the rows, by their groups
    rank: View  # each row's place in that order
    ends: View


def _sorted(group: Expr, rows: int, groups: int, steps: list[Step], on_gpu: bool) -> _Sorting:
    """A stable sort by counting, which gives the permutation, its inverse and the groups' ends."""
    steps.append(Loop(ids := allocate("int32", (rows,)), E.cast(group, "int32")))
    if on_gpu and groups <= CountingSort.MAX_BOUND:
        keys, order, rank, ends = (allocate("int32", (1, count)) for count in (rows, rows, rows, groups))
        steps.append(CountingSort(ids.unsqueeze(0), keys, order, groups, rank, ends))
        return _Sorting(*(view.select(0, 0) for view in (order, rank, ends)))

    def summed(count: int, term: Expr) -> View:
        out = allocate("int32", (count,))
        steps.append(Loop(out.unsqueeze(1).expand((count, rows)), E.reduce("sum", E.cast(term, "int32")), (1,)))
        return out

    here, there = E.position(0, 2), E.position(1, 2)
    own, other = (E.load(view.expand((rows, rows))) for view in (ids.unsqueeze(1), ids))
    rank = summed(rows, (other < own) | (E.apply("eq", other, own) & (there < here)))
    ends = summed(groups, E.load(ids.expand((groups, rows))) <= here)
    order = summed(rows, E.where(E.apply("eq", E.load(rank.expand((rows, rows))), here), there, 0))
    return _Sorting(order, rank, ends)


def _places(places: View, view: View) -> Expr:
    return E.checked(E.load(places.unsqueeze(1).expand(view.shape)), view.shape[0])


def _rows_at(view: View, places: View) -> Expr:
    return E.gather(view, view.shape, {0: _places(places, view)})


def _is_gather_of_matrices(node: Expr) -> bool:
    is_lookup = node.op == "load" and len(node.args) == 2 and node.args[1].op == "checked"
    return is_lookup and E.varying_axes(node.args[1]) <= {0} and [*map(bool, E.point_strides(node))] == [0, 1, 1]


class _Rewriter:
    def __init__(self, graph: Graph, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._definitions, self._sortings = Definitions(graph), dict[tuple[Expr, int], _Sorting]()
        self._sorted_sums: dict[Buffer, tuple[View, View, _Sorting]] = {}  # a product's result, and its sums in order

    def _inlined(self, value: Expr, *, rounds: bool = True) -> Expr:
        """Only so far, since the state of an unrolled recurrence has a chain of any length behind it."""

        def rule(node: Expr) -> Expr:
            found = self._definitions.of(node)
            return E.cast(found, node.attr.dtype) if found and rounds else found or node

        for _ in range(_MAX_OPS):
            value = E.rewrite(value, rule)
        return value

    def _from_sorted_sums(self, x: View, sorting: _Sorting) -> Expr | None:
        """x in order, if its rows follow from those of an earlier product in that order, as between two layers."""
        shape = (*x.shape, x.shape[0])
        value = domain.remap_value(
            self._inlined(E.load(x), rounds=False), domain.Mapping(shape, (None, (1, 1), (0, 1)), (0, 0))
        )
        in_order = {}
        for node in E.loads(value):
            out, sums, own = self._sorted_sums.get(node.attr.buffer, (x, x, None))
            at = domain.locate(node.attr, out) if own is sorting and not node.args else None
            if at and at.moves[2] == (0, 1) and at.moves[1] and at.moves[1][0] == 1:
                (_, across, down), offset = at.carry(sums.strides, 0)
                in_order[node] = E.load(View(sums.buffer, shape, (down, across, 0), offset))
        if not in_order or len(E.walk(value)) > MAX_NODES:
            return None
        return domain.at_indices(E.substitute(value, in_order), 2, [_places(sorting.order, x)])

    def _grouped(self, x: View, gather: Expr, epilogue: Loop) -> list[Step]:
        (rows, _), source, steps = x.shape, gather.attr, list[Step]()
        pool = source.permute(3, 1, 2)
        group = domain.remap_value(gather.args[1], domain.Mapping((rows,), ((0, 1),), (0, 0, 0)))
        if (key := (self._inlined(group), rows)) not in self._sortings:
            self._sortings[key] = _sorted(group, rows, pool.shape[0], steps, self._on_gpu)
        sorting = self._sortings[key]
        sums = allocate("float32", epilogue.shape)
        product = GroupedMatmul(x, pool, sorting.ends, Loop(sums, E.ACCUMULATOR), capturable=True)
        if value := self._from_sorted_sums(x, sorting):
            steps += [Loop(ordered := allocate(x.dtype, x.shape), value), replace(product, x=ordered)]
        else:
            steps.append(replace(product, x=_rows_at(x, sorting.order).attr, rows=sorting.order))
        if epilogue.value is E.ACCUMULATOR and epilogue.out.covers_buffer:
            self._sorted_sums[epilogue.out.buffer] = epilogue.out, sums, sorting
        results = {E.ACCUMULATOR: _rows_at(sums, sorting.rank)}
        return [*steps, replace(epilogue, value=E.substitute(epilogue.value, results))]

    def rewritten(self, step: Matmul) -> list[Step] | None:
        if step.x.shape[1] == 1:
            x, weights, columns = step.x.select(1, 0), step.weight, 2
        else:
            x, weights, columns = step.weight.select(2, 0), step.x.permute(0, 2, 1), 1
        if (elements := hint(weights.shape[1] * weights.shape[2])) < _MIN_WEIGHT:
            return None
        value, epilogue = self._inlined(E.load(weights)), domain.permute(step.epilogue, 0, columns)
        if not any(map(_is_gather_of_matrices, E.walk(value))):
            return None
        most_rows = min(_MAX_SORTED, elements // 4)  # sorting a row must cost less than reading its weight
        if _is_gather_of_matrices(value) and value.attr.dtype == x.dtype and highest(x.shape[0]) <= most_rows:
            groups = value.attr.shape[3]
            if isinstance(groups, int) and 2 * hint(x.shape[0]) > max(groups, 4):
                return self._grouped(x, value, epilogue)
        return [domain.dot_products(epilogue, x.unsqueeze(1), weights.permute(0, 2, 1))]


def read_weights_in_place(graph: Graph, on_gpu: bool) -> None:
    products = [step for step in graph.steps if isinstance(step, Matmul) and step.x.dtype in FLOAT_TYPES]
    if products := [step for step in products if 1 in step.epilogue.shape[1:] and step.x.dtype == step.weight.dtype]:
        rewriter = _Rewriter(graph, on_gpu)
        changed: dict[Step, list[Step]] = {step: new for step in products if (new := rewriter.rewritten(step))}
        graph.steps = [
            replace(each, origins=step.origins) if step in changed else each
            for step in graph.steps
            for each in changed.get(step, [step])
        ]
