"""Places temporaries in one arena, sharing memory between those that are never alive together."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from ..ir.graph import Graph
from ..ir.steps import Call
from ..ir.view import Buffer, Value, round_up
from .schedule import Schedule

_ALIGNMENT = 256


@dataclass(frozen=True)
class MemoryPlan:
    offsets: dict[Buffer, int]
    size: int
    releases: dict[int, list[Value]]  # before each call into PyTorch, earlier calls' results that are done with


def plan_memory(graph: Graph, schedule: Schedule) -> MemoryPlan:
    users: dict[Value, int] = defaultdict(int)  # bit sets of steps
    finished_at_birth: dict[Value, int] = {}
    from_calls: dict[Value, None] = {}
    for number, step in enumerate(schedule.steps):
        for value in step.reads():
            users[value] |= 1 << number
        for value in step.writes():
            users[value] |= 1 << number
            finished_at_birth[value] = finished_at_birth.get(value, -1) & schedule.finished[number]
            if isinstance(step, Call):
                from_calls[value] = None
    external = {*graph.input_values(), *graph.output_values()}

    def apart(a: Value, b: Value) -> bool:
        return not users[a] & ~finished_at_birth[b] or not users[b] & ~finished_at_birth[a]

    temporaries = [v for v in finished_at_birth if isinstance(v, Buffer) and v not in external and v not in from_calls]
    offsets: dict[Buffer, int] = {}
    spans: dict[Buffer, tuple[int, int]] = {}
    for buffer in sorted(temporaries, key=lambda buffer: -buffer.nbytes):
        start, size = 0, round_up(buffer.nbytes, _ALIGNMENT)
        for low, high in sorted({span for other, span in spans.items() if not apart(buffer, other)}):
            if start + size <= low:
                break
            start = max(start, high)
        offsets[buffer], spans[buffer] = start, (start, start + size)

    releases: dict[int, list[Value]] = {}
    alive: list[Value] = []
    for number, step in enumerate(schedule.steps):
        if isinstance(step, Call):
            releases[number] = [value for value in alive if not users[value] & ~schedule.finished[number]]
            alive = [v for v in alive if v not in releases[number]] + [v for v in step.writes() if v not in external]
    return MemoryPlan(offsets, max((high for _, high in spans.values()), default=0), releases)
