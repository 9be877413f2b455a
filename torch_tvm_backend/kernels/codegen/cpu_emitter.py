"""Expressions on the CPU, as vector instructions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tvm import tirx

from ...ir.domain import always_within
from ...ir.dtypes import FP8_TYPES
from ...ir.expr import Expr, compute_type
from ...ir.view import View
from .code import Tir, convert, every, lane, pack, type_of, vector_type
from .cpu_float8 import from_float8, to_float8
from .emitter import Emitter, Tile, constant, dot, lanes_of, splat, storage_type, widen

_INSTRUCTIONS = {op: op for op in ("sqrt", "floor", "ceil", "trunc", "nearbyint")} | {"abs": "fabs", "fma": "fmuladd"}


def _like(value: Tir, dtype: str) -> str:
    return vector_type(dtype, lanes_of(value))


class CpuEmitter(Emitter):
    # TVM tells LLVM that unsigned arithmetic does not wrap either. LLVM narrows the wide operation again.
    wrapping_types = ("int64", "int128")

    def float_function(self, op: str, *args: Tir) -> Tir:
        a = args[0]
        if op.startswith("rounded_"):  # TVM has no switch for contraction, but a fence stops it and is no instruction
            fenced = (tirx.call_llvm_pure_intrin(type_of(x), "llvm.arithmetic.fence", x) for x in args)
            return self.operation(op.removeprefix("rounded_"), "float32", *fenced)
        if op in ("max", "min"):
            beats = tirx.LT(args[1], a) if op == "max" else tirx.LT(a, args[1])
            return tirx.Select(tirx.Or(beats, tirx.Not(tirx.EQ(a, a))), a, args[1])
        if op == "rsqrt":
            return tirx.Div(splat(1, a), self.float_function("sqrt", a))
        if op == "power_of_two":
            whole = tirx.Cast(_like(a, "int32"), a)
            return tirx.reinterpret(type_of(a), (whole + splat(127, whole)) << splat(23, whole))
        if op in _INSTRUCTIONS:
            return tirx.call_llvm_pure_intrin(type_of(a), f"llvm.{_INSTRUCTIONS[op]}", *args)
        calls = (tirx.call_pure_extern("float32", f"{op}f", *(lane(x, n) for x in args)) for n in range(lanes_of(a)))
        return pack(list(calls))

    def checked(self, index: Tir, size: int) -> Tir:
        return index  # a kernel cannot raise here, so the lowering checks the indices in a step of their own

    def to_storage(self, value: Tir, dtype: str) -> Tir:
        if dtype in FP8_TYPES:
            return to_float8(self.code, value, dtype)
        if dtype == "float16":
            return tirx.reinterpret(_like(value, "uint16"), tirx.Cast(_like(value, dtype), value))
        if dtype == "bfloat16":
            bits = self.code.let(tirx.reinterpret(_like(value, "uint32"), value))
            sixteen = splat(16, bits)
            nearest_even = (bits + splat(0x7FFF, bits) + (bits >> sixteen & splat(1, bits))) >> sixteen
            value = tirx.Select(tirx.EQ(value, value), nearest_even, splat(0x7FC0, bits))
        return convert(value, _like(value, storage_type(dtype)))

    def from_storage(self, value: Tir, dtype: str) -> Tir:
        if dtype in FP8_TYPES:
            return from_float8(self.code, value, dtype)
        if dtype == "float16":
            return tirx.Cast(_like(value, "float32"), tirx.reinterpret(_like(value, dtype), value))
        if dtype == "bfloat16":
            bits = tirx.Cast(_like(value, "uint32"), value)
            return tirx.reinterpret(_like(value, "float32"), bits << splat(16, bits))
        return tirx.Not(tirx.EQ(value, splat(0, value))) if dtype == "bool" else value

    def _spread(self, position: Tir, view: View, tile: Tile) -> Tir:
        """The position of each lane's element."""
        step = view.strides[tile.lane_axis] if tile.lanes > 1 else 0
        if not step:
            return position
        step = constant(step, self.code.index_type)
        if lanes_of(position) == 1:
            return tirx.Ramp(position, step, tile.lanes)
        return position + tirx.Ramp(splat(0, step), step, tile.lanes)

    def load(self, node: Expr, tile: Tile, indices: list[list[Tir]]) -> list[Tir]:
        view, rank = node.attr, len(tile.shape)
        base, fixed = self.affine(view.strides[:rank], tile, self.code.index_type)
        result = []
        for point, delta in enumerate(tile.deltas):
            offset, at = view.offset + fixed + dot(view.strides, delta), [values[point] for values in indices]
            key = ("load", view.buffer, view.strides, view.shape, node.args[:1], id(base), offset, tile.lanes)
            result.append(self.bind((*key, *map(id, at)), partial(self._read, node, tile, base + offset, at)))
        return result

    def _read(self, node: Expr, tile: Tile, position: Tir, indices: Sequence[Tir]) -> Tir:
        view, rank = node.attr, len(tile.shape)
        lanes = max(map(lanes_of, indices), default=1)
        position, conditions = widen(position, lanes), []
        for expr, index, size, stride in zip(
            node.args[1:], indices, view.shape[rank:], view.strides[rank:], strict=True
        ):
            index = widen(index, lanes)
            if not always_within(expr, view.shape[:rank], size):
                inside = self.code.let(tirx.And(tirx.LE(splat(0, index), index), tirx.LT(index, splat(size, index))))
                index = tirx.Select(inside, index, splat(0, index))  # reading a safe element beats a branch
                conditions.append(inside)
            position = position + convert(index, type_of(position)) * splat(stride, position)
        stored = self.code.memory[view.buffer].load(storage_type(view.dtype), self._spread(position, view, tile))
        value = self.from_storage(stored, view.dtype)
        if not conditions:
            return value
        fill = widen(constant(node.args[0].attr, node.dtype), lanes_of(value))
        return tirx.Select(widen(every(*conditions), lanes_of(value)), value, fill)

    def store_shifted(self, view: View, tile: Tile, values: list[Tir], shift: Tir, combine: str | None) -> None:
        base, fixed = self.affine(view.strides, tile, self.code.index_type)
        memory, stored_as = self.code.memory[view.buffer], storage_type(view.dtype)
        for delta, value in zip(tile.deltas, values, strict=True):
            if value is None:
                continue
            position = self._spread(base + shift + (view.offset + fixed + dot(view.strides, delta)), view, tile)
            value = widen(value, lanes_of(position))
            if combine:
                old = self.code.let(self.from_storage(memory.load(stored_as, position), view.dtype))
                value = self.code.let(self.operation(combine, compute_type(view.dtype), old, value))
            memory.store(stored_as, position, self.to_storage(value, view.dtype))
