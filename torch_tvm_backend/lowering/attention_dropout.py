"""Attention with a dropout mask of our own, as ops that take the place of PyTorch's fused ones.

No other kernel draws that mask, and each pass may be left to PyTorch without the other. So the ops also run in plain
PyTorch, as their steps' references: slowly, and with the same mask.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.philox import halves, philox, unsigned
from ..ir.steps import Loop, copy
from ..ir.view import Buffer, View, allocate, allocate_strided, round_up
from ..ops.attention import Attention
from ..ops.attention.dropout import LEVELS, Dropout
from ..ops.attention_gradient import AttentionGradient
from ..ops.attention_gradient.check import run_forward
from ..ops.loop.interpreter import Interpreter
from ..ops.reference import expected
from . import dropout
from .attention import attention_step, require_trainable
from .attention_gradients import MASK, mask_gradient, sdpa_gradients
from .builder import Builder, Results, dtype_name
from .registry import lowers
from .sizes import strides_of

_FLASH_WORDS = 32  # what FlashAttention adds to the generator's offset for each head
_LIBRARY = torch.library.Library("torch_tvm", "DEF")
_SHARED = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor seeds, float p, bool is_causal, float? scale"
# `number` tells calls apart, which the partitioner would otherwise merge. An order has the axes, outermost first.
_LIBRARY.define(
    "draw_seeds(Tensor query, Tensor key, bool as_flash, int number) -> Tensor", tags=torch.Tag.nondeterministic_seeded
)
_LIBRARY.define(f"attention({_SHARED}, int[] order) -> (Tensor, Tensor)")
_LIBRARY.define(
    f"attention_backward(Tensor grad_out, Tensor out, Tensor log_sums, {_SHARED}, int[] orders, bool for_mask)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
DRAW_SEEDS, FORWARD, BACKWARD = (
    getattr(torch.ops.torch_tvm, name).default for name in ("draw_seeds", "attention", "attention_backward")
)


def threshold_for(p: float) -> int | None:
    """None if nothing would be dropped, or all."""
    return threshold if 0 < (threshold := round(p * LEVELS)) < LEVELS else None


def _advance(query: Sequence[int], key: Sequence[int], as_flash: bool) -> int:
    """By these shapes, what eager's op adds to the generator's offset. Later random ops then draw as in eager."""
    return query[0] * query[1] * _FLASH_WORDS if as_flash else round_up(query[0] * query[1] * query[2] * key[2], 4)


def _seed_of_head(seed: Expr, offset: Expr) -> Expr:
    """Over (batch, head). The counter has an offset that is this op's alone."""
    counter = *halves(E.apply("shift_right", offset, 2)), E.position(0, 2), E.position(1, 2)
    low, high, *_ = philox(counter, halves(seed))
    return E.cast(high, "int64") * 2**32 + unsigned(low)


@lowers("torch_tvm::draw_seeds")
def draw_seeds(b: Builder, query: View, key: View, as_flash: bool, number: int) -> View:
    return b.compute(_seed_of_head(*dropout.seed_and_offset(b, _advance(query.shape, key.shape, as_flash), b.shape)))


def _dense_copy(b: Builder, view: View) -> View:
    b.emit(copy(view, dense := allocate(view.dtype, view.shape)))
    return dense


def _step(b: Builder, out: View, log_sums: View, *shared: Any) -> Attention:
    """Only our Hopper kernels can run it, and TMA needs aligned rows without repeats."""
    *operands, mask, seeds, p, is_causal, scale = shared
    query, key, value = (x if x.rows_are_aligned() and x.distinct == x.numel else _dense_copy(b, x) for x in operands)
    require_trainable(b, query, value, 0.0)
    step = attention_step(b, query, key, value, mask, out, is_causal, scale)
    return replace(step, log_sums=log_sums, dropout=Dropout(seeds, threshold_for(p) or 0))


@lowers("torch_tvm::attention")
def attention(b: Builder, *args: Any) -> Results:
    results = allocate_strided(b.dtype, b.shape, strides_of(b.result)), allocate("float32", b.shape[:3])
    b.emit(_step(b, *results, *args[:-1]))
    return results


