"""Non-maximum suppression on the CPU, for an exported module. Each kept box drops the later ones it overlaps."""

from __future__ import annotations

import numpy as np
from tvm import tirx

from ...ir.steps import Launch, Step
from ...ir.target import Target
from ...ops.detection import Suppression
from ..codegen.code import Code, Tir, convert, equal, select
from ..codegen.cpu_emitter import CpuEmitter
from ..codegen.emitter import constant
from ..family import Config, Family


def generate(step: Suppression, config: Config, target: Target) -> Code:
    """Rounded step by step as torchvision's CPU kernel is, which compares with the threshold in float64."""
    code, count = Code(step), step.boxes.shape[0]
    emitter, nearest = CpuEmitter(code), np.float32(step.threshold)
    threshold = float(np.nextafter(nearest, -np.inf) if float(nearest) > step.threshold else nearest)

    def corners(box: Tir) -> list[Tir]:
        return [code.let(emitter.read(step.boxes, box, n)) for n in range(4)]

    def area(box: list[Tir]) -> Tir:
        return code.let(tirx.Mul(tirx.Sub(box[2], box[0]), tirx.Sub(box[3], box[1])))

    def is_dropped(box: Tir) -> Tir:
        return equal(emitter.read(step.kept, box), 0)

    with code.loop(count) as box:
        emitter.write(step.kept, 1, box)
    with code.loop(count) as box, code.when(tirx.Not(is_dropped(box))):
        own_area = area(own := corners(box))
        with code.loop(code.let(convert(count - 1, "int32") - convert(box, "int32"))) as distance:
            later = code.let(box + 1 + distance)
            with code.when(tirx.Not(is_dropped(later))):
                pairs, zero = list(zip(own, other := corners(later), strict=True)), constant(0, "float32")
                starts = [select(tirx.LT(a, b), b, a) for a, b in pairs[:2]]  # with NaN as in std::max and std::min
                ends = [select(tirx.LT(b, a), b, a) for a, b in pairs[2:]]
                sides = [code.let(tirx.Sub(*pair)) for pair in zip(ends, starts, strict=True)]
                shared = code.let(tirx.Mul(*(select(tirx.LT(zero, side), side, zero) for side in sides)))
                both = emitter.operation("rounded_add", "float32", own_area, area(other))
                overlap = tirx.Div(shared, emitter.operation("rounded_sub", "float32", both, shared))
                with code.when(tirx.LT(constant(threshold, "float32"), overlap)):
                    emitter.write(step.kept, 0, later)
    return code


def configs(step: Step, target: Target) -> list[Config]:
    return [{}] if isinstance(step, Suppression) and not target.is_gpu else []


def expand(step: Suppression, config: Config, target: Target) -> list[Step]:
    return [Launch("cpu_nms", generate, step, config)]


FAMILY = Family("cpu_nms", configs, expand, quick=1)
