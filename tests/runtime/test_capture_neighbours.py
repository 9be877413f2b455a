"""Our captures disturb neither other threads, nor the user's own graphs, nor any allocator."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support import compile_and_run
from torch import nn
from torch.testing import assert_close

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.runtime import recording

pytestmark = pytest.mark.gpu


class WithLibraryCall(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(64, 64, device="cuda"))

    def forward(self, x):
        y = (x * self.gain).softmax(0).softmax(1)
        return (y.double() @ x.double()).float().softmax(0).softmax(1)


def replay_new_models(count):
    """Gives the program. Each model's weights need a capture of their own."""
    x, models = torch.randn(64, 64, device="cuda"), [WithLibraryCall() for _ in range(count)]
    run = compile_and_run(lambda model, x: model(x), models[0], x, tune="off")
    with torch.no_grad():
        for model in models:
            for _ in range(4):
                assert_close(run.function(model, x), model(x))
    program = run.compilations[0].program
    assert len(program.replays) == count
    return program


def draw():
    torch.randn(8, device="cuda")


def sum_on_a_pooled_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        assert float(torch.ones(3, device="cuda").sum()) == 3


@pytest.mark.parametrize("work", [draw, sum_on_a_pooled_stream])
def test_another_thread_goes_on_meanwhile(work):
    stop, errors, rounds = threading.Event(), [], []

    def repeat():
        while not stop.is_set():
            try:
                rounds.append(work())
            except (RuntimeError, AssertionError) as error:
                errors.append(error)

    replay_new_models(1)
    torch._dynamo.reset()
    (thread := threading.Thread(target=repeat)).start()
    try:
        replay_new_models(12)
    finally:
        stop.set()
        thread.join()
    assert rounds and not errors


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_another_thread_may_synchronize_while_graphs_of_our_own_kernels_are_built(dynamic):
    def function(x, gain):
        for _ in range(4):
            x = (x * gain).softmax(0) + x.softmax(1)
        return x

    run = torch.compile(function, backend="tvm", dynamic=dynamic, options={"strict": True, "background": False})
    inputs = [torch.randn(40 + n * dynamic, 72, device="cuda") for n in range(12)]
    gain, stop = torch.randn(72, device="cuda"), threading.Event()
    with observe() as seen:
        run(inputs[0], gain)

    def synchronize():
        while not stop.is_set():
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool, mock.patch.object(recording, "capture", side_effect=AssertionError):
        waiting = pool.submit(synchronize)
        try:
            for x in inputs * 4:
                assert_close(run(x, gain), function(x, gain))
        finally:
            stop.set()
        waiting.result()
    assert len(seen[0].program.replays[0].graphs) > 2


def test_the_users_graph_keeps_its_cublas_workspace():
    a, b = torch.randn(64, 65536, device="cuda").half(), torch.randn(65536, 64, device="cuda").half()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        a @ b
    with torch.cuda.graph(graph, stream=side):
        a @ b
    torch.cuda.empty_cache()
    replay_new_models(1)
    with torch.cuda.stream(side):
        bystanders = [torch.zeros(2**size, dtype=torch.uint8, device="cuda") for size in [20] * 8 + [21] * 32]
    torch.cuda.synchronize()
    graph.replay()
    assert not any(tensor.any() for tensor in bystanders)


def test_under_cuda_malloc_async_library_calls_stand_between_the_graphs():
    script = """
import torch, support, test_capture_neighbours
model, x = torch.nn.Linear(264, 392).cuda(), torch.randn(40, 264, device="cuda")
assert not any(trial.error for choice in support.compile_and_run(model, x).choices for trial in choice.trials)
sections = test_capture_neighbours.replay_new_models(2).main.sections
assert [section.capturable for section in sections] == [True, False, True], sections
"""
    variables = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)
