"""Turns scalar expressions into TIRx for a small tile of points at once, sharing what the points have in common."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
from tvm import tirx

from ...ir import expr as E
from ...ir.dtypes import DTYPES, NARROW_FLOATS
from ...ir.expr import Expr
from ...ir.size import Size
from ...ir.steps import SCATTERS, Loop
from ...ir.view import FLOAT_TYPES, Shape, View
from .code import Code, Tir, convert, every, type_of, vector_type, within
from .fma import fma_operands

# The node classes are used directly because TVM's operators fold x * 0 to 0, which is wrong for NaN.
_BINARY = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": tirx.Div,
    "rem": tirx.Mod,
    "max": tirx.Max,
    "min": tirx.Min,
    "eq": tirx.EQ,
    "lt": tirx.LT,
    "le": tirx.LE,
    "ne": lambda a, b: tirx.Not(tirx.EQ(a, b)),  # TVM's own is false for NaN on the CPU
}
_LOGICAL = {"and": tirx.And, "or": tirx.Or, "not": tirx.Not}
_BITWISE = {"and": tirx.bitwise_and, "or": tirx.bitwise_or, "not": tirx.bitwise_not, "xor": tirx.bitwise_xor}
_BITWISE["shift_right"] = tirx.shift_right
_FMA = Expr("fma", "float32")
COMBINERS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}


@dataclass
class Tile:
    """The points position + delta, for each delta below `shape`."""

    position: Sequence[Tir]
    shape: Shape
    given: dict[Expr, list[Tir]] = field(default_factory=dict)  # values, one for each delta, worked out elsewhere
    lane_axis: int = 0  # on the CPU, each point stands for `lanes` neighbours along this axis
    lanes: int = 1

    @cached_property
    def deltas(self) -> list[Shape]:
        return list(itertools.product(*map(range, self.shape)))


@dataclass
class Placed:
    """A scatter's result at one point, which only `Emitter.store` takes."""

    root: Expr
    value: Tir
    indices: tuple[Tir, ...]


def lanes_of(value: Tir) -> int:
    return int(type_of(value).partition("x")[2] or 1)


def widen(value: Tir, lanes: int) -> Tir:
    return value if lanes_of(value) == lanes else tirx.Broadcast(value, lanes)


def splat(number: E.Scalar, like: Tir) -> Tir:
    """A constant with the type and the lanes of a value."""
    return widen(constant(number, type_of(like).partition("x")[0]), lanes_of(like))


def storage_type(dtype: str) -> str:
    return f"uint{DTYPES[dtype].bits}" if dtype in (*NARROW_FLOATS, "bool") else dtype


def constant(value: E.Scalar, dtype: str) -> Tir:
    if isinstance(value, Size):
        return convert(value, dtype)
    if dtype == "float32":
        with np.errstate(over="ignore"):
            return tirx.FloatImm(dtype, float(np.float32(value)))
    return tirx.IntImm(dtype, int(value))


def identity(reduction: Expr) -> Tir:
    dtype = reduction.dtype
    if reduction.op in ("sum", "prod"):
        return constant(int(reduction.op == "prod"), dtype)
    bounds = (-math.inf, math.inf) if dtype in FLOAT_TYPES else (0, 1) if dtype == "bool" else E.integer_range(dtype)
    return constant(bounds[reduction.op == "amin"], dtype)


