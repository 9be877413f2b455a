"""Whatever a training loop does between the passes, no result, gradient or saved tensor is overwritten too early.

On a GPU each situation repeats until both passes replay as CUDA graphs.
"""

from contextlib import nullcontext
from dataclasses import replace

import emulator
import pytest
import torch
import torch.nn.functional as F
from support import only_family
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_tvm_backend.cache.records import Trial
from torch_tvm_backend.compiler import observe
from torch_tvm_backend.dispatch.choose import Dispatcher
from torch_tvm_backend.frontend.training import donation, graphs
from torch_tvm_backend.ir.expr import ACCUMULATOR
from torch_tvm_backend.ir.graph import Graph
from torch_tvm_backend.ir.steps import Loop
from torch_tvm_backend.ir.view import allocate
from torch_tvm_backend.ops.contraction import Matmul
from torch_tvm_backend.options import parse_options
from torch_tvm_backend.passes.memory import arena
from torch_tvm_backend.plan import sections
from torch_tvm_backend.runtime import replay


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU()) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.fixture(autouse=True)
def _small_tensors_are_donated_too(monkeypatch):
    monkeypatch.setattr(donation, "_LEAST_BYTES", 1)
    monkeypatch.setattr(arena, "_LEAST_IN_DONATED", 1)
    monkeypatch.setattr(graphs, "_PERIODS", 4)  # so that a small network has slabs


def gradients(model):
    found = [weight.grad for weight in model.parameters()]
    model.zero_grad()
    return found


def accumulation(run, model, x):
    for part in range(3):
        run(x + part).square().sum().backward()
    return gradients(model)


def several_forward_passes(run, model, x):
    results = [run(x + part) for part in range(3)]
    return results, [torch.autograd.grad(results[n].sum(), list(model.parameters())) for n in (1, 2, 0)]


def retained_graph(run, model, x):
    run(x).square().sum().backward()  # AOTAutograd takes a first pass without it as a promise
    result, weights = run(x), list(model.parameters())
    passes = [torch.autograd.grad(result.sum(), weights, retain_graph=n < 2) for n in range(3)]
    return result, passes, gradients(model)


def backward_that_never_comes(run, model, x):
    abandoned = run(x * 2)
    run(x * 3)
    run(x).square().sum().backward()
    return abandoned, gradients(model)


def checkpointing(run, model, x):
    checkpoint(run, run(x), use_reentrant=False).square().sum().backward()
    return gradients(model)


def hooks_that_keep_tensors(run, model, x):
    kept, seen = [], []

    def pack(tensor):
        kept.append((tensor if len(kept) % 2 else tensor.detach(), tensor.clone()))
        return tensor

    handle = next(model.parameters()).register_hook(seen.append)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = run(x)
    result.square().sum().backward()
    handle.remove()
    assert kept and all(torch.equal(tensor, original) for tensor, original in kept)
    return seen, gradients(model)


_SITUATIONS = (
    *(accumulation, several_forward_passes, retained_graph, backward_that_never_comes, checkpointing),
    hooks_that_keep_tensors,
)


def overwrites_inputs(compilation):
    plan = compilation.program.main.plan
    return any(slot < plan.arguments for instruction in plan.instructions for slot in instruction.writes)


def compiled(function):
    return torch.compile(function, backend="tvm", options={"strict": True, "tune": "off"})


@pytest.mark.parametrize("situation", _SITUATIONS)
def test_earlier_results_stay(device, situation):
    model = Network().to(device)
    run, batches = compiled(model), torch.randn(6, 24, 16, device=device)
    with observe() as seen:
        got = [situation(run, model, x) for x in batches]
    assert_close(got, [situation(model, model, x) for x in batches], rtol=1e-3, atol=1e-3)
    forward, *backward = seen
    if situation not in (checkpointing, hooks_that_keep_tensors):
        assert None in forward.program.main.plan.outputs  # the members of slabs
        assert any(map(overwrites_inputs, backward)) and not overwrites_inputs(forward)
    if device == "cuda":
        assert all(len(each.program.main.sections) == 1 and each.program.replays for each in seen)


