"""Floats that follow from sizes alone, such as the ratio in a resize or `1 / sqrt(n)`.

PyTorch works them out in Python, or in float64 tensors on the CPU, and no kernel can read either. One call does that
arithmetic and fills a 0-d tensor on the device. A CUDA graph is for one size, so it may hold the fill.
A quotient of two sizes needs no call, since float32 gives the same result for it.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from ..ir import expr as E
from ..ir.size import Size, highest, lowest
from ..ir.steps import Call, Loop
from ..ir.view import View, allocate
from . import fallback
from .builder import Builder

Formula = dict[str, Any]  # an op with its arguments, among which are sizes and further formulas
_ARITHMETIC = ("aten.add.Tensor", "aten.sub.Tensor", "aten.mul.Tensor", "aten.div.Tensor")  # a number may be a tensor


def _value(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return type(item)(map(_value, item))
    return item["op"](*_value(item["args"]), **item["kwargs"]) if isinstance(item, dict) else item


def filled(formula: Formula, device: str) -> torch.Tensor:
    return torch.full((), float(_value(formula)), dtype=torch.float32, device=device)


def _quotient(formula: Formula) -> E.Operand | None:
    """Of positive integers that float32 holds exactly."""
    exact = all(isinstance(n, int | Size) and lowest(n) >= 1 and highest(n) <= 2**24 for n in formula["args"])
    return E.ratio(*formula["args"]) if formula["op"] is operator.truediv and exact else None


class HostScalars:
    def __init__(self, b: Builder, values: Mapping[fx.Node, Any]) -> None:
        self._b, self._values = b, values
        self._formulas: dict[fx.Node, Formula] = {}
        self._views: dict[fx.Node, View] = {}

    def note(self, node: fx.Node) -> None:
        meta, sources = node.meta.get("val"), node.all_input_nodes
        is_cpu_scalar = isinstance(meta, torch.Tensor) and meta.is_cpu and not meta.dim()
        known = all(each in self._formulas or isinstance(self._values[each], int | Size) for each in sources)
        literal_kwargs = not any(isinstance(x, fx.Node) for x in node.kwargs.values())
        if (is_cpu_scalar or isinstance(meta, torch.SymFloat)) and known and literal_kwargs and fallback.is_pure(node):
            args: Any = fx.map_arg(node.args, lambda source: self._formulas.get(source) or self._values[source])
            self._formulas[node] = {"op": node.target, "args": list(args), "kwargs": dict(node.kwargs)}

    def as_operand(self, source: fx.Node) -> View | None:
        """For the op that is being lowered."""
        dtype = getattr(source.meta.get("val"), "dtype", None)
        gives_floats = getattr(self._b.meta, "dtype", torch.int64).is_floating_point
        # Eager rounds a float64 to float32 only on the way to a float result.
        fits = dtype is torch.float32 or (
            gives_floats and (dtype is torch.float64 or str(self._b.target) in _ARITHMETIC)
        )
        if source not in self._formulas or not fits:
            return None
        if source not in self._views:
            view = self._views[source] = allocate("float32", ())
            if isinstance(quotient := _quotient(formula := self._formulas[source]), E.Expr):
                self._b.emit(Loop(view, quotient))
            else:
                self._b.emit(Call("scalar", filled, (formula, str(self._b.settings.device)), (view,)))
        return self._views[source]
