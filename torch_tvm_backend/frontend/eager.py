"""Calls that Dynamo's own graph serves, and not AOTAutograd's.

It has the program's own ops in the program's order. Decomposed and functional, they take several times as long, and
give other results for inputs that overlap.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import fx

from ..errors import warn_once
from ..runtime.overlap import OverlapError

if TYPE_CHECKING:
    from .specialize import CompiledGraph


class NoPlan(Exception):
    """For the sizes of this call. It passes through AOTAutograd's runtime wrapper, before anything has run."""


def _decline(_: Any) -> Any:
    raise NoPlan


def with_eager_fallback(run: Callable[..., Any], graph: CompiledGraph, module: fx.GraphModule) -> Callable[..., Any]:
    """`run` calls `graph`, which was traced from `module`."""
    if graph.compiles_in_background:
        graph.stand_in = _decline
        _ = module.code  # Dynamo generates it lazily, which would hold up a request
    elif not graph.writes_inputs:
        return run

    def call(*args: Any) -> Any:
        try:
            return run(*args)
        except NoPlan:
            pass
        except OverlapError:
            warn_once(
                "overlap",
                "torch-tvm-backend runs a graph in PyTorch when an input that it writes overlaps another input. "
                "Pass a clone of one of them to keep it compiled.",
            )
        return module.forward(*args)

    return call
