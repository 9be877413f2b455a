"""Decides what goes into the CUDA graph, and which steps run side by side in it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from ..ir.graph import Graph, dependencies
from ..ir.steps import Call, Launch, Step
from ..ir.view import Value
from .weights import is_weight_step

_STREAMS = 4  # one more is kept for weights
_EDGE_STEPS = 3  # launches that may stand outside the graph, on each side, to save copies
_MAX_OUTPUT_COPIES = 16


@dataclass
class Schedule:
    """`steps[body]` is captured. A graph's addresses are fixed, so the steps that touch the caller's tensors are
    launched before and after it where they can be, which saves copying those tensors.

    A few launches are all tail: only a graph of the whole call, on addresses that recur, makes them any faster."""

    steps: list[Step]
    body: range = range(0)
    replayed: bool = False
    streams: dict[int, int] = field(default_factory=dict)  # by step; 0 unless listed
    waits: dict[int, list[int]] = field(default_factory=dict)  # steps on other streams to wait for
    finished: list[int] = field(default_factory=list)  # for each step, a bit set of those surely done before it

    def __post_init__(self) -> None:
        self.finished = [(1 << number) - 1 for number in range(len(self.steps))]


def _closure(start: set[int], edges: list[list[int]]) -> set[int]:
    reached, pending = set(start), list(start)
    while pending:
        for other in edges[pending.pop()]:
            if other not in reached:
                reached.add(other)
                pending.append(other)
    return reached


def _edges(graph: Graph) -> tuple[set[int], set[int]]:
    """The steps before the captured ones, and those after."""
    steps, needs = graph.steps, dependencies(graph.steps)
    followers: list[list[int]] = [[] for _ in steps]
    touching: dict[Value, set[int]] = defaultdict(set)
    for number, step in enumerate(steps):
        for need in needs[number]:
            followers[need].append(number)
        for value in (*step.reads(), *step.writes()):
            touching[value].add(number)

    def grow(edge: set[int], values: list[Value], links: list[list[int]], taken: set[int]) -> set[int]:
        added: set[int] = set()
        for value in sorted(values, key=lambda value: -getattr(value, "nbytes", 0)):
            more = _closure(touching[value] - taken, links) - edge
            if (
                len(added | more) <= _EDGE_STEPS
                and not more & taken
                and all(isinstance(steps[n], Launch) for n in more)
            ):
                added |= more
        return edge | added

    refused = _closure({n for n, step in enumerate(steps) if isinstance(step, Call) and not step.capturable}, followers)
    head = grow(set(), [value for value in graph.input_values() if not value.static], needs, refused)
    inputs = set(graph.input_values())
    return head, grow(refused, [value for value in graph.output_values() if value not in inputs], followers, head)


def _assign_streams(schedule: Schedule) -> None:
    body, needs = schedule.body, dependencies(schedule.steps)
    before_body = (1 << body.start) - 1
    last: dict[int, int] = {}  # by stream

    def through(number: int) -> int:
        return schedule.finished[number] | 1 << number

    for number in body:
        step, direct = schedule.steps[number], [n for n in needs[number] if n in body]
        implied = before_body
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
        finished, waits = through(last[stream]) if stream in last else before_body, []
        for need in reversed(direct):
            if not finished >> need & 1:
                waits.append(need)
                finished |= through(need)
        schedule.streams[number], schedule.waits[number], schedule.finished[number] = stream, waits, finished
        last[stream] = number


def make_schedule(graph: Graph, *, capture: bool) -> Schedule:
    if not capture:
        return Schedule(graph.steps)
    head, tail = _edges(graph)
    numbered = list(enumerate(graph.steps))
    body = [step for number, step in numbered if number not in head and number not in tail]
    copied = set(graph.output_values()).intersection(value for step in body for value in step.writes())
    trivial = len(body) <= 2 and all(isinstance(step, Launch) for step in body)
    if trivial or len(copied) > _MAX_OUTPUT_COPIES or any(not hasattr(value, "nbytes") for value in copied):
        few_launches = trivial and bool(graph.steps) and all(isinstance(step, Launch) for step in graph.steps)
        return Schedule(graph.steps, replayed=few_launches)
    steps = [*(graph.steps[n] for n in sorted(head)), *body, *(graph.steps[n] for n in sorted(tail))]
    schedule = Schedule(steps, range(len(head), len(head) + len(body)), replayed=True)
    _assign_streams(schedule)
    return schedule
