"""PyTorch's decompositions and the tracing of one, for which it has no public interface."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing as disable_proxy_modes_tracing
from torch.fx.experimental.proxy_tensor import make_fx


def pytorch_decomposition(op: Any) -> Callable[..., Any] | None:
    """Many decompositions end in primitives, each of which has an implementation in ATen's ops."""
    return decomposition_table.get(op) or getattr(op, "impl_aten", None)


def is_composite(op: Any) -> bool:
    """Whether PyTorch replaces it with other ops before any backend sees it."""
    return bool(op._can_decompose())


def operator_of(op: Any) -> Any:
    """The op behind what `torch.library.custom_op` returns. Anything else is returned as it is."""
    return getattr(op, "_opoverload", op)


def functionalized(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, with no op that writes in place."""
    return dispatch_functionalize(function, FunctionalTensorMode())


def aten_graph(
    function: Callable[..., Any], fakes: Sequence[Any], decompositions: Any, *, symbolic: bool
) -> fx.GraphModule:
    """Functional, and with the symbols of these fake tensors."""
    with enable_python_dispatcher():
        module = make_fx(functionalized(function), decompositions, tracing_mode="symbolic" if symbolic else "fake")(
            *fakes
        )
    module.graph.eliminate_dead_code()
    return module
