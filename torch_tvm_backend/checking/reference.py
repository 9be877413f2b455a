"""What a fused op should give, worked out with plain PyTorch in float32."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from ..compat.torch_internals import tf32_switches
from ..ir import expr as E
from ..ir.dtypes import DTYPES, FP8_TYPES
from ..ir.expr import Expr
from ..ir.steps import Loop, Step
from ..ir.view import HALF_TYPES, Buffer, View, allocate
from ..kernels.library import deform_conv2d, geometry_of, output_padding
from ..ops.attention import Attention
from ..ops.attention.check import attended
from ..ops.bags import Bags
from ..ops.bags.check import bag_sums
from ..ops.contraction import Contraction, Conv, Matmul
from ..ops.detection import RoiAlign, Suppression
from ..ops.detection.check import aligned_regions, kept_boxes
from ..ops.group import Fused, Tentative
from ..ops.group.bundle import Bundle
from ..ops.loop.scatters import addresses_of, scattering_loop, values_of
from ..ops.pieces import pieces_of, spans
from ..ops.projections import Projections, unfused
from ..ops.scan import Scan
from ..ops.sort import Sort
from ..ops.weight_gradient import WeightGradient
from ..ops.weight_gradient.library import conv_weight_gradient
from ..runtime.frame import torch_dtype, window

Tensors = Mapping[Buffer, torch.Tensor]
Noise = torch.Generator | None

_ROUNDED = (E.COSTLY - {"fmod"}) | {
    "mul",
    "sum",
    "prefix_sum",
    "prod",
    "accumulator",
}  # where correct kernels may differ
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "max": torch.maximum,
    "min": torch.minimum,
    "rem": torch.fmod,
    "nearbyint": torch.round,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "shift_right": torch.bitwise_right_shift,
    # In float32 on the CPU, those of older PyTorch releases overflow too early, at 88.7.
    "sinh": lambda a: a.double().sinh().float(),
    "cosh": lambda a: a.double().cosh().float(),
    "div": lambda a, b: a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc"),
}


def _stored(values: torch.Tensor, dtype: str) -> torch.Tensor:
    if dtype == "float8_e4m3fn":  # not every release of PyTorch saturates
        values = values.clamp(-DTYPES[dtype].largest, DTYPES[dtype].largest)
    return values.to(torch_dtype(dtype))


class _Interpreter:
    """Values have the loop's rank, and size 1 along each axis on which they do not depend."""

    def __init__(self, loop: Loop, tensors: Tensors, accumulator: torch.Tensor | None, noise: Noise) -> None:
        self._loop, self._tensors, self._accumulator, self._noise = loop, tensors, accumulator, noise
        self._device = next(iter(tensors.values())).device

    def _along(self, axis: int) -> torch.Tensor:
        shape = self._loop.shape
        return torch.arange(shape[axis], device=self._device).view([n if d == axis else 1 for d, n in enumerate(shape)])

    def _affine(self, strides: tuple[int, ...], offset: int) -> torch.Tensor:
        start = torch.full((1,) * len(strides), offset, device=self._device)
        return sum((self._along(axis) * stride for axis, stride in enumerate(strides) if stride), start)

    def _load(self, node: Expr, args: list[torch.Tensor]) -> torch.Tensor:
        view, rank = node.attr, self._loop.out.rank
        shape = tuple(
            size if stride or d >= rank else 1
            for d, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True))
        )
        source = window(self._tensors[view.buffer], View(view.buffer, shape, view.strides, view.offset))
        source = source.float() if view.dtype in FP8_TYPES else source  # PyTorch has few ops for them
        if not args:
            return source.to(torch_dtype(node.dtype))
        fill, *indices = args
        safe = [index.long().clamp(0, size - 1) for index, size in zip(indices, shape[rank:], strict=True)]
        values = source[
            (*(self._along(d) if shape[d] > 1 else self._affine((0,) * rank, 0) for d in range(rank)), *safe)
        ]
        values = values.to(fill.dtype)
        for index, clamped in zip(indices, safe, strict=True):
            values = torch.where(index == clamped, values, fill)
        return values

    def _node(self, node: Expr, args: list[torch.Tensor]) -> Any:
        dtype, loop = torch_dtype(node.dtype), self._loop
        if node.op == "const":
            return (
                torch.tensor(node.attr, dtype=torch.float64 if dtype.is_floating_point else dtype)
                .to(self._device, dtype)
                .view((1,) * loop.out.rank)
            )
        if node.op == "index":
            return self._affine(*node.attr).to(dtype)
        if node.op == "load":
            return self._load(node, args)
        if node.op == "checked" and not bool(((args[0] >= 0) & (args[0] < node.attr)).all()):
            raise IndexError("index out of range")
        if node.op in ("cast", "checked"):
            return args[0].to(dtype)
        if node.op == "round_to":
            return _stored(args[0], node.attr).float()
        if node.op in E.REDUCTIONS:
            value = args[0].expand([n if d in loop.reduced else -1 for d, n in enumerate(loop.shape)])
            for axis in loop.reduced:
                value = getattr(torch, node.op)(value, axis, keepdim=True)
            return value.to(dtype)
        if node.op == "prefix_sum":
            terms = args[0].expand(loop.shape)
            return terms.cumsum(*loop.reduced, dtype=torch.float64 if dtype.is_floating_point else dtype).to(dtype)
        if node.op == "accumulator":
            return self._accumulator
        return (_FUNCTIONS.get(node.op) or getattr(torch, node.op))(*args)

    def run(self) -> torch.Tensor:
        nodes = E.walk(self._loop.value)
        values: dict[Expr, torch.Tensor] = {}
        remaining = Counter(arg for node in nodes for arg in node.args)
        for node in nodes:
            values[node] = self._node(node, [values[arg] for arg in node.args])
            if self._noise is not None and node.dtype == "float32" and node.op in _ROUNDED:
                shake = torch.randint(-2, 3, values[node].shape, generator=self._noise, device=self._device)
                values[node] = values[node] * (1 + shake * torch.finfo(torch.float32).eps)
            for arg in node.args:
                remaining[arg] -= 1
                if not remaining[arg]:
                    del values[arg]
        return _stored(values[self._loop.value], self._loop.out.dtype).expand(self._loop.out.without_repeats().shape)


