"""`torch_tvm_backend.export`: the way from a model to a checked file."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from ..compat.torch_internals import uncompiled
from ..compiler import plain_pytorch
from ..errors import ExportError
from ..executor.file_format import read_manifest, weights_beside
from ..input_errors import InputError
from ..ir.graph import Graph
from ..lowering.host_scalars import filled
from ..model_files import from_torchscript, load_model
from ..options import Options, parse_options
from ..toolchain.build_job import BuildJob
from ..toolchain.destinations import Destination, parse_destination
from ..toolchain.machine import target_for
from ..toolchain.requirements import require_tvm_cuda
from . import checking, methods, tracing
from .compiling import Compiler
from .functions import make_function, make_variant
from .grid import Grid, axes_of_program, grid_of, grid_with, spelled_out
from .library import write_library
from .reference import Reference
from .regions import Region, divide
from .samples import Sampler
from .snapshots import Snapshot
from .storage import Storage
from .variations import makes_decisions
from .wide_products import WideProducts

log = logging.getLogger(__name__)


class _Source(NamedTuple):
    """One of the user's functions. `grid_for` takes each of its examples, with its number."""

    module: nn.Module
    inputs: Any
    grid_for: Callable[[int, tracing.Example], Grid]


def _converted(model: torch.jit.ScriptModule, inputs: Any) -> nn.Module:
    examples = tracing.examples_in(inputs, model)
    largest = max(examples, key=lambda each: sum(x.numel() for x in tree_leaves(each) if torch.is_tensor(x)))
    return from_torchscript(model, largest.args)


def _module_and_inputs(model: Any, inputs: Any) -> tuple[Any, Any, bool]:
    """And whether the model is an exported program."""
    if isinstance(model, str | os.PathLike):
        if not os.path.isfile(model):
            raise FileNotFoundError(f"there is no file {model}")
        model = load_model(model)
    if isinstance(model, torch.jit.ScriptModule):
        return _converted(model, inputs), inputs, False
    if isinstance(model, ExportedProgram):
        uses_own = inputs is None and model.example_inputs
        return model.module(), tracing.Example(*model.example_inputs) if uses_own else inputs, True
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module, an exported program or a .pt2 file, not {type(model).__name__}")
    return uncompiled(model), inputs, False


def _source(module: nn.Module, inputs: Any, dynamic_shapes: Any, program: nn.Module | None) -> _Source:
    """`program` is an exported program's module, if it is one."""
    given = inputs if isinstance(inputs, list) else [inputs]

    def grid_for(number: int, example: tracing.Example) -> Grid:
        if program is not None and dynamic_shapes is None and given is not inputs:
            return grid_with(module, example, axes_of_program(program))
        return grid_of(module, example, spelled_out(dynamic_shapes, given[number]))

    return _Source(module, inputs, grid_for)


def _sources(model: Any, inputs: Any, dynamic_shapes: Any) -> dict[str, _Source]:
    if not isinstance(model, Mapping):
        module, inputs, is_program = _module_and_inputs(model, inputs)
        return {"main": _source(module, inputs, dynamic_shapes, module if is_program else None)}
    methods.check_arguments(model, inputs, dynamic_shapes)
    found = {}
    for name, each in model.items():
        is_method = methods.owner_of(each) is not each and isinstance(methods.owner_of(each), nn.Module)
        found[name] = (each, inputs[name], False) if is_method else _module_and_inputs(each, inputs[name])
    modules = methods.as_methods({name: function for name, (function, _, _) in found.items()})
    return {
        name: _source(modules[name], own, (dynamic_shapes or {}).get(name), function if is_program else None)
        for name, (function, own, is_program) in found.items()
    }


def _device_of(model: nn.Module, examples: Any) -> torch.device:
    given = filter(torch.is_tensor, tree_leaves(examples))
    devices = {tensor.device for tensor in (*given, *model.parameters())}
    devices = devices or {tensor.device for tensor in model.buffers()} or {torch.get_default_device()}
    if len(devices) != 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        found = " and ".join(sorted(map(str, devices)))
        raise ExportError(f"the model's parameters and inputs must all be on the CPU or on one GPU, and are on {found}")
    return devices.pop()


