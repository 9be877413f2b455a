"""The element types that kernels handle, and the tensor-core instructions that multiply them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .target import Feature


@dataclass(frozen=True)
class DType:
    bits: int
    mantissa_bits: int = 0  # without the hidden one; none for an integer
    largest: float = math.inf  # of a float8's finite values

    @property
    def accumulator(self) -> str:
        """The type in which products of it are summed."""
        return "float32" if self.mantissa_bits else "int32"


# A view addresses whole bytes. Packed int4 is a buffer of the wider integers that PyTorch keeps it in.
DTYPES = {
    "bool": DType(8),
    "uint8": DType(8),
    "int8": DType(8),
    "int16": DType(16),
    "int32": DType(32),
    "int64": DType(64),
    "float8_e4m3fn": DType(8, 3, 448.0),  # it has no infinity, so rounding to it saturates
    "float8_e5m2": DType(8, 2, 57344.0),
    "float16": DType(16, 10),
    "bfloat16": DType(16, 7),
    "float32": DType(32, 23),
}
FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")
NARROW_FLOATS = (*FP8_TYPES, "float16", "bfloat16")  # a load widens them to float32, and a store rounds
QUANTIZED_TYPES = ("uint8", "int8", *FP8_TYPES)


@dataclass(frozen=True)
class Mma:
    """A tensor-core instruction. As mma.sync and as wgmma, it sums over 32 bytes of each operand."""

    x: str
    weight: str
    operands: str  # the two types in PTX
    feature: Feature  # of the GPUs that have it as mma.sync

    @property
    def name(self) -> str:
        """As in the device functions mma_<name> and wgmma_<name>_<columns>."""
        return self.x if self.x == self.weight else f"{self.x}_by_{self.weight}"

    @property
    def accumulator(self) -> str:
        return DTYPES[self.x].accumulator

    @property
    def depth(self) -> int:
        return 256 // DTYPES[self.x].bits


MMAS = {
    (mma.x, mma.weight): mma
    for mma in (
        Mma("float16", "float16", "f16.f16", Feature.MMA_FLOAT16),
        Mma("bfloat16", "bfloat16", "bf16.bf16", Feature.MMA_BFLOAT16),
        Mma("float32", "float32", "tf32.tf32", Feature.MMA_TF32),
        Mma("int8", "int8", "s8.s8", Feature.MMA_INT8),
        Mma("uint8", "int8", "u8.s8", Feature.MMA_INT8),
        Mma("float8_e4m3fn", "float8_e4m3fn", "e4m3.e4m3", Feature.MMA_FLOAT8),
        Mma("float8_e4m3fn", "float8_e5m2", "e4m3.e5m2", Feature.MMA_FLOAT8),
        Mma("float8_e5m2", "float8_e4m3fn", "e5m2.e4m3", Feature.MMA_FLOAT8),
    )
}
