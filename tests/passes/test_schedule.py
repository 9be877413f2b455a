"""Branches of a CUDA graph must follow their inputs, and never share memory while they could overlap."""

import itertools
import random

import pytest

from torch_tvm_backend.ir import expr as E
from torch_tvm_backend.ir.graph import Graph
from torch_tvm_backend.ir.hazards import dependencies
from torch_tvm_backend.ir.size import Symbol, evaluate, symbol
from torch_tvm_backend.ir.steps import Call, Launch, Loop, copy
from torch_tvm_backend.ir.view import Role, allocate
from torch_tvm_backend.passes.memory.arena import plan_memory
from torch_tvm_backend.passes.memory.schedule import on_streams


def launch(*sources, size=64):
    loads = [E.load(source.narrow(0, 0, 1).expand((size,))) for source in sources]
    return Launch("loop", None, Loop(allocate("float32", (size,)), sum(loads[1:], loads[0])), {})


def graph_of(x, steps):
    return Graph([x], {}, steps, steps[-1].outputs())


def random_graph(rng):
    values, steps = [allocate("float32", (64,))], []
    for _ in range(40):
        sources = rng.sample(values[-6:], min(len(values), rng.randint(1, 2)))
        call = Call("call", None, tuple(sources), (allocate("float32", (64,)),), capturable=rng.random() < 0.8)
        steps.append(call if rng.random() < 0.2 else launch(*sources, size=64 * rng.randint(1, 9)))
        values += steps[-1].outputs()
    return graph_of(values[0], steps)


def predecessors(schedule):
    """What a GPU guarantees, from the streams and the waits alone."""
    before = []
    for number in range(len(schedule.steps)):
        direct = range(number)
        if number in schedule.streams:
            start = max((n + 1 for n in direct if n not in schedule.streams), default=0)
            same_stream = [n for n in direct[start:] if schedule.streams[n] == schedule.streams[number]]
            direct = [*range(start), *same_stream, *schedule.waits[number]]
        before.append(set(direct).union(*(before[n] for n in direct)))
    return before


@pytest.mark.parametrize("seed", range(20))
def test_branches_are_ordered_and_share_memory_safely(seed):
    graph = random_graph(random.Random(seed))
    schedule = on_streams(graph.steps)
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


@pytest.mark.parametrize("seed", range(5))
def test_the_arena_closes_up_at_smaller_sizes_and_keeps_its_buffers_apart(seed):
    rng, n, m = random.Random(seed), symbol(0, 9, 128), symbol(1, 2, 64)
    values, steps = [allocate("float32", (64,))], []
    for _ in range(40):
        size = rng.choice([n * m * 24, n * n, 7 * m + 1, 100, (n + 1) // 2 * m])
        steps.append(launch(*rng.sample(values[-6:], min(len(values), 2)), size=size))
        values += steps[-1].outputs()
    symbols, schedule = (*n.symbols, *m.symbols), on_streams(steps)
    plan = plan_memory(Graph(values[:1], {}, steps, values[-1:], symbols=symbols), schedule)
    before, writer = predecessors(schedule), {step.writes()[0]: k for k, step in enumerate(schedule.steps)}
    users = {v: {k for k, step in enumerate(schedule.steps) if v in step.reads()} | {w} for v, w in writer.items()}

    class ByNumber(list):
        def __getitem__(self, each: Symbol):
            return super().__getitem__(each.number)

    for sizes, most in ((128, 64), plan.size), ((128, 2), plan.size), ((9, 64), plan.size), ((31, 15), plan.size // 8):
        point = ByNumber(sizes)
        for ends in plan.places:
            point.append(end := max(evaluate(each, point) for each in ends))
        spans = {b: (evaluate(at, point), evaluate(at + b.nbytes, point)) for b, at in plan.offsets.items()}
        assert all(low % 256 == 0 and high <= end <= most for low, high in spans.values())
        for a, b in itertools.combinations(spans, 2):
            if spans[a][0] < spans[b][1] and spans[b][0] < spans[a][1]:
                assert users[a] <= before[writer[b]] or users[b] <= before[writer[a]]


@pytest.mark.parametrize(("mib", "alive"), [(1, 12), (32, 4), (512, 1)])
def test_prepared_weights_run_ahead_only_so_far(mib, alive):
    x = value = allocate("float32", (64,))
    weights, steps = [allocate("float32", (64,)) for _ in range(12)], []
    for weight in weights:
        (prepared,) = (prepare := launch(weight, size=mib * 2**18)).outputs()
        weight.buffer.role = prepared.buffer.role = Role.WEIGHT
        steps += [prepare, launch(value, prepared)]
        (value,) = steps[-1].outputs()
    plan = plan_memory(Graph([x, *weights], {}, steps, [value]), on_streams(steps))
    assert plan.size // 2**20 == alive * mib


def test_a_write_follows_the_reads_and_the_writes_before_it():
    state, x = allocate("float32", (6, 8)), allocate("float32", (3, 8))
    top, bottom = state.narrow(0, 0, 3), state.narrow(0, 3, 3)
    steps = [
        copy(top, allocate("float32", (3, 8))),
        copy(x, bottom),
        copy(x, top),
        copy(x.narrow(0, 0, 2), state.narrow(0, 2, 2)),
    ]
    assert dependencies(steps) == [[], [], [0], [0, 1, 2]]
    schedule = on_streams(steps)
    assert predecessors(schedule) == [set(), set(), {0}, {0, 1, 2}] and schedule.streams[0] != schedule.streams[1]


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
