"""The GPU's product templates, each built once for a range of sizes that crosses its tiles' edges."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from any_size import assert_like_eager
from support import only_family, relative_errors, slow, slow_after
from torch import nn
from torchvision.ops import deform_conv2d

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.dispatch import candidates
from torch_tvm_backend.dispatch.timing import Timer
from torch_tvm_backend.ir.instances import symbols_of
from torch_tvm_backend.kernels.gemm import any_template, conv_readers, packed
from torch_tvm_backend.kernels.gemm.sm90 import padded, tf32x3


def integers(device, *shape, dtype=torch.float16):
    """Their sums are exact, so that one missing term shows."""
    tensor = torch.empty(shape, device=device, dtype=dtype)
    return tensor.random_(-2, 3) if tensor.numel() < 2**20 else tensor  # larger ones are only traced


def image(device, *shape, dtype=torch.float16):
    return integers(device, shape[0], *shape[2:], shape[1], dtype=dtype).movedim(-1, 1)


def check(family, function, make, ranges, wanted=None, *, beside=(), tolerance=2e-3, **options):
    """With the first config that has the `wanted` settings."""

    def pick(configs):
        return [next(config for config in configs if (wanted or {}).items() <= config.items())]

    with only_family(family, pick, beside):
        run = assert_like_eager(function, make, ranges, tolerance=tolerance, **options)
    assert any(each.winner and each.winner.family == family and symbols_of(each.step) for each in run.choices)
    assert not run.fallbacks
    return run


def linear(device, depth=72, columns=96, dtype=torch.float16):
    weight, bias = integers(device, columns, depth, dtype=dtype), integers(device, columns, dtype=dtype)
    return (
        lambda x, skip: F.relu(F.linear(x.flatten(0, -2), weight, bias) + skip.flatten(0, -2)),
        lambda *rows: [integers(device, *rows, n, dtype=dtype) for n in (depth, columns)],
    )


@pytest.mark.parametrize(
    ("family", "wanted"),
    [
        ("hopper_large", {"multicast": "weight", "teams": 2}),
        ("hopper", {"teams": 2}),
        slow("hopper_large", {"multicast": "x", "teams": 1}),
        slow("hopper_large", {"multicast": "none", "teams": 3}),
        slow("hopper", {"resident": 2}),
        slow("ampere", {}),
        slow("mma", {}),
    ],
    ids=str,
)
def test_a_linear_layer_of_any_batch_and_length(cuda_like, family, wanted):
    check(family, *linear(cuda_like(cores=2), columns=160), [(2, 5), (20, 129)], wanted)


@pytest.mark.parametrize("kind", ["cublas_relu", "bias"])
def test_the_library_takes_any_rows(cuda_like, kind):
    device = cuda_like()
    weight, bias = integers(device, 24, 16), integers(device, 24)
    function, make = lambda x: F.linear(x, weight, bias).relu(), lambda n: [integers(device, n, 16)]
    check("library", function, make, [(2, 70)], {"kind": kind})


@pytest.mark.slow
def test_rows_beyond_the_bands_that_stay_in_l2(cuda_like):
    check("hopper_large", *linear(cuda_like(cores=6), 8, 160), [(1500, 4500)], {"groups": 2, "columns": 128})


@pytest.mark.parametrize(
    ("family", "wanted"),
    [("hopper", {"split": 3}), *(slow(family, {}) for family in ("hopper", "hopper_large", "ampere", "mma"))],
    ids=str,
)
def test_a_depth_that_varies(cuda_like, family, wanted):
    """At the low end, the last block of a split sum has nothing to add."""
    device, rows = cuda_like(cores=32 if wanted.get("split", 1) > 1 else 1), 136 if family == "hopper_large" else 40
    check(
        family,
        lambda a, b: a.T @ b,
        lambda n: [integers(device, n, rows), integers(device, n, 96)],
        [(65, 700)],
        wanted,
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["hopper", "ampere", "mma", "library"])
def test_every_axis_of_a_batched_product_varies(cuda_like, family):
    device = cuda_like()

    def make(batch, rows, columns, depth):
        return [integers(device, batch, rows, depth), integers(device, batch, depth, columns)]

    check(family, torch.bmm, make, [(2, 3), (9, 70), (5, 67), (17, 130)])


CONVS = {  # the family, its config, the multiprocessors, and the settings of a 3 by 3 conv
    "halo": ("hopper", {"halo": True, "teams": 2}, 2, {"padding": 1}),
    "ampere halo": ("ampere", {"vectors": 4, "tile": [64, 64, 32, 32], "halo": [1, 8, 8]}, 2, {"padding": 1}),
    "strided": ("hopper", {"groups": 2}, 2, {"stride": 2, "padding": 1}),
    "split": ("hopper", {"split": 3}, 64, {"dilation": 2}),
    "groups": ("hopper", {}, 4, {"groups": 3}),
    "ampere": ("ampere", {"split": 1}, 2, {"stride": 2, "padding": 1}),
    "ampere split": ("ampere", {"split": 3}, 64, {"stride": 2}),
    "mma": ("mma", {}, 2, {"padding": (2, 1)}),
    "library": ("library", {"kind": "plain"}, 2, {"stride": 2}),
}


@pytest.mark.parametrize("name", slow_after(1, CONVS))
def test_a_conv_of_any_batch_height_and_width(cuda_like, name):
    family, wanted, cores, settings = CONVS[name]
    device = cuda_like(cores=cores)
    weight = image(device, 48, 72 // settings.get("groups", 1), 3, 3)
    function, make = lambda x: F.conv2d(x, weight, **settings).relu(), lambda n, h, w: [image(device, n, 72, h, w)]
    check(family, function, make, [(2, 3), (6, 13), (6, 19)], wanted)


@pytest.mark.slow
def test_tiles_of_many_small_images_skip_the_padding(cuda_like):
    device = cuda_like(cores=2)
    weight = image(device, 16, 8, 3, 3)
    function, make = lambda x: F.conv2d(x, weight, padding=1), lambda n: [image(device, n, 8, 4, 4)]
    check("hopper", function, make, [(33, 128)], {"trim": True})


@pytest.mark.parametrize(("taps", "settings"), [(2, (2, 0, 0)), slow(3, (2, 1, 1)), slow(3, (2, 1, 0))])
def test_a_transposed_conv(cuda_like, taps, settings):
    device = cuda_like()
    weight = integers(device, 16, 24, taps, taps)
    function, make = lambda x: F.conv_transpose2d(x, weight, None, *settings), lambda h, w: [image(device, 1, 16, h, w)]
    check("hopper", function, make, [(2, 11), (3, 17)])


@pytest.mark.parametrize("family", slow_after(1, ["stem", "packed"]))
def test_a_conv_of_three_channels(cuda_like, monkeypatch, family):
    monkeypatch.setattr(packed, "_LEAST_OUTPUTS", 0)
    device = cuda_like(cores=2)
    weight = integers(device, 24, 3, 3, 3)
    function, make = lambda x: F.conv2d(x, weight, None, 2, 1), lambda n, h, w: [integers(device, n, 3, h, w)]
    check(family, function, make, [(2, 3), (5, 33), (9, 70)])


@pytest.mark.slow
def test_a_conv_on_a_padded_copy(cuda_like, monkeypatch):
    monkeypatch.setattr(padded, "_LEAST_PIXELS", 0)
    device = cuda_like()
    weight = image(device, 16, 24, 3, 3)
    check("hopper_padded", lambda x: F.conv2d(x, weight), lambda n: [image(device, n, 24, 9, 9)], [(2, 8)])


@pytest.mark.slow
def test_a_product_in_full_float32(cuda_like, monkeypatch):
    monkeypatch.setattr(tf32x3, "_LEAST_FLOPS", 0)
    check("hopper_exact", *linear(cuda_like(cores=2), dtype=torch.float32), [(33, 300)])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["hopper", "hopper_large", "mma", "library_8bit"])
def test_a_product_of_bytes(cuda_like, family):
    device = cuda_like(cores=1)
    weight = integers(device, 96, 48, dtype=torch.int8)
    function, make = lambda x: torch._int_mm(x, weight.T), lambda n: [integers(device, n, 48, dtype=torch.int8)]
    check(family, function, make, [(65, 300)])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["hopper_deform", "mma"])
def test_a_deformable_conv(cuda_like, family):
    device = cuda_like(cores=2)
    weight = integers(device, 16, 40, 3, 3)

    def make(h, w):
        return [image(device, 1, 40, h, w), integers(device, 1, 18, h, w) / 2]

    check(family, lambda x, offsets: deform_conv2d(x, offsets, weight, padding=1), make, [(3, 9), (4, 19)])


@pytest.mark.slow
def test_a_3d_conv(cuda_like):
    device = cuda_like()
    weight = integers(device, 16, 8, 3, 3, 3)
    function, make = lambda x: F.conv3d(x, weight, padding=1), lambda n, d, w: [image(device, n, 8, d, 5, w)]
    check("hopper_volume", function, make, [(2, 3), (2, 7), (4, 18)])


@pytest.mark.parametrize("taps", slow_after(1, [1, 3]))
def test_a_weight_gradient(cuda_like, taps):
    device = cuda_like(cores=6)
    weight = image(device, 24, 16, taps, taps)

    def gradient(grad, x):
        settings = [1, 1], [taps // 2] * 2, [1, 1], False, [0, 0], 1, [False, True, False]
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *settings)[1]

    def make(n, h, w):
        return [image(device, n, channels, h, w) for channels in (24, 16)]

    check("hopper_weight_gradient", gradient, make, [(2, 3), (2, 9), (3, 17)])


@pytest.fixture(params=slow_after(1, ["large", "hopper", "ampere", "mma"]))
def fusing(request, monkeypatch):
    """The family that runs a matmul's group."""
    if request.param == "large":
        return "hopper_large"
    monkeypatch.setattr(any_template, "_TEMPLATES", {request.param: any_template._TEMPLATES[request.param]})
    monkeypatch.setattr(any_template, "_is_worth_a_group", lambda group, target: True)
    return "fused_matmul"


