"""The way from a model to a checked file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from ..compiler import plain_pytorch
from ..errors import ExportError
from ..options import Options
from ..toolchain.build_job import BuildJob
from ..toolchain.machine import target_for
from ..toolchain.requirements import require_tvm_cuda
from . import checking, tracing
from .compiling import Compiler
from .functions import make_function
from .library import write_library
from .storage import Storage


def _module_and_inputs(model: Any, inputs: Any) -> tuple[nn.Module, Any]:
    if isinstance(model, str | os.PathLike):
        if not os.path.isfile(model):
            raise FileNotFoundError(f"there is no file {model}")
        model = torch.export.load(model)
    if isinstance(model, ExportedProgram):
        return model.module(), tracing.Example(
            *model.example_inputs
        ) if inputs is None and model.example_inputs else inputs
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module, an exported program or a .pt2 file, not {type(model).__name__}")
    return getattr(model, "_orig_mod", model), inputs  # the module inside `torch.compile`'s wrapper


def _device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors}
    if len(devices) != 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        found = " and ".join(sorted(map(str, devices))) or "none"
        raise ExportError(f"the model's parameters and inputs must all be on the CPU or on one GPU, and are on {found}")
    return devices.pop()


def write_checked(model: Any, inputs: Any, path: Path, options: Options) -> None:
    model, inputs = _module_and_inputs(model, inputs)
    with torch.inference_mode(False), torch.no_grad():
        examples = tracing.examples_in(inputs, model)
        given = filter(torch.is_tensor, tree_leaves([(each.args, each.kwargs) for each in examples]))
        device = _device_of([*given, *model.parameters()])
        traces = [tracing.trace(model, example) for example in examples]
        state = {each.name: each.value for t in traces for each in t.arguments if each.is_written and not each.is_input}
        expected = checking.eager_results(model, examples, list(state.values()))
        if device.type == "cuda":
            require_tvm_cuda()
        target, storage, functions = target_for(device), Storage(), []
        kernels: dict[str, BuildJob] = {}
        with plain_pytorch(), torch.cuda.device(device if target.is_gpu else -1):
            compiler = Compiler(device, target, options, state)
            graphs = list(map(compiler.lower, traces))
            in_training = any(
                module.training for module in model.modules() if not isinstance(module, torch.fx.GraphModule)
            )
            compiler.refuse_calls(graphs, "\nThe model is in training mode; call model.eval() first." * in_training)
            for number, (graph, traced, result) in enumerate(zip(graphs, traces, expected, strict=True)):
                compiled = compiler.compile(graph, traced)
                functions.append(
                    make_function(f"main_{number}" if number else "main", traced, compiled, result, storage)
                )
                kernels |= compiled.kernels
            write_library(path, functions, kernels, compiler.dispatcher.kernels, storage, target, options)
        values = tree_leaves([node.meta.get("val") for traced in traces for node in traced.module.graph.nodes])
        limit = checking.tolerance(list(filter(torch.is_tensor, values)), options.precision)
        checking.check(path, device, functions, model, examples, expected, limit)