@lowers("torch_tvm::attention_backward")
def attention_backward(b: Builder, grad_out: View, *args: Any) -> Results:
    return sdpa_gradients(b, _step(b, *args[:-2]), grad_out)


class _Operands(dict[Buffer, torch.Tensor]):
    """Tensors in the form that the references take."""

    def view(self, x: torch.Tensor) -> View:
        view = allocate_strided(dtype_name(x.dtype), x.shape, x.stride())
        self[view.buffer] = x.as_strided((view.buffer.size,), (1,))
        return view

    def step(self, out: torch.Tensor, log_sums: torch.Tensor, *shared: Any) -> Attention:
        *operands, mask, seeds, p, is_causal, scale = shared
        query, key, value = map(self.view, operands)
        mask = None if mask is None else self.view(mask).expand((*query.shape[:3], key.shape[2]))
        scale = query.shape[3] ** -0.5 if scale is None else scale
        step = Attention(query, key, value, mask, self.view(out), scale, is_causal, log_sums=self.view(log_sums))
        return replace(step, dropout=Dropout(self.view(seeds), threshold_for(p) or 0))


def _empty(like: torch.Tensor, shape: Sequence[int], order: Sequence[int]) -> torch.Tensor:
    return torch.empty_permuted(shape, list(order), dtype=like.dtype, device=like.device)


@torch.library.register_fake(DRAW_SEEDS, lib=_LIBRARY)
def _empty_seeds(query: torch.Tensor, *_: Any) -> torch.Tensor:
    return query.new_empty(query.shape[:2], dtype=torch.int64)


@torch.library.register_fake(FORWARD, lib=_LIBRARY)
def _empty_results(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any) -> Any:
    rows = query.shape[:3]
    return _empty(query, (*rows, value.shape[3]), args[-1]), query.new_empty(rows, dtype=torch.float32)


@torch.library.register_fake(BACKWARD, lib=_LIBRARY)
def _empty_gradients(*args: Any) -> Any:
    (query, key, _), (orders, for_mask) = operands, _ = args[3:6], args[-2:]
    grads = (_empty(x, x.shape, orders[4 * n : 4 * n + 4]) for n, x in enumerate(operands))
    return *grads, query.new_empty((*query.shape[:3], key.shape[2]) if for_mask else (0,))


def _seeds_in_pytorch(query: torch.Tensor, key: torch.Tensor, as_flash: bool, number: int) -> torch.Tensor:
    tensors, shape = _Operands(), tuple(query.shape[:2])
    state = dropout.draw(str(query.device), _advance(query.shape, key.shape, as_flash))
    value = _seed_of_head(*(E.load(tensors.view(each).expand(shape)) for each in state))
    return _empty_seeds(query).copy_(Interpreter(Loop(allocate("int64", shape), value), tensors, None, None).run())


def _forward_in_pytorch(*args: Any) -> Any:
    tensors, results = _Operands(), _empty_results(*args)
    run_forward(tensors.step(*results, *args[:-1]), tensors)
    return results


def _backward_in_pytorch(*args: Any) -> Any:
    tensors, grads = _Operands(), _empty_gradients(*args)
    forward, grad_out = tensors.step(*args[1:-2]), tensors.view(args[0])
    biases = (mask_gradient(forward.scores, ())[1],) if args[-1] else ()
    step = AttentionGradient(forward, grad_out, *map(tensors.view, grads[:MASK]), biases=biases)  # type: ignore[misc, arg-type]
    for grad, values in zip(grads, expected(step, tensors), strict=False):
        grad.copy_(values.view(grad.shape))
    return grads


for _op, _function in {
    DRAW_SEEDS: _seeds_in_pytorch,
    FORWARD: _forward_in_pytorch,
    BACKWARD: _backward_in_pytorch,
}.items():
    _LIBRARY.impl(_op, _function, "CompositeExplicitAutograd")
