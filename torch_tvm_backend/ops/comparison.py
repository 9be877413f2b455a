"""Whether a kernel's result is the reference's, up to rounding."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from functools import singledispatch

import torch

from ..ir import expr as E
from ..ir.dtypes import DTYPES, FP8_TYPES, QUANTIZED_TYPES
from ..ir.steps import Loop, Step
from .pieces import slabs, where_true
from .reference import Tensors, expected, with_result

_TOLERANCES = {"float32": 1e-4, "tf32": 5e-3, "float16": 8e-3, "bfloat16": 6e-2, "float8 sums": 8e-3}
_SENSITIVE = (
    E.ROUNDINGS
    | E.COMPARISONS
    | {"cast", "round_to", "div", "fmod", "tan", "sin", "cos", "pow", "log", "sqrt", "rsqrt", "prod"}
)
_NOISY_RUNS = 12
_OUTLIERS = 0.005  # share of results that may differ where a last-bit difference is magnified
_MOST_NEIGHBOURS = 0.25  # of the results; a wrong rounding mode moves half of them


class Mismatch(ValueError):
    pass


@singledispatch
def precisions(step: Step, dtype: str) -> list[str]:
    """What the step may round to on its way to a result of this type, beside the roundings in its expressions."""
    return []


def nodes_of(step: Step) -> list[E.Expr]:
    return E.walk(loop.value for loop in step.inner_loops())


def _tolerance(step: Step, dtype: str) -> float:
    """An 8-bit type has none: its products are exact, and a value that rounds the other way is an outlier."""
    kinds = [dtype, *(node.attr for node in nodes_of(step) if node.op == "round_to"), *precisions(step, dtype)]
    return max(_TOLERANCES.get(kind, _TOLERANCES["float32"]) for kind in kinds)


def _allowed_outliers(step: Step, count: int) -> int:
    operands = (arg for node in nodes_of(step) if node.op in _SENSITIVE for arg in node.args)
    inexact = any(arg.dtype == "float32" and arg.op not in ("load", "const") for arg in operands)
    return math.ceil(count * _OUTLIERS) if inexact and count > 1 else 0


def is_close(step: Step, got: torch.Tensor, want: torch.Tensor, dtype: str) -> torch.Tensor:
    if not want.is_floating_point():
        return got == want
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


def _rare_neighbours(got: torch.Tensor, want: torch.Tensor, dtype: str, same: torch.Tensor) -> torch.Tensor:
    """Where a result rounded to the next 8-bit value, as a small error before the rounding makes some do."""
    got, want = got.float(), want.float()
    step = torch.maximum(got.abs(), want.abs()) * 2.0 ** -DTYPES[dtype].mantissa_bits if dtype in FP8_TYPES else 1
    near = ((got - want).abs() <= step) & ~same
    return near & (int(near.count_nonzero()) <= math.ceil(_MOST_NEIGHBOURS * near.numel()))


def _count_false(truths: torch.Tensor) -> int:
    """PyTorch counts in a copy of 8 bytes to the element."""
    return truths.numel() - sum(int(slab.count_nonzero()) for slab in slabs(truths))


def compare_elements(
    step: Step, tensors: Tensors, results: list[torch.Tensor], wanted: list[torch.Tensor], *, with_noise: bool = True
) -> None:
    for number, (got, want) in enumerate(zip(results, wanted, strict=True)):
        dtype = str(want.dtype).removeprefix("torch.")
        same = is_close(step, got, want, dtype)
        if dtype in QUANTIZED_TYPES and (len(step.members) > 1 or precisions(step, dtype)):
            same |= _rare_neighbours(got, want, dtype, same)
        allowed = _allowed_outliers(step, same.numel())
        if with_noise and _count_false(same) > allowed:
            same |= _within_rounding(step, tensors, got, want, number)
        require_same(same, allowed)


def require_same(same: torch.Tensor, allowed: int = 0) -> None:
    if (wrong := _count_false(same)) > allowed:
        raise Mismatch(f"{wrong} of {same.numel()} results differ from PyTorch's")


@singledispatch
def compare(step: Step, tensors: Tensors, results: list[torch.Tensor], wanted: list[torch.Tensor]) -> None:
    """Raises Mismatch. `tensors` are as they were before the step."""
    compare_elements(step, tensors, results, wanted)


def compare_in_turn(loops: Sequence[Step], tensors: Tensors, results: list[torch.Tensor]) -> None:
    """Each loop is held to what follows from the results before it, so that rounding errors do not pile up."""
    for loop, got in zip(loops, results, strict=True):
        compare(loop, tensors, [got], expected(loop, tensors))
        tensors = with_result(loop, tensors, got)
