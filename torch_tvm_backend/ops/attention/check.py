"""Attention's reference, and made-up operands that resemble a model's."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from ...ir import domain
from ...ir import expr as E
from ...ir.steps import Loop
from ...ir.view import Shape, View, allocate, ceil_div
from ..comparison import compare, compare_elements, precisions
from ..loop.interpreter import Interpreter
from ..reference import Noise, Tensors, device_of, distinct, expected, prepare_inputs, read, with_result
from . import Attention
from .blocks import Blocks
from .dropout import bit_of, group_of

_MAX_SCORES = 2**24  # for one entry of the batch, in memory at once
_MIN_ROWS = 8
_DOCUMENT_BLOCKS = 12
_SCORE_SPREAD = 3.0  # a standard deviation; with a flatter softmax the results would be smaller than the tolerance


def checked_rows(step: Attention) -> range:
    """All queries, or over long sequences an even spread up to the last. An odd step meets every place in a tile."""
    queries = step.query.shape[2]
    every = ceil_div(queries, max(_MIN_ROWS, _MAX_SCORES // (step.query.shape[1] * step.scores[3]))) | 1
    return range((queries - 1) % every, queries, every)


def _modified_scores(step: Attention, tensors: Tensors) -> Callable[[int, torch.Tensor], torch.Tensor]:
    """Gives a function of an entry of the batch and its scaled products in the checked rows."""
    value, visible, rows = step.score or E.ACCUMULATOR, step.visible, checked_rows(step)
    if step.blocks:
        tables = step.blocks.tables(step.scores)
        visible = step.blocks.seen(tables, visible, step.scores)
        for table in tables:
            tensors = with_result(table, tensors, *expected(table, tensors))
    loop = Loop(allocate("float32", step.scores), E.where(visible, value, -torch.inf) if visible else value)
    loop = domain.narrow(loop, 2, rows.start, len(rows), rows.step)
    return lambda entry, scores: Interpreter(domain.narrow(loop, 0, entry, 1), tensors, scores[None], None).run()[0]


def dropout_factors(step: Attention, tensors: Tensors, entry: int, rows: torch.Tensor) -> torch.Tensor | float:
    """What the probabilities of these queries are multiplied by, in one entry of the batch."""
    if step.dropout is None:
        return 1.0
    keys, rows = torch.arange(step.scores[3], device=rows.device, dtype=torch.int32), rows.int()[:, None]
    dropout = replace(step.dropout, seeds=step.dropout.seeds.narrow(0, entry, 1))
    groups = allocate("int32", (1, step.scores[1], len(rows), ceil_div(len(keys), 16) * 4))
    loop = Loop(groups, dropout.kept(E.INTEGER_ACCUMULATOR, E.position(3, 4)))
    words = Interpreter(loop, tensors, group_of(rows)[None, None], None).run()[0]
    return (words[..., group_of(keys)] >> bit_of(rows, keys) & 1).float() * dropout.scale


def _sequences(step: Attention, tensors: Tensors, view: View) -> Iterable[torch.Tensor]:
    """The keys or the values of each entry of the batch."""
    if step.pages is None:
        return read(tensors, view)
    table = Loop(allocate("int64", (step.scores[0], step.pages.count)), step.pages.number)
    return (read(tensors, view)[row].transpose(0, 1).flatten(1, 2) for row in expected(table, tensors)[0])


@expected.register
def _(step: Attention, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    """The results in the checked rows, from one entry of the batch at a time."""
    masks = [read(tensors, step.mask)] if step.mask else []
    operands = (
        read(tensors, step.query),
        *(_sequences(step, tensors, view) for view in (step.key, step.value)),
        *masks,
    )
    device, (low, high), results = tensors[step.query.buffer].device, step.diagonals, []
    rows, modified = torch.tensor(checked_rows(step), device=device), _modified_scores(step, tensors)
    distances = torch.arange(step.scores[3], device=device) - rows[:, None]
    hidden = (distances < low) | (distances > high)
    for entry, (query, key, value, *mask) in enumerate(zip(*operands, strict=True)):
        groups = query[:, rows].float().reshape(len(key), -1, query.shape[2])  # of the heads that share their keys
        scores = modified(entry, (groups @ key.float().mT * step.scale).view(len(query), len(rows), -1))
        scores = sum((each[:, rows] for each in mask), scores).masked_fill(hidden, -torch.inf)
        if step.masked_fill and mask:
            scores.masked_fill_(mask[0][:, rows] == -torch.inf, -torch.inf)
        weights = torch._safe_softmax(scores, -1).mul_(dropout_factors(step, tensors, entry, rows))
        out = (
            (weights.reshape(len(key), -1, key.shape[1]) @ value.float())
            .view(len(query), len(rows), -1)
            .to(query.dtype)
        )
        results.append([out, scores.amax(-1) if step.only_max else scores.logsumexp(-1)] if step.log_sums else [out])
    return [torch.stack(each) for each in zip(*results, strict=True)]


def fill_blocks(blocks: Blocks, tensors: Tensors, scores: Shape, transposed: Blocks | None = None) -> None:
    """As for packed documents: partial blocks at both ends of each row's run, and full ones between."""
    (rows, columns), device = map(ceil_div, scores[2:], blocks.size), device_of(tensors)
    row, column = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)
    last = (row + 1) * columns // rows - 1
    first = last - last % _DOCUMENT_BLOCKS if rows > 1 else 0
    live, inner = (column >= first) & (column <= last), (column > first) & (column < last)
    sides = [(blocks, row, column), *([(transposed, column, row)] if transposed else [])]
    for side, down, across in sides:  # a list's length may be a symbol of its own
        for each in side.lists:
            live &= (down < min(each.counts.shape[2], each.indices.shape[2])) & (across < each.indices.shape[3])
    for side, down, _ in sides:
        for each, table in zip(side.lists, (live & ~inner, live & inner) if side.full else (live,), strict=True):
            table = table if down is row else table.T
            counts, indices = (distinct(tensors, view).zero_() for view in (each.counts, each.indices))
            held, room = min(len(table), counts.shape[2], indices.shape[2]), min(table.shape[1], indices.shape[3])
            counts[:, :, :held] = table[:held].sum(1)
            indices[:, :, :held, :room] = table[:held].int().argsort(descending=True, stable=True)[:, :room]


