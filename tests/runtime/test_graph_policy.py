"""When a plan's CUDA graphs are captured, replayed and evicted, on a fake GPU. Every call's result is checked."""

import gc
import itertools

import pytest
import torch
from cuda.bindings import driver
from fake_cuda import FakeGpu, Stream, at_address

from torch_tvm_backend import errors
from torch_tvm_backend.compat import torch_internals
from torch_tvm_backend.ir.view import Layout, Role
from torch_tvm_backend.plan.plan import Foreign, FunctionCall, KernelLaunch, Plan, Slot, Whole
from torch_tvm_backend.runtime import capture, lockstep
from torch_tvm_backend.runtime.executable import Executable
from torch_tvm_backend.runtime.program import Program

MAX_GRAPHS, USES_TO_EVICT = 16, 1000
FEW, MANY = 3, 8  # launches: fewer and more than copying a call through costs
PLAIN, CAPTURED, REPLAYED, COPIED = "launch", "launch capture", "replay", "copy replay copy"
SPOILED, OUT_OF_MEMORY = driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
X, WEIGHT, STATE, OUT, BEFORE_CALL, AFTER_CALL = range(6)  # slots


@pytest.fixture
def gpu(monkeypatch):
    return FakeGpu(monkeypatch)


@pytest.fixture
def warned(monkeypatch):
    messages = []
    monkeypatch.setattr("torch_tvm_backend.runtime.program.warn_once", lambda key, message: messages.append(message))
    return messages


class Model:
    """x plus `launches` times a weight. `updates` is a slot to which the weight is added in place too.

    A `library` function is applied halfway.
    """

    def __init__(self, gpu, launches=MANY, *, size=4, updates=None, library=None, capturable=True, **options):
        self._gpu, self._launches, self._size, self._updates, self._library = gpu, launches, size, updates, library
        self.weight, self.state, self.results = self.tensor(), self.tensor(), []
        places = [X, *[None] * (launches - 1), OUT]
        steps = [self._addition(*pair) for pair in itertools.pairwise(places)]
        if library:
            call = FunctionCall(
                name="library",
                writes=(AFTER_CALL,),
                function=Foreign(library),
                args=(Whole(BEFORE_CALL),),
                kwargs={},
                results=(AFTER_CALL,),
                releases=(),
                capturable=capturable,
            )
            half = launches // 2
            steps[half - 1 : half + 1] = self._addition(None, BEFORE_CALL), call, self._addition(AFTER_CALL, None)
        steps += [] if updates is None else [self._addition(updates, updates)]
        roles = Role.INPUT, Role.WEIGHT, Role.STATE, Role.OUTPUT, Role.TEMPORARY, Role.TEMPORARY
        slots = tuple(Slot(role, Layout("float32", (size,), (1,))) for role in roles)
        plan = Plan("cuda:0", 3, slots, (), size * 4 + 16, tuple(steps), (Whole(OUT),))
        options = {"cuda_graphs": True, "samples_weights": False, "strict": True} | options
        self.program = Program(Executable(plan, {"add": self._add}), None, [WEIGHT], None, **options)

    @staticmethod
    def _addition(source, destination):
        writes = () if destination is None else (destination,)
        return KernelLaunch(name="add", writes=writes, operands=((source, 0), (WEIGHT, 0), (destination, 0)))

    def _add(self, *operands):
        addresses = [base + offset for base, offset in zip(operands[::2], operands[1::2], strict=True)]
        assert not any(address % 16 for address in addresses)
        a, b, out = (at_address(address, self._size) for address in addresses)
        self._gpu.launch(lambda: torch.add(a, b, out=out))

    def tensor(self):
        """Not from the fake allocator, where it would shift the addresses of results."""
        return torch.empty(self._size).random_(100)

    def tensors(self, count):
        return [self.tensor() for _ in range(count)]

    def __call__(self, x, *, keep=False):
        """Runs on new values in `x`. Returns what the host issued, with launches in a row counted as one."""
        args, half = [x.random_(100), self.weight, self.state], self._launches // 2
        wanted = (self._library or torch.clone)(x + half * self.weight) + (self._launches - half) * self.weight
        after = [each + self.weight if slot == self._updates else each.clone() for slot, each in enumerate(args)]
        self._gpu.events.clear()
        (result,) = self.program(args)
        assert torch.equal(result, wanted) and all(map(torch.equal, args, after))
        assert all(torch.equal(*pair) for pair in self.results), "an earlier result was overwritten"
        self.results += [(result, wanted)] * keep
        return self._gpu.issued()

    def warm_up(self):
        """Past the calls that are captured at first sight. Returns the two inputs that have graphs."""
        inputs = self.tensors(2)
        assert [self(x) for x in (inputs[0], *inputs)] == [PLAIN, CAPTURED, CAPTURED]
        return inputs


