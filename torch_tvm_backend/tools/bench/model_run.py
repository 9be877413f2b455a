"""Benchmarks one model: asks its worker for each step, and collects the results."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean, median, quantiles
from typing import Any

from torch_tvm_backend.input_errors import InputError
from torch_tvm_backend.tools.bench.contenders import Contender
from torch_tvm_backend.tools.bench.ranking import rank_contenders
from torch_tvm_backend.tools.bench.results import ContenderResult, Method, ModelResult
from torch_tvm_backend.tools.bench.worker import StepFailed, Worker
from torch_tvm_backend.tools.models.specs import ModelRequest

_SIGHTS = 3
_CACHE_VARIABLES = ("TORCH_TVM_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@dataclass(frozen=True)
class BenchSettings:
    contenders: list[Contender]
    method: Method
    timeout_s: float
    profile: bool = False
    cold_start: bool = False


class ModelRun:
    """A contender that crashes the worker is dropped, and the rest carry on in a new worker."""

    def __init__(self, request: ModelRequest, settings: BenchSettings) -> None:
        self._request = request
        self._settings = settings
        self._worker: Worker | None = None
        self._cancelled = False
        self._scores = {
            entry.name: ContenderResult(entry.name, entry.backend, entry.options) for entry in settings.contenders
        }
        self._warmed_up: list[Contender] = []
        self.result = ModelResult(request.name, request.spec)
        self.environment: dict[str, str] = {}

    def start(self) -> None:
        """Raises InputError for a mistake that would spoil every model; this model's own go in its result."""
        try:
            if self._load():
                self.result.reference = self._run("compute_reference")
        except StepFailed as error:
            self.result.failure = str(error)
        if self.result.failure is None:
            self.result.contenders = list(self._scores.values())

    def first_call(self, contender: Contender) -> None:
        if reply := self._attempt(contender, "first_call", contender):
            score = self._scores[contender.name]
            score.first_call_s, notes, score.first_call_peak_bytes = reply
            score.notes += notes

    def warm_up(self, contender: Contender) -> None:
        if reply := self._attempt(contender, "warm_up", contender.name, self._settings.method.calls):
            score = self._scores[contender.name]
            score.peak_memory_bytes = reply[0]
            score.notes += reply[1]
            self._warmed_up.append(contender)

    def check(self) -> None:
        """Comes once all have compiled, so that it also catches one contender corrupting another."""
        for contender in self._settings.contenders:
            if reply := self._attempt(contender, "check", contender.name):
                score = self._scores[contender.name]
                score.error, score.within_bound, objection = reply
                if objection:
                    score.status = "wrong"
                    score.notes.insert(0, objection)

    def time(self) -> None:
        contenders, method = self._settings.contenders, self._settings.method
        rounds: dict[str, list[tuple[float, float]]] = {contender.name: [] for contender in contenders}
        requests: dict[str, list[float]] = {contender.name: [] for contender in contenders}
        for contender in contenders if self._request.ranges else ():
            self._meet_sizes(contender)
        # The extra round comes first, and brings an idle device back up to speed.
        for index in range(method.rounds + 1):
            first = index % len(contenders)
            for contender in contenders[first:] + contenders[:first]:
                step = "send_traffic" if self._request.ranges else "time_round"
                if (reply := self._attempt(contender, step, contender.name, method.calls)) and index > 0:
                    walls, hosts = zip(*reply if self._request.ranges else [reply], strict=True)
                    rounds[contender.name].append((fmean(walls), fmean(hosts)))
                    requests[contender.name] += walls
        for score in self.result.contenders:
            if score.status != "crashed":
                score.round_ms = [round(wall, 6) for wall, _ in rounds[score.name]]
                score.host_ms = median(host for _, host in rounds[score.name])
                if self._request.ranges:
                    score.p99_ms = quantiles(requests[score.name], n=100, method="inclusive")[-1]
        rank_contenders(self.result)

    def _meet_sizes(self, contender: Contender) -> None:
        """Times the first sight of each size, and repeats them until every contender has recorded its CUDA graphs."""
        for number in range(_SIGHTS):
            reply = self._attempt(contender, "send_traffic", contender.name, self._settings.method.calls)
            if reply and not number:
                self._scores[contender.name].first_sight_ms = fmean(wall for wall, _ in reply)

    def start_profiler(self) -> None:
        try:
            self._run("start_profiler")
        except StepFailed as error:
            for score in self.result.contenders:
                score.notes.append(f"the profiler did not start: {error}")

    def profile(self) -> None:
        for score in self.result.contenders:
            if score.status != "crashed":
                try:
                    score.kernel_us = self._run("profile", score.name)
                except StepFailed as error:
                    score.notes.append(f"no profile: {error}")

    def time_fresh_starts(self, contender: Contender) -> None:
        """First calls in two new processes: one on empty caches, and one on what the first left in them."""
        score = self._scores[contender.name]
        if self.result.failure or score.status == "crashed":
            return
        options = {name: value for name, value in contender.options.items() if name != "cache_dir"}
        uncached = replace(contender, options=options)
        with tempfile.TemporaryDirectory(prefix="torch-tvm-bench-", ignore_cleanup_errors=True) as folder:
            caches = {variable: f"{folder}/{variable.lower()}" for variable in _CACHE_VARIABLES}
            try:
                score.cold_first_call_s = self._fresh_first_call(uncached, caches)
                score.warm_first_call_s = self._fresh_first_call(uncached, caches)
            except StepFailed as error:
                score.notes.append(f"no first call in a new process: {error}")

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()

    def cancel(self) -> None:
        """May be called from another thread than the one that is running a step."""
        self._cancelled = True
        if worker := self._worker:
            worker.kill()

    def _load(self, variables: Mapping[str, str] | None = None) -> bool:
        self.close()
        if self._cancelled:
            raise StepFailed("cancelled")
        self._worker = Worker(self._settings.timeout_s, variables)
        self.environment = self._run("select_device", self._request.device)
        try:
            self.result.shapes, self.result.dtype = self._run("load", self._request, self._settings.method.jobs)
        except InputError as error:
            self.result.failure = str(error)
            return False
        # The model's own file may be what registers a backend.
        self._run("check_contenders", self._settings.contenders)
        return True

    def _fresh_first_call(self, contender: Contender, caches: Mapping[str, str]) -> float:
        try:
            self._load(caches)
            return self._run("first_call", contender)[0]
        finally:
            self.close()

    def _run(self, step: str, *arguments: object) -> Any:
        if self._worker is None:
            raise StepFailed("its process is gone")
        return self._worker.run(step, *arguments)

    def _attempt(self, contender: Contender, step: str, *arguments: object) -> Any:
        """Run one of a contender's steps. Returns None if it has crashed, now or earlier."""
        score = self._scores[contender.name]
        if self.result.failure or score.status == "crashed":
            return None
        try:
            return self._run(step, *arguments)
        except StepFailed as error:
            score.status = "crashed"
            score.notes.insert(0, str(error))
            if error.worker_lost:
                self._replace_worker()
            return None

    def _replace_worker(self) -> None:
        self.start()
        for contender in self._warmed_up:
            self._attempt(contender, "first_call", contender)
            self._attempt(contender, "warm_up", contender.name, self._settings.method.calls)
        if self.result.failure:
            self.result.contenders = []
