"""A step that stores at computed indices, taken apart into ordinary ones: its values, and their addresses."""

from __future__ import annotations

from dataclasses import replace

from ...ir import expr as E
from ...ir.steps import Loop, Step
from ...ir.view import View, allocate
from ..contraction import Contraction


def scattering_loop(step: Step) -> Loop | None:
    loop = step.epilogue if isinstance(step, Contraction) else step
    return loop if isinstance(loop, Loop) and loop.place else None


def _one_for_each_result(loop: Loop, dtype: str) -> View:
    return allocate(dtype, [1 if d in loop.reduced else n for d, n in enumerate(loop.shape)]).expand(loop.shape)


def values_of(step: Step, loop: Loop) -> Step:
    plain = Loop(_one_for_each_result(loop, loop.out.dtype), loop.value.args[0], loop.reduced)
    return replace(step, epilogue=plain) if isinstance(step, Contraction) else plain


def addresses_of(loop: Loop) -> Loop:
    """In elements from the start of the buffer."""
    assert loop.place is not None
    address, strides = E.index(loop.out.strides, loop.out.offset, "int64"), loop.place.attr.strides[loop.out.rank :]
    for index, stride in zip(loop.place.args[1:], strides, strict=True):
        address += E.cast(index, "int64") * stride
    return Loop(_one_for_each_result(loop, "int64"), address, loop.reduced)