@pytest.mark.parametrize("situation", [accumulation, retained_graph])
def test_saved_tensors_are_donated_at_any_size(device, situation):
    model = Network().to(device)
    run, batches = compiled(model), [torch.randn(rows, 16, device=device) for rows in (24, 17, 31) * 3]
    for x in batches:
        torch._dynamo.maybe_mark_dynamic(x, 0)
    with observe() as seen:
        got = [situation(run, model, x) for x in batches]
    assert_close(got, [situation(model, model, x) for x in batches], rtol=1e-3, atol=1e-3)
    assert any(overwrites_inputs(each) and each.program.main.plan.symbols for each in seen)


def test_a_backward_pass_is_cut_where_that_saves_most(monkeypatch):
    model = Network()
    with observe() as seen:
        compiled(model)(torch.randn(24, 16)).sum().backward()
    plan = replace(seen[1].program.main.plan, device="cuda:0")
    assert len(sections.sections_of(plan)) == 1
    monkeypatch.setattr(sections, "_LEAST_SAVING", 1)
    assert len(sections.sections_of(replace(plan, donated=()))) == 1
    first, second = sections.sections_of(plan)
    assert first.released and set(first.released).isdisjoint(second.given) and set(first.released) < set(plan.donated)
    assert sum(plan.slots[slot].nbytes for slot in second.allocated + second.returned) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("situation", _SITUATIONS)
def test_earlier_results_stay_where_a_backward_pass_is_cut(monkeypatch, situation):
    monkeypatch.setattr(sections, "_LEAST_SAVING", 1)
    model = Network().cuda()
    run, batches = compiled(model), torch.randn(6, 24, 16, device="cuda")
    with observe() as seen:
        got = [situation(run, model, x) for x in batches]
    assert_close(got, [situation(model, model, x) for x in batches], rtol=1e-3, atol=1e-3)
    if situation not in (checkpointing, hooks_that_keep_tensors):
        assert any(len(each.program.main.sections) == 2 and each.program.replays for each in seen)


@pytest.mark.gpu
def test_later_gradients_take_the_memory_of_saved_tensors(monkeypatch):
    """Each of the 12 layers saves 16 MiB, and has a gradient as large."""
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(2048, 2048), nn.ReLU()))).cuda()
    x = torch.randn(2048, 2048, device="cuda")

    def steady_peak(least_saving):
        torch._dynamo.reset()
        monkeypatch.setattr(sections, "_LEAST_SAVING", least_saving)
        run = compiled(lambda x: model(x).square().mean())
        for _ in range(4):
            model.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            at_rest = torch.cuda.memory_allocated()
            run(x).backward()
        return torch.cuda.max_memory_allocated() - at_rest

    assert steady_peak(1) <= steady_peak(2**40) - 48 * 2**20


def test_nothing_is_recomputed_from_a_tensor_that_the_caller_may_change(device):
    weight = torch.randn(4, 4, device=device, requires_grad=True)

    def program(x):
        y = (x + 1).cos() @ weight
        return y, (y + 1).sin() * (y + 2).sin()

    def gradient(function, x):
        y, result = function(x)
        x.zero_(), y.detach().zero_()
        return torch.autograd.grad(result.sum(), weight)

    x = torch.randn(8, 4, device=device)
    assert_close(gradient(compiled(program), x.clone()), gradient(program, x), rtol=1e-4, atol=1e-4)


def returned_logits(x, weight, target):
    logits = x @ weight.t()
    return F.cross_entropy(logits.flatten(0, 1).float(), target), logits


def given_logits(x, weight, target):
    return F.cross_entropy(weight[:6], target), weight


def weight_behind_a_padded_cast(x, weight, target):
    with torch.autocast(x.device.type, torch.bfloat16):
        return F.cross_entropy(F.linear(x.sin(), weight).flatten(0, 1), target), weight


@pytest.mark.parametrize("program", [returned_logits, given_logits, weight_behind_a_padded_cast])
def test_the_caller_may_change_what_only_fused_cross_entropy_would_save(device, program):
    given = torch.randn(2, 3, 8, device=device), torch.randn(1027, 8, device=device)

    def gradients(function):
        leaves = [each.clone().requires_grad_() for each in given]
        loss, changed = function(*leaves, torch.arange(6, device=device))
        changed.detach().div_(0.3)
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    tolerance = 0.02 if program is weight_behind_a_padded_cast else 1e-3
    assert_close(gradients(compiled(program)), gradients(program), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("hooked", [False, True])
def test_the_backward_pass_overwrites_nothing_that_the_user_has_seen(device, hooked):
    """Another stream may be reading it under `record_stream`, which no reference shows."""
    weights = torch.randn(2, 16, 16, device=device, requires_grad=True)
    run = compiled(lambda x: ((x @ weights[0]).tanh() @ weights[1]).tanh())
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach) if hooked else nullcontext()
    with observe() as seen:
        with hooks:
            loss = run(torch.randn(24, 16, device=device)).sum()
        loss.backward()
    assert len(seen[1].program.main.plan.donated) == (0 if hooked else 1)  # the hidden layer's


