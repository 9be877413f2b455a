"""Decides whether a contender computes what the model computes."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tvm_backend.deviations import relative_error, widened
from torch_tvm_backend.input_errors import summarize
from torch_tvm_backend.tools.bench.contenders import Contender
from torch_tvm_backend.tools.models.blueprint import Inputs, clone_inputs, tensors_in
from torch_tvm_backend.tools.models.loader import Model

logger = logging.getLogger(__name__)

# Rounding to TF32 or float16 costs the workloads up to 0.004, and to bfloat16 up to 0.03.
# Replaying a stale input costs at least 0.12.
_GROSS_ERROR = 0.02
_GROSS_ERROR_BY_PRECISION = {"bf16": 0.08, "fp8": 0.25}
# How many times eager's error we may have. Quantization's error is the same for everyone, and dwarfs rounding's.
_ALLOWANCE = 2
_ALLOWANCE_QUANTIZED = 1.2


@dataclass(frozen=True)
class Verdict:
    error: float | None
    within_bound: bool
    objection: str | None
    """Why the contender is wrong, if it is."""


class Reference:
    """The model's true outputs, on its own inputs and on changed ones.

    The changed inputs expose a contender that replays work from an earlier call, as a bad CUDA graph does.
    Buffers that the model changes are its state. Each check starts from the same state, and its change is an output.
    """

    def __init__(self, model: Model) -> None:
        generator = torch.Generator(model.device).manual_seed(0)
        # The model's own come last, so that a check leaves the timed tensors as it found them.
        self._input_sets = (tree_map_only(torch.Tensor, lambda x: _vary(x, generator), model.inputs), model.inputs)
        self._state: dict[str, torch.Tensor] = {}
        module = copy.deepcopy(model.module)
        eager = self._outputs_of(module, module, clone_inputs)
        self._state = _changed_buffers(model.module, module)
        eager += self._state_changes(module)
        self._allowance = _ALLOWANCE_QUANTIZED if model.unquantized else _ALLOWANCE
        self._signature = _signature(eager)
        uses_bfloat16 = any(x.dtype == torch.bfloat16 for x in (*eager, *model.module.parameters()))
        self._gross_error = _GROSS_ERROR_BY_PRECISION["bf16"] if uses_bfloat16 else _GROSS_ERROR
        exact = self._float64_outputs(model, eager)
        self.kind: Literal["float64", "eager"] = "eager" if exact is None else "float64"
        self._expected = eager if exact is None else exact
        self._eager_error, self._eager_mismatches = _deviation(eager, self._expected)

    @property
    def has_state(self) -> bool:
        return bool(self._state)

    def judge(self, contender: Contender, module: nn.Module, run: Callable[..., Any], timed_inputs: Inputs) -> Verdict:
        """Try the very tensors that are timed, and new ones: a backend may take another path for each.

        `module` is the contender's own copy of the model, which `run` calls.
        """
        outputs = self._outputs_of(module, run, partial(_copy_into, timed_inputs))
        outputs += self._outputs_of(module, run, clone_inputs)
        if _signature(outputs) != self._signature * 2:
            return Verdict(None, False, "its outputs differ from eager's in number, shape or dtype")
        error, mismatches = _deviation(outputs, self._expected * 2)
        if not math.isfinite(error):
            return Verdict(None, False, "its output has NaN or infinity where the reference does not")
        worst = max(error, mismatches)
        if mismatches > 2 * self._eager_mismatches:
            return Verdict(worst, False, f"{mismatches:.2%} of an integer output differs")
        limit = bound = self._allowance * self._eager_error + 1e-6
        precision = str(contender.options.get("precision", "torch"))
        # Only our backend must meet the bound, so that we never gain by disqualifying a peer on rounding.
        if not (contender.is_ours and self.kind == "float64" and precision == "torch"):
            limit = max(_GROSS_ERROR_BY_PRECISION.get(precision, 0), self._gross_error, 4 * self._eager_error)
        objection = f"its error is {worst:.1e}, and the limit is {limit:.1e}" if error > limit else None
        return Verdict(worst, error <= bound, objection)

    def _float64_outputs(self, model: Model, eager: list[torch.Tensor]) -> list[torch.Tensor] | None:
        try:
            module = (model.unquantized() if model.unquantized else copy.deepcopy(model.module)).double()
            exact = self._outputs_of(module, module, lambda x: tree_map_only(torch.Tensor, widened, clone_inputs(x)))
        except Exception as error:
            logger.info("%s cannot run in float64 (%s)", model.name, summarize(error))
            return None
        if [output.shape for output in exact] != [output.shape for output in eager]:
            return None
        # Where eager itself overflows, its error would excuse anything.
        return exact if math.isfinite(_deviation(eager, exact)[0]) else None

    def _outputs_of(
        self, module: nn.Module, run: Callable[..., Any], prepare: Callable[[Inputs], Inputs]
    ) -> list[torch.Tensor]:
        for name, initial in self._state.items():
            module.get_buffer(name).copy_(initial)
        # Inductor's CUDA graphs overwrite their outputs on the next call, so each is copied at once.
        outputs = [output for inputs in self._input_sets for output in _copy_numbers(run(*prepare(inputs)))]
        return outputs + self._state_changes(module)

    def _state_changes(self, module: nn.Module) -> list[torch.Tensor]:
        """The changes to the buffers, because one wrong row would vanish in the norm of a whole cache."""
        pairs = ((module.get_buffer(name), initial) for name, initial in self._state.items())
        return [now.double() - initial if now.is_floating_point() else now.clone() for now, initial in pairs]


def _changed_buffers(original: nn.Module, used: nn.Module) -> dict[str, torch.Tensor]:
    """The original's buffers to which calls of a copy of it have written."""
    after = dict(used.named_buffers())
    return {
        name: before
        for name, before in original.named_buffers()
        if name in after and before.shape == after[name].shape and not torch.equal(before, after[name])
    }


def _copy_into(targets: Inputs, sources: Inputs) -> Inputs:
    for target, source in zip(tensors_in(targets), tensors_in(sources), strict=True):
        target.copy_(source)
    return targets


def _vary(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """The same values in other places: token ids stay valid, and distinct values stay distinct."""
    if tensor.numel() == 1:  # a lone token or position cannot move, and half of it is valid too
        return (tensor / 2).to(tensor.dtype)
    order = torch.randperm(tensor.numel(), generator=generator, device=tensor.device)
    return torch.empty_like(tensor).copy_(tensor.flatten()[order].view(tensor.shape))


def _copy_numbers(outputs: Any) -> list[torch.Tensor]:
    leaves = tree_leaves(outputs)
    return [torch.as_tensor(leaf).clone() for leaf in leaves if isinstance(leaf, torch.Tensor | int | float)]


def _signature(outputs: Sequence[torch.Tensor]) -> list[tuple[torch.Size, torch.dtype, torch.device]]:
    return [(output.shape, output.dtype, output.device) for output in outputs]


def _deviation(outputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> tuple[float, float]:
    """The worst relative error of a float output, and the worst share of mismatches in any other."""
    errors, mismatches = [0.0], [0.0]
    for output, truth in zip(outputs, expected, strict=True):
        if output.is_floating_point() or output.is_complex():
            errors.append(relative_error(output, truth))
        elif output.numel():
            mismatches.append((output != truth).sum().item() / output.numel())
    return max(errors), max(mismatches)
