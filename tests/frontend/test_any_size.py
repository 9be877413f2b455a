"""One compilation serves every size, stride and offset in its ranges."""

import os
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from support import Run, assert_as_accurate_as_eager
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from torch_tvm_backend.compiler import observe


@pytest.fixture(params=["cpu", "cuda_like"])
def anywhere(request, cuda_like):
    """The CPU's kernels, and then the GPU's: on the real one, else on the emulator."""
    return "cpu" if request.param == "cpu" else cuda_like("sm_80")


def compiled(function, **options):
    return torch.compile(function, backend="tvm", dynamic=True, options={"strict": True, "tune": "off", **options})


@pytest.fixture
def run():
    """What the test compiles. Our kernels must be part of it."""
    with observe() as seen:
        yield Run(None, None, seen)
    assert Run(None, None, seen).kernels


def assert_same(got, want, **tolerances):
    assert_close(got, want, equal_nan=True, **tolerances)
    for ours, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        assert all(n == 1 or a == b for n, a, b in zip(ours.shape, ours.stride(), theirs.stride(), strict=True))


def rms_norm(x, y):
    wide = (x + y).float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * y[0, 0]


PROGRAMS = {
    "chain": lambda x, y: F.silu(x * y[0] + y[:, :1]) - y[..., :1].abs(),
    "views": lambda x, y: ((x + 1).transpose(0, 2).unsqueeze(1) * 2).flatten(0, 1).relu(),
    "transposing": lambda x, y: (x * y).permute(2, 0, 1).contiguous(),
    "sizes": lambda x, y: x / x.shape[1] + (x.shape[0] * x.shape[2] - 1),
    "rms_norm": rms_norm,
    "layer_norm": lambda x, y: F.layer_norm(x + y, x.shape[-1:], y[0, 0], y[1, 1]),
    "softmax": lambda x, y: (x * 0.3).masked_fill(y[:1] > 1, -30).softmax(-1),
    "statistics": lambda x, y: x.var(-1).sqrt() + (x * y).mean(-1) - y.amax(-1),
}
LENGTHS = [33, 47, 63, 64, 65, 96, 100, 127, 128]


def random_tensor(rng, shape, device, *, padded, dtype=torch.float32):
    """A padded one has gaps between its rows and planes, and any alignment."""
    if not padded:
        return torch.randn(shape, device=device).to(dtype)
    pitch = shape[2] + rng.choice([1, 4, 8])
    plane, offset = pitch * shape[1] + rng.choice([1, 4, 8]), rng.choice([2, 3, 4, 8])
    return torch.randn(offset + plane * shape[0], device=device).to(dtype).as_strided(shape, (plane, pitch, 1), offset)


@pytest.mark.parametrize("name", PROGRAMS)
@torch.no_grad()
def test_random_shapes_and_strides(device, name, run):
    program, rng = PROGRAMS[name], random.Random(name)
    runner = compiled(program)
    with torch.fx.experimental._config.patch(use_duck_shape=False):  # sizes that start out equal may still part
        for length in LENGTHS:
            shape = rng.randint(2, 3), rng.randint(2, 6), length
            x, y = (random_tensor(rng, shape, device, padded=padded) for padded in (False, True))
            assert_same(runner(x, y), program(x, y), rtol=1e-5, atol=1e-5)
    assert not run.fallbacks and len(run.compilations) < len(LENGTHS) / 2


