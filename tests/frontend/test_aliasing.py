"""Inputs may share memory in one call, and lie otherwise in the next."""

import pytest
import torch
from torch.testing import assert_close

from torch_tvm_backend import errors
from torch_tvm_backend.errors import FallbackWarning
from torch_tvm_backend.runtime import overlap
from torch_tvm_backend.toolchain.builds import KernelStore

pytestmark = pytest.mark.filterwarnings("error::torch_tvm_backend.errors.FallbackWarning")
either_shapes = pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "symbolic"])


@pytest.fixture(autouse=True)
def _warn_again(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())


def compiled(function, dynamic=False):
    return torch.compile(function, backend="tvm", dynamic=dynamic, options={"strict": True, "tune": "off"})


@either_shapes
def test_gradients_follow_windows_that_move(device, dynamic):
    def loss(weight, left, right):
        return ((left * weight) * (right * weight).tanh()).sum()

    weight, stream = torch.randn(6, device=device, requires_grad=True), torch.randn(40, 6, device=device)
    run = compiled(loss, dynamic)
    for pair in ((stream[2:6], stream[3:7]), (stream[9:13], stream[4:8]), (stream[2:6], torch.randn_like(stream[:4]))):
        assert_close(*(torch.autograd.grad(each(weight, *pair), weight) for each in (run, loss)))


@either_shapes
def test_a_result_is_a_view_of_the_input_that_it_came_from(device, dynamic):
    def ends(left, right):
        return left + 1, right[1:].t(), right

    stream, run = torch.randn(20, 6, device=device), compiled(ends, dynamic)
    for pair in ((stream[2:6], stream[6:10]), (stream[8:12], stream[3:7]), (stream[2:6], torch.randn_like(stream[:4]))):
        got, want = run(*pair), ends(*pair)
        assert_close(got, want)
        assert [view.data_ptr() for view in got[1:]] == [view.data_ptr() for view in want[1:]]


def write_then_read(target, source):
    target.mul_(2).add_(source)
    return source + target.flip(0)


def assert_writes_like_eager(run, memory, cut):
    ours, theirs = memory.clone(), memory.clone()
    assert_close((run(*cut(ours)), ours), (write_then_read(*cut(theirs)), theirs))


@pytest.fixture(params=["c", "python"])
def with_either_check(request, monkeypatch):
    real = KernelStore.c_library
    if request.param == "python":
        monkeypatch.setattr(KernelStore, "c_library", lambda s, file: None if file == overlap.SOURCE else real(s, file))


@either_shapes
@pytest.mark.parametrize("first", ["apart", "overlapping"])
@pytest.mark.usefixtures("with_either_check")
def test_a_written_input_may_overlap_another_in_any_call(device, dynamic, first):
    def read_twice(target, source):
        before = source * 1
        target.mul_(2)
        return before + source

    run, memory = compiled(read_twice, dynamic), torch.randn(20, 6, device=device)
    ours, starts = memory.clone(), [(2, 8)] * 3 + [(2, 4), (2, 6), (8, 5), (12, 2), (12, 2), (12, 12), (12, 12)]
    with pytest.warns(FallbackWarning, match="overlaps another input"):
        for a, b in starts[3 * (first == "overlapping") :]:
            assert_close(run(ours[a : a + 4], ours[b : b + 4]), read_twice(memory[a : a + 4], memory[b : b + 4]))
            assert_close(ours, memory)


@either_shapes
def test_neighbouring_and_interleaved_views_stay_compiled(device, dynamic):
    for cut in (lambda m: m.chunk(2), lambda m: m.chunk(2, 1), lambda m: (m[:, ::2], m[:, 1::2])):
        torch._dynamo.reset()
        run = compiled(write_then_read, dynamic)
        for _ in range(4):
            assert_writes_like_eager(run, torch.randn(10, 8, device=device), cut)


def test_a_buffer_that_is_written_may_come_back_as_an_input(device):
    class Running(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(8, device=device))

        def forward(self, x):
            self.total.add_(1)
            return x * self.total

    ours, theirs = Running(), Running()
    run = compiled(ours)
    assert_close(run(x := torch.randn(8, device=device)), theirs(x))
    with pytest.warns(FallbackWarning, match="overlaps"):
        assert_close(run(ours.total[:]), theirs(theirs.total[:]))


def test_gradients_pass_through_a_write_to_overlapping_inputs(device):
    def scale_first(first, second):
        first.mul_(3)
        return (first * second).sum()

    def gradient(function, start):
        leaf = torch.arange(12.0, device=device).requires_grad_()
        values = leaf * 1
        return torch.autograd.grad(function(values[:4], values[start : start + 4]), leaf)

    run = compiled(scale_first)
    with pytest.warns(FallbackWarning, match="overlaps"):
        for start in (6, 2):
            assert_close(gradient(run, start), gradient(scale_first, start))


def test_the_gradient_of_a_result_whose_windows_overlap(device):
    def windows(x):
        return x.sin().unfold(0, 4, 3)

    x, upstream = torch.randn(16, device=device, requires_grad=True), torch.randn(5, 4, device=device)
    assert_close(*(torch.autograd.grad(each(x), x, upstream) for each in (compiled(windows), windows)))