def test_a_gated_pair(cuda_like, fusing):
    device = cuda_like(cores=2)
    gate, up = (integers(device, 96, 40) for _ in range(2))
    function, make = lambda x: F.linear(x, gate).relu() * F.linear(x, up), lambda n: [integers(device, n, 40)]
    assert len(check(fusing, function, make, [(129, 512)]).choices) == 1


def test_a_rotary_embedding(cuda_like, fusing):
    device = cuda_like(cores=2)
    weight = integers(device, 3 * 64, 40)

    def project(x, cos, sin):
        q, k = F.linear(x.flatten(0, 1), weight).view(*x.shape[:2], 3, 64).transpose(1, 2).split([2, 1], 1)
        return [t * cos + torch.cat([-t[..., 32:], t[..., :32]], -1) * sin for t in (q, k)]

    def make(batch, length):
        return [integers(device, batch, length, 40), integers(device, length, 64), integers(device, length, 64)]

    assert len(check(fusing, project, make, [(2, 3), (33, 128)]).choices) == 1


@pytest.fixture
def always_faster(monkeypatch):
    """Makes a tentative fusion win its race."""

    def favour(family):
        def time(self, executable, *_):
            return 0.1 if any(family in each.name for each in executable.plan.instructions) else 1.0

        monkeypatch.setattr(Timer, "__call__", time)
        monkeypatch.setattr(conv_readers, "_LEAST_BYTES", 0)
        monkeypatch.setattr(conv_readers, "_LEAST_BYTES_IN_TRAINING", 0)
        for name in ("loop", "reduce", "library"):
            each = candidates.FAMILIES[name]
            first = replace(each, configs=lambda step, target, offer=each.configs: offer(step, target)[-1:])
            monkeypatch.setitem(candidates.FAMILIES, name, first)
        return {"beside": ["library", "sweep"], "tune": "quick"}

    return favour