def test_the_second_call_is_captured_and_later_ones_only_replay(gpu):
    model = Model(gpu)
    x = model.tensor()
    assert [model(x) for _ in range(5)] == [PLAIN, CAPTURED, REPLAYED, REPLAYED, REPLAYED]
    assert len(gpu.graphs) == 1


def test_nothing_is_captured_with_graphs_switched_off(gpu):
    model = Model(gpu, cuda_graphs=False)
    x = model.tensor()
    assert {model(x) for _ in range(4)} == {PLAIN}


def test_a_few_launches_do_not_keep_a_large_arena(gpu):
    model = Model(gpu, 2, size=2**22)
    x = model.tensor()
    assert {model(x) for _ in range(3)} == {PLAIN}


def test_each_recurring_address_gets_its_own_graph(gpu):
    model = Model(gpu, FEW)
    inputs = [*model.warm_up(), *model.tensors(3)]
    assert [model(x) for x in inputs] == [REPLAYED] * 2 + [PLAIN] * 3
    assert [model(x) for x in inputs] == [REPLAYED] * 2 + [CAPTURED] * 3
    rounds = [[(model(x), gpu.last_replayed) for x in inputs] for _ in range(2)]
    assert rounds[0] == rounds[1] == [(REPLAYED, graph) for graph in gpu.graphs]


@pytest.mark.parametrize("updates", [None, X], ids=["read", "written"])
def test_inputs_that_never_recur_are_copied_through_one_graph(gpu, updates):
    model = Model(gpu, updates=updates)
    known, (first, *others) = model.warm_up(), model.tensors(30)
    assert [model(x) for x in (first, others[0])] == [PLAIN, CAPTURED]
    copied = COPIED if updates is None else f"{COPIED} copy"
    assert {model(x) for x in others[1:]} == {copied} and len(gpu.graphs) == 3
    assert [model(x) for x in (known[0], first, first)] == [REPLAYED, f"{copied} capture", REPLAYED]


def test_results_that_the_caller_keeps_are_copied_out(gpu):
    model = Model(gpu)
    x, _ = model.warm_up()
    assert [model(x, keep=True) for _ in range(8)] == [REPLAYED, PLAIN, CAPTURED, *[COPIED] * 5]


@pytest.mark.parametrize(("launches", "size"), [(FEW, 4), (MANY, 2**20)], ids=["few launches", "large tensors"])
def test_a_call_is_launched_plainly_where_copies_would_cost_more(gpu, launches, size):
    model = Model(gpu, launches, size=size)
    inputs = model.tensors(4)
    model.warm_up()
    assert {model(x) for x in inputs} == {PLAIN} and len(gpu.graphs) == 2


def test_state_is_never_copied(gpu):
    model = Model(gpu, updates=STATE)
    states, inputs, _ = model.tensors(3), model.tensors(15), model.warm_up()
    issued = []
    for model.state, x in zip(itertools.cycle(states), inputs):
        issued.append(model(x))
    assert issued == [PLAIN] * 3 + [CAPTURED] * 3 + [COPIED] * 9
    assert gpu.copied.isdisjoint(each.data_ptr() for each in (*states, model.weight))


