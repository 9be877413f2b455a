"""Schedules the models' runs: they compile side by side, and are timed alone."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller

from torch_tvm_backend.tools.bench.model_run import BenchSettings, ModelRun
from torch_tvm_backend.tools.bench.results import Results
from torch_tvm_backend.tools.models.specs import ModelRequest


def run_benchmark(
    requests: Sequence[ModelRequest], settings: BenchSettings, announce: Callable[[str], None]
) -> Generator[Results, None, None]:
    """Yield the results so far whenever they grow, so that a run that is killed keeps what it had."""
    results = Results(settings.method)
    jobs = settings.method.jobs
    for first in range(0, len(requests), jobs):
        runs = [ModelRun(request, settings) for request in requests[first : first + jobs]]
        with ThreadPoolExecutor(len(runs)) as pool:
            try:
                yield from _run_wave(runs, settings, results, pool, announce)
            finally:
                for run in runs:
                    run.cancel()


def _run_wave(
    runs: Sequence[ModelRun],
    settings: BenchSettings,
    results: Results,
    pool: ThreadPoolExecutor,
    announce: Callable[[str], None],
) -> Iterator[Results]:
    subject = runs[0].result.name if len(runs) == 1 else f"{len(runs)} models"

    def together(activity: str, step: Callable[[ModelRun], None]) -> None:
        announce(f"{subject}: {activity}")
        list(pool.map(step, runs))

    together("loading", ModelRun.start)
    for contender in settings.contenders:
        # Apart, because a first call may time kernels, and another model's warm-up would disturb that.
        together(f"first call of {contender.name}", methodcaller("first_call", contender))
        together(f"warming up {contender.name}", methodcaller("warm_up", contender))
    together("checking outputs", ModelRun.check)

    for run in runs:
        announce(f"{run.result.name}: timing")
        run.time()
        results.environment = results.environment or run.environment
        results.models.append(run.result)
        yield results

    if settings.profile:
        together("starting the profiler", ModelRun.start_profiler)
        for run in runs:
            announce(f"{run.result.name}: profiling")
            run.profile()
            yield results

    # Only now, because a process that is letting go of the GPU would disturb the one being timed.
    together("finishing", ModelRun.close)
    if settings.cold_start:
        for contender in settings.contenders:
            together(f"cold and warm start of {contender.name}", methodcaller("time_fresh_starts", contender))
            yield results
