"""The skeleton of every warp-specialized kernel: a scheduler, a loader, a main loop and an epilogue, put together.

    producer warps                                   consumer warpgroups
    for work in scheduler:                           for work in scheduler:
        loader.load(work)       -- pipelines -->         tile = epilogue(work); tile.begin()
                                                         tile.finish(main_loop.run(work))

A conv is a matmul with another loader, a grouped product is one with another scheduler, and attention has a main
loop of its own.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol

from ..codegen.code import GpuCode, Tir, div, equal, extern, mod
from .pipeline import Pipeline
from .schedulers import TileScheduler, W
from .tma import TensorMap


@dataclass(frozen=True)
class Roles:
    """A block's consumer warpgroups come first, then its producers."""

    groups: int  # warpgroups that share a tile (cooperative)
    teams: int = 1  # of so many warpgroups, each on a tile of its own (ping-pong)
    producers: int = 128  # threads
    registers: tuple[int, int] | None = None  # setmaxnreg's, for a producer and for a consumer

    @property
    def consumers(self) -> int:
        """Threads, and so the number of the first producer."""
        return 128 * self.groups * self.teams

    @property
    def threads(self) -> int:
        return self.consumers + self.producers


@dataclass(frozen=True)
class Consumer:
    """Which warpgroup this is."""

    team: Tir
    group: Tir  # in its team


class Loader(ABC, Generic[W]):
    threads = 1  # of the producers, that run it
    maps: Sequence[TensorMap]
    pipelines: Sequence[Pipeline]

    def prefetch(self) -> None:
        """Runs in all threads while the previous kernel may still be writing, so it may only give hints to L2."""

    @abstractmethod
    def load(self, work: W) -> None:
        """Acquires and fills a stage for each of the tile's steps."""

    def leave(self) -> None:
        """After the last tile."""


class MainLoop(ABC, Generic[W]):
    def initialize(self) -> None:
        """Any mbarriers beside the pipelines'. One thread runs it."""

    def enter(self, consumer: Consumer) -> None:
        """Before the first tile."""

    def leave(self, consumer: Consumer) -> None:
        """After the last tile."""

    @abstractmethod
    def run(self, work: W, consumer: Consumer) -> Tir:
        """Consumes the tile's stages, and gives the finished accumulators."""


class TileEpilogue(Protocol):
    def begin(self) -> None:
        """Starts loads, whose latency the main loop then hides."""

    def finish(self, accumulators: Tir) -> None: ...


def warp_specialized(
    code: GpuCode,
    roles: Roles,
    scheduler: TileScheduler[W],
    loader: Loader[W],
    main_loop: MainLoop[W],
    epilogue: Callable[[W, Consumer], TileEpilogue],
) -> GpuCode:
    multicasts = any(pipeline.multicast > 1 for pipeline in loader.pipelines)
    with code.when(equal(code.thread, roles.consumers)):
        for tensor_map in loader.maps:
            tensor_map.prefetch()
        for pipeline in loader.pipelines:
            pipeline.initialize()
        main_loop.initialize()
        code.call("fence_mbarrier_init" if multicasts else "fence_proxy_async")
    loader.prefetch()
    code.call("sync_cluster" if multicasts else "sync_block")
    code.grid_dependency_sync()
    warpgroup = code.let(extern("int32", "warp_uniform", div(code.thread, 128)), "warpgroup")
    with code.when(warpgroup >= roles.consumers // 128):  # ptxas honours setmaxnreg only in the arms of one branch
        if roles.registers:
            code.call(f"setmaxnreg_dec<{roles.registers[0]}>")
        end = roles.consumers + loader.threads
        with code.when(
            equal(code.thread, end - 1) if loader.threads == 1 else end == code.threads or code.thread < end
        ):
            with scheduler.tiles() as work:
                loader.load(work)
            loader.leave()
            for pipeline in loader.pipelines:
                pipeline.producer_tail(scheduler.total_steps)
        if scheduler.split_k > 1:  # the two cluster barriers of SplitKEpilogue count every thread
            for barrier in ("sync_warp", "sync_cluster", "sync_cluster"):
                code.call(barrier)
    with code.otherwise():
        if roles.registers:
            code.call(f"setmaxnreg_inc<{roles.registers[1]}>")
        consumer = Consumer(div(warpgroup, roles.groups) if roles.teams > 1 else 0, mod(warpgroup, roles.groups))
        main_loop.enter(consumer)
        with scheduler.tiles_of(consumer.team, roles.teams) as work:
            tile = epilogue(work, consumer)
            tile.begin()
            tile.finish(main_loop.run(work, consumer))
        main_loop.leave(consumer)
    return code
