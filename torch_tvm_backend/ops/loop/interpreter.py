"""Evaluates a loop's expression with PyTorch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...ir import expr as E
from ...ir.dtypes import FP8_TYPES
from ...ir.expr import Expr
from ...ir.steps import Loop
from ...runtime.frame import torch_dtype
from ..reference import Noise, Tensors, device_of, read, rounded

# The ops whose last bits may differ between correct kernels.
_ROUNDED = (E.COSTLY - {"fmod"}) | {"mul", "sum", "prefix_sum", "prod", "accumulator"}
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "max": torch.maximum,
    "min": torch.minimum,
    "rem": torch.fmod,
    "nearbyint": torch.round,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "shift_right": torch.bitwise_right_shift,
    # In float32 on the CPU, those of older PyTorch releases overflow too early, at 88.7.
    "sinh": lambda a: a.double().sinh().float(),
    "cosh": lambda a: a.double().cosh().float(),
    "div": lambda a, b: a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc"),
}


class Interpreter:
    """Values have the loop's rank, and size 1 along each axis on which they do not depend."""

    def __init__(self, loop: Loop, tensors: Tensors, accumulator: torch.Tensor | None, noise: Noise) -> None:
        self._loop, self._tensors, self._accumulator, self._noise = loop, tensors, accumulator, noise
        self._device = device_of(tensors)

    def _along(self, axis: int) -> torch.Tensor:
        shape = self._loop.shape
        return torch.arange(shape[axis], device=self._device).view([n if d == axis else 1 for d, n in enumerate(shape)])

    def _affine(self, strides: tuple[int, ...], offset: int) -> torch.Tensor:
        start = torch.full((1,) * len(strides), offset, device=self._device)
        return sum((self._along(axis) * stride for axis, stride in enumerate(strides) if stride), start)

    def _load(self, node: Expr, args: list[torch.Tensor]) -> torch.Tensor:
        view, rank = node.attr, self._loop.out.rank
        shape = view.without_repeats().shape[:rank] + view.shape[rank:]
        source = read(self._tensors, replace(view, shape=shape))
        source = source.float() if view.dtype in FP8_TYPES else source  # PyTorch has few ops for them
        if not args:
            return source.to(torch_dtype(node.dtype))
        fill, *indices = args
        safe = [index.long().clamp(0, size - 1) for index, size in zip(indices, shape[rank:], strict=True)]
        points = (self._along(d) if shape[d] > 1 else self._affine((0,) * rank, 0) for d in range(rank))
        values = source[(*points, *safe)].to(fill.dtype)
        for index, clamped in zip(indices, safe, strict=True):
            values = torch.where(index == clamped, values, fill)
        return values

    def _node(self, node: Expr, args: list[torch.Tensor]) -> Any:
        dtype, loop = torch_dtype(node.dtype), self._loop
        if node.op == "const":
            exact = torch.float64 if dtype.is_floating_point else dtype
            return torch.full((1,) * loop.out.rank, node.attr, dtype=exact, device=self._device).to(dtype)
        if node.op == "index":
            return self._affine(*node.attr).to(dtype)
        if node.op == "load":
            return self._load(node, args)
        if node.op == "checked" and not bool(((args[0] >= 0) & (args[0] < node.attr)).all()):
            raise IndexError("index out of range")
        if node.op in ("cast", "checked"):
            return args[0].to(dtype)
        if node.op == "round_to":
            return rounded(args[0], node.attr).float()
        if node.op in E.REDUCTIONS:
            value = args[0].expand([n if d in loop.reduced else -1 for d, n in enumerate(loop.shape)])
            for axis in loop.reduced:
                value = getattr(torch, node.op)(value, axis, keepdim=True)
            return value.to(dtype)
        if node.op == "prefix_sum":
            terms = args[0].expand(loop.shape)
            return terms.cumsum(*loop.reduced, dtype=torch.float64 if dtype.is_floating_point else dtype).to(dtype)
        if node.op == "accumulator":
            return self._accumulator
        return (_FUNCTIONS.get(node.op) or getattr(torch, node.op))(*args)

    def run(self) -> torch.Tensor:
        nodes = E.walk(self._loop.value)
        values: dict[Expr, torch.Tensor] = {}
        remaining = Counter(arg for node in nodes for arg in node.args)
        for node in nodes:
            values[node] = self._node(node, [values[arg] for arg in node.args])
            if self._noise is not None and node.dtype == "float32" and node.op in _ROUNDED:
                shake = torch.randint(-2, 3, values[node].shape, generator=self._noise, device=self._device)
                values[node] = values[node] * (1 + shake * torch.finfo(torch.float32).eps)
            for arg in node.args:
                remaining[arg] -= 1
                if not remaining[arg]:
                    del values[arg]
        return rounded(values[self._loop.value], self._loop.out.dtype).expand(self._loop.out.without_repeats().shape)