@pytest.mark.parametrize("window", slow_after(1, [(2, 2, 0), (3, 2, 1)]))
@pytest.mark.parametrize("family", slow_after(1, ["hopper_window", "mma_window", "stem_window"]))
def test_a_conv_and_its_pooling(cuda_like, always_faster, family, window):
    device, channels = cuda_like(cores=2), 3 if family == "stem_window" else 8
    weight = image(device, 24, channels, 3, 3)

    def pooled(x):
        y = F.conv2d(x, weight, padding=1).relu()
        return y, F.max_pool2d(y, *window)

    make, options = lambda h, w: [image(device, 1, channels, 2 * h, 2 * w)], always_faster(family)
    check(family, pooled, make, [(2, 9), (3, 13)], **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "batched"), [("hopper", True), ("hopper", False), ("mma", False), ("stem", False)]
)
def test_a_norm_takes_its_sums_from_the_conv(cuda_like, always_faster, template, batched):
    """A single image may have fewer tiles than there are multiprocessors, and then has fewer partial sums."""
    device = cuda_like(cores=2 if batched else 6)
    family, channels = f"{template}_statistics", 3 if template == "stem" else 8
    weight = image(device, 24, channels, 3, 3)

    def normed(x):
        return F.group_norm(F.conv2d(x, weight, padding=1), 4).movedim(1, -1).contiguous()

    def make(height, images=1):
        return [image(device, images, channels, height, 24)]

    ranges = [(24, 41), (2, 4)] if batched else [(3, 41)]
    check(family, normed, make, ranges, tolerance=1e-2, **always_faster(family))


