"""Recovers convs and dense layers, with their tile sizes, from the logs of Ansor and AutoTVM."""

from __future__ import annotations

import contextlib
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from ..ir.view import FLOAT_TYPES
from .files import digest
from .lines import parse_json

Tiles = dict[str, list[int]]  # for each of AXES that is known, its tile sizes from the outermost to the innermost
AXES = ("image", "y", "x", "column", "tap_y", "tap_x", "channel")
_MAX_ELEMENTS = 2**31
_AUTOTVM_AXES = {"tile_f": "column", "tile_y": "y", "tile_x": "x", "tile_ry": "tap_y", "tile_rx": "tap_x"}
_AUTOTVM_AXES |= {"tile_n": "image", "tile_rc": "channel", "tile_oc": "column", "tile_ic": "channel", "tile_ow": "x"}
_AUTOTVM_DENSE_AXES = {"tile_y": "x", "tile_x": "column", "tile_k": "channel"}
_AUTOTVM_GPU_DENSE_AXES = {"tile_x": "x", "tile_y": "column", "tile_k": "channel"}  # of dense_large_batch


class Skipped(ValueError):
    """A log entry that cannot be imported. Its text completes "skipped because"."""


@dataclass(frozen=True)
class Workload:
    """A conv in PyTorch's axis order, or a dense layer with x (rows, depth) and weight (columns, depth)."""

    x: tuple[int, ...]
    weight: tuple[int, ...]
    dtype: str = "float32"
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    dilation: tuple[int, ...] = (1, 1)
    tiles: Tiles | None = None
    seconds: float | None = None  # on the old device; it only ranks the lines of a log

    def __post_init__(self) -> None:
        sizes = (*self.x, *self.weight, *self.stride, *self.dilation)
        tiles = [size for sizes in (self.tiles or {}).values() for size in sizes]
        whole = all(type(n) is int and 0 <= n < _MAX_ELEMENTS for n in (*sizes, *tiles, *self.padding))
        ranks = [len(each) for each in (self.x, self.weight, self.stride, self.padding, self.dilation)]
        if not whole or 0 in (*sizes, *tiles) or ranks not in ([2] * 5, [4, 4, 2, 2, 2]):
            raise Skipped("its sizes are not positive whole numbers")
        if self.x[1] % self.weight[1] or self.weight[0] % self.groups or (self.groups > 1 and not self.is_conv):
            raise Skipped("the channels of its input and its weight disagree")
        if min(self.out) < 1 or max(map(math.prod, (self.x, self.weight, self.out))) > _MAX_ELEMENTS:
            raise Skipped(f"one of its tensors is empty or has over {_MAX_ELEMENTS} elements")
        if self.dtype not in FLOAT_TYPES:
            raise Skipped(f"its type is {str(self.dtype)[:20]!r}, and only {', '.join(FLOAT_TYPES)} are tuned")

    @property
    def is_conv(self) -> bool:
        return len(self.x) == 4

    @property
    def groups(self) -> int:
        return self.x[1] // self.weight[1]

    @property
    def out(self) -> tuple[int, ...]:
        axes = zip(self.x[2:], self.weight[2:], self.stride, self.padding, self.dilation, strict=False)
        pixels = ((size + 2 * pad - gap * (taps - 1) - 1) // stride + 1 for size, taps, stride, pad, gap in axes)
        return (self.x[0], self.weight[0], *pixels)

    @property
    def key(self) -> str:
        return digest(self.x, self.weight, self.dtype, self.stride, self.padding, self.dilation)

    def __str__(self) -> str:
        x, weight, stride, padding = ("x".join(map(str, v)) for v in (self.x, self.weight, self.stride, self.padding))
        operands = f"{self.dtype} {x} * {weight}"
        return f"conv {operands} stride={stride} pad={padding}" if self.is_conv else f"dense {operands}"

    @classmethod
    def from_json(cls, data: Any) -> Workload:
        try:
            fields: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in data.items()}
            workload = cls(**fields)
            return replace(workload, seconds=_seconds([[workload.seconds], 0]))
        except (TypeError, AttributeError):
            raise Skipped("it is not a workload") from None

    def beats(self, other: Workload) -> bool:
        def rank(workload: Workload) -> tuple[bool, float]:
            return not workload.tiles, workload.seconds or math.inf

        return rank(self) < rank(other)


def is_log_entry(data: Any) -> bool:
    return isinstance(data, dict) and ("i" in data or "input" in data)


def recover(data: dict[str, Any]) -> Workload:
    try:
        inputs = data.get("i") or data["input"]
        workload, tiles = _from_ansor(inputs) if isinstance(inputs[0], list) else _from_autotvm(inputs, data)
        seconds = _seconds(data.get("r") or data["result"])
        return replace(workload, tiles=(tiles or None) if seconds else None, seconds=seconds)
    except Skipped:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        raise Skipped("it has neither Ansor's form nor AutoTVM's") from None


def _seconds(result: Any) -> float | None:
    """A trial's time, or None if it failed. Its workload is still real."""
    with contextlib.suppress(TypeError, ValueError, ArithmeticError):
        mean = sum(map(float, result[0])) / len(result[0])
        return mean if result[1] == 0 and 0 < mean < 1e6 else None
    return None