def _plant_nan_key(step: Attention, tensors: Tensors) -> None:
    """Only the last queries see it, so it finds a kernel that adds its causal mask."""
    last = min(step.query.shape[2], step.scores[3]) - 1
    key = read(tensors, step.key)[0, 0, last]
    key.fill_(torch.nan)
    if not last or any(read(tensors, view).isnan().any() for view in (step.query, step.value)):
        key.fill_(1)


@prepare_inputs.register
def _(step: Attention, tensors: Tensors, generator: torch.Generator) -> None:
    """Kernels skip what a mask hides, so a race needs a likely mask: causal, a half-full cache, or padding."""
    query = distinct(tensors, step.query)
    if step.scale and step.query not in (step.key, step.value):
        query.normal_(0, min(_SCORE_SPREAD / abs(step.scale) / step.query.shape[3] ** 0.5, 100), generator=generator)
    if step.masked_fill and step.causal and step.mask is None and step.pages is None:
        _plant_nan_key(step, tensors)
    if step.blocks:
        fill_blocks(step.blocks, tensors, step.scores)
    if step.dropout:
        distinct(tensors, step.dropout.seeds).random_(generator=generator)
    if step.mask is None or step.has_bias:
        return
    mask = distinct(tensors, step.mask)
    (batch, _, rows, _), queries, keys = mask.shape, step.query.shape[2], step.scores[3]
    if step.boolean:
        mask.zero_()
    if rows > 1 or queries == 1:
        ends = torch.arange(1, rows + 1, device=mask.device)[:, None] + max(keys - queries, 0) // 2
    else:
        ends = (torch.arange(batch, device=mask.device).view(-1, 1, 1, 1) * 0.618 + 0.5).frac().add(1) * keys / 2
    mask.masked_fill_(torch.arange(mask.shape[3], device=mask.device) >= ends, -torch.inf)


@compare.register
def _(step: Attention, tensors: Tensors, results: list[torch.Tensor], wanted: list[torch.Tensor]) -> None:
    rows = [each[:, :, checked_rows(step)] for each in results]
    compare_elements(step, tensors, rows, wanted, with_noise=False)


@precisions.register
def _(step: Attention, dtype: str) -> list[str]:
    return [step.query.dtype]
