"""Convs and matmuls on the CPU: a register-blocked micro-kernel, with the epilogue applied to each tile in the cache.

A tile is `rows` neighbouring pixels by `vectors` panels of columns. Each step of its sum loads the panels' vectors,
and multiplies them by one broadcast value from each row. For integers, that value is a run of channels (`dots.py`).
"""

from __future__ import annotations

import itertools
import math
from contextlib import ExitStack, nullcontext

from tvm import tirx

from ....ir import expr as E
from ....ir.size import Size, highest, hint, largest, lowest
from ....ir.steps import Launch, Step
from ....ir.target import Target
from ....ir.view import FLOAT_TYPES, View, ceil_div, dense_strides
from ....ops.contraction import Contraction, Conv
from ...codegen.code import Code, Tir, convert, equal, minimum, select, vector_type
from ...codegen.cpu_emitter import CpuEmitter
from ...codegen.cpu_math import expand_math
from ...codegen.emitter import Tile, dot, storage_type, widen
from ...family import VENDOR, Config, Family, distinct
from ...loops.cpu_loop import peak
from ..implicit import Gemm
from .dots import add_dots, broadcast, dot_of
from .packing import PackedGemm, packed, products

_OPERANDS = {("int8", "int8"), ("uint8", "int8"), *zip(FLOAT_TYPES, FLOAT_TYPES, strict=True)}
_RUN_TERMS = 384  # in one running sum; longer ones are added up from such runs, which keeps the rounding error down
CACHED_BYTES = 2**18  # of x, which stay in the second-level cache while all the weights pass
_LINE_BYTES = 64
_PARALLEL_FLOPS = 2**19
_FMAS_IN_FLIGHT = 10  # independent sums that keep two pipelines busy
_RACED_FLOPS = 2**24  # a smaller product cannot gain enough on the libraries to repay its builds