def _split(extent: int, inner: list[int]) -> list[int]:
    return [-(-extent // math.prod(inner)), *inner]


def _pair(value: Any) -> tuple[int, ...]:
    values = [value] * 2 if isinstance(value, int) else value
    if len(values) == 4 and values[:2] != values[2:]:
        raise Skipped("its padding is not symmetric")
    return tuple(values[:2])


def _from_autotvm(inputs: list[Any], data: dict[str, Any]) -> tuple[Workload, Tiles]:
    task, (x, weight, *rest) = str(inputs[1]), inputs[2]
    config = data.get("config") or inputs[5]
    if "dense" in task and len(weight[1]) == 2:
        # Early logs name no template, but CUDA's float dense layers had no other with two-dimensional tiles.
        splits_rows_by_x = "large_batch" in task or (task == "topi_nn_dense" and str(inputs[0]).startswith("cuda"))
        workload = Workload(tuple(x[1]), tuple(weight[1]), x[2])
        names = _AUTOTVM_GPU_DENSE_AXES if splits_rows_by_x else _AUTOTVM_DENSE_AXES
    elif "conv2d" in task and not any(word in task for word in ("transpose", "deformable", "without_weight")):
        shape, filters = list(x[1]), list(weight[1])
        if "nhwc" in task.lower() or "NHWC" in rest:
            shape, filters = [shape[d] for d in (0, 3, 1, 2)], [filters[d] for d in (3, 2, 0, 1)]
            filters[:2] = filters[1::-1] if "depthwise" in task else filters[:2]
        if len(shape) != 4 or "hwcn" in task.lower():
            raise Skipped("its layout is neither NCHW nor NHWC")
        if "depthwise" in task:
            filters[:2] = filters[0] * filters[1], 1
        stride, padding, dilation = map(_pair, rest[:3])
        workload, names = Workload(tuple(shape), tuple(filters), x[2], stride, padding, dilation), _AUTOTVM_AXES
    else:
        raise Skipped(f"its task {task[:60]!r} is not an ordinary 2-d conv or a dense layer")
    if "winograd" in task or config.get("t") == "winograd":  # those tiles are of another computation
        return workload, {}
    extents, tiles = axis_extents(workload), {}
    for name, kind, sizes in config.get("entity") or config.get("e", ()):
        if kind == "sp" and name in names:
            tiles[names[name]] = _split(extents[names[name]], sizes[1:])
    return workload, tiles


def axis_extents(workload: Workload) -> dict[str, int]:
    out, weight = workload.out, workload.weight
    if workload.is_conv:
        return dict(zip(AXES, (out[0], *out[2:], out[1], *weight[2:], weight[1]), strict=True))
    return dict(zip(AXES, (1, 1, *out, 1, 1, weight[1]), strict=True))


def _geometry(size: int, taps: int, out: int) -> tuple[int, int]:
    """Ansor logs only shapes. This is the likeliest stride and padding that explain them."""
    for pad in (taps // 2, *range(taps)):
        for stride in range(1, 33):
            if (size + 2 * pad - taps) // stride + 1 == out:
                return stride, pad
    raise Skipped("no stride and padding explain its shapes")


def _from_ansor(inputs: list[Any]) -> tuple[Workload, Tiles]:
    name, *shapes = parse_json(inputs[0][0])
    if not re.fullmatch("[0-9a-f]{32}", name):  # Relay's tasks are named by a hash of their computation
        raise Skipped(
            f"its workload is the hand-registered function {name[:60]!r}, "
            "whose arguments mean nothing without its code; warm up a PyTorch layer of those sizes instead"
        )
    if shapes and all(type(size) is int for size in shapes):
        raise Skipped("its workload key does not say where each shape ends")
    shapes = [shape for shape in shapes if isinstance(shape, list)]
    splits = [(step[3], step[4]) for step in inputs[1][1] if step[0] == "SP" and len(step[4]) > 1]
    ranks = [len(shape) for shape in (*shapes[:2], *shapes[-1:])] if len(shapes) > 2 else []
    if ranks == [2, 2, 2] and shapes[-1] == [shapes[0][0], shapes[1][0]] and shapes[0][1] == shapes[1][1]:
        workload, axes = Workload(tuple(shapes[0]), tuple(shapes[1])), ("x", "column", "channel")
    elif ranks == [4, 4, 4]:
        workload, axes = _ansor_conv(shapes[0], shapes[1], shapes[-1], [extent for extent, _ in splits]), AXES  # type: ignore[assignment]
    else:
        raise Skipped("its shapes are not those of a conv or a dense layer")
    extents = axis_extents(workload)
    if [extent for extent, _ in splits[: len(axes)]] != [extents[axis] for axis in axes]:
        return workload, {}
    return workload, {axis: _split(*split) for axis, split in zip(axes, splits, strict=False)}


def _ansor_conv(x: list[int], weight: list[int], out: list[int], split: list[int]) -> Workload:
    # Pooling and element-wise ops with a bias have three such shapes too.
    has_sum = weight[:3] != [1, 1, 1] and weight != x and x[0] == out[0]
    if has_sum and weight[2] == x[3] and weight[3] == out[3]:
        filters = (out[3], x[3], *weight[:2])
        if len(split) == 5 and split[:2] == weight[:2] and weight[0] == weight[1] in (4, 6):
            filters = (*filters[:2], 3, 3)  # a weight in Winograd's domain
    elif has_sum and weight[2] == x[3] == out[3] and weight[3] == 1:
        filters = (out[3], 1, *weight[:2])
    elif has_sum and weight[:2] == [out[1], x[1]]:
        x, out, filters = [x[0], *x[2:], x[1]], [out[0], *out[2:], out[1]], (weight[0], weight[1], *weight[2:])
    else:
        raise Skipped("its shapes are not those of a conv or a dense layer")
    if not all(type(taps) is int and taps <= 64 for taps in filters[2:]):
        raise Skipped("its filter is wider than 64")
    stride, padding = zip(*(_geometry(x[d], filters[d + 1], out[d]) for d in (1, 2)), strict=True)
    return Workload((x[0], x[3], x[1], x[2]), filters, "float32", stride, padding)
