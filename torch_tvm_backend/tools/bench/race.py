"""The worker process, and the measuring steps for one model that run inside it."""

import contextlib
import copy
import faulthandler
import logging
import logging.handlers
import platform
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from multiprocessing.connection import Connection
from statistics import fmean
from typing import Any

import torch

from torch_tvm_backend import __version__
from torch_tvm_backend.axes import Axes
from torch_tvm_backend.dispatch.background import background
from torch_tvm_backend.dispatch.turns import alone_on
from torch_tvm_backend.input_errors import InputError, summarize
from torch_tvm_backend.toolchain.x86 import cpu_info
from torch_tvm_backend.tools.bench import ahead_of_time, compiling, timing
from torch_tvm_backend.tools.bench.accuracy import Reference
from torch_tvm_backend.tools.bench.contenders import AHEAD_OF_TIME, Contender
from torch_tvm_backend.tools.bench.memory import MemoryMeter, release_unused_memory
from torch_tvm_backend.tools.bench.results import Method
from torch_tvm_backend.tools.bench.worker import StepFailed
from torch_tvm_backend.tools.models.blueprint import Inputs, clone_inputs, tensors_in
from torch_tvm_backend.tools.models.loader import load_request, resolve_device, run_eagerly
from torch_tvm_backend.tools.models.specs import ModelRequest
from torch_tvm_backend.tools.models.training import Training

# Inductor records its CUDA graph on the second call and first replays it on the third.
_WARM_UP_CALLS = 4
_SIGHTS = 3  # of each size in traffic, after which every contender has recorded its CUDA graphs
Fields = dict[str, Any]  # of a `ContenderResult`


class _Entrant:
    """A contender with its own copy of the model and the inputs."""

    def __init__(
        self, contender: Contender, module: torch.nn.Module, inputs: Inputs, axes: Sequence[Axes], meter: MemoryMeter
    ) -> None:
        self.module, self.inputs, self.meter = module, inputs, meter
        self.is_random = isinstance(module, Training) and module.is_random
        self.run: Callable[..., Any] = module  # returns what is checked
        if isinstance(module, Training):
            if contender.backend in AHEAD_OF_TIME:
                raise NotImplementedError("an exported model cannot be trained")
            module.use(compiling.compile_module(module.loss, contender))
        elif contender.backend in AHEAD_OF_TIME:
            self.run = ahead_of_time.build(module, inputs, axes, contender)
        else:
            self.run = compiling.compile_module(module, contender)
        self._timed = module.step if isinstance(module, Training) else self.run

    def call(self, inputs: Inputs | None = None) -> None:
        self._timed(*inputs or self.inputs)


