"""AOTAutograd, which PyTorch recommends to backends but keeps in private modules."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._decomp import get_decompositions as get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.convert_frame import compile_lock
from torch._functorch import config
from torch._functorch._aot_autograd import graph_compile, runtime_wrappers
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition as min_cut_rematerialization_partition
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_traceable_wrapper_subclass

from .dynamo import tracing_context
from .torch_internals import no_dispatch_modes

# How the runtime wrapper tells the next graph which of an output's dimensions are dynamic. Releases name it otherwise.
mark_dynamic: Any = getattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices", None) or getattr(
    runtime_wrappers, "maybe_mark_dynamic_helper", None
)


def forward_metadata() -> Any:
    """The `ViewAndMutationMeta` of the graph being compiled: its static inputs, mutations and aliases."""
    context = tracing_context()
    return context and context.fw_metadata


def boxed(function: Any) -> Any:
    """Marks a function that takes its arguments as one list, which it may clear to free them early."""
    function._boxed_call = True
    return function


def without_tensorified_floats() -> contextlib.AbstractContextManager[Any]:
    """AOTAutograd would turn arithmetic on floats into ops on CPU tensors, for which it needs sizes as graph inputs."""
    return mock.patch.object(graph_compile, "tensorify_python_scalars", lambda *_: None)


def merging_equal_nodes(wanted: bool) -> contextlib.AbstractContextManager[Any]:
    """The partitioner's common subexpression elimination, which takes collectives for pure ops."""
    return config.patch(cse=config.cse and wanted)


def is_aot_compiling() -> bool:
    """Whether the caller is `torch.compile(...).aot_compile`, which sets both flags."""
    return config.bundled_autograd_cache and config.force_autograd_cache


@contextlib.contextmanager
def _marked_as_compiling() -> Iterator[None]:
    """Up to torch 2.12, FX's "is tracing" flag is global, so compiled functions raise in all other threads while
    AOTAutograd traces. Only this flag, global too, prevents that. Releases with a thread-local one are left alone."""
    if hasattr(fx._symbolic_trace, "_get_is_fx_tracing") or not hasattr(torch.compiler, "_is_compiling_flag"):
        yield
        return
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


@contextlib.contextmanager
def tracing_alone() -> Iterator[None]:
    """For tracing outside Dynamo. FX patches `nn.Module` meanwhile, so two threads must not trace at once.

    A graph's first call runs under a dispatch mode of AOTAutograd's, which functionalization cannot work beneath.
    """
    with compile_lock, _marked_as_compiling(), no_dispatch_modes():
        yield


def trace(module: fx.GraphModule, inputs: Sequence[Any], *, dense_tangents: bool, **how: Any) -> Callable[..., Any]:
    """Without `dense_tangents`, the runtime wrapper copies each output's gradient to that output's strides."""
    settings = {"force_autograd_cache": False, "bundled_autograd_cache": False}  # that cache holds Inductor's results
    # A checkpoint's random ops would get private CUDA generators, which no seed or outer checkpoint resets.
    settings["graphsafe_rng_functionalization"] = False
    if dense_tangents:
        settings["guess_tangent_strides_as_outputs"] = False
    with _marked_as_compiling(), config.patch(settings):
        return aot_autograd(**how)(module, inputs)


def functional_graph(module: fx.GraphModule, inputs: Sequence[Any], decompositions: Any) -> fx.GraphModule:
    """The graph that a backend's inference compiler would be given, outside `torch.compile`."""
    graphs: list[fx.GraphModule] = []

    def keep(graph: fx.GraphModule, _: Any) -> Callable[..., Any]:
        graphs.append(graph)
        return make_boxed_func(graph)

    if detect_fake_mode(inputs) is None:  # AOTAutograd's own mode cannot describe a size that depends on data
        mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        inputs = [mode.from_tensor(each) for each in inputs]
        for node in (
            node for each in module.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes
        ):
            node.meta.pop("unbacked_bindings", None)  # they name the symbols of another mode
    with config.patch(enable_autograd_cache=False):
        aot_module_simplified(module, inputs, keep, decompositions=decompositions, keep_inference_input_mutations=True)  # type: ignore[arg-type]
    return graphs[0]
