"""Schedules the heats: they compile side by side, and are timed alone."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller

from torch_tvm_backend.tools.bench.heat import Heat, Plan
from torch_tvm_backend.tools.bench.results import Results
from torch_tvm_backend.tools.models.specs import ModelRequest


def run_benchmark(
    requests: Sequence[ModelRequest], plan: Plan, announce: Callable[[str], None]
) -> Generator[Results, None, None]:
    """Yield the results so far whenever they grow, so that a run that is killed keeps what it had."""
    results = Results(plan.method)
    jobs = plan.method.jobs
    for first in range(0, len(requests), jobs):
        heats = [Heat(request, plan) for request in requests[first : first + jobs]]
        with ThreadPoolExecutor(len(heats)) as pool:
            try:
                yield from _run_wave(heats, plan, results, pool, announce)
            finally:
                for heat in heats:
                    heat.cancel()


def _run_wave(
    heats: Sequence[Heat], plan: Plan, results: Results, pool: ThreadPoolExecutor, announce: Callable[[str], None]
) -> Iterator[Results]:
    subject = heats[0].result.name if len(heats) == 1 else f"{len(heats)} models"

    def together(activity: str, step: Callable[[Heat], None]) -> None:
        announce(f"{subject}: {activity}")
        list(pool.map(step, heats))

    together("loading", Heat.start)
    for contender in plan.contenders:
        # Apart, because a first call may time kernels, and another model's warm-up would disturb that.
        together(f"first call of {contender.name}", methodcaller("first_call", contender))
        together(f"warming up {contender.name}", methodcaller("warm_up", contender))
    together("checking outputs", Heat.check)

    for heat in heats:
        announce(f"{heat.result.name}: timing")
        heat.time()
        results.environment = results.environment or heat.environment
        results.models.append(heat.result)
        yield results

    if plan.profile:
        together("starting the profiler", Heat.start_profiler)
        for heat in heats:
            announce(f"{heat.result.name}: profiling")
            heat.profile()
            yield results

    # Only now, because a process that is letting go of the GPU would disturb the one being timed.
    together("finishing", Heat.close)
    if plan.cold_start:
        for contender in plan.contenders:
            together(f"cold and warm start of {contender.name}", methodcaller("time_fresh_starts", contender))
            yield results
