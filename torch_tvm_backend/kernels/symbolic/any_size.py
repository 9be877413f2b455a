"""What the kernels for sizes that are known only at run time share.

Their op is a loop that gives only the formula and the dtypes, with one buffer for each operand. Their config gives
the "sizes" and each buffer's "strides", with None for a number that the caller passes. The last axis is the row: the
one that is reduced, else the output's contiguous one. After the addresses come those numbers, and then the scalars.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm import tirx

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.steps import Loop
from ...ir.view import Buffer
from ..codegen.code import Code, Tir, convert, div
from ..family import Config

ROW_LENGTH = Expr("row_length", "float32")


def scalar(number: int, dtype: str) -> Expr:
    return Expr("scalar", dtype, (), number)


def scalars_of(loop: Loop) -> list[Expr]:
    return sorted((node for node in E.walk(loop.value) if node.op == "scalar"), key=lambda node: node.attr)


def wide(value: Tir) -> Tir:
    """Every index has 64 bits, since no size is known to be small."""
    return convert(value, "int64")


def is_constant(value: Tir, number: int) -> bool:
    return isinstance(value, int) and value == number


def covering(count: Tir, size: int) -> Tir:
    """How many pieces of this size hold `count` elements."""
    return div(count + (size - 1), size)


class Rows:
    """The geometry of a kernel: Python integers where it is fixed, and parameters elsewhere."""

    def __init__(self, code: Code, loop: Loop, config: Config) -> None:
        def numbers(known: Sequence[int | None]) -> list[Tir]:
            return [code.parameter("int64") if n is None else n for n in known]

        code.index_type = "int64"
        self.code = code
        *self.outer, self.length = numbers(config["sizes"])
        self.count = math.prod(self.outer)
        self.strides = dict(zip(code.memory, map(numbers, config["strides"]), strict=True))
        self.scalars = {node: code.parameter(node.dtype) for node in scalars_of(loop)}
        self.scalars[ROW_LENGTH] = convert(self.length, "float32")

    def step(self, buffer: Buffer) -> Tir:
        """The distance between a row's neighbouring elements."""
        return self.strides[buffer][-1]

    def divide(self, value: Tir, size: Tir) -> tuple[Tir, Tir]:
        value = self.code.let(wide(value))
        quotient = self.code.let(tirx.truncdiv(value, wide(size)))
        return quotient, self.code.let(value - quotient * size)

    def starts(self, row: Tir) -> dict[Buffer, Tir]:
        """Where a row begins in each buffer."""
        position = []
        for size in reversed(self.outer[1:]):
            row, coordinate = self.divide(row, size)
            position.append(coordinate)
        position = [wide(row), *reversed(position)] if self.outer else []
        return {
            buffer: self.code.let(sum((at * t for at, t in zip(position, strides, strict=False)), wide(0)), "start")
            for buffer, strides in self.strides.items()
        }
