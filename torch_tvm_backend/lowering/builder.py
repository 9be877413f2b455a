"""What lowering rules build with."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..ir import expr as E
from ..ir.dtypes import FP8_TYPES
from ..ir.expr import Expr
from ..ir.size import Size, hint
from ..ir.steps import Loop, Origin, Step, copy
from ..ir.view import HALF_TYPES, Buffer, Role, Shape, Value, View, allocate, allocate_strided, dense_strides
from .registry import require
from .sizes import shape_of

Argument = View | E.Scalar
Results = tuple[View | None, ...]  # None for one that the rule does not compute
_E4M3_OVERFLOW = 464.0  # half a step above the largest value


@dataclass(frozen=True)
class Settings:
    device: torch.device
    precision: str | None = None  # the 16-bit type in which float32 convs and matmuls take their operands
    conv_tf32: bool = False
    matmul_tf32: bool = False
    int8_products: bool = False  # whether products of dequantized operands run on the integers
    float8_products: bool = False  # whether large linear layers are quantized to float8
    whole_norms: bool = False  # whether every channels-last group norm is one loop, and not only the large ones
    column_sums: bool = False  # whether column reductions are left unsplit, for horizontal fusion
    raced_weight_gradients: bool = False  # whether 16-bit convs' weight gradients are autotuned, not library calls
    bundles: bool = False  # whether small loops can share a launch
    planar_inputs: bool = False  # whether a conv that is bound by memory may read an NCHW input as it lies
    trains_attention: bool = False  # whether 16-bit attention and its gradient are autotuned in training
    standalone: bool = False  # whether the graph cannot call PyTorch, so that a slow kernel is better than none
    exports_for_gpu: bool = False  # its tensors may be on the CPU even so

    @property
    def on_gpu(self) -> bool:
        return self.exports_for_gpu or self.device.type != "cpu"


@dataclass(frozen=True)
class Dequantized:
    """A float tensor that equals (integers - zero_point) * scale. Both views have its shape."""

    integers: View
    scale: View
    zero_point: int


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def with_trailing_axes(view: View, count: int) -> View:
    return functools.reduce(View.unsqueeze, range(view.rank, view.rank + count), view)


def _to_float8(value: Expr, dtype: str) -> Expr:
    """Our rounding to e4m3 saturates. In older releases of PyTorch, what would round beyond the range becomes NaN."""
    if torch.tensor(math.inf, device="cpu").to(getattr(torch, dtype)).float().isnan():
        value = E.where(E.apply("abs", value) > _E4M3_OVERFLOW, math.nan, value)
    return E.cast(value, dtype)


class Builder:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.steps: list[Step] = []
        self.origin = Origin("", "")
        self.target: Any = None  # the op being lowered
        self.users: Sequence[Any] = ()  # the nodes that read it
        self.meta: Any = None  # what eager returns for it, as fake tensors
        self.operands: list[Any] = []  # its tensor arguments, as fake tensors
        self.in_subgraph = False  # one that was traced with 16-bit scalars, and runs on float32 ones
        self.used: set[int] = set()  # the numbers of its results that the graph reads
        self.concatenations: dict[tuple[int, tuple[View, ...]], View] = {}
        self.widened: dict[View, View] = {}  # for int64 copies of narrower integers, their sources
        self.changes: dict[Buffer, View] = {}  # for each new version of a buffer, the changed part of the one before
        self.state_versions: set[Buffer] = set()
        self.products: set[Buffer] = set()  # results of a multiplication or a division, perhaps negated since
        self.negations: set[Buffer] = set()  # results of a negation, and products with one
        self.dequantized: dict[Buffer, Dequantized] = {}  # for buffers that are laid out like their integers
        self.zeros: set[Value] = set()  # zero points that were all zeros when this was compiled
        self.constants: dict[Value, Any] = {}
        self.unflattened: dict[View, View] = {}  # for a dense copy made to merge axes, the same values before that
        self.regrouped: dict[tuple[View, Shape], View] = {}  # reshapes that already exist, in a better layout
        self._scalars: dict[float, View] = {}
        self._copies: dict[tuple[View, str, Shape], View] = {}

    @property
    def result(self) -> torch.Tensor:
        """The op's first result, as a fake. A backward op has None for the gradients that are not needed."""
        several = isinstance(self.meta, list | tuple)
        return next(meta for meta in self.meta if meta is not None) if several else self.meta

    @property
    def shape(self) -> Shape:
        return shape_of(self.result)

    @property
    def dtype(self) -> str:
        return dtype_name(self.result.dtype)

    def is_state(self, view: View) -> bool:
        """Whether it lies in an input that the graph writes, or in a later version of one."""
        return view.buffer.role is Role.STATE or view.buffer in self.state_versions

    def emit(self, step: Step) -> None:
        self.steps.append(replace(step, origins=(self.origin,)))

    def constant(self, number: float, dtype: str) -> View:
        """A 0-d tensor that kernels load, so that their code does not depend on its value."""
        view = allocate(dtype, ())
        view.buffer.role = Role.WEIGHT
        self.constants[view.buffer] = torch.tensor(number, dtype=getattr(torch, dtype), device=self.settings.device)
        return view

    def scalar(self, number: float) -> View:
        return self._scalars.get(number) or self._scalars.setdefault(number, self.constant(number, "float32"))

    def is_literal(self, view: View) -> bool:
        return any(view.buffer is each.buffer for each in self._scalars.values())

    def read(self, x: Argument, dtype: str | None = None, shape: Sequence[int] | None = None) -> Expr:
        """A tensor or a scalar, broadcast and converted: by default to the result's shape and dtype."""
        dtype = dtype or self.dtype
        if dtype in FP8_TYPES and not (isinstance(x, View) and x.dtype == dtype):
            return _to_float8(self.read_rounded(x, "float32", shape), dtype)
        if isinstance(x, View):
            return E.cast(E.load(x.expand(self.shape if shape is None else shape)), dtype)
        require(isinstance(x, bool | int | float | Size), "a scalar that is not real")
        if E.compute_type(dtype) not in ("float32", "bool"):
            low, high = E.integer_range(dtype)
            require(low <= x <= high, f"a scalar outside the range of {dtype}")
        return E.const(x, dtype)

    def read_rounded(self, x: Argument, dtype: str | None = None, shape: Sequence[int] | None = None) -> Expr:
        """For discontinuous ops, like comparisons: fusion must not skip the 16-bit rounding that eager does."""
        dtype = dtype or self.dtype
        value = self.read(x, dtype, shape)
        stored = x.dtype if isinstance(x, View) and dtype not in HALF_TYPES else dtype
        if stored not in HALF_TYPES or dtype in FP8_TYPES or self.in_subgraph:
            return value
        if isinstance(x, View):
            return E.cast(Expr("round_to", "float32", (self.read(x, "float32", shape),), stored), E.compute_type(dtype))
        return E.const(torch.tensor(x, dtype=getattr(torch, stored), device="cpu").item(), dtype)

    def order_like(self, sources: Sequence[object], shape: Sequence[int]) -> Shape:
        """The memory order of the largest source, so that a channels-last layout carries on."""
        views = [view for view in sources if isinstance(view, View) and view.rank == len(shape)]
        best = max(views, key=lambda view: hint(view.distinct), default=None)
        if best is None:
            return tuple(range(len(shape)))
        ordered = iter(d for d in best.order() if best.shape[d] != 1 and best.strides[d])
        return tuple(next(ordered) if best.shape[d] != 1 and best.strides[d] else d for d in range(len(shape)))

    def compute(
        self, value: Expr, *sources: object, dtype: str | None = None, shape: Sequence[int] | None = None
    ) -> View:
        """A new tensor, laid out like its sources."""
        dtype, shape = dtype or self.dtype, self.shape if shape is None else shape
        out = allocate(dtype, shape, self.order_like(sources, shape))
        self.emit(Loop(out, E.cast(value, E.compute_type(dtype))))
        if value.op in ("mul", "div", "neg"):
            operands = {source.buffer for source in sources if isinstance(source, View)}
            if value.op != "neg" or operands & self.products:
                self.products.add(out.buffer)
            if value.op == "neg" or operands & self.negations:
                self.negations.add(out.buffer)
        return out

    def reduce(self, value: Expr, source: View, axes: Sequence[int], dtype: str, *, whole: bool = False) -> View:
        """A loop over `source` with reductions along `axes`. Unless `whole`, the result has size 1 along them."""
        shape = [n if whole or d not in axes else 1 for d, n in enumerate(source.shape)]
        out = allocate(dtype, shape, self.order_like([source], shape))
        if not axes:
            value = E.rewrite(value, lambda node: node.args[0] if node.op in E.REDUCTIONS else node)
        self.emit(Loop(out.expand(source.shape), E.cast(value, E.compute_type(dtype)), tuple(sorted(axes))))
        return out

    def with_strides(self, view: View, strides: Sequence[int], dtype: str | None = None) -> View:
        """The same values at these strides, copied at most once however many ops ask."""
        dtype, strides = dtype or view.dtype, tuple(strides)
        if view.has_strides(strides) and dtype == view.dtype:
            return replace(view, strides=strides)
        key = (view, dtype, strides)
        if key not in self._copies:
            out = self._copies[key] = allocate_strided(dtype, view.shape, strides)
            once = out.without_repeats()
            self.emit(copy(replace(view, shape=once.shape), once))
        return self._copies[key]

    def dense(self, view: View, order: Sequence[int] | None = None, dtype: str | None = None) -> View:
        return self.with_strides(view, dense_strides(view.shape, order), dtype)

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        reshaped = view.reshape(shape)
        if reshaped is None:
            reshaped = self.dense(view).reshape(shape)
            assert reshaped is not None
            self.unflattened[reshaped] = view
        return reshaped
