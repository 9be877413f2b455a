"""Floats that follow from sizes alone, such as the ratio in a resize or `1 / sqrt(n)`.

PyTorch works them out in Python, or in float64 tensors on the CPU, and no kernel can read either. One call does that
arithmetic and fills a 0-d tensor on the device. A CUDA graph is for one size, so it may hold the fill.
A quotient of two sizes needs no call, since float32 gives the same result for it.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ..ir import expr as E
from ..ir.size import Size, highest, lowest
from ..ir.steps import Call, Loop
from ..ir.view import Opaque, View, allocate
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


@dataclass(frozen=True)
class CapturedScalar:
    """A 0-d tensor on the CPU, which is how Dynamo passes a Python float to a subgraph."""

    value: Opaque
    formula: Formula


def _leaves(formula: Formula, kind: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(formula) if isinstance(leaf, kind)]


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

    def capture(self, source: fx.Node) -> CapturedScalar | None:
        meta, value = source.meta.get("val"), self._values[source]
        if not (isinstance(meta, torch.Tensor) and meta.is_cpu and not meta.dim()):
            return None
        given = {"op": torch.ops.aten.alias.default, "args": [value], "kwargs": {}}
        return CapturedScalar(value, self._formulas.get(source, given))

    def receive(self, placeholder: fx.Node, argument: Any) -> Any:
        """The value of a subgraph's argument."""
        if not isinstance(argument, CapturedScalar):
            return argument
        self._formulas[placeholder] = argument.formula
        return argument.value

    def as_operand(self, source: fx.Node) -> View | float | None:
        """For the op that is being lowered."""
        formula = self._formulas.get(source)
        if formula and isinstance(source.meta["val"], torch.SymFloat) and not _leaves(formula, Size | Opaque):
            return float(_value(formula))
        dtype = getattr(source.meta.get("val"), "dtype", None)
        gives_floats = getattr(self._b.meta, "dtype", torch.int64).is_floating_point
        # Eager rounds a float64 to float32 only on the way to a float result.
        fits = dtype is torch.float32 or (
            gives_floats and (dtype is torch.float64 or str(self._b.target) in _ARITHMETIC)
        )
        if formula is None or not fits:
            return None
        if source not in self._views:
            view = self._views[source] = allocate("float32", ())
            if isinstance(quotient := _quotient(formula), E.Expr):
                self._b.emit(Loop(view, quotient))
            else:
                arguments = formula, str(self._b.settings.device)
                self._b.emit(Call("scalar", filled, arguments, (view,), capturable=not _leaves(formula, Opaque)))
        return self._views[source]
