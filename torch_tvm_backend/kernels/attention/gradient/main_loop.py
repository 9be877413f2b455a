"""The warp-specialized kernel of one pass. With keys as its rows, each consumer warpgroup does in one step:

    S = K Q'    dP = V dO'    (P and dS, in its registers)    dV += P dO    dK += dS Q

In a fused pass the warpgroups also exchange their dS through shared memory, and each adds a piece of dQ = dS' K to
global memory. That product runs one step late, so no warpgroup waits for another's softmax, and they fall into turns
at the tensor cores.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from ....ir.target import Target
from ...codegen.code import GpuCode, Tir, div, equal, extern, mod, pack
from ...codegen.emitter import constant
from ...cuda.pipeline import Pipeline
from ...cuda.warp_specialized import Consumer, Loader, MainLoop, Roles, warp_specialized
from ...cuda.wgmma import descriptors, fence_operand, wgmma_group, wgmma_wait
from ...family import Config
from ..hopper_tiling import GROUP_ROWS, tile_bytes
from ..operands import Operand, store_rows
from .schedule import DynamicScheduler, RowTile, elected, step_header, write_header
from .softmax import Rows, SoftmaxGradient
from .tiling import HEADER_BYTES, Pass, Tiling

_REGISTERS = (24, 240)  # of a producer and a consumer, with two consumer warpgroups
_PANEL_BYTES = 128  # of a row of dS


class _Loader(Loader[RowTile]):
    """Beside each step's operands it leaves a note: the step's header, and the statistics of the tile's queries."""

    threads = 32  # the scheduler elects one

    def __init__(self, code: GpuCode, step: Pass, tiling: Tiling) -> None:
        self._code, self._step, self._tiling, warps = code, step, tiling, 4 * tiling.groups
        rings = [(view, (tiling.rows, view.shape[3]), tiling.kept_stages) for view in tiling.kept]
        rings += [(view, (tiling.columns, view.shape[3]), tiling.stages) for view in tiling.streamed]
        starts = [code.reserve_shared(stages * tile_bytes(*shape), 1024) for _, shape, stages in rings]
        exchange, self.staging = (
            code.reserve_shared(n, 1024) for n in (2 * tiling.exchange_bytes, tiling.staging_bytes)
        )
        operands = [Operand(code, ring[0], at, *ring[1:], warps) for ring, at in zip(rings, starts, strict=True)]
        self.kept, self.streamed, self.maps = operands[:-2], operands[-2:], [each.map for each in operands]
        self.notes, self.work = (
            Pipeline(code, code.reserve_shared(2 * size), 2, size, warps) for size in (tiling.note_bytes, HEADER_BYTES)
        )
        self.exchange = Pipeline(code, exchange, 2, tiling.exchange_bytes, warps, producers=warps)
        self.pipelines = [*operands, self.notes, self.work, self.exchange]

    def _head(self, head: Tir, *, of_keys: bool) -> Tir:
        op = self._step.op.forward
        return self._code.let(div(head, op.query.shape[1] // op.key.shape[1])) if of_keys else head

    def _note(self, number: Tir, batch: Tir, header: Sequence[Tir]) -> None:
        code, statistics, size = self._code, self._step.statistics, self._tiling.note_bytes - HEADER_BYTES
        write_header(code, stage := self.notes.producer_acquire(number), header)
        self.notes.producer_expect(stage, size)
        if size:
            source = code.memory[statistics.buffer].address(
                "float32", code.position(statistics, [batch, header[1], header[0]])
            )
            code.call("bulk_load", stage.address + HEADER_BYTES, source, size, stage.full)

    def load(self, work: RowTile) -> None:
        code, tiling, (batch, first_head, first_row) = self._code, self._tiling, work.corner
        with code.loop(work.steps) as step:
            number, header = code.let(work.first_step + step), step_header(code, tiling, work, step)
            for operand in self.streamed:
                operand.load(number, batch, self._head(header[1], of_keys=not tiling.over_keys), header[0])
            self._note(number, batch, header)
            with code.when(equal(step, 0)):  # the previous tile frees these last
                for operand in reversed(self.kept):
                    operand.load(work.number, batch, self._head(first_head, of_keys=tiling.over_keys), first_row)


class _QueryGradient:
    """The exchange of dS, and a warpgroup's piece of dQ."""

    def __init__(self, code: GpuCode, step: Pass, tiling: Tiling, loader: _Loader, group: Tir) -> None:
        self._code, self._step, self._tiling, self._loader = code, step, tiling, loader
        self._exchange, self._group = loader.exchange, group
        self._down, self._across = div(group, tiling.pieces_across), mod(group, tiling.pieces_across)
        self._place = code.registers("int32", 2)  # the head and the first query of the step whose dQ is due

    def share(self, number: Tir, grads: Tir) -> None:
        """As TMA would have swizzled it: a row for each key, in panels of 64 queries."""
        code, stage = self._code, self._exchange.producer_acquire(number)
        row = self._group * GROUP_ROWS + mod(code.warp, 4) * 16 + mod(code.lane, 16)
        start = code.let(stage.address + row * _PANEL_BYTES + (div(code.lane, 16) ^ mod(code.lane, 8)) * 16)
        for block in range(self._tiling.columns // 16):
            address = (start ^ block % 4 * 32) + block // 4 * self._tiling.rows * _PANEL_BYTES
            code.call("stmatrix", address, tirx.address_of(grads[block * 4]))
        code.call("fence_proxy_async")
        self._exchange.producer_commit(stage)

    def remember(self, softmax: SoftmaxGradient) -> None:
        for n, value in enumerate((softmax.head, softmax.first_column)):
            self._code.store(self._place, n, value)

    def start(self, work: RowTile, number: Tir) -> Tir:
        code, tiling, panel = self._code, self._tiling, self._tiling.rows * _PANEL_BYTES
        sums, depths = code.filled(tiling.piece_width // 2), range(0, tiling.rows, 16)
        stage = self._exchange.consumer_wait(number)
        grads = descriptors(code, stage.address + self._down * panel, _PANEL_BYTES, panel, uniform=False)
        next_panel = self._across * tiling.rows  # in rows
        keys = self._loader.kept[0].descriptors(work.number, [(key, 0) for key in depths], next_panel)
        name = f"transposed_wgmma_{tiling.kept[0].dtype}_{tiling.piece_width}"
        fence_operand(code, sums)
        with wgmma_group(code):
            for depth, operand in zip(depths, keys, strict=True):
                code.call(name, tirx.address_of(sums[0]), grads(depth * _PANEL_BYTES), operand)
        return sums

    def finish(self, work: RowTile, number: Tir, sums: Tir, pending: int) -> None:
        """Each warp adds its own 16 rows, so none waits for another."""
        code, out, floats = self._code, self._step.query_sums, 16 * self._tiling.piece_width
        assert out is not None
        wgmma_wait(code, sums, pending)
        self._exchange.consumer_release(number)
        top = self._place[1] + self._down * GROUP_ROWS + mod(code.warp, 4) * 16
        start = code.let(code.position(out, [work.corner[0], self._place[0], top]) + self._across * floats)
        address, fours = partial(code.memory[out.buffer].address, "float32"), range(0, floats // 32, 4)
        if not self._tiling.bulk:
            for n in fours:
                code.call("atomic_add_four", address(start + code.lane * 4 + n * 32), *(sums[n + k] for k in range(4)))
            return
        staging = code.let(self._loader.staging + code.warp * (floats * 4))
        self.drain()
        code.call("sync_warp")
        for n in fours:
            code.shared.store("float32x4", div(staging, 16) + code.lane + n * 8, pack([sums[n + k] for k in range(4)]))
        code.call("fence_proxy_async")
        code.call("sync_warp")
        with code.when(elected()):
            code.call("bulk_add", address(start), code.shared_address() + staging, floats * 4)

    def drain(self) -> None:
        if self._tiling.bulk:
            self._code.call("bulk_wait")


class _MainLoop(MainLoop[RowTile]):
    def __init__(self, code: GpuCode, step: Pass, tiling: Tiling, loader: _Loader) -> None:
        self.code, self.step, self.tiling, self.loader, self.dtype = code, step, tiling, loader, tiling.kept[0].dtype

    def enter(self, consumer: Consumer) -> None:
        self.group = consumer.group
        if self.tiling.fused:
            self.queries = _QueryGradient(self.code, self.step, self.tiling, self.loader, consumer.group)

    def leave(self, consumer: Consumer) -> None:
        if self.tiling.fused:
            self.queries.drain()

    def _start_products(self, which: int, work: RowTile, number: Tir) -> Tir:
        """S (0) or dP (1)."""
        code, tiling = self.code, self.tiling
        kept, streamed = self.loader.kept[which], self.loader.streamed[which]
        places = [(0, feature) for feature in range(0, tiling.kept[which].shape[3], 16)]
        products = code.registers("float32", tiling.columns // 2)
        pairs = kept.descriptors(work.number, places, self.group * GROUP_ROWS), streamed.descriptors(number, places)
        with wgmma_group(code):
            for depth, operands in enumerate(zip(*pairs, strict=True)):
                form = "wgmma" if depth else "starting_wgmma"
                code.call(f"{form}_{self.dtype}_{tiling.columns}", tirx.address_of(products[0]), *operands)
        return products

    def _start_sums(self, which: int, number: Tir, factors: Tir) -> None:
        """Those of dS (0) or of P (1)."""
        code, tiling, sums = self.code, self.tiling, self.sums[which]
        operands = self.loader.streamed[which].descriptors(number, [(at, 0) for at in range(0, tiling.columns, 16)])
        fence_operand(code, factors)
        fence_operand(code, sums)
        with wgmma_group(code):
            for depth, operand in enumerate(operands):
                name = f"register_wgmma_{self.dtype}_{tiling.widths[which]}"
                code.call(name, tirx.address_of(sums[0]), tirx.address_of(factors[depth * 4]), operand)

    def _round(self, into: Tir, register: int, values: Sequence[Tir]) -> None:
        self.code.store(into, register // 2, extern("uint32", f"pair_{self.dtype}", *values))

    def _in_one_phase(self, softmax: SoftmaxGradient, number: Tir, scores: Tir, grad_probs: Tir) -> None:
        code, biases = self.code, self.step.op.biases
        wgmma_wait(code, scores)
        for_mask = bool(biases and self.step.op.forward.mask)
        totals = code.filled(len(biases)) if biases and not for_mask else None
        if grad_probs is not None:
            fence_operand(code, grad_probs)
        for pair in softmax.pairs(scores):
            if 1 in self.sums:
                self._round(self.probs, pair.register, softmax.kept(pair.register, pair.probs))
            if grad_probs is not None:
                grads = softmax.gradients(pair.register, pair.weights, grad_probs)
                self._round(self.grads, pair.register, grads)
                if for_mask:
                    for register, grad in enumerate(grads, pair.register):
                        code.store(grad_probs, register, grad)
                else:
                    softmax.add_to_biases(pair, grad_probs, totals)
        if not for_mask:
            softmax.add_totals(totals)
        if 1 in self.sums:
            self._start_sums(1, number, self.probs)
        if for_mask:
            softmax.add_to_mask(grad_probs)

    def _in_two_phases(self, softmax: SoftmaxGradient, number: Tir, scores: Tir, grad_probs: Tir) -> None:
        code = self.code
        early, late = (1 in self.sums and self.tiling.rounds_early == wanted for wanted in (True, False))
        wgmma_wait(code, scores, pending=1)
        for pair in softmax.pairs(scores):
            if early:
                self._round(self.probs, pair.register, softmax.kept(pair.register, pair.probs))
            for n, weight in enumerate(pair.weights):
                code.store(scores, pair.register + n, weight)
        fence_operand(code, scores)
        if early:
            self._start_sums(1, number, self.probs)
            softmax.end_phase()
        wgmma_wait(code, grad_probs, pending=int(early))
        for register in range(0, self.tiling.columns // 2, 2):
            weights = [code.let(scores[register + n]) for n in range(2)]
            if late:
                self._round(self.probs, register, softmax.kept(register, weights))
            self._round(self.grads, register, softmax.gradients(register, weights, grad_probs))
        if late:
            fence_operand(code, self.grads)
            self._start_sums(1, number, self.probs)

    def _release_note(self, number: Tir, *, fenced: bool) -> None:
        """An arrival can overtake loads that wait behind wgmma's, and a bulk copy would then overwrite their data."""
        if not fenced and self.tiling.over_keys:
            self.code.call("fence_proxy_async")
        self.loader.notes.consumer_release(number, sync_warp=True)

    def _step(self, work: RowTile, rows: Rows, number: Tir, *, first: bool) -> None:
        code, tiling, loader, products = self.code, self.tiling, self.loader, [None, None]
        for which, operand in enumerate(loader.streamed):
            operand.consumer_wait(number)
            if which < len(loader.kept):
                products[which] = self._start_products(which, work, number)
        softmax = SoftmaxGradient(rows, loader.notes.consumer_wait(number))
        self.probs, self.grads = (code.registers("uint32", tiling.columns // 4) for _ in range(2))
        (self._in_two_phases if tiling.overlaps else self._in_one_phase)(softmax, number, *products)
        if tiling.fused:
            self.queries.share(number, self.grads)
            self._release_note(number, fenced=True)
        query_sums = self.queries.start(work, number - 1) if tiling.fused and not first else None
        if 0 in self.sums:
            self._start_sums(0, number, self.grads)
        if not tiling.fused:
            self._release_note(number, fenced=False)
        if query_sums is not None:
            self.queries.finish(work, number - 1, query_sums, pending=1)
        if tiling.fused:
            self.queries.remember(softmax)
        code.call("wgmma_wait<0>")
        for sums in self.sums.values():
            fence_operand(code, sums)
        for operand in loader.streamed:
            operand.consumer_release(number)

    def run(self, work: RowTile, consumer: Consumer) -> Tir:
        code, tiling, kept, peeled = self.code, self.tiling, self.loader.kept, int(self.tiling.fused)
        rows = Rows(code, self.step, tiling, work, _first_row(code, work, consumer))
        self.sums = {which: code.filled(width // 2) for which, width in enumerate(tiling.widths) if width}
        for operand in kept:
            operand.consumer_wait(work.number)
        if peeled:  # a branch around its dQ would make ptxas serialize the wgmmas
            self._step(work, rows, work.first_step, first=True)
        with code.loop(code.let(work.steps - peeled)) as step:
            self._step(work, rows, code.let(work.first_step + step + peeled), first=False)
        for operand in kept[peeled:]:
            operand.consumer_release(work.number)
        if tiling.fused:
            last = code.let(work.first_step + work.steps - 1)
            self.queries.finish(work, last, self.queries.start(work, last), pending=0)
            kept[0].consumer_release(work.number)
        return self.sums


def _first_row(code: GpuCode, work: RowTile, consumer: Consumer) -> Tir:
    """Of the warp."""
    return work.corner[2] + consumer.group * GROUP_ROWS + mod(code.warp, 4) * 16


@dataclass(frozen=True)
class _Epilogue:
    code: GpuCode
    tiling: Tiling
    work: RowTile
    consumer: Consumer

    def begin(self) -> None:
        """It loads nothing."""

    def finish(self, accumulators: Tir) -> None:
        code, op, (batch, head, _) = self.code, self.tiling.op, self.work.corner
        corner = batch, div(head, self.tiling.sharing), _first_row(code, self.work, self.consumer), 0
        for name, out in op.gradients.items():
            sums, scaled = accumulators[int(name == "value")], op.forward.dropout if name == "value" else op.forward
            if scaled:
                for n in range(int(sums.shape[0])):
                    code.store(sums, n, sums[n] * constant(scaled.scale, "float32"))
            store_rows(code, out, corner, sums)


def generate(step: Pass, config: Config, target: Target) -> GpuCode:
    tiling = Tiling(step.op, target, step.names, **config)
    roles = Roles(tiling.groups, registers=_REGISTERS if tiling.groups > 1 else None)
    code = GpuCode(step, tiling.launched, roles.threads, min_blocks=1)
    loader = _Loader(code, step, tiling)
    scheduler, main_loop = DynamicScheduler(code, step, tiling, loader.work), _MainLoop(code, step, tiling, loader)
    return warp_specialized(code, roles, scheduler, loader, main_loop, partial(_Epilogue, code, tiling))
