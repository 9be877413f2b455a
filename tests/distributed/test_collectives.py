"""The order of collectives, and their memory, in one process. A fake peer answers each only when it is waited for."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.distributed._functional_collectives
from support import compile_and_run, slow
from torch import nn
from torch.testing import assert_close

from torch_tvm_backend import compiler, passes
from torch_tvm_backend.compat.torch_internals import storage_id
from torch_tvm_backend.errors import CompileError, FallbackWarning
from torch_tvm_backend.ir.steps import Collective, Wait
from torch_tvm_backend.passes.memory.schedule import on_streams
from torch_tvm_backend.plan.build import make_plan
from torch_tvm_backend.plan.sections import sections_of
from torch_tvm_backend.runtime import lockstep

c10d = torch.ops._c10d_functional
wait = c10d.wait_tensor


def reduce(x, tag):
    """The tag stands where the group's name would, and tells the collectives apart."""
    return c10d.all_reduce(x, "sum", tag)


def gather(x, tag):
    return c10d.all_gather_into_tensor(x, 2, tag)


class Peer:
    """Its tensors are twice ours. A result is NaN until its wait, which reads the operand only then."""

    def __init__(self):
        self.log, self.pending = [], {}

    def _start(self, x, tag, compute):
        result = torch.full(compute(x).shape, torch.nan)
        self.log.append(f"start {tag}")
        self.pending[storage_id(result)] = tag, result, compute, x, x.clone()
        return result

    def all_reduce(self, x, op, tag):
        return self._start(x, tag, lambda x: 3 * x)

    def all_reduce_coalesced(self, xs, op, tag):
        return [self.all_reduce(x, op, f"{tag}{n}") for n, x in enumerate(xs)]

    def broadcast(self, x, source, tag):
        """Its result is contiguous, while its fake has the operand's strides."""
        return self._start(x, tag, lambda x: 2 * x)

    def all_gather_into_tensor(self, x, size, tag):
        return self._start(x, tag, lambda x: torch.cat([x, 2 * x]))

    def wait_tensor(self, tensor):
        if storage_id(tensor) in self.pending:
            tag, result, compute, x, at_start = self.pending.pop(storage_id(tensor))
            assert torch.equal(x, at_start), f"the operand of {tag} was overwritten before its wait"
            self.log.append(f"wait {tag}")
            result.data.copy_(compute(x))
        return tensor

    def during(self, function, *args):
        """The results, and what was started and waited for. The caller waits for whatever is left."""
        self.log = []
        with torch.set_grad_enabled(any(x.requires_grad for x in args)):
            results = function(*args)
        self.log.append("return")
        for _, result, *_ in list(self.pending.values()):
            self.wait_tensor(result)
        return results, self.log


@pytest.fixture
def peer():
    peer = Peer()
    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        for name in ("all_reduce", "all_reduce_coalesced", "broadcast", "all_gather_into_tensor", "wait_tensor"):
            library.impl(name, getattr(peer, name), "CPU")
        yield peer


def compiled(function, dynamic=False, **options):
    options = {"strict": True, "tune": "off", **options}
    return torch.compile(function, backend="tvm", fullgraph=True, dynamic=dynamic, options=options)


def assert_like_eager(peer, function, *, sizes=(8, 8), dynamic=False, **options):
    ours = compiled(function, dynamic, **options)
    with compiler.observe() as seen:
        for size in sizes:
            x = torch.randn(size, 16)
            mine, theirs = x.clone(), x.clone()
            (got, log), (want, wanted_log) = peer.during(ours, mine), peer.during(function, theirs)
            assert log == wanted_log
            assert_close((got, mine), (want, theirs), atol=1e-4, rtol=1e-4)
    assert seen
    return seen


def churn(x):
    """Temporaries that would fit in the memory of a dead one."""
    for _ in range(3):
        x = x.softmax(0).softmax(1)
    return x


