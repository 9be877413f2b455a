"""Requests of many sizes through `torch.compile`. On a GPU they reach CUDA graphs, within a bound on memory."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from any_size import compile_for
from support import only_family
from torch import nn
from torch.testing import assert_close

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.dispatch.timing import Timer
from torch_tvm_backend.runtime.executable import Executable

WIDTH = 64


class Network(nn.Module):
    """It has branches, and with `library` a step that PyTorch runs."""

    def __init__(self, library=False):
        super().__init__()
        self.layers, self.library = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6)), library

    def forward(self, x):
        for left, right in zip(self.layers[::2], self.layers[1::2], strict=True):
            x = left(x).softmax(0) + right(x).tanh()
            x = x.logcumsumexp(1) if self.library else x
        return x


def compiled(model, **options):
    options = {"strict": True, "tune": "off", "background": False, **options}
    return torch.compile(model, backend="tvm", dynamic=False, options=options)


def rows(count, device):
    x = torch.randn(count, WIDTH, device=device)
    torch._dynamo.maybe_mark_dynamic(x, 0)
    return x


@pytest.fixture
def launches(monkeypatch):
    """The sections that the VM has launched outside a capture."""
    seen, run = [], Executable.run

    def watched(executable, number, frame):
        seen.extend([] if frame.branches else [number])
        return run(executable, number, frame)

    monkeypatch.setattr(Executable, "run", watched)
    return seen


@pytest.mark.parametrize(("library", "freeze"), [(False, False), (True, True)])
@torch.no_grad()
def test_sizes_that_recur_are_replayed_whatever_their_addresses(device, launches, library, freeze):
    model, rng, kept = Network(library).to(device), random.Random(0), []
    run, sizes = compiled(model, freeze=freeze), [64, 47, 33, 32, 21, 17]
    with observe() as seen:
        for _ in range(6):
            launches.clear()
            kept += [(x := rows(count, device), run(x)) for count in rng.sample(sizes, len(sizes))]
    assert bool(launches) == (device == "cpu") and len(seen) == 2
    assert seen[0].program.workspace is seen[1].program.workspace
    assert_close([got for _, got in kept], [model(x) for x, _ in kept], rtol=1e-4, atol=1e-4)
    x = rows(47, device)
    for _ in range(6):  # these addresses recur
        model.layers[0].weight.data.neg_()
        assert_close(run(x.normal_()), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_our_own_kernels_stand_in_for_a_library_that_won(cuda_like, monkeypatch, freeze):
    device = cuda_like()
    monkeypatch.setattr(Timer, "__call__", lambda timer, executable, *_: 1.0 if executable.plan.calls() else 2.0)
    weights = [torch.randint(-1, 2, (WIDTH, WIDTH), device=device).half() for _ in range(2)]

    def function(x, first, second):
        for _ in range(3):
            x = (x @ first.neg().t()).clamp(-2, 2) @ second.t() / 4
        return x

    def make(count):
        return [torch.randint(-2, 3, (count, WIDTH), device=device).half(), *weights]

    with only_family("hopper", lambda configs: configs[:1], beside=["library"]):
        run = compile_for(function, make, [(33, 80)], weights=[1, 2], tune="quick", freeze=freeze)
    program, args = run.compilations[0].program, make(47)
    assert len(program.main.plan.calls()) == 6 and not program.library_free.plan.calls()
    prepared = program.prepare(args) if freeze else []
    assert_close(program.library_free.at([47])([*args, *prepared]), [function(*args)], rtol=0.01, atol=0.05)
    for count in (50, 33, 80, 47) * 4:
        assert_close(run.at([count], args := make(count)), [function(*args)], rtol=0.01, atol=0.05)


@pytest.mark.gpu
@torch.no_grad()
def test_the_memory_of_races_is_given_back():
    model, x = nn.Linear(2048, 4096).cuda().half(), torch.randn(9000, 2048, device="cuda").half()
    torch._dynamo.maybe_mark_dynamic(x, 0)
    before = torch.cuda.memory_reserved()
    compiled(model)(x)
    assert torch.cuda.memory_reserved() - before < 2**28 + 9000 * 4096 * 2


@pytest.mark.gpu
def test_threads_on_their_own_streams_share_the_workspace():
    model = Network(library=True).cuda()
    run, inputs = compiled(model, freeze=True), [rows(count, "cuda") for count in (20, 99, 31, 64) * 10]

    def serve(_):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            results = [run(x) for x in inputs]
            torch.cuda.current_stream().synchronize()
        return results

    torch.cuda.synchronize()
    first = serve(0)
    with ThreadPoolExecutor(3) as pool, torch.no_grad():
        assert_close([first, *pool.map(serve, range(3))], [list(map(model, inputs))] * 4, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@torch.no_grad()
def test_memory_is_bounded_after_a_thousand_sizes():
    model = Network(library=True).cuda()
    run = compiled(model)
    with observe() as seen:
        for _ in range(4):
            run(rows(2048, "cuda"))
    torch.cuda.synchronize()
    reserved, (free, _) = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()
    for count in range(1048, 2048):
        for _ in range(2):
            run(rows(count, "cuda"))
    torch.cuda.synchronize()
    (compilation,) = seen
    assert len(compilation.program.workspace.graphs) > 100
    assert torch.cuda.memory_reserved() - reserved < 2**25 and free - torch.cuda.mem_get_info()[0] < 300e6


@pytest.mark.gpu
def test_a_training_loop_over_several_sizes_reaches_replays(launches):
    model = Network().cuda()
    twin, run, rng = copy.deepcopy(model), compiled(model), random.Random(0)
    batches = [rows(count, "cuda") for count in (33, 50, 97, 128)]
    for _ in range(6):
        launches.clear()
        for x in rng.sample(batches, len(batches)):
            for network, forward in (model, run), (twin, twin):
                network.zero_grad()
                forward(x).square().mean().backward()
            assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)), rtol=1e-3, atol=1e-5)
    assert not launches
