"""A conv together with the norm's statistics or the pooling behind it, on each template that can run the conv.

Each family here is the template's own, with the reader added to its launches. The large Hopper matmul does no
pooling, since its tiles are no boxes of pixels, and 3xTF32 takes no statistics, which need 16-bit results.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import hint
from ...ir.steps import Launch, Loop, Step
from ...ir.target import Target
from ...ir.view import FLOAT_TYPES, HALF_TYPES, View, allocate, put
from ...ops.contraction import Conv
from ...ops.group import Group, Pattern, pattern_of
from ...ops.group.readers import WindowReader
from ...ops.group.statistics import STORED, BatchStatistics, NormStatistics
from ...ops.loop.stages import from_sums
from ..cuda.fast_math import with_fast_activations
from ..family import Config, Family
from ..loops.direct import as_windows
from ..loops.gpu_sweep import second_stage
from .implicit import Gemm, from_conv
from .sm80 import ampere, mma, stem
from .sm80.threadblock import ThreadblockTiling
from .sm90 import conv3d, deformable, hopper, large, tf32x3
from .sm90.large_tiling import LargeTiling
from .sm90.tiling import ConvTiling, tilings
from .statistics import can_sum, parts_per_image
from .tiles import Tiling, window_in

_LEAST_BYTES = 2**16  # of the result, for each multiprocessor; a smaller one is read again from L2 in no time
_LEAST_BYTES_IN_TRAINING = 2**14  # there the fusion saves a launch too
_LARGEST_WINDOW = 5


@dataclass(frozen=True)
class _Template:
    family: Family
    tiling: Callable[..., Tiling]  # from a Gemm, the target and a config's keys
    for_volumes: Family | None = None
    ranked: Callable[[Gemm, Target], list[Config]] | None = None  # its configs, by an estimate that counts pooling
    quick: int = 2

    def _family_for(self, conv: Conv) -> Family:
        return self.for_volumes if self.for_volumes and conv.is_3d else self.family

    def configs(self, conv: Conv, target: Target) -> list[Config]:
        """A reader needs whole sums, so none has split-K."""
        return [each for each in self._family_for(conv).configs(conv, target) if each.get("split", 1) == 1]

    def lower(self, conv: Conv, config: Config, target: Target, copies: list[Step]) -> tuple[Launch, list[Gemm]]:
        """One of its launches, and the ops of all. Neither those ops nor the `copies` depend on the config."""
        steps = self._family_for(conv).expand(conv, config, target)
        copies += [each for each in steps if not isinstance(each, Launch)]
        launches = [each for each in steps if isinstance(each, Launch)]
        return launches[0], [each.op for each in launches if isinstance(each.op, Gemm)]


def _with_terms(conv: Conv, pattern: Pattern) -> tuple[Conv, View]:
    """The epilogue's value becomes a tuple of the result and the two terms, so that all go through its changes of axes.

    The view is of the sums, as if each image had only one part.
    """
    if isinstance(pattern, BatchStatistics):
        terms, images = [*pattern.terms, E.const(0, "float32")][:2], 1
    else:
        terms, images = [STORED, STORED * STORED], conv.epilogue.shape[0]
    epilogue = replace(conv.epilogue, value=Expr("tuple", "float32", (conv.epilogue.value, *terms)))
    return replace(conv, epilogue=epilogue), allocate("float32", (images, 1, 2, conv.columns))


def _statistics_configs(template: _Template, pair: Group, target: Target) -> list[Config]:
    batch = pattern_of(pair, BatchStatistics)
    if not (len(batch.terms) <= 2 if batch else pattern_of(pair, NormStatistics)):
        return []
    if not isinstance(conv := pair.parts[0], Conv) or conv.groups > 1 or conv.epilogue.out.dtype not in HALF_TYPES:
        return []
    least = _LEAST_BYTES_IN_TRAINING if batch else _LEAST_BYTES
    is_small = hint(conv.epilogue.out.numel) * conv.epilogue.out.itemsize < least * target.cores
    if is_small or not (offered := template.configs(conv, target)):
        return []
    conv, sums = _with_terms(conv, pair.pattern)
    gemms = [replace(gemm, statistics=sums) for gemm in template.lower(conv, offered[0], target, [])[1]]
    return [each for each in offered if all(can_sum(template.tiling(gemm, target, **each)) for gemm in gemms)]


def _expand_statistics(template: _Template, name: str, pair: Group, config: Config, target: Target) -> list[Step]:
    conv, pattern, steps = pair.parts[0], pair.pattern, list[Step]()
    assert isinstance(conv, Conv)
    conv, sums = _with_terms(conv, pattern)
    launch, gemms = template.lower(conv, config, target, steps)
    parts = [parts_per_image(template.tiling(replace(gemm, statistics=sums), target, **config)) for gemm in gemms]
    sums = allocate("float32", put(sums.shape, 1, sum(parts)))
    for number, gemm in enumerate(gemms):
        own = sums.narrow(1, sum(parts[:number]), parts[number])
        steps.append(Launch(name, launch.generate, replace(gemm, statistics=own), config))
    if isinstance(pattern, BatchStatistics):
        totals = {node: sums.select(2, n).select(0, 0) for n, node in enumerate(pattern.sums)}
        return [*steps, second_stage(pattern.loops, totals)]
    assert isinstance(pattern, NormStatistics)
    return [*steps, *map(with_fast_activations, from_sums(pattern.norm, conv.epilogue.out, sums) or ())]


def _with_pooling(pair: Group, conv: Conv, copies: list[Step]) -> Gemm | None:
    """On the conv's operands as they lie. None unless a tile's epilogue can work out the reader."""
    if isinstance(reader := pair.parts[1], Conv) and math.prod(reader.weight.shape[2:]) <= _LARGEST_WINDOW**2:
        loop = domain.permute(as_windows(reader, copies), 1, 2, 3, 0)
    elif isinstance(reader, Loop) and reader.out.rank == 4:
        loop = domain.permute(reader, 0, 2, 3, 1)
    else:
        return None
    gemm = replace(from_conv(conv), pooling=loop, pooled_only=conv.epilogue.out not in pair.results)
    out, window = gemm.epilogue.out, window_in(gemm)
    if window is None or max(window.size) > _LARGEST_WINDOW:
        return None
    keeps_axes = out.dtype in FLOAT_TYPES and loop.shape[::3] == (out.shape[1], out.shape[4])
    fits = keeps_axes and (gemm.pooled_only or window.covers(loop.shape[1:3], out.shape[2:4]))  # type: ignore[arg-type]
    return gemm if fits else None


def _on_operands(pooled: Gemm, lowered: Gemm) -> Gemm:
    """With a template's operands. A pointwise conv gets back the axes of its images, which windows need."""
    x, tails = lowered.x, lowered.tails
    if lowered.is_pointwise:
        x, *tail = filter(None, (each.reshape((1, *pooled.pixels, x.shape[4])) for each in (x, *tails[:1])))
        tails = (*tail, *tails[1:])
    return replace(
        lowered, x=x, tails=tails, epilogue=pooled.epilogue, pooling=pooled.pooling, pooled_only=pooled.pooled_only
    )


