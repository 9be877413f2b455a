"""What passes from the forward graph to the backward graph."""

import copy
import weakref
from itertools import pairwise

import pytest
import torch
from support import only_family, relative_errors
from torch import nn
from torch.testing import assert_close

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.frontend.training import backward, graphs
from torch_tvm_backend.ops.group import pattern_of
from torch_tvm_backend.ops.group.bundle import Bundle

_CHANNELS = (8, 8, 3, 8, 5, 8)  # the odd ones leave the later statistics unaligned in their pack


def network(device):
    layers = [[nn.Conv2d(a, b, 1), nn.BatchNorm2d(b), nn.Tanh()] for a, b in pairwise(_CHANNELS)]
    return nn.Sequential(*(layer for block in layers for layer in block)).to(device)


def step(run, model, x):
    """The gradients as one vector, and the shapes of the saved tensors."""
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(tuple(t.shape)) or t, lambda t: t):
        loss = run(x).sin().mean()
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))]), shapes


@pytest.mark.parametrize(("kernels", "any_batch"), [("cpu", True), ("gpu", False)])
def test_batch_norms_statistics_are_saved_as_one_tensor(cuda_like, without_tf32, kernels, any_batch):
    device = cuda_like() if kernels == "gpu" else "cpu"
    model, x = network(device), torch.randn(4, _CHANNELS[0], 3, 3, device=device)
    torch._dynamo.maybe_mark_dynamic(x, [0] * any_batch)
    exact = copy.deepcopy(model).double()
    (want, _), (eager, _) = step(exact, exact, x.double()), step(model, model, x)
    with observe() as seen, only_family("library", beside=("sweep", "cpu_siblings")):
        run = torch.compile(model, backend="tvm", options={"strict": True, "tune": "off"})
        results = [step(run, model, x) for _ in range(3)]
    for got, shapes in results:
        assert relative_errors([got], [want])[0] <= 2 * relative_errors([eager], [want])[0] + 1e-6
        vectors = sorted(shape[0] for shape in shapes if len(shape) == 1)
        assert vectors == [*sorted(_CHANNELS[1:]), 2 * sum(_CHANNELS[1:])]  # the norms' weights, and the pack
    if kernels == "gpu":
        for each in seen:
            bundles = (choice.step for choice in each.choices if pattern_of(choice.step, Bundle))
            assert any(len(bundle.parts) == 2 * len(_CHANNELS[1:]) for bundle in bundles)


def small_step():
    """The weights, and a loss that saves them and several activations."""
    weights = torch.randn(2, 8, 8, requires_grad=True)
    return weights, lambda x: ((x @ weights[0]).tanh() @ weights[1]).tanh().square().sum()


def compiled(function):
    return torch.compile(function, backend="tvm", options={"strict": True, "tune": "off"})


@pytest.mark.parametrize("retain", [False, True])
def test_activations_pass_as_one_handle_and_live_as_long_as_the_graph_needs_them(retain):
    weights, loss_of = small_step()
    loss = compiled(loss_of)(x := torch.randn(5, 8))
    handle, *others = loss.grad_fn.saved_tensors
    assert {each.untyped_storage().data_ptr() for each in others} == {x.data_ptr(), weights.data_ptr()}
    activations = list(map(weakref.ref, handle.activations.values()))
    del handle
    assert_close(torch.autograd.grad(loss, weights, retain_graph=retain), torch.autograd.grad(loss_of(x), weights))
    assert [each() is not None for each in activations] == [retain] * 2
    del loss
    assert not any(each() is not None for each in activations)


@pytest.mark.parametrize("backward_in", ["kernels", "pytorch"])
def test_activations_of_any_size_and_layout_share_slabs(device, without_tf32, monkeypatch, backward_in):
    monkeypatch.setattr(graphs, "_PERIODS", 1)
    if backward_in == "pytorch":
        monkeypatch.setattr(backward.BackwardGraph, "_program", lambda *_: None)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Tanh(), nn.Conv2d(8, 5, 1), nn.Tanh(), nn.Conv2d(5, 2, 1)).to(device)
    run, weights = compiled(model), list(model.parameters())
    for batch in (7, 4, 5, 7, 7):
        torch._dynamo.maybe_mark_dynamic(x := torch.randn(batch, 3, 6, 6, device=device), 0)
        result = run(x)
        slab, member = result.grad_fn.saved_tensors[0].activations.values()
        assert member is None and slab.numel() >= batch * (8 + 5) * 36
        del slab
        assert_close(*(torch.autograd.grad(y.sin().mean(), weights) for y in (result, model(x))))


def test_hooks_that_start_later_see_each_activation():
    weights, loss_of = small_step()
    run, x, shapes = compiled(loss_of), torch.randn(5, 8), []
    run(x).backward()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t.clone(), lambda t: t):
        loss = run(x)
    assert shapes.count((5, 8)) >= 2 and (0,) not in shapes
    assert_close(torch.autograd.grad(loss, weights)[0], weights.grad)
    loss = run(x)
    loss.grad_fn._raw_saved_tensors[0].register_hooks(torch.clone, torch.clone)
    with pytest.raises(RuntimeError, match="which a hook has replaced"):
        loss.backward()


def test_compiled_autograd_opens_the_handle(monkeypatch):
    monkeypatch.setattr(graphs, "_PERIODS", 1)
    weights, loss_of = small_step()
    loss = compiled(loss_of)(x := torch.randn(5, 8))
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_close(weights.grad, torch.autograd.grad(loss_of(x), weights)[0])


@pytest.mark.gpu
def test_library_results_that_are_saved_take_no_second_place_in_the_graphs_pool():
    x, layers = torch.randn(16, 16, 512, 64, device="cuda", dtype=torch.float16, requires_grad=True), 12

    @torch.compile(backend="tvm", options={"strict": True, "tune": "off"})
    def attend(x):
        for _ in range(layers):
            x = nn.functional.scaled_dot_product_attention(x, x, x)
        return x

    def private_bytes():
        return sum(each["total_size"] for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]))

    with observe() as seen:
        want = attend(x).detach()
    torch.cuda.empty_cache()
    before = private_bytes()
    assert all(torch.equal(attend(x), want) for _ in range(3))
    assert seen[0].program.replays and private_bytes() - before < layers // 2 * x.nbytes
