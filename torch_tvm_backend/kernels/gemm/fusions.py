"""What a matmul's epilogue takes in beyond one element-wise chain. The forms are the same for every template.

| Group                                   | Example                         | In the Gemm     |
|-----------------------------------------|---------------------------------|-----------------|
| a gated pair of matmuls                 | silu(x @ gate) * (x @ up)       | `gate`          |
| a matmul and its rotary embeddings      | q, k, v = split(x @ qkv)        | `sections`      |
| a matmul and loops that read its result | h = x @ w; gelu(h), h is saved  | `extra_outputs` |

`conv_readers.py` adds a conv's `statistics` and `pooling`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ...ir import domain
from ...ir import expr as E
from ...ir.size import hint
from ...ir.steps import Loop, Step
from ...ir.target import Target
from ...ir.view import ALIGNMENT, FLOAT_TYPES, HALF_TYPES
from ...ops.contraction import Contraction, Matmul
from ...ops.group import Group
from ...ops.group.gated import Gated
from ...ops.group.readers import ExtraOutputs
from ...ops.group.rotary import Rotary
from ...ops.projections import MAX_ROWS
from ..codegen.code import GpuCode
from ..cuda.epilogue import Epilogue, WarpTile, epilogue_for, sums_of
from ..cuda.register_epilogue import RotaryEpilogue
from ..family import Config
from .implicit import Gemm, as_gemms
from .pooling import WindowEpilogue
from .statistics import StagedStatistics, zeroed_totals
from .tiles import Place, Tiling

_MAX_OUTPUTS, _MAX_NODES = 3, 80  # an epilogue is unrolled over many accumulators
_FEW_ROWS, _LARGE_WEIGHT_BYTES = 256, 2**22

Configs = Callable[[Step, Target], list[Config]]


def _as_matrix_product(step: Step, copies: list[Step]) -> Gemm | None:
    gemms = as_gemms(step, copies) if isinstance(step, Matmul) else []
    return gemms[0] if gemms and gemms[0].is_matrix_product else None


def _with_gate(gemm: Gemm, main_step: Step, copies: list[Step]) -> Gemm | None:
    """`gemm` is the gate's."""
    if (main := _as_matrix_product(main_step, copies)) is None:
        return None
    dtype = gemm.mma.accumulator
    gate = E.substitute(gemm.epilogue.value, {sums_of(0, dtype): sums_of(1, dtype)})
    value = E.substitute(main.epilogue.value, {E.load(gemm.epilogue.out): gate})
    copies[:] = [each for each in copies if gemm.x.buffer not in each.writes()]  # one aligned copy of x is enough
    return replace(main, gate=gemm.weight, epilogue=Loop(main.epilogue.out, value))


def _with_extra_outputs(gemm: Gemm, pair: Group, pattern: ExtraOutputs) -> Gemm | None:
    loops = [loop for each in pattern.loops if (loop := domain.reshape(each, gemm.epilogue.shape))]
    if len(loops) < len(pattern.loops):
        return None
    if gemm.epilogue.out.buffer in pair.writes():
        loops.insert(0, gemm.epilogue)
    outs = [gemm.epilogue.out, *(loop.out for loop in loops)]
    if any(out.dtype not in HALF_TYPES or out.strides[-1] != 1 or not out.rows_are_aligned() for out in outs):
        return None
    is_small = len(loops) <= _MAX_OUTPUTS and len(E.walk(loop.value for loop in loops)) <= _MAX_NODES
    return replace(gemm, epilogue=loops[0], extra_outputs=tuple(loops[1:])) if is_small else None


def _fused(group: Group, copies: list[Step]) -> Gemm | None:
    if (gemm := _as_matrix_product(group.parts[0], copies)) is None:
        return None
    if isinstance(pattern := group.pattern, ExtraOutputs):
        return _with_extra_outputs(gemm, group, pattern)
    if isinstance(pattern, Rotary):
        fits = gemm.epilogue.out.dtype in FLOAT_TYPES and pattern.sections[0].head_width % 16 == 0
        return replace(gemm, sections=pattern.sections) if fits else None
    return _with_gate(gemm, group.parts[1], copies) if isinstance(pattern, Gated) else None


def product_in(step: Step) -> Contraction | None:
    """The step itself, or the product with which a group starts."""
    return first if isinstance(first := step.members[0], Contraction) else None


def fused_gemms(step: Step, copies: list[Step]) -> list[Gemm]:
    """As `as_gemms`, for a product or a group."""
    if isinstance(step, Contraction):
        return as_gemms(step, copies)
    return [gemm] if isinstance(step, Group) and (gemm := _fused(step, copies)) else []


def fills_device(gemm: Gemm, target: Target) -> bool:
    """Whether a matrix product has tiles of 128 by 128, over half full, for most multiprocessors."""
    rows, results = hint(gemm.pixels[2]), hint(gemm.epilogue.out.numel) * len(gemm.weights)
    return rows > 64 and results * max(128 / rows, 1) >= 0.6 * target.cores * 128 * 128


def is_bound_by_weights(gemm: Gemm) -> bool:
    """Whether a matrix product has too many rows to stream, but so few that reading its weights takes longest."""
    weight_bytes = hint(gemm.weight.numel) * gemm.weight.itemsize * len(gemm.weights)
    return MAX_ROWS < hint(gemm.pixels[2]) <= _FEW_ROWS and weight_bytes >= _LARGE_WEIGHT_BYTES


def for_lone_products(configs: Configs) -> Configs:
    return lambda step, target: configs(step, target) if isinstance(step, Contraction) else []


def tile_epilogues(code: GpuCode, tiling: Tiling) -> Callable[[WarpTile, Place], Epilogue]:
    """For accumulators in the plain MMA layout. Call it before the loop over tiles: it reserves what they all use."""
    gemm = tiling.gemm
    if gemm.statistics:
        totals = zeroed_totals(code, tiling)
        return lambda tile, place: StagedStatistics(tiling, totals, place.work, code, gemm.epilogues, tile)
    if gemm.pooling:
        return partial(WindowEpilogue, code, tiling, code.reserve_shared(tiling.kept_bytes) // ALIGNMENT)
    kind = partial(RotaryEpilogue, gemm.sections) if gemm.sections else epilogue_for
    return lambda tile, place: kind(code, gemm.epilogues, tile)
