"""The reference of attention's backward pass, and sample operands that a forward pass could have left."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.steps import Loop
from ...ir.view import allocate
from ..attention import Attention
from ..attention.check import dropout_factors, fill_blocks
from ..comparison import compare, compare_elements, precisions
from ..loop.interpreter import Interpreter
from ..reference import Noise, Tensors, distinct, expected, prepare_inputs, read, rounded, with_result
from . import AttentionGradient

_MAX_SCORES = 2**25  # in memory at once
_FLOOR = 0.1  # of the largest gradient's typical size: the terms of a smaller one may have cancelled


@dataclass
class _Slab:
    """Some queries of one entry of the batch. Matrices are in float32, and heads that share keys are further rows."""

    step: Attention
    tensors: Tensors
    entry: int
    rows: slice

    def __post_init__(self) -> None:
        self.key, self.value = (
            read(self.tensors, view)[self.entry].float() for view in (self.step.key, self.step.value)
        )
        self.query = self.grouped(self.of(read(self.tensors, self.step.query)))
        self.products = self.by_head(self.query @ self.key.mT)
        rows = torch.arange(self.products.shape[1], device=self.key.device) + self.rows.start
        self.dropout = dropout_factors(self.step, self.tensors, self.entry, rows)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[self.entry, :, self.rows]

    def grouped(self, matrices: torch.Tensor) -> torch.Tensor:
        return matrices.float().reshape(len(self.key), -1, matrices.shape[2])

    def by_head(self, matrices: torch.Tensor) -> torch.Tensor:
        return matrices.view(self.step.query.shape[1], -1, matrices.shape[2])

    def evaluate(self, value: Expr) -> torch.Tensor:
        """ACCUMULATOR stands for the unscaled products."""
        loop = domain.narrow(Loop(allocate(value.dtype, self.step.scores), value), 0, self.entry, 1)
        loop = domain.narrow(loop, 2, self.rows.start, self.products.shape[1])
        return Interpreter(loop, self.tensors, self.products[None], None).run()[0].expand_as(self.products)


def _slabs(step: Attention, tensors: Tensors) -> Iterator[tuple[_Slab, torch.Tensor]]:
    """Each with what its softmax is given."""
    (batch, heads, queries, keys), visible = step.scores, step.visible
    if step.blocks:
        tables = step.blocks.tables(step.scores)
        visible = step.blocks.seen(tables, visible, step.scores)
        for table in tables:
            tensors = with_result(table, tensors, *expected(table, tensors))
    height = max(1, _MAX_SCORES // (heads * keys))
    for entry, top in itertools.product(range(batch), range(0, queries, height)):
        slab = _Slab(step, tensors, entry, slice(top, top + height))
        yield slab, slab.evaluate(step.masked_scores(E.ACCUMULATOR, visible))


def run_forward(step: Attention, tensors: Tensors) -> None:
    """Writes the result and the log-sums of all queries."""
    assert step.log_sums is not None
    for slab, scores in _slabs(step, tensors):
        probs = slab.grouped(torch._safe_softmax(scores, -1).mul_(slab.dropout))
        slab.of(read(tensors, step.out)).copy_(slab.by_head(probs @ slab.value))
        slab.of(read(tensors, step.log_sums)).copy_(scores.logsumexp(-1))


@expected.register
def _(step: AttentionGradient, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    forward, grad_out = step.forward, read(tensors, step.grad_out)
    operands = {"query": forward.query, "key": forward.key, "value": forward.value}
    sums = {name: grad_out.new_zeros(view.shape, dtype=torch.float32) for name, view in operands.items()}
    biases = [grad_out.new_zeros(bias.out.shape, dtype=torch.float64) for bias in step.biases]
    for slab, scores in _slabs(forward, tensors):
        hidden, grad = scores == -torch.inf, slab.of(grad_out).float()
        probs = (scores - slab.of(read(tensors, step.log_sums))[..., None]).clamp_(max=0).exp_().masked_fill_(hidden, 0)
        delta = (grad * slab.of(read(tensors, forward.out))).sum(-1)
        if step.grad_log_sums:
            delta -= slab.of(read(tensors, step.grad_log_sums))
        grad_scores = slab.by_head(slab.grouped(grad) @ slab.value.mT).mul_(slab.dropout)
        grad_scores.sub_(delta[..., None]).mul_(probs)

        def times(factor: Expr) -> torch.Tensor:
            return slab.evaluate(step.of_products(factor, E.ACCUMULATOR)).masked_fill(hidden, 0) * grad_scores  # noqa: B023

        for bias, total in zip(step.biases, biases, strict=True):
            places = slab.evaluate(bias.place).flatten().long().clamp(0, len(total) - 1)
            terms = times(bias.factor).flatten().double()
            if forward.mask:  # with as many places as scores, or under deterministic algorithms, bincount will not do
                total.index_add_(0, places, terms)
            else:
                total += places.bincount(terms, len(total))
        grad_products = slab.grouped(times(step.slope) if step.slope else grad_scores) * forward.scale
        slab.of(sums["query"]).copy_(slab.by_head(grad_products @ slab.key))
        sums["key"][slab.entry] += grad_products.mT @ slab.query
        sums["value"][slab.entry] += slab.grouped(probs.mul_(slab.dropout)).mT @ slab.grouped(grad)
    return [*(rounded(sums[name], view.dtype) for name, view in step.gradients.items()), *(x.float() for x in biases)]


@prepare_inputs.register
def _(step: AttentionGradient, tensors: Tensors, generator: torch.Generator) -> None:
    forward = step.forward
    for view in (forward.key, forward.value, step.grad_out):
        distinct(tensors, view).normal_(generator=generator)
    prepare_inputs(forward, tensors, generator)
    if forward.blocks:
        fill_blocks(forward.blocks, tensors, forward.scores, step.transposed_blocks)
    run_forward(forward, tensors)


@compare.register
def _(step: AttentionGradient, tensors: Tensors, results: list[torch.Tensor], wanted: list[torch.Tensor]) -> None:
    """Rounding errors follow the size of a row, and a key that many queries heed has a far larger one than the rest."""
    rows = [want.float().nan_to_num(0, 0, 0).square_().mean(-1, keepdim=True) for want in wanted]
    floor = _FLOOR * max(float(each.mean()) for each in rows[: len(step.gradients) or None]) ** 0.5
    for got, want, squares in zip(results, wanted, rows, strict=True):
        size = squares.sqrt() + (float(squares.mean()) ** 0.5 + floor or 1)
        compare_elements(step, tensors, [got / size], [want / size], with_noise=False)


@precisions.register
def _(step: AttentionGradient, dtype: str) -> list[str]:
    return [step.forward.query.dtype]