def dot(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(x * y for x, y in zip(a, b, strict=False))


class Emitter:
    # Integers wrap around in PyTorch, but compilers assume that they never overflow. In these types they may.
    wrapping_types: tuple[str, str]  # for up to 32 bits, and for 64

    def __init__(self, code: Code) -> None:
        self.code = code

    def values(self, root: Expr, tile: Tile) -> list[Tir]:
        """The expression's value at each of the tile's points."""
        if root.op in SCATTERS:
            value, place = root.args
            points = zip(*(self.values(each, tile) for each in (value, *place.args[1:])), strict=True)
            return [Placed(root, result, tuple(indices)) for result, *indices in points]
        table: dict[Expr, list[Tir]] = {}
        for node in E.walk(root, stop=tile.given.__contains__):
            if node in tile.given:
                table[node] = tile.given[node]
            elif node.op == "const":
                table[node] = [self.code.once(node, partial(constant, node.attr, node.dtype))] * len(tile.deltas)
            elif node.op == "index":
                table[node] = [self._index(node, tile, delta) for delta in tile.deltas]
            elif node.op == "load":
                table[node] = self.load(node, tile, [table[index] for index in node.args[1:]])
            else:
                fused = fma_operands(node)
                how, operands = (_FMA, fused) if fused else (node, node.args)
                table[node] = [self._node(how, args) for args in zip(*(table[a] for a in operands), strict=True)]
        return table[root]

    def evaluate(self, loop: Loop, tile: Tile) -> None:
        """Stores the loop's results at the tile's points."""
        self.store(loop.out, tile, self.values(loop.value, tile))

    def read(self, view: View, *at: Tir) -> Tir:
        """One element, as it is stored."""
        return self.code.let(self.code.memory[view.buffer].load(storage_type(view.dtype), self.code.position(view, at)))

    def write(self, view: View, stored: Tir, *at: Tir) -> None:
        dtype = storage_type(view.dtype)
        self.code.memory[view.buffer].store(dtype, self.code.position(view, at), convert(stored, dtype))

    def bind(self, key: tuple[object, ...], make: Callable[[], Tir]) -> Tir:
        """A variable that holds what `make` builds, built only once for each key."""

        def define() -> Tir:
            value = make()
            return value if isinstance(value, tirx.IntImm) else self.code.let(value)

        return self.code.once(key, define)

    def affine(self, strides: Sequence[int], tile: Tile, dtype: str) -> tuple[Tir, int]:
        """The dot product of strides and the tile's position, as a variable part and a constant part."""
        terms = [(p, stride) for p, stride in zip(tile.position, strides, strict=False) if stride]
        moving = [(p, stride) for p, stride in terms if not isinstance(p, int)]
        key = ("affine", dtype, *((id(p), stride) for p, stride in moving))
        products = (convert(p, dtype) * (convert(t, dtype) if isinstance(t, Size) else t) for p, t in moving)
        variable = self.bind(key, lambda: sum(products, convert(0, dtype)))
        self.code.once(("alive", key), lambda: moving)  # ids identify objects only while they live
        return variable, sum(p * stride for p, stride in terms if isinstance(p, int))

    def _index(self, node: Expr, tile: Tile, delta: Shape) -> Tir:
        strides, offset = node.attr
        variable, fixed = self.affine(strides, tile, node.dtype)
        total = offset + fixed + dot(strides, delta)
        value = self.bind(("index", id(variable), total), lambda: variable + constant(total, node.dtype))
        step = strides[tile.lane_axis] if tile.lanes > 1 else 0
        return self.code.let(tirx.Ramp(value, constant(step, node.dtype), tile.lanes)) if step else value

    def _node(self, node: Expr, args: Sequence[Tir]) -> Tir:
        def make() -> Tir:
            lanes = max(map(lanes_of, args))
            wide = [widen(arg, lanes) for arg in args]
            if node is _FMA:
                return self.fma(*wide)
            if node.op in ("add", "sub") and node.dtype == "float32":
                return self.float_function(f"rounded_{node.op}", *wide)
            if node.op == "cast" and node.dtype == "int16" and type_of(wide[0]).startswith("int"):
                return self.low_bits(wide[0], node.dtype)
            if node.op == "cast":
                return tirx.Cast(vector_type(node.dtype, lanes), wide[0])
            if node.op == "round_to":
                return self.from_storage(self.to_storage(wide[0], node.attr), node.attr)
            if node.op == "checked":
                return self.checked(wide[0], node.attr)
            return self.operation(node.op, node.args[-1].dtype, *wide)

        self.code.once(("alive", *map(id, args)), lambda: args)
        return self.bind((node.op, node.dtype, node.attr, *map(id, args)), lambda: self.code.hold(make()))

    def combine(self, reduction: Expr, a: Tir, b: Tir) -> Tir:
        """One step of a reduction. The compiler may contract it with a term that is a product."""
        return self.code.hold(self.operation(COMBINERS[reduction.op], reduction.dtype, a, b))

    def operation(self, op: str, dtype: str, *args: Tir) -> Tir:
        """`op` on operands of type `dtype`."""
        if op == "where":
            return tirx.Select(*args)
        if dtype == "bool" and op in ("eq", "ne", "xor"):  # TVM's LLVM backend would compare them as floats
            numbers = (tirx.Cast(vector_type("int32", lanes_of(arg)), arg) for arg in args)
            return _BINARY["eq" if op == "eq" else "ne"](*numbers)
        if dtype == "bool":
            op = {"max": "or", "min": "and"}.get(op, op)
        if op in _BITWISE:
            return (_LOGICAL if dtype == "bool" else _BITWISE)[op](*args)
        if op == "neg":
            op, args = "mul", (args[0], widen(constant(E.const(-1, dtype).attr, dtype), lanes_of(args[0])))
        if op in ("add", "sub", "mul") and dtype.startswith(("int", "uint")):
            carrier, lanes = self.wrapping_types[dtype == "int64"], lanes_of(args[0])
            result = _BINARY[op](*(tirx.Cast(vector_type(carrier, lanes), arg) for arg in args))
            return self.low_bits(result, dtype)
        if op in _BINARY and not (dtype == "float32" and op in ("max", "min")):
            return _BINARY[op](*args)
        return self.float_function(op, *args)

    def low_bits(self, value: Tir, dtype: str) -> Tir:
        return tirx.Cast(vector_type(dtype, lanes_of(value)), value)

    def fma(self, a: Tir, b: Tir, addend: Tir) -> Tir:
        return self.float_function("fma", a, b, addend)

    def float_function(self, op: str, *args: Tir) -> Tir:
        """max and min must pass NaN on. The compiler must not contract rounded_add or rounded_sub with a product."""
        raise NotImplementedError

    def checked(self, index: Tir, size: int) -> Tir:
        raise NotImplementedError

    def to_storage(self, value: Tir, dtype: str) -> Tir:
        raise NotImplementedError

    def from_storage(self, value: Tir, dtype: str) -> Tir:
        raise NotImplementedError

    def load(self, node: Expr, tile: Tile, indices: list[list[Tir]]) -> list[Tir]:
        raise NotImplementedError

    def store(self, view: View, tile: Tile, values: list[Tir]) -> None:
        if not isinstance(values[0], Placed):
            return self.store_shifted(view, tile, values, 0, None)
        root, rank = values[0].root, view.rank
        sizes, strides = root.args[1].attr.shape[rank:], root.args[1].attr.strides[rank:]
        for indices in {tuple(map(id, each.indices)): each.indices for each in values}.values():
            chosen = [each.value if all(map(operator.is_, each.indices, indices)) else None for each in values]
            with self.code.when(every(*map(within, indices, sizes))):
                shift = sum(convert(at, self.code.index_type) * t for at, t in zip(indices, strides, strict=True))
                self.store_shifted(root.args[1].attr, tile, chosen, self.code.let(shift), SCATTERS[root.op])

    def store_shifted(self, view: View, tile: Tile, values: list[Tir], shift: Tir, combine: str | None) -> None:
        """`shift` elements further on, which is a multiple of the view's strides beyond the tile's axes.

        A point whose value is None is left out.
        """
        raise NotImplementedError
