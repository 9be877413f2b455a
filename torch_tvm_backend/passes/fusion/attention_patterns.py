"""Attention that is written out becomes the fused step.

Before: softmax(cap * tanh(q @ k.mT * scale) + bias) @ v
After:  attention(q, k, v, mask=bias, score=cap * tanh(score * scale))

Before: softmax(cat([q @ k.mT, sink], -1))[..., :-1] @ v
After:  out, log_sums = attention(q, k, v); out * sigmoid(log_sums - sink)
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.steps import Loop, Step, copy
from ...ir.view import HALF_TYPES, Shape, View, allocate
from ...ops.attention import Attention
from ...ops.contraction import Matmul
from ..simplify.attention_biases import Biases
from ..simplify.attention_operands import BandFinder
from ..simplify.dead_code import remove_dead_steps
from ..simplify.definitions import Definitions
from ..simplify.score_axes import BATCH, HEAD, KEY, QUERY, ScoreAxes

_MAX_WIDTH = 512
_MAX_SCORE_NODES = 60  # a score is unrolled over many accumulators
_HIDDEN = E.const(-math.inf, "float32")


@dataclass(frozen=True)
class _Scores:
    """score(product * scale) + bias"""

    product: Matmul
    chain: frozenset[Step]  # the steps that compute it, the product among them
    scale: float = 1.0
    score: Expr = E.ACCUMULATOR
    bias: Expr | None = None
    masked_fill: bool = False  # whether the bias's -inf replaces the score

    def times(self, factor: float) -> _Scores:
        scaled = replace(self, bias=self.bias and self.bias * factor)
        if self.score is E.ACCUMULATOR:
            return replace(scaled, scale=self.scale * factor)
        return replace(scaled, score=self.score * factor)

    def plus(self, term: Expr) -> _Scores:
        return replace(self, bias=term if self.bias is None else self.bias + term)

    def replaced(self, value: Expr, mask: Expr | None = None) -> _Scores:
        """With another function of the product."""
        new = _Scores(self.product, self.chain, score=value, bias=mask, masked_fill=mask is not None)
        if value.op == "mul" and value.args[0] is E.ACCUMULATOR and value.args[1].op == "const":
            return replace(new, scale=value.args[1].attr, score=E.ACCUMULATOR)
        return new

    @property
    def value(self) -> Expr:
        """All of it, as a function of the product."""
        value = E.substitute(self.score, {E.ACCUMULATOR: E.ACCUMULATOR * self.scale}) if self.scale != 1 else self.score
        if self.bias is None:
            return value
        total = value + self.bias
        return E.where(E.apply("eq", self.bias, _HIDDEN), _HIDDEN, total) if self.masked_fill else total


@dataclass(frozen=True)
class _Softmax:
    logits: Loop  # only its value and its shape count
    safe: bool  # it gives zeros and not NaN for a row of -inf
    readers: frozenset[Step]  # of the logits
    sink: Expr | None = None  # a further logit in each row, whose weight is dropped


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
    def __init__(self, graph: Graph, find_band: BandFinder, has_kernel: Callable[[Step], bool]) -> None:
        self._definitions, self._uses = Definitions(graph), Uses(graph)
        self._biases, self._has_kernel = Biases(self._definitions, find_band), has_kernel
        self._found: dict[Expr, _Scores | None] = {}  # for each load
        self._batch_split: int | None = None  # the inner size of a split under which a bias is affine

    def _has_one_reader(self, view: View) -> bool:
        return len(self._uses.readers[view.buffer]) == 1 and view.buffer not in self._uses.outputs

    def _softmax(self, weights: View) -> _Softmax | None:
        """What makes the weights, behind any casts and copies that keep the elements in order."""
        keys, first_key = weights.shape[2], None
        while self._has_one_reader(weights) and isinstance(loop := self._definitions.writer(weights), Loop):
            if first_key is None and loop.shape[-1:] == (keys + 1,) and weights.offset in (0, 1):
                first_key, weights = weights.offset, replace(weights, shape=(*weights.shape[:2], keys + 1), offset=0)
            if loop.place or loop.out.numel != weights.numel or E.load(loop.out) is not _load_as(weights, loop.shape):
                return None
            if loop.reduced:
                if loop.shape[-2:] != weights.shape[-2:] or not (found := _softmax_input(loop)):
                    return None
                softmax = _Softmax(replace(loop, value=found[0]), found[1], frozenset([loop]))
                return softmax if first_key is None else self._with_sink(softmax, first_key)
            value = loop.value.args[0] if loop.value.op == "round_to" else loop.value
            if value.op != "load" or value.args or value.attr.dtype not in (*HALF_TYPES, "float32"):
                return None
            if (reshaped := value.attr.reshape(weights.shape)) is None:
                return None
            weights = reshaped
        return None

    def _without_shift(self, logits: Expr, last: int) -> Expr:
        """Subtracting each row's maximum beforehand changes nothing."""
        value = self._definitions.of(logits)
        if value is None or value.op != "sub" or not (shift := value.args[1].plain_view):
            return logits
        row_max = self._definitions.writer(shift)
        if not isinstance(row_max, Loop) or row_max.reduced != (last,) or E.load(row_max.out) is not value.args[1]:
            return logits
        return value.args[0] if row_max.value is E.reduce("amax", value.args[0]) else logits

    def _with_sink(self, softmax: _Softmax, first_key: int) -> _Softmax | None:
        """For logits that are the scores and one more column, joined."""
        last, keys = softmax.logits.out.rank - 1, softmax.logits.shape[-1] - 1
        joined = self._without_shift(softmax.logits.value, last).plain_view
        if joined is None or softmax.safe:
            return None
        writers = [self._uses.steps[number] for number in self._uses.writers[joined.buffer]]
        pieces = {E.load(each.out): each for each in writers if isinstance(each, Loop) and each.is_elementwise}
        places = (first_key, keys), (0 if first_key else keys, 1)
        scores, sink = (pieces.get(E.load(joined.narrow(last, *place))) for place in places)
        if len(writers) != 2 or scores is None or sink is None:
            return None
        return _Softmax(replace(scores, origins=softmax.logits.origins), False, frozenset([scores]), sink.value)

    def _scores(self, value: Expr, shape: Shape, in_16_bits: bool) -> _Scores | None:
        """The fused step stores a bias in 16 bits, so it takes one only where eager adds it `in_16_bits` too."""
        if value.op == "load":
            if value not in self._found:
                self._found[value] = None if value.args else self._stored_scores(value, shape)
            return self._found[value]
        found = [self._scores(arg, shape, in_16_bits) for arg in value.args]
        if (scores := next(filter(None, found), None)) is None:
            return None
        parts = {n: each for n, each in enumerate(found) if each and each.product is scores.product}
        if len(parts) == 1 and (affine := self._affine(value, min(parts), scores, in_16_bits)):
            return affine
        args = [parts[n].value if n in parts else arg for n, arg in enumerate(value.args)]
        chain = frozenset[Step]().union(*(each.chain for each in parts.values()))
        return _Scores(scores.product, chain, score=Expr(value.op, value.dtype, args, value.attr))

    def _affine(self, value: Expr, place: int, scores: _Scores, in_16_bits: bool) -> _Scores | None:
        """Where `value` only scales, shifts or hides its argument at `place`, which is `scores`."""
        if value.op == "where" and place and self._definitions.defining_op(value.args[3 - place]) is _HIDDEN:
            choices = {3 - place: _HIDDEN, place: scores.bias or E.const(0, "float32")}
            return replace(scores, bias=E.where(value.args[0], choices[1], choices[2]), masked_fill=True)
        if value.op not in ("add", "mul", "div") or value.dtype != "float32" or (value.op == "div" and place):
            return None
        other = value.args[1 - place]
        if value.op == "add":
            return scores.plus(other) if in_16_bits or self._biases.masks.is_boolean(other) else None
        is_factor = other.op == "const" and 0 < other.attr < math.inf
        return scores.times(other.attr if value.op == "mul" else 1 / other.attr) if is_factor else None

    def _stored_scores(self, load: Expr, shape: Shape) -> _Scores | None:
        writer, view = self._definitions.writer(load.attr), load.attr
        if isinstance(writer, Matmul):
            out = writer.epilogue.out
            if out.shape[1:] != shape[-2:] or out.numel != view.numel or _load_as(out, shape) is not load:
                return None
            if (epilogue := domain.reshape(writer.epilogue, shape)) is None:
                return None
            scaled, bias = epilogue.value.args if epilogue.value.op == "add" else (epilogue.value, None)
            return replace(_Scores(writer, frozenset([writer])).replaced(scaled), bias=bias)
        if writer and (definition := self._definitions.of(load)):
            scores = self._scores(definition, shape, view.dtype in HALF_TYPES)
            return scores and replace(scores, chain=scores.chain | {writer})
        if isinstance(writer, Loop) and (split := domain.find_split(view, writer.out)) and split[0] == 0:
            self._batch_split = self._batch_split or split[1]
        return None

    def _is_private(self, scores: _Scores, softmax: _Softmax) -> bool:
        """Whether nothing else needs the chain's results, so that none of them is stored."""
        made, inside = {buffer for step in scores.chain for buffer in step.writes()}, scores.chain | softmax.readers
        readers = {self._uses.steps[number] for buffer in made for number in self._uses.readers[buffer]}
        loaded = {load.attr.buffer for value in (scores.value, softmax.sink) if value for load in E.loads(value)}
        return readers <= inside and made.isdisjoint({*loaded, *self._uses.outputs})

    def _logits(self, softmax: _Softmax) -> tuple[_Scores, ScoreAxes] | None:
        logits, self._batch_split, self._found = softmax.logits, None, {}
        scores = self._scores(logits.value, logits.shape, False)
        if scores is None and self._batch_split and logits.out.rank == 4:  # as for Swin's windows
            logits = domain.split(logits, 0, logits.shape[0] // self._batch_split, self._batch_split)
            scores = self._scores(logits.value, logits.shape, False)
        if scores is None or not self._is_private(scores, softmax) or len(E.walk(scores.score)) > _MAX_SCORE_NODES:
            return None
        return scores, ScoreAxes(logits.shape, (*[BATCH] * (logits.out.rank - 3), HEAD, QUERY, KEY))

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

    def _with_logits(self, step: Attention, scores: _Scores, axes: ScoreAxes, nan_rows: bool) -> Attention:
        biases, bias = self._biases, scores.bias
        if scores.score is not E.ACCUMULATOR:
            step = biases.with_score(step, scores.score, axes)
        if bias is None:
            return step
        with_mask = biases.with_mask if step.score or (step.masked_fill and not nan_rows) else biases.with_stored_mask
        return biases.with_inlined(step, bias, axes, nan_rows=nan_rows) or with_mask(
            step, bias, axes, nan_rows=nan_rows
        )

    def _normalized(self, step: Attention, sink: Expr) -> list[Step]:
        """With exp(sink) as a further term of each row's sum. A sink of -inf only makes a row of -inf NaN."""
        out, rows = step.out, step.out.shape[:3]
        sums, log_sums = allocate(out.dtype, out.shape, out.order()), allocate("float32", rows)
        sink = domain.remap_value(sink, domain.Mapping(out.shape, ((0, 1), (1, 1), (2, 1), None), (0,) * 4))
        share = 1.0 / (1.0 + E.apply("exp", sink - E.load(log_sums.unsqueeze(3).expand(out.shape))))
        return [replace(step, out=sums, log_sums=log_sums), Loop(out, E.load(sums) * share)]

    def replacements(self, last: Matmul) -> dict[Step, list[Step]]:
        """The new steps for each old one. Empty unless `last` multiplies attention's weights with its values."""
        dtype = last.x.dtype
        if dtype not in HALF_TYPES or last.epilogue.value is not E.ACCUMULATOR or last.epilogue.out.dtype != dtype:
            return {}
        softmax = self._softmax(last.x)
        if softmax is None or softmax.logits.out.rank not in (3, 4) or not (found := self._logits(softmax)):
            return {}
        (scores, axes), shape = found, softmax.logits.shape
        if not scores.product.x.dtype == scores.product.epilogue.out.dtype == dtype:
            return {}
        operands = (scores.product.x, scores.product.weight.permute(0, 2, 1), last.weight)
        if any(view.shape[2] % 8 or view.shape[2] > _MAX_WIDTH for view in operands):
            return {}
        nan_rows = not softmax.safe
        sink = softmax.sink and ScoreAxes((*shape[:-1], 1), axes.owners[-len(shape) :]).merged(softmax.sink)
        if scores.bias is None and (selection := self._biases.selection(scores.score, axes)):
            scores, nan_rows = scores.replaced(*selection), not self._biases.masks.is_finite(selection[1]) and nan_rows
        elif self._biases.may_hide(
            scores.score, axes
        ):  # no mask can then tell which keys count, or which rows are empty
            scores, sink = scores.replaced(scores.value), sink or (_HIDDEN if nan_rows else None)
        heads, steps = (1, *shape[:-2])[-2:], list[Step]()
        query, key, value = (self._operand(view, heads, steps) for view in operands)
        out, copies = self._destination(last.epilogue.out.split(0, *heads))
        step = Attention(query, key, value, None, out, float(scores.scale), False, masked_fill=scores.masked_fill)
        step = self._with_logits(step, scores, axes, nan_rows=nan_rows and not sink)
        fused = self._normalized(step, sink) if sink else [step]
        if (sink or step.score) and not self._has_kernel(fused[0]):
            return {}
        steps += [*self._biases.take_loops(), *fused]
        origins = scores.product.origins + softmax.logits.origins + last.origins
        return {last: [replace(each, origins=origins) for each in steps]} | {each: [] for each in copies}


def fuse_attention(graph: Graph, find_band: BandFinder, has_kernel: Callable[[Step], bool]) -> None:
    remove_dead_steps(graph)
    products = [step for step in graph.steps if isinstance(step, Matmul) and step.x.dtype in HALF_TYPES]
    if len(products) < 2:
        return
    matcher = _Matcher(graph, find_band, has_kernel)
    replacements = {old: new for product in products for old, new in matcher.replacements(product).items()}
    graph.steps = [new for step in graph.steps for new in replacements.get(step, [step])]
