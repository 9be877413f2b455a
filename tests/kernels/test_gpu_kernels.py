"""Every GPU template on seeded random shapes. The dispatcher poisons each kernel's output before it checks it."""

import random

import emulator
import pytest
import torch
import torch.nn.functional as F
import torchvision
from any_size import assert_like_eager
from support import assert_as_accurate_as_eager, compile_and_run, only_family, slow, slow_after
from torch import nn

from torch_tvm_backend.ir.expr import ACCUMULATOR
from torch_tvm_backend.ir.steps import Loop
from torch_tvm_backend.ir.view import allocate
from torch_tvm_backend.kernels.cuda import locality
from torch_tvm_backend.kernels.gemm.implicit import as_gemms
from torch_tvm_backend.kernels.gemm.sm90.tiling import ConvTiling
from torch_tvm_backend.ops.contraction import Matmul

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
EPILOGUES = (F.relu, F.silu, F.gelu, F.hardswish, F.relu6, lambda x: x)
TF32_ERROR = 6e-4  # on the emulator eager is full float32


def check(function, args, family, pick=None, slack=1e-6, **options):
    with only_family(family, pick):
        run = compile_and_run(function, *args, tune="off", **options)
    assert run.kernels[family] >= 1 and not run.fallbacks
    assert_as_accurate_as_eager(run.output, function, *args, slack=slack)
    return run


class Block(nn.Module):
    def __init__(self, conv, activation, residual):
        super().__init__()
        self.conv, self.norm, self.activation, self.residual = (
            conv,
            nn.BatchNorm2d(conv.out_channels),
            activation,
            residual,
        )
        self.norm.running_mean.normal_(0, 0.1), self.norm.running_var.uniform_(0.5, 1.5)

    def forward(self, x, skip):
        y = self.norm(self.conv(x))
        return self.activation(y + skip if self.residual else y)


def conv_case(rng, device, conv, shape, dtype, channels_last=None):
    x = torch.randn(shape)
    skip = torch.randn(conv(x).shape)
    if rng.random() < 0.7 if channels_last is None else channels_last:
        x, skip = (t.contiguous(memory_format=torch.channels_last) for t in (x, skip))
    model = Block(conv, rng.choice(EPILOGUES), rng.random() < 0.5).eval().to(device, dtype)
    return model, (x.to(device, dtype), skip.to(device, dtype))


def random_conv(rng):
    groups = rng.choice((1, 1, 1, 2))
    inputs = rng.choice((8, 16, 24, 40, 72) if groups > 1 else (5, 8, 20, 32, 72, 136)) * groups
    kernel = rng.choice((1, 1, 3, 3, (1, 3), (5, 2)))
    settings = {
        "stride": rng.choice((1, 1, 2, (1, 3))),
        "padding": rng.choice((0, 1, (2, 1))),
        "dilation": rng.choice((1, 1, 2)),
    }
    conv = nn.Conv2d(inputs, rng.choice((7, 16, 24, 40, 72)) * groups, kernel, groups=groups, **settings)
    return conv, (rng.randint(1, 3), inputs, rng.randint(9, 14), rng.randint(7, 17))


def slack_for(dtype):
    return TF32_ERROR if dtype == torch.float32 else 1e-6


@pytest.mark.parametrize("seed", slow_after(4, range(10)))
@pytest.mark.parametrize("family", ["hopper", "mma"])
def test_random_convs(cuda_like, family, seed):
    rng = random.Random(f"{family}{seed}")
    dtype = DTYPES[seed % 3]
    device = cuda_like("sm_90" if family == "hopper" else ("sm_75", "sm_86", "sm_80")[seed % 3])
    model, args = conv_case(rng, device, *random_conv(rng), dtype)
    check(model, args, family, lambda configs: [configs[seed * 7 % len(configs)]], slack_for(dtype))


@pytest.mark.parametrize(
    "wanted",
    [
        {"teams": 2, "slices": 2, "halo": False},
        {"teams": 2, "slices": 1, "halo": True},
        {"groups": 2, "slices": 2, "halo": True},
        {"groups": 2, "columns": 144},
        {"groups": 1, "split": 3},
        {"groups": 2, "split": 2},
    ],
    ids=str,
)
def test_hopper_arrangements(cuda_like, wanted):
    device = cuda_like(cores=64 if "split" in wanted else 2)
    conv = nn.Conv2d(72, 136 if "columns" in wanted else 40, 3, padding=1)
    model, args = conv_case(
        random.Random(1), device, conv, (1, 72, 9, 8) if "split" in wanted else (2, 72, 19, 15), torch.float16, True
    )
    run = check(model, args, "hopper", lambda configs: [c for c in configs if wanted.items() <= c.items()][:1])
    assert any(wanted.items() <= choice.winner.config.items() for choice in run.choices)


