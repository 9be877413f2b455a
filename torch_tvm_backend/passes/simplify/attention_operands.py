"""Folds into an attention step what models do to its operands: scaling queries, repeating keys, building masks.

Before: attention(q * 0.125, repeat_kv(k), repeat_kv(v), mask=where(causal & not_padding, 0, -inf))
After:  attention(q, k, v, scale=0.125, causal=True, mask=where(not_padding, 0, -inf))
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.graph import Graph
from ...ir.size import largest, smallest, surely_le
from ...ir.steps import Loop, Pair, Step
from ...ir.view import Shape, View, allocate_rows
from ...ops.attention import HIDING, Attention
from .definitions import Definitions
from .shared_heads import shared_heads

# From a constant mask's producers, its expression and its shape: the range of key - query that it shows, if a band.
BandFinder = Callable[[list[Step], Expr, Shape], Pair | None]


def _without_repeated_keys(definitions: Definitions, step: Attention) -> Attention:
    for key, value in shared_heads(definitions, step.key, step.value):
        repeats = key.distinct != key.numel or value.distinct != value.numel  # which no kernel with dropout takes
        if key.rows_are_aligned() and value.rows_are_aligned() and not (step.dropout and repeats):
            return replace(step, key=key, value=value)
    return step


def _with_unscaled_query(definitions: Definitions, step: Attention) -> Attention:
    value = definitions.of(definitions.source(E.load(step.query)))
    if value is None or value.op != "mul" or value.args[1].op != "const" or not 0 < value.args[1].attr <= 1:
        return step
    query = definitions.source(value.args[0])
    if query.op != "load" or query.args or query.attr.dtype != step.query.dtype:
        return step
    is_usable = query.attr.rows_are_aligned() and query.attr.distinct == query.attr.numel
    return replace(step, query=query.attr, scale=step.scale * value.args[1].attr) if is_usable else step


def _intersection(*bands: Pair) -> Pair:
    lows, highs = zip(*bands, strict=True)
    return functools.reduce(largest, lows), functools.reduce(smallest, highs)


def _shows_each_query_a_key(band: Pair, shape: Shape) -> bool:
    """Only then does a finite fill value hide as -inf does."""
    return surely_le(largest(band[0], 0), band[1]) and surely_le(shape[2] + band[0], shape[3])


class Masks:
    def __init__(self, definitions: Definitions, find_band: BandFinder) -> None:
        self._definitions, self._find_band = definitions, find_band
        self._bands: dict[tuple[Expr, Shape], Pair | None] = {}
        self._built: dict[tuple[Expr, str, Shape], View] = {}

    def _conjuncts(self, condition: Expr) -> list[Expr]:
        node = self._definitions.defining_op(condition)
        if node.op == "and":
            return [part for arg in node.args for part in self._conjuncts(arg)]
        if node.op == "not" and (inner := self._definitions.defining_op(node.args[0])).op == "not":
            return self._conjuncts(inner.args[0])
        return [self._definitions.source(condition)]

    def _conditions(self, mask: Expr) -> list[Expr] | None:
        """For a mask of only 0 and -inf: the conditions whose conjunction makes it 0."""
        mask, hidden = self._definitions.defining_op(mask), E.const(-math.inf, "float32")
        if mask.op == "const" and mask.attr == 0:
            return []
        if mask.op == "add":
            first, second = map(self._conditions, mask.args)
            return None if first is None or second is None else first + second
        if mask.op == "where":
            condition, yes, no = mask.args
            for visible, kept, other in ((condition, yes, no), (~condition, no, yes)):
                if self._definitions.defining_op(other) is hidden and (rest := self._conditions(kept)) is not None:
                    return self._conjuncts(visible) + rest
        return None

    def _finite_conditions(self, mask: Expr) -> tuple[list[Expr], float] | None:
        """The conditions and the fill value of a mask that hides with a large negative number."""
        mask = self._definitions.defining_op(mask)
        if mask.op == "where":
            condition, (yes, no) = mask.args[0], map(self._definitions.defining_op, mask.args[1:])
            for visible, kept, other in ((condition, yes, no), (~condition, no, yes)):
                if kept.op == other.op == "const" and kept.attr == 0 and other.attr <= HIDING:
                    return self._conjuncts(visible), other.attr
        return None

    def is_finite(self, mask: Expr) -> bool:
        """Whether it is known to hold only 0 and a finite fill value."""
        found = self._finite_conditions(mask)
        return found is not None and found[1] > -math.inf

    def is_boolean(self, mask: Expr) -> bool:
        """Whether it is known to hold only 0 and -inf."""
        return self._conditions(mask) is not None

    def without_true_conjuncts(self, condition: Expr, shape: Shape) -> Expr:
        """transformers starts its masks from `query >= 0`, which makes a row of padding look two-dimensional."""
        rest = [each for each in self._conjuncts(condition) if self._band(each, shape) != (1 - shape[2], shape[3] - 1)]
        return functools.reduce(operator.and_, rest) if rest else condition

    def _band(self, mask: Expr, shape: Shape) -> Pair | None:
        if not self._definitions.is_constant(mask):
            return None
        key = self._definitions.inlined(mask), shape
        if key not in self._bands:
            self._bands[key] = self._find_band(self._definitions.producers(key[0]), *key)
        return self._bands[key]

    def constant_band(self, mask: Expr, shape: Shape) -> Pair | None:
        """The band that can replace an additive mask."""
        band = self._band(mask, shape)
        return band if band and _shows_each_query_a_key(band, shape) else None

    def _mask(self, conditions: list[Expr], fill: float, like: View, steps: list[Step]) -> View:
        """Built once for all layers, and only along the axes on which it depends."""
        visible, hidden = functools.reduce(operator.and_, dict.fromkeys(conditions)), E.const(-math.inf, "float32")
        if fill > -math.inf:  # a finite fill matters only in a fully masked row, which attends to all keys
            hidden = E.where(E.reduce("amax", E.cast(visible, "int32")) > 0, hidden, fill)
        value = E.where(visible, E.const(0, "float32"), hidden)
        key = value, like.dtype, like.shape
        if key not in self._built:
            shape = tuple(n if d in E.varying_axes(value) else 1 for d, n in enumerate(like.shape[:3]))
            out = allocate_rows(like.dtype, (*shape, like.shape[3])).expand(like.shape)
            loop = Loop(out, value, (3,) if fill > -math.inf else ())
            self._built[key] = loop.out
            for axis, size in enumerate(shape):
                loop = domain.narrow(loop, axis, 0, size)
            steps.append(loop)
        return self._built[key]

    def simplify(self, step: Attention, value: Expr | None = None) -> list[Step]:
        """`value` is what the mask holds, where its loop is not in the graph yet."""
        if step.mask is None:
            return [step]
        value, shape = value or E.load(step.mask), step.mask.shape
        conditions, fill = self._conditions(value), -math.inf
        if conditions is None:
            if band := self.constant_band(value, shape):
                return [with_bands(replace(step, mask=None), [band])]
            if not (finite := self._finite_conditions(value)):
                return [step]
            conditions, fill = finite
        bands = {condition: band for condition in conditions if (band := self._band(condition, shape))}
        everything = 1 - shape[2], shape[3] - 1
        if fill > -math.inf:
            if bands.keys() == set(conditions) and _shows_each_query_a_key(_intersection(*bands.values()), shape):
                return [with_bands(replace(step, mask=None), list(bands.values()))]
            # A fully masked row attends to keys outside any band.
            bands = {condition: band for condition, band in bands.items() if band == everything}
        rest, steps = [condition for condition in conditions if condition not in bands], list[Step]()
        mask = self._mask(rest, fill, step.mask, steps) if rest else None
        simpler = with_bands(replace(step, mask=mask), list(bands.values()))
        if mask and not (mask.has_strides(step.mask.strides) and simpler.diagonals == step.diagonals):
            simpler = replace(simpler, boolean=True)  # an op that is otherwise unchanged keeps its tuning records
        return [*(replace(each, origins=step.origins) for each in steps), simpler]


def with_bands(step: Attention, bands: list[Pair]) -> Attention:
    band, plain = _intersection(step.diagonals, *bands), replace(step, causal=False, band=None)
    simpler = (replace(plain, masked_fill=step.masked_fill and step.mask is not None), replace(plain, causal=True))
    return next((each for each in simpler if each.diagonals == band), replace(plain, band=band))


def simplify_attention(graph: Graph, find_band: BandFinder) -> None:
    if not any(isinstance(step, Attention) for step in graph.steps):
        return
    definitions = Definitions(graph)
    masks, steps = Masks(definitions, find_band), list[Step]()
    for step in graph.steps:
        if isinstance(step, Attention) and step.log_sums and (graph.training or step.dropout):
            steps.append(_without_repeated_keys(definitions, step))  # the backward pass must find the very same scores
        elif isinstance(step, Attention):
            steps += masks.simplify(_without_repeated_keys(definitions, _with_unscaled_query(definitions, step)))
        else:
            steps.append(step)
    graph.steps = steps