def _integer_sums(step: Contraction, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if not isinstance(step, Conv):
        return x @ weight
    geometry = (step.stride, step.padding, step.dilation, step.transposed, output_padding(step), step.groups)
    return torch.convolution(x.contiguous(), weight.contiguous(), None, *geometry)


def _sums(step: Contraction, tensors: Tensors) -> torch.Tensor:
    def read(view: View) -> torch.Tensor:
        return window(tensors[view.buffer], view).float()

    x, weight = read(step.x), read(step.weight)
    if step.accumulator is E.INTEGER_ACCUMULATOR:  # float64 holds these sums exactly
        return _integer_sums(step, x.double(), weight.double()).round().int()
    if isinstance(step, Matmul):
        may_round = x.is_cuda and not step.tf32 and tf32_switches()[1]  # a product has no switch of its own
        return (x.double() @ weight.double()).float() if may_round else x @ weight
    assert isinstance(step, Conv)
    if step.offsets:
        return deform_conv2d(geometry_of(step), x, weight, read(step.offsets), read(step.mask) if step.mask else None)
    geometry = (step.stride, step.padding, step.dilation, step.transposed, output_padding(step), step.groups)
    tf32 = step.tf32 or step.x.dtype in HALF_TYPES  # which holds those exactly; without it cuDNN takes gigabytes
    return torch._convolution(x.contiguous(), weight.contiguous(), None, *geometry, False, False, True, tf32)


def _weight_gradient(step: WeightGradient, tensors: Tensors) -> torch.Tensor:
    """A few images at a time. TF32 holds the 16-bit operands exactly."""
    x, grad = (window(tensors[view.buffer], view) for view in (step.x, step.grad))
    total = x.new_zeros(step.out.shape, dtype=torch.float32)
    for span in spans(len(x), max(x.numel(), grad.numel())):
        some, theirs = (each.narrow(0, *span).float() for each in (x, grad))
        total += conv_weight_gradient(some, theirs, total.shape, step.stride, step.padding, step.dilation, step.groups)
    return _stored(total, step.out.dtype)


def _scattered(step: Step, loop: Loop, tensors: Tensors, noise: Noise) -> torch.Tensor:
    assert loop.place is not None
    (values,), (addresses,) = expected(values_of(step, loop), tensors, noise), expected(addresses_of(loop), tensors)
    memory = tensors[loop.out.buffer].to(torch_dtype(E.compute_type(loop.out.dtype)), copy=True)
    memory.index_put_((addresses,), values.to(memory.dtype), accumulate=loop.value.op == "add_at")
    return window(memory.to(values.dtype), loop.place.attr.without_repeats())


def _part_by_part(step: Fused, tensors: Tensors, noise: Noise) -> list[torch.Tensor]:
    """16-bit values pass between the parts unrounded."""
    written = [value for part in step.parts for value in part.writes() if isinstance(value, Buffer)]
    wide = {old: Buffer("float32" if old.dtype in HALF_TYPES else old.dtype, old.size) for old in written}
    memory = {**tensors, **{new: tensors[old].to(torch_dtype(new.dtype), copy=True) for old, new in wide.items()}}

    def widened(view: View) -> View:
        return replace(view, buffer=wide.get(view.buffer, view.buffer))

    def stored(view: View) -> torch.Tensor:
        return window(memory[view.buffer], view.without_repeats())

    for part in (each.map_views(widened) for each in step.parts):
        for view, values in zip(part.outputs(), expected(part, memory, noise), strict=True):
            assert isinstance(view, View)
            stored(view).copy_(values)
    return [stored(widened(view)).to(torch_dtype(view.dtype)) for view in step.results]


def _as_if_apart(step: Tentative, tensors: Tensors, noise: Noise) -> list[torch.Tensor]:
    first, second = step.parts
    between = expected(first, tensors, noise)
    results = between + expected(second, with_result(first, tensors, between[0]), noise)
    return results[-len(step.results) :]


def _at_once(step: Loop | Contraction, tensors: Tensors, noise: Noise) -> torch.Tensor:
    if isinstance(step, Loop):
        return _Interpreter(step, tensors, None, noise).run()
    return _Interpreter(step.epilogue, tensors, _sums(step, tensors), noise).run()


def _piece_by_piece(step: Loop | Contraction, tensors: Tensors, noise: Noise) -> torch.Tensor:
    pieces, out = pieces_of(step), (step if isinstance(step, Loop) else step.epilogue).out.without_repeats()
    if not pieces:
        return _at_once(step, tensors, noise)
    device = next(iter(tensors.values())).device
    result = torch.empty_permuted(out.shape, out.order(), dtype=torch_dtype(out.dtype), device=device)
    for piece in pieces:  # one image of a batch may still be too large
        values = (_piece_by_piece if piece.length == 1 and not piece.skip else _at_once)(piece.step, tensors, noise)
        result.narrow(piece.axis, piece.start, piece.length).copy_(values.narrow(piece.axis, piece.skip, piece.length))
    return result


def with_result(step: Step, tensors: Tensors, result: torch.Tensor) -> Tensors:
    """The tensors as they are after a step with one output. Those that were given stay as they are."""
    (out,) = step.outputs()
    assert isinstance(out, View)
    memory = tensors[out.buffer].clone() if out.buffer in tensors else result.new_empty(out.buffer.size)
    window(memory, out.without_repeats()).copy_(result)
    return {**tensors, out.buffer: memory}


def _loop_by_loop(step: Bundle, tensors: Tensors, noise: Noise) -> list[torch.Tensor]:
    results = []
    for loop in step.loops:
        results += expected(loop, tensors, noise)
        tensors = with_result(loop, tensors, results[-1])
    return results


def stores_over_sums(step: Projections, tensors: Tensors) -> tuple[list[Step], Tensors]:
    """The step's stores as plain loops, and the tensors with the sums that those read.

    A sum is only as exact as the operands' type, which a rounding of it tells whoever sets a loop's tolerance.
    """
    parts, memory = unfused(step, exact_sums=True), tensors
    anything, precision = next(iter(tensors.values())), "float16" if step.tf32 else step.dtype
    for part in parts[: -len(step.stores)]:
        placeholders = dict.fromkeys(part.writes(), anything)  # an output's tensor only tells the device
        memory = with_result(part, memory, expected(part, {**memory, **placeholders})[0])  # type: ignore[dict-item]

    def rounded(node: Expr) -> Expr:
        return E.cast(node, precision) if node.op == "load" and node.attr.buffer not in tensors else node

    stores = (part for part in parts[-len(step.stores) :] if isinstance(part, Loop))
    return [replace(store, value=E.rewrite(store.value, rounded)) for store in stores], memory


def expected(step: Step, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    """One tensor for each of the step's outputs. With `noise`, each rounded value is off in its last bits."""
    if isinstance(step, Projections):
        stores, tensors = stores_over_sums(step, tensors)
        return [expected(store, tensors, noise)[0] for store in stores]
    if isinstance(step, Bundle):
        return _loop_by_loop(step, tensors, noise)
    if isinstance(step, Tentative):
        return _as_if_apart(step, tensors, noise)
    if isinstance(step, Fused):
        return _part_by_part(step, tensors, noise)
    if loop := scattering_loop(step):
        return [_scattered(step, loop, tensors, noise)]
    if isinstance(step, Bags):
        (terms,) = expected(Loop(allocate("float32", step.terms.shape), step.term), tensors, noise)
        return [bag_sums(step, tensors, terms)]
    if isinstance(step, Suppression):
        return [kept_boxes(step, tensors)]
    if isinstance(step, RoiAlign):
        return [aligned_regions(step, tensors)]
    if isinstance(step, WeightGradient):
        return [_weight_gradient(step, tensors)]
    if isinstance(step, Scan):
        return expected(step.loop, tensors, noise)
    if isinstance(step, Sort):
        results = torch.sort(window(tensors[step.x.buffer], step.x), stable=True, descending=step.descending)
        return [result[:, : step.values.shape[1]] for result in results]
    if isinstance(step, Attention):
        return [attended(step, tensors)]
    assert isinstance(step, Loop | Contraction)
    return [_piece_by_piece(step, tensors, noise)]
