"""How long work takes, in microseconds, under the conditions that it will meet inside a model."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

import torch

from ..compat.torch_internals import allocator_serves_captures, keep_gpu_busy
from ..runtime.capture import Branches, CaptureContext, build, capture
from ..runtime.executable import Executable
from ..runtime.frame import Frame
from ..toolchain.build_pool import in_background
from .background import background

_REPEATS = 5
_HOPELESS, _LONG_US = 2, 5000  # a multiple of the best time; a first run is slow by far less than the latter
_CPU_SECONDS = 0.01
_LONGEST_LEAD = 0.002  # seconds
_ATTEMPTS = 8  # at a measurement that requests in other threads leave alone


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


class Timer:
    """In a model a layer's weights come from memory, and its input is fresh from the layer before.

    So runs share their input and each have weights of their own. On a GPU, L2 is flushed before the series of them.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._flush: torch.Tensor | None = None

    def __call__(self, executable: Executable, argument_lists: Sequence[Sequence[Any]], best: float = inf) -> float:
        """On a GPU, work that takes far longer than the `best` time of its rivals is measured only once."""
        if self._device.type == "cpu":
            return round(self._on_host([partial(executable, arguments) for arguments in argument_lists]), 2)
        arena = executable.new_arena()
        frames = [executable.new_frame(arguments, arena) for arguments in argument_lists]

        def series(_: Branches | None = None) -> None:
            for frame in frames:
                executable.run_all(Frame(frame.slots.copy(), arena))

        allocates = bool(executable.plan.calls())
        captures = all(each.capturable for each in executable.sections) and (
            allocator_serves_captures() or not allocates
        )
        if executable.needs_no_capture and not allocates:
            measure = partial(self._on_device, build(series, self._device.index, 0).launch)
        # During a capture, `torch.cuda.synchronize()` raises in every thread, and requests may call it at any time.
        elif captures and not in_background.get():
            graph = capture(series, CaptureContext(self._device.index), allocates=allocates)
            measure = partial(self._on_device, graph.launch)
        else:
            measure = partial(self._on_device, series, queued=captures)
        hopeless = max(_HOPELESS * best * len(frames), _LONG_US)
        return round(background.undisturbed(partial(measure, hopeless), _ATTEMPTS) / len(frames), 2)

    def _on_host(self, runs: Sequence[Callable[[], object]]) -> float:
        times: list[float] = []
        while len(times) < 3 or (sum(times) < _CPU_SECONDS and len(times) < 50):
            times.append(background.undisturbed(partial(_seconds, runs[len(times) % len(runs)]), _ATTEMPTS))
        return min(times) * 1e6

    def _on_device(self, work: Callable[[], None], hopeless: float, *, queued: bool = False) -> float:
        """`queued` holds the GPU up until the host has launched all the work, which then runs as a graph would."""
        if self._flush is None:
            size = 2 * torch.cuda.get_device_properties(self._device).L2_cache_size
            self._flush = torch.zeros(size // 4, device=self._device)
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(_REPEATS)]
        lead = min(1.5 * _seconds(work), _LONGEST_LEAD) if queued else 0
        for start, end in events:
            if lead:
                keep_gpu_busy(lead)
            self._flush.amax()  # reading leaves no dirty lines behind, and gives the host time to get ahead
            start.record()
            work()
            end.record()
            if end is events[0][1] and hopeless < inf:
                end.synchronize()
                if (us := start.elapsed_time(end) * 1e3) > hopeless:
                    return us
        events[-1][1].synchronize()
        return sorted(start.elapsed_time(end) for start, end in events)[1] * 1e3
