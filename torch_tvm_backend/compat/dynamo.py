"""Dynamo's state while it calls a backend. The backend interface passes only a graph and its example inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher  # fake kernels need it
from torch._dynamo import maybe_mark_dynamic as maybe_mark_dynamic  # `mark_dynamic` refuses a size of 1
from torch._dynamo.aot_compile_types import SerializableCallable as SerializableCallable  # what `aot_compile` saves
from torch._dynamo.eval_frame import remove_from_cache as remove_from_cache  # `reset` would drop the user's code too
from torch._dynamo.eval_frame import skip_code as skip_code  # `disable` would wrap the function in others
from torch._dynamo.exc import TensorifyScalarRestartAnalysis as TensorifyScalarRestartAnalysis
from torch._dynamo.exc import TorchRuntimeError as TorchRuntimeError  # the model failed on fake tensors
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource, TensorPropertySource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.symbolic_convert import TensorifyState as TensorifyState  # the floats that a restart specializes
from torch._guards import detect_fake_mode as detect_fake_mode


def tracing_context() -> Any:
    """None if the backend was called without Dynamo."""
    return torch._guards.TracingContext.try_get()


def shape_env() -> Any:
    return tracing_context().fake_mode.shape_env


def backed_symbols(module: fx.GraphModule) -> dict[Any, Any]:
    """The graph's SymInts and SymFloats by their SymPy symbols. `node.expr` would apply the replacements so far."""
    examples: Any = (node.meta.get("example_value") for node in module.graph.nodes)
    numbers: list[Any] = [x for x in examples if isinstance(x, torch.SymInt | torch.SymFloat)]
    return {x.node._expr: x for x in numbers if x.node._expr.is_Symbol and x.node.has_hint()}


def static_input_type(placeholder: fx.Node) -> str | None:
    """As `mark_static_address` set it."""
    return placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")


def guard_on_forward_mode() -> None:
    """Dynamo has a guard on the dual level, but adds it only to code that opens a dual level itself."""
    if tracing_context():
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))


def guarded(condition: Callable[[], bool]) -> bool | None:
    """Its value, which Dynamo then checks in each call of this graph. None without Dynamo."""
    if not tracing_context():
        return None
    value = condition()

    def create(builder: Any, guard: Any) -> None:
        code = [f"{condition.__name__}() is {value}"]
        builder.guard_manager.root.add_lambda_guard(lambda _: condition() == value, code, None)

    install_guard(GlobalStateSource().make_guard(create))
    return value


def omit_profiler_marks() -> None:
    """Dynamo brackets the fetching of a graph's arguments with two calls for the profiler, which take longer than a
    small graph even with the profiler off. It writes this frame's bytecode after the backend has returned."""
    with contextlib.suppress(AttributeError):  # Dynamo is not tracing
        output, undo = InstructionTranslator.current_tx().output, contextlib.ExitStack()
        output.add_cleanup_hook(undo.close)
        undo.enter_context(torch._dynamo.config.patch(record_runtime_overhead=False))


def _call_method(source: Any, codegen: Any) -> None:
    codegen(source.base)
    codegen.load_method(source.prop.method_name())
    codegen.append_output(codegen.create_load_const(source.idx))
    codegen.call_method(1)


def read_sizes_directly() -> None:
    """Dynamo fetches each size or stride that a graph takes through a helper that shields `__torch_function__` from
    tracing, at 4 us each. A plain tensor outside any mode has none to shield."""
    with contextlib.suppress(AttributeError):  # Dynamo is not tracing
        tracer = InstructionTranslator.current_tx()
        if tracer.output.torch_function_mode_stack or tracer.symbolic_torch_function_state.mode_stack:
            return
        arguments = [each for each in tracer.output.graphargs if each.source is not None]
        plain = {each.source for each in arguments if each.is_tensor and type(each.example) is torch.Tensor}
        for each in arguments:
            source = each.source
            if isinstance(source, TensorPropertySource) and source.idx is not None and source.base in plain:
                each.reconstruct = partial(_call_method, source)  # type: ignore[method-assign]


def graph_break_reasons() -> list[Any]:
    """Since the last reset. `torch._dynamo.explain` would give them only for a backend of its own."""
    return torch._dynamo.utils.graph_break_reasons
