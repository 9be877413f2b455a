"""The reference of matmuls and convs, and sample operands whose sums are near 1."""

from __future__ import annotations

import math

import torch

from ...compat.torch_internals import tf32_switches
from ...ir import expr as E
from ...ir.dtypes import FP8_TYPES
from ...ir.view import FLOAT_TYPES, HALF_TYPES
from ..comparison import compare, precisions
from ..loop.interpreter import Interpreter
from ..loop.scatters import compare_stores, scattered
from ..pieces import in_pieces
from ..reference import Noise, Tensors, device_of, distinct, expected, prepare_inputs, read
from . import Contraction, Conv
from .library import deform_conv2d, geometry_of
from .pieces import cut


def _sums(step: Contraction, tensors: Tensors) -> torch.Tensor:
    x, weight = (read(tensors, view).float() for view in (step.x, step.weight))
    if step.accumulator is E.INTEGER_ACCUMULATOR:  # float64 holds these sums exactly
        x, weight = x.double(), weight.double()
        if isinstance(step, Conv):
            return torch.convolution(x.contiguous(), weight.contiguous(), None, *step.geometry).round().int()
        return (x @ weight).round().int()
    if not isinstance(step, Conv):
        may_round = x.is_cuda and not step.tf32 and tf32_switches()[1]  # a product has no switch of its own
        return (x.double() @ weight.double()).float() if may_round else x @ weight
    if step.offsets:
        mask = read(tensors, step.mask).float() if step.mask else None
        return deform_conv2d(geometry_of(step), x, weight, read(tensors, step.offsets).float(), mask)
    tf32 = step.tf32 or step.x.dtype in HALF_TYPES  # which holds those exactly; without it cuDNN takes gigabytes
    return torch._convolution(x.contiguous(), weight.contiguous(), None, *step.geometry, False, False, True, tf32)


@expected.register
def _(step: Contraction, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    def run(piece: Contraction) -> torch.Tensor:
        return Interpreter(piece.epilogue, tensors, _sums(piece, tensors), noise).run()

    if step.epilogue.place:
        return [scattered(step, step.epilogue, tensors, noise)]
    return [in_pieces(step, cut, run, device_of(tensors))]


compare.register(Contraction, compare_stores)


@precisions.register
def _(step: Contraction, dtype: str) -> list[str]:
    return ["tf32" if step.tf32 else "float8 sums" if step.x.dtype in FP8_TYPES else step.x.dtype]


def _shrink_scale(step: Contraction, tensors: Tensors) -> None:
    """Else the sums of 8-bit operands would saturate every activation and 8-bit result."""
    factors = (node.args[1] for node in E.walk(step.epilogue.value) if node.op == "mul")
    scales = [node.attr for node in factors if node.op == "load" and node.attr.dtype in FLOAT_TYPES]
    sizes = (float(tensors[view.buffer].float().square().mean().sqrt()) for view in (step.x, step.weight))
    typical_sum = max(math.prod(sizes) * math.sqrt(step.depth), 1)
    wanted = 30 if step.epilogue.out.dtype in ("int8", "uint8") else 1
    for scale in [view for view in scales if view.dtype != "float16"][:1]:  # float16 would underflow
        tensors[scale.buffer].mul_(wanted / typical_sum)


def _plant_nan_column(step: Contraction, tensors: Tensors) -> None:
    """It finds an activation that swallows NaN. Over a conv's padding, right implementations may differ."""
    column = step.weight.narrow(0 if isinstance(step, Conv) else 2, 0, 1)
    if isinstance(step, Conv):
        only_padding = any(pad >= taps for pad, taps in zip(step.padding, step.weight.shape[2:], strict=True))
        if only_padding or step.transposed or max(step.dilation) > 1:
            return
    if column.distinct < step.weight.distinct:
        distinct(tensors, column).fill_(math.nan)


@prepare_inputs.register
def _(step: Contraction, tensors: Tensors, generator: torch.Generator) -> None:
    if step.weight.buffer is step.x.buffer:
        return
    if step.is_quantized:
        _shrink_scale(step, tensors)
    if step.weight.dtype in FLOAT_TYPES:
        tensors[step.weight.buffer].mul_(1 / math.sqrt(step.depth))
        if isinstance(step, Conv) and step.offsets:
            tensors[step.offsets.buffer].normal_(generator=generator)
        if step.epilogue.out.dtype not in ("int8", "uint8"):  # NaN has no defined integer
            _plant_nan_column(step, tensors)
