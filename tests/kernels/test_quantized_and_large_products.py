"""The template for large matmuls, the 8-bit forms of the others, and row quantization, on seeded random shapes."""

import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import assert_as_accurate_as_eager, compile_and_run, in_float64, only_family, relative_error

from torch_tvm_backend.dispatch import candidates
from torch_tvm_backend.ir import expr as E
from torch_tvm_backend.ir.steps import Loop
from torch_tvm_backend.ir.target import Target
from torch_tvm_backend.ir.view import allocate
from torch_tvm_backend.kernels.gemm.sm90 import hopper
from torch_tvm_backend.ops.contraction import Conv
from torch_tvm_backend.ops.group import Group

FP8 = torch.float8_e4m3fn
DTYPES = [torch.bfloat16, FP8, torch.int8, torch.float16]


def seeds(everywhere, on_a_gpu):
    more = (pytest.param(seed, marks=pytest.mark.gpu) for seed in range(everywhere, everywhere + on_a_gpu))
    return [*range(everywhere), *more]


def operand(dtype, rows, depth, device):
    """A matrix, and the scales that give its rows a length of about 1."""
    values = torch.randn(rows, depth, device=device)
    scales = (torch.rand(rows, 1, device=device) + 0.5) / math.sqrt(depth)
    if dtype == torch.int8:
        return (values * 40).clamp(-128, 127).to(dtype), scales / 40
    return (values.to(dtype), scales) if dtype == FP8 else ((values * scales).to(dtype), torch.ones_like(scales))


def product(x, weight, fast=True):
    (x, row_scales), (weight, column_scales) = x, weight
    if x.dtype == FP8:
        return torch._scaled_mm(
            x, weight.t(), row_scales, column_scales.t(), out_dtype=torch.bfloat16, use_fast_accum=fast
        )
    if x.dtype == torch.int8:
        return (torch._int_mm(x, weight.t()) * row_scales * column_scales.t()).bfloat16()
    return x @ weight.t()


def exact_product(x, weight):
    return (x[0].double() * x[1]) @ (weight[0].double() * weight[1]).t()


EPILOGUES = [
    lambda multiply, x, first, second, residual: F.silu(multiply(x, first) * 8) * multiply(x, second),
    lambda multiply, x, first, second, residual: multiply(x, first) * 8 + residual,
    lambda multiply, x, first, second, residual: F.gelu(multiply(x, first) * 8 + residual[0]),
    lambda multiply, x, first, second, residual: (
        F.gelu(multiply(x, first) * 8, approximate="tanh") * multiply(x, second)
    ),
    lambda multiply, x, first, second, residual: multiply(x, first),
]


def run_product(family, rng, device, dtype, epilogue, rows, depth, columns, fast=True):
    x, first, second = (operand(dtype, n, depth, device) for n in (rows, columns, columns))
    residual = torch.randn(rows, columns, device=device).to(dtype if dtype.itemsize == 2 else torch.bfloat16)
    with only_family(family, lambda configs: [configs[rng.randrange(len(configs))]]):
        run = compile_and_run(
            lambda *args: epilogue(lambda a, b: product(a, b, fast), *args), x, first, second, residual, tune="off"
        )
    assert run.kernels[family] and not run.fallbacks
    want = epilogue(exact_product, x, first, second, residual.double())
    assert relative_error(run.output, want) < (1e-3 if dtype == torch.float16 else 6e-3)
    return run


@pytest.mark.parametrize("seed", seeds(3, 13))
def test_large_matmuls(cuda_like, seed):
    rng, small = random.Random(seed), seed < 3
    device = cuda_like(cores=2 if small else rng.choice([2, 4, 7]))
    rows, columns = rng.randint(260, 300 if small else 1500), 32 * rng.randint(*((4, 6) if small else (9, 40)))
    depth = 16 * rng.randint(1, 10 if small else 90)
    run = run_product("hopper_large", rng, device, DTYPES[seed % 4], EPILOGUES[seed % 5], rows, depth, columns)
    assert run.kernels == {"hopper_large": 1}
    assert isinstance(run.choices[0].step, Group) == (seed % 5 in (0, 3))


