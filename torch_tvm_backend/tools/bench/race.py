"""The worker process, and the measuring steps for one model that run inside it."""

import contextlib
import copy
import faulthandler
import logging
import logging.handlers
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from torch_tvm_backend.dispatch.background import background
from torch_tvm_backend.dispatch.turns import alone_on
from torch_tvm_backend.input_errors import InputError, summarize
from torch_tvm_backend.tools.bench import ahead_of_time, compiling, timing
from torch_tvm_backend.tools.bench.accuracy import Reference
from torch_tvm_backend.tools.bench.contenders import AHEAD_OF_TIME, Contender
from torch_tvm_backend.tools.bench.environment import describe_environment
from torch_tvm_backend.tools.bench.memory import MemoryMeter, release_unused_memory
from torch_tvm_backend.tools.bench.worker import StepFailed
from torch_tvm_backend.tools.models.blueprint import Inputs, clone_inputs
from torch_tvm_backend.tools.models.loader import load_request, resolve_device, run_eagerly
from torch_tvm_backend.tools.models.specs import ModelRequest
from torch_tvm_backend.tools.models.training import Training

# Inductor records its CUDA graph on the second call and first replays it on the third.
_WARM_UP_CALLS = 4


@dataclass(frozen=True)
class _Compiled:
    contender: Contender
    module: torch.nn.Module
    run: Callable[..., Any]
    inputs: Inputs
    meter: MemoryMeter

    def call(self, inputs: Inputs | None = None) -> None:
        (self.module.step if isinstance(self.module, Training) else self.run)(*inputs or self.inputs)


def _compiled(module: torch.nn.Module, inputs: Inputs, contender: Contender) -> Callable[..., Any]:
    if contender.backend in AHEAD_OF_TIME:
        if isinstance(module, Training):
            raise NotImplementedError("an exported model cannot be trained")
        return ahead_of_time.build(module, inputs, contender)
    if not isinstance(module, Training):
        return compiling.compile_module(module, contender)
    module.use(compiling.compile_module(module.loss, contender))
    return module


def _is_random(module: torch.nn.Module) -> bool:
    return isinstance(module, Training) and module.is_random


