"""Each test plants a fault in a pass. The validator alone must reject the graph: no kernel is built or run."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from torch_tvm_backend import passes
from torch_tvm_backend.errors import CompileError
from torch_tvm_backend.ir.steps import Commit, Loop
from torch_tvm_backend.ir.target import Target
from torch_tvm_backend.ir.view import Role
from torch_tvm_backend.lowering import Settings, lower
from torch_tvm_backend.passes.memory import in_place, relocate
from torch_tvm_backend.stages import run_passes

CPU = Target("cpu", "any", "x86-64", 2)


def optimized(function, *shapes):
    module = make_fx(torch.func.functionalize(function), tracing_mode="fake")(*map(torch.zeros, shapes))
    graph = lower(module, Settings(torch.device("cpu")), [])
    run_passes(graph, torch.device("cpu"), CPU, freeze=False)
    return graph


def streaming_conv(tail, x, weight):
    padded = torch.cat([tail, x], -1)
    tail.copy_(padded[..., -4:])
    return [F.conv1d(padded, weight)]


def old_and_new(state, x):
    old = state.logcumsumexp(0)
    state[1:3] = x[:2]
    return [old, state.logcumsumexp(1)]


def test_state_that_is_moved_into_a_concatenation(monkeypatch):
    shapes = (1, 8, 4), (1, 8, 16), (8, 8, 5)
    optimized(streaming_conv, *shapes)
    real = relocate.relocated

    def blind_to_state(uses, move, skip):
        with monkeypatch.context() as patch:
            patch.setattr(move.value.attr.buffer, "role", Role.TEMPORARY)
            return real(uses, move, skip)

    monkeypatch.setattr(relocate, "relocated", blind_to_state)
    with pytest.raises(CompileError, match=r"pass write_into_concatenations.*reads memory that was not written"):
        optimized(streaming_conv, *shapes)


@pytest.mark.parametrize(
    ("order", "problem"),
    [((1, 0, 2), "an old value that has been overwritten"), ((0, 2, 1), "a value before a write to it")],
)
def test_a_read_on_the_wrong_side_of_a_write(monkeypatch, order, problem):
    def reorder(graph, target):
        graph.steps = [graph.steps[n] for n in order]

    assert len(optimized(old_and_new, (4, 6), (4, 6)).steps) == 3
    monkeypatch.setattr(passes, "fuse_projections", reorder)
    with pytest.raises(CompileError, match=rf"aten\.logcumsumexp.*pass reorder.*{problem}"):
        optimized(old_and_new, (4, 6), (4, 6))


def test_a_read_of_another_part_may_cross_a_write(monkeypatch):
    def two_parts(state, x):
        old = state[:, ::2].logcumsumexp(0)
        state[:, 1::2] = x
        return [old]

    def reorder(graph, target):
        graph.steps = graph.steps[::-1]

    monkeypatch.setattr(passes, "fuse_projections", reorder)
    assert isinstance(optimized(two_parts, (4, 6), (4, 3)).steps[0], Loop)


@pytest.mark.parametrize("dropped", [Commit, Loop])
def test_a_write_that_is_dropped(monkeypatch, dropped):
    def assign(state, x):
        state[1:3] = x
        return [x]

    def too_eager(graph):
        graph.steps = [step for step in graph.steps if not isinstance(step, dropped)]

    monkeypatch.setattr(passes, "remove_dead_steps", too_eager)
    with pytest.raises(CompileError, match=r"aten\.copy_.*does not reach the caller's tensor"):
        optimized(assign, (4, 6), (2, 6))


def test_a_flip_in_place(monkeypatch):
    def flipped(state):
        state.copy_(state.flip(0) + 1)
        return []

    optimized(flipped, (5, 5))
    monkeypatch.setattr(in_place, "_reads_only_what_it_stores", lambda *_: True)
    with pytest.raises(CompileError, match="overwrites its own operand"):
        optimized(flipped, (5, 5))


def test_a_piece_of_an_output_that_is_never_written(monkeypatch):
    def too_eager(graph):
        del graph.steps[1]

    monkeypatch.setattr(passes, "remove_dead_steps", too_eager)
    with pytest.raises(CompileError, match="an output was not written"):
        optimized(lambda x: [torch.cat([x, x, x], 1)], (4, 6))
