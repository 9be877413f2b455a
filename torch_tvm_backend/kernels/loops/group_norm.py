"""A channels-last group or instance norm in one launch, for images that fit in the registers of a block or a cluster.

A slab is a few whole groups of one image. Each thread keeps one vector of its channels, at several pixels. Means and
sums of squared distances are merged by Chan's formula: over threads in shared memory, then over the cluster's blocks.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.stages import channel_axis, varied_value
from ...ir.steps import Launch, Loop, Step
from ...ir.target import Target
from ...ir.view import Opaque, View, ceil_div, round_up
from ..codegen.code import GpuCode, Tir, div, equal, extern, mod, select
from ..codegen.emitter import Tile, constant
from ..codegen.gpu_emitter import GpuEmitter
from ..family import FIRST, Config, Family, distinct
from ..gemm.activations import with_fast_activations
from .gpu_loop import vector_width

_MAX_ROUNDS = 16  # vectors that a thread keeps
_MAX_HELD = 2**13  # vectors that a block keeps
_LEAST_COUNT = 128  # values in a group; fewer are quicker in one thread or a few
_LEAST_SLAB_BYTES = 32  # a sector


@dataclass(frozen=True, eq=False)
class _Norm(Step):
    loop: Loop  # over (image, pixel, channel)
    group: int  # channels

    def outputs(self) -> list[View | Opaque]:
        return [self.loop.out]


def _moments(loop: Loop, count: int) -> tuple[Expr, Expr] | None:
    """The sum and the sum of squared distances from the mean, if the loop has just these reductions."""
    nodes = [node for node in E.walk(loop.value) if node.op in E.REDUCTIONS]
    return (nodes[0], nodes[1]) if len(nodes) == 2 and varied_value(nodes[1], count) is nodes[0].args[0] else None


def _as_norm(step: Step) -> _Norm | None:
    if not isinstance(step, Loop) or not step.reduced or step.place:
        return None
    loop = domain.simplify(step)
    pixels, within = loop.reduced[0], channel_axis(loop)
    group = 1 if within is None else loop.shape[within]
    if pixels not in (1, 2) or len(loop.reduced) != 1 + (group > 1) or not all(loop.out.strides):
        return None
    shape = (math.prod(loop.shape[: pixels - 1]), loop.shape[pixels], loop.shape[pixels - 1] * group)
    flat = domain.reshape(domain.permute(loop, *range(pixels - 1), pixels, pixels - 1, *loop.reduced[1:]), shape)
    if flat is None or domain.contiguous_axis(flat) != 2 or not _moments(flat, shape[1] * group):
        return None
    return _Norm(flat, group)


def _merged(
    code: GpuCode, parts: list[tuple[Tir, Tir, Tir]], count: int, each: int, total: Callable[[Tir], Tir]
) -> tuple[Tir, Tir]:
    """From `count` parts of `each` values. This thread has some: their means, their squares and whether they exist."""
    zero = constant(0, "float32")
    mean = code.let(total(sum((select(exists, mean, zero) for mean, _, exists in parts), zero)) / float(count))
    apart = [(code.let(own - mean), squares, exists) for own, squares, exists in parts]
    return mean, total(sum((select(exists, squares + d * d * float(each), zero) for d, squares, exists in apart), zero))


class _Kernel:
    def __init__(self, norm: _Norm, config: Config) -> None:
        self.loop, self.group = with_fast_activations(norm.loop), norm.group
        self.width, self.span, self.workers, self.cluster = (config[k] for k in ("width", "span", "workers", "cluster"))
        images, pixels, channels = self.loop.shape
        self.lanes, self.groups = self.span // self.width, self.span // self.group
        self.rounds, self.count = pixels // (self.cluster * self.workers), pixels * self.group
        self.grid = (images, channels // self.span, self.cluster)
        code = self.code = GpuCode(norm, math.prod(self.grid), self.lanes * self.workers, cluster=self.cluster)
        self.emitter = GpuEmitter(code)
        self.of_threads = [code.reserve_shared(code.threads * self.width * 4) // 4 for _ in range(2)]
        self.of_block, self.of_cluster = (code.reserve_shared(self.groups * 16) // 4 for _ in range(2))

    def write(self) -> GpuCode:
        code, moments = self.code, _moments(self.loop, self.count)
        assert moments is not None
        image, slab, rank = code.unravel(code.block, self.grid)
        offset = code.let(mod(code.thread, self.lanes) * self.width)
        channel = code.let(slab * self.span + offset, "channel")
        first = code.let(rank * self.rounds * self.workers + div(code.thread, self.lanes))
        tiles = [
            Tile([image, code.let(first + n * self.workers), channel], (1, 1, self.width)) for n in range(self.rounds)
        ]
        code.follow_predecessors()
        for tile in tiles:
            self.emitter.start_loads(self.loop.value, tile)
        for n, values in enumerate(
            zip(*(self.emitter.values(moments[0].args[0], tile) for tile in tiles), strict=True)
        ):
            own = _merged(code, [(value, 0.0, True) for value in values], self.rounds, 1, code.let)
            for start, value in zip(self.of_threads, own, strict=True):
                code.shared.store("float32", start + code.thread * self.width + n, value)
        code.call("sync_block")
        self._over_block()
        final = self._over_cluster() if self.cluster > 1 else self.of_block
        places = [code.let(final + div(offset + n, self.group) * 4) for n in range(self.width)]
        given = {
            moments[0]: [code.let(code.shared.load("float32", at) * float(self.count)) for at in places],
            moments[1]: [code.let(code.shared.load("float32", at + 1)) for at in places],
        }
        for tile in tiles:
            self.emitter.store(self.loop.out, tile, self.emitter.values(self.loop.value, replace(tile, given=given)))
        return code

    def _hand_on(self, start: int, group: Tir, moments: tuple[Tir, Tir]) -> None:
        for n, value in enumerate(moments):
            self.code.shared.store("float32", start + group * 4 + n, value)

    def _over_block(self) -> None:
        """A warp for each group."""
        code, warps, count = self.code, self.code.threads // 32, self.workers * self.group
        lane = code.let(mod(code.thread, 32))

        def over_warp(value: Tir) -> Tir:
            for distance in (1, 2, 4, 8, 16):
                value = code.let(value)
                value = value + extern("float32", "exchange", value, distance)
            return code.let(value)

        with code.loop(ceil_div(self.groups, warps)) as number:
            group = code.let(number * warps + div(code.thread, 32), "group")
            with code.when(group < self.groups):
                parts = []
                for first in range(0, count, 32):
                    exists = first + 32 <= count or code.let(lane < count - first)
                    part = code.let(select(exists, lane + first, 0))
                    at = code.let(div(part, self.group) * self.span + group * self.group + mod(part, self.group))
                    mean, squares = (code.let(code.shared.load("float32", start + at)) for start in self.of_threads)
                    parts.append((mean, squares, exists))
                moments = _merged(code, parts, count, self.rounds, over_warp)
                with code.when(equal(lane, 0)):
                    self._hand_on(self.of_block, group, moments)
        code.call("sync_cluster" if self.cluster > 1 else "sync_block")

    def _over_cluster(self) -> int:
        code = self.code
        with code.when(code.thread < self.groups):
            address = code.let(code.shared_address() + (self.of_block + code.thread * 4) * 4)
            peers = [code.call_for_four("float32", "load_from_peer", address, rank) for rank in range(self.cluster)]
            parts = [(mean, squares, True) for mean, squares, *_ in peers]
            moments = _merged(code, parts, self.cluster, self.count // self.cluster, code.let)
            self._hand_on(self.of_cluster, code.thread, moments)
        code.call("sync_cluster")  # which also keeps each block alive while its peers read from it
        return self.of_cluster


def generate(norm: _Norm, config: Config, target: Target) -> GpuCode:
    return _Kernel(norm, config).write()


def configs(step: Step, target: Target) -> list[Config]:
    norm = _as_norm(step) if target.is_gpu else None
    if norm is None or norm.loop.shape[1] * norm.group < _LEAST_COUNT:
        return []
    (images, pixels, channels), width = norm.loop.shape, vector_width(norm.loop, 2)
    unit, ranked = math.lcm(norm.group, width), []
    least = round_up(_LEAST_SLAB_BYTES // norm.loop.out.itemsize, unit)
    for span in (n for n in (least, 2 * least) if channels % n == 0):
        for cluster in (1, 2, 4, 8) if target.capability == 90 else (1,):
            for rounds in range(1, _MAX_ROUNDS + 1):
                workers, rest = divmod(pixels, cluster * rounds)
                threads, blocks = workers * span // width, images * channels // span * cluster
                fits = threads * rounds <= _MAX_HELD and span <= threads <= 1024 and threads % 32 == 0
                if not rest and fits and threads * width * 8 + span * 32 <= target.shared_memory:
                    # Roughly microseconds: the busiest multiprocessor's share, the merging, and a thread's chain.
                    load = ceil_div(blocks, target.cores) * threads * (rounds + 2) / 1200
                    cost = load + 0.8 * (cluster > 1) + rounds * 0.08
                    ranked.append((cost, {"width": width, "span": span, "workers": workers, "cluster": cluster}))
    return distinct([config for _, config in sorted(ranked, key=lambda pair: pair[0])])


def expand(step: Step, config: Config, target: Target) -> list[Step]:
    norm = _as_norm(step)
    assert norm is not None
    return [Launch("group_norm", generate, norm, config)]


FAMILY = Family("group_norm", configs, expand, quick=3, priority=lambda step, target: FIRST - 1)
