"""Bags of embeddings on the GPU. A thread adds up one vector of features over one bag."""

from __future__ import annotations

from tvm import tirx

from ...ir import expr as E
from ...ir.steps import Launch, Step
from ...ir.target import Target
from ...ir.view import ceil_div
from ...ops.bags import Bags
from ..codegen.code import GpuCode, convert, select
from ..codegen.emitter import Tile, constant
from ..codegen.gpu_emitter import GpuEmitter
from ..family import Config, Family
from .gpu_loop import vector_width

_BLOCK = 128
_AT_ONCE = 4  # items whose lookups are in flight together


def generate(step: Bags, config: Config, target: Target) -> GpuCode:
    (bags, features), width = step.out.shape, config["width"]
    count = bags * features // width
    code = GpuCode(step, ceil_div(count, _BLOCK), _BLOCK)
    emitter, number = GpuEmitter(code), code.let(code.block * _BLOCK + code.thread)
    code.grid_dependency_sync()
    with code.when(number < count):
        bag, vector = code.unravel(number, (bags, features // width))
        feature = code.let(vector * width)
        bounds = [
            E.cast(E.gather(step.offsets, (bags,), {0: E.position(0, 1, 1, n)}, step.items), "int64") for n in (0, 1)
        ]
        start, length = (
            code.let(convert(emitter.values(E.checked(value, step.items + 1), Tile([bag], (1,)))[0], "int32"))
            for value in (bounds[0], E.checked(bounds[1], step.items + 1) - bounds[0])
        )
        sums = code.filled(width)
        with code.loop(code.let(tirx.truncdiv(length + (_AT_ONCE - 1), _AT_ONCE))) as group:
            for within in (code.let(group * _AT_ONCE + n) for n in range(_AT_ONCE)):
                tile = Tile([code.let(start + tirx.min(within, length - 1)), feature], (1, width))
                for n, term in enumerate(emitter.values(step.term, tile)):
                    code.store(sums, n, sums[n] + select(within < length, term, constant(0, "float32")))
        divisor = code.let(convert(tirx.max(length, 1), "float32"))
        results = [code.let(sums[n] / divisor if step.averages else sums[n]) for n in range(width)]
        emitter.store(step.out, Tile([bag, feature], (1, width)), results)
    return code


def configs(step: Step, target: Target) -> list[Config]:
    return [{"width": vector_width(step.terms, 1)}] if isinstance(step, Bags) and target.is_gpu else []


def expand(step: Bags, config: Config, target: Target) -> list[Step]:
    return [Launch("bags", generate, step, config)]


FAMILY = Family("bags", configs, expand, quick=1)
