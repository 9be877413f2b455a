"""What every source of models returns: a module, and inputs that are all positional."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tvm_backend.compat.torch_internals import uncompiled
from torch_tvm_backend.input_errors import InputError
from torch_tvm_backend.tools.models.parsing import Shape

Inputs = tuple[Any, ...]


def clone_inputs(inputs: Inputs) -> Inputs:
    return tree_map_only(torch.Tensor, torch.clone, inputs)


def tensors_in(inputs: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]


def normal_inputs(shapes: Sequence[Shape]) -> Inputs:
    return tuple(torch.randn(shape) for shape in shapes)


@dataclass(frozen=True)
class Blueprint:
    """A module in eval mode, and a way to make inputs of any shape for it."""

    module: nn.Module
    default_shapes: tuple[Shape, ...] = ()
    make_inputs: Callable[[Sequence[Shape]], Inputs] = normal_inputs


class KeywordCall(nn.Module):
    """Takes only positional inputs, and passes the last of them on under the given names."""

    def __init__(self, module: Callable[..., Any], names: Sequence[str]) -> None:
        super().__init__()
        self.module = module
        self.names = tuple(names)

    def forward(self, *inputs: Any) -> Any:
        split = len(inputs) - len(self.names)
        return self.module(*inputs[:split], **dict(zip(self.names, inputs[split:], strict=True)))


def signature_of(model: Callable[..., Any]) -> inspect.Signature:
    original = uncompiled(model)
    return inspect.signature(getattr(original, "forward", original))


def split_inputs(
    model: Callable[..., Any], inputs: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A lone mapping whose keys all name parameters of the model holds keyword inputs. Any other is an input."""
    lone = inputs[0] if len(inputs) == 1 else None
    if isinstance(lone, Mapping) and lone and lone.keys() <= signature_of(model).parameters.keys():
        return (), {**lone, **keywords}
    return tuple(inputs), dict(keywords)


def with_examples(module: nn.Module, examples: Inputs) -> Blueprint:
    shapes = tuple(tuple(example.shape) for example in examples if isinstance(example, torch.Tensor))

    def resized_examples(wanted: Sequence[Shape]) -> Inputs:
        if len(wanted) != len(shapes):
            raise InputError(f"the model takes {len(shapes)} tensors; give one shape for each, joined by +")
        remaining = iter(wanted)
        return tuple(_resample(x, next(remaining)) if isinstance(x, torch.Tensor) else x for x in examples)

    return Blueprint(module, shapes, resized_examples)


def _resample(example: torch.Tensor, shape: Shape) -> torch.Tensor:
    """Draw from the example's own values, which keeps token ids and masks valid."""
    if example.shape == shape:
        return example.detach()
    return example.detach().flatten()[torch.randint(example.numel(), shape)]