@pytest.mark.parametrize("kernel", slow_after(1, [3, 1]))
def test_a_large_input_is_read_from_its_end(cuda_like, monkeypatch, kernel):
    monkeypatch.setattr(locality, "_LEAST_BYTES", 0)
    conv = nn.Conv2d(72, 40, kernel, padding=kernel // 2)
    check(*conv_case(random.Random(1), cuda_like(cores=2), conv, (3, 72, 19, 17), torch.float16, True), "hopper")


def test_large_loops_run_from_their_end_at_any_size(cuda_like, monkeypatch):
    monkeypatch.setattr(locality, "_LEAST_BYTES", 0)
    device = cuda_like()
    run = assert_like_eager(
        lambda x: (x.softmax(1), x.T.contiguous()), lambda rows: [torch.randn(rows, 20, device=device)], [(33, 128)]
    )
    assert run.kernels == {"reduce": 1, "loop": 1}


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 1, 1), slow((5, 2), 1, 0), slow(4, 2, 1), slow(3, 2, 0)])
def test_a_transposed_conv_with_a_halo(cuda_like, kernel, stride, padding):
    conv = nn.ConvTranspose2d(72, 24, kernel, stride, padding)
    model, args = conv_case(random.Random(0), cuda_like(), conv, (2, 72, 11, 9), torch.float16, True)
    check(model, args, "hopper", lambda configs: [next(each for each in configs if each["halo"])])


@pytest.mark.parametrize(
    ("rows", "depth", "split", "whole"),
    [(128, 2048, 1, True), (128, 256, 1, False), (1024, 2048, 1, False), (64, 4096, 4, False), (64, 4096, 3, True)],
)
def test_a_long_kernel_that_needs_no_second_block_on_a_core_leaves_no_room_for_one(rows, depth, split, whole):
    target, shapes = emulator.small_gpu("sm_90", 132), ((1, rows, depth), (1, 2048, depth), (1, rows, 2048))
    x, weight, out = (allocate("float16", shape) for shape in shapes)
    (gemm,) = as_gemms(Matmul(x=x, weight=weight.permute(0, 2, 1), epilogue=Loop(out, ACCUMULATOR), tf32=False), [])
    tiling = ConvTiling(gemm, target, groups=1, slices=1, teams=1, columns=64, split=split, halo=False, resident=2)
    assert tiling.is_valid() and (2 * tiling.stages * tiling.stage_bytes > target.shared_memory) == whole


@pytest.mark.parametrize("family", ["hopper", "mma"])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "extra"), [(2, 2, 0, 0), (3, 2, 1, 1), (4, 2, 1, 0), (3, 1, 0, 0)]
)
def test_transposed_convs(cuda_like, family, kernel, stride, padding, extra):
    conv = nn.ConvTranspose2d(20, 24, kernel, stride, padding, extra)
    model, args = conv_case(random.Random(kernel), cuda_like(), conv, (2, 20, 5, 6), torch.float16, True)
    check(model, args, family)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", ["hopper", "mma", "direct"])
def test_random_matmuls(cuda_like, family, seed):
    rng, device = random.Random(f"{family}{seed}"), cuda_like()
    batch, rows, depth, columns = (
        rng.choice((1, 3)),
        rng.randint(1, 8 if family == "direct" else 150),
        rng.choice((9, 64, 200)),
        rng.choice((10, 48, 81)),
    )
    x, weight, bias = (
        torch.randn(s).to(device, DTYPES[seed % 2]) for s in ((batch, rows, depth), (batch, columns, depth), (columns,))
    )
    weight = weight.mT.contiguous() if seed % 2 else weight.mT
    check(lambda x, w, b: F.gelu(x @ w * 0.1 + b), (x, weight, bias), family)


def test_float32_without_tf32_keeps_its_accuracy(cuda_like, without_tf32):
    rng, device = random.Random(3), cuda_like("sm_80")
    check(*conv_case(rng, device, *random_conv(rng), torch.float32), "mma")
    check(lambda x, w: x @ w.T, (torch.rand(20, 3000, device=device), torch.rand(24, 3000, device=device)), "mma")


