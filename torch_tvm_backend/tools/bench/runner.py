"""Schedules a benchmark: models compile side by side, each in a worker process, and are timed alone."""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from statistics import fmean, median, quantiles
from typing import Any

from torch_tvm_backend.tools.bench.contenders import Contender
from torch_tvm_backend.tools.bench.ranking import rank_contenders
from torch_tvm_backend.tools.bench.results import ContenderResult, Method, ModelResult, Results
from torch_tvm_backend.tools.bench.worker import StepFailed, Worker
from torch_tvm_backend.tools.models.specs import ModelRequest

_CACHE_VARIABLES = ("TORCH_TVM_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@dataclass(frozen=True)
class BenchSettings:
    contenders: list[Contender]
    method: Method
    timeout_s: float
    profile: bool = False
    cold_start: bool = False


class ModelRun:
    """One model's worker and results. A contender that crashes the worker is dropped; the rest go on in a new one."""

    def __init__(self, request: ModelRequest, settings: BenchSettings) -> None:
        self._request, self._settings = request, settings
        self._worker: Worker | None = None
        self._cancelled = False
        self._scores = {
            each.name: ContenderResult(each.name, each.backend, each.options) for each in settings.contenders
        }
        self._replayed: list[tuple[str, Contender]] = []  # the steps that bring a new worker to where this one is
        self.result = ModelResult(request.name, request.spec, contenders=list(self._scores.values()))
        self.environment: dict[str, str] = {}

    def start(self) -> None:
        """Raises InputError for a mistake that would spoil every model; this model's own go in its result."""
        try:
            self._load()
            self.result.reference = self._run("compute_reference")
        except StepFailed as error:
            self.result.failure, self.result.contenders = str(error), []

    def measure(self, step: str, contender: Contender) -> None:
        self._scores[contender.name].update(**self._attempt(step, contender) or {})
        if step in ("first_call", "warm_up"):
            self._replayed.append((step, contender))

    def time(self) -> None:
        contenders = self._settings.contenders
        for contender in contenders if self._request.has_ranges else ():
            self.measure("meet_sizes", contender)
        rounds: dict[str, list[list[tuple[float, float]]]] = defaultdict(list)
        # The extra round comes first, and brings an idle device back up to speed.
        for index in range(self._settings.method.rounds + 1):
            first = index % len(contenders)
            for contender in contenders[first:] + contenders[:first]:
                if (times := self._attempt("time_round", contender)) and index > 0:
                    rounds[contender.name].append(times)
        for score in filter(self._is_running, self.result.contenders):
            own = rounds[score.name]
            score.round_ms = [round(fmean(wall for wall, _ in times), 6) for times in own]
            score.host_ms = median(fmean(host for _, host in times) for times in own)
            if self._request.has_ranges:
                score.p99_ms = quantiles((wall for times in own for wall, _ in times), n=100, method="inclusive")[-1]
        rank_contenders(self.result)

    def start_profiler(self) -> None:
        with contextlib.suppress(StepFailed):  # `profile` then fails too, and says why
            self._run("start_profiler")

    def profile(self) -> None:
        for score in filter(self._is_running, self.result.contenders):
            try:
                score.kernel_us = self._run("profile", score.name)
            except StepFailed as error:
                score.notes.append(f"no profile: {error}")

    def time_fresh_starts(self, contender: Contender) -> None:
        """First calls in two new processes: one on empty caches, and one on what the first left in them."""
        if not self._is_running(score := self._scores[contender.name]):
            return
        options = {name: value for name, value in contender.options.items() if name != "cache_dir"}
        with tempfile.TemporaryDirectory(prefix="torch-tvm-bench-", ignore_cleanup_errors=True) as folder:
            try:
                for field in ("cold_first_call_s", "warm_first_call_s"):
                    self._load({variable: f"{folder}/{variable.lower()}" for variable in _CACHE_VARIABLES})
                    setattr(score, field, self._run("first_call", replace(contender, options=options))["first_call_s"])
            except StepFailed as error:
                score.notes.append(f"no first call in a new process: {error}")
            self.close()

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()

    def cancel(self) -> None:
        """May be called from another thread than the one that is running a step."""
        self._cancelled = True
        if self._worker is not None:
            self._worker.kill()

    def _load(self, variables: Mapping[str, str] | None = None) -> None:
        self.close()
        if self._cancelled:
            raise StepFailed("cancelled")
        self._worker = Worker(self._settings.timeout_s, variables)
        self.environment, self.result.shapes, self.result.dtype = self._run(
            "load", self._request, self._settings.method
        )
        # The model's own file may be what registers a backend.
        self._run("check_contenders", self._settings.contenders)

    def _run(self, step: str, *arguments: object) -> Any:
        assert self._worker is not None
        return self._worker.run(step, *arguments)

    def _is_running(self, score: ContenderResult) -> bool:
        return not self.result.failure and score.status != "crashed"

    def _attempt(self, step: str, contender: Contender) -> Any:
        """Run one of a contender's steps. Returns None if it has crashed, now or earlier."""
        if not self._is_running(score := self._scores[contender.name]):
            return None
        try:
            return self._run(step, contender)
        except StepFailed as error:
            score.update(status="crashed", notes=[str(error)])
            if error.worker_lost:
                self.start()
                for earlier in self._replayed:
                    self._attempt(*earlier)
            return None


def run_benchmark(
    requests: Sequence[ModelRequest],
    settings: BenchSettings,
    announce: Callable[[str], None],
    save: Callable[[Results], None],
) -> Results:
    """`save` gets the results whenever they grow, so that a run that is killed keeps what it had."""
    results, jobs = Results(settings.method), settings.method.jobs

    def together(activity: str, step: Callable[..., None], *arguments: object) -> None:
        announce(f"{runs[0].result.name if len(runs) == 1 else f'{len(runs)} models'}: {activity}")
        list(pool.map(lambda run: step(run, *arguments), runs))

    for first in range(0, len(requests), jobs):
        runs = [ModelRun(request, settings) for request in requests[first : first + jobs]]
        with ThreadPoolExecutor(len(runs)) as pool, contextlib.ExitStack() as on_exit:
            for run in runs:
                on_exit.callback(run.cancel)
            together("loading", ModelRun.start)
            for contender in settings.contenders:
                # Apart, because a first call may time kernels, and another model's warm-up would disturb that.
                together(f"first call of {contender.name}", ModelRun.measure, "first_call", contender)
                together(f"warming up {contender.name}", ModelRun.measure, "warm_up", contender)
            for contender in settings.contenders:  # once all have compiled, to catch one that corrupts another
                together(f"checking {contender.name}", ModelRun.measure, "check", contender)

            for run in runs:
                announce(f"{run.result.name}: timing")
                run.time()
                results.environment = results.environment or run.environment
                results.models.append(run.result)
                save(results)

            if settings.profile:
                together("starting the profiler", ModelRun.start_profiler)
                for run in runs:
                    announce(f"{run.result.name}: profiling")
                    run.profile()
                    save(results)

            # Only now, because a process that is letting go of the GPU would disturb the one being timed.
            together("finishing", ModelRun.close)
            for contender in settings.contenders if settings.cold_start else ():
                together(f"cold and warm start of {contender.name}", ModelRun.time_fresh_starts, contender)
                save(results)
    return results
