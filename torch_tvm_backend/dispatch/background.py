"""One thread that compiles for new ranges of sizes while requests go on.

A request gives up the GIL at each PyTorch op, and so does any eager code of the program's. Beside a busy Python thread
it would wait 5 ms each time to get it back. So this thread works in short slices, and rests between them for as long
as any other thread of the process is running.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from ..toolchain.build_pool import in_background
from .preemption import at_each_call

T = TypeVar("T")
_SLICE = 0.0001  # seconds of compiling, after which a waiting thread gets the GIL
_REST = 6  # times as long as it has worked, while the program is busy
_BUSY_SHARE = 0.1  # of a core, for the other threads together. A thread that only polls takes less.
_NOTICED, _REMEMBERED = 0.0001, 0.005  # seconds of their CPU time beyond that share
_POLL = 0.001
_LONGEST_PAUSE = 0.02  # in wait of a lull
_NEVER = 2**31 - 2  # a threshold of the garbage collector
_FROZEN_BY_PYTHON = 1000  # objects, at most: 3.12 keeps its immortal ones among the frozen
_LONGEST_REST = 0.2  # a request may be waiting for a lock that this thread holds


class _Exiting(BaseException):
    pass


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """Compiling sets off full garbage collections, and one that walks the whole heap holds the GIL for 0.3 s.

    Afterwards one would be overdue, and fall on the next request. `gc.freeze` restarts the count toward it, but
    `gc.unfreeze` cannot tell our objects from those that the program froze. With those, a collection is quick anyway.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if gc.get_threshold()[2] == _NEVER:  # else the program has set its own meanwhile
            if gc.get_freeze_count() < _FROZEN_BY_PYTHON:
                gc.freeze()
                gc.unfreeze()
            gc.set_threshold(*gc.get_threshold()[:2], old)


@dataclass
class _Expected:
    read: Callable[[], Hashable]
    value: Hashable
    held: bool = True


_expected: ContextVar[_Expected | None] = ContextVar("expected", default=None)


@contextlib.contextmanager
def expecting(read: Callable[[], Hashable], value: Hashable) -> Iterator[None]:
    """For a job that depends on PyTorch's global switches, which the program may set, and set back, at any time."""
    token = _expected.set(_Expected(read, value))
    try:
        yield
    finally:
        _expected.reset(token)


def switches_held() -> bool:
    """Whether they were as expected each time that this job looked, as it does whenever it has given way."""
    if (expected := _expected.get()) is None:
        return True
    expected.held = expected.held and expected.read() == expected.value
    return expected.held


class Background:
    def __init__(self) -> None:
        self.jobs: deque[Callable[[], None]] = deque()  # the first is running
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._in_flight, self._started, self._exiting = 0, 0, False
        self._slice_start, self._slice_end = 0.0, 0.0
        self._clocks = 0.0, 0.0, 0.0  # after the last slice: the time, this thread's CPU time, and the others'
        self._load = 0.0  # a leaky bucket of the others' CPU time
        self._settings = contextlib.ExitStack()  # of the interpreter, during a job

    def submit(self, job: Callable[[], None]) -> None:
        with self._lock:
            self.jobs.append(job)
            if len(self.jobs) == 1:
                self._thread = threading.Thread(target=self._work, name="torch-tvm-compile", daemon=True)
                self._thread.start()

    def wait(self) -> None:
        while (thread := self._thread) and thread.is_alive():
            thread.join()

    def serve(self, runner: Callable[[Any], T], args: Any) -> T:
        """A request, while there are jobs."""
        with self._lock:
            self._in_flight, self._started = self._in_flight + 1, self._started + 1
        try:
            return runner(args)
        finally:
            with self._lock:
                self._in_flight -= 1
            self._load = _REMEMBERED  # some operating systems count CPU time in ticks of 10 ms

    def undisturbed(self, measure: Callable[[], float], attempts: int) -> float:
        """A time that no request overlapped. If they never let up, the least of all attempts."""
        times = []
        for _ in range(attempts):
            with self._in_a_lull() if threading.current_thread() is self._thread else contextlib.nullcontext():
                started, was_idle = self._started, not self._in_flight
                times.append(measure())
            if was_idle and started == self._started:
                break
        return min(times)

    @contextlib.contextmanager
    def _in_a_lull(self) -> Iterator[None]:
        """The thread does not give way meanwhile, since its rest would count toward a measurement."""
        deadline = time.perf_counter() + _LONGEST_PAUSE
        while self._in_flight and time.perf_counter() < deadline:
            time.sleep(_POLL)
        self._slice_end = math.inf
        try:
            yield
        finally:
            self._slice_end = 0.0

    def _give_way(self, *_: Any) -> None:
        if time.perf_counter() > self._slice_end:
            if self._exiting:
                self._slice_end = math.inf  # so that the job can clean up
                raise _Exiting
            switches_held()
            time.sleep(self._rest())
            switches_held()
            self._slice_start = time.perf_counter()
            self._slice_end = self._slice_start + _SLICE

    def _rest(self) -> float:
        """Seconds. Time in which this thread was blocked, as on a build, is no work."""
        now, everyones, own = time.perf_counter(), time.process_time(), time.thread_time()
        (before, own_before, others_before), others = self._clocks, everyones - own
        self._clocks = now, own, others
        self._load = min(max(self._load - _BUSY_SHARE * (now - before), 0) + others - others_before, _REMEMBERED)
        worked = min(now - self._slice_start, max(own - own_before, 0) + _SLICE)
        return min(_REST * worked, _LONGEST_REST) if self._in_flight or self._load > _NOTICED else 1e-6

    def _work(self) -> None:
        in_background.set(True)
        while not self._exiting:
            with contextlib.suppress(_Exiting), self._settings:
                self._settings.enter_context(_without_full_collections())
                self._settings.enter_context(at_each_call(self._give_way))
                self.jobs[0]()
            with self._lock:
                self.jobs.popleft()
                if not self.jobs:
                    return

    def _forget_thread(self) -> None:
        """In a forked child, which has the running job's settings and not its thread."""
        self._settings.close()
        self.__init__()  # type: ignore[misc]

    def _stop(self) -> None:
        """Python would otherwise end the thread in the middle of C++ code, which aborts the process."""
        self._exiting = True
        self.wait()


background = Background()
atexit.register(background._stop)
os.register_at_fork(after_in_child=background._forget_thread)
