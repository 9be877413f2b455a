"""Large convolutions and matmuls with mma.sync and cp.async, for Ampere, Ada and other cards without wgmma.

A small, deep product splits its sum over several blocks, and a loop adds up their parts. A config
with a "halo", its box of output pixels, loads x once for all taps.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import replace

from ....ir import expr as E
from ....ir.size import hint
from ....ir.steps import Launch, Loop, Step
from ....ir.target import Feature, Target
from ....ir.view import ALIGNMENT, Shape, allocate, ceil_div
from ....ops.contraction import Contraction
from ...codegen.code import GpuCode
from ...cuda.epilogue import sums_of
from ...family import TEMPLATE, VENDOR, Config, Family, distinct
from ..fusions import for_lone_products, fused_gemms, product_in
from ..implicit import Gemm, has_mma_sync, may_round
from ..ranges import mean_estimate
from .halo import HaloMultistage, best_box, fits_registers, patch_bytes
from .multistage import MAX_TAPS, Multistage, channel_chunks
from .threadblock import ThreadblockTiling, fitting_tiles

_MAX_STAGES = 4
_MIN_STEPS = 6  # of one block, in a split sum
_HEAVY_FLOPS = 1e10  # above this the libraries usually win
_HALO_MARGIN = 1.4  # times the best estimate without a halo; beyond it, the saved loads are unlikely to make up
# (rows, columns, a warp's rows, a warp's columns): the time of a product relative to the best tile's
_TILES: dict[Shape, float] = {
    (128, 256, 64, 64): 1.0,
    (128, 128, 64, 64): 1.05,
    (256, 64, 64, 64): 1.15,
    (128, 64, 64, 32): 1.3,
    (64, 64, 32, 32): 1.7,
    (128, 32, 32, 32): 1.9,
}


def generate(gemm: Gemm, config: Config, target: Target) -> GpuCode:
    return (HaloMultistage if "halo" in config else Multistage)(gemm, config, target).write()


def _estimate(gemm: Gemm, config: Config, target: Target) -> float:
    """Cycles at 1,024 products a cycle on each multiprocessor. It only has to rank the configs for a race."""
    rows, columns = math.prod(gemm.pixels), gemm.columns * len(gemm.weights)
    tile, split = tuple(config["tile"]), config["split"]
    blocks = ThreadblockTiling(gemm, target, **config).blocks

    def cycles(blocks: int, results: int, channel_bytes: int) -> float:
        depth = math.prod(gemm.taps) * channel_bytes / 2 / split + 100  # the epilogue, as so much more depth
        merging = 3000 + results * split / 200 if split > 1 else 0
        return ceil_div(blocks, target.cores) * tile[0] * tile[1] * depth * _TILES[tile] / 1024 + merging

    return mean_estimate(cycles, blocks, rows * columns, gemm.channel_bytes) * (1.0 if config["vectors"] == 8 else 1.12)


def _stages(room: int, rows: int, vectors: int) -> int:
    most = 3 if vectors == 8 else _MAX_STAGES  # leaves room for another block
    return min(room // (rows * vectors * ALIGNMENT), most)


def tap_config(gemm: Gemm, tile: Shape, vectors: int, split: int, target: Target) -> Config | None:
    stages = _stages(target.shared_memory, tile[0] + tile[1], vectors)
    copy_rows = 32 * (tile[0] // tile[2]) * (tile[1] // tile[3]) // vectors  # which must all be of one weight
    fits = stages >= 3 and tile[1] // len(gemm.weights) % copy_rows == 0
    return {"tile": list(tile), "vectors": vectors, "stages": stages, "split": split} if fits else None


def _halo_config(gemm: Gemm, tile: Shape, vectors: int, split: int, target: Target) -> Config | None:
    if channel_chunks(gemm, vectors) % split or (box := best_box(gemm, tile[0])) is None:
        return None
    stages = _stages(target.shared_memory - patch_bytes(gemm, box, vectors, split), tile[1], vectors)
    config = {"tile": list(tile), "vectors": vectors, "stages": stages, "split": split, "halo": list(box)}
    return config if stages >= 3 and fits_registers(gemm, box, tile, vectors, split) else None


def _ranked(gemm: Gemm, make: Callable[..., Config | None], may_split: bool, target: Target) -> list[Config]:
    """What `make` offers for each tile and size of chunk, at its best split."""
    estimate, found = functools.partial(_estimate, gemm, target=target), []
    for tile in fitting_tiles(gemm, _TILES):
        for vectors in (8, 4) if channel_chunks(gemm, 8) * 2 == channel_chunks(gemm, 4) else (4,):
            steps = math.prod(gemm.taps) * channel_chunks(gemm, vectors)
            splits = [n for n in range(2, 17) if may_split and steps % n == 0 and hint(steps) >= n * _MIN_STEPS]
            if offers := [config for split in (1, *splits) if (config := make(gemm, tile, vectors, split, target))]:
                found.append(min(offers, key=estimate))
    return sorted(found, key=estimate)


def configs(step: Step, target: Target) -> list[Config]:
    if not (product := product_in(step)) or not target.has(Feature.CP_ASYNC) or not has_mma_sync(product, target):
        return []
    gemms = fused_gemms(step, []) if may_round(product) or product.is_quantized else []
    if not gemms or any(math.prod(each.taps) > MAX_TAPS for each in gemms):
        return []
    if (gemm := gemms[0]).offsets or hint(gemm.channel_bytes) < 64:
        return []
    may_split = step is product and len(gemms) == 1 and gemm.groups == 1 and not gemm.epilogue.place
    by_tap = _ranked(gemm, tap_config, may_split, target)
    with_halo = _ranked(gemm, _halo_config, may_split, target) if by_tap and len(gemms) == 1 else []
    # The estimate leaves out the loads that a halo saves, so the two kinds take turns.
    likely = [c for c in with_halo if _estimate(gemm, c, target) <= _HALO_MARGIN * _estimate(gemm, by_tap[0], target)]
    return distinct([*filter(None, itertools.chain(*itertools.zip_longest(by_tap, likely))), *with_halo])


def expand(step: Step, config: Config, target: Target) -> list[Step]:
    gemms = fused_gemms(step, copies := list[Step]())
    if config["split"] == 1:
        return [*copies, *(Launch("ampere", generate, gemm, config) for gemm in gemms)]
    (gemm,), parts, accumulator = gemms, range(config["split"]), sums_of(0, gemms[0].mma.accumulator)
    sums = allocate(accumulator.dtype, (len(parts), *gemm.epilogue.shape[1:]))
    total = functools.reduce(operator.add, (E.load(sums.narrow(0, part, 1)) for part in parts))
    launch = Launch("ampere", generate, replace(gemm, epilogue=Loop(sums, accumulator)), config)
    return [*copies, launch, replace(gemm.epilogue, value=E.substitute(gemm.epilogue.value, {accumulator: total}))]


def priority(step: Contraction, target: Target) -> float:
    is_light = hint(step.flops) < _HEAVY_FLOPS or step.is_quantized
    return TEMPLATE + 0.2 if is_light and not target.has(Feature.TCGEN05) else VENDOR + 0.55


FAMILY = Family("ampere", for_lone_products(configs), expand, quick=6, priority=priority, outclassed_by="hopper")
