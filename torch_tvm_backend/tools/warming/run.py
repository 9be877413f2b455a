"""A warm-up: compile once with heuristics to learn the model's fused ops, then search until the budget ends."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch

from ...compat.dynamo import TorchRuntimeError, remove_from_cache
from ...compiler import Compilation, observe
from ...dispatch.search import cluster
from ...dispatch.search.budget import Search, setup_for
from ...dispatch.task import Findings, Task
from ...frontend.backend import compile_graph
from ...input_errors import InputError, summarize
from ...options import Options, parse_options
from ...runtime.program import Program
from ...toolchain.builds import kernel_store
from ..durations import parse_duration
from ..models import load
from ..models.blueprint import KeywordCall, split_inputs, tensors_in
from ..models.traffic import Traffic, axes_of_dynamic_shapes, marked
from ..progress import progress_line
from .report import Report

Call = tuple[Callable[..., Any], tuple[Any, ...] | Traffic]
_MAX_TRIED = 2**15  # sizes in a model's ranges
_MAX_RUNS = 2**8  # of a model with several graphs, which has to run to reach them
_RESERVE = 0.02  # of the budget, for stopping the workers and building the winners


def _with_varying_axes(calls: Sequence[tuple[Callable[..., Any], tuple[Any, ...]]]) -> list[Call]:
    """The calls as a dynamic graph would meet them, if they differ in their sizes."""
    shapes = [[tensor.shape for tensor in tensors_in(arguments)] for _, arguments in calls]
    if len({tuple(map(len, each)) for each in shapes}) > 1:
        return []
    axes = [
        [d for d, sizes in enumerate(zip(*each, strict=True)) if len(set(sizes)) > 1]
        for each in zip(*shapes, strict=True)
    ]
    return [(model, marked(arguments, axes)) for model, arguments in calls if any(axes)]


class _HasProgram(Exception):
    """Ends a call whose only purpose was to have its program compiled."""


def _cover(run: Callable[..., Any], traffic: Traffic, seen: list[Compilation], deadline: float) -> bool:
    """Has every size in the ranges compiled. Only Dynamo's guards know which sizes share a graph, so each is tried.

    A model with a single graph need not run for that. False if the time was too short.
    """
    thread, original, choices = threading.get_ident(), Program.__call__, traffic.drawn(_MAX_TRIED)
    programs: list[Program] = []  # of the last call

    def call(program: Program, *args: Any, **more: Any) -> Any:
        if threading.get_ident() == thread:
            if may_stop and len(seen) == known:
                raise _HasProgram
            programs.append(program)
        return original(program, *args, **more)

    may_stop, runs = False, 0
    with mock.patch.object(Program, "__call__", call):
        for number, choice in enumerate([traffic.typical, *traffic.corners, *choices]):
            if number and time.monotonic() > deadline:
                return False
            known, programs = len(seen), []
            with contextlib.suppress(_HasProgram):
                run(*traffic[choice])
                may_stop, runs = len(programs) == 1 and (may_stop or not number), runs + 1
            if runs > _MAX_RUNS:
                break
    return True


def _compile(call: Call, options: Options, deadline: float) -> tuple[list[Compilation], bool]:
    """What the call compiles to, and whether that is all."""
    (model, inputs), settings = call, {**vars(options), "verify": False, "cache_only": False, "background": False}

    def forward(*args: Any) -> Any:  # Dynamo files what it compiles under this function, and not under the user's
        return model(*args)

    try:
        with observe() as seen, torch.no_grad(), torch._dynamo.config.patch(recompile_limit=256):
            run = torch.compile(forward, backend=partial(compile_graph, options=settings), dynamic=False)
            if isinstance(inputs, Traffic):
                return seen, _cover(run, inputs, seen, deadline)
            run(*inputs)
            return seen, True
    except TorchRuntimeError as error:
        cause = summarize(error.__cause__ or error.__context__ or error)
        raise InputError(f"the model fails on these inputs ({cause}); check their shapes, dtype and device") from error
    finally:
        remove_from_cache(forward)


def _report(search: Search, start: float, complete: bool) -> Report:
    efforts = [state.findings.effort for state in search.states]
    failures = tuple(
        f"a {trial.family} candidate for {task.step.summary()}: {trial.error.splitlines()[0]}"
        for task, trial in search.failures
    )
    progress = len(efforts), efforts.count("full"), search.trials, time.monotonic() - start
    return Report(*progress, *search.microseconds(), failures, complete)


def warm(
    calls: Iterable[Call],
    options: Options,
    start: float,
    seconds: float,
    *,
    ray: str | None,
    progress: bool,
    unsearched: Iterable[Call] = (),
) -> Report:
    """The `unsearched` calls get what a first call would give them, while half of the time is left."""
    deadline, complete = start + seconds * (1 - _RESERVE), True
    with contextlib.ExitStack() as stack:
        if ray is not None:
            stack.enter_context(cluster.connected(ray))
        show = stack.enter_context(progress_line(start + seconds, wanted=progress))
        found: list[tuple[torch.device, Task, Findings]] = []
        for number, call in enumerate(calls):
            if number and time.monotonic() > deadline:
                complete = False
                break
            show("compiling")
            seen, complete = _compile(call, replace(options, tune="off"), deadline)
            found += [(each.program.main.device, c.task, c.findings) for each in seen for c in each.choices if c.task]
        for call in unsearched:
            if time.monotonic() < start + seconds / 2:
                _compile(call, replace(options, tune="off" if options.tune == "off" else "quick"), deadline)
        if not found:
            raise InputError("the model has no op that this backend compiles; torch-tvm explain MODEL says why")
        device = max((device for device, _, _ in found), key=lambda device: device.type == "cuda")
        counts = Counter(task.op for where, task, _ in found if where == device)
        latest = {task.op: (task, findings) for where, task, findings in found if where == device}
        known = {replace(task, count=counts[op]): findings for op, (task, findings) in latest.items()}
        setup = setup_for(device, next(iter(known)).target, options.cache_dir)
        search = Search(known, setup, freeze=options.freeze)

        def tick() -> None:
            left, gain = max(0, deadline - time.monotonic()), _report(search, start, complete).speedup
            show(f"{left:.0f} s left  {gain:.2f}x so far  {search.trials} trials  {search.activity}")

        search.run(deadline=deadline, workers=() if ray is None else cluster.workers(setup), tick=tick)
        winners = (c for s in search.states for c in s.task.candidates((t.family, t.config) for t in s.ranked()[:1]))
        steps, kernels = [s for winner in winners for s in winner.steps], kernel_store(setup.cache_dir, setup.target)
        kernels.request(steps, more_to_come=True)  # another host may have built them
        kernels.wait(steps)
    return _report(search, start, complete)


def warmup(
    model: Callable[..., Any] | str,
    inputs: Any = None,
    *,
    dynamic_shapes: Any = None,
    budget: str | float = "5m",
    options: Mapping[str, Any] | None = None,
    ray: str | None = None,
    progress: bool = True,
    **keywords: Any,
) -> Report:
    """Search for the model's fastest kernels, and keep them in the cache for `torch.compile(backend="tvm")`.

    `model` is a module, a function, or a MODEL as the command line takes it, such as "torchvision:resnet18".
    `inputs` is a tensor, a tuple of arguments or a mapping of them by name, or a list of these for several shapes.
    Further keywords are inputs too. `dynamic_shapes` gives ranges of sizes, as in `torch.export`, each with a maximum.
    `budget` is seconds, or text such as "90s" or "5m". `options` are those that you will give to `torch.compile`.
    `ray` is the address of a Ray cluster to spread the work over.
    """
    start, seconds, chosen = time.monotonic(), parse_duration(budget), parse_options(options)
    if isinstance(model, str):
        loaded = load(model)
        model, inputs = loaded.module, loaded.inputs if inputs is None else inputs
    inputs = () if inputs is None and keywords else inputs
    if not callable(model) or inputs is None or (isinstance(inputs, list) and not inputs):
        raise InputError("warmup needs a module or a function and its inputs, as in warmup(model, (x,))")
    calls = []
    for each in inputs if isinstance(inputs, list) else [inputs]:
        positional, named = split_inputs(model, each if isinstance(each, tuple) else (each,), keywords)
        calls.append((KeywordCall(model, list(named)) if named else model, (*positional, *named.values())))
    if dynamic_shapes is None:
        return warm(calls, chosen, start, seconds, ray=ray, progress=progress, unsearched=_with_varying_axes(calls))
    ranged = [(call, Traffic(args, axes_of_dynamic_shapes(call, args, dynamic_shapes))) for call, args in calls]
    return warm(ranged, chosen, start, seconds, ray=ray, progress=progress)