class Mixed(nn.Module):
    """A collective of weights alone, one whose result is unused, two alike, and two in flight at once."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 16) / 4)

    def forward(self, x):
        weight = wait(reduce(self.weight * 2, "weight"))
        wait(reduce(x + 1, "unused"))
        hidden = x @ weight
        first, second = reduce(hidden, "twice"), reduce(hidden, "twice")
        other = churn(x)
        return wait(second) * other + wait(first)


@pytest.mark.parametrize(
    "options",
    [{}, {"freeze": True, "tune": "quick"}, {"verify": True}, slow({"dynamic": True, "sizes": (5, 6, 40)})],
    ids=str,
)
def test_each_runs_once_and_in_order(peer, options):
    assert_like_eager(peer, Mixed(), **options)


def test_background_compilation_runs_none(peer, in_background):
    model, x = Mixed(), torch.randn(300, 16)
    ours, (want, log) = compiled(model, dynamic=True), peer.during(model, x)
    peer.during(ours, x[:3].clone())
    with compiler.observe() as seen:
        assert peer.during(ours, x)[1] == log
        in_background.wait()
    assert seen and peer.log == log
    got, later_log = peer.during(ours, x)
    assert later_log == log
    assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_a_training_step_runs_those_of_eager(peer):
    class Summed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, tag):
            ctx.tag = tag
            return wait(reduce(x, tag))

        @staticmethod
        def backward(ctx, gradient):
            return wait(reduce(gradient, f"{ctx.tag} gradient")), None

    def loss(x):
        wait(reduce(x.detach() + 1, "unused"))
        hidden = Summed.apply(x.sin(), "first")
        return (Summed.apply(hidden, "twice").cos() * Summed.apply(hidden, "twice")).sum()

    x, ours = torch.randn(8, 16, requires_grad=True), compiled(loss)
    with compiler.observe() as seen:
        got, log = peer.during(lambda x: torch.autograd.grad(ours(x), x), x)
    want, wanted_log = peer.during(lambda x: torch.autograd.grad(loss(x), x), x)
    assert log == wanted_log and len(seen) == 2
    assert_close(got, want, atol=1e-4, rtol=1e-4)


def operand_in_the_arena(x):
    started = gather(x.softmax(1), "a")
    return churn(x), wait(started)


def operand_written_after_the_wait(x):
    started = gather(x, "a")
    new = churn(x) + 1
    result = wait(started)
    x.copy_(new)
    return result


def result_with_other_strides(x):
    return wait(c10d.broadcast((x + 1).t(), 0, "a")) + 1


def view_before_the_wait(x):
    return wait(reduce(x + 1, "a").t()[1:]) + 1


def result_read_by_its_first_name(x):
    started = reduce(x + 1, "a")
    row = started[1]
    wait(started)
    return started * row


def waited_for_by_the_caller(x):
    return gather(x.softmax(1), "a"), churn(x)


def coalesced(x):
    first, second = c10d.all_reduce_coalesced([x.softmax(0), x.softmax(1)], "sum", "a")
    return churn(wait(first)) + wait(second)


def wait_for_nothing(x):
    return wait(x.softmax(1)), churn(x), wait(wait(reduce(x, "a")))


@pytest.mark.parametrize(
    "program",
    [
        operand_in_the_arena,
        operand_written_after_the_wait,
        result_with_other_strides,
        view_before_the_wait,
        result_read_by_its_first_name,
        waited_for_by_the_caller,
        coalesced,
        wait_for_nothing,
    ],
)
def test_memory_is_left_alone_until_the_wait(peer, program):
    assert_like_eager(peer, program)


@pytest.mark.parametrize("writes", [False, True])
def test_an_input_may_be_in_flight(peer, writes):
    def finish(y, x):
        before, row = x.softmax(1), y[1]
        wait(y)
        result = before * y + row
        return (result, y.add_(1)) if writes else result

    x = torch.randn(8, 16)
    ours = compiled(finish)
    for _ in range(2):
        assert_close(ours(reduce(x, "a"), x), finish(reduce(x, "a"), x))
    assert not peer.pending


def test_a_graph_with_a_receive_runs_in_pytorch():
    if not hasattr(c10d, "irecv"):
        pytest.skip("this release of PyTorch traces no receive")

    def receive(x):
        buffer = torch.zeros_like(x)
        wait(c10d.irecv(buffer, 1, 0, "a"))
        return buffer + x

    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        library.impl("irecv", lambda tensor, *_: tensor.fill_(2), "CPU")
        with pytest.warns(FallbackWarning, match="irecv"):
            assert compiled(receive)(torch.ones(3)).tolist() == [3, 3, 3]


def independent_work(x):
    summed = wait(reduce(x.softmax(1), "a"))
    return churn(x).sum(0) @ summed.t()


def kinds(steps):
    """S for a start, W for a wait, k for a run of kernels."""
    letters = ("W" if isinstance(s, Wait) else "S" if isinstance(s, Collective) else "k" for s in steps)
    return "".join(letter for letter, _ in itertools.groupby(letters))


def test_independent_kernels_run_before_the_wait(peer):
    (compilation,) = assert_like_eager(peer, independent_work)
    assert kinds(compilation.graph.steps) == "kSkWk"
    assert "clone" not in [getattr(step, "name", "") for step in compilation.graph.steps]


def test_on_a_gpu_they_stand_between_the_graphs(peer, cuda_like):
    if cuda_like() != "cpu":
        pytest.skip("the fake peer is on the CPU")
    (compilation,) = assert_like_eager(peer, independent_work)
    schedule = on_streams(compilation.graph.steps)
    plan = make_plan(compilation.graph, schedule, "cuda:0", lambda launch: launch.name)
    sections = [(kinds(schedule.steps[n] for n in each.numbers), each.capturable) for each in sections_of(plan)]
    assert sections == [("k", True), ("S", False), ("k", True), ("W", False), ("k", True)]
    for number in (n for n, step in enumerate(schedule.steps) if isinstance(step, Collective)):
        assert schedule.finished[number] == 2**number - 1
        assert all(finished >> number & 1 for finished in schedule.finished[number + 1 :])


@pytest.mark.parametrize(
    ("program", "how", "is_captured"),
    [
        (lambda x: wait(reduce(x.sin(), "a")).cos(), {}, True),
        (lambda x: wait(gather(x, "a")), {}, True),
        (lambda x: reduce(x.sin(), "a"), {}, False),  # the caller waits for it
        (lambda x: wait(reduce(x.sin_(), "a")).cos(), {}, False),  # an input is written where it lies
        (lambda x: wait(reduce(x, "a")) + 0 * torch.rand_like(x), {}, False),
        (lambda x: wait(reduce(x.sin(), "a")).cos(), {"dynamic": True}, False),
    ],
)
def test_collectives_are_captured_only_if_the_whole_call_is_one_graph(peer, monkeypatch, program, how, is_captured):
    (compilation,) = assert_like_eager(peer, program, **how)
    plan = replace(compilation.program.main.plan, device="cuda:0")
    assert not lockstep.is_in_lockstep(lockstep.with_collectives_captured(plan, []))
    monkeypatch.setattr(lockstep, "_uses_nccl", lambda: True)
    plan = lockstep.with_collectives_captured(plan, [])
    assert lockstep.is_in_lockstep(plan) == is_captured and (len(sections_of(plan)) == 1 or not is_captured)


@pytest.mark.parametrize("change", [lambda a, b: [*b, *a], lambda a, b: a, lambda a, b: [*a, *a, *b]])
def test_a_pass_that_disturbs_them_is_caught(peer, monkeypatch, change):
    def sink_waits(graph):
        graph.steps = change(graph.steps[:2], graph.steps[2:])

    def program(x):
        first = wait(reduce(x, "a"))
        wait(reduce(x, "b"))
        return first

    monkeypatch.setattr(passes, "sink_waits", sink_waits)
    with pytest.raises(CompileError, match="a collective was dropped, repeated or moved"):
        compile_and_run(program, torch.randn(3))
    assert not peer.log
