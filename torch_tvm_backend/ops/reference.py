"""What a step should give, worked out with plain PyTorch in float32. Each kind registers its own answer."""

from __future__ import annotations

from collections.abc import Mapping
from functools import singledispatch

import torch

from ..ir.dtypes import DTYPES
from ..ir.steps import Step, views_in
from ..ir.view import Buffer, View
from ..runtime.frame import torch_dtype, window

Tensors = Mapping[Buffer, torch.Tensor]
Noise = torch.Generator | None


@singledispatch
def expected(step: Step, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    """One tensor for each of the step's outputs. With `noise`, each rounded value is off in its last bits."""
    raise NotImplementedError(f"{type(step).__name__} has no reference")


@singledispatch
def prepare_inputs(step: Step, tensors: Tensors, generator: torch.Generator) -> None:
    """Changes random tensors in place, where the step needs other values than any loop does."""


def read(tensors: Tensors, view: View) -> torch.Tensor:
    return window(tensors[view.buffer], view)


def device_of(tensors: Tensors) -> torch.device:
    return next(iter(tensors.values())).device


def distinct(tensors: Tensors, view: View) -> torch.Tensor:
    """Without the repeats of a broadcast, so that it can be written."""
    return read(tensors, view.without_repeats())


def rounded(values: torch.Tensor, dtype: str) -> torch.Tensor:
    if dtype == "float8_e4m3fn":  # not every release of PyTorch saturates
        values = values.clamp(-DTYPES[dtype].largest, DTYPES[dtype].largest)
    return values.to(torch_dtype(dtype))


def with_result(step: Step, tensors: Tensors, result: torch.Tensor) -> Tensors:
    """The tensors as they are after a step with one output. Those that were given stay as they are."""
    (out,) = views_in(step.outputs())
    memory = tensors[out.buffer].clone() if out.buffer in tensors else result.new_empty(out.buffer.size)
    window(memory, out.without_repeats()).copy_(result)
    return {**tensors, out.buffer: memory}
