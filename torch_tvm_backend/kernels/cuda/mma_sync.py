"""Pieces that the tensor-core templates share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tvm import tirx

from ...ir.size import highest
from ...ir.view import ALIGNMENT, View, ceil_div
from ..codegen.code import GpuCode, Tir, convert, div, extern, lane, pack, select

_PREFETCH_LIMIT = 24 * 2**20  # bytes; more would push itself out of L2
CACHE_LINE = 128


def read_channels(code: GpuCode, view: View, coordinates: Sequence[Tir], wanted: Tir) -> Tir:
    """16 bytes along the last axis, or zeros. A shorter axis may have any stride, and is padded with zeros."""
    memory, width, zero = code.memory[view.buffer], ALIGNMENT // view.itemsize, convert(0, "uint32")
    position, wanted = code.position(view, coordinates), code.let(wanted)
    if view.shape[-1] >= width:
        vector = memory.load("uint32x4", div(position, width))
        return code.let(tirx.if_then_else(wanted, vector, tirx.Broadcast(zero, 4)))
    first, words = code.let(select(wanted, position, view.offset)), [zero] * 4
    for channel in range(view.shape[-1]):
        word, byte = divmod(channel * view.itemsize, 4)
        bits = convert(memory.load(f"uint{view.itemsize * 8}", first + channel * view.strides[-1]), "uint32")
        words[word] = words[word] | bits << convert(byte * 8, "uint32")
    return code.let(pack([word if word is zero else select(wanted, word, 0) for word in words]))


def shared_words(code: GpuCode, vector: Tir) -> list[Tir]:
    """The four words of that 16-byte vector of shared memory."""
    words = code.let(code.shared.load("uint32x4", vector))
    return [lane(words, n) for n in range(4)]


def cp_async(code: GpuCode, vector: Tir, view: View, position: Tir, wanted: Tir) -> None:
    """Starts to copy 16 bytes, or zeros, from a position in the view's buffer to that vector of shared memory."""
    source = code.memory[view.buffer].address(f"uint{view.itemsize * 8}", position)
    code.call("cp_async_zfill", code.shared.address("uint32x4", vector), source, wanted)


def prefetch_lines(code: GpuCode, view: View, size: int, first: Tir, stride: int) -> None:
    """Into L2: the cache lines `first`, `first + stride`, ... of the view's first `size` bytes."""
    with code.strided(ceil_div(size, CACHE_LINE), first, stride) as line:
        byte = view.offset * view.itemsize + line * CACHE_LINE
        code.call("prefetch", code.memory[view.buffer].address("uint8", byte))


def prefetch_weights(code: GpuCode, *weights: View) -> None:
    """Pull weights into L2 while the previous kernel is still running. The whole grid shares the job."""
    for weight in weights:
        size = (weight.end - weight.offset) * weight.itemsize
        if weight.buffer.static and highest(size) * len(weights) <= _PREFETCH_LIMIT:
            prefetch_lines(code, weight, size, code.block * code.threads + code.thread, code.blocks * code.threads)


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


def products(a: Operand, b: Operand) -> list[tuple[list[Tir], list[Tir]]]:
    """The operands of each instruction that a product takes, the small terms first."""
    return [*([(a.tail, b.finite_head), (a.finite_head, b.tail)] if a.tail else ()), (a.head, b.head)]


def multiply(code: GpuCode, name: str, accumulators: Tir, first: int, x: Operand, weight: Operand) -> None:
    """Add a 16 by 16 block of products with the instruction of that name: `weight` holds two blocks of 8 columns."""
    # Tensor cores truncate their sums, and over a long one that bias would undo the gain of splitting.
    sums, start = (code.filled(8), 0) if x.tail else (accumulators, first)
    for left, right in products(x, weight):
        for half in range(2):
            code.call(f"mma_{name}", tirx.address_of(sums[start + half * 4]), *left, *right[half * 2 : half * 2 + 2])
    for n in range(8) if x.tail else ():
        code.store(accumulators, first + n, accumulators[first + n] + sums[n])


def multiply_tile(code: GpuCode, name: str, sums: Tir, xs: Sequence[Operand], weights: Iterable[Operand]) -> None:
    """Each slice of 16 rows by each 16 columns, into a warp's accumulators."""
    for number, weight in enumerate(weights):
        for block, x in enumerate(xs):
            multiply(code, name, sums, block * int(sums.shape[0]) // len(xs) + number * 8, x, weight)
