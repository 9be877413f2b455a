"""The CUDA graphs of plans whose sizes vary, on a fake GPU. Every call's result is checked."""

import gc
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from cuda.bindings import driver
from fake_cuda import FakeGpu, Stream, at_address

from torch_tvm_backend import errors
from torch_tvm_backend.ir.size import Symbol, symbol
from torch_tvm_backend.ir.view import Layout, Role, round_up
from torch_tvm_backend.plan import sections
from torch_tvm_backend.plan.plan import Foreign, FunctionCall, KernelLaunch, Plan, Slot, Whole, Window
from torch_tvm_backend.runtime import replay, staging
from torch_tvm_backend.runtime.executable import Executable
from torch_tvm_backend.runtime.program import Program
from torch_tvm_backend.runtime.workspace import Workspace

PLAIN, CAPTURED, REPLAYED, COPIED = "launch", "launch capture", "replay", "copy replay copy"
LAUNCHES, TOP, USES_TO_EVICT = 8, 2**14, 16


@pytest.fixture
def gpu(monkeypatch):
    return FakeGpu(monkeypatch)


@pytest.fixture
def budget(monkeypatch):
    return lambda **changes: monkeypatch.setattr(
        replay, "ONE_OF_MANY_SIZES", replay.ONE_OF_MANY_SIZES._replace(**changes)
    )


