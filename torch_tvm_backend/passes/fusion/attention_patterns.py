"""Attention that is written out becomes the fused step.

Before: softmax(q @ k.mT * scale + bias) @ v
After:  attention(q, k, v, mask=bias, scale=scale)
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.steps import Loop, Step, copy
from ...ir.view import HALF_TYPES, Shape, View, allocate, allocate_rows
from ...ops.attention import Attention
from ...ops.contraction import Matmul
from ..simplify.attention_operands import BandFinder, Masks, with_bands
from ..simplify.dead_code import remove_dead_steps
from ..simplify.definitions import Definitions

_MAX_WIDTH = 512
_HIDDEN = E.const(-math.inf, "float32")


@dataclass(frozen=True)
class _Scores:
    """product * scale + bias"""

    product: Matmul
    scale: float
    bias: Expr | None = None
    masked_fill: bool = False  # whether the bias's -inf replaces the score

    def times(self, factor: float) -> _Scores:
        return replace(self, scale=self.scale * factor, bias=self.bias and self.bias * factor)

    def plus(self, term: Expr) -> _Scores:
        return replace(self, bias=term if self.bias is None else self.bias + term)


def _load_as(view: View, shape: Shape) -> Expr | None:
    reshaped = view.reshape(shape)
    return E.load(reshaped) if reshaped else None


def _softmax_input(loop: Loop) -> tuple[Expr, bool] | None:
    """The logits, and whether it is a safe softmax, which gives zeros and not NaN for a row of -inf."""
    row_max = next((node for node in E.walk(loop.value) if node.op == "amax"), None)
    if row_max is None or loop.reduced != (loop.out.rank - 1,):
        return None
    power = E.apply("exp", row_max.args[0] - row_max)
    plain = power * (1.0 / E.reduce("sum", power))
    safe = E.where(E.apply("eq", row_max, -math.inf), 0, plain)
    return (row_max.args[0], loop.value is safe) if loop.value in (plain, safe) else None


class _Matcher:
    def __init__(self, graph: Graph, find_band: BandFinder) -> None:
        self._definitions, self._uses = Definitions(graph), Uses(graph)
        self._masks = Masks(self._definitions, find_band)
        self._biases: dict[tuple[Expr, str, Shape], View] = {}
        self._batch_split: tuple[int, int] | None = None  # (axis, size) of a split under which a bias is affine

    def _has_one_reader(self, view: View) -> bool:
        return len(self._uses.readers[view.buffer]) == 1 and view.buffer not in self._uses.outputs

    def _softmax(self, weights: View) -> Loop | None:
        """The reduction that makes the weights, behind any casts and copies that keep the elements in order."""
        while self._has_one_reader(weights) and isinstance(loop := self._definitions.writer(weights), Loop):
            if loop.place or loop.out.numel != weights.numel or E.load(loop.out) is not _load_as(weights, loop.shape):
                return None
            if loop.reduced:
                return loop if loop.shape[-2:] == weights.shape[-2:] else None
            value = loop.value.args[0] if loop.value.op == "round_to" else loop.value
            if value.op != "load" or value.args or value.attr.dtype not in (*HALF_TYPES, "float32"):
                return None
            if (reshaped := value.attr.reshape(weights.shape)) is None:
                return None
            weights = reshaped
        return None

    def _scores(self, value: Expr, shape: Shape, in_16_bits: bool) -> _Scores | None:
        """The fused step stores a bias in 16 bits, so it takes one only where eager adds it `in_16_bits` too."""
        if value.op == "load":
            return self._stored_scores(value, shape) if not value.args and self._has_one_reader(value.attr) else None
        for hidden, kept in ((1, 2), (2, 1)) if value.op == "where" else ():
            fill = self._definitions.defining_op(value.args[hidden])
            if fill is _HIDDEN and (scores := self._scores(value.args[kept], shape, in_16_bits)):
                choices = {hidden: _HIDDEN, kept: scores.bias or E.const(0, "float32")}
                return replace(scores, bias=E.where(value.args[0], choices[1], choices[2]), masked_fill=True)
        orders = {"add": (1, -1), "mul": (1, -1), "div": (1,)}.get(value.op, ())
        for inner, other in (value.args[::order] for order in orders):
            if value.op == "add":
                if in_16_bits and (scores := self._scores(inner, shape, in_16_bits)):
                    return scores.plus(other)
            elif (
                other.op == "const" and 0 < other.attr < math.inf and (scores := self._scores(inner, shape, in_16_bits))
            ):
                return scores.times(other.attr if value.op == "mul" else 1 / other.attr)
        return None

    def _stored_scores(self, load: Expr, shape: Shape) -> _Scores | None:
        writer, view = self._definitions.writer(load.attr), load.attr
        if isinstance(writer, Matmul):
            value, out = writer.epilogue.value, writer.epilogue.out
            if out.shape[1:] != shape[-2:] or out.numel != view.numel or _load_as(out, shape) is not load:
                return None
            if value.op == "mul" and value.args[0] is E.ACCUMULATOR and value.args[1].op == "const":
                return _Scores(writer, value.args[1].attr)
            return _Scores(writer, 1.0) if value is E.ACCUMULATOR else None
        if definition := self._definitions.of(load):
            return self._scores(definition, shape, view.dtype in HALF_TYPES)
        if isinstance(writer, Loop):
            self._batch_split = self._batch_split or domain.find_split(view, writer.out)
        return None

    def _operand(self, view: View, heads: Shape, steps: list[Step]) -> View:
        view = view.split(0, *heads)
        source = self._definitions.source(E.load(view)).attr
        if usable := next((each for each in (source, view) if each.rows_are_aligned()), None):
            return usable
        steps.append(copy(view, dense := allocate(view.dtype, view.shape)))
        return dense

    def _destination(self, out: View) -> tuple[View, list[Step]]:
        """Where the result is copied to, as when heads are joined, and those copies."""
        reader = self._uses.steps[min(self._uses.readers[out.buffer])] if self._has_one_reader(out) else None
        if isinstance(reader, Loop) and reader.is_copy and reader.out.covers_buffer and reader.out.numel == out.numel:
            read = reader.value.attr
            alone = self._definitions.writer(reader.out) is reader
            if alone and read.covers_buffer and (mapping := domain.locate(out, read)):
                moved = View(reader.out.buffer, out.shape, *mapping.carry(reader.out.strides, reader.out.offset))
                if moved.rows_are_aligned():
                    final, later = self._destination(moved)
                    return final, [reader, *later]
        return out, []

    def _with_bias(self, step: Attention, bias: Expr, shape: Shape, safe: bool) -> list[Step]:
        """The axes of `shape` before the last three make up the batch."""
        scores, varying = (*step.query.shape[:3], shape[-1]), E.varying_axes(bias)
        if len(shape) == 4 and (band := self._masks.constant_band(E.cast(bias, step.out.dtype), shape)):
            return [with_bands(step, [band])]
        if not safe:  # the fused step gives zeros for a row of -inf
            bias = E.where(E.apply("eq", E.reduce("amax", bias), -math.inf), math.nan, bias)
        key, steps = (bias, step.out.dtype, shape), list[Step]()
        if key not in self._biases:
            batch = set(range(len(shape) - 3))
            kept = varying | {len(shape) - 1} | (batch if varying & batch else set())
            mask = allocate_rows(step.out.dtype, [size if axis in kept else 1 for axis, size in enumerate(shape)])
            mapping = domain.Mapping(mask.shape, tuple((axis, 1) for axis in range(len(shape))), (0,) * len(shape))
            steps.append(Loop(mask, domain.remap_value(bias, mapping), () if safe else (len(shape) - 1,)))
            merged = mask.reshape((math.prod(mask.shape[:-3]), *mask.shape[-3:]))
            assert merged is not None
            self._biases[key] = merged.expand(scores)
        return [*steps, replace(step, mask=self._biases[key])]

    def replacements(self, last: Matmul) -> dict[Step, list[Step]]:
        """The new steps for each old one. Empty unless `last` multiplies attention's weights with its values."""
        dtype = last.x.dtype
        if dtype not in HALF_TYPES or last.epilogue.value is not E.ACCUMULATOR or last.epilogue.out.dtype != dtype:
            return {}
        softmax = self._softmax(last.x)
        if softmax is None or softmax.out.rank not in (3, 4) or not (found := _softmax_input(softmax)):
            return {}
        (logits, safe), shape, self._batch_split = found, softmax.shape, None
        scores = self._scores(logits, shape, False)
        if (
            scores is None and self._batch_split and self._batch_split[0] == 0 and len(shape) == 4
        ):  # as for Swin's windows
            finer = domain.split(
                replace(softmax, value=logits), 0, shape[0] // self._batch_split[1], self._batch_split[1]
            )
            scores, shape = self._scores(finer.value, finer.shape, False), finer.shape
        if scores is None or not scores.product.x.dtype == scores.product.epilogue.out.dtype == dtype:
            return {}
        operands = (scores.product.x, scores.product.weight.permute(0, 2, 1), last.weight)
        if any(view.shape[2] % 8 or view.shape[2] > _MAX_WIDTH for view in operands):
            return {}
        heads, steps = (1, *softmax.shape[:-2])[-2:], list[Step]()
        query, key, value = (self._operand(view, heads, steps) for view in operands)
        out, copies = self._destination(last.epilogue.out.split(0, *heads))
        step = Attention(query, key, value, None, out, float(scores.scale), False, masked_fill=scores.masked_fill)
        steps += self._with_bias(step, scores.bias, shape, safe) if scores.bias else [step]
        origins = scores.product.origins + softmax.origins + last.origins
        return {last: [replace(each, origins=origins) for each in steps]} | {each: [] for each in copies}


def fuse_attention(graph: Graph, find_band: BandFinder) -> None:
    remove_dead_steps(graph)
    products = [step for step in graph.steps if isinstance(step, Matmul) and step.x.dtype in HALF_TYPES]
    if len(products) < 2:
        return
    matcher = _Matcher(graph, find_band)
    replacements = {old: new for product in products for old, new in matcher.replacements(product).items()}
    graph.steps = [new for step in graph.steps for new in replacements.get(step, [step])]
