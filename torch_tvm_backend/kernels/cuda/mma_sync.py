"""Pieces that the tensor-core templates share."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from ...ir.size import highest
from ...ir.view import ALIGNMENT, View, ceil_div
from ..codegen.code import GpuCode, Tir, convert, div, extern, pack, select

_PREFETCH_LIMIT = 24 * 2**20  # bytes; more would push itself out of L2
_LINE = 128


def read_channels(code: GpuCode, view: View, coordinates: Sequence[Tir], wanted: Tir) -> Tir:
    """16 bytes along the last axis, or zeros. A shorter axis may have any stride, and is padded with zeros."""
    memory, width, zero = code.memory[view.buffer], ALIGNMENT // view.itemsize, convert(0, "uint32")
    position, wanted = code.position(view, coordinates), code.let(wanted)
    if view.shape[-1] >= width:
        return code.let(
            tirx.if_then_else(wanted, memory.load("uint32x4", div(position, width)), tirx.Broadcast(zero, 4))
        )
    first, words = code.let(select(wanted, position, view.offset)), [zero] * 4
    for channel in range(view.shape[-1]):
        word, byte = divmod(channel * view.itemsize, 4)
        bits = convert(memory.load(f"uint{view.itemsize * 8}", first + channel * view.strides[-1]), "uint32")
        words[word] = words[word] | bits << convert(byte * 8, "uint32")
    return code.let(pack([word if word is zero else select(wanted, word, 0) for word in words]))


def prefetch_weights(code: GpuCode, *weights: View) -> None:
    """Pull weights into L2 while the previous kernel is still running. The whole grid shares the job."""
    for weight in weights:
        size = (weight.end - weight.offset) * weight.itemsize
        if weight.buffer.static and highest(size) * len(weights) <= _PREFETCH_LIMIT:
            with code.strided(
                ceil_div(size, _LINE), code.block * code.threads + code.thread, code.blocks * code.threads
            ) as line:
                code.call(
                    "prefetch",
                    code.memory[weight.buffer].address("uint8", weight.offset * weight.itemsize + line * _LINE),
                )


class Operand:
    """The words of one mma operand. For float32 without TF32, each is split in two, and three products are summed."""

    def __init__(self, code: GpuCode, words: Sequence[Tir], *, round_to_tf32: bool, exact: bool) -> None:
        self.head = [code.let(word) for word in words]
        self.finite_head: list[Tir] = []
        self.tail: list[Tir] = []
        if not round_to_tf32:
            return
        values = [code.let(extern("float32", "__uint_as_float", word)) for word in self.head]
        self.head = [code.let(extern("uint32", "to_tf32", value)) for value in values]
        for value, head in zip(values, self.head, strict=True) if exact else ():
            rest = code.let(value - extern("float32", "__uint_as_float", head))
            finite = code.let(extern("float32", "fabsf", rest) < float("inf"))  # infinity times a tail would be NaN
            self.finite_head.append(code.let(select(finite, head, 0)))
            self.tail.append(code.let(select(finite, extern("uint32", "to_tf32", rest), 0)))


def multiply(code: GpuCode, name: str, accumulators: Tir, first: int, x: Operand, weight: Operand) -> None:
    """Add a 16 by 16 block of products with the instruction of that name: `weight` holds two blocks of 8 columns."""
    products = [(x.tail, weight.finite_head), (x.finite_head, weight.tail)] if x.tail else []
    # Tensor cores truncate their sums, and over a long one that bias would undo the gain of splitting.
    sums, start = (code.filled(8), 0) if products else (accumulators, first)
    for left, right in [*products, (x.head, weight.head)]:
        for half in range(2):
            code.call(f"mma_{name}", tirx.address_of(sums[start + half * 4]), *left, *right[half * 2 : half * 2 + 2])
    for n in range(8) if products else ():
        code.store(accumulators, first + n, accumulators[first + n] + sums[n])
