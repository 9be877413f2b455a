"""Tile schedulers: which output tiles a block works on, in which order, and how long each one's main loop is."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from ...ir.size import surely_le
from ...ir.view import ceil_div
from ..codegen.code import GpuCode, Tir, div, equal, minimum, mod


@dataclass(frozen=True)
class Work:
    """One of a block's tiles. A scheduler may add to it what its loader needs, such as a group's number."""

    number: Tir  # among the block's tiles
    corner: Sequence[Tir]  # its first coordinate along each axis
    steps: Tir  # of its main loop; at least 1
    first_step: Tir  # in the pipeline's count, which runs on from the block's earlier tiles


W = TypeVar("W", bound=Work)


class TileScheduler(ABC, Generic[W]):
    """The producer and the consumers each walk through it on their own, and must see the same tiles."""

    persistent = True  # whether a block may have more than one tile
    split_k = 1  # blocks of a cluster that share each tile's sum

    def __init__(self, code: GpuCode, count: Tir, steps: Tir | None = None) -> None:
        """This block has `count` tiles. `steps` is the length of each, unless they differ."""
        self.code, self.count, self.steps = code, count, steps

    @abstractmethod
    def work(self, number: Tir, first_step: Tir) -> W:
        """The block's tile of that number. It may read device memory."""

    @contextmanager
    def tiles(self) -> Iterator[W]:
        """Afterwards `total_steps` is the sum of their steps."""
        code, done = self.code, self.code.filled(1, 0, "int32") if self.steps is None else None
        with code.loop(code.let(self.count)) as number:
            yield (work := self.work(number, number * self.steps if done is None else code.let(done[0])))
            if done is not None:
                code.store(done, 0, work.first_step + work.steps)
        self.total_steps = self.count * self.steps if done is None else done[0]

    @contextmanager
    def tiles_of(self, team: Tir, teams: int) -> Iterator[W]:
        """Ping-pong teams take the block's tiles in turn."""
        with self.tiles() as work, self.code.when(teams == 1 or equal(mod(work.number, teams), team)):
            yield work


class RoundRobinScheduler(TileScheduler[Work]):
    """Block b takes tiles b, b + blocks, ... of a row-major grid, counted from its end if it goes `backwards`.

    `steps` may be a function of a tile's corner.
    """

    def __init__(
        self,
        code: GpuCode,
        grid: Sequence[int],
        pitch: Sequence[int],
        steps: Tir | Callable[[list[Tir]], Tir],
        origin: Sequence[int] = (),
        split_k: int = 1,
        backwards: bool = False,
    ) -> None:
        self._backwards = backwards
        self._grid, self._pitch, self._origin, self._steps = grid, pitch, origin or [0] * len(grid), steps
        self.split_k, self.persistent = split_k, split_k == 1 and not surely_le(math.prod(grid), code.blocks)
        count = div(math.prod(grid) + code.blocks - 1 - code.block, code.blocks) if self.persistent else 1
        super().__init__(code, count, None if callable(steps) else steps)

    def work(self, number: Tir, first_step: Tir) -> Work:
        code = self.code
        flat = div(code.block, self.split_k) + number * code.blocks
        place = code.unravel(math.prod(self._grid) - 1 - flat if self._backwards else flat, self._grid)
        corner = [code.let(at * n + first) for at, n, first in zip(place, self._pitch, self._origin, strict=True)]
        return Work(number, corner, code.let(self._steps(corner)) if self.steps is None else self.steps, first_step)


