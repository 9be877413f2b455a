"""Element-wise and row kernels on the CPU for any sizes: vectors along the row, threads over the rest."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tvm import tirx

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.steps import Loop
from ...ir.target import Target
from ...ir.view import Buffer
from ..codegen.code import Code, Tir, convert, lane, vector_type
from ..codegen.cpu_emitter import CpuEmitter
from ..codegen.cpu_math import expand_math
from ..codegen.emitter import Tile, identity, storage_type, widen
from ..family import Config
from .any_size import Rows, covering, is_constant, wide

_PARALLEL_WORK = 100_000  # expression nodes; less is done before other threads would wake
_RUN = 256  # vectors in one task of an element-wise kernel
_FLOAT32_TERMS = 256  # a running sum that may be longer is kept in float64


class _Row:
    """Where the length is no multiple of the lanes, the last vector overlaps the one before."""

    def __init__(self, rows: Rows, starts: dict[Buffer, Tir], loop: Loop, lanes: int) -> None:
        self.code, self.rows, self.starts, self.lanes, self.loop = rows.code, rows, starts, lanes, loop
        self.emitter = CpuEmitter(self.code)
        self.vectors = covering(rows.length, lanes)
        self.known = {node: [number] for node, number in rows.scalars.items()}
        self.known |= {n: [self._load(n, 0)] for n in E.loads(loop.value) if is_constant(rows.step(n.attr.buffer), 0)}

    def _position(self, buffer: Buffer, column: Tir) -> Tir:
        step, start = self.rows.step(buffer), self.starts[buffer]
        if is_constant(step, 0):
            return start
        first = self.code.let(start + wide(column) * step)
        return tirx.Ramp(first, wide(step), self.lanes) if self.lanes > 1 else first

    def _load(self, node: Expr, column: Tir) -> Tir:
        view = node.attr
        stored = self.code.memory[view.buffer].load(storage_type(view.dtype), self._position(view.buffer, column))
        return self.code.let(self.emitter.from_storage(self.code.let(stored), view.dtype))

    def value(self, root: Expr, column: Tir) -> Tir:
        needed = (node for node in E.walk(root, stop=self.known.__contains__) if node not in self.known)
        loaded = {node: [self._load(node, column)] for node in needed if node.op == "load"}
        return self.emitter.values(root, Tile([], (1,), self.known | loaded))[0]

    def store(self, value: Tir, column: Tir) -> None:
        out = self.loop.out.buffer
        stored = self.emitter.to_storage(value, out.dtype)
        stored = stored if is_constant(self.rows.step(out), 0) else widen(stored, self.lanes)
        self.code.memory[out].store(storage_type(out.dtype), self._position(out, column), stored)

    @contextmanager
    def sweep(self, first: Tir, count: Tir) -> Iterator[tuple[Tir, Tir]]:
        """Each vector's first column, with the number of its leading lanes that were seen before."""
        with self.code.loop(count, dtype="int64") as number:
            column = self.code.let(wide(first + number) * self.lanes)
            if self.lanes == 1 or (isinstance(self.rows.length, int) and self.rows.length % self.lanes == 0):
                yield column, 0
            else:
                start = self.code.let(tirx.min(column, wide(self.rows.length - self.lanes)))
                yield start, column - start

    def _fresh_lanes(self, value: Tir, otherwise: Tir, repeated: Tir) -> Tir:
        if isinstance(repeated, int):
            return value
        fresh = tirx.LE(widen(convert(repeated, "int32"), self.lanes), tirx.Ramp(0, 1, self.lanes))
        return self.code.let(tirx.Select(fresh, value, otherwise))

    def finish(self, first: Tir, count: Tir, parked: Expr | None) -> None:
        earlier = E.load(self.loop.out)
        root = E.substitute(self.loop.value, {parked: earlier} if parked else {})
        self.known |= {E.substitute(node, {parked: earlier}): v for node, v in self.known.items() if parked}
        with self.sweep(first, count) as (column, repeated):
            value = self.value(root, column)
            self.store(self._fresh_lanes(value, self.value(earlier, column), repeated) if parked else value, column)

    def reduce(self, node: Expr, *, park: bool) -> None:
        code, lanes = self.code, self.lanes
        short = isinstance(self.vectors, int) and self.vectors <= _FLOAT32_TERMS
        long_sum = node.op == "sum" and node.dtype == "float32" and not short
        held = vector_type("float64" if long_sum else "uint8" if node.dtype == "bool" else node.dtype, lanes)
        combiner = Expr(node.op, "uint8") if node.dtype == "bool" else node
        nothing, running = widen(identity(node), lanes), code.registers(held, 1)
        code.store(running, 0, convert(nothing, held))
        with self.sweep(0, self.vectors) as (column, repeated):
            value = widen(self.value(node.args[0], column), lanes)
            if park:
                self.store(value, column)
            value = self._fresh_lanes(value, nothing, repeated)
            code.store(running, 0, self.emitter.combine(combiner, code.let(running[0]), code.let(convert(value, held))))
        total = code.let(running[0])
        parts = [code.let(lane(total, n)) for n in range(lanes)]
        while len(parts) > 1:
            parts = [self.emitter.combine(combiner, a, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        self.known[node] = [code.let(convert(parts[0], node.dtype))]


def _parking(loop: Loop, rows: Rows) -> Expr | None:
    """The last reduction, if its terms are costly and can wait in the output for their next use, as softmax's can."""
    last = next((node for node in reversed(E.walk(loop.value)) if node.op in E.REDUCTIONS), None)
    if last is None or last.args[0].op != "exp" or loop.out.dtype != "float32":
        return None
    reused = last.args[0] in E.walk(loop.value, stop=lambda node: node.op in E.REDUCTIONS)
    return last if reused and is_constant(rows.step(loop.out.buffer), 1) else None


def generate(loop: Loop, config: Config, target: Target) -> Code:
    code = Code(loop)
    rows = Rows(code, loop, config)
    parking = _parking(loop, rows)
    loop, parking = replace(loop, value=expand_math(loop.value)), parking and expand_math(parking)
    nodes = E.walk(loop.value)
    most = target.vector_bytes // 4
    if isinstance(rows.length, int):
        most = min(2 * most, 1 << rows.length.bit_length() - 1)
    runs = 1 if loop.reduced else covering(rows.length, _RUN * most)
    for kind in code.either(rows.count * rows.length * len(nodes) >= _PARALLEL_WORK, "parallel", "serial"):
        with code.loop(rows.count * runs, kind, "int64") as task:
            number, run = rows.divide(task, runs)
            starts = rows.starts(number)
            for lanes in code.either(rows.length >= most, most, 1):
                row = _Row(rows, starts, loop, lanes)
                for node in nodes:
                    if node.op in E.REDUCTIONS:
                        row.reduce(node, park=node is parking)
                if is_constant(rows.step(loop.out.buffer), 0):
                    row.store(row.value(loop.value, 0), 0)
                    continue
                count = row.vectors if is_constant(runs, 1) else tirx.min(wide(_RUN), row.vectors - run * _RUN)
                row.finish(run * _RUN, count, parking and parking.args[0])
    return code
