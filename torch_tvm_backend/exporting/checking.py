"""Holds the written file to eager, in a process that has neither PyTorch nor TVM's compiler."""

from __future__ import annotations

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ..deviations import relative_error
from ..errors import ExportError
from ..lowering.builder import dtype_name
from ..toolchain.processes import spawn
from .grid import Grid
from .reference import Call, Outcome, Reference, Tensors, Trial
from .regions import Region
from .storage import Storage, bytes_of

_TRIAL = "torch_tvm_backend.executor.trial"
_TIPPED = (
    "\nThe model takes decisions on floats, such as a top-k, and rounding may have tipped one. "
    "If so, try another example, or float32 with torch.backends.cudnn.allow_tf32 = False."
)
_VARIED_TRIALS = 3  # with the example's own, enough for a GPU to run each function in all of its ways
# Of the relative error, by the coarsest type that the model computes in. These catch faults, and not rounding, which
# the check of each kernel has bounded already.
_TOLERANCES = {"float32": 1e-4, "tf32": 0.02, "float16": 0.02, "bfloat16": 0.08, "8 bits": 0.15}
_MISMATCHED_SHARE = 0.02  # of an integer output: rounding may reorder near ties
_ALLOWANCE = 4  # times eager's own error against float64


def tolerance(tensors: Sequence[torch.Tensor], precision: str, on_gpu: bool = False) -> float:
    """`tensors` are all that the graphs take and compute."""
    kinds = {str(tensor.dtype).removeprefix("torch.") for tensor in tensors}
    kinds |= {"fp16": {"float16"}, "bf16": {"bfloat16"}, "fp8": {"8 bits"}}.get(precision, set())
    kinds |= {"tf32" for tensor in tensors if on_gpu or tensor.is_cuda}
    kinds |= {"8 bits" for kind in kinds if kind == "int8" or kind.startswith("float8")}
    return max(limit for kind, limit in _TOLERANCES.items() if kind in kinds or kind == "float32")


def _error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    if ours.shape != theirs.shape:
        return torch.inf
    if not ours.numel():
        return 0
    return relative_error(ours, theirs) if ours.is_floating_point() else float((ours != theirs).double().mean())


def limit_beside(eager: torch.Tensor, exact: torch.Tensor, limit: float) -> float:
    """For an error against `eager`, where `exact` will no longer be at hand."""
    if not eager.is_floating_point():
        return _MISMATCHED_SHARE
    own = _error(eager.double(), exact.double())
    return max(limit, min((_ALLOWANCE + 1) * own, max(_TOLERANCES.values()))) if own < torch.inf else limit


def _tensors(outcome: Outcome) -> Tensors:
    named = []
    for call in outcome.calls:
        named += [(f"{name} of {call.function}", tensor) for name, tensor in call.outputs.items()]
        named += [(f"the input {name} of {call.function}", tensor) for name, tensor in call.inputs.items()]
    named += [(f"the state {name}", tensor) for name, tensor in outcome.state.items()]
    return {where: each.half() if each.is_floating_point() and each.itemsize == 1 else each for where, each in named}


def _differences(
    ours: Outcome, theirs: Outcome, limit: float, exact: Callable[[], Outcome | None] = lambda: None
) -> list[str]:
    """Of a tensor that is written in place, only what changed counts: a cache's new row would be lost in the rest."""
    found, own, before = [], _tensors(ours), _tensors(theirs.before or Outcome([], {}))
    for where, wanted in _tensors(theirs).items():
        got = own.get(where, torch.empty(0))
        part: Any = ...
        if where in before and got.shape == wanted.shape == before[where].shape:
            part = (got != before[where]) | (wanted != before[where])
        error = _error(got[part], wanted[part])
        if error <= (limit if wanted.is_floating_point() else _MISMATCHED_SHARE):
            continue
        truth = _tensors(exact() or theirs)[where][part]  # an ill-conditioned model magnifies eager's rounding too
        if not _error(got[part], truth) <= _ALLOWANCE * _error(wanted[part], truth) < torch.inf:
            found.append(f"{where} is off by {error:.2g}")
    return found