@pytest.mark.gpu
def test_a_loop_that_keeps_its_small_results_still_replays(monkeypatch):
    """They shift the addresses of all later small tensors. The large ones are too large to be copied."""
    limit = 3 * 2**19  # an activation takes 2 MiB, and the backward pass's small tensors just over 1
    monkeypatch.setattr(replay, "FIXED_SIZE", replay.FIXED_SIZE._replace(staged_bytes=limit))
    model, x = Network().cuda(), torch.randn(2**15, 16, device="cuda")
    run, kept = compiled(lambda x: model(x).square().mean()), []
    with observe() as seen:
        for _ in range(12):
            (loss := run(x)).backward()
            kept.append([loss.detach(), *gradients(model)])
    (loss := model(x).square().mean()).backward()
    assert_close(kept, [[loss.detach(), *gradients(model)]] * 12, rtol=1e-3, atol=1e-5)
    for each in seen:
        (section,) = each.program.replays[0].sizes[()].sections
        assert 0 < section.staging.nbytes <= limit and section.staging.stand_ins and len(section.graphs) > 2


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_a_gradient_takes_its_saved_tensors_place_only_where_each_element_is_read_once(cuda_like, kernels):
    """The CPU's last vector overlaps the one before it."""
    device = cuda_like() if kernels == "gpu" else "cpu"
    x, weight = torch.randn(7, 5, device=device), torch.randn(5, 11, device=device, requires_grad=True)

    def gradient(function):
        return torch.autograd.grad(function(weight).sum(), weight)

    with observe() as seen, only_family("library"):
        got = gradient(compiled(lambda weight: (x @ weight).sin()))
    assert_close(got, gradient(lambda weight: (x @ weight).sin()))
    assert overwrites_inputs(seen[1]) == (kernels == "gpu")


@pytest.mark.gpu
def test_the_first_step_checks_its_kernels_in_the_activations_memory(tmp_path):
    """They wait on the host meanwhile, and come back with their values."""
    layers = [layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.GELU())]
    model, x = nn.Sequential(*layers).cuda(), torch.randn(2**19, 64, device="cuda")

    def loss(x):
        return model(x).square().mean()

    def peak_of_a_step(function):
        torch.cuda.reset_peak_memory_stats()
        function(x).backward()
        return torch.cuda.max_memory_allocated(), gradients(model)

    eager_peak, want = peak_of_a_step(loss)
    peak, got = peak_of_a_step(torch.compile(loss, backend="tvm", options={"strict": True, "cache_dir": tmp_path}))
    assert_close(got, want, rtol=1e-3, atol=1e-6)
    assert peak <= 1.1 * eager_peak


@pytest.mark.parametrize(
    ("is_training", "vocabulary", "us", "winner"),
    [
        (True, 2**17, 980, "library"),
        (True, 2**17, 700, "hopper_large"),
        (True, 2**13, 980, "hopper_large"),
        (False, 2**17, 980, "hopper_large"),
    ],
)
def test_a_kernel_that_needs_a_large_copy_has_to_win_clearly(is_training, vocabulary, us, winner):
    """The gradient of an output layer's input, for which our kernel transposes the weight."""
    shapes = (1, 4096, vocabulary), (1, vocabulary, 2048), (1, 4096, 2048)
    x, weight, out = (allocate("bfloat16", shape) for shape in shapes)
    product = Matmul(x, weight, Loop(out, ACCUMULATOR), tf32=False)
    graph = Graph([x, weight], {}, [product], [out], training=is_training)
    how = {"effort": "quick", "freeze": False, "strict": True}
    dispatcher = Dispatcher(torch.device("cpu"), emulator.small_gpu(), parse_options({}).cache_dir, **how)
    task = dispatcher.tasks(graph)[product]
    trials = [Trial(name, task.configs[name][0], time) for name, time in (("hopper_large", us), ("library", 1000))]
    assert task.ranked(trials, freeze=False)[0].family == winner