class SwizzledScheduler(TileScheduler[Work]):
    """For a matrix. Clusters walk down the columns of a band of `band` rows of the grid, whose operand stays in L2.

    A cell of the grid is a cluster's `cluster_shape` tiles.
    """

    def __init__(
        self,
        code: GpuCode,
        grid: Sequence[int],
        tile: Sequence[int],
        steps: Tir,
        cluster_shape: Sequence[int],
        band: int,
    ) -> None:
        self._grid, self._tile, self._cluster_shape, self._band = grid, tile, cluster_shape, band
        self._cluster, self._clusters = div(code.block, code.cluster), code.blocks // code.cluster
        count = div(math.prod(grid) + self._clusters - 1 - self._cluster, self._clusters)
        super().__init__(code, code.let(count), steps)

    def work(self, number: Tir, first_step: Tir) -> Work:
        code, (down, across), band = self.code, self._grid, self._band
        flat = code.let(self._cluster + number * self._clusters)
        top = code.let(div(flat, band * across) * band)
        height = band if down % band == 0 else code.let(minimum(down - top, band))
        in_band = code.let(flat - top * across)
        left = code.let(div(in_band, height))
        axes = zip((top + in_band - left * height, left), self._tile, self._cluster_shape, strict=True)
        corner = [code.let(at * (size * n) + code.cluster_rank * size * (n - 1)) for at, size, n in axes]
        return Work(number, corner, self.steps, first_step)

    @contextmanager
    def tiles_of(self, team: Tir, teams: int) -> Iterator[Work]:
        """All tiles are equally long, so a team need not look at the others'."""
        with self.code.loop(self.code.let(div(self.count + (teams - 1) - team, teams))) as turn:
            number = self.code.let(team + turn * teams, "number")
            yield self.work(number, self.code.let(number * self.steps))


@dataclass(frozen=True)
class GroupWork(Work):
    group: Tir
    end: Tir  # of the group's rows


class GroupedScheduler(TileScheduler[GroupWork]):
    """For a matrix whose rows form groups. `end_of(group, start)` reads where one ends. No tile spans two groups.

    Tiles are numbered group by group, and down the columns within one, so blocks that share a weight run together.
    A cluster's tiles lie side by side. A block's tiles ascend, so it walks through the groups once.
    """

    def __init__(
        self,
        code: GpuCode,
        groups: int,
        end_of: Callable[[Tir, Tir], Tir],
        columns: int,
        tile: Sequence[int],
        steps: Tir,
    ) -> None:
        self._groups, self._end_of, self._tile = groups, end_of, tile
        self._across, self._clusters = ceil_div(columns, tile[1] * code.cluster), code.blocks // code.cluster
        super().__init__(code, 0, steps)

    def _down(self, place: Tir) -> Tir:
        return self.code.let(div(place[2] - place[1] + (self._tile[0] - 1), self._tile[0]))

    def _before_first_group(self) -> Tir:
        """Registers for a group's number, its start, its end, and the tiles up to that end."""
        place = self.code.filled(4, 0, "int32")
        self.code.store(place, 0, -1)
        return place

    def _advance(self, place: Tir) -> None:
        code = self.code
        group, start = code.let(place[0] + 1), code.let(place[2])
        for number, value in enumerate((group, start, self._end_of(group, start))):
            code.store(place, number, value)
        code.store(place, 3, place[3] + self._down(place) * self._across)

    @contextmanager
    def tiles(self) -> Iterator[GroupWork]:
        """The count is found here, after the wait for the kernel that writes the groups' ends."""
        code, last = self.code, self._before_first_group()
        with code.loop(self._groups):
            self._advance(last)
        self._cluster, self._place = code.let(div(code.block, code.cluster)), self._before_first_group()
        self.count = code.let(div(last[3] + (self._clusters - 1) - self._cluster, self._clusters))
        with super().tiles() as work:
            yield work

    def work(self, number: Tir, first_step: Tir) -> GroupWork:
        code, place, (rows, columns) = self.code, self._place, self._tile
        flat = code.let(self._cluster + number * self._clusters)
        with code.as_long_as(place[3] <= flat):
            self._advance(place)
        down = self._down(place)
        in_group = code.let(flat - place[3] + down * self._across)
        left = code.let(div(in_group, down))
        corner = place[1] + (in_group - left * down) * rows, (left * code.cluster + code.cluster_rank) * columns
        group, end = code.let(place[0]), code.let(place[2])
        return GroupWork(number, [*map(code.let, corner)], self.steps, first_step, group, end)
