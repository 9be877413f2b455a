"""Several named functions in one file, which share their weights and their state."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from ..input_errors import InputError

# The file's other functions, and those of TVM's VM, which would hide ours.
_RESERVED = (
    "check get_state_into manifest reset set_state get_function_arity get_function_param_name get_output "
    "get_output_arity invoke_closure invoke_stateful save_function set_input set_input_with_param_module "
    "set_instrument vm_initialization"
)
_SOLE_OWNER = "model"


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Method(nn.Module):
    """Its `forward` is one function. It holds the modules of all, so that a tensor has one name in every trace."""

    def __init__(self, function: Callable[..., Any], owners: Mapping[str, nn.Module]) -> None:
        super().__init__()
        for name, owner in owners.items():
            self.add_module(name, owner)
        self.training, self.prefix = False, f"{_SOLE_OWNER}." * (len(owners) == 1)
        forward: Any = functools.partial(_call, function)  # unlike a closure, it follows a deep copy
        forward.__signature__ = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
        self.forward = forward


def owner_of(function: Any) -> Any:
    return function.__self__ if inspect.ismethod(function) else function


def as_methods(functions: Mapping[str, Callable[..., Any]]) -> dict[str, Method]:
    """Each is a module or a module's method. Among several modules, each is named after its first function."""
    owners: dict[nn.Module, str] = {}
    for name, function in functions.items():
        owners.setdefault(owner_of(function), name + "_" * (hasattr(nn.Module(), name) or name == "prefix"))
    named = {name if len(owners) > 1 else _SOLE_OWNER: owner for owner, name in owners.items()}
    return {name: Method(function, named) for name, function in functions.items()}


def check_arguments(functions: Mapping[str, Any], inputs: Any, dynamic_shapes: Any) -> None:
    if not functions:
        raise InputError("model is an empty dict; give a module or a method for each function's name")
    for name in functions:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier() and name[0] != "_"):
            raise InputError(f"{name!r} cannot name a function; start with a letter, and use letters, digits and _")
    if not isinstance(inputs, Mapping) or inputs.keys() != functions.keys():
        raise InputError(f"inputs must be a dict with an entry for each function: {', '.join(functions)}")
    if dynamic_shapes and not (isinstance(dynamic_shapes, Mapping) and dynamic_shapes.keys() <= functions.keys()):
        raise InputError(f"dynamic_shapes must be a dict whose keys are among the functions: {', '.join(functions)}")


def check_names(names: Sequence[str]) -> None:
    """`names` has one for each example."""
    taken = [*_RESERVED.split(), *(name + suffix for name in names for suffix in ("", "_into", "_shapes"))]
    if clash := next((name for name in names if taken.count(name) > 1), None):
        raise InputError(f"{clash!r} cannot name a function, since the file has another of that name")
