"""Places temporaries in one arena, sharing memory between those that are never alive together.

Where it can, a temporary takes the place of a donated input that is done with. Where sizes vary, the
arena is planned at the top of their ranges, and closes up at each call.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.size import Size, highest, hint, lowest, surely_le, symbol
from ...ir.steps import Call, Launch, Loop, Step
from ...ir.view import Buffer, Value, round_up
from .schedule import Schedule

ALIGNMENT = 256
_LEAST_IN_DONATED = 2**16  # elements; smaller temporaries stay in the arena


@dataclass(frozen=True)
class MemoryPlan:
    offsets: dict[Buffer, int]
    size: int
    hosts: dict[Buffer, Buffer]  # for a temporary outside the arena, the donated input in which its offset lies
    releases: dict[int, list[Value]]  # before each call into PyTorch, earlier calls' results that are done with
    places: tuple[tuple[int, ...], ...] = ()  # see `Plan.places`


def _first_gap(size: int, taken: Iterable[tuple[int, int]]) -> int:
    start = 0
    for low, high in sorted(set(taken)):
        if start + size <= low:
            break
        start = max(start, high)
    return start


def _close_up(
    spans: dict[Buffer, tuple[int, int]], symbols: int
) -> tuple[dict[Buffer, int], tuple[tuple[int, ...], ...]]:
    """Offsets for any size, in further symbols, and their definitions.

    Each offset of the plan moves down to the end of the buffers that lie wholly below it. So buffers that are apart
    at the top of the range stay apart.
    """
    bounds = sorted({start for start, _ in spans.values()} | {max(end for _, end in spans.values())})
    moved = {bound: symbol(symbols + n, 0, bound) for n, bound in enumerate(bounds[1:])} | {0: 0}
    ends = [{moved[bound]: None} for bound in bounds[:-1]]
    for buffer, (start, end) in spans.items():
        if end > start:
            ends[bisect_left(bounds, end) - 1][moved[start] + round_up(buffer.nbytes, ALIGNMENT)] = None
    return {buffer: moved[start] for buffer, (start, _) in spans.items()}, tuple(map(tuple, ends))


def _replaces(step: Step, host: Buffer, buffer: Buffer) -> bool:
    """Whether the step reads each element of `host` only to work out the same element of `buffer`.

    Only the GPU's plain loop surely does so once: the CPU's vectors may overlap, and so may a searched schedule's.
    """
    loop = step.op if isinstance(step, Launch) and step.name == "loop" else None
    if not isinstance(loop, Loop) or not loop.is_elementwise or loop.out.buffer is not buffer:
        return False
    return host.size == buffer.size and E.loads(loop.value, host) == [E.load(replace(loop.out, buffer=host))]


def plan_memory(graph: Graph, schedule: Schedule) -> MemoryPlan:
    users: dict[Value, int] = defaultdict(int)  # bit sets of steps
    done_before_write: dict[Value, int] = {}
    from_calls: dict[Value, None] = {}
    writers: dict[Value, int] = defaultdict(int)
    for number, step in enumerate(schedule.steps):
        for value in step.reads():
            users[value] |= 1 << number
        for value in step.writes():
            users[value] |= 1 << number
            writers[value] |= 1 << number
            done_before_write[value] = done_before_write.get(value, -1) & schedule.finished[number]
            if isinstance(step, Call):
                from_calls[value] = None
    external = {*graph.input_values(), *graph.output_values()}

    def never_live_together(a: Value, b: Value) -> bool:
        return not users[a] & ~done_before_write[b] or not users[b] & ~done_before_write[a]

    temporaries = [v for v in done_before_write if isinstance(v, Buffer) and v not in external and v not in from_calls]

    def may_host(host: Buffer, buffer: Buffer) -> bool:
        if host.dtype != buffer.dtype or not surely_le(buffer.size, host.size):
            return False
        busy = users[host] & ~done_before_write[buffer]
        only_its_writer = busy == writers[buffer] and busy.bit_count() == 1
        return not busy or (only_its_writer and _replaces(schedule.steps[busy.bit_length() - 1], host, buffer))

    free = (v for v in graph.input_values() if v in graph.donated and v not in graph.output_values() and not writers[v])
    donated = sorted((value for value in free if isinstance(value, Buffer)), key=lambda buffer: lowest(buffer.nbytes))
    offsets: dict[Buffer, int] = {}
    hosts: dict[Buffer, Buffer] = {}
    spans: dict[Buffer | None, dict[Buffer, tuple[int, int]]] = defaultdict(dict)  # by host, and None for the arena
    for buffer in sorted(temporaries, key=lambda buffer: -highest(buffer.nbytes)):
        size = round_up(highest(buffer.nbytes), ALIGNMENT)
        offered = donated if hint(buffer.size) >= _LEAST_IN_DONATED else ()
        for host in (*(each for each in offered if may_host(each, buffer)), None):
            taken = (span for other, span in spans[host].items() if not never_live_together(buffer, other))
            start = _first_gap(size, taken)
            if host is None or surely_le(start + buffer.nbytes, host.nbytes):
                offsets[buffer], spans[host][buffer] = start, (start, start + size)
                hosts |= {buffer: host} if host else {}
                break

    releases: dict[int, list[Value]] = {}
    alive: list[Value] = []
    for number, step in enumerate(schedule.steps):
        if isinstance(step, Call):
            releases[number] = [value for value in alive if not users[value] & ~schedule.finished[number]]
            alive = [v for v in alive if v not in releases[number]] + [v for v in step.writes() if v not in external]
    varies = any(isinstance(buffer.size, Size) for buffer in spans[None])
    moved, places = _close_up(spans[None], len(graph.symbols)) if varies else ({}, ())
    top = max((high for _, high in spans[None].values()), default=0)
    return MemoryPlan(offsets | moved, top, hosts, releases, places)
