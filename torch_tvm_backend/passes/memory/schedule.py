"""Assigns steps to streams, so that independent ones run side by side in a CUDA graph.

a = f(x); b = g(x); y = h(a, b)  ->  f and h on stream 0, g on stream 1, and h waits for g
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from ...ir.hazards import dependencies
from ...ir.size import hint
from ...ir.steps import Call, Launch, Step
from ...ir.view import Buffer, Opaque
from ...ops.refresh import Refresh
from .weights import is_weight_step, widens

_STREAMS = 4  # one more is kept for weights
_LARGE_BYTES, _LEAD = 2**23, 2  # where memory is limited, a stream may be this many large results ahead
_WEIGHT_LEAD_BYTES = 2**27  # of prepared weights that wait for their readers


@dataclass
class Schedule:
    """As it is made, everything runs in order on stream 0."""

    steps: list[Step]
    streams: dict[int, int] = field(default_factory=dict)  # by step; 0 unless listed
    waits: dict[int, list[int]] = field(default_factory=dict)  # steps on other streams to wait for
    finished: list[int] = field(default_factory=list)  # for each step, a bit set of those surely done before it

    def __post_init__(self) -> None:
        self.finished = [(1 << number) - 1 for number in range(len(self.steps))]


def may_be_captured(step: Step) -> bool:
    """A CUDA graph knows its operands only by address, and would do anything else that a call does only once."""
    if not isinstance(step, Call):
        return True
    return step.capturable and step.pure and all(each.layout for each in step.operands() if isinstance(each, Opaque))


def _is_large(step: Step) -> bool:
    return any(isinstance(value, Buffer) and hint(value.nbytes) >= _LARGE_BYTES for value in step.writes())


def _limit_lead(steps: list[Step], needs: list[list[int]]) -> None:
    """Memory can be used again only after its readers, and nothing else may ever wait for a weight's gradient."""
    large = [-1, *(number for number, step in enumerate(steps) if _is_large(step))]
    for start, stop, number in zip(large, large[1:], large[1 + _LEAD :], strict=False):
        needs[number] = sorted({*needs[number], *range(max(start, 0), stop)})


def _written_bytes(step: Step) -> int:
    return sum(hint(value.nbytes) for value in step.writes() if isinstance(value, Buffer))


def _limit_lead_of_weights(steps: list[Step], needs: list[list[int]]) -> None:
    """Were their stream free to run ahead, all prepared weights would need memory at once."""
    ahead: deque[int] = deque()
    nbytes = 0
    for number in (number for number, step in enumerate(steps) if is_weight_step(step)):
        nbytes += _written_bytes(steps[number])
        while ahead and nbytes > _WEIGHT_LEAD_BYTES:
            oldest = ahead.popleft()
            nbytes -= _written_bytes(steps[oldest])
            needs[number] = sorted({*needs[number], *(n for n in range(oldest, number) if oldest in needs[n])})
        ahead.append(number)


def on_streams(steps: list[Step], *, limits_memory: bool = False) -> Schedule:
    """A step that cannot be captured ends one graph, and so follows all earlier steps and precedes all later ones.

    If it `limits_memory`, no stream gets far ahead of the others.
    """
    schedule, needs = Schedule(steps), dependencies(steps)
    if steps and isinstance(steps[0], Launch) and isinstance(steps[0].op, Refresh):
        needs[1:] = [each or [0] for each in needs[1:]]
    for number, step in enumerate(steps[1:], 1):
        if widens(step):  # it counts as no weight step, and would otherwise run ahead without limit
            needs[number] = sorted({*needs[number], number - 1})
    _limit_lead_of_weights(steps, needs)
    if limits_memory:
        _limit_lead(steps, needs)
    before_graph = 0
    last: dict[int, int] = {}  # by stream

    def through(number: int) -> int:
        return schedule.finished[number] | 1 << number

    for number, step in enumerate(steps):
        if not may_be_captured(step):
            before_graph, last = through(number), {}
            continue
        direct, implied = [n for n in needs[number] if not before_graph >> n & 1], before_graph
        for need in direct:
            implied |= through(need)
        if isinstance(step, Call):
            stream = 0  # PyTorch's allocator and cuBLAS's workspace are per stream
        elif is_weight_step(step):
            stream = _STREAMS
        else:
            free = [s for s in range(_STREAMS) if s not in last or implied >> last[s] & 1]
            continuing = [s for s in free if last.get(s) in direct]
            stream = (continuing or free or [min(range(_STREAMS), key=last.__getitem__)])[0]
        finished, waits = through(last[stream]) if stream in last else before_graph, []
        for need in reversed(direct):
            if not finished >> need & 1:
                waits.append(need)
                finished |= through(need)
        schedule.streams[number], schedule.waits[number], schedule.finished[number] = stream, waits, finished
        last[stream] = number
    return schedule
