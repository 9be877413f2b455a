import pytest
import torch
from support import compile_and_run
from torch import nn
from torch.testing import assert_close

from torch_tvm_backend import specialize
from torch_tvm_backend.compiler import observe


def uses_sizes(x):
    batch, length, _ = x.shape
    return x.reshape(batch * length, 4).sum(0) / length + torch.arange(length, device=x.device)[-1], length + 1


@pytest.mark.parametrize("how", ["dynamic", "marked", "automatic"])
def test_rare_shapes_build_nothing_and_hot_ones_are_compiled(device, how):
    def sample(batch, length):
        x = torch.randn(batch, length, 4, device=device)
        if how == "marked":
            torch._dynamo.mark_dynamic(x, (0, 1))
        return x

    compiled = torch.compile(uses_sizes, backend="tvm", dynamic=how == "dynamic" or None, options={"strict": True})
    for x in (sample(2, 3), sample(3, 5)):
        assert_close(compiled(x), uses_sizes(x))
    with observe() as seen:
        for length in range(6, 40):
            x = sample(5, length)
            assert_close(compiled(x), uses_sizes(x))
        assert not seen
        for _ in range(specialize._HOT_CALLS + 2):
            x = sample(7, 9)
            assert_close(compiled(x), uses_sizes(x))
    assert len(seen) == 1 and all(choice.winner for choice in seen[0].choices)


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