class MicroKernel:
    """The last tile along each axis is moved back to lie inside, and its epilogue skips what is done already.

    A width that varies may be less than one tile. Its rows are shared out evenly, among tiles of several heights.
    """

    accumulator = E.ACCUMULATOR

    def __init__(self, op: PackedGemm, config: Config) -> None:
        self.op, self.code, (self.lanes, self.depth) = op, Code(op), op.weight.shape[5:]
        self.emitter, self.vector = CpuEmitter(self.code), vector_type(self.accumulator.dtype, self.lanes)
        self.run_terms = config.get("run", _RUN_TERMS)
        self.width, self.panels = op.epilogue.shape[3], op.weight.shape[1]
        self.rows, self.vectors = min(config["rows"], highest(self.width)), min(config["vectors"], lowest(self.panels))
        self.across = ceil_div(self.width, self.rows)

    def build(self) -> Code:
        op, code = self.op, self.code
        groups, images, height = op.epilogue.shape[:3]
        tiling, blocks = (images, height, self.across), ceil_div(self.panels, self.vectors)
        tiles = math.prod(tiling)
        tile_bytes = op.x.itemsize * self.rows * max(hint(op.x.shape[4]), 1) * math.prod(op.stride)
        chunks = largest(ceil_div(tiles, max(CACHED_BYTES // tile_bytes, 16)), 1)
        weight_bytes = highest(math.prod(op.weight.shape[1:])) * op.weight.itemsize
        if weight_bytes <= CACHED_BYTES and hint(tiles) * self.rows >= hint(op.epilogue.shape[4]):
            chunks = largest(tiles, 1)  # the weights stay in the cache instead, and results are stored in order
        counts = (groups, chunks, blocks, ceil_div(tiles, chunks))
        parallel = peak(2 * op.epilogue.out.numel * math.prod(op.weight.shape[2:5]) * self.depth) >= _PARALLEL_FLOPS
        # Beside a long epilogue such as GELU's, LLVM would spill the running sums, which halves the speed.
        apart = code.outlined if parallel and math.prod(counts) != 1 else nullcontext
        with code.loop(math.prod(counts), "parallel" if parallel else "serial") as task:
            group, chunk, block, within = code.unravel(task, counts)
            tile = code.let(chunk * counts[3] + within)
            self.share = within, counts[3]
            with code.when(tiles == chunks * counts[3] or tile < tiles):
                image, y, across = code.unravel(tile, tiling)
                x, rows = self._rows_of(across)
                panel = code.let(minimum(block * self.vectors, self.panels - self.vectors))
                sums = code.registers(self.accumulator.dtype, self.rows * self.vectors * self.lanes, "sums")
                self._prefetch_epilogue([group, image, y, x], panel)
                for count in self._heights():
                    with code.when(isinstance(rows, int) or equal(rows, count)), apart():
                        self._multiply(sums, [group, image, y, x], panel, count)
                first_row = 0 if isinstance(self.width, Size) else code.let(across * self.rows - x)
                self._finish(sums, [group, image, y, x], panel, rows, first_row, code.let(block * self.vectors - panel))
        return code

    def _rows_of(self, tile: Tir) -> tuple[Tir, Tir]:
        """The first, and how many."""
        if not isinstance(self.width, Size):
            return self.code.let(minimum(tile * self.rows, self.width - self.rows)), self.rows
        each, taller = divmod(self.width, largest(self.across, 1))
        if each == self.rows:
            return self.code.let(tile * each), each
        first, is_taller = tile * each + minimum(tile, taller), convert(tile, "int32") < taller
        return self.code.let(first), self.code.let(select(is_taller, each + 1, each))

    def _heights(self) -> range:
        least = lowest(self.width // largest(self.across, 1)) if isinstance(self.width, Size) else self.rows
        return range(max(least, 1), self.rows + 1)

    def _cell(self, row: Tir, vector: Tir) -> Tir:
        return tirx.Ramp(convert((row * self.vectors + vector) * self.lanes, "int32"), 1, self.lanes)

    def _multiply(self, sums: Tir, pixel: list[Tir], panel: Tir, rows: int) -> None:
        code, (taps_y, taps_x, channels) = self.code, self.op.weight.shape[2:5]
        cells = list(itertools.product(range(rows), range(self.vectors)))
        runs, zero = largest(ceil_div(channels, self.run_terms), 1), widen(tirx.const(0, sums.dtype), self.lanes)
        run = ceil_div(channels, runs)
        counts = [taps_y, taps_x, runs, run]
        outer = next((n for n in range(3) if highest(math.prod(counts[n:])) <= self.run_terms), 3)
        for cell in cells if outer else ():
            code.store(sums, self._cell(*cell), zero)
        with ExitStack() as outer_loops:
            # As one loop. LLVM would unroll a short one, and then spill the running sums.
            at = code.unravel(outer_loops.enter_context(code.loop(math.prod(counts[:outer]))), counts[:outer])
            running = code.registers(self.vector, len(cells))
            for number in range(len(cells)):
                code.store(running, number, zero)
            with ExitStack() as inner_loops:
                at += [inner_loops.enter_context(code.loop(count)) for count in counts[outer:3]]
                length = code.let(minimum(channels - at[2] * run, run)) if channels != runs * run else run
                channel = at[2] * run + inner_loops.enter_context(code.loop(length))
                self._add_products(running, pixel, panel, rows, [at[0], at[1], channel])
            for number, cell in enumerate(cells):
                code.store(
                    sums, self._cell(*cell), running[number] + sums[self._cell(*cell)] if outer else running[number]
                )

    def _add_products(self, running: Tir, pixel: list[Tir], panel: Tir, rows: int, term: list[Tir]) -> None:
        op, code, x, weight = self.op, self.code, self.op.x, self.op.weight
        window = [op.origin[d] + pixel[2 + d] * op.stride[d] + term[d] * op.dilation[d] for d in range(2)]
        x_at = code.let(code.position(x, [*pixel[:2], *window, term[2] * self.depth]))
        weight_at = code.let(code.position(weight, [pixel[0], panel, *term]))
        if weight.buffer.static:
            self._prefetch(pixel[0], panel, term)
        factors = []
        for vector in range(self.vectors):
            stored = self._load(weight, weight_at + vector * weight.strides[1], self.lanes * self.depth)
            factors.append(code.let(self.emitter.from_storage(stored, weight.dtype)))
        for row in range(rows):
            value = code.let(broadcast(self._load(x, x_at + row * op.stride[1] * x.strides[3], self.depth), self.lanes))
            for number, factor in enumerate(factors, row * self.vectors):
                code.store(running, number, self._added(value, factor, running[number]))

    def _load(self, view: View, position: Tir, count: int) -> Tir:
        place = tirx.Ramp(position, convert(1, self.code.index_type), count) if count > 1 else position
        return self.code.memory[view.buffer].load(storage_type(view.dtype), place)

    def _added(self, value: Tir, factor: Tir, total: Tir) -> Tir:
        return self.emitter.fma(value, factor, total)

    def _prefetch(self, group: Tir, panel: Tir, term: list[Tir]) -> None:
        """The tiles that share these panels each fetch a part of the next ones, which lie in main memory."""
        code, weight, (tile, tiles) = self.code, self.op.weight, self.share
        terms = weight.shape[2:5]
        step = tile * math.prod(terms) + dot(term, dense_strides(terms))
        ahead = step * ceil_div(self.vectors * self.lanes * self.depth, largest(tiles, 1))
        position = code.position(weight, [group, panel + self.vectors]) + ahead
        code.prefetch(code.memory[weight.buffer].address(storage_type(weight.dtype), position))

    def _prefetch_epilogue(self, pixel: list[Tir], panel: Tir) -> None:
        """The tile's results and residuals lie a row apart, where the hardware does not look ahead."""
        code, epilogue = self.code, self.op.epilogue
        views = [epilogue.out, *filter(None, (node.plain_view for node in E.loads(epilogue.value)))]
        for view in (view for view in views if view.strides[3] and view.strides[4] == 1):
            first = code.let(code.position(view, [*pixel, panel * self.lanes]))
            columns = range(0, self.vectors * self.lanes, _LINE_BYTES // view.itemsize)
            for row, column in itertools.product(range(self.rows), columns):
                position = first + row * view.strides[3] + column
                code.prefetch(code.memory[view.buffer].address(storage_type(view.dtype), position))

    def _finish(self, sums: Tir, pixel: list[Tir], panel: Tir, rows: Tir, first_row: Tir, first_vector: Tir) -> None:
        code, lanes, epilogue = self.code, self.lanes, self.op.epilogue
        value, (whole, rest) = expand_math(epilogue.value), divmod(epilogue.shape[4], lanes)

        def store(row: Tir, column: Tir, total: Tir, count: int) -> None:
            position = [*pixel[:3], code.let(pixel[3] + row), code.let(panel * lanes + column)]
            tile = Tile(position, (1,) * 5, {self.accumulator: [code.let(total)]}, 4, count)
            self.emitter.store(epilogue.out, tile, self.emitter.values(value, tile))

        # Rows go innermost, so that what depends on the column alone is computed once.
        if whole:
            with code.loop(code.let(minimum(whole - panel, self.vectors) - first_vector)) as step:
                vector = code.let(first_vector + step)
                with code.loop(rows - first_row) as row:
                    store(first_row + row, vector * lanes, sums[self._cell(first_row + row, vector)], lanes)
        if rest:
            is_last = self.panels == self.vectors or tirx.EQ(panel, convert(self.panels - self.vectors, "int32"))
            with code.when(is_last), code.loop(rest) as lane, code.loop(rows - first_row) as row:
                column = (self.vectors - 1) * lanes + lane
                store(first_row + row, column, sums[(first_row + row) * self.vectors * lanes + column], 1)


class _IntegerKernel(MicroKernel):
    accumulator = E.INTEGER_ACCUMULATOR

    def __init__(self, op: PackedGemm, config: Config, target: Target) -> None:
        super().__init__(op, config)
        self.target, self.run_terms = target, 2**31  # nothing is rounded

    def _added(self, value: Tir, factor: Tir, total: Tir) -> Tir:
        return add_dots(self.code, value, factor, total, self.target)


def generate(op: PackedGemm, config: Config, target: Target) -> Code:
    return (MicroKernel(op, config) if op.x.dtype == "float32" else _IntegerKernel(op, config, target)).build()


def register_tiles(gemm: Gemm, target: Target) -> list[Config]:
    registers = 32 if target.vector_bytes == 64 or "+neon" in target.features else 16
    registers -= gemm.x.dtype not in FLOAT_TYPES  # pmaddwd's products wait in one
    width, panels = gemm.pixels[2], ceil_div(gemm.columns, target.vector_bytes // 4)

    def cost(tile: tuple[int, int]) -> float:
        """Issue slots for the whole product. A load counts a little even where the multiplications hide it."""
        rows, vectors = tile
        loads = rows + 2 * vectors  # the weights come from further away
        slots = max(rows * vectors, _FMAS_IN_FLIGHT, loads) + loads / 8
        tiles = hint(width) / rows if isinstance(width, Size) else ceil_div(width, rows)
        return tiles * ceil_div(hint(panels), vectors) * slots

    def best_with(vectors: int) -> tuple[int, int]:
        most = min((registers - 1 - vectors) // vectors, highest(width), 14)
        return min(((rows, vectors) for rows in range(1, most + 1)), key=cost)

    tiles = sorted((best_with(vectors) for vectors in (1, 2, 3, 4, 6) if vectors <= lowest(panels)), key=cost)
    return distinct([{"rows": rows, "vectors": vectors} for rows, vectors in tiles])


def configs(step: Step, target: Target) -> list[Config]:
    if target.is_gpu or not isinstance(step, Contraction) or (step.x.dtype, step.weight.dtype) not in _OPERANDS:
        return []
    is_depthwise = isinstance(step, Conv) and step.columns == step.groups != 1 and highest(step.depth) <= 81
    gemms = [] if is_depthwise else products(step, [])
    return register_tiles(gemms[0], target) if gemms else []


def expand(step: Contraction, config: Config, target: Target) -> list[Step]:
    steps: list[Step] = []
    for gemm in products(step, steps):
        op = packed(gemm, target.vector_bytes // 4, steps, dot_of(target) if step.is_quantized else None)
        steps.append(Launch("cpu_gemm", generate, op, config))
    return steps


def is_large(step: Step) -> bool:
    return isinstance(step, Contraction) and peak(step.flops) >= _RACED_FLOPS


def _priority(step: Contraction, target: Target) -> float:
    """The library's integer product fuses no epilogue."""
    return VENDOR - 0.5 if step.is_quantized else VENDOR + 0.5


def _family(name: str, *, large: bool) -> Family:
    def offered(step: Step, target: Target) -> list[Config]:
        return configs(step, target) if is_large(step) == large else []

    return Family(name, offered, expand, 2, _priority, "" if large else "library")


FAMILIES = (_family("cpu_gemm", large=True), _family("small_cpu_gemm", large=False))
