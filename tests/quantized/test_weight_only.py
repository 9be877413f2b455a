"""Weight-only quantization, with torchao's own tensors."""

import copy
from unittest import mock

import pytest
import torch
from fused_steps import fused_steps
from support import compile_and_run, relative_error
from torch import nn

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.ir.steps import Loop
from torch_tvm_backend.tools.models.decoder import Decoder

quantization = pytest.importorskip("torchao.quantization")
_SCHEMES = {
    "int8": lambda **shared: quantization.Int8WeightOnlyConfig(**shared),
    "int8 in groups": lambda **shared: quantization.Int8WeightOnlyConfig(
        granularity=quantization.PerGroup(64), **shared
    ),
    "float8": lambda **shared: quantization.Float8WeightOnlyConfig(**shared),
    "int4": lambda **shared: quantization.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d", **shared),
}


def quantized(model, scheme):
    model = copy.deepcopy(model)
    quantization.quantize_(model, _SCHEMES[scheme](set_inductor_config=False))
    return model


def assert_error_is_eagers(model, scheme, *inputs):
    narrow = quantized(model, scheme)
    with torch.no_grad():
        eager = quantized(model, scheme)(*inputs)
        exact = model.double()(*(x.double() if x.is_floating_point() else x for x in inputs))
    run = compile_and_run(narrow, *inputs, freeze=True, tune="off")
    kept = [value for choice in run.choices for step in choice.steps for value in step.writes() if value.static]
    assert all(value.size < 50 * 128 for value in kept), "a widened weight was kept"
    assert not run.fallbacks
    assert relative_error(run.output, exact) <= 1.2 * relative_error(eager, exact)
    return run


@pytest.mark.parametrize(("scheme", "rows"), [("int8", 1), ("int8", 40), ("int8 in groups", 2), ("float8", 3)])
def test_weights_stay_narrow(device, scheme, rows):
    model = nn.Sequential(nn.Linear(192, 128), nn.ReLU(), nn.Linear(128, 50)).to(device, torch.bfloat16)
    run = assert_error_is_eagers(model, scheme, torch.randn(rows, 192, device=device, dtype=torch.bfloat16))
    assert len(run.choices) == (2 if rows <= 8 else 4)


@torch.no_grad()
def test_a_call_does_not_flatten_the_weights_and_still_follows_them(device):
    def layers():
        return quantized(nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 16)).to(device), "int8")

    model, other, x = layers(), layers(), torch.randn(2, 64, device=device)
    run = compile_and_run(model, x, freeze=True, tune="off").function
    no_flattening = mock.patch.object(type(model[0].weight), "__tensor_flatten__", side_effect=AssertionError)
    with observe() as seen:
        with no_flattening:
            before = run(x)
        model[0].weight, model[1].weight.qdata = other[0].weight, other[1].weight.qdata
        after = run(x)  # a new wrapper is flattened once, to drop what was derived from its storages
        with no_flattening:
            assert torch.equal(run(x), after)
    assert not seen and not torch.allclose(before, after)
    torch.testing.assert_close(after, model(x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("change", ["attribute", "attribute in place", "tensor appears", "tensor goes"])
@torch.no_grad()
def test_a_weight_of_another_structure_is_compiled_again(change):
    model, x = quantized(nn.Sequential(nn.Linear(64, 32)), "int8"), torch.randn(2, 64)
    weight, scale = model[0].weight, torch.rand(64)
    weight.act_pre_scale = scale if change == "tensor goes" else None
    run = compile_and_run(model, x, tune="off").function
    if change == "attribute":
        weight.reduce_range = not weight.reduce_range
    elif change == "attribute in place":
        weight.block_size[0] = 32
    else:
        weight.act_pre_scale = scale if change == "tensor appears" else None
    with observe() as seen:
        torch.testing.assert_close(run(x), model(x))
    assert seen


def test_a_float8_weight_is_streamed_as_it_lies():
    model = quantized(nn.Sequential(nn.RMSNorm(64), nn.Linear(64, 64)).bfloat16(), "float8")
    (step,) = fused_steps(model, torch.randn(1, 64).bfloat16())
    assert step.sources[0].weight.dtype == "float8_e4m3fn"


@pytest.mark.gpu
@pytest.mark.parametrize(("scheme", "batch"), [("int8", 1), ("float8", 12), ("int4", 1), ("int4", 12)])
def test_a_quantized_decoder(scheme, batch):
    with torch.device("cuda"):
        model = Decoder(1, 896, 14, 2, 1152, 1001, batch, 64).eval().bfloat16()
        inputs = torch.randint(1001, (batch, 1)), torch.tensor([30])
    run = assert_error_is_eagers(model, scheme, *inputs)
    assert sum(type(choice.step).__name__ == "Projections" for choice in run.choices) == 5
    assert sum(isinstance(choice.step, Loop) for choice in run.choices) <= 1  # the logits lose their padding


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_many_rows_widen_few_weights_at_a_time(scheme):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))).to("cuda", torch.bfloat16)
    run = assert_error_is_eagers(model, scheme, torch.randn(64, 1024, device="cuda", dtype=torch.bfloat16))
    assert run.compilations[0].program.main.plan.arena_bytes < 4 * 1024 * 1024 * 2


def test_pytorchs_own_int8_op():
    class Linear(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.randint(-128, 128, (48, 64), dtype=torch.int8))
            self.register_buffer("scales", torch.rand(48) / 100)

        def forward(self, x):
            return torch._weight_int8pack_mm(x, self.weight, self.scales)

    model, x = Linear(), torch.randn(2, 64)
    run = compile_and_run(model, x)
    assert run.kernels == {"cpu_loop": 1}
    torch.testing.assert_close(run.output, model(x))
