"""Tensor maps: how the host encodes one, and the TMA loads through it."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import ir, tirx

from ...ir.dtypes import QUANTIZED_TYPES
from ...ir.view import ALIGNMENT, View
from ..codegen.code import GpuCode, Tir, as_pointer, convert

MAX_BOX = 256  # elements along one axis
MAX_STRIDE = 8  # between the elements of a box
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes in a row of the box
_TFLOAT32 = 11  # as this CUtensorMapDataType, float32 is rounded to TF32 in transit; wgmma alone would truncate it
_L2_PROMOTION_128 = 2


class TensorMap:
    """A view that TMA loads in swizzled boxes. What lies outside the view arrives as zeros.

    The host encodes the map anew for each launch. An axis of one element is left out, unless a load may be `shifted`
    along it, into the padding.
    """

    def __init__(
        self,
        code: GpuCode,
        view: View,
        box: Sequence[int],
        shifted: Sequence[bool] = (),
        strides: Sequence[int] = (),
        *,
        rounds_to_tf32: bool = True,
    ) -> None:
        self._code, self._view, self._box, self._rounds = code, view, box, rounds_to_tf32
        self._strides, shifted = strides or (1,) * view.rank, shifted or (False,) * view.rank
        self._axes = [d for d in reversed(range(view.rank)) if view.shape[d] != 1 or box[d] > 1 or shifted[d]]
        if len(self._axes) == 1:
            self._axes.append(0)
        self.handle = code.variable("map", ir.PointerType(tirx.TensorMapType()))
        code.tensor_maps.append(self)

    def encode(self) -> list[Tir]:
        """The host's statements. The driver takes axes from the innermost outwards."""
        view, axes = self._view, self._axes
        dtype, (base, offset) = (
            "uint8" if view.dtype in QUANTIZED_TYPES else view.dtype,
            self._code.addresses[view.buffer],
        )
        pitches = (view.strides[d] * view.itemsize if view.shape[d] != 1 else ALIGNMENT for d in axes[1:])
        arguments = [self.handle, dtype, len(axes), as_pointer(base + offset + view.offset * view.itemsize)]
        arguments += [*(view.shape[d] for d in axes), *(convert(pitch, "int64") for pitch in pitches)]
        arguments += [*((self._box[d] - 1) * self._strides[d] + 1 for d in axes), *(self._strides[d] for d in axes)]
        arguments += [0, _SWIZZLES[self._box[-1] * view.itemsize], _L2_PROMOTION_128, 0]
        arguments += [_TFLOAT32] if dtype == "float32" and self._rounds else []
        return [
            tirx.Bind(self.handle, tirx.tvm_stack_alloca("tensormap", 1)),
            tirx.Evaluate(tirx.call_packed("runtime.cuTensorMapEncodeTiled", *arguments)),
        ]

    def prefetch(self) -> None:
        self._code.call("prefetch_tensor_map", tirx.address_of(self.handle))

    def load(
        self,
        destination: Tir,
        barrier: Tir,
        corner: Sequence[Tir],
        *,
        multicast: bool = False,
        evict_first: bool = False,
    ) -> None:
        """A multicast goes to every block of the cluster, and takes no hint for L2."""
        operands = (destination, barrier, tirx.address_of(self.handle), *(corner[d] for d in self._axes))
        if multicast:
            self._code.call("tma_multicast", 2**self._code.cluster - 1, *operands)
        else:
            self._code.call("tma_load_evict_first" if evict_first else "tma_load", *operands)
