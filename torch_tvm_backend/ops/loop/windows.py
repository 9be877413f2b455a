"""A loop that reads small windows of a conv's result, as pooling and a depthwise conv do."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.steps import Loop, Pair
from ...ir.view import View


@dataclass(frozen=True)
class Window:
    """Along y and x, output n reads `size` pixels from `start + n * stride` on. Outside the image they are `fill`."""

    start: Pair
    size: Pair
    stride: Pair
    fill: float
    taps: dict[Expr, Pair]  # each load's place in the window

    def covers(self, outputs: Pair, image: Pair) -> bool:
        """Whether every pixel of the image lies in some window."""
        axes = zip(self.start, self.size, self.stride, outputs, image, strict=True)
        return all(at <= 0 and size >= step and at + (n - 1) * step + size >= end for at, size, step, n, end in axes)


def _reads_pixels(node: Expr, image: View) -> bool:
    """Whether a load takes its image and channel from the point, and its y and x from indices."""
    if len(node.args) != 3 or any(index.op != "index" for index in node.args[1:]):
        return False
    source = node.attr.permute(0, 4, 5, 3)
    return not any(node.attr.strides[1:3]) and E.load(source) is E.load(image)


def window_of(loop: Loop, image: View) -> Window | None:
    """Both are over (image, y, x, channel)."""
    loads = E.loads(loop.value, image.buffer)
    if not loop.is_elementwise or not loads or not all(_reads_pixels(node, image) for node in loads):
        return None
    moves = {(node.args[0].attr, *(index.attr[0] for index in node.args[1:])) for node in loads}
    fill, down, across = next(iter(moves))
    stride = down[1], across[2]
    if len(moves) > 1 or min(stride) < 1 or (down, across) != ((0, stride[0], 0, 0), (0, 0, stride[1], 0)):
        return None
    ys, xs = ([node.args[axis].attr[1] for node in loads] for axis in (1, 2))
    taps = {node: (y - min(ys), x - min(xs)) for node, y, x in zip(loads, ys, xs, strict=True)}
    return Window((min(ys), min(xs)), (max(ys) - min(ys) + 1, max(xs) - min(xs) + 1), stride, fill, taps)