class Model:
    """For each of `count` inputs, x plus LAUNCHES times a weight. A `library` function is applied halfway."""

    def __init__(self, gpu, ends=(2, TOP), *, count=1, library=None, capturable=True, donates=False, **options):
        self._gpu, self._library, self.weight, self.kept = gpu, library, torch.empty(TOP).random_(100), []
        n, second = symbol(0, *ends), symbol(1, 0, 4 * TOP)
        weight, steps, row = count, [], Layout("float32", (n,), (1,))
        for x in range(count):
            out, result = weight + 1 + x, weight + 1 + count + x
            sources = [(x, 0), *itertools.islice(itertools.cycle([(None, 0), (None, second)]), LAUNCHES - 1)]
            for turn, (source, target) in enumerate(itertools.pairwise([*sources, (out, 0)])):
                if library and turn == LAUNCHES // 2:
                    operand = Window(None, "float32", (n,), (1,), source[1] // 4)
                    how = {"args": (operand,), "kwargs": {}, "results": (result,), "writes": (result,), "releases": ()}
                    steps.append(FunctionCall(name="library", function=Foreign(library), capturable=capturable, **how))
                    source = (result, 0)
                writes = () if target[0] is None else (out,)
                steps.append(
                    KernelLaunch(name="add", writes=writes, operands=(source, (weight, 0), target), symbols=(0,))
                )
        roles = [*[Role.INPUT] * count, Role.WEIGHT, *[Role.OUTPUT] * count, *[Role.TEMPORARY] * count]
        slots = tuple(Slot(role, Layout("float32", (TOP,), (1,)) if role is Role.WEIGHT else row) for role in roles)
        outputs, donated = tuple(Whole(weight + 1 + x) for x in range(count)), tuple(range(count * donates))
        places = ((round_up(4 * n, 256),), (second + round_up(4 * n, 256),))
        plan = Plan(
            "cuda:0", count + 1, slots, (), 8 * TOP, tuple(steps), outputs, donated, (Symbol(0, *ends),), places
        )
        options = {"cuda_graphs": True, "samples_weights": False, "strict": True} | options
        self.program = Program(Executable(plan, {"add": self._add}), None, [weight], None, **options)

    def _add(self, *arguments):
        *operands, n = arguments
        a, b, out = (at_address(base + at, n) for base, at in zip(operands[::2], operands[1::2], strict=True))
        assert not any(each.data_ptr() % 16 for each in (a, b, out))
        self._gpu.launch(lambda: torch.add(a, b, out=out))

    def wanted(self, x):
        half = LAUNCHES // 2 * self.weight[: len(x)]
        return (self._library or torch.clone)(x + half) + half

    def __call__(self, *inputs):
        """Runs on new values in the inputs, and returns what the host issued."""
        self.args = [*(x.random_(100) for x in inputs), self.weight]
        wanted = list(map(self.wanted, inputs))
        self._gpu.issued()
        results = self.program(self.args, (len(inputs[0]),))
        assert len(results) == len(wanted) and all(map(torch.equal, results, wanted))
        return self._gpu.issued()

    def elsewhere(self, n):
        """At addresses that no other call has."""
        self.kept.append(torch.empty(n))
        return self(self.kept[-1])


def test_a_size_is_captured_after_its_second_launch(gpu):
    model, inputs = Model(gpu), [torch.empty(n) for n in (900, 7, 333)]
    assert [[model(x) for x in inputs] for _ in range(4)] == [[each] * 3 for each in (PLAIN, CAPTURED, *[REPLAYED] * 2)]
    assert len(gpu.graphs) == 3 and model.program.replays


def test_a_size_whose_addresses_never_recur_is_copied_through_one_graph(gpu):
    model, sizes = Model(gpu), (900, 7, 333)
    rounds = [{model.elsewhere(n) for n in sizes} for _ in range(50)]
    assert rounds == [{PLAIN}, {CAPTURED}, *[{COPIED}] * 48] and len(gpu.graphs) == 3


def test_addresses_that_recur_are_spared_the_copies(gpu):
    model, (x, y) = Model(gpu), (torch.empty(50) for _ in range(2))
    assert [model.elsewhere(50) for _ in range(2)] == [PLAIN, CAPTURED]
    assert [model(x) for _ in range(3)] == [COPIED, f"{COPIED} capture", REPLAYED]
    assert [model(y) for _ in range(65)] == [*[COPIED] * 63, f"{COPIED} capture", REPLAYED]


def test_many_tensors_are_copied_together(gpu):
    model = Model(gpu, count=6)
    inputs = [[torch.empty(50) for _ in range(6)] for _ in range(4)]
    assert [model(*each) for each in inputs] == [PLAIN, CAPTURED, COPIED, COPIED]


def test_results_are_the_callers_own(gpu):
    model = Model(gpu)
    inputs = [torch.empty(n).random_(100) for n in (90, 30) * 5]
    results = [model.program([x, model.weight], (len(x),))[0] for x in inputs]
    assert gpu.issued().endswith(COPIED) and all(map(torch.equal, results, map(model.wanted, inputs)))


def test_an_unaligned_input_is_served(gpu):
    model, inputs = Model(gpu), [gpu.allocator.empty((51,), (1,), torch.float32)[1:] for _ in range(3)]
    assert [model(x) for x in (*inputs, *inputs)][2:] == [COPIED, f"{COPIED} capture", COPIED, COPIED]


def test_memory_follows_the_largest_size_and_not_the_top_of_the_range(gpu):
    model, small = Model(gpu), torch.empty(64)
    assert [model(small) for _ in range(3)] == [PLAIN, CAPTURED, REPLAYED]
    assert gpu.allocator.in_use <= 2 * 4 * 4 * 64  # two temporaries, an input and an output, and as much to spare
    assert model.elsewhere(128) == PLAIN and model(small) == REPLAYED
    assert model.elsewhere(TOP) == PLAIN and not gpu.graphs
    assert [model(small) for _ in range(4)][-1] == REPLAYED
    assert gpu.allocator.in_use <= 2 * 4 * 4 * TOP


def test_the_ranges_of_a_graph_share_their_memory_and_take_turns(gpu):
    low, high, workspace = Model(gpu, (2, 99)), Model(gpu, (100, TOP)), Workspace()
    low.program.workspace = high.program.workspace = workspace
    assert [high.elsewhere(500) for _ in range(3)] == [PLAIN, CAPTURED, COPIED]
    before, first, second = gpu.allocator.in_use, gpu.stream, Stream(1)
    with gpu.on(second):
        assert [low.elsewhere(50) for _ in range(3)] == [PLAIN, CAPTURED, COPIED]
    assert high.elsewhere(500) == COPIED and gpu.allocator.in_use == before
    assert (first.awaited, second.awaited) == ([second], [first])
    assert high.elsewhere(TOP) == PLAIN and not gpu.graphs and low.elsewhere(50) == PLAIN


def test_threads_share_a_workspace(gpu):
    models, workspace = [Model(gpu) for _ in range(3)], Workspace()
    for model in models:
        model.program.workspace = workspace
        assert [model.elsewhere(999) for _ in range(3)][-1] == COPIED

    def serve(model):
        inputs = [torch.empty(999).random_(100) for _ in range(100)]
        return [(model.program([x, model.weight], (999,))[0], x) for x in inputs]

    with ThreadPoolExecutor(3) as pool:
        served = list(pool.map(serve, models))
    assert all(
        torch.equal(got, model.wanted(x)) for model, pairs in zip(models, served, strict=True) for got, x in pairs
    )


def test_graphs_and_sizes_are_bounded_and_an_idle_graph_gives_way(gpu, budget, monkeypatch):
    budget(nodes=20 * (LAUNCHES + replay._NODES_OF_A_GRAPH))
    monkeypatch.setattr(replay, "_REMEMBERED_SIZES", 8)
    model = Model(gpu)
    issued = [model.elsewhere(n) for n in range(200, 2, -1) for _ in range(2)]
    assert issued.count(CAPTURED) == len(gpu.graphs) == 20
    assert len(model.program.replays[0].sizes) <= 20 + 2 * 8
    assert model.elsewhere(200) == COPIED
    assert [model.elsewhere(201) for _ in range(USES_TO_EVICT + 1)][-3:] == [PLAIN, CAPTURED, COPIED]
    assert [model.elsewhere(n) for n in (200, 199, 198)] == [COPIED, PLAIN, COPIED] and len(gpu.graphs) == 20


def test_calls_that_take_more_memory_may_have_more_graphs(gpu, budget, monkeypatch):
    budget(nodes=0)
    monkeypatch.setattr(replay, "_NODE_BYTES", 1)
    model, nodes = Model(gpu), LAUNCHES + replay._NODES_OF_A_GRAPH
    assert [model.elsewhere(n) for n in range(200, 160, -1) for _ in range(2)].count(CAPTURED) == 16
    for n in range(2048, 1948, -1):
        model.elsewhere(n), model.elsewhere(n)
    call_bytes = model.program.main.at([2048]).arena_bytes + 2 * 4 * 2048
    assert 16 < len(gpu.graphs) == call_bytes // 8 // nodes < 100


def test_a_call_that_is_cut_in_two_counts_all_its_memory(gpu, monkeypatch):
    monkeypatch.setattr(sections, "_LEAST_SAVING", 1)
    model = Model(gpu, count=2, donates=True, keeps_arena=False)
    model(torch.empty(100), torch.empty(100))
    assert len(model.program.main.sections) == 2
    assert model.program.workspace.call_bytes == model.program.main.at([100]).arena_bytes + 4 * 400


def test_more_sizes_in_use_than_graphs_do_not_evict_each_other(gpu, budget):
    budget(nodes=0)
    model = Model(gpu)
    issued = [model.elsewhere(n) for _ in range(2 * USES_TO_EVICT) for n in range(22, 2, -1)]
    assert issued.count(CAPTURED) == 16 and issued[-20:].count(COPIED) == 16


def test_a_training_loop_reaches_replays_and_gives_up_what_is_donated(gpu, budget, monkeypatch):
    monkeypatch.setattr(sections, "_LEAST_SAVING", 1)
    budget(staged_bytes=0, small_arena=0)
    model, rng = Model(gpu, count=2, donates=True, keeps_arena=False), random.Random(0)
    batches = [(torch.empty(n), torch.empty(n)) for n in range(10, 490, 10)]
    epochs = [{model(*batch) for batch in rng.sample(batches, 48)} for _ in range(4)]
    assert epochs[0] == {PLAIN} and epochs[3] == {f"{REPLAYED} {REPLAYED}"}
    assert model.args[:2] == [None, None] and not gpu.allocator.in_use
    squatter = gpu.allocator.empty((model.program.main.at([10]).arena_bytes,), (1,), torch.uint8).zero_()
    assert REPLAYED not in model(*batches[0]) and not squatter.any()


def test_addresses_that_settle_late_replace_the_stale_graphs_of_their_size(gpu, budget):
    budget(staged_bytes=0)
    model, inputs = Model(gpu), [torch.empty(50) for _ in range(9)]
    waits = [[model(x) for _ in range(20)].index(REPLAYED) for x in inputs]
    assert waits == [2, 2, 2, 2, 2, 4, 8, 16, 16] and len(gpu.graphs) == 4


def test_a_size_without_a_graph_takes_the_room_of_a_stale_one_at_once(gpu, budget):
    budget(nodes=0, staged_bytes=0)
    model, inputs = Model(gpu), {n: [torch.empty(n), torch.empty(n)] for n in range(60, 51, -1)}
    for n in range(60, 52, -1):
        assert [model(x) for x in inputs[n] for _ in range(3)] == [PLAIN, CAPTURED, REPLAYED] * 2
    assert [model(inputs[52][0]) for _ in range(3)] == [PLAIN, CAPTURED, REPLAYED] and len(gpu.graphs) == 16
    assert all(model(inputs[n][1]) == REPLAYED for n in range(60, 52, -1)) and model(inputs[60][0]) == PLAIN


def test_a_small_training_step_is_replayed_whatever_its_addresses(gpu):
    model, issued = Model(gpu, keeps_arena=False), []
    for _ in range(5):
        issued.append(model.elsewhere(70))
        model.kept.append(gpu.allocator.empty((model.program.main.at([70]).arena_bytes,), (1,), torch.uint8))
    assert issued == [PLAIN, CAPTURED, COPIED, COPIED, COPIED]


def test_large_tensors_are_not_copied_but_small_ones_beside_them_are(gpu, budget, monkeypatch):
    """The output's slot is made twice as long, so that only the input is small."""
    budget(staged_bytes=1000)
    monkeypatch.setattr(staging, "_SMALL_BYTES", 400)
    model = Model(gpu)
    main = model.program.main
    x, weight, out, *others = main.plan.slots
    spread = replace(out, layout=replace(out.layout, shape=(2 * out.layout.shape[0],)))
    model.program.main = Executable(replace(main.plan, slots=(x, weight, spread, *others)), main.kernels)
    inputs, issued = [torch.empty(100).random_(100) for _ in range(4)], []
    for x in inputs:
        assert torch.equal(model.program([x, model.weight], (100,))[0][:100], model.wanted(x))
        issued.append(gpu.issued())
    assert issued == [PLAIN, CAPTURED, "copy replay", "copy replay"]


def test_a_library_call_is_probed_once_for_all_sizes(gpu):
    model = Model(gpu, library=lambda x: x.cumsum(0))
    assert model.elsewhere(40) == "launch capture replay launch"
    assert [[model.elsewhere(n) for n in (90, 20)] for _ in range(3)] == [[PLAIN] * 2, [CAPTURED] * 2, [COPIED] * 2]


def test_a_plan_without_the_library_serves_sizes_that_have_no_graph(gpu):
    calls = []
    own = Model(gpu).program.main
    model = Model(gpu, library=lambda x: calls.append(len(x)) or x.clone(), library_free=own)
    model.wanted = lambda x: x + LAUNCHES * model.weight[: len(x)]
    model.elsewhere(40)  # which probes the library
    calls.clear()
    assert {model.elsewhere(n) for n in (900, 20, 333)} == {PLAIN} and not calls
    assert [model.elsewhere(20) for _ in range(2)] == [CAPTURED, COPIED] and calls == [20, 20]


def test_a_call_between_two_graphs_may_call_the_same_program(gpu):
    def library(x):
        if len(x) == 90:
            inner = torch.empty(30).random_(100)
            assert torch.equal(model.program([inner, model.weight], (30,))[0], model.wanted(inner))
        return x + 1

    model = Model(gpu, library=library, capturable=False)
    x = torch.empty(90)
    assert REPLAYED in [model(x) for _ in range(4)][-1]


def test_graphs_follow_the_weights_and_end_with_their_program(gpu):
    model, x = Model(gpu), torch.empty(9)
    for _ in range(2):
        model.weight = torch.empty(TOP).random_(100)
        assert [model(x) for _ in range(3)] == [PLAIN, CAPTURED, REPLAYED] and len(gpu.graphs) == 1
    model.program = None
    gc.collect()
    assert not gpu.graphs and not gpu.allocator.in_use


def test_under_strict_captures_that_keep_failing_raise(gpu):
    model, x = Model(gpu), torch.empty(9)
    gpu.capture_failures = [driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED] * 3
    with pytest.raises(errors.CompileError, match="INVALIDATED"):
        for _ in range(8):
            model(x)


def test_a_size_outside_the_range_is_refused(gpu):
    with pytest.raises(ValueError, match=r"\(100,\) are outside.*2\.\.99"):
        Model(gpu, (2, 99))(torch.empty(100))
