"""Inputs that wrap plain tensors, as torchao's quantized weights do.

AOTAutograd's runtime wrapper takes each of them apart anew in every call, which costs a decoder several times what its
kernels take. Dynamo's guards already pin their structure, so the way to each inner tensor is worked out once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from ..compat.aot_autograd import is_traceable_wrapper_subclass
from ..compat.dynamo import static_input_type
from ..runtime import weight_guard
from ..runtime.frozen import follow_wrappers

_PLAIN = (torch.Tensor, torch.nn.Parameter, torch.SymInt)


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """In AOTAutograd's order, each with the Python expression that fetches it."""
    if not is_traceable_wrapper_subclass(value):
        yield path, value
        return
    for name in value.__tensor_flatten__()[0]:
        yield from _leaves(
            getattr(value, name), f"{path}.{name}" if name.isidentifier() else f"getattr({path}, {name!r})"
        )


def returns_wrappers(module: fx.GraphModule) -> bool:
    results = module.graph.output_node().all_input_nodes
    return any(is_traceable_wrapper_subclass(node.meta.get("example_value")) for node in results)


def following_wrappers(
    run: Callable[..., Any], module: fx.GraphModule, inputs: Sequence[Any], library: Callable[[Path], Path | None]
) -> Callable[..., Any]:
    """For a graph that keeps what it derives from its weights, and sees only the inner tensors of these."""
    pairs = enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    weights = ((n, x) for n, (node, x) in pairs if isinstance(x, torch.nn.Parameter) or static_input_type(node))
    if not (wrappers := [n for n, x in weights if is_traceable_wrapper_subclass(x)]):
        return run

    built = library(weight_guard.SOURCE)
    unchanged: weight_guard.Check | None = None

    def call(*args: Any) -> Any:
        nonlocal unchanged
        if not (unchanged and unchanged(args)):
            guard = weight_guard.of_wrappers(args, wrappers, built)
            follow_wrappers(list(map(args.__getitem__, wrappers)))
            unchanged = guard  # only now, for the sake of other threads
        return run(*args)

    return call


class PlainInputs:
    """What AOTAutograd's graph takes, in terms of the arguments of Dynamo's."""

    def __init__(self, example_inputs: Sequence[Any]) -> None:
        leaves = [leaf for number, x in enumerate(example_inputs) for leaf in _leaves(x, f"args[{number}]")]
        self._paths = [path for path, _ in leaves]
        self._all_plain = all(type(value) in _PLAIN for _, value in leaves)
        self._wrapped = {number for number, path in enumerate(self._paths) if not path.endswith("]")}

    def match(self, count: int, written: Sequence[int]) -> bool:
        """Whether they are all of a graph's inputs. A write to an inner one has to advance its wrapper's version."""
        return self._all_plain and count == len(self._paths) and self._wrapped.isdisjoint(written)

    def passed_to(self, run: Callable[..., Any]) -> Callable[..., Any]:
        if not self._wrapped:
            return run
        return eval(f"lambda *args: run({', '.join(self._paths)})", {"run": run})