def test_past_the_bound_only_a_frequent_address_evicts_the_oldest_graph(gpu):
    model = Model(gpu, FEW)
    inputs, late = model.tensors(MAX_GRAPHS), model.tensor()
    for x in inputs:
        assert [model(x) for _ in range(3)][-1] == REPLAYED
    oldest, *others = gpu.graphs
    assert {model(late) for _ in range(USES_TO_EVICT - 1)} == {PLAIN}
    assert list(gpu.graphs) == [oldest, *others]
    assert [model(late), model(late)] == [CAPTURED, REPLAYED]
    assert list(gpu.graphs) == [*others, gpu.last_replayed] and len(gpu.graphs) == MAX_GRAPHS
    assert [model(x) for x in inputs] == [PLAIN] + [REPLAYED] * (MAX_GRAPHS - 1)


def test_past_the_bound_calls_are_still_copied_through(gpu):
    model = Model(gpu)
    inputs = model.tensors(2 * MAX_GRAPHS)
    issued = [[model(x) for x in inputs] for _ in range(4)]
    assert set(issued[-1]) == {REPLAYED, COPIED} and len(gpu.graphs) == MAX_GRAPHS


def test_a_recurring_address_is_noticed_among_many_that_do_not(gpu):
    model = Model(gpu, FEW)
    inputs, hot, noise = model.tensors(MAX_GRAPHS), model.tensor(), model.tensors(USES_TO_EVICT)
    for x in inputs * 3:
        model(x)
    issued = [model(x) for other in noise for x in (other, hot)]
    assert set(issued[:-1]) == {PLAIN} and issued[-1] == CAPTURED


def test_a_tiny_plan_that_outgrows_the_bound_gives_its_graphs_up(gpu):
    model = Model(gpu, 2)
    inputs = model.tensors(MAX_GRAPHS + 2)
    assert CAPTURED in {model(x) for x in inputs * 3}
    assert {model(x) for x in inputs} == {PLAIN} and not gpu.graphs


def test_a_spoiled_capture_is_tried_again(gpu, warned):
    model = Model(gpu, FEW)
    inputs = model.tensors(2)
    assert model(inputs[0]) == PLAIN
    for x in inputs:  # only failures in a row count
        gpu.capture_failures = [SPOILED] * 2
        assert [model(x) for _ in range(4)] == [CAPTURED, CAPTURED, CAPTURED, REPLAYED]
    assert not warned and not model.program.capture_refusal


@pytest.mark.parametrize(
    ("failures", "strict"), [([SPOILED] * 3, False), ([OUT_OF_MEMORY], False), ([OUT_OF_MEMORY], True)]
)
def test_captures_that_keep_failing_are_given_up_with_a_warning(gpu, warned, failures, strict):
    model = Model(gpu, FEW, strict=strict)
    known, x = model.tensors(2)
    assert [model(known), model(known)] == [PLAIN, CAPTURED]
    gpu.capture_failures = list(failures)
    assert [model(x) for _ in range(6)] == [CAPTURED] * len(failures) + [PLAIN] * (6 - len(failures))
    assert len(warned) == 1 and failures[0].name in warned[0] and failures[0].name in model.program.capture_refusal
    assert model(known) == REPLAYED


def test_under_strict_captures_that_keep_failing_raise(gpu):
    model, gpu.capture_failures = Model(gpu, FEW), [SPOILED] * 3
    x = model.tensor()
    assert [model(x) for _ in range(3)] == [PLAIN, CAPTURED, CAPTURED]
    with pytest.raises(errors.CompileError, match=SPOILED.name):
        model(x)


def test_graphs_follow_the_weights(gpu):
    model = Model(gpu)
    x, first = model.tensor(), model.weight
    assert [model(x), model(x)] == [PLAIN, CAPTURED]
    model.weight = model.tensor()
    assert [model(x) for _ in range(3)] == [PLAIN, CAPTURED, REPLAYED] and len(gpu.graphs) == 2
    model.weight = first.neg_()
    assert model(x) == REPLAYED
    assert list(gpu.graphs) == [gpu.last_replayed], "the graph of weights that were freed is still there"


