"""The producer-consumer pipeline over a ring of shared-memory stages, as in CUTLASS's PipelineTmaAsync.

Each stage has a "full" and an "empty" mbarrier. Both sides number their steps from the kernel's start, across tiles:
step n uses stage n % stages, in phase n // stages % 2, so there is no state to carry.

| A stage is | producer_acquire | consumer_wait | It moves on once                                            |
|------------|------------------|---------------|-------------------------------------------------------------|
| empty      | returns          | blocks        | the producer has acquired it                                |
| filling    | blocks           | blocks        | all producers have arrived, and the expected bytes are in   |
| full       | blocks           | returns       | every consumer warp has called consumer_release: it's empty |
"""

from __future__ import annotations

from dataclasses import dataclass

from ..codegen.code import GpuCode, Tir, div, equal, every, mod, select

BARRIER_BYTES = 256  # of shared memory, that a tiling must leave for a kernel's mbarriers


@dataclass(frozen=True)
class Stage:
    offset: Tir  # in bytes, from the start of shared memory
    address: Tir  # as PTX instructions take it
    full: Tir  # the barrier on which copies into the stage complete
    empty: Tir
    phase: Tir


@dataclass
class Pipeline:
    code: GpuCode
    start: int  # the first stage's offset in shared memory
    stages: int
    stage_bytes: int
    consumers: int  # warps that read a stage
    producers: int = 1  # arrivals that fill one: each producer_expect, producer_commit and cp.async arrival
    multicast: int = 1  # blocks of a cluster that fill each other's stages, and so must all release one
    wraps: bool = True  # whether any stage is used twice; if not, nobody looks at the empty barriers

    def __post_init__(self) -> None:
        self._base = self.code.shared_address()
        self._full, self._empty = (self._base + self.code.reserve_shared(8 * self.stages) for _ in range(2))

    def initialize(self, index: Tir | None = None) -> None:
        """The barriers of one stage, or of all."""
        for each in range(self.stages) if index is None else [index]:
            self.code.call("mbarrier_init", self._full + each * 8, self.producers)
            self.code.call("mbarrier_init", self._empty + each * 8, self.consumers * self.multicast)

    def stage(self, step: Tir) -> Stage:
        step = self.code.let(step)
        index, phase = self.code.let(mod(step, self.stages), "stage"), mod(div(step, self.stages), 2)
        offset = self.start + index * self.stage_bytes
        return Stage(offset, self._base + offset, self._full + index * 8, self._empty + index * 8, phase)

    def producer_acquire(self, step: Tir) -> Stage:
        """A new mbarrier counts as having just completed an odd phase, so the first round passes."""
        stage = self.stage(step)
        if self.wraps:
            self.code.call("mbarrier_wait", stage.empty, 1 - stage.phase)
        return stage

    def producer_expect(self, stage: Stage, size: Tir) -> None:
        """By one thread: TMA will bring so many bytes."""
        self.code.call("mbarrier_arrive_expect_tx", stage.full, size)

    def producer_commit(self, stage: Stage) -> None:
        """By a warp that has written its part with ordinary stores."""
        self.code.call("sync_warp")
        with self.code.when(equal(self.code.lane, 0)):
            self.code.call("mbarrier_arrive", stage.full)

    def producer_tail(self, steps: Tir) -> None:
        """After its last step: a block must outlive its peers' last arrivals at its barriers."""
        if self.multicast > 1:
            with self.code.loop(self.stages) as extra:
                self.producer_acquire(steps + extra)

    def consumer_wait(self, step: Tir) -> Stage:
        stage = self.stage(step)
        self.code.call("mbarrier_wait", stage.full, stage.phase)
        return stage

    def consumer_release(self, step: Tir, wanted: Tir = True, *, sync_warp: bool = False) -> None:
        """By each consumer warp. A wait for wgmma has already brought its lanes together; other reads `sync_warp`."""
        code = self.code
        if sync_warp:
            code.call("sync_warp")
        with code.when(every(equal(code.lane, 0) if self.multicast == 1 else code.lane < self.multicast, wanted)):
            if self.multicast == 1:
                code.call("mbarrier_arrive", self.stage(step).empty)
            else:
                code.call("mbarrier_arrive_remote", self.stage(step).empty, code.lane)


class OrderBarrier:
    """For ping-pong, as CUTLASS's OrderedSequenceBarrier: teams of `warps` warps take turns, and team 0 starts."""

    def __init__(self, code: GpuCode, teams: int, warps: int) -> None:
        self._code, self._teams, self._warps = code, teams, warps
        self._barriers = code.shared_address() + code.reserve_shared(8 * max(teams, 2))

    def initialize(self) -> None:
        for team in range(self._teams if self._teams > 1 else 0):
            self._code.call("mbarrier_init", self._barriers + team * 8, self._warps)

    def wait(self, team: Tir, tile_number: Tir) -> None:
        if self._teams > 1:
            phase = mod(div(tile_number, self._teams) + select(equal(team, 0), 1, 0), 2)
            self._code.call("mbarrier_wait", self._barriers + team * 8, phase)

    def arrive(self, team: Tir) -> None:
        if self._teams > 1:
            with self._code.when(equal(self._code.lane, 0)):
                self._code.call("mbarrier_arrive", self._barriers + mod(team + 1, self._teams) * 8)
