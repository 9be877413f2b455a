"""How the Hopper template cuts up a product, and an estimate of how long each way takes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from ....ir.instances import sizes_in
from ....ir.size import Size, highest, hint, smallest
from ....ir.target import Target
from ....ir.view import Shape, ceil_div, round_up
from ...codegen.code import Tir, maximum, minimum
from ...cuda.epilogue import scratch_bytes
from ...cuda.pipeline import BARRIER_BYTES
from ...cuda.tma import MAX_BOX
from ...cuda.warp_specialized import Roles
from ...family import Config, even_tile
from ..implicit import Gemm
from ..ranges import mean_estimate, mean_tiles
from ..tiles import Tiling

Box = Shape  # images, height, width

MAX_STAGES = 12
_LONG_STEPS = 6  # of a main loop
_PILE_UP = 1.5  # the slowdown that `may_pile_up` stands for, as measured inside models on an H200
# (warpgroups on a tile, 64-row slices in each, tiles in flight, the widest tile that fits the registers)
_ARRANGEMENTS = ((1, 1, 1, 128), (2, 1, 1, 256), (2, 2, 1, 128), (1, 1, 2, 256), (1, 2, 2, 128))


def _boxes(pixels: tuple[int, ...], rows: int, stride: Shape, halo: int, widest: int = MAX_BOX) -> Iterator[Box]:
    images, height, width = map(highest, pixels)
    widest = min(rows, widest, MAX_BOX // stride[1])
    for across in range(8, min(widest, round_up(width, 8)) + 1, 8) if halo else range(1, min(widest, width) + 1):
        for down in range(1, min(rows // across, height, MAX_BOX // stride[0] - halo) + 1):
            yield 1 if halo else min(rows // across // down, images), down, across


@functools.cache
def best_box(pixels: tuple[int, ...], rows: int, stride: Shape, halo: int, widest: int) -> Box:
    """The box of at most `rows` pixels that covers the output in the fewest tiles."""

    def cost(box: Box) -> tuple[float, ...]:
        return mean_tiles(pixels, box), box[0] * (box[1] + halo) * box[2], -box[2]

    return min(_boxes(pixels, rows, stride, halo, widest), key=cost)


def live_taps(gemm: Gemm, axis: int, start: Tir, length: int) -> tuple[Tir, Tir]:
    """The first and the count of the taps that meet the image, for `length` outputs from `start` along y or x."""
    stride, pad, final = gemm.stride[axis], gemm.padding[axis], gemm.taps[axis] - 1
    first = minimum(maximum(pad - (start + length - 1) * stride, 0), final)
    return first, minimum(maximum(gemm.x.shape[2 + axis] - 1 + pad - start * stride, first), final) - first + 1


@functools.lru_cache(2**10)
def _taps_along(gemm: Gemm, axis: int, length: int) -> int:
    return sum(live_taps(gemm, axis, start, length)[1] for start in range(0, gemm.pixels[1 + axis], length))


def _trimmed_taps(gemm: Gemm, box: Box) -> float:
    """The number of taps that meet the image, summed over the tiles of pixels."""
    return mean_tiles(gemm.pixels[:1], box) * _taps_along(gemm, 0, box[1]) * _taps_along(gemm, 1, box[2])


@functools.lru_cache(16)
def _best_trimmed_box(gemm: Gemm, rows: int) -> Box:
    return min(_boxes(gemm.pixels, rows, gemm.stride, 0, 4), key=lambda box: _trimmed_taps(gemm, box))


class Costs(NamedTuple):
    """Cycles, and rates in bytes a cycle, fitted to timings on an H200. benchmarks/fit_hopper.py fits them anew."""

    launch: float = 2600
    step: float = 133  # the least that one takes
    crowded_step: float = 67  # with two blocks on a multiprocessor
    epilogue: float = 160
    epilogue_column: float = 10  # for each 64 rows
    exposed: float = 0.83  # the share of an epilogue that another tile's main loop does not hide
    gather: float = 330  # split-K's reduction
    gather_block: float = 235
    gather_column: float = 13
    core_rate: float = 85
    cache_rate: float = 9300
    memory_rate: float = 2100


@dataclass
class WgmmaTiling(Tiling):
    gemm: Gemm
    target: Target
    groups: int  # warpgroups that share a tile (cooperative)
    slices: int  # 64-row wgmma slices for each of them
    teams: int  # with several (ping-pong), one team's epilogue overlaps another's main loop
    columns: int  # of all the weights together

    def __post_init__(self) -> None:
        self.rows, self.out_columns = 64 * self.groups * self.slices, self.columns // len(self.gemm.weights)
        self.accumulators, self.warps = self.slices * self.columns // 2, (4 * self.groups, 1)
        # Weights that are read once or twice should leave L2 before the activations do.
        self.streams_weights = self.gemm.is_matrix_product and highest(self.gemm.pixels[2]) <= 2 * self.rows


@dataclass
class ConvTiling(WgmmaTiling):
    split: int  # blocks of a cluster that share the sum (split-K)
    halo: bool  # one load of x serves a whole column of taps
    resident: int  # the most blocks on a multiprocessor
    trim: bool = False  # tiles are a few pixels of many images, and skip the taps that see only padding
    products: ClassVar[int] = 1  # on the tensor cores, for each pair of operands
    most_without_setmaxnreg: ClassVar[int] = 64  # accumulators; nine warps get only 168 registers each

    def __post_init__(self) -> None:
        super().__post_init__()
        gemm = self.gemm
        self.row_bytes = next(size for size in (32, 64, 128) if highest(gemm.channel_bytes) <= size or size == 128)
        self.chunks = ceil_div(gemm.channel_bytes, self.row_bytes)
        self.span = gemm.taps[0] if self.halo else 1
        self.halo_taps = range(self.span)[:: -1 if gemm.dilation[0] < 0 else 1]  # from the box's first row down
        box = _best_trimmed_box(gemm, self.rows) if self.trim else self._untrimmed_box()
        self.cut(box, 8 if self.halo else 1, tuple(MAX_BOX // stride - (self.span - 1) for stride in gemm.stride))
        # The share of the steps that a tile runs, on average.
        self.useful = _trimmed_taps(gemm, self.box) / self._all_taps(self.box) if self.trim else 1.0
        self.all_steps = math.prod(gemm.taps) // self.span * self.chunks
        self.steps = ceil_div(self.all_steps, self.split)
        self.slots = self.target.cores * self.resident  # for blocks that run at once
        self.blocks = self.tiles * self.split if self.split > 1 else smallest(self.tiles, self.slots)
        self.persistent = self.split == 1 and self.blocks != self.tiles
        if gemm.statistics and self.persistent and self.slots > (across := self.grid[4]):
            self.blocks = across * smallest(self.tiles // across, self.slots // across)  # each keeps to its channels
        self.consumers = 128 * self.groups * self.teams
        self.x_bytes = round_up((self.rows + (self.span - 1) * self.box[2]) * self.row_bytes, 1024)
        self.stage_bytes = round_up(self.x_bytes + self.span * self.columns * self.row_bytes, 1024)
        box_rows = self.box[0] * (self.box[1] + self.span - 1) * self.box[2]
        self.loaded_bytes = (box_rows + self.span * self.columns) * self.row_bytes
        staged_columns = self.slices * self.columns if self.split > 1 else 0
        self.warp_scratch = 0 if gemm.sections else scratch_bytes(gemm.epilogue, self.out_columns, staged_columns)
        self.is_staged = self.warp_scratch > 0

    @property
    def roles(self) -> Roles:
        if self.consumers > 128 and self.accumulators > self.most_without_setmaxnreg:
            return Roles(self.groups, self.teams, 128, (40, 232))
        return Roles(self.groups, self.teams, 32)

    @property
    def shares_core(self) -> bool:
        """Whether two blocks may have to run on one multiprocessor."""
        return self.resident > 1 and highest(self.blocks) > self.target.cores

    @property
    def splits_unevenly(self) -> bool:
        """With one tap, TMA fills the steps beyond the depth's end with zeros."""
        if isinstance(self.chunks, Size):
            return True
        return self.gemm.is_matrix_product and self.all_steps % self.split != 0 and self._is_long

    @property
    def _is_long(self) -> bool:
        return hint(self.steps) * self.span >= _LONG_STEPS

    @property
    def _takes_whole_core(self) -> bool:
        """Under dependent launch a block starts wherever there is room, so two may share a multiprocessor while others
        idle. A long kernel loses more by that than it gains by leaving room for the next one's prologue."""
        return self._is_long and highest(self.blocks) <= self._cluster_room(1)

    @property
    def may_pile_up(self) -> bool:
        """A race hides most of that, since there each run follows one that is spread alike."""
        return self.resident > 1 and self._is_long and not self._takes_whole_core

    @property
    def _most_steps(self) -> int:
        """Of one block."""
        return highest(self.steps) * ceil_div(highest(self.tiles), highest(self.blocks))

    def _all_taps(self, box: Box) -> float:
        return mean_tiles(self.gemm.pixels, box) * math.prod(self.gemm.taps)

    def _untrimmed_box(self) -> Box:
        widest = 16 if self.gemm.offsets else MAX_BOX  # a compact box keeps scattered reads in L1
        return best_box(self.gemm.pixels, self.rows, self.gemm.stride, self.span - 1, widest)

    def _trimming_pays(self) -> bool:
        return self.persistent and _trimmed_taps(self.gemm, self.box) <= 0.93 * self._all_taps(self._untrimmed_box())

    def _stages(self, resident: int) -> int:
        room = self.target.shared_memory // resident - 1024 * (resident - 1) - BARRIER_BYTES - self.kept_bytes
        if self.persistent:  # the stages are being refilled during the epilogue, which needs room of its own
            room -= self.warp_scratch * self.consumers // 32
        return min(room // self.stage_bytes, 4 if self.gemm.offsets else MAX_STAGES, self._most_steps)

    @cached_property
    def stages(self) -> int:
        return self._stages(1 if self._takes_whole_core else self.resident)

    def _cluster_room(self, resident: int) -> int:
        """A cluster must fit within one group of about 16 multiprocessors, so larger ones leave some idle."""
        slots = self.target.cores * resident
        return slots if self.split <= 2 else slots * 10 // 11

    def suits_reader(self) -> bool:
        return self.split == 1 and not self.trim and super().suits_reader()

    def is_valid(self) -> bool:
        if not super().is_valid() or (self.trim and not self._trimming_pays()):
            return False
        divides = self.all_steps % self.split == 0 or self.splits_unevenly
        if self.split > 1 and (not self.is_staged or not divides or hint(self.steps) < 2):
            return False
        if self.split > 1 and (hint(self.blocks) > self._cluster_room(self.resident) or self.teams * self.slices > 1):
            return False
        if self.teams > 1 and not self.persistent:
            return False
        if self.accumulators * self.consumers > 64 * 128 and self.shares_core:
            return False
        beside_stages = self.warp_scratch * self.consumers // 32 + self.kept_bytes + BARRIER_BYTES
        if beside_stages > self.target.shared_memory // self.resident:
            return False
        return self._stages(self.resident) >= min(3, self._most_steps)

    def finishing_cycles(self, costs: Costs) -> float:
        windows = 200 + self.window_work * self.groups if self.gemm.pooling else 0
        return costs.epilogue + costs.epilogue_column * self.slices * self.groups * self.columns + windows

    def estimate(self, costs: Costs = Costs()) -> float:  # noqa: B008
        """Cycles. It only has to rank tilings; a race decides among the best."""
        gemm = self.gemm
        moved_bytes = (gemm.x.numel + gemm.weight.numel + gemm.epilogue.out.numel) * gemm.x.itemsize
        cycles = functools.partial(self._cycles, costs, self.finishing_cycles(costs))
        return mean_estimate(cycles, self.tiles, self.blocks, self.steps, moved_bytes)

    def _cycles(self, costs: Costs, finish: float, tiles: int, blocks: int, steps: int, moved_bytes: int) -> float:
        cores = self.target.cores
        work, shares_core = tiles * self.split, self.resident > 1 and blocks > cores
        instructions = self.products * self.rows / 64 * self.span * self.row_bytes / 32
        multiply = instructions * max(self.columns / 2, 16 + self.columns / 4)
        load = self.loaded_bytes / min(costs.core_rate, costs.cache_rate / min(work, cores))
        main = steps * self.useful * _slowest(multiply, load, costs.crowded_step if shares_core else costs.step)
        overlapped = max(main + costs.exposed * finish, (main + finish) / 2)
        tile = overlapped if (self.teams > 1 and tiles > blocks) or shares_core else main + finish
        tile *= _PILE_UP if self.may_pile_up and not shares_core else 1
        gather = costs.gather + costs.gather_block * self.split + costs.gather_column * self.columns * self.groups
        rounds = ceil_div(
            blocks, self._cluster_room(self.resident)
        )  # of clusters, which may outgrow the device within a range
        total = costs.launch * rounds + tile * ceil_div(work, cores) + gather * rounds * (self.split > 1)
        return _slowest(total, moved_bytes / costs.memory_rate)


def _slowest(*times: float) -> float:
    """Of activities that overlap, though never perfectly."""
    return sum(time**3 for time in times) ** (1 / 3)


def tilings(gemm: Gemm, target: Target, kind: type[ConvTiling] = ConvTiling) -> list[Config]:
    """Valid configs, the most promising first, with similar ones moved back so that a short list is varied."""
    total = gemm.columns * len(gemm.weights)
    even = {n: even_tile(highest(total), n, gemm.column_unit) for n in (32, 64, 96, 128, 192, 256)}
    widths = {width for limit, width in even.items() if limit % 3 or total % width == 0}
    loadings: list[Config] = [{"halo": False}]
    if 1 < gemm.taps[0] <= MAX_BOX and gemm.stride == (1, 1) and abs(gemm.dilation[0]) == 1 and not gemm.offsets:
        loadings.append({"halo": True})
    many_alike = hint(gemm.pixels[0]) >= 16 and not sizes_in(gemm.x.shape[2:4] + gemm.pixels[1:])  # images
    if any(gemm.padding) and gemm.dilation == (1, 1) and many_alike and not gemm.offsets and not gemm.pooling:
        loadings.append({"halo": False, "trim": True})
    ranked = []
    for (groups, slices, teams, widest), columns, split, loading in itertools.product(
        _ARRANGEMENTS, sorted(widths), (1, 2, 3, 4, 6, 8), loadings
    ):
        for resident in (2, 1) if teams == 1 else (1,):
            config: Config = {"groups": groups, "slices": slices, "teams": teams, "columns": columns, "split": split}
            config |= {**loading, "resident": resident}
            if columns <= widest and (tiling := kind(gemm, target, **config)).is_valid():
                ranked.append((tiling.estimate(), (groups, slices, teams, split > 1, *loading.values()), config))
                if not tiling.may_pile_up or not (gemm.is_matrix_product or isinstance(tiling.tiles, Size)):
                    break
    seen: dict[object, int] = {}
    varied = []
    for estimate, twins, config in sorted(ranked, key=lambda entry: entry[0]):
        varied.append((estimate * 1.03 ** seen.get(twins, 0), config))
        seen[twins] = seen.get(twins, 0) + 1
    return [config for _, config in sorted(varied, key=lambda entry: entry[0])]
