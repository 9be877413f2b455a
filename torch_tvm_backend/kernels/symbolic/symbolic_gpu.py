"""Element-wise and row kernels on the GPU for any sizes.

Each holds two versions of its memory accesses: vectors, for rows that the host finds aligned, and single elements.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from tvm import tirx

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.steps import Loop
from ...ir.target import Target
from ...ir.view import ALIGNMENT, ITEM_SIZES, Buffer, View
from ..codegen.code import GpuCode, Tir, convert, div, every, extern, mod
from ..codegen.emitter import Tile, identity
from ..codegen.gpu_emitter import GpuEmitter, with_fast_logistics
from ..family import Config
from .any_size import Rows, covering, is_constant, wide

_THREADS, _WARP = 256, 32
_ROUNDS = 4  # vectors of a row for each thread, unless the row is longer than a block can take that way


class _Kernel:
    def __init__(self, loop: Loop, config: Config) -> None:
        self.loop, self.code = with_fast_logistics(loop), GpuCode(loop, 0, _THREADS)
        self.rows, self.emitter = Rows(self.code, loop, config), GpuEmitter(self.code)
        self.known = dict(self.rows.scalars)  # values that are the same all along the row
        self.width, self.aligned = self._vectors()
        self.code.grid_dependency_sync()

    def _vectors(self) -> tuple[int, Tir]:
        """How many neighbours make the widest access, and the condition under which every row is made of those."""
        code, rows = self.code, self.rows
        dense = [buffer for buffer in code.memory if is_constant(rows.step(buffer), 1)]
        multiples = [rows.length, *(stride for buffer in dense for stride in rows.strides[buffer][:-1])]
        most = min(8, ALIGNMENT // min(ITEM_SIZES[buffer.dtype] for buffer in dense))
        width = math.gcd(most, *(n for n in multiples if isinstance(n, int)))
        if width == 1:
            return 1, True
        rests = [mod(n, width) for n in multiples if not isinstance(n, int)]
        rests += [mod(sum(code.addresses[b]), min(ALIGNMENT, width * ITEM_SIZES[b.dtype])) for b in dense]
        return width, tirx.EQ(code.from_host(sum(rests)), wide(0))

    def _pieces(self, buffer: Buffer, start: Tir, column: Tir, width: int) -> tuple[View, list[Tile]]:
        """`width` neighbours in a row: as one tile if they are contiguous, else one by one."""
        step, view = self.rows.step(buffer), View(buffer, (self.width + 1,), (1,))
        if is_constant(step, 1):
            return view, [Tile([self.code.let(start + column)], (width,))]
        return view, [Tile([self.code.let(start + wide(column + n) * step)], (1,)) for n in range(width)]

    def _load(self, buffer: Buffer, start: Tir, column: Tir, width: int) -> list[Tir]:
        repeats = width if is_constant(self.rows.step(buffer), 0) else 1
        view, tiles = self._pieces(buffer, start, column, width // repeats)
        return [value for tile in tiles for value in self.emitter.load(E.load(view), tile, [])] * repeats

    def _values(self, root: Expr, starts: dict[Buffer, Tir], column: Tir, width: int) -> list[Tir]:
        given = {node: [value] * width for node, value in self.known.items()}
        for node in E.walk(root, stop=self.known.__contains__):
            if node.op == "load":
                given[node] = self._load(node.attr.buffer, starts[node.attr.buffer], column, width)
        return self.emitter.values(root, Tile([], (width,), given))

    def _store(self, starts: dict[Buffer, Tir], column: Tir, width: int) -> None:
        out, values = self.loop.out.buffer, self._values(self.loop.value, starts, column, width)
        view, (tile,) = self._pieces(out, starts[out], column, width)
        self.emitter.store(view, tile, values)

    def elementwise(self) -> None:
        code, rows = self.code, self.rows
        total, share = rows.count * rows.length, _THREADS * self.width
        code.blocks = covering(total, share)
        for width in code.either(self.aligned, self.width, 1):
            with code.loop(self.width // width) as turn:
                first = code.let(wide(code.block) * share + wide((turn * _THREADS + code.thread) * width))
                with code.when(first < total):
                    row, column = rows.divide(first, rows.length) if rows.outer else (0, first)
                    self._store(rows.starts(row), column, width)

    def rowwise(self) -> None:
        """A team of threads shares each row. Its size is the power of two that suits the length."""
        code, rows = self.code, self.rows
        vectors = covering(rows.length, self.width)
        sizes = [1 << n for n in range(_THREADS.bit_length() - 1)]
        doublings = sum(wide(vectors > (size if size < 8 else size * _ROUNDS)) for size in sizes)
        teams = wide(_THREADS) >> doublings
        code.blocks = tirx.truncdiv(teams + (rows.count - 1), teams)
        self.shift = code.let(convert(code.from_host(doublings), "int32"))
        self.team = code.let(convert(1, "int32") << self.shift)
        self.member = code.let(code.thread & (self.team - 1))
        row = code.let((wide(code.block) * _THREADS + wide(code.thread)) >> wide(self.shift))
        active = code.let(row < rows.count)
        starts = rows.starts(code.let(tirx.Select(active, row, wide(0))))  # spare threads still have to synchronize
        for node in E.walk(self.loop.value):
            if node.op in E.REDUCTIONS:
                self.known[node] = self._reduce(node, starts)
        if is_constant(rows.step(self.loop.out.buffer), 0):
            with code.when(every(active, self.member < 1)):
                self._store(starts, 0, 1)
        else:
            with code.when(active):
                for column, width in self._sweep():
                    self._store(starts, column, width)

    def _sweep(self) -> Iterator[tuple[Tir, int]]:
        """This thread's pieces of the row: the first column of each, and its width."""
        code = self.code
        for width in code.either(self.aligned, self.width, 1):
            rounds = (wide(self.team - 1 - self.member) + div(self.rows.length, width)) >> wide(self.shift)
            with code.loop(code.let(rounds), dtype="int64") as number:
                yield code.let((number * wide(self.team) + wide(self.member)) * width), width

    def _reduce(self, node: Expr, starts: dict[Buffer, Tir]) -> Tir:
        code, total = self.code, self.code.registers(node.dtype, 1)

        def add(value: Tir) -> None:
            code.store(total, 0, self.emitter.combine(node, total[0], code.let(value)))

        code.store(total, 0, identity(node))
        for column, width in self._sweep():
            for value in self._values(node.args[0], starts, column, width):
                add(value)
        for apart in (1, 2, 4, 8, 16):
            with code.when(self.team > apart):
                add(extern(node.dtype, "shuffle_xor", total[0], apart))
        stored = "float32" if node.dtype == "float32" else "int64"
        places = code.reserve_shared(_THREADS // _WARP * ITEM_SIZES[stored]) // ITEM_SIZES[stored]
        with code.when(self.team > _WARP):
            with code.when(mod(code.thread, _WARP) < 1):
                code.shared.store(stored, places + div(code.thread, _WARP), convert(total[0], stored))
            code.call("sync_block")
            code.store(total, 0, identity(node))
            with code.loop(div(self.team, _WARP)) as warp:
                place = places + div(code.thread - self.member, _WARP) + warp
                add(convert(code.shared.load(stored, place), node.dtype))
        return code.let(total[0])


def generate(loop: Loop, config: Config, target: Target) -> GpuCode:
    kernel = _Kernel(loop, config)
    (kernel.rowwise if loop.reduced else kernel.elementwise)()
    return kernel.code
