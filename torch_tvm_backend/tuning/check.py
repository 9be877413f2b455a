"""Made-up inputs for a fused op, and whether a candidate's output on them is PyTorch's."""

from __future__ import annotations

import math

import torch

from ..ir import expr as E
from ..ir.canonical import buffers_of
from ..ir.steps import Contraction, Conv, Loop, Sort, Step
from ..ir.view import FLOAT_TYPES, Buffer, View
from ..runtime.frame import torch_dtype, window
from .reference import expected

_TOLERANCES = {"float32": 1e-4, "tf32": 5e-3, "float16": 8e-3, "bfloat16": 6e-2}
_SENSITIVE = (
    E.ROUNDINGS
    | E.COMPARISONS
    | {"cast", "round_to", "div", "fmod", "tan", "sin", "cos", "pow", "log", "sqrt", "rsqrt", "prod"}
)
_OUTLIERS = 0.005  # share of results that may differ where a last-bit difference is magnified


class Mismatch(ValueError):
    pass


class Sample:
    """Inputs for a canonical step, with the right outputs."""

    def __init__(self, step: Step, device: torch.device) -> None:
        self.step, self._device = step, device
        self._generator = torch.Generator(device).manual_seed(0)
        self.outputs = [view.without_repeats() for view in step.outputs() if isinstance(view, View)]
        limits = [node.attr for node in E.walk(step.value) if node.op == "checked"] if isinstance(step, Loop) else []
        for limit in (min(limits, default=100), 2, 1):
            self.tensors = {buffer: self._random(buffer, limit) for buffer in buffers_of(step)}
            self._shape_operands()
            try:
                self.expected: list[torch.Tensor] | None = [result.clone() for result in expected(step, self.tensors)]
                break
            except IndexError:
                self.expected = None  # no made-up indices are in range, and running the kernel would assert

    def _random(self, buffer: Buffer, limit: int) -> torch.Tensor:
        how = {
            "size": (buffer.size,),
            "generator": self._generator,
            "device": self._device,
            "dtype": torch_dtype(buffer.dtype),
        }
        if buffer.dtype not in FLOAT_TYPES:
            return torch.randint(2 if buffer.dtype == "bool" else limit, **how)  # type: ignore[call-overload]
        main = [self.step.x.buffer, self.step.weight.buffer] if isinstance(self.step, Contraction) else []
        if (
            buffer.size * 2 <= max(view.numel for view in self.step.outputs() if isinstance(view, View))
            and buffer not in main
        ):
            return torch.rand(**how).add_(0.5)  # type: ignore[call-overload]  # scales and variances
        return torch.randn(**how) if not self._is_variance(buffer) else torch.rand(**how).add_(0.5)  # type: ignore[call-overload]

    def _is_variance(self, buffer: Buffer) -> bool:
        loop = self.step.epilogue if isinstance(self.step, Contraction) else self.step
        roots = [n for n in E.walk(loop.value) if n.op in ("sqrt", "rsqrt", "log")] if isinstance(loop, Loop) else []
        return any(
            n.op == "load" and n.attr.buffer is buffer for n in E.walk(roots, stop=lambda n: n.op in E.REDUCTIONS)
        )

    def _shape_operands(self) -> None:
        step = self.step
        if not isinstance(step, Contraction) or step.weight.buffer is step.x.buffer:
            return
        self.tensors[step.weight.buffer].mul_(1 / math.sqrt(step.depth))
        if isinstance(step, Conv) and step.offsets:
            self.tensors[step.offsets.buffer].normal_(generator=self._generator)
        # A column of NaN finds an activation that swallows it. Over padding, implementations may differ.
        column = step.weight.narrow(0 if isinstance(step, Conv) else 2, 0, 1)
        hidden = isinstance(step, Conv) and (
            step.transposed or any(p >= k for p, k in zip(step.padding, step.weight.shape[2:], strict=True))
        )
        if (
            column.distinct < step.weight.distinct
            and not hidden
            and (not isinstance(step, Conv) or step.dilation == (1, 1))
        ):
            window(self.tensors[column.buffer], column.without_repeats()).fill_(math.nan)

    def poison_outputs(self) -> None:
        for view in self.outputs:
            window(self.tensors[view.buffer], view).fill_(12345.0 if view.dtype in FLOAT_TYPES else 77)

    def _tolerance(self, dtype: str) -> float:
        step = self.step
        operands = ["tf32" if step.tf32 else step.x.dtype] if isinstance(step, Contraction) else []
        loop = step.epilogue if isinstance(step, Contraction) else step
        roundings = [n.attr for n in E.walk(loop.value) if n.op == "round_to"] if isinstance(loop, Loop) else []
        return max(_TOLERANCES[kind] for kind in (dtype, *operands, *roundings))

    def _allowed_outliers(self, count: int) -> int:
        loop = self.step.epilogue if isinstance(self.step, Contraction) else self.step
        nodes = E.walk(loop.value) if isinstance(loop, Loop) else []
        inexact = any(n.op in _SENSITIVE and n.args[0].dtype == "float32" and n.args[0].op != "load" for n in nodes)
        return math.ceil(count * _OUTLIERS) if inexact and count > 1 else 0

    def check(self, results: list[torch.Tensor]) -> None:
        assert self.expected is not None
        pairs = list(zip(results, self.expected, self.outputs, strict=True))
        if isinstance(self.step, Sort) and not self.step.stable:  # ties may come in any order
            picked = window(self.tensors[self.step.x.buffer], self.step.x).gather(
                1, results[1].clamp(0, self.step.x.shape[1] - 1)
            )
            pairs[1] = picked, self.expected[0], self.outputs[0]
        for got, want, view in pairs:
            if view.dtype in FLOAT_TYPES and not isinstance(self.step, Sort):
                got, want, tolerance = got.float(), want.float(), self._tolerance(view.dtype)
                scale = float(want.nan_to_num(0, 0, 0).abs_().mean(dtype=torch.float64))
                scale = max(scale, 1.0) if isinstance(self.step, Contraction) or self.step.reduced else scale  # type: ignore[attr-defined]
                same = torch.isclose(got, want, tolerance, 2 * tolerance * scale + 1e-7, equal_nan=True)
            else:
                same = got == want
            wrong = same.numel() - int(same.count_nonzero())
            if wrong > self._allowed_outliers(same.numel()):
                raise Mismatch(f"{wrong} of {same.numel()} results differ from PyTorch's")
