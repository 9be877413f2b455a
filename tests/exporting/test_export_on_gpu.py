"""CUDA graphs, streams and KV caches in an exported module."""

import copy

import pytest
import torch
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