def test_one_product_that_is_cut_in_halves_is_gated_too(cuda_like):
    device = cuda_like(cores=2)

    def geglu(x, weight, bias):
        value, gate = F.linear(x, weight, bias).chunk(2, -1)
        return value * F.gelu(gate)

    inputs = [(torch.randn(shape, device=device) / 2).half() for shape in ((2, 70, 24), (192, 24), (192,))]
    run = compile_and_run(geglu, *inputs, tune="off", verify=True)  # which must do without the unstored gate
    assert run.kernels == {"hopper_large": 1}
    assert_as_accurate_as_eager(run.output, geglu, *inputs)


@pytest.mark.parametrize("seed", seeds(0, 4))
def test_pointwise_convs(cuda_like, seed):
    rng, device = random.Random(seed), cuda_like(cores=2)
    channels, filters, size = (
        rng.randint(5, 300),
        32 * rng.randint(2, 12),
        (3, rng.randint(12, 30), rng.randint(12, 30)),
    )
    shapes = [(size[0], channels, *size[1:]), (filters, channels, 1, 1), (size[0], filters, *size[1:])]
    dtype = (torch.float16, torch.float32)[seed % 2]
    inputs = [torch.randn(shape, device=device, dtype=dtype).to(memory_format=torch.channels_last) for shape in shapes]

    def block(x, weight, residual):
        return (F.conv2d(x, weight) + residual).relu()

    with only_family("hopper_large", lambda configs: [configs[rng.randrange(len(configs))]]):
        run = compile_and_run(block, *inputs, tune="off")
    assert run.kernels["hopper_large"] == 1
    assert relative_error(run.output, in_float64(block, *inputs)) < 1e-3


def test_a_rotary_embedding_is_one_loop(cuda_like):
    device = cuda_like()

    def rotate(x, cos, sin):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    inputs = [torch.randn(shape, device=device) for shape in ((3, 5, 16), (5, 16), (5, 16))]
    run = compile_and_run(rotate, *inputs, tune="off")
    assert run.kernels == {"loop": 1}
    torch.testing.assert_close(run.output, rotate(*inputs))


