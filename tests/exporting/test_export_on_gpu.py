"""CUDA graphs, streams and KV caches in an exported module."""

import copy
import threading

import numpy as np
import pytest
import torch
import tvm_ffi
from exported_models import Branches
from support import relative_error

import torch_tvm_backend
from torch_tvm_backend.exporting import tables
from torch_tvm_backend.tools.models.decoder import Decoder

pytestmark = pytest.mark.gpu
OPTIONS = {"strict": True, "tune": "off"}


@pytest.fixture(scope="module")
def branches(tmp_path_factory):
    eager, path = Branches().cuda().half().requires_grad_(False), tmp_path_factory.mktemp("branches") / "model.so"
    torch_tvm_backend.export(eager, image(), path, OPTIONS)
    return eager, path


def image():
    return torch.randn(1, 64, 32, 32, device="cuda", dtype=torch.float16)


def driver_calls(work):
    with torch.profiler.profile() as profile:
        work()
        torch.cuda.synchronize()
    return [event.name for event in profile.events()]


def test_it_replays_a_graph_with_branches_and_copies_nothing(branches):
    eager, path = branches
    model, x = torch_tvm_backend.load(path), image()
    assert b"launches_branched_0" in path.read_bytes()
    for _ in range(4):
        model(x)
    names = driver_calls(lambda: model(x))
    assert any("tvm_" in name for name in names)
    assert not any("LaunchKernel" in name or "Memcpy" in name for name in names), names
    assert relative_error(model(x.normal_()), eager(x)) < 2e-3


def test_more_addresses_than_graphs(branches):
    eager, path = branches
    model, images = torch_tvm_backend.load(path), [image() for _ in range(24)]
    for x in images * 3:
        assert relative_error(model(x), eager(x)) < 2e-3


def test_it_runs_on_the_callers_stream(branches):
    eager, path = branches
    model, x, later = torch_tvm_backend.load(path), image(), image()
    torch.cuda.synchronize()
    for _ in range(4):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            got = model(x.copy_(later.normal_()))
            assert relative_error(got, eager(later)) < 2e-3


def test_inside_the_callers_own_graph(branches):
    eager, path = branches
    model, x, graph = torch_tvm_backend.load(path), image(), torch.cuda.CUDAGraph()
    model(x)
    with torch.cuda.graph(graph):
        got = model(x)
    x.normal_()
    graph.replay()
    assert relative_error(got, eager(x)) < 2e-3


def test_decoding_with_a_kv_cache(tmp_path):
    decoder = Decoder(1, 256, 4, 2, 512, 1000, cache_length=128).cuda().bfloat16().eval().requires_grad_(False)
    steps = [(torch.randint(1000, (1, 1), device="cuda"), torch.tensor([at], device="cuda")) for at in range(8)]
    model = torch_tvm_backend.load(torch_tvm_backend.export(decoder, steps[0], tmp_path / "decoder.so", OPTIONS))
    assert model.manifest["state"] == ["layers.0.keys", "layers.0.values"]
    for order in (steps, steps[::-1]):
        eager = copy.deepcopy(decoder)
        for step in order:
            assert relative_error(model(*step), eager(*step)) < 0.02
        model.reset()


def test_another_card(tmp_path, monkeypatch):
    header = tables.model_header

    def for_another_card(*args):
        return header(*args) + "#undef CAPABILITY\n#define CAPABILITY 11\n"

    monkeypatch.setattr("torch_tvm_backend.exporting.library.model_header", for_another_card)
    with pytest.raises(RuntimeError, match=r"was exported for .*, and this card is"):
        torch_tvm_backend.export(torch.nn.ReLU(), image(), tmp_path / "model.so", OPTIONS)


LONG = 200_000_000  # cycles: about 0.1 s


class Double(torch.nn.Module):
    def forward(self, x):
        return x * 2


@pytest.fixture(scope="module")
def double(tmp_path_factory):
    path = tmp_path_factory.mktemp("double") / "model.so"
    return torch_tvm_backend.export(Double(), torch.ones(2**16, device="cuda"), path, OPTIONS)


@pytest.fixture
def side():
    """A stream on which the tests' own kernels have run. Loading one or allocating may wait, and hide a race."""
    stream = torch.cuda.Stream()
    for each in (torch.cuda.current_stream(), stream):
        with torch.cuda.stream(each):
            torch.cuda._sleep(1), torch.empty(2**16, device="cuda").fill_(0).clone()
    torch.cuda.synchronize()
    return stream


def test_set_input_follows_the_tensors_stream(double, side):
    model, x = torch_tvm_backend.load(double), torch.zeros(2**16, device="cuda")
    for _ in range(3):
        model.run(x=x)
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG)
        model.run(x=x.fill_(3))
    assert (np.asarray(model.get_output(0)) == 6).all()


def test_numpy_results_wait_for_tvms_stream(double, side):
    model = torch_tvm_backend.load(double)
    run = model._functions["main"]

    def slowly(*tensors):
        with torch.cuda.stream(side):
            torch.cuda._sleep(LONG // 10)
        return run(*tensors)

    model._functions["main"] = slowly
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), side.cuda_stream):
        assert [model(np.full(2**16, value, np.float32))[-1] for value in range(6)] == list(range(0, 12, 2))


def test_a_result_makes_its_consumers_stream_wait(double, side):
    model = torch_tvm_backend.load(double)
    model.run(x=torch.zeros(2**16, device="cuda"))
    given = model.get_output(0)
    for _ in range(4):
        model(given)
    torch.from_dlpack(given).fill_(5)
    torch.cuda._sleep(LONG)
    result = model(given)
    with torch.cuda.stream(side):
        got = torch.from_dlpack(result).clone()
    torch.cuda.synchronize()
    assert (got == 10).all()


def test_another_thread_may_synchronize_while_graphs_are_built(branches):
    (eager, path), stop, images = branches, threading.Event(), [image() for _ in range(16)]

    def synchronize():
        while not stop.is_set():
            torch.cuda.synchronize()

    model, thread = torch_tvm_backend.load(path), threading.Thread(target=synchronize)
    thread.start()
    try:
        for x in images:
            for _ in range(4):
                assert relative_error(model(x), eager(x)) < 2e-3
    finally:
        stop.set()
        thread.join()


def test_with_an_older_cards_kernels(tmp_path, monkeypatch):
    x = torch.ones(64, device="cuda")
    with monkeypatch.context() as patch:
        patch.setenv("TORCH_TVM_CUDA_ARCH", "sm_75")
        path = torch_tvm_backend.export(Double(), x, tmp_path / "model.so", OPTIONS)
    assert torch.equal(torch_tvm_backend.load(path)(x), x * 2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_no_call_changes_the_current_device(double):
    torch.zeros(1, device="cuda:0")
    model = torch_tvm_backend.load(double, "cuda:1")
    model(np.ones(2**16, np.float32)), model(torch.ones(2**16, device="cuda:1"))
    model.benchmark(x=torch.ones(2**16, device="cuda:0"))
    assert (model.get_output(0).numpy() == 2).all()
    del model
    assert torch.cuda.current_device() == 0
