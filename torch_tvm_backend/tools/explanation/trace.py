"""Compiles a model afresh, and watches one call of it from outside, so that ordinary calls pay nothing for that."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from ... import errors
from ...compat.dynamo import graph_break_reasons, shape_env
from ...compat.shape_env import env_of, guards_on, name_of, pinned_in_tracing
from ...compiler import Compilation, observe
from ...hook import tvm_backend
from ...ir.size import Size, evaluate, highest, lowest
from ...ir.size import gcd as known_factor
from ...lowering import SIZES
from ...runtime.program import Program
from .call_times import Span, timed

_WARM_UP_CALLS = 3  # a CUDA graph is captured on the second


@dataclass
class GraphRun:
    """A program that the call runs, with the arguments of its first run."""

    compilation: Compilation
    args: list[Any]
    sizes: tuple[int, ...]
    calls: int = 0

    @property
    def device(self) -> torch.device:
        return self.compilation.program.main.device

    @property
    def symbol_values(self) -> dict[Any, int]:
        return dict(zip(self.compilation.graph.symbols, self.sizes, strict=True))


class _Recorded(list[Any]):
    """A copy of the arguments, out of which a run may take the donated ones."""


class Trace:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = {**options, "background": False}
        self._envs: list[Any] = []
        self.graph_spans: list[Span] = []  # when the host was in a graph, which is what the backend gave Dynamo

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            self._envs.append(shape_env())
            return timed(tvm_backend(module, inputs, options=self._options), self.graph_spans)

        return torch.compile(function, backend=backend, dynamic=False)

    def record(self, call: Callable[[], object]) -> tuple[list[GraphRun], list[str]]:
        """Returns what a warm call runs, and the backend's warnings."""
        runs: dict[Program, GraphRun] = {}

        def recorded(program: Program, args: Sequence[Any], sizes: tuple[int, ...] = ()) -> list[Any]:
            if not isinstance(args, _Recorded):  # it calls itself to change device
                for compilation in (each for each in compilations if each.program is program):
                    runs.setdefault(program, GraphRun(compilation, list(args), sizes)).calls += 1
            return original(program, _Recorded(args), sizes)

        errors.forget_warnings()
        original = Program.__call__
        with observe() as compilations, errors.fallback_warnings() as warnings:
            for _ in range(_WARM_UP_CALLS):
                call()
            with mock.patch.object(Program, "__call__", recorded):
                call()
        return list(runs.values()), warnings

    def describe_sizes(self, runs: Sequence[GraphRun]) -> Iterator[str]:
        """Which source line pinned a size, and which range serves each of the others."""
        for env in self._envs:
            for each, value, where in pinned_in_tracing(env):
                yield f"{name_of(each, env)} is pinned to {value} by {where}"
        for run in runs:
            env = env_of(run.compilation.module)
            for each, size in run.compilation.module.meta.get(SIZES, {}).items():
                name = name_of(each, env)
                if isinstance(size, Size):
                    step = known_factor(size - lowest(size))
                    span = f"{lowest(size)}..{highest(size)}{f'/{step}' if step > 1 else ''}"
                    yield f"{name} = {evaluate(size, run.symbol_values)} is served by the range {span}"
                else:
                    causes = guards_on(each, env) if abs(size) > 1 else []
                    yield "; ".join([f"{name} = {size} has a plan of its own", *causes[:2]])


def graph_breaks() -> list[str]:
    places = []
    for each in graph_break_reasons():
        where = f" at {each.user_stack[-1].filename}:{each.user_stack[-1].lineno}" if each.user_stack else ""
        reason = each.reason.strip().partition("\n")[0]
        places.append(("a branch on a tensor's value" if reason.startswith("generic_jump") else reason) + where)
    return list(dict.fromkeys(places))
