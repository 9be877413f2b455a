"""Made-up inputs for a fused op, and whether a candidate's output on them is PyTorch's."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from ..ir import expr as E
from ..ir.canonical import buffers_of
from ..ir.dtypes import FP8_TYPES
from ..ir.steps import Step, views_in
from ..ir.view import FLOAT_TYPES, Buffer
from ..ops.comparison import compare, nodes_of
from ..ops.contraction import Contraction
from ..ops.reference import expected, prepare_inputs
from ..runtime.frame import torch_dtype, window
from .indices import NoIndexInRange, bring_indices_into_range


class Sample:
    """Inputs for a canonical step, with the right outputs."""

    def __init__(self, step: Step, device: torch.device) -> None:
        self.step, self._device = step, device
        self._generator = torch.Generator(device).manual_seed(0)
        self.outputs = [view.without_repeats() for view in views_in(step.outputs())]
        limits = [node.attr for node in nodes_of(step) if node.op == "checked"]
        for limit in (min(limits, default=100), 2, 1):  # the whole range if possible
            self.tensors = {buffer: self._random(buffer, limit) for buffer in buffers_of(step)}
            for part in step.members:
                prepare_inputs(part, self.tensors, self._generator)
                for loop in part.inner_loops():
                    bring_indices_into_range(loop, self.tensors, self._generator)
            self._initial = {b: t.clone() for b, t in self.tensors.items() if b in step.writes() and b in step.reads()}
            with contextlib.suppress(IndexError):
                self.expected = [result.clone() for result in expected(step, self.tensors)]
                return
        raise NoIndexInRange

    def _random(self, buffer: Buffer, limit: int) -> torch.Tensor:
        how: dict[str, Any] = {"size": (buffer.size,), "generator": self._generator, "device": self._device}
        dtype = torch_dtype(buffer.dtype)
        if buffer.dtype in FP8_TYPES:
            return torch.randn(**how, dtype=torch.float32).to(dtype)
        products = (part for part in self.step.members if isinstance(part, Contraction))
        is_factor = any(buffer in (each.x.buffer, each.weight.buffer) for each in products)
        if buffer.dtype == "int8" and is_factor:
            return torch.randint(-128, 128, **how, dtype=dtype)
        if buffer.dtype not in FLOAT_TYPES:
            count = 2 if buffer.dtype == "bool" else min(limit, E.integer_range(buffer.dtype)[1] + 1)
            return torch.randint(count, **how, dtype=dtype)
        is_scale = not is_factor and buffer.size * 2 <= max(view.numel for view in views_in(self.step.outputs()))
        if is_scale or self._is_variance(buffer):
            return torch.rand(**how, dtype=dtype).add_(0.5)
        return torch.randn(**how, dtype=dtype)

    def _is_variance(self, buffer: Buffer) -> bool:
        roots = [node for node in nodes_of(self.step) if node.op in ("sqrt", "rsqrt", "log")]
        return any(
            n.op == "load" and n.attr.buffer is buffer for n in E.walk(roots, stop=lambda n: n.op in E.REDUCTIONS)
        )

    def poison_outputs(self) -> None:
        """What the step changes in place gets its first values back instead."""
        for view in self.outputs:
            window(self.tensors[view.buffer], view).fill_(12345.0 if view.dtype in FLOAT_TYPES else 77)
        for buffer, values in self._initial.items():
            self.tensors[buffer].copy_(values)

    def check(self, results: list[torch.Tensor]) -> None:
        compare(self.step, {**self.tensors, **self._initial}, results, self.expected)
