"""How each layout of weights travels to shared memory, and from there into mma.sync's 16-row operand.

A tile is 16 columns. A chunk is as much of its depth as a warp reads at once, 1 KB. A pipeline stage holds some
chunks of one tile, copied in pieces that are each a column or a unit of 8 columns.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...ir import int4
from ...ir.view import ALIGNMENT, HALF_TYPES, ITEM_SIZES, View, ceil_div
from ...ops.projections import CHUNK_BYTES, UNIT, Projections, Source
from ..codegen.code import GpuCode, Tir, convert, div, extern, mod
from ..cuda.mma_sync import shared_words

TILE = 2 * UNIT
_INT4_CHUNK_BYTES = UNIT * int4.TILE_DEPTH // 2  # of one unit
_SCALE_BYTES = UNIT * 4  # of one unit and one group


def address(code: GpuCode, view: View, elements: Tir) -> Tir:
    start = extern("uint64", "global_address", code.memory[view.buffer].address("uint8", 0))
    return start + convert((convert(elements, "int64") + view.offset) * view.itemsize, "uint64")


def _from_halves(halves: Tir, dtype: str) -> list[Tir]:
    floats = [extern("float32", f"{which}_float16", halves) for which in ("low", "high")]
    if dtype == "float32":
        return [extern("uint32", "__float_as_uint", value) for value in floats]
    return [halves if dtype == "float16" else extern("uint32", f"pair_{dtype}", *floats)]


class Layout:
    pieces = 2
    contiguous = True  # whether a piece's part of a stage is one range of global memory
    x_run = 1  # neighbouring words of x that a lane holds; 1 is the order of mma.sync's own fragments
    scale_vectors_in_chunk = 0

    def __init__(self, op: Projections, chunks_in_stage: int) -> None:
        self.op, self.chunks_in_stage, self.weight = op, chunks_in_stage, op.sources[0].weight
        self.piece_chunk_bytes = TILE * CHUNK_BYTES // self.pieces
        self.pitch = chunks_in_stage * self.piece_chunk_bytes  # between pieces in shared memory

    @staticmethod
    def chunk_depth(source: Source) -> int:
        return int4.TILE_DEPTH if source.scales else CHUNK_BYTES // source.weight.itemsize

    @property
    def x_words(self) -> int:
        """What each lane holds of a chunk of x."""
        return self.chunk_depth(self.op.sources[0]) * ITEM_SIZES[self.op.dtype] // 16

    @property
    def stage_bytes(self) -> int:
        return self.pieces * self.pitch

    def origins(self, code: GpuCode, source: Source, column: Tir) -> list[Tir]:
        """What `vector` and `scale_vectors` need to know of a piece, as 64-bit words. The first is its address."""
        return [address(code, source.weight, convert(column, "int64") * source.weight.strides[1])]

    def vector(self, origins: list[Tir], number: Tir) -> Tir:
        """The address of the piece's 16 bytes of that number."""
        return origins[0] + convert(number * ALIGNMENT, "uint64")

    def scale_vectors(self, origins: list[Tir], first_chunk: Tir, number: Tir) -> Tir:
        raise NotImplementedError

    def fragments(self, code: GpuCode, stage: Tir, chunk: Tir, lane_id: Tir) -> list[list[Tir]]:
        """For each unit, the words that pair with this lane's words of x. `stage` is a byte offset."""
        raise NotImplementedError


class ByColumn(Layout):
    """A sum does not care for the order of its terms, so each lane takes 16 neighbouring bytes, and x follows suit."""

    pieces = TILE

    def __init__(self, op: Projections, chunks_in_stage: int) -> None:
        super().__init__(op, chunks_in_stage)
        self.pitch = (chunks_in_stage | 1) * CHUNK_BYTES  # an odd number of half lines avoids bank conflicts
        self.x_run = self.x_words

    def fragments(self, code: GpuCode, stage: Tir, chunk: Tir, lane_id: Tir) -> list[list[Tir]]:
        first = code.let(stage + div(lane_id, 4) * self.pitch + chunk * CHUNK_BYTES + mod(lane_id, 4) * ALIGNMENT)
        units = (shared_words(code, div(first + unit * UNIT * self.pitch, ALIGNMENT)) for unit in range(2))
        return [[wide for word in words for wide in self._widened(code, code.let(word))] for words in units]

    def _widened(self, code: GpuCode, word: Tir) -> Iterator[Tir]:
        narrow, wide = self.weight.dtype, self.op.dtype
        if narrow == wide:
            yield word
        elif narrow == "int8" and wide in HALF_TYPES:
            yield from (extern("uint32", f"int8_pair_{wide}", word, pair) for pair in range(2))
        else:  # by way of float16, which holds each of these numbers
            for pair in range(2):
                call = (
                    ("int8_pair_float16", word, pair) if narrow == "int8" else (f"halves_{narrow}", word >> 16 * pair)
                )
                yield from _from_halves(code.let(extern("uint32", *call)), wide)


