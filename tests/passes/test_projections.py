"""A decoding step becomes about five kernels a layer, whatever the model is called."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fused_steps import fused_steps
from quantized_weights import quantize
from support import assert_as_accurate_as_eager, compile_and_run, in_float64, only_family, relative_error
from torch import nn

from torch_tvm_backend.ops.contraction import Matmul
from torch_tvm_backend.ops.projections import Projections
from torch_tvm_backend.tools.models.decoder import Decoder


def regions(steps):
    return [step for step in steps if isinstance(step, Projections)]


def small_decoder(device, batch):
    with torch.device(device):
        model = Decoder(1, 128, 2, 1, 192, 56, batch, 16).eval().bfloat16()
        return model, [torch.randint(50, (batch, 1)), torch.tensor([5])]


def test_a_decoder_gives_eager_logits_and_caches(cuda_like):
    model, inputs = small_decoder(cuda_like(cores=2), batch=3)
    exact = copy.deepcopy(model).double()
    run = compile_and_run(model, *inputs, tune="off", freeze=True)
    assert run.kernels["streaming"] == 5
    assert run.compilations[0].program.prepare is None, "a weight was copied"
    with torch.no_grad():
        assert relative_error(run.output, exact(*inputs)) < 0.01
    for ours, theirs in zip(model.layers.buffers(), exact.layers.buffers(), strict=True):
        assert relative_error(ours[:, :, 5], theirs[:, :, 5]) < 0.01
        assert torch.equal(ours[:, :, 6:], theirs[:, :, 6:].bfloat16())


@pytest.mark.parametrize("scheme", [None, "int8", "float8_e4m3fn", "int4/64", "int4/256"])
def test_four_products_to_a_layer(scheme):
    model, inputs = small_decoder("cpu", batch=1)
    steps = fused_steps(quantize(model, scheme) if scheme else model, *inputs)
    attention, out, gated, down, head = regions(steps)
    assert [step.x_view is None for step in (attention, out, gated, down, head)] == [True, False, True, False, True]
    assert sum(bool(store.place) for store in attention.stores) == 3  # two halves of the keys, and the values
    assert all(step.early_weights for step in regions(steps))
    assert not any(isinstance(step, Matmul) for step in steps)


class Heads(nn.Module):
    """One weight for several uses."""

    def __init__(self, combine):
        super().__init__()
        self.norm, self.linear, self.combine = nn.LayerNorm(64), nn.Linear(64, 96), combine

    def forward(self, x, angles):
        return self.combine(self.linear(self.norm(x)), angles)


def interleaved_rotation(y, angles):
    a, b = y.unflatten(-1, (3, 16, 2)).unbind(-1)
    return torch.stack([a * angles - b, a + b * angles], -1)


def partial_rotation(y, angles):
    turned, rest = y.unflatten(-1, (2, 48)).split([32, 16], -1)
    a, b = turned.chunk(2, -1)
    return torch.cat([turned * angles.repeat(1, 1, 2) + torch.cat([-b, a], -1), rest], -1)


@pytest.mark.parametrize(
    ("combine", "fuses"),
    [
        (interleaved_rotation, True),
        (partial_rotation, True),
        (lambda y, angles: F.gelu(y[..., :48]) * y[..., 48:], True),
        (lambda y, angles: y[..., :32] * y[..., 32:64] + y[..., 64:], False),  # three sums at a point
        (lambda y, angles: y[..., 1:] * y[..., :-1], False),  # two points need one column
        (lambda y, angles: y[0] * y[1], False),  # across rows
    ],
)
def test_what_combines_columns(cuda_like, combine, fuses):
    device = cuda_like(cores=2)
    model, inputs = (
        Heads(combine).to(device),
        [torch.randn(2, 2, 64, device=device), torch.randn(2, 1, 16, device=device)],
    )
    with only_family("streaming", lambda configs: configs[:1]):
        run = compile_and_run(model, *inputs)
    (region,) = regions(choice.step for choice in run.choices)
    assert any(len(branch.sources) == 2 for branch in region.branches) == fuses
    assert_as_accurate_as_eager(run.output, model, *inputs)


def test_the_unfused_form_is_a_candidate(cuda_like):
    device = cuda_like(cores=2)
    model = quantize(Heads(lambda y, angles: y[..., :48] * y[..., 48:]).to(device, torch.bfloat16), "int4/32")
    x, position = torch.randn(2, 1, 64, device=device).bfloat16(), torch.tensor([3], device=device)
    cache = torch.zeros(2, 5, 48, device=device, dtype=torch.bfloat16)
    with only_family("unfused", lambda configs: configs[:1]):
        run = compile_and_run(lambda: cache.index_copy_(1, position, model(x, None)), freeze=True)
    assert run.kernels == {"unfused": 1}
    assert run.compilations[0].program.prepare is None, "a widened weight was kept"
    assert relative_error(cache[:, 3:4], in_float64(model, x, None)) < 0.01


def test_state_is_not_overwritten_before_it_is_read(cuda_like):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
            self.register_buffer("state", torch.randn(2, 32))

        def forward(self):
            x = F.rms_norm(self.state, (32,))
            self.state.copy_(self.first(x).sigmoid() * self.second(x))
            return self.state * 2

    model = Recurrent().to(cuda_like(cores=2))
    eager = copy.deepcopy(model)
    run = compile_and_run(model, tune="off")
    (region,) = regions(choice.step for choice in run.choices)
    assert set(region.writes()).isdisjoint(region.reads())
    with torch.no_grad():
        torch.testing.assert_close([run.output, run.function()], [eager(), eager()])


def test_the_first_step_waits_for_its_weights():
    """The kernel before it, such as a compiled optimizer's, may still be writing them."""
    model = nn.Sequential(nn.RMSNorm(64), nn.Linear(64, 64), nn.RMSNorm(64), nn.Linear(64, 64))
    assert [step.early_weights for step in regions(fused_steps(model, torch.randn(1, 64)))] == [False, True]
