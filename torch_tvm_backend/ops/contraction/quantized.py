"""What checking 8-bit operands and results needs beyond the wider types."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from ...ir import expr as E
from ...ir.dtypes import DTYPES, FP8_TYPES
from ...ir.view import FLOAT_TYPES, Buffer
from . import Contraction

_MOST_NEIGHBOURS = 0.25  # of the results; a wrong rounding mode moves half of them


def shape_quantized(step: Contraction, tensors: Mapping[Buffer, torch.Tensor]) -> None:
    """Shrinks the first scale of the sums, or they would saturate every activation and 8-bit result."""
    factors = (node.args[1] for node in E.walk(step.epilogue.value) if node.op == "mul")
    scales = [node.attr for node in factors if node.op == "load" and node.attr.dtype in FLOAT_TYPES]
    sizes = (float(tensors[view.buffer].float().square().mean().sqrt()) for view in (step.x, step.weight))
    typical_sum = max(math.prod(sizes) * math.sqrt(step.depth), 1)
    wanted = 30 if step.epilogue.out.dtype in ("int8", "uint8") else 1
    for scale in [view for view in scales if view.dtype != "float16"][:1]:  # float16 would underflow
        tensors[scale.buffer].mul_(wanted / typical_sum)


def rare_neighbours(got: torch.Tensor, want: torch.Tensor, dtype: str, same: torch.Tensor) -> torch.Tensor:
    """Where a result rounded to the next 8-bit value, as a small error before the rounding makes some do."""
    got, want = got.float(), want.float()
    step = torch.maximum(got.abs(), want.abs()) * 2.0 ** -DTYPES[dtype].mantissa_bits if dtype in FP8_TYPES else 1
    near = ((got - want).abs() <= step) & ~same
    return near & (int(near.count_nonzero()) <= math.ceil(_MOST_NEIGHBOURS * near.numel()))