@pytest.mark.parametrize("seed", slow_after(3, range(6)))
def test_random_stems(cuda_like, seed):
    rng, dtype = random.Random(seed), DTYPES[seed % 3]
    channels, (kernel, stride, padding) = 1 + seed % 4, ((7, 2, 3), (3, 1, 1), (3, 2, 1), (4, 4, 0))[(seed + 2) % 4]
    conv = nn.Conv2d(channels, rng.choice((16, 24, 70)), kernel, stride, padding)
    model, args = conv_case(
        rng, cuda_like("sm_80", cores=1), conv, (2, channels, rng.randint(16, 30), rng.randint(16, 40)), dtype, seed % 2
    )
    check(model, args, "stem", lambda configs: [configs[seed % len(configs)]])


@pytest.mark.parametrize("dtype", slow_after(1, DTYPES))
@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"),
    [(7, 2, 1), slow((2, 7), (1, 4), (2, 1)), slow(7, 1, 1), slow(7, 2, (1, 2)), slow((3, 8), 2, 1), slow(16, 16, 1)],
)
def test_a_stem_spreads_a_nan_only_to_the_windows_that_hold_it(cuda_like, dtype, kernel, stride, dilation):
    device = cuda_like("sm_80", cores=1)
    conv = nn.Conv2d(3, 16, kernel, stride, (1, 3), dilation).to(device, dtype)
    x = torch.randn(2, 3, 33, 70).to(device, dtype)
    run = check(conv, (x,), "stem", lambda configs: configs[:1])
    x[0, 1, 5, 12], x[1, 2, 20, 41] = torch.nan, torch.nan
    with torch.no_grad():
        reached = F.conv2d(x.isnan().double(), torch.ones_like(conv.weight).double(), None, stride, (1, 3), dilation)
        assert torch.equal(run.function(x).isnan(), reached > 0.5)


@pytest.mark.parametrize("seed", range(4))
def test_random_depthwise_and_grouped_convs(cuda_like, seed):
    rng = random.Random(seed)
    groups, each = rng.choice((6, 16, 24)), (1, 1, 1, 4)[seed]
    conv = nn.Conv2d(groups * each, groups * (1, 1, 2, 4)[seed], (3, 5, 3, 3)[seed], 1 + seed % 2, 1, groups=groups)
    model, args = conv_case(rng, cuda_like(cores=1), conv, (4, groups * each, 12, 16), DTYPES[seed % 3], True)
    check(model, args, "direct", lambda configs: [configs[seed % len(configs)]])


@pytest.mark.parametrize("seed", slow_after(1, range(8)))
def test_a_depthwise_conv_reads_and_writes_planes_in_one_launch(cuda_like, seed):
    rng, device, dtype = random.Random(seed), cuda_like(cores=1), DTYPES[seed % 3]
    channels, taps = rng.choice((3, 8, 13)), (rng.choice((1, 3, 5)), rng.choice((1, 3, 7)))
    conv = nn.Conv2d(channels, channels, taps, rng.choice((1, 2)), rng.randint(0, 2), groups=channels).to(device, dtype)
    x = torch.randn(2, channels, rng.randint(5, 12), rng.randint(32, 70), device=device, dtype=dtype)
    with only_family("direct", lambda configs: [configs[seed % len(configs)]]):
        run = compile_and_run(conv, x, tune="off")
    assert [type(choice.step).__name__ for choice in run.choices] == ["Conv"] and run.output.is_contiguous()
    assert_as_accurate_as_eager(run.output, conv, x)


