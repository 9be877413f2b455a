"""Substitution in small triangular systems. A GPU's thread, or a lane on the CPU, solves for one column."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ...ir import expr as E
from ...ir.size import lowest
from ...ir.steps import Launch, Step
from ...ir.target import Target
from ...ir.view import View, ceil_div
from ...ops.triangular_solve import TriangularSolve
from ..codegen.code import Code, GpuCode, Tir, convert, minimum, vector_type
from ..codegen.cpu_emitter import CpuEmitter
from ..codegen.emitter import Emitter, Tile, widen
from ..codegen.gpu_emitter import GpuEmitter
from ..family import Config, Family
from .cpu_loop import lanes_within, peak

_BLOCK = 64
_IN_REGISTERS = 64  # rows, up to which the loops are unrolled
_PARALLEL_FLOPS = 2**18
_GIVEN = [E.Expr("accumulator", "float32", (), number) for number in range(2)]


def substitute(
    emitter: Emitter,
    rows: int,
    upper: bool,
    unit_diagonal: bool,
    entry: Callable[[Tir, Tir], Tir],
    right: Callable[[Tir], Tir],
    store: Callable[[Tir, Tir], None],
    lanes: int = 1,
) -> None:
    """Each unknown, once found, leaves the equations below it. Those updates are independent, unlike a row's sum."""
    code = emitter.code
    pending = code.registers(vector_type("float32", lanes), rows)

    def steps(after: Tir = None) -> Iterator[Tir]:
        """NVRTC would take ten times as long to unroll the triangle itself."""
        if isinstance(code, GpuCode) and rows <= _IN_REGISTERS:
            yield from range(0 if after is None else after + 1, rows)
            return
        with code.loop(rows) as step, code.when(after is None or convert(step, "int32") > after):
            yield step

    def row(step: Tir) -> Tir:
        return code.let(rows - 1 - step) if upper else step

    def computed(value: E.Expr, *operands: Tir) -> Tir:
        given = {name: [code.let(each)] for name, each in zip(_GIVEN, operands, strict=False)}
        return emitter.values(value, Tile([], (1,), given, lanes=lanes))[0]

    a, b = _GIVEN
    for step in steps():
        code.store(pending, step, right(row(step)))
    for step in steps():
        at = row(step)
        found = code.let(pending[step] if unit_diagonal else computed(a / b, pending[step], entry(at, at)))
        store(at, found)
        for later in steps(step):
            factor = computed(-a, entry(row(later), at))
            code.store(pending, later, emitter.fma(factor, found, code.let(pending[later])))


def _solve(op: TriangularSolve, emitter: Emitter, batch: Tir, column: Tir, lanes: int) -> None:
    def tile(row: Tir) -> Tile:
        return Tile([batch, row, column], (1, 1, 1), lane_axis=2, lanes=lanes)

    def load(view: View, at: Tile) -> Tir:
        return emitter.code.let(widen(emitter.values(E.load(view), at)[0], lanes))

    substitute(
        emitter,
        op.matrix.shape[1],
        op.upper,
        op.unit_diagonal,
        lambda row, other: load(op.matrix, Tile([batch, row, other], (1, 1, 1))),
        lambda row: load(op.right, tile(row)),
        lambda row, found: emitter.store(op.out, tile(row), [found]),
        lanes,
    )


def generate(op: TriangularSolve, config: Config, target: Target) -> Code:
    (batch, rows, columns), lanes = op.out.shape, config["lanes"]
    across = ceil_div(columns, lanes)
    if target.is_gpu:
        gpu = GpuCode(op, ceil_div(batch * columns, _BLOCK), _BLOCK)
        gpu.grid_dependency_sync()
        with gpu.when((number := gpu.let(gpu.block * _BLOCK + gpu.thread)) < batch * columns):
            system, column = gpu.unravel(number, (batch, columns))
            _solve(op, GpuEmitter(gpu), system, column, 1)
        return gpu
    code, how = Code(op), "parallel" if peak(op.out.numel * rows) >= _PARALLEL_FLOPS else "serial"
    with code.loop(batch, how) as number, code.loop(across) as vector:
        column = code.let(minimum(vector * lanes, columns - lanes))  # the last vector moves back to lie inside
        _solve(op, CpuEmitter(code), number, column, lanes)
    return code


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, TriangularSolve):
        return []
    return [{"lanes": 1 if target.is_gpu else lanes_within(lowest(step.out.shape[2]), target.vector_bytes)}]


def expand(step: TriangularSolve, config: Config, target: Target) -> list[Step]:
    return [Launch("triangular_solve", generate, step, config)]


FAMILY = Family("triangular_solve", configs, expand, quick=1)
