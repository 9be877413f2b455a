"""Branches of a CUDA graph must follow their inputs, and never share memory while they could overlap."""

import itertools
import random

import pytest

from torch_tvm_backend.ir import expr as E
from torch_tvm_backend.ir.graph import Graph, dependencies
from torch_tvm_backend.ir.steps import Call, Launch, Loop, copy
from torch_tvm_backend.ir.view import allocate
from torch_tvm_backend.passes.memory import plan_memory
from torch_tvm_backend.passes.schedule import make_schedule


def launch(*sources, size=64):
    loads = [E.load(source.narrow(0, 0, 1).expand((size,))) for source in sources]
    return Launch("loop", None, Loop(allocate("float32", (size,)), sum(loads[1:], loads[0])), {})


def graph_of(x, steps):
    return Graph([x], {}, steps, steps[-1].outputs())


def random_graph(rng):
    values, steps = [allocate("float32", (64,))], []
    for _ in range(40):
        sources = rng.sample(values[-6:], min(len(values), rng.randint(1, 2)))
        call = Call("call", None, tuple(sources), (allocate("float32", (64,)),))
        steps.append(call if rng.random() < 0.2 else launch(*sources, size=64 * rng.randint(1, 9)))
        values += steps[-1].outputs()
    return graph_of(values[0], steps)


def predecessors(schedule):
    """What a GPU guarantees, from the streams and the waits alone."""
    before = []
    for number in range(len(schedule.steps)):
        direct = range(number)
        if number in schedule.body:
            same_stream = [n for n in direct if schedule.streams.get(n) == schedule.streams[number]]
            direct = [*range(schedule.body.start), *same_stream, *schedule.waits[number]]
        before.append(set(direct).union(*(before[n] for n in direct)))
    return before


@pytest.mark.parametrize("seed", range(20))
def test_branches_are_ordered_and_share_memory_safely(seed):
    graph = random_graph(random.Random(seed))
    schedule = make_schedule(graph, capture=True)
    plan, before, steps = plan_memory(graph, schedule), predecessors(schedule), schedule.steps
    writer = {value: number for number, step in enumerate(steps) for value in step.writes()}
    users = {value: {n for n, step in enumerate(steps) if value in step.reads()} | {w} for value, w in writer.items()}
    assert len(set(schedule.streams.values())) > 1
    assert all(users[value] - {n} <= {m for m in range(len(steps)) if n in before[m]} for value, n in writer.items())
    for a, b in itertools.combinations(plan.offsets, 2):
        if plan.offsets[a] < plan.offsets[b] + b.nbytes and plan.offsets[b] < plan.offsets[a] + a.nbytes:
            assert users[a] <= before[writer[b]] or users[b] <= before[writer[a]]
    assert all(users[value] <= before[number] for number, values in plan.releases.items() for value in values)
    assert plan.size < sum(buffer.nbytes for buffer in plan.offsets)


def chain(x, length):
    steps = [launch(x)]
    while len(steps) < length:
        steps.append(launch(*steps[-1].outputs()))
    return steps


def test_steps_that_touch_the_callers_tensors_stay_outside_the_graph():
    x = allocate("float32", (64,))
    graph = graph_of(x, chain(x, 8))
    schedule = make_schedule(graph, capture=True)
    assert schedule.body == range(1, 7)
    assert plan_memory(graph, schedule).size == 2 * 256


def test_a_few_launches_are_replayed_without_a_body():
    x = allocate("float32", (64,))
    graph = graph_of(x, chain(x, 3))
    schedule = make_schedule(graph, capture=True)
    assert schedule.replayed and not schedule.body
    assert not make_schedule(graph, capture=False).replayed


def test_what_follows_an_uncapturable_call_runs_after_the_graph():
    x = allocate("float32", (64,))
    steps = chain(x, 6)
    steps.append(Call("call", None, tuple(steps[-1].outputs()), (allocate("float32", (64,)),), capturable=False))
    schedule = make_schedule(graph_of(x, steps + chain(*steps[-1].outputs(), 5)), capture=True)
    assert schedule.body == range(1, 6)


def test_a_step_waits_only_for_the_slices_that_it_reads():
    x, joined = allocate("float32", (6, 8)), allocate("float32", (6, 24))
    left, middle, right = (joined.narrow(1, start, 8) for start in (0, 8, 16))
    steps = [
        copy(x, left),
        copy(left, middle),
        copy(left, right),
        copy(joined.narrow(1, 12, 8), allocate("float32", (6, 8))),
    ]
    assert dependencies(steps) == [[], [0], [0], [1, 2]]
