"""The streaming template, on seeded random shapes."""

import random

import pytest
import torch
import torch.nn.functional as F
from emulator import small_gpu
from quantized_weights import quantize, tile_packed
from support import compile_and_run, in_float64, only_family, relative_error
from torch import nn

from torch_tvm_backend.ir import expr as E
from torch_tvm_backend.ir.steps import Loop
from torch_tvm_backend.ir.view import allocate
from torch_tvm_backend.kernels.streaming import family
from torch_tvm_backend.ops.contraction import Matmul

_ERRORS = {torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
_SCHEMES = ("linear", "transposed", "int8", "int4/32", "float8_e4m3fn", "int4/256", "float8_e5m2", "int4/128")


class Transposed(nn.Module):
    """As GPT-2's Conv1D keeps its weight."""

    def __init__(self, depth, columns, bias):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(depth, columns) / depth**0.5)
        self.bias = nn.Parameter(torch.randn(columns)) if bias else None

    def forward(self, x):
        return x @ self.weight if self.bias is None else torch.addmm(self.bias, x, self.weight)


class Block(nn.Module):
    """A norm, a gated pair of products, and a product with a ragged number of columns."""

    def __init__(self, make, depth, hidden, columns, norm, bias):
        super().__init__()
        self.norm = norm(depth)
        nn.init.uniform_(self.norm.weight, 0.5, 1.5)
        self.gate, self.up = make(depth, hidden, bias), make(depth, hidden, bias)
        self.down = make(hidden, columns, bias)

    def forward(self, x, residual):
        x = self.norm(x)
        return self.down(F.silu(self.gate(x)) * self.up(x)) + residual


def check_random_block(seed, device, largest):
    draw, scheme = random.Random(seed), _SCHEMES[seed % len(_SCHEMES)]
    dtype = torch.bfloat16 if "int4" in scheme else draw.choice(list(_ERRORS))
    rows = draw.choice([1, 1, draw.randint(2, 8), draw.randint(9, 16), draw.randint(17, 32)])
    depth, hidden = (64 * draw.randint(1, limit // 64) for limit in (largest, largest // 2))
    columns = draw.randint(2, largest // 16) * 8 + (
        0 if "int4" in scheme or scheme == "transposed" else draw.randrange(8)
    )
    make = Transposed if scheme == "transposed" else nn.Linear
    model = Block(make, depth, hidden, columns, draw.choice([nn.RMSNorm, nn.LayerNorm]), draw.random() < 0.5)
    model = model.to(device, dtype)
    if scheme not in ("linear", "transposed"):
        quantize(model, scheme)
    inputs = [
        torch.randn(rows, size, device=device, dtype=dtype) * scale for size, scale in ((depth, 1), (columns, 0.1))
    ]
    with only_family("streaming", lambda configs: [configs[seed // 2 % len(configs)]]):
        run = compile_and_run(model, *inputs)
    assert run.kernels == {"streaming": 2}
    assert relative_error(run.output, in_float64(model, *inputs)) < _ERRORS[dtype]


@pytest.mark.gpu
def test_int4_is_packed_as_pytorch_packs_it():
    nibbles = torch.randint(16, (24, 384), device="cuda")
    pairs = (nibbles[:, ::2] << 4 | nibbles[:, 1::2]).to(torch.uint8)
    assert torch.equal(tile_packed(nibbles), torch._convert_weight_to_int4pack(pairs, 8))


@pytest.mark.parametrize("seed", range(6))
def test_random_blocks(cuda_like, seed):
    check_random_block(seed, cuda_like("sm_80" if seed == 5 else "sm_90", cores=2), largest=320)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8, 24))
def test_larger_random_blocks(cuda_like, seed):
    check_random_block(seed, cuda_like("sm_80", cores=(7, 132)[seed // 8 % 2]), largest=6144)


def test_it_is_a_candidate_for_a_lone_matmul(cuda_like):
    device = cuda_like(cores=2)
    model, x = nn.Linear(1184, 115).to(device, torch.float16), torch.randn(2, 1184, device=device).half()
    with only_family("streaming", lambda configs: configs[:1]):
        run = compile_and_run(model, x)
    assert [type(choice.step).__name__ for choice in run.choices] == ["Matmul"]
    assert relative_error(run.output, in_float64(model, x)) < _ERRORS[torch.float16]


@pytest.mark.parametrize(
    ("dtype", "depth", "is_offered"),
    [("bfloat16", 53248, True), ("bfloat16", 2**18, False), ("float32", 14336, True), ("float32", 2**15, False)],
)
def test_a_sum_too_long_to_unroll_is_declined(dtype, depth, is_offered):
    """It would outlast the time limit of a build."""
    x, weight, out = (allocate(dtype, shape) for shape in ((1, 16, depth), (1, depth, 16), (1, 16, 16)))
    assert bool(family.configs(Matmul(x, weight, Loop(out, E.ACCUMULATOR), False), small_gpu())) == is_offered
