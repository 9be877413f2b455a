"""Loops with several results, in one kernel."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_as_accurate_as_eager, compile_and_run, only_family, relative_errors, slow_after
from torch import nn

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.ir.steps import Call
from torch_tvm_backend.ops.group import pattern_of
from torch_tvm_backend.ops.group.siblings import Siblings

_RACE = {"strict": True, "tune": "quick"}


def groups(compilation):
    return [choice for choice in compilation.choices if pattern_of(choice.step, Siblings)]


def results_and_gradients(function, tensors, dtype=None):
    tensors = [tensor.detach().to(dtype or tensor.dtype).requires_grad_() for tensor in tensors]
    result = function(*tensors)
    upstream = torch.linspace(-1, 2, result.numel(), device=result.device).sin().view(result.shape)
    return result.detach(), *torch.autograd.grad(result, tensors, upstream.bfloat16().to(result.dtype))


def assert_right(function, *tensors, slack=1e-6):
    """Every config that races is checked too."""
    with observe() as seen, only_family("sweep"):
        got = results_and_gradients(torch.compile(function, backend="tvm", options=_RACE), tensors)
    want, eager = results_and_gradients(function, tensors, torch.float64), results_and_gradients(function, tensors)
    for ours, theirs in zip(relative_errors(got, want), relative_errors(eager, want), strict=True):
        assert ours <= 2 * theirs + slack
    return seen


_LARGER = [pytest.param(*shape, marks=pytest.mark.gpu) for shape in [(8192, 768), (1001, 2050), (300, 8192), (7, 33)]]


@pytest.mark.parametrize(("rows", "columns"), [(75, 264), *_LARGER])
def test_a_layer_norm_and_its_gradients_take_one_pass_each(cuda_like, rows, columns):
    device = cuda_like()

    def block(x, bias, weight, shift):
        x = x + bias
        return F.layer_norm(x, (columns,), weight, shift)

    vectors = (torch.randn(columns, device=device) for _ in range(3))
    forward, backward = assert_right(block, torch.randn(rows, columns, device=device), *vectors)
    assert len(forward.choices) == len(groups(forward)) == 1
    assert len(backward.choices) == len(groups(backward)) == 1 and len(backward.choices[0].step.results) == 4


@pytest.mark.parametrize("shape", [(6, 10, 72), (8, 8, 40), pytest.param((64, 197, 768), marks=pytest.mark.gpu)])
def test_a_norm_between_batch_first_and_sequence_first_tensors_takes_one_pass_each_way(cuda_like, shape):
    """As around nn.MultiheadAttention."""
    device, (batch, length, width) = cuda_like(), shape

    def block(x, attended, weight, shift):
        return F.layer_norm(x + attended.transpose(0, 1), (width,), weight, shift).transpose(0, 1).contiguous()

    shapes = shape, (length, batch, width), (width,), (width,)
    forward, backward = assert_right(block, *(torch.randn(each, device=device) for each in shapes))
    assert len(forward.choices) == len(groups(forward)) == len(backward.choices) == len(groups(backward)) == 1
    assert all(each.choices[0].step.pattern.loops[0].out.rank == 3 for each in (forward, backward))


@pytest.mark.parametrize("shape", [(3, 24, 19, 21), pytest.param((64, 256, 14, 14), marks=pytest.mark.gpu)])
def test_batch_statistics_and_their_gradients_take_one_pass_each(cuda_like, shape):
    device = cuda_like()
    x = (torch.randn(shape, device=device) + 20).contiguous(memory_format=torch.channels_last)
    x[shape[0] // 2, :, shape[2] // 2, shape[3] // 2] = 300  # no good as a pivot

    def normalize(x, weight, bias):
        return F.batch_norm(x, None, None, weight, bias, training=True).flatten(2).transpose(1, 2)

    seen = assert_right(normalize, x, *(torch.randn(shape[1], device=device) for _ in range(2)))
    assert [[len(choice.step.results) for choice in groups(each)] for each in seen] == [[2], [2]]


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_an_optimizer_updates_each_weight_in_place(cuda_like, kernels):
    device = cuda_like() if kernels == "gpu" else "cpu"
    model = nn.Linear(37, 12).to(device)
    eager = copy.deepcopy(model)
    ours, theirs = (torch.optim.AdamW(each.parameters(), lr=0.1, foreach=True) for each in (model, eager))
    step = torch.compile(ours.step, backend="tvm", options={"strict": True, "tune": "off"})
    with observe() as seen:
        for _ in range(4):
            for weight, twin in zip(model.parameters(), eager.parameters(), strict=True):
                weight.grad = torch.randn_like(weight)
                twin.grad = weight.grad.clone()
            step()
            theirs.step()
    torch.testing.assert_close(list(model.parameters()), list(eager.parameters()), rtol=1e-4, atol=1e-5)
    (compilation,) = seen
    assert not any(isinstance(choice.step, Call) for choice in compilation.choices)
    large = [choice.step for choice in compilation.choices if choice.step.outputs()[0].numel == 37 * 12]
    assert [len(each.outputs()) for each in large] == [3]
    assert ("sweep" if kernels == "gpu" else "cpu_siblings") in {choice.winner.family for choice in groups(compilation)}


def test_a_sibling_may_have_a_width_that_does_not_divide_the_others_size(cuda_like):
    """As in the gradient of a padded output layer."""
    device = cuda_like()
    labels = torch.randint(1027, (12,), device=device)

    def loss(x, weight, bias):
        return F.cross_entropy(F.linear(x, weight, bias).to(torch.promote_types(x.dtype, torch.float32)), labels)

    tensors = [torch.randn(shape, device=device).bfloat16() for shape in ((12, 8), (1027, 8), (1027,))]
    compiled = torch.compile(loss, backend="tvm", options={"strict": True, "tune": "off"})
    got, eager = results_and_gradients(compiled, tensors), results_and_gradients(loss, tensors)
    want = results_and_gradients(loss, tensors, torch.float64)
    for ours, theirs in zip(relative_errors(got, want), relative_errors(eager, want), strict=True):
        assert ours <= 2 * theirs + 1e-6


ROW_STATISTICS = {
    "cross_entropy": lambda x, labels: F.cross_entropy(x, labels),
    "max": lambda x, labels: tuple(x.max(1)),
    "var_mean": lambda x, labels: torch.var_mean(x, 1),
}


@pytest.mark.parametrize("dynamic", slow_after(1, (False, True)))
@pytest.mark.parametrize("name", slow_after(1, ROW_STATISTICS))
def test_inference_reads_a_large_matrix_once_for_its_rows_statistics(cuda_like, name, dynamic):
    device = cuda_like(cores=1)
    x, labels = torch.randn(70, 516, device=device) + 1000, torch.randint(516, (70,), device=device)
    with only_family("sweep"):
        run = compile_and_run(ROW_STATISTICS[name], x, labels, dynamic=dynamic, tune="off")
    assert [(choice.winner.family, len(choice.step.results)) for choice in groups(run)] == [("sweep", 2)]
    assert_as_accurate_as_eager(run.output, ROW_STATISTICS[name], x, labels)


def test_inference_leaves_the_statistics_of_a_small_matrix_apart(cuda_like):
    x = torch.randn(8, 64, device=cuda_like())
    assert not groups(compile_and_run(lambda x: torch.var_mean(x, 1), x, tune="off"))
