"""Checks a step that stores at computed indices as two ordinary ones: its values, and their addresses."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from ...ir import domain
from ...ir import expr as E
from ...ir.steps import SCATTERS, Loop, Step
from ...ir.view import View, allocate
from ...runtime.frame import torch_dtype, window
from ..comparison import Mismatch, compare, compare_elements, is_close, require_same
from ..pieces import spans
from ..reference import Noise, Tensors, expected

_REDUCTIONS = {"add": "sum", "max": "amax", "min": "amin"}


def _one_for_each_result(loop: Loop, dtype: str) -> View:
    return allocate(dtype, [1 if d in loop.reduced else n for d, n in enumerate(loop.shape)]).expand(loop.shape)


def _values_of(step: Step, loop: Loop) -> Step:
    plain = Loop(_one_for_each_result(loop, loop.out.dtype), loop.value.args[0], loop.reduced)
    return plain if step is loop else replace(step, epilogue=plain)  # type: ignore[call-arg]


def _addresses_of(loop: Loop) -> Loop:
    """In elements from the start of the buffer."""
    assert loop.place is not None
    address, strides = E.index(loop.out.strides, loop.out.offset, "int64"), loop.place.attr.strides[loop.out.rank :]
    for index, stride in zip(loop.place.args[1:], strides, strict=True):
        address += E.cast(index, "int64") * stride
    return Loop(_one_for_each_result(loop, "int64"), address, loop.reduced)


def _parts(step: Step, loop: Loop) -> list[tuple[Step, Loop]]:
    """A large loop in pieces, since each point's address takes eight bytes."""
    if step is not loop or loop.reduced:
        return [(step, loop)]
    axis = loop.shape.index(max(loop.shape))
    return [(domain.narrow(loop, axis, *span),) * 2 for span in spans(loop.shape[axis], loop.out.numel)]


def scattered(step: Step, loop: Loop, tensors: Tensors, noise: Noise) -> torch.Tensor:
    assert loop.place is not None
    memory = tensors[loop.out.buffer].to(torch_dtype(E.compute_type(loop.out.dtype)), copy=True)
    for whole, part in _parts(step, loop):
        (values,), (addresses,) = (
            expected(_values_of(whole, part), tensors, noise),
            expected(_addresses_of(part), tensors),
        )
        if combine := SCATTERS[loop.value.op]:
            memory.scatter_reduce_(0, addresses.flatten(), values.flatten().to(memory.dtype), _REDUCTIONS[combine])
        else:
            memory[addresses] = values.to(memory.dtype)
    return window(memory.to(values.dtype), loop.place.attr.without_repeats())


def _compare_scatter(step: Step, loop: Loop, tensors: Tensors, got: torch.Tensor, want: torch.Tensor) -> None:
    """Only at the indices, since a few wrong elements would vanish among a whole cache's. The rest must not change."""
    assert loop.place is not None
    before = tensors[loop.out.buffer]
    after, named = before.clone(), torch.zeros_like(before, dtype=torch.bool)
    window(after, loop.place.attr.without_repeats()).copy_(got)
    for _, part in _parts(step, loop):
        named[expected(_addresses_of(part), tensors)[0]] = True
    changed = (after.view(torch.uint8) != before.view(torch.uint8)).view(len(before), -1).any(1)
    if count := int((changed & ~named).sum()):
        raise Mismatch(f"{count} elements changed that no index names")
    if SCATTERS[loop.value.op]:
        stored = after[named]
        window(after, loop.place.attr.without_repeats()).copy_(want)
        require_same(is_close(step, stored, after[named], loop.out.dtype))
        return
    (addresses,), plain = expected(_addresses_of(loop), tensors), _values_of(step, loop)
    stored = after[addresses]
    # Where indices repeat, any one of their values may have been stored, so the nearest is held to the result.
    (values,) = expected(plain, tensors)
    distance = (stored.double() - values.double()).abs().nan_to_num(math.inf)
    distance[(stored == values) | (stored.isnan() & values.isnan())] = 0
    groups = addresses.unique(return_inverse=True)[1]
    nearest = distance.new_zeros(groups.numel()).scatter_reduce(
        0, groups.flatten(), distance.flatten(), "amin", include_self=False
    )
    compare(plain, tensors, [torch.where(distance == nearest[groups], stored, values)], [values])


def compare_stores(step: Step, tensors: Tensors, results: list[torch.Tensor], wanted: list[torch.Tensor]) -> None:
    """For a step that stores through one loop."""
    (loop,) = step.inner_loops()
    if loop.place:
        _compare_scatter(step, loop, tensors, results[0], wanted[0])
    else:
        compare_elements(step, tensors, results, wanted)
