"""Large convolutions and matmuls with mma.sync and cp.async, for Ampere, Ada and other cards without wgmma.

A small, deep product splits its sum over several blocks, and a loop adds up their parts.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import replace

from ...ir import expr as E
from ...ir.steps import Contraction, Conv, Launch, Loop, Step
from ...ir.target import Target
from ...ir.view import ALIGNMENT, allocate, ceil_div, round_up
from ..codegen.code import GpuCode
from ..family import TEMPLATE, VENDOR, Config, Family, distinct
from .ampere_pipeline import channel_chunks
from .ampere_taps import MAX_TAPS, TapPipeline
from .implicit import Gemm, as_gemms, has_mma_sync, may_round

_MAX_STAGES = 4
_MIN_STEPS = 6  # of one block, in a split sum
_HEAVY_FLOPS = 1e10  # above this the libraries usually win
# (rows, columns, a warp's rows, a warp's columns): the time of a product relative to the best tile's
_TILES = {
    (128, 256, 64, 64): 1.0,
    (128, 128, 64, 64): 1.05,
    (256, 64, 64, 64): 1.15,
    (128, 64, 64, 32): 1.3,
    (64, 64, 32, 32): 1.7,
    (128, 32, 32, 32): 1.9,
}


def generate(gemm: Gemm, config: Config, target: Target) -> GpuCode:
    return TapPipeline(gemm, config).write()


def _estimate(gemm: Gemm, tile: tuple[int, int, int, int], split: int, target: Target) -> float:
    """Cycles at 1,024 products a cycle on each multiprocessor. It only has to rank the configs for a race."""
    rows, columns = math.prod(gemm.pixels), gemm.columns
    blocks = gemm.groups * ceil_div(rows, tile[0]) * ceil_div(columns, tile[1]) * split
    depth = math.prod(gemm.taps) * gemm.channel_bytes / 2 / split + 100  # the epilogue, as so much more depth
    merging = 3000 + rows * columns * split / 200 if split > 1 else 0
    return ceil_div(blocks, target.cores) * tile[0] * tile[1] * depth * _TILES[tile] / 1024 + merging


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, Contraction) or target.capability < 80 or not has_mma_sync(step, target):
        return []
    if not (may_round(step) or step.is_quantized) or (isinstance(step, Conv) and step.offsets):
        return []
    _, gemms = as_gemms(step)
    if not gemms or gemms[0].channel_bytes < 64 or any(math.prod(gemm.taps) > MAX_TAPS for gemm in gemms):
        return []
    gemm, ranked = gemms[0], []
    may_split = len(gemms) == 1 and gemm.groups == 1 and not gemm.epilogue.place
    for tile in (tile for tile in _TILES if tile[1] < 2 * round_up(gemm.columns, 32)):
        for vectors in (8, 4) if channel_chunks(gemm, 8) * 2 == channel_chunks(gemm, 4) else (4,):
            stages = min(target.shared_memory // ((tile[0] + tile[1]) * vectors * ALIGNMENT), _MAX_STAGES)
            stages = min(stages, 3) if vectors == 8 else stages  # leaves room for another block
            steps = math.prod(gemm.taps) * channel_chunks(gemm, vectors)
            splits = [n for n in range(2, 17) if may_split and steps % n == 0 and steps >= n * _MIN_STEPS]
            split = min([1, *splits], key=functools.partial(_estimate, gemm, tile, target=target))
            if stages >= 3:
                config: Config = {"tile": list(tile), "vectors": vectors, "stages": stages, "split": split}
                ranked.append((_estimate(gemm, tile, split, target) * (1.0 if vectors == 8 else 1.12), config))
    return distinct([config for _, config in sorted(ranked, key=lambda entry: entry[0])])


def expand(step: Contraction, config: Config, target: Target) -> list[Step]:
    copies, gemms = as_gemms(step)
    if config["split"] == 1:
        return [*copies, *(Launch("ampere", generate, gemm, config) for gemm in gemms)]
    (gemm,), parts = gemms, range(config["split"])
    sums = allocate(step.accumulator.dtype, (len(parts), *gemm.epilogue.shape[1:]))
    total = functools.reduce(operator.add, (E.load(sums.narrow(0, part, 1)) for part in parts))
    launch = Launch("ampere", generate, replace(gemm, epilogue=Loop(sums, step.accumulator)), config)
    return [*copies, launch, replace(gemm.epilogue, value=E.substitute(gemm.epilogue.value, {step.accumulator: total}))]


def priority(step: Contraction, target: Target) -> float:
    return TEMPLATE + 0.2 if step.flops < _HEAVY_FLOPS or step.is_quantized else VENDOR + 0.55


FAMILY = Family("ampere", configs, expand, quick=4, priority=priority, outclassed_by="hopper")