@pytest.mark.parametrize(
    ("family", "channels", "groups", "offset_groups", "masked", "dtype"),
    [
        ("mma", 3, 1, 1, False, torch.float32),
        ("mma", 5, 1, 1, True, torch.float16),
        ("mma", 32, 1, 2, True, torch.float16),
        ("mma", 32, 2, 4, True, torch.float32),
        ("mma", 48, 2, 1, False, torch.float16),
        ("hopper_deform", 64, 1, 1, False, torch.float16),
        ("hopper_deform", 144, 2, 3, True, torch.float16),
    ],
)
def test_deformable_convs(cuda_like, family, channels, groups, offset_groups, masked, dtype):
    device = cuda_like("sm_80" if family == "mma" else "sm_90", cores=2)
    outputs = 150 if channels == 64 else 40
    shapes = (
        (2, channels, 9, 11),
        (2, 18 * offset_groups, 5, 11),
        (outputs, channels // groups, 3, 3),
        (outputs,),
        (2, 9 * offset_groups, 5, 11),
    )
    args = [torch.randn(shape).to(device, dtype) for shape in shapes]

    def deform(x, offsets, weight, bias, mask):
        return torchvision.ops.deform_conv2d(
            x, offsets * 2, weight, bias, (2, 1), 1, mask=mask if masked else None
        ).relu()

    check(deform, args, family)


@pytest.mark.parametrize(
    ("shape", "dtype", "descending"),
    [((3, 50), torch.float16, False), ((1, 5000), torch.float32, True), ((2, 2100), torch.int32, True)],
)
def test_sort_is_stable_and_puts_nan_last(cuda_like, shape, dtype, descending):
    x = (torch.randn(shape) * 20).round().to(cuda_like("sm_80"), dtype)
    if dtype.is_floating_point:
        x[0, :6] = torch.tensor([torch.nan, 0.0, -0.0, torch.inf, -torch.inf, torch.nan])

    def function(x):
        return *torch.sort(x, stable=True, descending=descending), torch.topk(x + 1, 7).values

    with only_family("sort"):
        run = compile_and_run(function, x, tune="off")
    assert run.kernels["sort"] == 2
    torch.testing.assert_close(run.output, function(x), rtol=0, atol=0, equal_nan=True)


LOOPS = {
    "chain": (lambda x: (x * 2 + x.mean()).sigmoid(), (3, 8, 6, 8)),
    "to_channels_last": (lambda x: x.contiguous(memory_format=torch.channels_last) + 1, (2, 16, 7, 7)),
    "max_pool": (lambda x: F.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1, ceil_mode=True), (2, 12, 9, 16)),
    "layer_norm": (lambda x: F.layer_norm(x + 1, (768,)), (5, 768)),
    "long_softmax": (lambda x: x.softmax(-1), (2, 9001)),
    "column_mean": (lambda x: x.mean((1, 2)), (3, 7, 7, 24)),
    "two_stage_mean": (lambda x: x.mean((1, 2)).sigmoid(), (1, 64, 64, 16)),
    "column_softmax": (lambda x: x.softmax(0), (300, 6)),
    "masks": (lambda x: torch.where(x > 0, x, -x) * (x > 1).any(-1, keepdim=True) + (x * 9).to(torch.int8), (6, 16)),
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("dtype", [torch.float16, slow(torch.float32)], ids=str)
def test_every_config_of_loops(cuda_like, name, dtype):
    function, shape = LOOPS[name]
    x = torch.randn(shape).to(cuda_like("sm_75" if dtype == torch.float16 else "sm_120"), dtype)
    run = compile_and_run(function, x, tune="full")  # strict: any config that is wrong raises
    assert set(run.kernels) <= {"loop", "reduce"} and not run.fallbacks
    torch.testing.assert_close(
        run.output,
        function(x),
        rtol=4e-3 if dtype == torch.float16 else 1e-5,
        atol=2e-3 if dtype == torch.float16 else 1e-5,
    )


@pytest.mark.parametrize(("teams", "stride"), [(1, 1), (2, 1), (2, 2)])
def test_hopper_skips_taps_over_padding(cuda_like, teams, stride):
    conv = nn.Conv2d(16, 16, 3, stride, 1)
    model, args = conv_case(random.Random(1), cuda_like(cores=2), conv, (125, 16, 3, 3), torch.float16, True)
    check(model, args, "hopper", lambda configs: [c for c in configs if c.get("trim") and c["teams"] == teams][:1])


@pytest.mark.parametrize("family", ["hopper", "mma"])
def test_patch_embeddings_run_as_plain_products(cuda_like, family):
    conv = nn.Conv2d(3, 48, (4, 6), (4, 6))
    model, args = conv_case(random.Random(2), cuda_like(), conv, (2, 3, 17, 25), torch.float16, False)
    check(model, args, family)


@pytest.mark.parametrize(("precision", "dtype", "bound"), [("fp16", "float16", 1e-3), ("bf16", "bfloat16", 8e-3)])
def test_reduced_precision_keeps_float32_at_the_edges(cuda_like, precision, dtype, bound):
    device = cuda_like()
    model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Conv2d(32, 16, 1)).to(device)
    run = check(model, (torch.randn(2, 16, 9, 9, device=device),), "hopper", slack=bound, precision=precision)
    assert [choice.step.x.dtype for choice in run.choices if choice.winner.family == "hopper"] == [dtype] * 2


@pytest.mark.gpu
def test_cublas_stores_a_16_bit_product_as_float32():
    def widened(x, y):
        return (x.T @ y).float()

    operands = torch.randn(2, 300, 256, device="cuda", dtype=torch.bfloat16).unbind()
    with only_family("library", lambda configs: [each for each in configs if each["kind"] == "widened"]):
        run = compile_and_run(widened, *operands, tune="off")
    assert run.kernels == {"library": 1} and len(run.choices[0].steps) == 1
    assert_as_accurate_as_eager(run.output, widened, *operands)
