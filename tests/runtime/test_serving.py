"""Threads, several models, graph breaks and memory."""

import contextlib
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support import compile_and_run
from torch import nn
from torch.testing import assert_close

from torch_tvm_backend import compiler
from torch_tvm_backend.compiler import observe


def mlp(device="cpu"):
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Softmax(-1), nn.Linear(32, 4)).to(device)


@pytest.mark.parametrize("freeze", [False, True])
def test_threads_share_a_model_from_its_first_call(device, freeze):
    model, inputs = mlp(device), [torch.randn(16, 32, device=device) for _ in range(4)]
    compiled = torch.compile(model, backend="tvm", options={"strict": True, "freeze": freeze})
    start = threading.Barrier(len(inputs))

    @torch.no_grad()
    def serve(x):
        start.wait(timeout=60)
        return torch.stack([compiled(x) for _ in range(100)])

    with observe() as seen, ThreadPoolExecutor(len(inputs)) as pool:
        answers = list(pool.map(serve, inputs))
    assert seen
    for x, got in zip(inputs, answers, strict=True):
        assert_close(got, model(x).expand_as(got))


def test_a_thread_may_serve_while_another_is_tracing():
    x, answers = torch.randn(8), []
    served = compile_and_run(lambda x: x.relu() + 1, x).function

    @torch.compiler.allow_in_graph
    def serve_meanwhile(y):
        if torch.fx.experimental.proxy_tensor.get_proxy_mode():
            answers.append(pool.submit(torch.no_grad()(served), x).result(timeout=60))
        return y * 2

    with ThreadPoolExecutor(1) as pool:
        compile_and_run(lambda y: serve_meanwhile(y), x)
    assert_close(answers, [x.relu() + 1])
    assert not torch.compiler.is_compiling()


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_two_instances_keep_their_own_weights(device, freeze):
    models, x = [mlp(device), mlp(device)], torch.randn(16, 32, device=device)
    compiled = [torch.compile(model, backend="tvm", options={"strict": True, "freeze": freeze}) for model in models]
    with observe() as seen:
        for _ in range(4):
            assert_close([each(x) for each in compiled], [model(x) for model in models])
    assert len(seen) == 1


def test_graph_breaks(device):
    def program(x):
        y = x.sin().t()
        torch._dynamo.graph_break()
        return y * 2 if y.sum() > 0 else y - 1

    x = torch.rand(4, 6, device=device)
    run = compile_and_run(program, x)
    assert len(run.compilations) == 3
    assert_close((run.output, run.function(-x)), (program(x), program(-x)))


def _live_tensors():
    gc.collect()
    return sum(type(item) is torch.Tensor for item in gc.get_objects())


@torch.no_grad()
def test_memory_is_flat_over_ten_thousand_calls(device):
    x = torch.randn(16, 32, device=device)
    compiled = compile_and_run(mlp(device), x).function

    def after(calls):
        for _ in range(calls):
            compiled(x)
        return _live_tensors(), torch.cuda.memory_allocated() if device == "cuda" else 0, sys.getallocatedblocks()

    before, later = after(100), after(10_000)
    assert later[:2] == before[:2] and later[2] - before[2] < 1000


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_memory_is_given_back(device, freeze):
    model, x = mlp(device), torch.randn(16, 32, device=device)
    run = compile_and_run(model, x, freeze=freeze)
    for _ in range(3):
        run.function(x)
    program = run.compilations[0].program
    watched = [weakref.ref(item) for item in (program, program.main, model[0].weight.untyped_storage())]
    del model, run, program
    torch._dynamo.reset()
    gc.collect()
    assert [item() for item in watched] == [None] * 3