def _refuse_calls(compiler: Compiler, graphs: Sequence[Graph], where: Sequence[str], hint: str) -> None:
    """`where` has sizes of each graph's, if they vary."""
    if any(getattr(step, "function", None) is filled for graph in graphs for step in graph.steps) and any(where):
        hint += "\nA float that follows from a size that varies, such as its square root, needs Python."
    try:
        compiler.refuse_calls(graphs, hint)
    except ExportError as error:
        refused = []
        for graph, sizes in zip(graphs, where, strict=True):
            try:
                compiler.refuse_calls([graph])
            except ExportError:
                refused.append(sizes)
        if len(refused) == len(graphs) or not refused[0]:
            raise
        raise ExportError(f"{error}\nThat is at some sizes only, such as {refused[0]}.") from None


def _refuse_untraced_state(reference: Reference, divided: Sequence[tuple[Grid, list[Region]]], limit: float) -> None:
    """On the examples, on the path of each trace, and in each function after all the others."""
    refuse = functools.partial(reference.refuse_untraced_state, functools.partial(checking.agree, limit=limit))
    refuse(reference.varied_run)
    for number, (grid, regions) in enumerate(divided):
        for region in {id(each.traced.arguments): each for each in regions}.values():  # a trace's regions share those
            run = functools.partial(reference.resized_run, number, grid, region.points[0])
            if grid.shape:
                refuse(run)
            if any(other.method != grid.method for other, _ in divided):
                refuse(run, reference.example)


def _write(
    path: Path,
    original: Snapshot,
    grids: Sequence[Grid],
    device: torch.device,
    options: Options,
    to: Destination,
    keep_inputs: bool,
) -> None:
    restore = functools.partial(original.restore, parameters=False)  # tracing runs the model's own Python
    restore()
    model = grids[0].model  # each holds all the weights and state
    divided, tables = zip(*(divide(grid, restore) for grid in grids), strict=True)
    traces = [region.traced for regions in divided for region in regions]
    tracing.name_alike(traces)
    state = {each.name: each.value for t in traces for each in t.arguments if each.is_written and not each.is_input}
    values = tree_leaves([node.meta.get("val") for traced in traces for node in traced.module.graph.nodes])
    limit = checking.tolerance(
        list(filter(torch.is_tensor, values)), options.precision, to.is_named and to.target.is_gpu
    )
    mode = WideProducts if to.is_named else contextlib.nullcontext
    reference, decides = Reference(grids, original, traces, state, mode), makes_decisions(traces)
    calls, regions_by_grid = reference.run(reference.example).calls, list(zip(grids, divided, strict=True))
    _refuse_untraced_state(reference, regions_by_grid, limit)
    if device.type == "cuda":
        require_tvm_cuda()
    storage = Storage(model.prefix if isinstance(model, methods.Method) else "")
    functions = []
    kernels: dict[str, BuildJob] = {}
    with plain_pytorch(), torch.cuda.device(device if device.type == "cuda" else -1):
        compiler = Compiler(device, to, options, state)
        graphs = list(map(compiler.lower, traces))
        in_training = any(module.training for module in model.modules() if not isinstance(module, torch.fx.GraphModule))
        hint = "\nThe model is in training mode; call model.eval() first." * in_training
        where = [grid.describe(region.points[0]) for grid, each in regions_by_grid for region in each]
        _refuse_calls(compiler, graphs, where, hint)
        for number, (grid, regions) in enumerate(regions_by_grid):
            examples, variants = [each.example for each in grids if each.method == grid.method], []
            for region in regions:
                log.info("compiling plan %d of %d", len(traces) - len(graphs) + 1, len(traces))
                compiled = compiler.compile(graphs.pop(0), region.traced)
                variants.append(make_variant(region, grid, compiled, storage))
                kernels |= compiled.kernels
            binding = tracing.binding(grid.model, grid.example, examples)
            functions.append(make_function(grid, regions, variants, tables[number], binding, calls[number]))
    sampler = Sampler(reference, storage, limit, keep_inputs=keep_inputs)
    samples = sampler.samples(regions_by_grid, decides) if to.is_named else []
    contents = functions, kernels, compiler.dispatcher.kernels, storage, samples, options
    with plain_pytorch(), torch.cuda.device(device if device.type == "cuda" else -1):
        write_library(path, *contents, to)
    if not to.runs_here:
        if (stand_in := to.stand_in()) is None:
            return
        path = Path(tempfile.mkdtemp(dir=path.parent), path.name)
        write_library(path, *contents, stand_in)
    checking.check(path, device, storage, reference, regions_by_grid, limit, decides)