STEPS = [
    lambda v, w: v + w,
    lambda v, w: (v * w[:1] / 2).tanh(),
    lambda v, w: torch.maximum(v, w[..., :1]),
    lambda v, w: torch.where(w[0, 0] > 0, v, -v),
    lambda v, w: (v.transpose(0, 2) - 1).transpose(0, 2),
    lambda v, w: v.permute(1, 0, 2).contiguous().permute(1, 0, 2),
    lambda v, w: v.flatten(0, 1).abs().view(v.shape),
    lambda v, w: v.flatten(1).softmax(-1).view(v.shape) * v.shape[1],
    lambda v, w: (v.unsqueeze(-1).expand(*v.shape, 3) + 1).mean(-1),
    lambda v, w: v - v.mean((1, 2), keepdim=True),
    lambda v, w: v - w.amax(-1).unsqueeze(-1).sigmoid(),
    lambda v, w: w + v.mean(1, keepdim=True),
    lambda v, w: w + v[-1:, 1:2],
    lambda v, w: v + v[..., ::2].mean(-1, keepdim=True),
    lambda v, w: F.layer_norm(v, v.shape[-1:], eps=0.5),
    lambda v, w: v.flip(0),
]


@pytest.mark.parametrize("seed", range(60 if os.environ.get("TORCH_TVM_CONFORMANCE") == "all" else 1))
@torch.no_grad()
def test_random_programs(device, seed, run):
    rng = random.Random(seed)
    steps = [(rng.choice(STEPS), rng.randrange(n + 2)) for n in range(6)]

    def program(*inputs):
        values = list(inputs)
        for step, other in steps:
            values.append(step(values[-1], values[other]))
        return values[-1], values[3 + seed % 4]

    runner = compiled(program)
    for number in range(5):
        shape = (rng.randint(2, 5), rng.randint(3, 6), rng.choice(LENGTHS)) if number else (3, 4, 50)
        x, y = (random_tensor(rng, shape, device, padded=padded) for padded in (seed % 2, False))
        got = runner(x, y)
        assert_same(got, program(x, y), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_16_bit_rows_at_any_alignment(device, dtype, run):
    def program(x, weight):
        return F.silu(F.layer_norm(x, (24,), weight) + x)

    runner, weight = compiled(program), torch.randn(24, device=device).to(dtype)
    for rows, offset in ((35, 2), (99, 8), (70, 3), (128, 4)):
        x = torch.randn(rows * 24 + offset, device=device).to(dtype)[offset:].view(rows, 24).detach()
        got = runner(x, weight)
        assert_as_accurate_as_eager(got, program, x, weight)


@torch.no_grad()
def test_integers_truths_and_special_values(anywhere, run):
    def program(x, counts, small):
        return torch.where((counts % 3 == 1) | x.isnan(), small * 2, small - 1), (x > 0).any(-1), x.relu().amax(-1)

    runner = compiled(program)
    for rows, length in ((3, 35), (4, 64), (2, 127)):
        x = torch.randn(rows, length, device=anywhere)
        x[0], x[1, -1], x[1, 0] = -torch.inf, torch.nan, torch.inf
        counts = torch.randint(-(2**40), 2**40, (length,), device=anywhere)
        args = x, counts, torch.randint(-128, 128, (rows, length), dtype=torch.int8, device=anywhere)
        got = runner(*args)
        assert_same(got, program(*args), rtol=0, atol=0)


@torch.no_grad()
def test_scalars_that_vary_are_arguments(anywhere, run):
    def program(x, gain, shift, scale):
        return ((x * gain + shift) * scale).relu()

    runner = compiled(program)
    for length, gain, shift in ((5, 0.5, 2), (7, -1.25, 7), (4, 1e-3, 2**33), (8, 3.0, -4)):
        args = torch.randn(3, length, device=anywhere), gain, shift, torch.tensor(gain + 2)
        got = runner(*args)
        assert_same(got, program(*args))


@torch.no_grad()
def test_results_alias_as_in_eager(device, run):
    def program(x):
        doubled = x * 2
        return doubled, doubled[1:].t(), x[:, 1:], doubled.clone()

    runner = compiled(program)
    for shape in ((4, 5), (7, 3)):
        x = torch.randn(shape, device=device)
        got = runner(x)
        want = program(x)
        assert_same(got, want)
        assert [each.storage_offset() for each in got] == [each.storage_offset() for each in want]
        storages = [each.untyped_storage().data_ptr() for each in (*got, x)]
        assert storages[0] == storages[1] and storages[2] == storages[4] and len(set(storages)) == 3


@torch.no_grad()
def test_a_size_that_shrinks_to_one_or_to_nothing(device, run):
    def program(x):
        return x[2:].abs().softmax(-1) + x[:1]

    runner = compiled(program)
    for rows in (6, 3, 2, 4):
        x = torch.randn(rows, 7, device=device)
        got = runner(x)
        assert_same(got, program(x))


@torch.library.custom_op("any_size_tests::misleading", mutates_args=())
def misleading(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


misleading.register_fake(torch.empty_like)


@torch.no_grad()
def test_a_library_may_return_other_strides_than_it_announces(device, run):
    runner = compiled(lambda x: misleading(x) - x * 2)
    for shape in ((3, 4), (6, 5)):
        x = torch.randn(shape, device=device)
        got = runner(x)
        assert_close(got, -x)


@torch.no_grad()
def test_state_is_written_in_place(anywhere, run):
    def program(cache, x, position):
        cache[:, position : position + 1] = x[:, None]
        return x * 2

    runner, ours = compiled(program, verify=True), torch.zeros(3, 40, 8, device=anywhere)
    theirs = ours.clone()
    for position in (2, 38, 17):
        x = torch.randn(3, 8, device=anywhere)
        assert_same((runner(ours, x, position), ours), (program(theirs, x, position), theirs))
    assert len(run.compilations) == 1 and not run.fallbacks


@torch.no_grad()
def test_convs_with_batch_norm_in_either_layout(device, without_tf32, run):
    model = nn.Sequential(nn.Conv2d(3, 6, 3, stride=2), nn.BatchNorm2d(6), nn.ReLU()).to(device).eval()
    model[1].running_var.uniform_(0.5, 2), model[1].running_mean.normal_()
    runner = compiled(model)
    for layout in (torch.contiguous_format, torch.channels_last):
        for shape in ((2, 3, 9, 12), (4, 3, 21, 16)):
            x = torch.randn(shape, device=device).contiguous(memory_format=layout)
            got = runner(x)
            assert_same(got, model(x))


def test_threads_share_one_program(device, run):
    runner, wrong = compiled(rms_norm), []

    @torch.no_grad()
    def serve(lengths):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for length in lengths:
                x = torch.randn(2, 3, length, device=device)
                if not torch.allclose(runner(x, x + 1), rms_norm(x, x + 1), atol=1e-5):
                    wrong.append(length)

    serve([7])
    threads = [threading.Thread(target=serve, args=(range(first, 128, 4),)) for first in range(8, 12)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(run.compilations) == 3 and not wrong


@pytest.mark.gpu
@torch.no_grad()
def test_a_new_size_inside_the_users_cuda_graph():
    runner, x = compiled(rms_norm), torch.randn(2, 3, 50, device="cuda")
    y, graph = torch.randn_like(x), torch.cuda.CUDAGraph()
    runner(torch.randn(4, 5, 70, device="cuda"), torch.randn(4, 5, 70, device="cuda"))
    with torch.cuda.graph(graph):
        got = runner(x, y)
    x.normal_()
    graph.replay()
    assert_same(got, rms_norm(x, y))


@pytest.mark.gpu
@torch.no_grad()
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("needs 16 GB of GPU memory")
    runner = compiled(lambda x, row: (x + row, x.amax(-1)))
    for rows, length in ((3, 8), (2**18 + 3, 2**13), (2**18 + 3, 2**13 + 1)):
        x = torch.randint(100, (rows, length), dtype=torch.uint8, device="cuda")
        x[-1, -1], row = 200, torch.randint(50, (length,), dtype=torch.uint8, device="cuda")
        (total, peaks) = runner(x, row)
        assert torch.equal(peaks, x.amax(-1)) and torch.equal(total.sub_(row), x)