@pytest.mark.parametrize("seed", seeds(2, 3))
def test_a_rotary_embedding_runs_in_its_product(cuda_like, seed):
    rng, device, small = random.Random(seed), cuda_like(cores=2), seed < 2
    batch, length, head = 2 - seed % 2, rng.randint(130, 140 if small else 700), 64 if small else rng.choice([64, 128])
    heads = [1 + (seed == 0), 1, 1] if small else [rng.randint(1, 6), *[rng.randint(1, 3)] * 2]

    def project(x, weight, cos, sin):
        def rotate(t):
            a, b = t.chunk(2, -1)
            if seed % 3 == 1:
                near, far = cos[:, : head // 2], sin[:, : head // 2]
                return torch.cat([a * near - b * far, a * far + b * near], -1)
            return t * cos + torch.cat([-b, a], -1) * sin

        q, k, v = F.linear(x, weight).unflatten(-1, (-1, head)).transpose(1, 2).split(heads, 1)
        return rotate(q), rotate(k), v.cumsum(2)

    shapes = (batch, length, 24), (sum(heads) * head, 24), (length, head), (length, head)
    inputs = [torch.randn(shape, device=device).half() for shape in shapes]
    with only_family("hopper_large", lambda configs: [configs[rng.randrange(len(configs))]]):
        run = compile_and_run(project, *inputs, tune="off")
    assert [len(choice.step.parts) for choice in run.choices if isinstance(choice.step, Group)] == [3]
    assert_as_accurate_as_eager(run.output, project, *inputs)


@pytest.mark.parametrize("seed", seeds(2, 4))
def test_small_8_bit_matmuls(cuda_like, seed):
    rng, dtype, family = random.Random(seed), (torch.int8, FP8)[(seed + 1) // 2 % 2], ("hopper", "mma")[seed % 2]
    device = cuda_like("sm_90" if family == "hopper" else "sm_89")
    if device == "cuda" and torch.cuda.get_device_capability() < ((8, 9) if dtype == FP8 else (8, 0)):
        pytest.skip("needs tensor cores for this type")
    rows, depth, columns = rng.randint(17, 100), 16 * rng.randint(1, 40), 16 * rng.randint(1, 7)
    run_product(family, rng, device, dtype, EPILOGUES[rng.choice([1, 2, 4])], rows, depth, columns, family == "hopper")


def test_wgmma_is_not_offered_where_float8_sums_must_be_exact(cuda_like):
    device = cuda_like()
    x, weight = (operand(FP8, n, 64, device) for n in (64, 32))
    run = compile_and_run(lambda x, weight: product(x, weight, fast=False), x, weight, tune="off")
    assert "mma" in run.choices[0].task.configs and "hopper" not in run.choices[0].task.configs


@pytest.mark.parametrize("dtype", [FP8, torch.int8], ids=str)
def test_the_vendors_8_bit_products(device, dtype, monkeypatch):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs tensor cores for float8")
    if (device, dtype) == ("cpu", torch.int8):  # it is offered only with VNNI, but PyTorch runs it anywhere
        family, vnni = candidates.FAMILIES["library_8bit"], {"features": ("+avx512vnni",)}
        offered = replace(family, configs=lambda step, target: family.configs(step, replace(target, **vnni)))
        monkeypatch.setitem(candidates.FAMILIES, "library_8bit", offered)
    run_product("library_8bit", random.Random(0), device, dtype, EPILOGUES[1], 40, 64, 48)


@pytest.mark.parametrize("seed", seeds(2, 4))
def test_rows_are_quantized_inside_their_producer(cuda_like, seed):
    rng, dtype, device = random.Random(seed), (FP8, torch.int8)[seed % 2], cuda_like()
    shape = (rng.randint(1, 9 if seed < 2 else 300), rng.choice([1, 8]) * rng.randint(2, 60 if seed < 2 else 1500))
    largest = 448 if dtype == FP8 else 127

    def quantize(x, residual, weight):
        x = x + residual
        normal = F.rms_norm(x, shape[1:], weight).float()
        scale = normal.abs().amax(1, keepdim=True) / largest
        scaled = normal / scale
        return x, scale, (scaled if dtype == FP8 else scaled.round()).clamp(-largest, largest).to(dtype)

    inputs = [torch.randn(each, device=device) for each in (shape, shape, shape[1:])]
    with only_family("rows", lambda configs: [configs[seed % len(configs)]]):
        run = compile_and_run(quantize, *inputs, tune="off")
    assert run.kernels == {"rows": 1}
    want = quantize(*inputs)
    torch.testing.assert_close(run.output[:2], want[:2])
    assert (run.output[2].float() != want[2].float()).float().mean() < 0.002


@pytest.mark.parametrize("height", [256, 257])
def test_a_window_as_tall_as_a_tma_box_has_tilings(height):
    x, weight = (allocate("float16", shape, (0, 2, 3, 1)) for shape in ((1, 16, 400, 8), (16, 16, height, 1)))
    epilogue = Loop(allocate("float16", (1, 16, 401 - height, 8), (0, 2, 3, 1)), E.ACCUMULATOR)
    conv = Conv(x, weight, epilogue, False, (1, 1), (0, 0), (1, 1), 1)
    configs = hopper.configs(conv, Target("cuda", "H100", "sm_90", 132, 232448))
    assert configs and not any(config["halo"] for config in configs)