class ByDepth(Layout):
    """In shared memory, a unit's 8 columns at each depth follow those at the depth before."""

    contiguous = False

    def origins(self, code: GpuCode, source: Source, column: Tir) -> list[Tir]:
        weight = source.weight
        return [address(code, weight, column), convert(weight.strides[0] * weight.itemsize, "uint64")]

    def vector(self, origins: list[Tir], number: Tir) -> Tir:
        across = UNIT * self.weight.itemsize // ALIGNMENT
        depth, part = convert(div(number, across), "uint64"), convert(mod(number, across) * ALIGNMENT, "uint64")
        return origins[0] + depth * origins[1] + part

    def fragments(self, code: GpuCode, stage: Tir, chunk: Tir, lane_id: Tir) -> list[list[Tir]]:
        starts = [code.let(stage + unit * self.pitch + chunk * self.piece_chunk_bytes) for unit in range(2)]
        if self.weight.dtype in HALF_TYPES:
            rows = (code.shared_address() + start + lane_id * ALIGNMENT for start in starts)
            return [code.call_for_four("uint32", "ldmatrix_trans", row) for row in rows]
        mine = mod(lane_id, 4) * UNIT + div(lane_id, 4)
        return [[code.shared.load("uint32", div(start, 4) + mine + n * 32) for n in range(4)] for start in starts]


class Int4(Layout):
    """The words as they lie, then for each chunk the scales and offsets of its groups."""

    def __init__(self, op: Projections, chunks_in_stage: int) -> None:
        super().__init__(op, chunks_in_stage)
        source = op.sources[0]
        assert source.scales is not None
        self.group = int4.group_size(source.weight, source.scales)
        self.groups_in_chunk = ceil_div(int4.TILE_DEPTH, self.group)
        self.scale_vectors_in_chunk = self.groups_in_chunk * _SCALE_BYTES // ALIGNMENT
        self.pitch += chunks_in_stage * self.scale_vectors_in_chunk * ALIGNMENT

    def origins(self, code: GpuCode, source: Source, column: Tir) -> list[Tir]:
        assert source.scales is not None
        words = address(code, source.weight, convert(div(column, UNIT), "int64") * source.weight.strides[0])
        return [words, address(code, source.scales, column * 2), convert(source.columns * 4, "uint64")]

    def scale_vectors(self, origins: list[Tir], first_chunk: Tir, number: Tir) -> Tir:
        entry = first_chunk * self.groups_in_chunk + div(number, 2)
        group = div(entry, ceil_div(self.group, int4.TILE_DEPTH))
        return origins[1] + convert(group, "uint64") * origins[2] + convert(mod(number, 2) * ALIGNMENT, "uint64")

    def fragments(self, code: GpuCode, stage: Tir, chunk: Tir, lane_id: Tir) -> list[list[Tir]]:
        units = []
        for unit in range(2):
            start = code.let(stage + unit * self.pitch)
            words = shared_words(code, div(start + chunk * _INT4_CHUNK_BYTES + lane_id * ALIGNMENT, ALIGNMENT))
            scales = start + self.chunks_in_stage * _INT4_CHUNK_BYTES + chunk * self.groups_in_chunk * _SCALE_BYTES
            groups = [
                code.let(code.shared.load("uint32", div(scales, 4) + n * UNIT + div(lane_id, 4)))
                for n in range(self.groups_in_chunk)
            ]
            pairs = ((word, pair, groups[n * len(groups) // 4]) for n, word in enumerate(words) for pair in range(4))
            units.append([extern("uint32", "int4_pair_bfloat16", *each) for each in pairs])
        return units


LAYOUTS: dict[str, type[Layout]] = {"by_column": ByColumn, "by_depth": ByDepth, "int4": Int4}
