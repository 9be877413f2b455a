"""A warm-up: compile once with heuristics to learn the model's fused ops, then search until the budget ends."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ...compat.dynamo import TorchRuntimeError, remove_from_cache
from ...frontend.backend import compile_graph
from ...input_errors import InputError
from ...input_errors import summarize as summarize_error
from ...options import Options, parse_options
from ...toolchain.requirements import import_tvm
from .bar import progress_bar
from .report import Report

if TYPE_CHECKING:  # TVM is imported only after its version has been checked
    from ...dispatch.search.budget import Search
    from ...dispatch.task import Findings, Task

Call = tuple[Callable[..., Any], tuple[Any, ...]]
_RESERVE = 0.02  # of the budget, for stopping the workers and building the winners


def checked_options(options: Mapping[str, Any] | None) -> Options:
    try:
        return parse_options(options)
    except ValueError as error:
        raise InputError(str(error)) from None


def _tasks_in(call: Call, options: Options) -> list[tuple[torch.device, Task, Findings]]:
    from ...compiler import observe

    (model, arguments), settings = call, {**vars(options), "tune": "off", "verify": False, "cache_only": False}

    def forward(*args: Any) -> Any:  # Dynamo files what it compiles under this function, and not under the user's
        return model(*args)

    def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        return compile_graph(module, inputs, options=settings)

    try:
        with observe() as seen, torch.no_grad(), torch._dynamo.config.patch(recompile_limit=256):
            torch.compile(forward, backend=backend, dynamic=False)(*arguments)
    except TorchRuntimeError as error:
        cause = summarize_error(error.__cause__ or error.__context__ or error)
        raise InputError(f"the model fails on these inputs ({cause}); check their shapes, dtype and device") from error
    finally:
        remove_from_cache(forward)
    return [(each.program.main.device, c.task, c.findings) for each in seen for c in each.choices if c.task]


def _report(search: Search, start: float, complete: bool) -> Report:
    efforts = [state.findings.effort for state in search.states]
    failures = tuple(
        f"a {trial.family} candidate for {task.step.summary()}: {trial.error.splitlines()[0]}"
        for task, trial in search.failures
    )
    progress = len(efforts), efforts.count("full"), search.trials, time.monotonic() - start
    return Report(*progress, *search.microseconds(), failures, complete)


def warm(
    calls: Iterable[Call], options: Options, start: float, seconds: float, *, ray: str | None, progress: bool
) -> Report:
    import_tvm()
    from ...dispatch.search import cluster
    from ...dispatch.search.budget import Search, setup_for
    from ...toolchain.builds import kernel_store

    deadline, complete = start + seconds * (1 - _RESERVE), True
    with contextlib.ExitStack() as stack:
        if ray is not None:
            stack.enter_context(cluster.connected(ray))
        show = stack.enter_context(progress_bar(start, seconds, wanted=progress))
        found: list[tuple[torch.device, Task, Findings]] = []
        for number, call in enumerate(calls):
            if number and time.monotonic() > deadline:
                complete = False
                break
            show("compiling")
            found += _tasks_in(call, options)
        if not found:
            raise InputError("the model has no op that this backend compiles; torch-tvm explain MODEL says why")
        device = max((device for device, _, _ in found), key=lambda device: device.type == "cuda")
        counts = Counter(task.op for where, task, _ in found if where == device)
        latest = {task.op: (task, findings) for where, task, findings in found if where == device}
        known = {replace(task, count=counts[op]): findings for op, (task, findings) in latest.items()}
        setup = setup_for(device, next(iter(known)).target, options.cache_dir)
        search = Search(known, setup, freeze=options.freeze)

        def tick() -> None:
            show(f"{_report(search, start, complete).speedup:.2f}x so far  {search.trials} trials  {search.activity}")

        search.run(deadline=deadline, workers=() if ray is None else cluster.workers(setup), tick=tick)
        winners = (c for s in search.states for c in s.task.candidates((t.family, t.config) for t in s.ranked()[:1]))
        steps, kernels = [s for winner in winners for s in winner.steps], kernel_store(setup.cache_dir, setup.target)
        kernels.request(steps, more_to_come=True)  # another host may have built them
        kernels.wait(steps)
    return _report(search, start, complete)
