"""The two steps of a detector whose work depends on its boxes."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.steps import Step
from ...ir.view import Opaque, View


@dataclass(frozen=True, eq=False)
class Suppression(Step):
    """Non-maximum suppression: a box is kept unless its IoU with an earlier one that is kept exceeds the threshold."""

    boxes: View  # (box, left top right bottom), best first
    kept: View
    threshold: float

    def outputs(self) -> list[View | Opaque]:
        return [self.kept]


@dataclass(frozen=True, eq=False)
class RoiAlign(Step):
    """Each bin of each region of interest is the mean of a grid of bilinear samples of x."""

    x: View
    regions: View  # (region, image left top right bottom)
    out: View  # (region, channel, bin y, bin x)
    scale: float
    samples: int  # along each side of a bin; with 0, one for each pixel that the bin spans
    aligned: bool
