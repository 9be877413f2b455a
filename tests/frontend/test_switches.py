"""Deterministic algorithms, and libraries that are switched off."""

import random

import pytest
import torch
from support import compile_and_run, only_family
from torch import nn
from torch.testing import assert_close

from torch_tvm_backend.cache import inventory
from torch_tvm_backend.compiler import observe
from torch_tvm_backend.dispatch.timing import Timer


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def network(device):
    layers = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 16)
    return nn.Sequential(*layers).to(device).eval(), torch.randn(2, 8, 6, 6, device=device)


def winners(run):
    return [choice.winner.label for choice in run.choices if choice.winner]


def test_deterministic_choices_depend_on_neither_timings_nor_records(device, tmp_path, monkeypatch, request):
    def fresh_run(folder, **options):
        torch._dynamo.reset()
        return compile_and_run(model, x, cache_dir=tmp_path / folder, **options)

    (model, x), times = network(device), iter(range(10**6, 0, -1000))
    monkeypatch.setattr(Timer, "__call__", lambda *_, **__: next(times))  # each candidate beats those before it
    raced = fresh_run("used")
    records = list(inventory.records(tmp_path / "used"))
    request.getfixturevalue("deterministic")
    monkeypatch.setattr(Timer, "__call__", lambda *_, **__: random.random())
    first, second = fresh_run("empty"), fresh_run("used", tune="full")
    assert winners(first) == winners(second) != winners(raced)
    assert torch.equal(first.output, second.output)
    assert list(inventory.records(tmp_path / "used")) == records


@pytest.mark.usefixtures("deterministic")
def test_a_size_gives_the_same_bits_from_its_first_call_on(device, in_background):
    run = torch.compile(lambda x: x.softmax(-1).sum(0), backend="tvm", dynamic=True, options={"strict": True})
    run(torch.randn(3, 50, device=device))
    x = torch.randn(5, 700, device=device)
    with observe() as seen:
        first = run(x)
    assert seen and not in_background.jobs and torch.equal(run(x), first)


@pytest.mark.usefixtures("deterministic")
def test_uninitialized_memory_is_marked(device):
    def partly_filled(x):
        results = [x.new_empty(x.shape, dtype=dtype) for dtype in (torch.float16, torch.int64, torch.uint8, torch.bool)]
        for result in (*results, like := torch.empty_like(x)):
            result[:2] = x[:2]
        return *results, like

    x = torch.rand(4, 3, device=device)
    assert_close(compile_and_run(partly_filled, x).output, partly_filled(x), equal_nan=True)


@pytest.mark.usefixtures("without_tf32")
def test_a_library_that_is_switched_off_is_not_called(device, tmp_path, monkeypatch):
    def uses_library(call):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, torch.no_grad():
            assert_close(call(), want)
        return any(name in event.name for event in profile.events() for name in ("mkldnn", "cudnn", "mkl::"))

    (model, x), library = network(device), torch.backends.cudnn if device == "cuda" else torch.backends.mkldnn
    if not library.is_available():
        pytest.skip("this build of PyTorch lacks the library")
    want = model(x).detach()
    with only_family("library"):
        run = compile_and_run(model, x, cache_dir=tmp_path, tune="off", cuda_graphs=False)
        records = list(inventory.records(tmp_path))
        assert uses_library(lambda: run.function(x))
        with monkeypatch.context() as patch, torch.no_grad():
            patch.setattr(library, "enabled", False)
            run.function(x)
            assert not uses_library(lambda: run.function(x))
        assert uses_library(lambda: run.function(x))
    assert list(inventory.records(tmp_path)) == records, "a choice without the library must not outlive the switch"