def test_running_out_of_memory_while_compiling_spoils_nothing(monkeypatch):
    def exhausted(*args, **kwargs):
        raise torch.OutOfMemoryError("out of memory")

    x = torch.randn(17)
    compiled = torch.compile(lambda x: x.cos() + 3, backend="tvm", options={"strict": True})
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(compiler.Dispatcher, "run", exhausted)
        compiled(x)
    with observe() as seen:
        assert_close(compiled(x), x.cos() + 3)
    assert seen[0].choices[0].winner


@contextlib.contextmanager
def _room_for(megabytes):
    gc.collect()
    torch.cuda.empty_cache()
    reserved, total = torch.cuda.memory_reserved(), torch.cuda.get_device_properties().total_memory
    ballast = []  # a segment that is partly in use stays reserved, and its gaps would be room too
    try:
        torch.cuda.set_per_process_memory_fraction(reserved / total)
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                ballast.append(torch.empty(2**22, dtype=torch.uint8, device="cuda"))
        torch.cuda.set_per_process_memory_fraction((reserved + megabytes * 2**20) / total)
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*could not use a CUDA graph")
@pytest.mark.parametrize(("calls_before", "megabytes"), [(0, 20), (0, 300), (1, 20), (1, 40), (1, 150), (1, 230)])
@torch.no_grad()
def test_a_full_gpu_while_tuning_or_capturing(tmp_path, calls_before, megabytes):
    """Each activation takes 32 MiB. The first call tunes, and the second captures."""
    layers = (layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.Softmax(-1)))
    model, x = nn.Sequential(*layers).cuda(), torch.randn(2**15, 256, device="cuda")
    compiled = torch.compile(model, backend="tvm", options={"strict": True, "cache_dir": tmp_path})
    with observe() as seen:
        for _ in range(calls_before):
            compiled(x)
        with _room_for(megabytes), contextlib.suppress(torch.OutOfMemoryError):
            compiled(x)
        if megabytes == 20:  # not even the arena fits
            assert seen[0].program.capture_refusal if calls_before else not seen
        for _ in range(4):
            assert_close(compiled(x), model(x))
    assert len(seen) == 1 and not any(trial.error for choice in seen[0].choices for trial in choice.trials)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@torch.no_grad()
def test_a_device_other_than_the_current_one():
    model, x = mlp("cuda:1"), torch.randn(16, 32, device="cuda:1")
    compiled = compile_and_run(model, x).function
    for _ in range(4):
        assert_close(compiled(x), model(x))


@torch.no_grad()
def test_each_of_many_layers_keeps_its_prepared_weights_and_its_graph(device, without_tf32):
    def block():
        return nn.Sequential(
            *(part for _ in range(10) for part in (nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)))
        )

    layers, x = [block().to(device).eval() for _ in range(24)], torch.randn(1, 16, 8, 8, device=device)
    run = compile_and_run(lambda layer, x: layer(x), layers[0], x, freeze=True, tune="off")
    program = run.compilations[0].program
    for layer in layers:
        run.function(layer, x)
    program.prepare = mock.Mock(side_effect=AssertionError("weights were prepared again"))
    for layer in layers * 2:
        assert_close(run.function(layer, x), layer(x))
    assert len(program.replays) == (len(layers) if device == "cuda" else 0)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("shift", [1, 8])
@torch.no_grad()
def test_weights_at_any_alignment_are_not_copied_in_a_call(freeze, shift):
    """As `from_pretrained` maps them from a file."""
    model = nn.Sequential(nn.Embedding(5000, 64), nn.LayerNorm(64), nn.Linear(64, 40), nn.GELU())
    for weight in model.parameters():
        memory = torch.frombuffer(bytearray(weight.nbytes + shift), dtype=weight.dtype, offset=shift)
        weight.data = memory.view(weight.shape).copy_(weight)
        assert weight.data_ptr() % 16
    ids = torch.randint(5000, (7,))
    run = compile_and_run(model, ids, freeze=freeze)
    with torch.profiler.profile(profile_memory=True) as profile:
        result = run.function(ids)
    assert_close(result, model(ids))
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < model[2].weight.nbytes
