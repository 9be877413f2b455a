"""Inputs that are given by name, as a tokenizer's are."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def split_inputs(
    model: Callable[..., Any], inputs: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A lone mapping whose keys all name parameters of the model holds keyword inputs. Any other is an input."""
    if len(inputs) == 1 and isinstance(inputs[0], Mapping) and inputs[0]:
        from ...compat.torch_internals import uncompiled  # the command line imports this module without PyTorch

        original = uncompiled(model)
        if inputs[0].keys() <= inspect.signature(getattr(original, "forward", original)).parameters.keys():
            return (), {**inputs[0], **keywords}
    return tuple(inputs), dict(keywords)
