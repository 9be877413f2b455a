"""Models from the user's own files."""

import functools
import importlib.util
import sys
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from types import ModuleType

import torch
from torch import nn
from torch.export.passes import move_to_device_pass

from torch_tvm_backend.errors import ExportError
from torch_tvm_backend.input_errors import InputError, as_input_error, suggest
from torch_tvm_backend.model_files import load_model
from torch_tvm_backend.tools.models.blueprint import Blueprint, KeywordCall, with_examples


def from_factory(spec: str) -> Blueprint:
    """Call `file.py:factory` or `package.module:factory`, which returns a module, or one and its example inputs."""
    path, _, name = spec.rpartition(":")
    with as_input_error(f"{spec} failed", "it must run with no arguments"):
        functions = {name: value for name, value in vars(_import(path)).items() if callable(value)}
        made = functions[name]() if name in functions else None
    if name not in functions:
        raise InputError(f"{path} has no function {name!r}; {suggest(name, functions, 'name one that it defines')}")
    match made:
        case nn.Module():
            return Blueprint(made.eval())
        case (nn.Module() as module, tuple() | list() as examples):
            return with_examples(module.eval(), tuple(examples))
        case (nn.Module() as module, torch.Tensor() as example):
            return with_examples(module.eval(), (example,))
        case (nn.Module() as module, Mapping() as named):
            return with_examples(KeywordCall(module, list(named)).eval(), tuple(named.values()))
    raise InputError(f"{spec} returned {type(made).__name__}; return an nn.Module, or (module, inputs)")


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _import(source: str) -> ModuleType:
    if source.endswith(".py"):
        return _import_file(Path(source).resolve())
    _search_in(Path.cwd())  # as `python -m` does
    return importlib.import_module(source)


@functools.cache  # a file that registers an op or a backend cannot run twice
def _import_file(path: Path) -> ModuleType:
    _search_in(path.parent)  # as when the file is run as a script, it can import its neighbours
    if packages := list(takewhile(lambda folder: (folder / "__init__.py").exists(), path.parents)):
        root = packages[-1].parent  # relative imports need the module to have its full name
        parts = path.relative_to(root).with_suffix("").parts
        if all(map(str.isidentifier, parts)):
            _search_in(root)
            return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    spec = importlib.util.spec_from_file_location(f"torch_tvm_model_{path.stem.replace('.', '_')}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def from_export(path: str, device: torch.device) -> Blueprint:
    try:
        program = load_model(path, device)
    except ExportError as error:
        raise InputError(str(error)) from error
    if isinstance(program, nn.Module):
        return Blueprint(program.eval())
    args, kwargs = program.example_inputs or ((), {})
    # Module.to would miss the devices that are written into the graph.
    module = move_to_device_pass(program, device).module()
    return with_examples(KeywordCall(module, list(kwargs)) if kwargs else module, (*args, *kwargs.values()))
