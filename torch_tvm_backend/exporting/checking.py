"""Holds the written file to eager, in a process that has neither PyTorch nor TVM's compiler."""

from __future__ import annotations

import contextlib
import copy
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import ExportError
from ..executor.trees import Tree
from .functions import Function
from .storage import bytes_of
from .tracing import Example, flatten

Result = tuple[Tree, dict[str, torch.Tensor]]
# Of the relative error, by the coarsest type that the model computes in. These catch faults, and not rounding, which
# the check of each kernel has bounded already.
_TOLERANCES = {"float32": 1e-4, "tf32": 0.02, "float16": 0.02, "bfloat16": 0.08, "8 bits": 0.15}
_MISMATCHED_SHARE = 0.02  # of an integer output: rounding may reorder near ties
_ALLOWANCE = 4  # times eager's own error against float64


def _attributes(model: nn.Module) -> dict[str, Any]:
    """The tensors and numbers that are neither parameters nor buffers."""
    pairs = (
        (f"{path}.{name}", value) for path, module in model.named_modules() for name, value in vars(module).items()
    )
    return {name.lstrip("."): value for name, value in pairs if isinstance(value, torch.Tensor | int | float)}


def _same(a: Any, b: Any) -> bool:
    if torch.is_tensor(a) and torch.is_tensor(b):
        return a is b or torch.equal(a, b)
    return a is b or (type(a) is type(b) and a == b)


def _changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [name for name, value in after.items() if not _same(before.get(name), value)]


@contextlib.contextmanager
def _restored(model: nn.Module, state: Sequence[torch.Tensor]) -> Iterator[None]:
    values = [tensor.clone() for tensor in state]
    tables = [(table, dict(table)) for module in model.modules() for table in (vars(module), module._buffers)]
    try:
        yield
    finally:
        for tensor, value in zip(state, values, strict=True):
            tensor.copy_(value)
        for table, content in tables:
            table.clear()
            table.update(content)


def eager_results(model: nn.Module, examples: Sequence[Example], state: Sequence[torch.Tensor]) -> list[Result]:
    """Of the examples in turn, each on the state that the one before left. The model ends as it began."""

    def call(example: Example) -> Result:
        tree, tensors = flatten(model(*example.args, **example.kwargs), "output")
        return tree, {name: tensor.clone() for name, tensor in tensors.items()}

    with _restored(model, state):
        before, results = _attributes(model), [call(example.copy()) for example in examples]
        if _changed(before, after := _attributes(model)):  # a table that is filled once does no harm
            call(examples[-1].copy())
            if names := ", ".join(_changed(after, _attributes(model))):
                raise ExportError(f"cannot export the model, because each call changes {names}; keep state in buffers")
    return results


def tolerance(tensors: Sequence[torch.Tensor], precision: str) -> float:
    """`tensors` are all that the graphs take and compute."""
    kinds = {str(tensor.dtype).removeprefix("torch.") for tensor in tensors}
    kinds |= {"fp16": {"float16"}, "bf16": {"bfloat16"}, "fp8": {"8 bits"}}.get(precision, set())
    kinds |= {"tf32" for tensor in tensors if tensor.is_cuda}
    kinds |= {"8 bits" for kind in kinds if kind == "int8" or kind.startswith("float8")}
    return max(limit for kind, limit in _TOLERANCES.items() if kind in kinds or kind == "float32")


def _error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    if not ours.is_floating_point():
        return float((ours != theirs).double().mean())
    ours, theirs = ours.double(), theirs.double()
    distance = (ours - theirs).masked_fill((ours == theirs) | (ours.isnan() & theirs.isnan()), 0).norm()
    return float((distance / (theirs.nan_to_num(0, 0, 0).norm() or 1)).nan_to_num(torch.inf, torch.inf))


def _in_float64(model: nn.Module, examples: Sequence[Example]) -> list[Result] | None:
    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.double() if tensor.is_floating_point() else tensor

    wide = [Example(*tree_map_only(torch.Tensor, widen, (each.args, each.kwargs))) for each in examples]
    try:
        return eager_results(copy.deepcopy(model).double(), wide, [])
    except Exception:  # eager's own results then decide
        return None


def _run_elsewhere(path: Path, device: torch.device, calls: list[list[object]]) -> list[list[list[bytes]]]:
    search_path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
    done = subprocess.run(
        [sys.executable, "-m", "torch_tvm_backend.executor.trial", str(path), str(device.index or 0)],
        input=pickle.dumps(calls),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": search_path},
    )
    if done.returncode:
        reason = done.stderr.decode(errors="replace")[-2000:]
        raise ExportError(f"the exported module failed in a new process, with status {done.returncode}:\n{reason}")
    return pickle.loads(done.stdout)


def check(
    path: Path,
    device: torch.device,
    functions: Sequence[Function],
    model: nn.Module,
    examples: Sequence[Example],
    expected: Sequence[Result],
    limit: float,
) -> None:
    calls = []
    for example in examples:
        tensors = filter(torch.is_tensor, tree_leaves((example.args, example.kwargs)))
        calls.append(list(map(bytes_of, tensors)))
    exact = None
    for results in _run_elsewhere(path, device, calls):
        for number, (outputs, (_, wanted)) in enumerate(zip(results, expected, strict=True)):
            for content, (name, theirs) in zip(outputs, wanted.items(), strict=True):
                ours = torch.frombuffer(bytearray(content), dtype=theirs.dtype).view(theirs.shape).to(theirs.device)
                error = _error(ours, theirs)
                if error <= (limit if ours.is_floating_point() else _MISMATCHED_SHARE):
                    continue
                exact = exact or _in_float64(model, examples)  # an ill-conditioned model magnifies eager's rounding too
                truth = exact[number][1][name] if exact else theirs
                if not _error(ours, truth) <= _ALLOWANCE * _error(theirs, truth) < torch.inf:
                    where = f"{name} of {functions[number].name}"
                    raise ExportError(f"the exported module differs from eager: {where} is off by {error:.2g}")
