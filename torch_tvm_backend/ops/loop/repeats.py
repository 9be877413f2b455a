"""Recognizes nearest-neighbour upsampling by whole factors, however its indices are spelled."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.steps import Loop, Pair
from ...ir.view import View

_FUNCTIONS: dict[str, Any] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "lt": np.less, "where": np.where}


def _along(index: Expr, axis: int, length: int) -> Any:
    """Its values, if it depends on the position along this axis alone, by simple arithmetic."""
    values: dict[Expr, Any] = {}
    if E.varying_axes(index) - {axis}:
        return None
    for node in E.walk(index):
        if node.op == "const":
            value = np.full(length, node.attr)
        elif node.op == "index":
            value = np.arange(length) * node.attr[0][axis] + node.attr[1]
        elif node.op == "cast":
            value = values[node.args[0]]
        elif node.op in _FUNCTIONS:
            value = _FUNCTIONS[node.op](*(values[arg] for arg in node.args))
        else:
            return None
        values[node] = value.astype(node.dtype)
    return values[index]


def repeated_image(loop: Loop) -> tuple[View, Pair] | None:
    """The image whose pixels the loop repeats, and how many times down and across."""
    load = loop.value
    while load.op == "round_to" and load.args[0].op == "load" and load.args[0].attr.dtype == load.attr:
        load = load.args[0]
    if loop.out.rank != 4 or load.op != "load" or len(load.args) != 3 or any(load.attr.strides[2:4]):
        return None
    image, factors = load.attr.permute(0, 1, 4, 5), []
    for axis, index in enumerate(load.args[1:], 2):
        factor, rest = divmod(loop.shape[axis], image.shape[axis])
        if rest or not np.array_equal(_along(index, axis, loop.shape[axis]), np.arange(loop.shape[axis]) // factor):
            return None
        factors.append(factor)
    return image, (factors[0], factors[1])
