"""Tracing with symbolic sizes."""

from __future__ import annotations

import contextlib
import logging
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils._sympy.functions import ToFloat

from ..axes import Axes, Varying
from ..compat.aot_autograd import without_tensorified_floats
from ..compat.shape_env import env_of, merge_equal_symbols, thaw
from ..lowering.attention import equate_attention_sizes


@contextlib.contextmanager
def symbolic_tracing() -> Iterator[None]:
    """`torch.export` solves the guards in order to suggest ranges, and logs pages about those that it cannot solve."""

    def is_news(record: logging.LogRecord) -> bool:
        return "Failed to reduce inequalities" not in str(record.msg)

    (log := logging.getLogger("torch.fx.experimental.symbolic_shapes")).addFilter(is_news)
    try:
        with without_tensorified_floats():
            yield
    finally:
        log.removeFilter(is_news)


def simplify_quotients(module: fx.GraphModule) -> None:
    """A resize's `n / (n * 2.0)` becomes a constant, and its `(n - 1) / (m - 1.0)` a quotient of integers.

    Kernels can work those out. Any other float that follows from sizes takes a call into Python.
    """

    def exact(operand: Any) -> Any:
        value = operand.meta["val"] if isinstance(operand, fx.Node) else operand
        expr = value.node.expr if isinstance(value, torch.SymInt | torch.SymFloat) else sympy.sympify(value)
        return expr.replace(ToFloat, lambda size: size).replace(lambda each: each.is_Float, sympy.Rational)

    def as_integer(operand: Any, expr: Any, before: fx.Node) -> Any:
        if expr.is_Integer:
            return int(expr)
        with module.graph.inserting_before(before):
            node = module.graph.call_function(torch.sym_int, (operand,))
        node.meta["val"] = env_of(module).create_symintnode(expr, hint=None)
        return node

    for node in module.graph.find_nodes(op="call_function", target=operator.truediv):
        above, below = map(exact, node.args)
        if (ratio := sympy.cancel(above / below)).is_Number:
            node.args = float(ratio), 1.0
        elif above.is_integer and below.is_integer:
            node.args = as_integer(node.args[0], above, node), as_integer(node.args[1], below, node)


@dataclass(frozen=True)
class SymbolicAxes:
    """The input tensors in order, with their axes that are to be symbolic. As in Dynamo, any guard is allowed."""

    inputs: Sequence[tuple[torch.Tensor, Axes]]

    def export(self, model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], **how: Any) -> ExportedProgram:
        shapes = ShapesCollection()
        for tensor, axes in self.inputs:
            shapes[tensor] = dict.fromkeys(axes, Dim.AUTO)
        program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes, **how)
        thaw(env_of(program.graph_module))
        metas = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
        fakes, first = list(filter(torch.is_tensor, metas))[-len(self.inputs) :], dict[Varying, Any]()
        for fake, (_, axes) in zip(fakes, self.inputs, strict=True):
            for axis, varying in axes.items():
                bool(fake.shape[axis] == first.setdefault(varying, fake.shape[axis]))  # the guard makes them one symbol
        return program

    def arguments(self, module: fx.GraphModule) -> list[Any]:
        """For AOTAutograd, whose guards then join those of `torch.export`."""
        equate_attention_sizes(module)
        merge_equal_symbols(env_of(module))
        return [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
