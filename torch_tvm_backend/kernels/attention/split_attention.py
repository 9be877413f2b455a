"""Attention for few queries, as in decoding (flash-decoding), for every GPU from Turing on.

The queries of all heads that share their keys are the rows of one product, eight at a time. Tiles of keys are dealt
out in turn to the warps of several blocks, and a warp skips the tiles that the mask hides. Keys and values go from
global memory straight into mma fragments. The warps' partial results meet in shared memory, those of a cluster's
blocks in distributed shared memory, and those of several clusters in a second kernel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tvm import tirx

from ...ir import expr as E
from ...ir.size import gcd, highest, hint
from ...ir.steps import Launch, Step
from ...ir.target import Feature, Target
from ...ir.view import ALIGNMENT, View, allocate, ceil_div
from ...ops.attention import Attention
from ..codegen.code import GpuCode, Tir, convert, div, equal, every, extern, lane, mod, pack, select
from ..codegen.emitter import Tile
from ..codegen.gpu_emitter import GpuEmitter
from ..family import FIRST, LAST, Config, Family
from .masking import with_explicit_mask
from .scores import along_row, scaled_score
from .softmax import HIDDEN, ZERO, exponentials, max_of, reciprocal, reduce_row, with_mask
from .split_tiling import ROWS, SplitAttention, block_rows, configs, group_rows, merging, shared_bytes

_PREFETCH_LIMIT = 4 * 2**20  # bytes of keys and values; more takes bandwidth from the kernel before
_LINE = 128  # bytes
_MAX_PREFETCH_ITERATIONS = 8
_VECTOR = ALIGNMENT // 2  # elements

Partial = tuple[Tir, Tir, list[Tir]]  # of one row: the maximum, the sum of exponentials and four weighted sums


class _Kernel:
    def __init__(self, split: SplitAttention, config: Config, target: Target) -> None:
        op = self.op = split.attention
        self.statistics, self.target = split.statistics, target
        self.warps, self.keys, self.cluster = config["warps"], config["keys"], config["cluster"]
        self.rows, self.length = block_rows(op), op.scores[3]
        shares = op.out.shape[0]
        grid = (op.query.shape[0], op.key.shape[1], ceil_div(group_rows(op), ROWS), shares, self.cluster)
        # Without `min_blocks`, ptxas saves registers by loading the values only after the keys have arrived.
        code = self.code = GpuCode(split, math.prod(grid), 32 * self.warps, cluster=self.cluster, min_blocks=1)
        code.reserve_shared(shared_bytes(op, self.warps, self.cluster))
        self.emitter, self.base = GpuEmitter(code), code.shared_address()
        self.barrier = self.base + code.reserve_shared(8)
        self.batch, self.key_head, row_tile, self.share, self.rank = code.unravel(code.block, grid)
        self.first_row = code.let(row_tile * ROWS)
        self.warp, self.lane = code.let(code.warp, "warp"), code.let(code.lane, "lane")
        self.quad, self.member = code.let(div(self.lane, 4), "quad"), code.let(mod(self.lane, 4), "member")
        self.all_warps = shares * self.cluster * self.warps
        self.warp_number = code.let((self.warp * shares + self.share) * self.cluster + self.rank, "worker")
        self.iterations = ceil_div(self.length, self.keys * self.all_warps)
        self.pitch = op.value.shape[3] // 4 + 1  # of a partial result in shared memory, in 16 bytes

    def _locate(self, row: Tir) -> list[Tir]:
        """The (batch, head, query) of one of the block's rows. Spare rows repeat the last."""
        op, sharing = self.op, self.op.query.shape[1] // self.op.key.shape[1]
        member, query = self.code.unravel(
            tirx.min(convert(self.first_row + row, "int32"), group_rows(op) - 1), (sharing, op.query.shape[2])
        )
        return [self.batch, self.code.let(self.key_head * sharing + member), query]

    def _first_key(self, iteration: Tir) -> Tir:
        return self.code.let((iteration * self.all_warps + self.warp_number) * self.keys)

    def _key_row(self, first: Tir, top: int, below: Tir) -> tuple[list[Tir], Tir]:
        """Where key `first + top + below` lies, and whether it exists. `below` is under 8."""
        code, pages, size, key = self.code, self.op.pages, self.op.key.shape[2], first + below + top
        exists = self.length % self.keys == 0 or key < self.length
        if pages is None:
            return [self.batch, self.key_head, key], exists
        run = gcd(size, self.keys)  # so many keys share a page

        def look_up(key: Tir) -> Tir:
            place = code.let(tirx.min(div(key, size), pages.count - 1))
            return self.emitter.values(pages.number, Tile([self.batch, place], (1, 1)))[0]

        start = top - top % run
        page = code.once((id(first), start), lambda: look_up(first + start)) if run >= 8 else look_up(key)
        return [page, self.key_head, mod(key, size)], exists

    def _words(self, view: View, row: Sequence[Tir], exists: Tir, left: int, within: Tir, span: int) -> list[Tir]:
        """Eight features, or zeros beyond the view. `within` is the thread's place among `span` vectors."""
        code, column = self.code, left + within * _VECTOR
        wanted = every(exists, left + span * _VECTOR <= view.shape[3] or column < view.shape[3])
        vector = code.memory[view.buffer].load("uint32x4", div(code.position(view, [*row, column]), _VECTOR))
        if wanted is not True:
            vector = tirx.if_then_else(wanted, vector, tirx.Broadcast(convert(0, "uint32"), 4))
        vector = code.let(vector)
        return [lane(vector, n) for n in range(4)]

    def _mask_values(self, row: Sequence[Tir], first: Tir, count: int) -> list[Tir]:
        """Beyond the last key they are a neighbour's."""
        assert self.op.mask is not None
        width, found = gcd(count, self.length), []
        for left in range(0, count, width):
            start = self.code.let(tirx.min(first + left, self.length - width))
            found += self.emitter.values(E.load(self.op.mask), Tile([*row, start], (1, 1, 1, width)))
        return found

    def _prefetch(self) -> None:
        """Pull the keys and values that seem visible into L2, which stays coherent, while earlier kernels run."""
        code, op = self.code, self.op
        turn_bytes = hint(code.blocks) * self.warps * self.keys * (op.key.shape[3] + op.value.shape[3]) * 2
        iterations = min(highest(self.iterations), _MAX_PREFETCH_ITERATIONS, _PREFETCH_LIMIT // turn_bytes)
        row, seen = self._locate(self.rows - 1), []
        for start in range(0, iterations * self.keys, 32):
            iteration, key = div(start + self.lane, self.keys), mod(start + self.lane, self.keys)
            key, visible = code.let(tirx.min(self._first_key(iteration) + key, self.length - 1)), True
            if op.mask:
                address = code.memory[op.mask.buffer].address("uint16", code.position(op.mask, [*row, key]))
                bits = code.let(extern("uint32", "load_relaxed", address))
                visible = self.emitter.from_storage(bits, op.mask.dtype) > HIDDEN
            seen.append((key, visible))
        for key, visible in seen:
            with code.when(visible):
                for view in (op.key, op.value):
                    for left in range(0, view.shape[3], _LINE // view.itemsize):
                        position = code.position(view, [self.batch, self.key_head, key, left])
                        code.call("prefetch", code.memory[view.buffer].address("uint16", position))

    def _is_visible(self, first: Tir) -> Tir:
        """Whether any of the block's rows sees a key of this tile."""
        code, mask = self.code, self.op.mask
        assert mask is not None
        row_max = code.filled(1, HIDDEN)
        with code.when(first < self.length), code.loop(self.rows if any(mask.strides[1:3]) else 1) as row:
            code.store(row_max, 0, max_of(code, [row_max[0], *self._mask_values(self._locate(row), first, self.keys)]))
        return tirx.Not(tirx.EQ(row_max[0], HIDDEN))

    @contextmanager
    def _visible_tiles(self) -> Iterator[Tir]:
        """The first key of each of the warp's tiles. Each lane looks at the mask of one."""
        code = self.code
        if self.op.mask is None:
            everyone = self.all_warps * self.keys
            with code.loop(code.let(div(self.length + everyone - 1 - self._first_key(0), everyone))) as iteration:
                yield self._first_key(iteration)
            return
        with code.loop(ceil_div(self.iterations, 32)) as sweep:
            pending = code.registers("uint32", 1)
            visible = self._is_visible(self._first_key(sweep * 32 + self.lane))
            code.store(pending, 0, extern("uint32", "ballot", visible))
            count = code.let(extern("int32", "__popc", pending[0]))
            with code.when(count > 0) if self.iterations == 1 else code.loop(count):
                iteration = code.let(sweep * 32 + extern("int32", "__ffs", pending[0]) - 1)
                code.store(pending, 0, pending[0] & (pending[0] - convert(1, "uint32")))
                yield self._first_key(iteration if self.iterations != 1 else 0)

    def _products(self, queries: list[list[Tir]], keys: list[list[Tir]]) -> list[Tir]:
        """Two for each eight keys, of the row of the thread's quad. Queries and keys permute their features alike."""
        code, nothing, found = self.code, convert(0, "uint32"), []
        for block in range(self.keys // 8):
            products = code.filled(4)
            for query, key in zip(queries, keys[block * len(queries) :], strict=False):
                for n in (0, 2):
                    operands = (query[n], nothing, query[n + 1], nothing, *key[n : n + 2])
                    code.call(f"mma_{self.op.key.dtype}", tirx.address_of(products[0]), *operands)
            found += [products[0], products[1]]
        return found

    def _scores(self, row: list[Tir], first: Tir, products: list[Tir], mask: list[Tir]) -> list[Tir]:
        code, op, columns = self.code, self.op, [first + top for top in range(0, self.keys, 8)]
        scores = along_row(code, scaled_score(op), op.scores, row, columns, products)
        for n, score in enumerate(scores):
            exists = self.length % self.keys == 0 or columns[n // 2] + n % 2 < self.length
            scores[n] = code.let(select(exists, with_mask(op, score, mask[n]) if mask else score, HIDDEN))
        return scores

    def _add_tile(self, first: Tir, row: list[Tir], queries: list[list[Tir]], state: Tir, sums: Tir) -> None:
        """The sums are transposed: a thread holds 8 features in each 64, of two rows."""
        code, op = self.code, self.op
        tops, chunks = range(0, self.keys, 8), range(0, op.value.shape[3], 64)
        keys = [
            self._words(op.key, *place, left, self.member, 4)
            for place in [self._key_row(first, top, self.quad) for top in tops]
            for left in range(0, op.key.shape[3], 32)
        ]
        mine = code.let(first + self.member * 2)
        mask = along_row(code, E.load(op.mask), op.scores, row, [mine + top for top in tops]) if op.mask else []
        values = [
            [self._words(op.value, *place, left, self.quad, 8) for left in chunks]
            for place in [self._key_row(first, top, self.member * 2 + n) for top in tops for n in range(2)]
        ]
        scores, earlier = self._scores(row, mine, self._products(queries, keys), mask), code.let(state[0])
        row_max = reduce_row(code, max_of(code, [earlier, *scores]), row_max=True)
        rescale, *probs = exponentials(code, [earlier, *scores], row_max)
        code.store(state, 0, row_max)
        code.store(state, 1, sum(probs, state[1] * rescale))
        if self.iterations != 1:
            rescales = [code.let(extern("float32", "shuffle_from", rescale, self.member * 8 + n * 4)) for n in range(2)]
            for n in range(len(chunks) * 16):
                code.store(sums, n, sums[n] * rescales[n % 2])
        for n in range(0, len(probs), 4):
            pairs = [code.let(extern("uint32", f"pair_{op.value.dtype}", *probs[m : m + 2])) for m in (n, n + 2)]
            for chunk in range(len(chunks)):
                for word in range(4):
                    transposed = [
                        extern("uint32", f"{half}_halves", values[m][chunk][word], values[m + 1][chunk][word])
                        for m in (n, n + 2)
                        for half in ("low", "high")
                    ]
                    code.call(
                        f"mma_{op.value.dtype}", tirx.address_of(sums[chunk * 16 + word * 4]), *transposed, *pairs
                    )

    def _stage(self, state: Tir, sums: Tir) -> None:
        """Leave the warp's partial results in shared memory: for each row the sums, then the maximum and the total."""
        code, width = self.code, self.op.value.shape[3]
        total = reduce_row(code, code.let(state[1]), row_max=False)
        with code.when(every(equal(self.member, 0), self.quad < self.rows)):
            place = (self.warp * self.rows + self.quad + 1) * self.pitch - 1
            code.shared.store("float32x2", place * 2, pack([state[0], total]))
        for n in range(min(2, self.rows)):
            row = code.let(self.member * 2 + n)
            for left in range(0, width, 64):
                with code.when(every(row < self.rows, left + 64 <= width or left + self.quad * 8 < width)):
                    for half in range(2):
                        place = (self.warp * self.rows + row) * self.pitch + self.quad * 2 + (left // 4 + half)
                        code.shared.store(
                            "float32x4", place, pack([sums[left // 4 + half * 8 + m * 2 + n] for m in range(4)])
                        )

    def _merge(self, slots: Sequence[Tir], column: Tir) -> Partial:
        code = self.code
        statistics = [code.let(code.shared.load("float32x2", ((slot + 1) * self.pitch - 1) * 2)) for slot in slots]
        vectors = [code.let(code.shared.load("float32x4", slot * self.pitch + column)) for slot in slots]
        maxima = [lane(each, 0) for each in statistics]
        row_max = max_of(code, maxima)
        probs = exponentials(code, maxima, row_max)

        def weighted(parts: list[Tir], n: int) -> Tir:
            terms = [lane(part, n) * weight for part, weight in zip(parts, probs, strict=True)]
            return code.let(sum(terms[1:], terms[0]))

        return row_max, weighted(statistics, 1), [weighted(vectors, n) for n in range(4)]

    @contextmanager
    def _each_vector(self, rows: int) -> Iterator[list[Tir]]:
        """Deals out the (row, column) of each four sums to the block's threads."""
        code, shape = self.code, (rows, self.pitch - 1)
        with code.strided(math.prod(shape), code.thread, code.threads) as number:
            yield code.unravel(number, shape)

    def _store(self, row: Tir, column: Tir, partial: Partial) -> None:
        code, (row_max, total, sums) = self.code, partial
        with code.when(self.first_row + row < group_rows(self.op) if group_rows(self.op) != self.rows else True):
            place = [self.share, *self._locate(row)]
            if self.statistics:
                with code.when(equal(column, 0)):
                    self.emitter.store(self.statistics, Tile([*place, 0], (1, 1, 1, 1, 2)), [row_max, total])
            else:
                if self.op.log_sums:
                    with code.when(equal(column, 0)):
                        log_sum = row_max + extern("float32", "logf", total)
                        self.emitter.store(self.op.log_sums, Tile(place[1:], (1, 1, 1)), [log_sum])
                share = reciprocal(code, total)
                sums = [code.let(each * share) for each in sums]
            self.emitter.store(self.op.out, Tile([*place, code.let(column * 4)], (1, 1, 1, 1, 4)), sums)

    def _finish(self) -> None:
        """In a cluster, each block finishes every `cluster`-th row, from what its peers send to its inbox."""
        code, inbox = self.code, self.warps * self.rows
        with self._each_vector(self.rows) as (row, column):
            row_max, total, sums = self._merge([warp * self.rows + row for warp in range(self.warps)], column)
            if self.cluster == 1:
                self._store(row, column, (row_max, total, sums))
                return
            slot = code.let(inbox + div(row, self.cluster) * self.cluster + self.rank)
            start, owner = code.let(self.base + slot * (self.pitch * 16)), mod(row, self.cluster)
            code.call("store_remote_async", start + column * 16, self.barrier, owner, *sums)
            with code.when(equal(column, 0)):
                code.call(
                    "store_remote_async", start + (self.pitch - 1) * 16, self.barrier, owner, row_max, total, ZERO, ZERO
                )
        with self._each_vector(ceil_div(self.rows, self.cluster)) as (number, column):
            row = code.let(number * self.cluster + self.rank)
            with code.when(row < self.rows):
                code.call("mbarrier_wait", self.barrier, 0)
                slots = [inbox + number * self.cluster + rank for rank in range(self.cluster)]
                self._store(row, column, self._merge(slots, column))

    def write(self) -> GpuCode:
        code, op = self.code, self.op
        code.call("launch_dependents")  # the next product streams its weights meanwhile
        if self.cluster > 1:
            with code.when(equal(code.thread, 0)):
                owned = div(self.rows + self.cluster - 1 - self.rank, self.cluster)
                code.call("mbarrier_init", self.barrier, 1)
                code.call("mbarrier_arrive_expect_tx", self.barrier, owned * (self.cluster * self.pitch * 16))
                code.call("fence_mbarrier_init")
            code.call("cluster_arrive")
        if self.target.has(Feature.DEPENDENT_LAUNCH) and not op.pages:  # their table may not be written yet
            self._prefetch()
        row = self._locate(self.quad)
        code.call("grid_dependency_wait")
        queries = [self._words(op.query, row, True, left, self.member, 4) for left in range(0, op.query.shape[3], 32)]
        sums, state = code.filled(ceil_div(op.value.shape[3], 64) * 16), code.filled(2)
        code.store(state, 0, HIDDEN)
        with self._visible_tiles() as first:
            self._add_tile(first, row, queries, state, sums)
        self._stage(state, sums)
        if self.cluster > 1:
            code.call("cluster_wait")
        code.call("sync_block")
        self._finish()
        return code


def generate(split: SplitAttention, config: Config, target: Target) -> GpuCode:
    return _Kernel(split, config, target).write()


def expand(op: Attention, config: Config, target: Target) -> list[Step]:
    masking, op = with_explicit_mask(op, causal_flag=False)

    def launch(out: View, statistics: View | None) -> Launch:
        shared = replace(op, out=out, log_sums=None if statistics else op.log_sums)
        return Launch("split_attention", generate, SplitAttention(shared, statistics), config)

    if config["shares"] == 1:
        return [*masking, launch(op.out.unsqueeze(0), None)]
    sums = allocate("float32", (config["shares"], *op.out.shape))
    statistics = allocate("float32", (*sums.shape[:4], 2))
    return [*masking, launch(sums, statistics), *merging(sums, statistics, op.out, op.log_sums)]


def priority(step: Attention, target: Target) -> float:
    return LAST if step.is_banded else FIRST


FAMILY = Family("split_attention", configs, expand, quick=6, priority=priority)
