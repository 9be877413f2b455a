"""A symbolic kernel's results against PyTorch's, by way of the ordinary loop that it is at one set of sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..checking.sample import Sample
from ..errors import VerificationError
from ..ir import expr as E
from ..ir.canonical import buffers_of
from ..ir.steps import Launch, Loop
from ..ir.view import ITEM_SIZES, Buffer, View, dense_strides, extent
from ..kernels.symbolic.any_size import ROW_LENGTH, scalars_of
from ..ops.comparison import Mismatch, compare
from ..ops.reference import expected
from ..runtime.frame import window

# Row lengths, with an offset for the operands: shorter than a vector, ragged and unaligned, and for several warps.
_CASES = ((3, 0), (37, 1), (1104, 0))
_MAX_ELEMENTS = 2**22
_SCALAR = 3


def _instance(launch: Launch, byte_offsets: Sequence[int], numbers: Sequence[Any]) -> tuple[Loop, list[Buffer]]:
    given, loop = iter(numbers), launch.op
    assert isinstance(loop, Loop)

    def filled(known: Sequence[int | None]) -> tuple[int, ...]:
        return tuple(next(given) if n is None else n for n in known)

    shape, views = filled(launch.config["sizes"]), {}
    for buffer, known, start in zip(buffers_of(loop), launch.config["strides"], byte_offsets, strict=True):
        strides, offset = filled(known), start // ITEM_SIZES[buffer.dtype]
        views[buffer] = View(Buffer(buffer.dtype, offset + extent(shape, strides)), shape, strides, offset)
    leaves = {node: E.load(views[node.attr.buffer]) for node in E.loads(loop.value)}
    leaves |= {node: E.const(next(given), node.dtype) for node in scalars_of(loop)}
    leaves[ROW_LENGTH] = E.const(shape[-1], "float32")
    reduced = (len(shape) - 1,) if loop.reduced else ()
    return Loop(views[loop.out.buffer], E.substitute(loop.value, leaves), reduced), [v.buffer for v in views.values()]


def _made_up_numbers(launch: Launch, length: int) -> Iterator[int]:
    *outer, row = sizes = launch.config["sizes"]
    shape = [n or 2 + d % 2 for d, n in enumerate(outer)]
    shape.append(row or (length if length * math.prod(shape) <= _MAX_ELEMENTS else 16))
    yield from (n for n, known in zip(shape, sizes, strict=True) if known is None)
    for strides in launch.config["strides"]:
        dense = dense_strides([1 if stride == 0 else n for n, stride in zip(shape, strides, strict=True)])
        yield from (stride for stride, known in zip(dense, strides, strict=True) if known is None)


def _run(function: Callable[..., Any], tensors: Sequence[Any], offsets: Sequence[int], numbers: Sequence[Any]) -> None:
    function(
        *(n for tensor, offset in zip(tensors, offsets, strict=True) for n in (tensor.data_ptr(), offset)), *numbers
    )


def check(launch: Launch, function: Callable[..., Any], device: torch.device) -> None:
    """On made-up inputs that take each of the kernel's paths. Raises Mismatch."""
    assert isinstance(launch.op, Loop)
    scalars = [E.const(_SCALAR, node.dtype).attr for node in scalars_of(launch.op)]
    for length, offset in _CASES:
        offsets = [0, *(offset * ITEM_SIZES[buffer.dtype] for buffer in buffers_of(launch.op)[1:])]
        numbers = [*_made_up_numbers(launch, length), *scalars]
        loop, buffers = _instance(launch, offsets, numbers)
        sample = Sample(loop, device)
        sample.poison_outputs()
        _run(function, [sample.tensors[buffer] for buffer in buffers], offsets, numbers)
        sample.check([window(sample.tensors[view.buffer], view) for view in sample.outputs])


def verifying(launch: Launch, function: Callable[..., Any]) -> Callable[..., None]:
    """The kernel, taking tensors in place of addresses, and checked on them at every call."""
    count = 2 * len(launch.config["strides"])

    def run(*arguments: Any) -> None:
        memory, offsets, numbers = arguments[:count:2], arguments[1:count:2], arguments[count:]
        _run(function, memory, offsets, numbers)
        loop, buffers = _instance(launch, offsets, numbers)
        tensors = dict(zip(buffers, memory, strict=True))
        try:
            compare(loop, tensors, [window(memory[0], loop.out.without_repeats())], expected(loop, tensors))
        except Mismatch as mismatch:
            raise VerificationError.about(launch.origins, loop.summary(), str(mismatch)) from None

    return run