def check_training(family, model, make, sizes, beside, **options):
    """The first axis varies. Holds the result and the gradients to eager's."""
    compiled = torch.compile(model, backend="tvm", options={"strict": True, **options})

    def results(run, x):
        output = run(x)
        upstream = torch.linspace(0, 2e3, output.numel(), device=x.device).sin().view(output.shape)
        return output.detach(), *torch.autograd.grad(output, list(model.parameters()), upstream.to(x.dtype))

    with only_family(family, lambda configs: configs[:1], beside), observe() as seen:
        for size in sizes:
            torch._dynamo.maybe_mark_dynamic(x := make(size), 0)
            assert max(relative_errors(results(compiled, x), results(model, x))) < 5e-3
    forward, _ = seen
    assert any(each.winner and each.winner.family == family and symbols_of(each.step) for each in forward.choices)


@pytest.mark.slow
def test_a_batch_norm_in_training_takes_its_sums_from_the_conv(cuda_like, always_faster):
    device = cuda_like(cores=6)
    layers = nn.Conv2d(8, 24, 3, bias=False), nn.BatchNorm2d(24), nn.Softsign(), nn.Conv2d(24, 8, 1, bias=False)
    model, make = nn.Sequential(*layers).to(device, torch.float16), lambda n: image(device, n, 8, 9, 13)
    check_training("hopper_statistics", model, make, [9, 32, 14], **always_faster("hopper_statistics"))


@pytest.mark.slow
def test_a_matmul_in_training_stores_several_results(cuda_like, always_faster):
    device = cuda_like(cores=2)
    model = nn.Sequential(nn.Linear(32, 160), nn.GELU(), nn.Linear(160, 32)).to(device, torch.float16)
    options = always_faster("hopper_sequels")
    check_training("hopper_sequels", model, lambda n: integers(device, n, 32), [257, 512, 300], **options)


@pytest.mark.slow
def test_a_filter_whose_size_varies_goes_to_the_library(cuda_like):
    device = cuda_like()

    def make(taps):
        return [image(device, 1, 16, 300, 4), image(device, 16, 16, taps, 1)]

    with only_family("hopper", beside=["ampere", "mma", "library"]):
        run = assert_like_eager(F.conv2d, make, [(2, 5)])
    assert run.kernels == {"library": 1}


@pytest.mark.parametrize("x", slow_after(1, ["shared", "registers"]))
@pytest.mark.parametrize("rows", slow_after(1, [(2, 8), (9, 32)]))
def test_a_few_rows_stream_their_weights(cuda_like, rows, x):
    device = cuda_like()
    gate, up = (integers(device, 40, 128) / 8 for _ in range(2))

    def block(x):
        x = F.layer_norm(x, [128])
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    run = check("streaming", block, lambda n: [integers(device, n, 128)], [rows], {"x": x}, tolerance=1e-2)
    assert run.kernels == {"streaming": 1}