def test_weights_that_always_move_are_never_captured(gpu):
    model = Model(gpu)
    x = model.tensor()
    for weight in model.tensors(5):
        model.weight = weight
        assert model(x) == PLAIN


def test_graphs_end_with_their_program(gpu):
    model = Model(gpu)
    model.warm_up()
    assert gpu.graphs
    model.program = None
    gc.collect()
    assert not gpu.graphs


def test_another_stream_gets_its_own_graph_and_waits_for_the_arena(gpu):
    model, first, second = Model(gpu), gpu.stream, Stream(1)
    x = model.tensor()
    assert [model(x), model(x)] == [PLAIN, CAPTURED]
    with gpu.on(second):
        assert [model(x), model(x)] == [CAPTURED, REPLAYED]
    assert model(x) == REPLAYED
    assert (first.awaited, second.awaited) == ([second], [first])


def test_an_arena_that_is_not_kept_is_part_of_the_addresses(gpu):
    model = Model(gpu, keeps_arena=False)
    x = model.tensor()
    assert [model(x) for _ in range(3)] == [PLAIN, CAPTURED, REPLAYED]
    squatter = gpu.allocator.empty((model.program.main.plan.arena_bytes,), (1,), torch.uint8).zero_()
    assert [model(x), model(x)] == [CAPTURED, REPLAYED] and not squatter.any()


def test_an_unaligned_input_is_aligned_inside_its_graph(gpu):
    model = Model(gpu, updates=X)
    x = gpu.allocator.empty((5,), (1,), torch.float32)[1:]
    assert [model(x) for _ in range(4)] == [PLAIN, CAPTURED, REPLAYED, REPLAYED]


def test_the_users_capture_gets_the_kernels_themselves(gpu):
    model = Model(gpu)
    (x, _), results = model.warm_up(), []
    gpu.events.clear()
    args = [x, model.weight, model.state]

    def work(_):
        for _ in range(4):  # enough for addresses to recur
            results[:] = model.program(args)

    graph = capture.capture(work, capture.CaptureContext(0), allocates=True)
    assert gpu.events == ["capture"]
    x.random_(100)
    graph.launch()
    assert torch.equal(results[0], x + MANY * model.weight)


def test_a_library_call_is_probed_once_and_then_shares_the_graph(gpu):
    model = Model(gpu, library=lambda x: x.cumsum(0))
    x = model.tensor()
    assert [model(x) for _ in range(3)] == ["launch capture replay launch", CAPTURED, REPLAYED]


@pytest.mark.parametrize("reason", ["declared", "waits", "escapes", "no private pools"])
def test_a_call_that_cannot_be_captured_runs_between_two_graphs(gpu, monkeypatch, reason):
    def library(x):
        with gpu.on(Stream(0) if reason == "escapes" else gpu.stream):
            result = gpu.allocator.empty(x.shape, x.stride(), x.dtype)
            return result.copy_(x + (x.max().item() if reason == "waits" else 1))

    monkeypatch.setattr(torch_internals, "allocator_serves_captures", lambda: reason != "no private pools")
    model = Model(gpu, library=library, capturable=reason != "declared")
    x = model.tensor()
    issued = [model(x) for _ in range(5)]
    assert issued[1] == f"{CAPTURED} {CAPTURED}" and issued[-1] == f"{REPLAYED} {REPLAYED}"
    assert not model.program.capture_refusal


@pytest.mark.parametrize("moves", [False, True])
def test_ranks_record_and_replay_a_collective_in_the_same_calls_whatever_their_addresses(gpu, monkeypatch, moves):
    monkeypatch.setattr(lockstep, "_COLLECTIVE", "library")
    model = Model(gpu, 4, library=torch.neg)
    inputs = model.tensors(6)
    issued = [model(inputs[n * moves]) for n in range(6)]
    assert issued[:2] == [PLAIN, CAPTURED] and all(each.startswith(COPIED) for each in issued[2:])
    assert len(gpu.graphs) == 1