class Race:
    """Each public method is a step that a `Worker` can ask for. Steps return plain data, never torch objects."""

    def __init__(self) -> None:
        torch.set_grad_enabled(False)
        self._device = torch.device("cpu")
        self._compiled: dict[str, _Compiled] = {}

    def select_device(self, name: str | None) -> dict[str, str]:
        self._device = resolve_device(name)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        return describe_environment(self._device)

    def load(self, request: ModelRequest, jobs: int) -> tuple[list[list[int]], str | None]:
        """Build the model and run it once. Returns the inputs' shapes and the model's dtype."""
        with _share_of_threads(jobs):
            self._model = model = load_request(request)
        run_eagerly(model)
        tensors = model.input_tensors
        dtypes = (x.dtype for x in (*model.module.parameters(), *tensors) if x.is_floating_point())
        return model.shapes, next((str(dtype).removeprefix("torch.") for dtype in dtypes), None)

    def check_contenders(self, contenders: list[Contender]) -> None:
        for contender in contenders:
            compiling.check_contender(contender)
        compiling.prepare_dynamo(len(contenders))

    def compute_reference(self) -> str:
        with alone_on(self._device):  # several large models in float64 would not fit side by side
            self._reference = Reference(self._model)
            ends = [traffic[traffic.corners[n]] for n in (0, -1)] if (traffic := self._model.traffic) else []
            self._at_ends = [(Reference(replace(self._model, inputs=inputs)), clone_inputs(inputs)) for inputs in ends]
            release_unused_memory(self._device)
        # Dynamo's own start-up would otherwise be charged to whichever contender compiles first.
        torch.compile(lambda x: x + 1, backend="eager")(torch.zeros(1))
        return self._reference.kind

    def first_call(self, contender: Contender) -> tuple[float, list[str], int | None]:
        """Returns the seconds taken, any warnings of ours (PyTorch may have run in our place), and the peak memory."""
        meter, traffic = MemoryMeter(self._device), self._model.traffic
        if traffic and contender.backend in AHEAD_OF_TIME:
            raise NotImplementedError("it is exported for fixed shapes, and cannot take traffic")
        module = copy.deepcopy(self._model.module)
        inputs = traffic[traffic.typical] if traffic else clone_inputs(self._model.inputs)
        with _collect_warnings(contender) as messages, compiling.tracing_settings(contender, self._device):
            start = time.perf_counter()
            entrant = _Compiled(contender, module, _compiled(module, inputs, contender), inputs, meter)
            entrant.call()
            timing.synchronize(self._device)
            seconds = time.perf_counter() - start
        self._compiled[contender.name] = entrant
        if _is_random(module):
            messages.append("it draws random numbers, so its loss and gradients are only checked to be finite")
        return seconds, messages, meter.peak_since_start()

    def warm_up(self, name: str, calls: int) -> tuple[int | None, list[str]]:
        """Returns the peak memory and any warnings of ours."""
        entrant = self._compiled[name]
        with (
            _collect_warnings(entrant.contender) as messages,
            compiling.tracing_settings(entrant.contender, self._device),
        ):
            for _ in range(_WARM_UP_CALLS):
                entrant.call()
            if traffic := self._model.traffic:  # other sizes than those that are timed
                for choice in (*traffic.corners, *traffic.drawn(2 * calls)[1::2]):
                    entrant.call(traffic[choice])
                background.wait()
        return entrant.meter.peak_bytes(entrant.call), messages

    def check(self, name: str) -> tuple[float | None, bool, str | None]:
        entrant = self._compiled[name]
        if entrant.contender.backend in AHEAD_OF_TIME and self._reference.has_state:
            raise NotImplementedError("an exported model keeps its state to itself, where it cannot be checked")
        checks = [(self._reference, entrant.inputs), *self._at_ends]
        with compiling.tracing_settings(entrant.contender, self._device):
            verdicts = [each.judge(entrant.contender, entrant.module, entrant.run, inputs) for each, inputs in checks]
        verdict = max(verdicts, key=lambda each: (bool(each.objection), not each.within_bound, each.error or 0))
        return None if _is_random(entrant.module) else verdict.error, verdict.within_bound, verdict.objection

    def time_round(self, name: str, calls: int) -> tuple[float, float]:
        return timing.time_calls(self._compiled[name].call, calls, self._device)

    def send_traffic(self, name: str, calls: int) -> list[tuple[float, float]]:
        """Each request's milliseconds until the device is done, and until the host is. The sizes never change."""
        entrant, traffic = self._compiled[name], self._model.traffic
        assert traffic is not None
        requests = [traffic[choice] for choice in traffic.drawn(2 * calls)[::2]]
        with compiling.tracing_settings(entrant.contender, self._device):
            entrant.call()  # another contender ran last
            times = [timing.time_once(partial(entrant.call, inputs), self._device) for inputs in requests]
        background.wait()
        return times

    def start_profiler(self) -> None:
        """Its first use takes seconds, and slows every later launch, so this must come after the timing."""
        timing.time_kernels(lambda: torch.ones(1, device=self._device), self._device)

    def profile(self, name: str) -> dict[str, float]:
        return timing.time_kernels(self._compiled[name].call, self._device)

    def answer(self, step: str, arguments: tuple[Any, ...]) -> Any:
        """The step's result, or the exception that its client is to raise."""
        try:
            return getattr(self, step)(*arguments)
        except Exception as error:
            logging.exception("%s failed", step)
            if isinstance(error, InputError):
                return error
            cause = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises.
            return StepFailed(summarize(cause), worker_lost=not self.device_works())

    def device_works(self) -> bool:
        """After a fault, or a capture that was left open, every later CUDA call in the process fails."""
        try:
            timing.synchronize(self._device)
            return torch.rand(1, device=self._device).item() < 1
        except RuntimeError:
            return False


@contextlib.contextmanager
def _share_of_threads(jobs: int) -> Iterator[None]:
    """Several full thread pools that spin on the same cores are far slower than one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // jobs))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def _collect_warnings(contender: Contender) -> Iterator[list[str]]:
    messages: list[str] = []
    if not contender.is_ours:
        yield messages
        return
    logger = logging.getLogger("torch_tvm_backend")
    handler = logging.handlers.BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield messages
    finally:
        logger.removeHandler(handler)
    texts = [str(item.message) for item in caught if not issubclass(item.category, DeprecationWarning | FutureWarning)]
    for text in texts:
        logger.warning("%s", text)
    texts += [record.getMessage() for record in handler.buffer]
    messages += [" ".join(text.split())[:300] for text in texts]


def main() -> None:
    faulthandler.enable()
    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    logging.getLogger("torch_tvm_backend").setLevel(logging.INFO)
    client, race = Connection(int(sys.argv[1])), Race()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            client.send(race.answer(*client.recv()))