def _window_configs(template: _Template, pair: Group, target: Target) -> list[Config]:
    if not pattern_of(pair, WindowReader) or not isinstance(conv := pair.parts[0], Conv):
        return []
    if conv.is_3d or conv.transposed or conv.groups > 1 or not (pooled := _with_pooling(pair, conv, [])):
        return []
    if not (offered := template.configs(conv, target)):
        return []
    gemm = _on_operands(pooled, *template.lower(conv, offered[0], target, [])[1])
    if template.ranked:
        return template.ranked(gemm, target)
    return [each for each in offered if template.tiling(gemm, target, **each).is_valid()]


def _expand_window(template: _Template, name: str, pair: Group, config: Config, target: Target) -> list[Step]:
    conv, steps = pair.parts[0], list[Step]()
    assert isinstance(conv, Conv)
    pooled, (launch, gemms) = _with_pooling(pair, conv, steps), template.lower(conv, config, target, steps)
    assert pooled is not None
    return [*steps, Launch(name, launch.generate, _on_operands(pooled, *gemms), config)]


def _family(
    template: _Template, kind: str, configs: Callable[..., list[Config]], expand: Callable[..., list[Step]]
) -> Family:
    name, rival = (each and f"{each}_{kind}" for each in (template.family.name, template.family.outclassed_by))
    return Family(
        name,
        partial(configs, template),
        partial(expand, template, name),
        template.quick,
        outclassed_by=rival,
        tentative=True,
    )


_TEMPLATES = (
    _Template(hopper.FAMILY, ConvTiling, conv3d.FAMILY, tilings, quick=3),
    _Template(deformable.FAMILY, deformable.sampling_tiling),
    _Template(stem.FAMILY, stem.StemTiling),
    _Template(ampere.FAMILY, ThreadblockTiling),
    _Template(mma.FAMILY, ThreadblockTiling),
)
_LARGE, _EXACT = _Template(large.FAMILY, LargeTiling, quick=1), _Template(tf32x3.FAMILY, tf32x3.PairTiling)
FAMILIES = (
    *(_family(each, "window", _window_configs, _expand_window) for each in (*_TEMPLATES, _EXACT)),
    *(_family(each, "statistics", _statistics_configs, _expand_statistics) for each in (*_TEMPLATES, _LARGE)),
)
