"""The instructions that multiply integers: each adds a few neighbouring channels' products to a 32-bit lane.

All are exact. AVX2's pmaddubsw is not among them, because it saturates the sum of a pair at 16 bits.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tvm import tirx

from ....ir.target import Target
from ...codegen.code import Code, Tir, type_of, vector_type
from ...codegen.emitter import lanes_of, widen


@dataclass(frozen=True)
class Dot:
    x: str  # the operands' types
    weight: str
    depth: int  # channels in a lane


_VNNI, _SDOT = Dot("uint8", "int8", 4), Dot("int8", "int8", 4)
_PMADDWD, _SMLAL = Dot("int16", "int16", 2), Dot("int16", "int16", 1)


def dot_of(target: Target) -> Dot:
    if "+neon" in target.features:
        return _SDOT if "+dotprod" in target.features else _SMLAL
    has_vnni = {32: "+avxvnni", 64: "+avx512vnni"}.get(target.vector_bytes) in target.features
    return _VNNI if has_vnni else _PMADDWD


def _element_type(value: Tir) -> str:
    return type_of(value).partition("x")[0]


def broadcast(channels: Tir, lanes: int) -> Tir:
    """One lane's channels of x, in every lane."""
    depth = lanes_of(channels)
    if depth == 1:
        return widen(channels, lanes)
    dtype = vector_type(_element_type(channels), depth * lanes)
    return tirx.reinterpret(dtype, widen(tirx.reinterpret("int32", channels), lanes))


def add_dots(code: Code, x: Tir, weight: Tir, total: Tir, target: Target) -> Tir:
    """In plain arithmetic where the target lacks the instruction, as when an export for another CPU is checked."""
    lanes, sums = lanes_of(total), type_of(total)
    depth = lanes_of(x) // lanes
    dot = Dot(_element_type(x), _element_type(weight), depth)
    if dot == dot_of(target) and 4 * lanes == target.vector_bytes:
        if dot == _VNNI:
            return tirx.call_llvm_pure_intrin(sums, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total, x, weight)
        if dot == _SDOT:
            return tirx.call_llvm_pure_intrin(sums, "llvm.aarch64.neon.sdot", total, weight, x)
        if dot == _PMADDWD:
            name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
            return total + tirx.call_llvm_pure_intrin(sums, f"llvm.x86.{name}", x, weight)
    products = code.let(tirx.Mul(*(tirx.Cast(vector_type("int32", lanes * depth), each) for each in (x, weight))))
    terms = (tirx.Shuffle([products], list(range(n, lanes * depth, depth))) for n in range(depth))
    return functools.reduce(tirx.Add, terms, total)
