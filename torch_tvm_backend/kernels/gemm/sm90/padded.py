"""Convs whose pixels are a few bytes short of whole sectors, such as 24 16-bit channels, on a padded copy of x.

TMA takes twice as long over short rows that do not start on a sector, and it loads each once for every tap.
"""

from __future__ import annotations

from dataclasses import replace

from ....ir import expr as E
from ....ir.size import hint
from ....ir.steps import Loop, Step
from ....ir.target import Target
from ....ir.view import ALIGNMENT, View, channels_last, put
from ....ops.contraction import Conv
from ...family import VENDOR, Config, Family
from ..implicit import scratch_for
from . import hopper

_SECTOR, _LONG_ROW = 32, 128  # bytes
_LEAST_PIXELS = 2**10  # for each multiprocessor


def _padded(view: View, steps: list[Step]) -> View:
    """With one more vector of channels, which is zeros."""
    width = ALIGNMENT // view.itemsize
    vectors = view.shape[1] // width
    padded = scratch_for(view, put(view.shape, 1, view.shape[1] + width), channels_last(4))
    out = padded.split(1, vectors + 1, width)
    steps.append(Loop(out, E.gather(view.split(1, vectors, width), out.shape, {1: E.position(1, 5)})))
    return padded


def _on_copies(conv: Conv, steps: list[Step]) -> Conv:
    return replace(conv, x=_padded(conv.x, steps), weight=_padded(conv.weight, steps))


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, Conv) or step.is_3d or step.transposed or step.groups > 1 or step.weight.shape[2] == 1:
        return []
    row_bytes, pixels = step.x.shape[1] * step.x.itemsize, hint(step.x.numel // step.x.shape[1])
    is_ragged = ALIGNMENT < row_bytes < _LONG_ROW and row_bytes % _SECTOR == ALIGNMENT
    return hopper.configs(_on_copies(step, []), target) if is_ragged and pixels >= _LEAST_PIXELS * target.cores else []


def expand(conv: Conv, config: Config, target: Target) -> list[Step]:
    steps: list[Step] = []
    padded = _on_copies(conv, steps)
    return [*steps, *hopper.FAMILY.expand(padded, config, target)]


FAMILY = Family("hopper_padded", configs, expand, quick=2, priority=lambda step, target: VENDOR + 0.1)
