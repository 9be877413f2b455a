"""Index tables that `forward` builds on the CPU. The meta device stands for a GPU where there is none."""

import pytest
import torch
from any_size import traced
from support import compile_and_run

from torch_tvm_backend.checking.known_masks import _run
from torch_tvm_backend.ir.steps import Call
from torch_tvm_backend.lowering import Settings, lower
from torch_tvm_backend.passes.simplify.dead_code import remove_dead_steps


def distances(n):
    return ((torch.arange(n)[:, None] * 1.5 - torch.arange(n)).long().clamp(-4, 4) + 4).flip(0)


def as_index(x, table):
    return x + table[distances(x.shape[0])]


def copied(x, table):
    return x + table[distances(x.shape[0]).to(x.device)]


def written_in_place(x, table):
    index = distances(x.shape[0])
    index[0, :] = 3
    index[:, 0] += 1
    return x + table[index % 9]


def lowered(function, length):
    def make(*sizes):
        return [torch.empty((sizes or (length,)) * 2, device="meta"), torch.empty(9, device="meta")]

    module, device = traced(function, make, [] if length else [(9, 32)])
    graph = lower(module, Settings(device), ())
    remove_dead_steps(graph)
    return graph


def calls(graph):
    return [step.name for step in graph.steps if isinstance(step, Call)]


@pytest.mark.parametrize("function", [as_index, copied, written_in_place])
@pytest.mark.parametrize("length", [20, 600, None])
def test_no_call_is_left(function, length):
    assert not calls(lowered(function, length))


def test_a_table_that_moves_to_the_device_keeps_its_values():
    graph, x, table = lowered(copied, 600), torch.randn(600, 600), torch.randn(9)
    tensors = {view.buffer: given.flatten() for view, given in zip(graph.inputs, (x, table), strict=True)}
    *_, (result,) = (_run(step, tensors, torch.device("cpu")) for step in graph.steps)
    assert torch.equal(result, copied(x, table))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, table: (x + table[(index := distances(600))], index),  # the caller wants it on the CPU
        lambda x, table: x + table[distances(600) * torch.randint(2, (600,))],
        lambda x, table: x + table[distances(600).double().sqrt().long()],
    ],
)
def test_other_tables_stay_on_the_cpu(function):
    assert "aten.sub.Tensor" in calls(lowered(function, 600))


@pytest.mark.gpu
@pytest.mark.parametrize("function", [as_index, copied, written_in_place])
@pytest.mark.parametrize(("length", "dynamic"), [(20, False), (600, False), (77, True)])
def test_on_a_gpu(function, length, dynamic):
    args = torch.randn(length, length, device="cuda"), torch.randn(9, device="cuda")
    run = compile_and_run(function, *args, dynamic=dynamic, tune="off")
    assert not run.fallbacks and torch.equal(run.output, function(*args))
