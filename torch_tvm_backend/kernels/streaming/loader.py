"""The producer warps of the streaming template, which copy weights into the pipeline's stages."""

from __future__ import annotations

from collections.abc import Iterator

from ...ir.view import ALIGNMENT, ceil_div
from ...ops.projections import UNIT, Branch
from ..codegen.code import GpuCode, Tir, convert, div, equal, every, extern, minimum, mod
from ..cuda.pipeline import Pipeline
from .layouts import TILE
from .tiling import StreamingTiling


def each_branch(code: GpuCode, tiling: StreamingTiling, tile: Tir) -> Iterator[tuple[Branch, Tir]]:
    """Each branch inside the test that the tile is one of its own, with the tile's number among those."""
    for branch, start, stop in zip(tiling.op.branches, tiling.branch_starts, tiling.branch_starts[1:], strict=False):
        with code.when(every(start == 0 or tile >= start, stop == tiling.tiles or tile < stop)):
            yield branch, code.let(tile - start)


class Loader:
    """`threads` threads, of which this one is `thread`, divided among the pieces of a tile."""

    def __init__(self, code: GpuCode, tiling: StreamingTiling, first_tile: Tir, thread: Tir, threads: int) -> None:
        self._code, self._tiling, self._first_tile, layout = code, tiling, first_tile, tiling.layout
        self._piece_threads = threads // layout.pieces
        # Neighbouring threads read neighbouring memory.
        self._piece = code.let(div(thread, self._piece_threads) if layout.contiguous else mod(thread, layout.pieces))
        self._member = code.let(mod(thread, self._piece_threads) if layout.contiguous else div(thread, layout.pieces))
        self._first = code.let(equal(thread, 0))

    def _origins(self, tile: Tir) -> list[Tir]:
        """Past the end of a branch, its last columns are read again."""
        code, layout = self._code, self._tiling.layout
        held, count, width = code.registers("uint64", 3), 0, TILE // layout.pieces
        for branch, number in each_branch(code, self._tiling, tile):
            across, place = TILE // len(branch.sources), self._piece * width
            flat = minimum(number * across + mod(place, across), (branch.columns - 1) // width * width)
            point = code.unravel(flat, branch.shape)
            for which, source in enumerate(branch.sources):
                with code.when(across == TILE or equal(div(place, UNIT), which)):
                    column = sum((at * stride for at, stride in zip(point, source.strides, strict=True)), source.first)
                    for count, origin in enumerate(layout.origins(code, source, column), 1):
                        code.store(held, count - 1, origin)
        return [code.let(held[n]) for n in range(count)]

    def _stage(self, index: Tir) -> tuple[list[Tir], Tir, Tir]:
        """Where the block's stage of that number comes from: its piece's origins, its first chunk and their count."""
        code, tiling = self._code, self._tiling
        tile, step = code.let(self._first_tile + div(index, tiling.steps)), mod(index, tiling.steps)
        first = code.let(step * tiling.stage_chunks)
        whole = tiling.chunks % tiling.stage_chunks == 0
        count = tiling.stage_chunks if whole else code.let(minimum(tiling.chunks - first, tiling.stage_chunks))
        return self._origins(tile), first, count

    def _own_vectors(self, in_chunk: int, chunks: Tir) -> Iterator[Tir]:
        """This thread's numbers among the piece's 16-byte vectors."""
        code, most = self._code, in_chunk * self._tiling.stage_chunks
        with code.loop(ceil_div(most, self._piece_threads), "unrolled") as index:
            number = code.let(index * self._piece_threads + self._member)
            with code.when((isinstance(chunks, int) and most % self._piece_threads == 0) or number < chunks * in_chunk):
                yield number

    def fill(self, pipeline: Pipeline, steps: Tir) -> None:
        """A few stages in flight keep memory busy. More only delay the loads that the running kernel waits for."""
        code, tiling, layout = self._code, self._tiling, self._tiling.layout
        vectors = layout.piece_chunk_bytes // ALIGNMENT
        policy = code.let(extern("uint64", "evict_first_policy"))
        with code.loop(steps) as index:
            origins, first, chunks = self._stage(index)
            if (in_flight := tiling.config["in_flight"]) < tiling.stages:
                with code.when(convert(index, "int32") >= in_flight):
                    pipeline.consumer_wait(index - in_flight)
            stage = pipeline.producer_acquire(index)
            target = code.let(stage.address + self._piece * layout.pitch)
            if tiling.bulk:
                size = chunks * layout.piece_chunk_bytes
                with code.when(self._first):
                    pipeline.producer_expect(stage, size * layout.pieces)
                with code.when(equal(self._member, 0)):
                    source = layout.vector(origins, first * vectors)
                    code.call("cp_async_bulk", target, source, size, stage.full, policy)
            else:
                for number in self._own_vectors(vectors, chunks):
                    source = layout.vector(origins, first * vectors + number)
                    code.call("cp_async_16", target + number * ALIGNMENT, source)
            if layout.scale_vectors_in_chunk:
                for number in self._own_vectors(layout.scale_vectors_in_chunk, chunks):
                    place = target + (tiling.stage_chunks * vectors + number) * ALIGNMENT
                    code.call("cp_async_16", place, layout.scale_vectors(origins, first, number))
            if _copies_by_thread(tiling):
                code.call("cp_async_mbarrier_arrive", stage.full)
        if _copies_by_thread(tiling):
            code.call("cp_async_wait_all")

    def prefetch(self, steps: Tir) -> None:
        """Asks for the first stages to be brought into L2, which is safe whatever the kernels before may write."""
        code, layout = self._code, self._tiling.layout
        with code.loop(steps) as index:
            origins, first, chunks = self._stage(index)
            with code.when(equal(self._member, 0)):
                source = layout.vector(origins, first * (layout.piece_chunk_bytes // ALIGNMENT))
                code.call("prefetch_bulk", source, chunks * layout.piece_chunk_bytes)


def _copies_by_thread(tiling: StreamingTiling) -> bool:
    return not tiling.bulk or bool(tiling.layout.scale_vectors_in_chunk)


def arrivals(tiling: StreamingTiling) -> int:
    """What a stage's barrier waits for, beside the bytes of bulk copies."""
    return tiling.bulk + tiling.copiers * _copies_by_thread(tiling)
