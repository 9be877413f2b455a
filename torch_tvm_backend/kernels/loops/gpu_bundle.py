"""A bundle of small loops as one kernel. Loops that depend on one another share a block, and meet at its barrier."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from ...ir import domain
from ...ir import expr as E
from ...ir.size import highest, hint
from ...ir.steps import Launch, Loop, Step
from ...ir.target import Target
from ...ir.view import Shape, ceil_div
from ...ops.group import Group, pattern_of
from ...ops.group.bundle import Bundle, chains_of
from ..codegen.code import GpuCode, Tir, div, equal, every, mod, select, size_type
from ..codegen.emitter import Tile, identity
from ..codegen.gpu_emitter import GpuEmitter
from ..family import Config, Family, power_of_two_above
from . import row_length, stores_rows
from .gpu_loop import vector_width

_THREADS = 512


def _ample(count: int) -> int:
    """What threads are provided for. Beyond it, they take more turns."""
    return min(highest(count), 2 * hint(count))


def _tile_shape(loop: Loop, points: int, threads: int, vectorized: bool) -> Shape:
    """Vectors only where there are too few threads without them, since latency is all that counts here."""
    widest = vector_width(loop, loop.out.rank - 1) if vectorized else 1
    return (*(1,) * (loop.out.rank - 1), min(widest, power_of_two_above(ceil_div(_ample(points), threads))))


def run_loop(code: GpuCode, loop: Loop, thread: Tir, threads: int, *, vectorized: bool = True) -> None:
    """A simplified loop, on any whole number of warps. A reduction has a team of up to a warp for each row."""
    emitter, kept, length = GpuEmitter(code), loop.out.rank - len(loop.reduced), row_length(loop)
    rows = math.prod(loop.shape[:kept])
    if not loop.reduced:
        shape = _tile_shape(loop, rows, threads, vectorized)
        with code.strided(rows // shape[-1], thread, threads) as number:
            emitter.evaluate(loop, Tile(code.unravel(number * shape[-1], loop.shape), shape))
        return
    team = next((lanes for lanes in (32, 16, 8) if lanes * _ample(rows) <= threads), 4)  # it must divide a warp
    counter = size_type(loop.out.numel)
    shape, member = _tile_shape(loop, length, team, vectorized), code.let(mod(thread, team))
    width, results = shape[-1], dict[E.Expr, list[Tir]]()
    with code.loop(ceil_div(rows * team, threads), dtype=counter) as iteration:
        row = code.let(iteration * (threads // team) + div(thread, team))
        position = code.unravel(select(row < rows, row, 0), loop.shape[:kept])

        def sweep(rounds: int) -> Iterator[tuple[Tile, Tir]]:
            with code.loop(rounds, dtype=counter) as number:
                at = code.let((number * team + member) * width)
                inner = code.unravel(select(at < length, at, 0), loop.shape[kept:])
                yield Tile([*position, *inner], shape, results), at < length

        rounds = ceil_div(length, team * width)
        for node in E.reductions(loop.value):
            partial = code.filled(1, identity(node), node.dtype)
            for tile, valid in sweep(rounds):
                for value in emitter.values(node.args[0], tile):
                    term = code.let(select(valid, value, identity(node)))
                    code.store(partial, 0, emitter.combine(node, partial[0], term))
            results[node] = [emitter.warp_reduce(node, code.let(partial[0]), team)] * width
        for tile, valid in sweep(rounds if stores_rows(loop) else 1):
            with code.when(every(row < rows, valid if stores_rows(loop) else equal(member, 0))):
                emitter.evaluate(loop, tile)


def _blocks(stages: list[list[Loop]]) -> int:
    if len(stages) > 1:
        return 1
    loop = stages[0][0]
    threads = loop.out.numel // loop.shape[-1] * 32 if loop.reduced else loop.out.numel // 8 + 1
    return ceil_div(_ample(threads), _THREADS)


def generate(bundle: Group, config: Config, target: Target) -> GpuCode:
    chains = [[[*map(domain.simplify, stage)] for stage in chain] for chain in chains_of(bundle.inner_loops())]
    starts = [0, *itertools.accumulate(map(_blocks, chains))]
    code = GpuCode(bundle, starts[-1], _THREADS)
    code.grid_dependency_sync()
    for chain, start, stop in zip(chains, starts, starts[1:], strict=False):
        with code.when(every(code.block >= start, code.block < stop)):
            thread = code.let((code.block - start) * _THREADS + code.thread)
            for number, stage in enumerate(chain):
                if number:
                    code.call("sync_block")
                for loop in stage:
                    run_loop(code, loop, thread, (stop - start) * _THREADS)
    return code


def configs(step: Step, target: Target) -> list[Config]:
    return [{"together": True}] if pattern_of(step, Bundle) and target.is_gpu else []


def expand(bundle: Group, config: Config, target: Target) -> list[Step]:
    return [Launch("bundle", generate, bundle, config)]


FAMILY = Family("bundle", configs, expand, quick=1, beats_parts=True)