def not_run(path: Path, manifest: Mapping[str, Any]) -> str:
    """What to tell the user of a file that could not be run here."""
    if manifest.get("ran_at_export", True):
        return ""
    tried = (
        "None of its kernels has run." if manifest["device"] == "cuda" else "A build of it for this CPU matches eager."
    )
    return f"{path} was not run, since it is for another machine. {tried} There, run: torch-tvm check {path.name}"


def export(
    model: nn.Module | ExportedProgram | str | os.PathLike[str] | Mapping[str, Any],
    inputs: Any,
    path: str | os.PathLike[str],
    options: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    target: str | None = None,
    keep_inputs: bool = False,
) -> Path:
    """Writes the model, with its weights, as a TVM module that runs without PyTorch. Returns the file's path.

    `model` is a module, an exported program, or the path of a `.pt2` file. `inputs` is a tensor, a tuple of arguments
    or a dict of keyword arguments, or a list of these with one for each set of shapes. For an exported program, None
    stands for its own example. The model runs on the device that its tensors are on. `options` are the backend's.

    `dynamic_shapes` gives ranges of sizes, as in `torch.export`, each with a maximum. Without it an exported program
    keeps its own ranges, unless `inputs` is a list.

    For several functions that share weights and state, `model` is a dict from their names to such models or to modules'
    methods. `inputs` and `dynamic_shapes` are then dicts by the same names.

    `target` names another machine, as in "x86-64-v3", "aarch64", "sm_75" or "sm_87+aarch64". The model must then be on
    the CPU. The file holds sample calls for `torch-tvm check`, on made-up inputs unless `keep_inputs` is true.
    """
    path = _export(_sources(model, inputs, dynamic_shapes), path, options, target, keep_inputs)
    if target is not None and (notice := not_run(path, read_manifest(path))):
        warnings.warn(notice, stacklevel=2)
    return path


def export_module(
    module: nn.Module,
    inputs: Any,
    path: str | os.PathLike[str],
    options: Mapping[str, Any] | None,
    grid_for: Callable[[int, tracing.Example], Grid],
    target: str | None = None,
    keep_inputs: bool = False,
) -> Path:
    """`grid_for` takes each example, with its number."""
    return _export({"main": _Source(module, inputs, grid_for)}, path, options, target, keep_inputs)


def _grids(sources: Mapping[str, _Source], examples: Mapping[str, list[tracing.Example]]) -> list[Grid]:
    grids = []
    for method, source in sources.items():
        for number, example in enumerate(examples[method]):
            grids.append(grid := source.grid_for(number, example))
            grid.method, grid.name = method, f"{method}_{number}" if number else method
    methods.check_names([grid.name for grid in grids])
    return grids


def _export(
    sources: Mapping[str, _Source],
    path: str | os.PathLike[str],
    options: Mapping[str, Any] | None,
    target: str | None,
    keep_inputs: bool,
) -> Path:
    chosen, path = parse_options(options), Path(path)
    if path.suffix != ".so":
        raise ValueError(f"TVM loads a library only if its name ends in .so, and {path.name!r} does not")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent}")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder")
    if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        raise ExportError("cannot export under autocast; convert the model, or use the option 'precision'")
    if keep_inputs and target is None:
        raise InputError("only a file with a target holds sample inputs; give a target, or do not ask to keep inputs")
    if to := None if target is None else parse_destination(target):
        to.cross_compiler()  # for its error
    folder = tempfile.TemporaryDirectory(prefix=".torch-tvm-", dir=path.parent)
    with folder, torch.inference_mode(False), torch.no_grad():
        examples = {name: tracing.examples_in(each.inputs, each.module) for name, each in sources.items()}
        module, draft = next(iter(sources.values())).module, Path(folder.name, path.name).absolute()
        device, original = _device_of(module, examples), Snapshot(module)
        if to and device.type != "cpu":
            raise ExportError(f"with a target, the model and its inputs must be on the CPU, and they are on {device}")
        try:
            grids = _grids(sources, examples)
            _write(draft, original, grids, device, chosen, to or Destination(target_for(device)), keep_inputs)
        finally:  # the model ends as it began, whatever happens
            original.restore()
        if weights_beside(draft).exists():
            os.replace(weights_beside(draft), weights_beside(path))
        os.replace(draft, path)
    return path
