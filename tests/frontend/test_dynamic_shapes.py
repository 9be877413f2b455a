import pytest
import torch
from support import InProcessWorker, compile_and_run
from torch import nn
from torch.testing import assert_close

from torch_tvm_backend import symbolic, warmup
from torch_tvm_backend.compiler import observe
from torch_tvm_backend.dispatch.candidates import FAMILIES
from torch_tvm_backend.dispatch.search import budget
from torch_tvm_backend.frontend import specialize
from torch_tvm_backend.kernels.searched import schedules
from torch_tvm_backend.toolchain.builds import KernelStore


def uses_sizes(x):
    batch, length, _ = x.shape
    return x.reshape(batch * length, 4).sum(0) / length + torch.arange(length, device=x.device)[-1], length + 1


@pytest.mark.parametrize("how", ["dynamic", "marked", "automatic"])
def test_rare_shapes_build_nothing_and_hot_ones_are_compiled(device, how, monkeypatch):
    def sample(batch, length):
        x = torch.randn(batch, length, 4, device=device)
        if how == "marked":
            torch._dynamo.mark_dynamic(x, (0, 1))
        return x

    compiled = torch.compile(uses_sizes, backend="tvm", dynamic=how == "dynamic" or None, options={"strict": True})
    for x in (sample(2, 3), sample(3, 5)):
        assert_close(compiled(x), uses_sizes(x))
    with observe() as seen:
        with monkeypatch.context() as patch, symbolic.observe() as launches:
            patch.setattr(KernelStore, "load", None)  # any build would fail
            for length in range(6, 40):
                x = sample(5, length)
                assert_close(compiled(x), uses_sizes(x))
        assert not seen and [launch.name for launch in launches] == ["symbolic_loop"] * 34
        for _ in range(specialize._HOT_CALLS + 2):
            x = sample(7, 9)
            assert_close(compiled(x), uses_sizes(x))
    assert len(seen) == 1 and all(choice.winner for choice in seen[0].choices)


@pytest.mark.parametrize("dynamic", [True, None])
def test_warmed_up_shapes_get_their_tuned_programs_at_once(device, dynamic, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "LocalWorker", InProcessWorker)
    monkeypatch.delitem(FAMILIES, schedules.NAME)  # so that the warm-up ends early
    model, options = nn.Sequential(nn.LayerNorm(8), nn.ReLU()).to(device), {"strict": True, "cache_dir": tmp_path}
    inputs = {length: torch.randn(length, 8, device=device) for length in (3, 5, 6, 7, 9)}
    warmup(model, [inputs[7], inputs[9]], budget=100, options=options, progress=False)
    compiled = torch.compile(model, backend="tvm", dynamic=dynamic, options=options)
    with torch.no_grad():
        compiled(inputs[3]), compiled(inputs[5])
        with observe() as seen, symbolic.observe() as launches:
            for length in (7, 6, 9):
                assert_close(compiled(inputs[length]), model(inputs[length]))
    assert [[choice.reason for choice in each.choices] for each in seen] == [["record"]] * 2 and len(launches) == 1


def test_the_number_of_compiled_shapes_is_bounded(monkeypatch):
    monkeypatch.setattr(specialize, "_HOT_CALLS", 1)
    monkeypatch.setattr(specialize, "_MAX_PROGRAMS", 3)
    compiled = torch.compile(lambda x: x * 2, backend="tvm", dynamic=True, options={"strict": True})
    with observe() as seen:
        for length in [*range(2, 12)] * 2:
            assert_close(compiled(torch.ones(length)), torch.full((length,), 2.0))
    assert len(seen) == 3


def test_strides_and_offsets_vary_too(device, monkeypatch):
    def program(x):
        return x * 2 + x.storage_offset()

    monkeypatch.setattr(specialize, "_HOT_CALLS", 1)
    memory = torch.randn(400, device=device)
    compiled = compile_and_run(program, memory.as_strided((5, 6), (9, 1), 2), dynamic=True).function
    with torch.no_grad():
        for pitch, offset in ((9, 3), (11, 3), (11, 8), (9, 2)):
            x = memory.as_strided((5, 6), (pitch, 1), offset)
            assert_close(compiled(x), program(x))


def test_gradients_at_changing_shapes(device, monkeypatch):
    monkeypatch.setattr(specialize, "_HOT_CALLS", 2)
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 1)).to(device)
    compiled = torch.compile(model, backend="tvm", dynamic=True, options={"strict": True, "tune": "off"})
    with observe() as seen:
        for batch in (3, 5, 4, 5, 3):
            x = torch.randn(batch, 8, device=device, requires_grad=True)
            assert_close(*(torch.autograd.grad(f(x).sum(), [x, *model.parameters()]) for f in (compiled, model)))
    assert len(seen) == 4
