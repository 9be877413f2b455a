"""Made-up inputs for a fused op, and whether a candidate's output on them is PyTorch's."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..ir import expr as E
from ..ir.canonical import buffers_of
from ..ir.dtypes import FP8_TYPES, QUANTIZED_TYPES
from ..ir.steps import Loop, Step
from ..ir.view import FLOAT_TYPES, Buffer, View
from ..ops.attention import Attention
from ..ops.attention.check import checked_rows, shape_attention
from ..ops.bags import Bags
from ..ops.bags.check import shape_bags
from ..ops.contraction import Contraction, Conv
from ..ops.contraction.quantized import rare_neighbours, shape_quantized
from ..ops.detection import RoiAlign, Suppression
from ..ops.detection.check import shape_boxes
from ..ops.group import Fused, parts_of
from ..ops.group.bundle import Bundle
from ..ops.loop.scatters import addresses_of, scattering_loop, values_of
from ..ops.pieces import slabs, where_true
from ..ops.projections import Projections, without_prologue
from ..ops.projections.check import shape_projections
from ..ops.scan import Scan
from ..ops.sort import Sort
from ..ops.weight_gradient import WeightGradient
from ..runtime.frame import torch_dtype, window
from .indices import NoIndexInRange, bring_indices_into_range
from .reference import Tensors, expected, stores_over_sums, with_result

_TOLERANCES = {"float32": 1e-4, "tf32": 5e-3, "float16": 8e-3, "bfloat16": 6e-2, "float8 sums": 8e-3}
_SENSITIVE = (
    E.ROUNDINGS
    | E.COMPARISONS
    | {"cast", "round_to", "div", "fmod", "tan", "sin", "cos", "pow", "log", "sqrt", "rsqrt", "prod"}
)
_NOISY_RUNS = 12
_OUTLIERS = 0.005  # share of results that may differ where a last-bit difference is magnified


class Mismatch(ValueError):
    pass


class Sample:
    """Inputs for a canonical step, with the right outputs."""

    def __init__(self, step: Step, device: torch.device) -> None:
        self.step, self._device = step, device
        self._generator = torch.Generator(device).manual_seed(0)
        self.outputs = [view.without_repeats() for view in step.outputs() if isinstance(view, View)]
        limits = [node.attr for node in _nodes(step) if node.op == "checked"]
        for limit in (min(limits, default=100), 2, 1):  # the whole range if possible
            self.tensors = {buffer: self._random(buffer, limit) for buffer in buffers_of(step)}
            for part in _parts(step):
                self._shape_operands(part)
                bring_indices_into_range(part, self.tensors, self._generator)
            self._initial = {b: t.clone() for b, t in self.tensors.items() if b in step.writes() and b in step.reads()}
            with contextlib.suppress(IndexError):
                self.expected = [result.clone() for result in expected(step, self.tensors)]
                return
        raise NoIndexInRange

    def _random(self, buffer: Buffer, limit: int) -> torch.Tensor:
        how = {
            "size": (buffer.size,),
            "generator": self._generator,
            "device": self._device,
            "dtype": torch_dtype(buffer.dtype),
        }
        if buffer.dtype in FP8_TYPES:
            return torch.randn(**how | {"dtype": torch.float32}).to(torch_dtype(buffer.dtype))  # type: ignore[call-overload]
        main = [view.buffer for each in _products(self.step) for view in (each.x, each.weight)]
        if buffer.dtype == "int8" and buffer in main:
            return torch.randint(-128, 128, **how)  # type: ignore[call-overload]
        if buffer.dtype not in FLOAT_TYPES:
            count = 2 if buffer.dtype == "bool" else min(limit, E.integer_range(buffer.dtype)[1] + 1)
            return torch.randint(count, **how)  # type: ignore[call-overload]
        if (
            buffer.size * 2 <= max(view.numel for view in self.step.outputs() if isinstance(view, View))
            and buffer not in main
        ):
            return torch.rand(**how).add_(0.5)  # type: ignore[call-overload]  # scales and variances
        return torch.randn(**how) if not self._is_variance(buffer) else torch.rand(**how).add_(0.5)  # type: ignore[call-overload]

    def _is_variance(self, buffer: Buffer) -> bool:
        roots = [node for node in _nodes(self.step) if node.op in ("sqrt", "rsqrt", "log")]
        return any(
            n.op == "load" and n.attr.buffer is buffer for n in E.walk(roots, stop=lambda n: n.op in E.REDUCTIONS)
        )

    def _shape_operands(self, step: Step) -> None:
        if isinstance(step, Projections):
            shape_projections(step, self.tensors, self._generator)
        if isinstance(step, Bags):
            shape_bags(step, self.tensors, self._generator)
        if isinstance(step, Suppression | RoiAlign):
            shape_boxes(step, self.tensors, self._generator)
        if isinstance(step, Attention):
            shape_attention(step, self.tensors, self._generator)
        if isinstance(step, WeightGradient):
            self.tensors[step.x.buffer].normal_(generator=self._generator)
            self.tensors[step.grad.buffer].normal_(0, step.depth**-0.5, generator=self._generator)
        if not isinstance(step, Contraction) or step.weight.buffer is step.x.buffer:
            return
        if step.is_quantized:
            shape_quantized(step, self.tensors)
        if step.weight.dtype not in FLOAT_TYPES:
            return
        self.tensors[step.weight.buffer].mul_(1 / math.sqrt(step.depth))
        if isinstance(step, Conv) and step.offsets:
            self.tensors[step.offsets.buffer].normal_(generator=self._generator)
        if step.epilogue.out.dtype in ("int8", "uint8"):  # NaN has no defined integer
            return
        # A column of NaN finds an activation that swallows it. Over padding, implementations may differ.
        column = step.weight.narrow(0 if isinstance(step, Conv) else 2, 0, 1)
        hidden = isinstance(step, Conv) and (
            step.transposed or any(p >= k for p, k in zip(step.padding, step.weight.shape[2:], strict=True))
        )
        if (
            column.distinct < step.weight.distinct
            and not hidden
            and (not isinstance(step, Conv) or max(step.dilation) == 1)
        ):
            window(self.tensors[column.buffer], column.without_repeats()).fill_(math.nan)

    def poison_outputs(self) -> None:
        """What the step changes in place gets its first values back instead."""
        for view in self.outputs:
            window(self.tensors[view.buffer], view).fill_(12345.0 if view.dtype in FLOAT_TYPES else 77)
        for buffer, values in self._initial.items():
            self.tensors[buffer].copy_(values)

    def check(self, results: list[torch.Tensor]) -> None:
        compare(self.step, {**self.tensors, **self._initial}, results, self.expected)


def _parts(step: Step) -> tuple[Step, ...]:
    if isinstance(step, Projections):
        prologue = without_prologue(step)[0]  # only its expression is looked at, so any output will do
        return step, replace(prologue, out=replace(prologue.out, buffer=step.stores[0].out.buffer)), *step.stores
    if isinstance(step, Bags):
        return step, step.terms
    if isinstance(step, Scan):
        return (step.loop,)
    return step.loops if isinstance(step, Bundle) else parts_of(step)


def _nodes(step: Step) -> list[E.Expr]:
    loops = (part.epilogue if isinstance(part, Contraction) else part for part in _parts(step))
    return E.walk(loop.value for loop in loops if isinstance(loop, Loop))


def _products(step: Step) -> list[Contraction]:
    return [part for part in parts_of(step) if isinstance(part, Contraction)]


def _tolerance(step: Step, dtype: str) -> float:
    """An 8-bit type has none: its products are exact, and a value that rounds the other way is an outlier."""
    kinds = [dtype, *(node.attr for node in _nodes(step) if node.op == "round_to")]
    for each in _products(step):
        kinds.append("tf32" if each.tf32 else "float8 sums" if each.x.dtype in FP8_TYPES else each.x.dtype)
    if isinstance(step, WeightGradient):  # the library rounds its result to the operands' type
        kinds.append(step.x.dtype)
    if isinstance(step, Fused) and dtype not in QUANTIZED_TYPES:  # its parts may round what they hand on
        kinds += [view.dtype for part in step.parts for view in part.outputs() if isinstance(view, View)]
    return max(_TOLERANCES.get(kind, _TOLERANCES["float32"]) for kind in kinds)


def _allowed_outliers(step: Step, count: int) -> int:
    operands = (arg for node in _nodes(step) if node.op in _SENSITIVE for arg in node.args)
    inexact = any(arg.dtype == "float32" and arg.op not in ("load", "const") for arg in operands)
    return math.ceil(count * _OUTLIERS) if inexact and count > 1 else 0


def _close(step: Step, got: torch.Tensor, want: torch.Tensor, dtype: str) -> torch.Tensor:
    tolerance = _tolerance(step, dtype)
    magnitudes = (slab.float().nan_to_num(0, 0, 0).abs_().sum(dtype=torch.float64) for slab in slabs(want))
    scale = float(sum(magnitudes)) / want.numel()
    if not isinstance(step, Loop) or step.reduced:  # a sum can be far smaller than its terms
        scale = max(scale, 1.0)
    bounds = tolerance, 2 * tolerance * scale + 1e-7
    return where_true(lambda a, b: torch.isclose(a.float(), b.float(), *bounds, equal_nan=True), got, want)


def _within_rounding(step: Step, tensors: Tensors, got: torch.Tensor, want: torch.Tensor, number: int) -> torch.Tensor:
    """Where a difference is no more than last-bit errors cause, as in sin(1e4 * x) or after cancellation."""
    noise, explained = torch.Generator(got.device).manual_seed(0), torch.zeros_like(want, dtype=torch.bool)

    def explains(shaken: torch.Tensor, ours: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        spread = (shaken.double() - exact.double()).abs_()
        return (spread > 0) & ((ours.double() - exact.double()).abs_() <= 2 * spread)

    for _ in range(_NOISY_RUNS):
        with contextlib.suppress(IndexError):
            explained |= where_true(explains, expected(step, tensors, noise)[number], got, want)
    return explained


def _compare_scatter(step: Step, loop: Loop, tensors: Tensors, got: torch.Tensor, want: torch.Tensor) -> None:
    """Only at the indices, since a few wrong elements would vanish among a whole cache's. The rest must not change."""
    assert loop.place is not None
    before, (addresses,) = tensors[loop.out.buffer], expected(addresses_of(loop), tensors)
    after, plain = before.clone(), values_of(step, loop)
    window(after, loop.place.attr.without_repeats()).copy_(got)
    stored = after[addresses]
    changed = (after.view(torch.uint8) != before.view(torch.uint8)).view(len(before), -1).any(1)
    if count := int(changed.index_fill_(0, addresses.flatten(), False).sum()):
        raise Mismatch(f"{count} elements changed that no index names")
    if loop.value.op == "add_at":
        window(after, loop.place.attr.without_repeats()).copy_(want)
        sums = after[addresses]
        same = _close(step, stored, sums, loop.out.dtype) if sums.is_floating_point() else stored == sums
        if not same.all():
            raise Mismatch(f"{int((~same).sum())} of {same.numel()} sums differ from PyTorch's")
        return
    # Where indices repeat, any one of their values may have been stored, so the nearest is held to the result.
    (values,) = expected(plain, tensors)
    distance = (stored.double() - values.double()).abs().nan_to_num(math.inf)
    distance[(stored == values) | (stored.isnan() & values.isnan())] = 0
    groups = addresses.unique(return_inverse=True)[1]
    nearest = distance.new_zeros(groups.numel()).scatter_reduce(
        0, groups.flatten(), distance.flatten(), "amin", include_self=False
    )
    compare(plain, tensors, [torch.where(distance == nearest[groups], stored, values)], [values])