class Race:
    """Each public method is a step that a `Worker` can ask for. Steps return plain data, never torch objects."""

    def __init__(self) -> None:
        torch.set_grad_enabled(False)
        self._device = torch.device("cpu")
        self._entrants: dict[str, _Entrant] = {}

    def load(self, request: ModelRequest, method: Method) -> tuple[dict[str, str], list[list[int]], str | None]:
        """Build the model and run it once. Returns the environment, the inputs' shapes and the model's dtype."""
        self._device, self._calls, threads = resolve_device(request.device), method.calls, torch.get_num_threads()
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        try:
            # Several full thread pools that spin on the same cores are far slower than one.
            torch.set_num_threads(max(1, threads // method.jobs))
            self._model = model = load_request(request)
            torch.set_num_threads(threads)
            run_eagerly(model)
        except InputError as error:  # the other models can still run
            raise StepFailed(str(error)) from error
        dtypes = (x.dtype for x in (*model.module.parameters(), *tensors_in(model.inputs)) if x.is_floating_point())
        return _environment(self._device), model.shapes, next((str(d).removeprefix("torch.") for d in dtypes), None)

    def check_contenders(self, contenders: list[Contender]) -> None:
        for contender in contenders:
            compiling.check_contender(contender)
        # Frames after a graph break are shared, and past this limit Dynamo would quietly run them in eager.
        torch._dynamo.config.recompile_limit *= len(contenders)
        torch._dynamo.config.accumulated_recompile_limit *= len(contenders)
        torch._dynamo.config.suppress_errors = False

    def compute_reference(self) -> str:
        with alone_on(self._device):  # several large models in float64 would not fit side by side
            self._reference = Reference(self._model)
            ends = [traffic[traffic.corners[n]] for n in (0, -1)] if (traffic := self._model.traffic) else []
            self._at_ends = [(Reference(replace(self._model, inputs=inputs)), clone_inputs(inputs)) for inputs in ends]
            release_unused_memory(self._device)
        # Dynamo's own start-up would otherwise be charged to whichever contender compiles first.
        torch.compile(lambda x: x + 1, backend="eager")(torch.zeros(1))
        return self._reference.kind

    def first_call(self, contender: Contender) -> Fields:
        meter, traffic = MemoryMeter(self._device), self._model.traffic
        module = copy.deepcopy(self._model.module)
        inputs = traffic[traffic.typical] if traffic else clone_inputs(self._model.inputs)
        with _collect_warnings(contender) as notes, compiling.tracing_settings(contender, self._device):
            start = time.perf_counter()
            self._entrants[contender.name] = entrant = _Entrant(
                contender, module, inputs, traffic.axes if traffic else (), meter
            )
            entrant.call()
            timing.synchronize(self._device)
            seconds = time.perf_counter() - start
        if entrant.is_random:
            notes.append("it draws random numbers, so its loss and gradients are only checked to be finite")
        return {"first_call_s": seconds, "first_call_peak_bytes": meter.peak_since_start(), "notes": notes}

    def warm_up(self, contender: Contender) -> Fields:
        entrant = self._entrants[contender.name]
        with _collect_warnings(contender) as notes, compiling.tracing_settings(contender, self._device):
            for _ in range(_WARM_UP_CALLS):
                entrant.call()
            if traffic := self._model.traffic:  # other sizes than those that are timed
                for choice in (*traffic.corners, *traffic.drawn(2 * self._calls)[1::2]):
                    entrant.call(traffic[choice])
                background.wait()
        return {"peak_memory_bytes": entrant.meter.peak_bytes(entrant.call), "notes": notes}

    def check(self, contender: Contender) -> Fields:
        entrant = self._entrants[contender.name]
        if contender.backend in AHEAD_OF_TIME and self._reference.has_state:
            raise NotImplementedError("an exported model keeps its state to itself, where it cannot be checked")
        checks = [(self._reference, entrant.inputs), *self._at_ends]
        with compiling.tracing_settings(contender, self._device):
            verdicts = [each.judge(contender, entrant.module, entrant.run, inputs) for each, inputs in checks]
        worst = max(verdicts, key=lambda each: (bool(each.objection), not each.within_bound, each.error or 0))
        objection = {"status": "wrong", "notes": [worst.objection]} if worst.objection else {}
        return {"error": None if entrant.is_random else worst.error, "within_bound": worst.within_bound, **objection}

    def meet_sizes(self, contender: Contender) -> Fields:
        first, *_ = (self.time_round(contender) for _ in range(_SIGHTS))
        return {"first_sight_ms": fmean(wall for wall, _ in first)}

    def time_round(self, contender: Contender) -> list[tuple[float, float]]:
        """Milliseconds until the device is done, and until the host is: of the mean call, or of each request."""
        entrant, traffic = self._entrants[contender.name], self._model.traffic
        if traffic is None:
            return [timing.time_calls(entrant.call, self._calls, self._device)]
        requests = [traffic[choice] for choice in traffic.drawn(2 * self._calls)[::2]]
        with compiling.tracing_settings(contender, self._device):
            entrant.call()  # another contender ran last
            times = [timing.time_once(partial(entrant.call, inputs), self._device) for inputs in requests]
        background.wait()
        return times

    def start_profiler(self) -> None:
        """Its first use takes seconds, and slows every later launch, so this must come after the timing."""
        timing.time_kernels(lambda: torch.ones(1, device=self._device), self._device)

    def profile(self, name: str) -> dict[str, float]:
        return timing.time_kernels(self._entrants[name].call, self._device)

    def answer(self, step: str, arguments: tuple[Any, ...]) -> Any:
        """The step's result, or the exception that its client is to raise."""
        try:
            return getattr(self, step)(*arguments)
        except Exception as error:
            logging.exception("%s failed", step)
            if isinstance(error, InputError | StepFailed):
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


def _environment(device: torch.device) -> dict[str, str]:
    """The hardware and versions that a result depends on."""
    cpu, on_gpu = cpu_info("model name", platform.processor() or platform.machine()), device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else cpu,
        "cpu": cpu,
        "threads": str(torch.get_num_threads()),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **({"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())} if on_gpu else {}),
        "apache-tvm": metadata.version("apache-tvm"),
        "torch-tvm-backend": __version__,
    }


@contextlib.contextmanager
def _collect_warnings(contender: Contender) -> Iterator[list[str]]:
    """Only ours are kept: they may say that PyTorch ran in our place."""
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
