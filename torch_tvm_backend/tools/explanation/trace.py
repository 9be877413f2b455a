"""Compiles a model afresh, and watches what one call of it runs."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from ... import errors
from ...compat.dynamo import graph_break_reasons, shape_env
from ...compiler import Compilation, observe
from ...hook import tvm_backend
from ...runtime.program import Program
from .sizes import pinned_by_dynamo, recording_modules, served_by
from .timeline import Stopwatch

_WARM_UP_CALLS = 3  # a CUDA graph is captured on the second
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class GraphRun:
    compilation: Compilation
    args: list[Any]
    sizes: tuple[int, ...]
    calls: int

    @property
    def on_gpu(self) -> bool:
        return self.compilation.program.main.device.type == "cuda"


@dataclass(frozen=True)
class Trace:
    call: Callable[[], object]
    stopwatch: Stopwatch
    runs: list[GraphRun]
    graph_breaks: list[str]
    warnings: list[str]
    sizes: list[str]


@contextlib.contextmanager
def traced(prepare: Callable[[Compiler], Callable[[], object]], options: Mapping[str, Any]) -> Iterator[Trace]:
    """`prepare` compiles what it needs with the function that it is given, and returns the call to explain."""
    torch.compiler.reset()  # what Dynamo has cached would not be compiled again, and so not be observed
    errors.forget_warnings()
    stopwatch, envs = Stopwatch(), []

    def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        envs.append(shape_env())
        return stopwatch.watching_graph(tvm_backend(module, inputs, options={**options, "background": False}))

    call = prepare(lambda function: torch.compile(function, backend=backend, dynamic=False))
    try:
        with observe() as compilations, recording_modules() as modules, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", errors.FallbackWarning)
            for _ in range(_WARM_UP_CALLS):
                call()
            with _recording_calls() as calls:
                call()
        runs = [GraphRun(c, *made[0], len(made)) for c in compilations if (made := calls.get(c.program))]
        ours = [" ".join(str(w.message).split()) for w in caught if issubclass(w.category, errors.FallbackWarning)]
        sizes = [line for env in envs for line in pinned_by_dynamo(env)]
        programs = ((run.compilation.program, run.sizes) for run in runs)
        sizes += [line for program, values in programs for line in served_by(program, modules[program], values)]
        yield Trace(call, stopwatch, runs, _graph_breaks(), ours, list(dict.fromkeys(sizes)))
    finally:
        torch.compiler.reset()


class _Recorded(list[Any]):
    """A copy of the arguments, out of which a run may take the donated ones."""


@contextlib.contextmanager
def _recording_calls() -> Iterator[dict[Program, list[tuple[list[Any], tuple[int, ...]]]]]:
    """Done from outside, so that ordinary calls pay nothing for it."""
    calls: dict[Program, list[tuple[list[Any], tuple[int, ...]]]] = {}
    original = Program.__call__

    def recorded(self: Program, args: Sequence[Any], sizes: tuple[int, ...] = ()) -> list[Any]:
        if not isinstance(args, _Recorded):  # it calls itself to change device
            calls.setdefault(self, []).append((list(args), sizes))
        return original(self, _Recorded(args), sizes)

    with mock.patch.object(Program, "__call__", recorded):
        yield calls


def _graph_breaks() -> list[str]:
    places = []
    for each in graph_break_reasons():
        where = f" at {each.user_stack[-1].filename}:{each.user_stack[-1].lineno}" if each.user_stack else ""
        reason = each.reason.strip().partition("\n")[0]
        places.append(("a branch on a tensor's value" if reason.startswith("generic_jump") else reason) + where)
    return list(dict.fromkeys(places))