def agree(ours: Outcome, theirs: Outcome, limit: float) -> bool:
    return [call.result for call in ours.calls] == [call.result for call in theirs.calls] and not _differences(
        ours, theirs, limit
    )


@contextlib.contextmanager
def _other_process(path: Path, device: torch.device) -> Iterator[Callable[[Any], Any]]:
    """Gives a function that has `executor/trial.py` run one trial."""

    def ask(request: Any) -> Any:
        with contextlib.suppress(EOFError, ConnectionError):
            connection.send(request)
            return connection.recv()
        status = process.wait()
        log.seek(0)
        reason = log.read().decode(errors="replace")[-2000:]
        raise ExportError(f"the exported module failed in a new process, with status {status}:\n{reason}")

    with tempfile.TemporaryFile() as log:
        process, connection = spawn(_TRIAL, str(path), str(device), stdout=log, stderr=log)
        with process, connection:
            yield ask


def _like(tensor: torch.Tensor, content: Any) -> torch.Tensor:
    return torch.from_numpy(content).view(tensor.dtype).view(tensor.shape).to(tensor.device)


def _run_exported(ask: Callable[[Any], Any], storage: Storage, eager: Outcome, *, from_reset: bool) -> Outcome:
    """The trial that eager has run."""
    start = eager.before
    assert start is not None
    states = {name: start.state[name] for name in storage.states}
    given = [] if from_reset else [bytes_of(each.contiguous()) for each in states.values()]
    requests = []
    for number, (before, call) in enumerate(zip(start.calls, eager.calls, strict=True), eager.first):
        kinds = [(dtype_name(x.dtype), tuple(x.shape)) for x in (*call.inputs.values(), *call.outputs.values())]
        requests.append((number, kinds, list(map(bytes_of, before.inputs.values()))))
    answers, after = ask((given, requests))
    calls = []
    for call, contents in zip(eager.calls, map(iter, answers), strict=True):
        inputs, outputs = (
            {name: _like(each, next(contents)) for name, each in side.items()} for side in (call.inputs, call.outputs)
        )
        calls.append(Call(call.function, call.result, outputs, inputs))
    state = {name: _like(each, content) for (name, each), content in zip(states.items(), after, strict=True)}
    return Outcome(calls, start.state | state, first=eager.first)


def check(
    path: Path,
    device: torch.device,
    storage: Storage,
    reference: Reference,
    divided: Sequence[tuple[Grid, Sequence[Region]]],
    limit: float,
    makes_decisions: bool,
) -> None:
    """On the examples, then on other inputs and other state, and then at three points of each region of sizes.

    Where a model `makes_decisions`, rounding may tip one, so one of each three later trials may differ.
    """

    def difference(trial: Trial, eager: Outcome, *, from_reset: bool = False) -> str | None:
        if [call.result for call in eager.calls] != results[eager.first : eager.first + len(eager.calls)]:
            return "what it returns beside tensors is not what it does for the example"
        exact = functools.cache(functools.partial(reference.run_in_float64, trial))
        ours = _run_exported(ask, storage, eager, from_reset=from_reset)
        return next(iter(_differences(ours, eager, limit, exact)), None)

    def refuse(found: Iterable[tuple[str | None, str]], excuses: int) -> None:
        for what, when in itertools.islice((pair for pair in found if pair[0]), excuses, None):
            raise ExportError(f"the exported module differs from eager: {what}{when}{_TIPPED * makes_decisions}")

    with _other_process(path, device) as ask:
        first, when = reference.run(reference.example), ", on other inputs and state than the example's"
        results = [call.result for call in first.calls]
        refuse([(difference(reference.example, first, from_reset=True), "")], 0)
        refuse(((difference(*reference.varied_run()), when) for _ in range(_VARIED_TRIALS)), makes_decisions)
        for number, (grid, regions) in enumerate(divided):
            for region in regions if grid.shape else ():
                points = region.points if makes_decisions else dict.fromkeys(region.points)
                runs = ((reference.resized_run(number, grid, each), grid.describe(each)) for each in points)
                refuse(((difference(*run), f", at {where}") for run, where in runs), makes_decisions)