def _compare_in_turn(loops: Sequence[Step], tensors: Tensors, results: list[torch.Tensor]) -> None:
    """Each loop is held to what follows from the results before it, so that rounding errors do not pile up."""
    for loop, got in zip(loops, results, strict=True):
        compare(loop, tensors, [got], expected(loop, tensors))
        tensors = with_result(loop, tensors, got)


def _count_false(truths: torch.Tensor) -> int:
    """PyTorch counts in a copy of 8 bytes to the element."""
    return truths.numel() - sum(int(slab.count_nonzero()) for slab in slabs(truths))


def compare(step: Step, tensors: Tensors, results: list[torch.Tensor], wanted: list[torch.Tensor]) -> None:
    if isinstance(step, Projections):
        return _compare_in_turn(*stores_over_sums(step, tensors), results)
    if isinstance(step, Bundle):
        return _compare_in_turn(step.loops, tensors, results)
    if loop := scattering_loop(step):
        return _compare_scatter(step, loop, tensors, results[0], wanted[0])
    pairs = list(zip(results, wanted, strict=True))
    if isinstance(step, Sort) and not step.stable:  # ties may come in any order
        rows = window(tensors[step.x.buffer], step.x)
        pairs[1] = rows.gather(1, results[1].clamp(0, step.x.shape[1] - 1)), wanted[0]
    if isinstance(step, Attention):
        pairs[0] = results[0][:, :, checked_rows(step, results[0].device)], wanted[0]
    for number, (got, want) in enumerate(pairs):
        dtype = str(want.dtype).removeprefix("torch.")
        if want.is_floating_point() and not isinstance(step, Sort):
            same = _close(step, got, want, dtype)
        else:
            same = (got == want) | (got.isnan() & want.isnan()) if want.is_floating_point() else got == want
        if dtype in QUANTIZED_TYPES and (isinstance(step, Fused) or _products(step)):
            same |= rare_neighbours(got, want, dtype, same)
        allowed = _allowed_outliers(step, same.numel())
        if _count_false(same) > allowed and not isinstance(step, Sort | Attention):
            same |= _within_rounding(step, tensors, got, want, number)
        if (wrong := _count_false(same)) > allowed:
            raise Mismatch(f"{wrong} of {same.numel()} results differ from PyTorch's")
