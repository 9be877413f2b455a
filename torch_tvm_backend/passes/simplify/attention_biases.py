"""Works out attention's bias in its kernel, where that bias is computed from much smaller tensors.

Before: attention(q, k, v, mask=weight[bucket(key - query), head] + padding[batch, key])
After:  attention(q, k, v, mask=padding, score=score + table[head, key - query])

Terms that may hide keys stay in the mask, so that kernels skip their tiles. The others become the step's `score`, and
each part of them that is small is stored.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.graph import Graph
from ...ir.size import SizeDependent, highest
from ...ir.steps import Loop, Step
from ...ir.view import HALF_TYPES, Role, Shape, View, allocate, allocate_rows
from ...ops.attention import HIDING, Attention
from .attention_operands import BandFinder, Masks, with_bands
from .definitions import Definitions
from .score_axes import BATCH, HEAD, KEY, QUERY, ScoreAxes, is_relative

_CACHED_ELEMENTS = 2**22  # of a bias that stays in L2 while the batch reads it again and again
_FEW_ELEMENTS = 2**19  # of a bias that costs little, however it is read
_MAX_OPERATIONS = 10  # for each score; a stored bias takes less time than more of them
_MAX_WIDTH = 256  # of a head
_LOW = -1000.0  # a constant below it is meant to hide keys
_ZERO = E.const(0, "float32")


def _sum(terms: list[Expr]) -> Expr:
    return functools.reduce(operator.add, terms)


def _is_fill(node: Expr) -> bool:
    return node.op == "const" and node.dtype == "float32" and node.attr <= HIDING


def _unrounded(value: Expr) -> Expr:
    return _unrounded(value.args[0]) if value.op == "round_to" else value


def _with_nan_rows(bias: Expr) -> Expr:
    """The fused step gives zeros for a row of -inf, and a plain softmax NaN."""
    return E.where(E.apply("eq", E.reduce("amax", bias), -math.inf), math.nan, bias)


def _with_term(step: Attention, term: Expr) -> Attention:
    return replace(step, score=(step.score or E.ACCUMULATOR) + term)


def _is_cheap(value: Expr, axes: ScoreAxes) -> bool:
    """Whether working it out for each score beats reading it."""
    nodes = [node for node in E.walk(value) if axes.is_pairwise(node) and E.ACCUMULATOR not in E.walk(node)]
    return len(nodes) <= _MAX_OPERATIONS and not any(node.op in (*E.COSTLY, "checked", "rem") for node in nodes)


class Biases:
    """What it stores is built once for all layers."""

    def __init__(self, definitions: Definitions, find_band: BandFinder) -> None:
        self._definitions, self.masks = definitions, Masks(definitions, find_band)
        self._stored: dict[object, View] = {}
        self._pending: list[Step] = []

    def take_loops(self) -> list[Step]:
        """Those that the results so far depend on. They must enter the graph, where unused ones are dead code."""
        loops, self._pending = self._pending, []
        return loops

    def _store(self, value: Expr, dtype: str, shape: Shape, over: Shape | None = None, reduced: Shape = ()) -> View:
        """A tensor of `shape`, from a loop `over` that or a larger one."""
        over = over or shape
        if (key := (value, dtype, shape, over)) not in self._stored:
            out = self._stored[key] = (allocate if shape[-1] == 1 else allocate_rows)(dtype, shape)
            mapping = domain.Mapping(over, tuple((axis, 1) for axis in range(len(shape))), (0,) * len(shape))
            self._pending.append(Loop(out.expand(over), domain.remap_value(value, mapping), reduced))
        return self._stored[key]

    def _load(self, value: Expr, dtype: str, axes: ScoreAxes) -> Expr:
        return E.load(self._store(value, dtype, axes.stored_shape(value)).expand(axes.shape))

    def _by_distance(self, value: Expr, axes: ScoreAxes) -> Expr:
        """From a table that has the last query's row, carried on to the right."""
        (*outer, _, _), (queries, keys), rank = axes.stored_shape(value), axes.shape[-2:], len(axes.shape)
        moves = tuple(None if axis == rank - 2 else (axis, 1) for axis in range(rank))
        row = domain.Mapping((*outer, 1, queries + keys - 1), moves, (*[0] * len(outer), queries - 1, 0))
        table = self._store(domain.remap_value(value, row), value.dtype, row.shape)
        strides = table.expand(table.shape).strides
        window = View(table.buffer, (*axes.shape, queries), (*strides[:-1], 1, 1))
        return E.load(window, [E.position(rank - 2, rank, -1, queries - 1)])

    def _compact(self, value: Expr, axes: ScoreAxes, dtype: str) -> Expr:
        """With tables in place of its largest small parts, and of those that are slow to work out."""
        terms = {value}  # which may be rounded to `dtype`, as their sum is

        @functools.cache
        def visit(node: Expr) -> Expr:
            is_operand, pairwise = E.ACCUMULATOR not in E.walk(node), axes.is_pairwise(node)
            if not node.args or (is_operand and not pairwise and not E.loads(node)):
                return node
            if is_operand and pairwise and len(axes.parts_of(QUERY) + axes.parts_of(KEY)) == 2 and is_relative(node):
                return self._by_distance(node, axes)
            if not is_operand or (pairwise and axes.elements(node) > _CACHED_ELEMENTS):
                if node in terms and node.op in ("add", "where", "round_to"):
                    terms.update(arg for arg in node.args if arg.dtype == "float32")
                inlined = Expr(node.op, node.dtype, [visit(arg) for arg in node.args], node.attr)
                if not is_operand or node.dtype != "float32" or _is_cheap(inlined, axes):
                    return inlined
            return self._load(node, dtype if pairwise and node in terms else node.dtype, axes)

        return visit(value)

    def may_hide(self, value: Expr, axes: ScoreAxes) -> bool:
        """Whether it has a very low constant, or a tensor that may be a ready-made mask.

        What is left, such as a learned table, is assumed to stay far above a finite mask's fill value.
        """

        def is_suspect(node: Expr) -> bool:
            if node.op == "const":
                return node.dtype == "float32" and abs(node.attr) >= -_LOW
            if node.op in ("log", "log2", "log1p", "div"):  # of a mask's zeros
                return any(
                    each.dtype == "bool" or (each.op == "load" and KEY in axes.varying(each))
                    for each in E.walk(node.args[-1])
                )
            if node.op != "load" or node.dtype != "float32" or KEY not in axes.varying(node):
                return False
            if node.args and is_suspect(node.args[0]):  # what it pads with
                return True
            source, for_each_head = node.attr.buffer, HEAD in axes.varying(node)
            is_small = highest(source.size) * 4 <= highest(math.prod(axes.shape))
            if node.args and not any(E.point_strides(node)[axis] for axis in axes.parts_of(KEY)):  # a lookup
                return not (source.static or (for_each_head and is_small))
            return not (source.role is Role.TEMPORARY and for_each_head and is_small)

        return any(map(is_suspect, E.walk(self._definitions.inlined(value), stop=lambda n: n.op == "load")))

    def _terms(self, value: Expr, axes: ScoreAxes, hiding: list[Expr], selections: list[Expr]) -> list[Expr]:
        """Those that only weigh keys. The rest go to `hiding`, and the masks of `where`s to `selections` as well."""
        value = _unrounded(value)
        if value.op == "add":
            return [term for arg in value.args for term in self._terms(arg, axes, hiding, selections)]
        if selection := self.selection(value, axes):
            hiding.append(selection[1])
            selections.append(selection[1])
            return [selection[0]]
        if self.may_hide(value, axes):
            hiding.append(value)
            return []
        return [value]

    def selection(self, value: Expr, axes: ScoreAxes) -> tuple[Expr, Expr] | None:
        """`where(condition, x, a fill that hides)` as a term and a mask, whose -inf must replace the score."""
        for kept, other in ((1, 2), (2, 1)) if value.op == "where" else ():
            condition, shown, fill = value.args[0], value.args[kept], self._definitions.defining_op(value.args[other])
            if not _is_fill(fill) or _unrounded(shown).op == "const" or self.may_hide(shown, axes):
                continue
            if E.ACCUMULATOR in E.walk(condition):
                return None
            visible = condition if kept == 1 else ~condition
            if len(axes.shape) == 4:
                visible = self.masks.without_true_conjuncts(visible, axes.shape)
            mask = E.where(visible, _ZERO, fill)
            if fill.attr == -math.inf or (len(axes.shape) == 4 and self.masks.constant_band(mask, axes.shape)):
                return shown, mask
            # Under a finite fill, a query that sees no key attends to all of them alike.
            return E.where(self._sees_a_key(visible, axes), shown, _ZERO), mask
        return None

    def _sees_a_key(self, visible: Expr, axes: ScoreAxes) -> Expr:
        over, keys = axes.stored_shape(visible), tuple(d for d in axes.parts_of(KEY) if d in E.varying_axes(visible))
        if not keys:
            return visible
        shape = tuple(1 if axis in keys else size for axis, size in enumerate(over))
        return E.load(self._store(E.reduce("amax", visible), "bool", shape, over, keys).expand(axes.shape))

    def with_stored_mask(self, step: Attention, bias: Expr, axes: ScoreAxes, *, nan_rows: bool) -> Attention:
        if len(axes.shape) == 4 and (band := self.masks.constant_band(E.cast(bias, step.out.dtype), axes.shape)):
            return with_bands(step, [band])
        kept, bias = axes.varying(bias) | {KEY}, axes.merged(bias)
        shape = tuple(size if axis in kept else 1 for axis, size in enumerate(step.scores))
        value, reduced = (_with_nan_rows(bias), (KEY,)) if nan_rows else (bias, ())
        return replace(step, mask=self._store(value, step.out.dtype, shape, reduced=reduced).expand(step.scores))

    def with_mask(self, step: Attention, mask: Expr, axes: ScoreAxes, *, nan_rows: bool) -> Attention:
        """As a band and the least that has to be stored. A finite fill becomes -inf in each row that sees a key."""
        nan_rows = nan_rows and not self.masks.is_finite(mask)
        stored = self.with_stored_mask(step, mask, axes, nan_rows=nan_rows)
        *loops, simpler = [stored] if nan_rows else self.masks.simplify(stored, axes.merged(mask))
        assert isinstance(simpler, Attention)
        self._pending += loops
        return simpler

    def with_score(self, step: Attention, score: Expr, axes: ScoreAxes) -> Attention:
        """Its operands are inlined where that is cheap."""
        finer, expanded = axes.expanded(self._definitions, score)
        compact = self._compact(expanded, finer, "float32")
        return replace(step, score=finer.merged(compact) if _is_cheap(compact, finer) else axes.merged(score))

    def _once(self, step: Attention, bias: Expr, axes: ScoreAxes, nan_rows: bool) -> Attention | None:
        """For a bias that repeats along the batch, as a shifted window's does from image to image."""
        shape, last = (*axes.stored_shape(bias)[:-1], axes.shape[-1]), len(axes.shape) - 1
        value, reduced = (_with_nan_rows(bias), (last,)) if nan_rows else (bias, ())
        load = axes.merged(E.load(self._store(value, step.out.dtype, shape, reduced=reduced).expand(axes.shape)))
        if load.plain_view:
            return replace(step, mask=load.plain_view)
        return None if step.masked_fill else _with_term(step, load)

    def _inlined(self, step: Attention, bias: Expr, axes: ScoreAxes, nan_rows: bool) -> Attention | None:
        varying, dtype = axes.varying(bias), step.out.dtype
        stored = highest(math.prod(size for axis, size in enumerate(step.scores) if axis in varying))
        if QUERY not in varying or stored <= (_FEW_ELEMENTS if BATCH in varying else _CACHED_ELEMENTS):
            return None
        axes, bias = axes.expanded(self._definitions, bias)
        can_repeat = HEAD in varying and len(axes.parts_of(KEY)) == 1
        is_small = axes.elements(bias) <= min(stored // 2, _CACHED_ELEMENTS)
        if can_repeat and is_small and (repeating := self._once(step, bias, axes, nan_rows)):
            return repeating
        hiding, selections = list[Expr](), list[Expr]()
        terms = self._terms(bias, axes, hiding, selections)
        if selections and len(hiding) > 1 and not all(map(self.masks.is_boolean, selections)):
            return None  # a sum of masks keeps its finite fills, which do not hide a NaN in the bias
        if not terms or (hiding and axes.varying(_sum(hiding)) >= varying):
            return None
        if terms := [term for term in terms if term is not _ZERO]:  # cross-attention may have zeros for its bias
            weights = self._compact(_sum(terms), axes, dtype)
            if any(axes.elements(load) * 2 > stored and not load.args for load in E.loads(weights)):
                return None
            if not hiding and weights.plain_view and can_repeat:
                return self._once(step, bias, axes, nan_rows)
            step = replace(_with_term(step, axes.merged(weights)), masked_fill=step.masked_fill or bool(selections))
        if not hiding:
            return step
        return self.with_mask(step, _sum(hiding), axes, nan_rows=nan_rows)

    def with_inlined(self, step: Attention, bias: Expr, axes: ScoreAxes, *, nan_rows: bool) -> Attention | None:
        """The step, which has no mask yet, with this bias. None unless that should beat storing it."""
        operands = (step.query, step.key, step.value)
        if step.query.dtype not in HALF_TYPES or not all(view.rows_are_aligned() for view in operands):
            return None
        with contextlib.suppress(SizeDependent):
            if all(view.shape[3] % 8 == 0 and view.shape[3] <= _MAX_WIDTH for view in operands):
                return self._inlined(step, bias, axes, nan_rows)
        return None


def inline_biases(graph: Graph, find_band: BandFinder) -> None:
    if not any(isinstance(step, Attention) and step.mask for step in graph.steps):
        return
    biases, steps = Biases(Definitions(graph), find_band), list[Step]()
    for step in graph.steps:
        if isinstance(step, Attention) and step.mask and step.is_plain:
            bias, axes = E.load(step.mask), ScoreAxes(step.scores)
            step = biases.with_inlined(replace(step, mask=None), bias, axes, nan_rows=False) or step
            steps += (replace(loop, origins=step.origins) for loop in biases.take_loops())
        steps.append(step)
    graph.steps = steps
