"""The GPU's loop kernels, each built once for a range of sizes."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from any_size import assert_like_eager
from support import slow

from torch_tvm_backend.compiler import target_for
from torch_tvm_backend.dispatch import candidates
from torch_tvm_backend.ir import expr as E
from torch_tvm_backend.ir.size import symbol
from torch_tvm_backend.ir.steps import Loop
from torch_tvm_backend.ir.view import allocate
from torch_tvm_backend.kernels.codegen.code import Code, div
from torch_tvm_backend.kernels.codegen.compile import host_module
from torch_tvm_backend.kernels.loops import depthwise
from torch_tvm_backend.lowering import detection, sampling, translate

ROWS, SHORT = (2, 8), (9, 32)


@contextlib.contextmanager
def preferring(name, pick):
    """The family goes first wherever it offers, with the configs that `pick` accepts."""
    family = candidates.FAMILIES[name]

    def offer(step, target):
        return list(filter(pick, family.configs(step, target)))

    with mock.patch.dict(candidates.FAMILIES, {name: replace(family, configs=offer, priority=lambda *_: -1)}):
        yield


@pytest.fixture
def check(cuda_like):
    """`shapes(*sizes)` gives a shape, or a tensor, for each argument."""
    device = cuda_like(cores=1)

    def run(family, function, shapes, ranges, pick=lambda config: True, dtype=torch.float32, **options):
        def make(*sizes):
            return [(s if torch.is_tensor(s) else torch.randn(s, dtype=dtype)).to(device) for s in shapes(*sizes)]

        with preferring(family, pick):
            result = assert_like_eager(function, make, ranges, **options)
        assert result.kernels[family] and not result.fallbacks

    return run


@pytest.fixture
def training(monkeypatch):
    monkeypatch.setattr(translate, "trains", lambda node: True)


def tiled(*tile):
    return lambda config: config["tile"] == list(tile)


def test_a_flat_loop_has_vectors_and_a_remainder(check):
    check("loop", lambda x: x.sin() * x.shape[1], lambda a, b: [(a, b)], [ROWS, SHORT], tiled(4))


def test_rows_share_a_bias_though_no_tile_divides_them(check):
    check("loop", torch.add, lambda n: [(n, 64), (64,)], [(33, 128)], tiled(4, 4))


@pytest.mark.slow
def test_remainders_along_two_axes(check):
    def function(x, bias):
        return torch.slice_scatter(x, x[:, : bias.shape[0]] + bias, 1, 0, bias.shape[0])

    check("loop", function, lambda n, m: [(n, 256), (m,)], [(33, 128), (33, 250)])


@pytest.mark.parametrize("number", [0, 1])
def test_a_transpose(check, number):
    pick = (lambda config: "abreast" in config) if number else (lambda config: "abreast" not in config)
    check("loop", lambda x: x.mT.contiguous(), lambda a, b: [(2, a, b)], [(33, 128), (33, 60)], pick)


def test_windows_end_at_the_edge(check):
    def function(x):
        return F.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1)

    check("loop", function, lambda h, w: [(2, h, w, 8)], [SHORT, (33, 70)])


def test_a_gather_and_a_scatter(check):
    def function(x, index):
        return torch.zeros_like(x).index_add(0, index, x[index] * 2)

    check("loop", function, lambda n, m: [(n, 12), torch.randint(n, (m,))], [ROWS, SHORT])


def test_softmax_in_registers_and_beyond_them(check):
    run = {"ranges": [ROWS, (33, 400)], "pick": lambda config: config["team"] == 32}
    check("reduce", lambda x: x.softmax(-1), lambda n, m: [(n, m)], **run)


def test_aligned_rows_have_vectors_and_a_remainder(check):
    def function(x, y):
        return x[:, : y.shape[0]].square().sum(1)

    check("reduce", function, lambda n: [(3, 304), (n,)], [(65, 300)], lambda config: config["width"] == 4)


def test_parts_take_turns_along_a_sum(check, cuda_like):
    cuda_like(cores=8)
    run = {"ranges": [(33, 50), (129, 200)], "pick": lambda config: "parts" in config, "tolerance": 2e-3}
    check("reduce", lambda x: x.sum((0, 1)), lambda a, b: [(a, b, 3)], **run)


@pytest.mark.parametrize("multiple", [1, slow(16)])
def test_group_norm_in_stages(check, multiple):
    def function(x):
        return F.group_norm(x.permute(0, 3, 1, 2) + 5, 2)

    ranges = [(33, 64), (33 // multiple, 48 // multiple)]
    check("staged", function, lambda h, w: [(1, h, w * multiple, 16)], ranges)


def test_a_sum_too_long_for_one_block_at_the_top_of_its_range(check):
    check("staged", lambda x: x.var(), lambda a, b: [(a, b)], [(2, 80), (129, 512)])


def test_small_loops_in_one_launch(check, training):
    def function(x, mask):
        return mask * 2, x + 1

    check("bundle", function, lambda a, b: [(b, 5), (a, b)], [ROWS, (33, 128)])


@pytest.mark.parametrize("columns_vary", [False, slow(True)])
def test_sums_down_the_columns_beside_a_norm(check, training, columns_vary):
    def function(x, y):
        normal = x - x.mean(1, keepdim=True)
        return normal, (normal * y).sum(0), y.sum(0)

    ranges = [(9, 128), (33, 128)][: 1 + columns_vary]
    check("sweep", function, lambda n, m=72: [(n, m), (n, m)], ranges)


@pytest.mark.slow
def test_siblings_without_sums(check, training):
    check("sweep", lambda x: (x.sin(), x.cos()), lambda n, m: [(n, m)], [ROWS, (33, 128)])


@pytest.mark.slow
def test_a_norm_and_its_scale_from_one_pass(check):
    def function(x):
        scale = x.abs().amax(1, keepdim=True) / 127
        return scale, (x / scale).round().clamp(-127, 127).to(torch.int8)

    check(
        "rows",
        function,
        lambda n, m: [torch.randint(-127, 128, (n, m)).float().index_fill(1, torch.tensor(0), 127)],
        [ROWS, (33, 128)],
    )


@pytest.mark.slow
def test_a_few_rows_times_a_matrix(check):
    check("direct", torch.mm, lambda n, k: [(n, k), (k, 3)], [ROWS, (33, 128)])


@pytest.mark.slow
def test_a_depthwise_conv_and_its_mean(check, monkeypatch):
    def function(x, weight):
        y = F.conv2d(x.permute(0, 3, 1, 2), weight, padding=1, groups=16).relu()
        return y, y.mean((2, 3))

    monkeypatch.setattr(depthwise, "_LEAST_OUTPUTS", 0)
    check("depthwise", function, lambda h, w: [(2, h, w, 16), (16, 1, 3, 3)], [ROWS, SHORT])


@pytest.mark.parametrize(("axis", "in_parts"), [(1, False), slow(0, True)])
def test_prefix_sums(check, axis, in_parts):
    ranges = [(129, 512), ROWS] if in_parts else [ROWS, (33, 1200)]
    pick = lambda config: ("part" in config) == in_parts  # noqa: E731
    check("scan", lambda x: x.cumsum(axis), lambda n, m: [torch.randint(9, (n, m))], ranges, pick)


@pytest.mark.parametrize("lengths", [(33, 128), slow((513, 2049))])
def test_a_sort(check, lengths):
    check("sort", lambda x: tuple(x.sort(stable=True)), lambda n: [torch.randint(99, (2, n)).float()], [lengths])


@pytest.mark.slow
def test_bags(check, monkeypatch):
    def arguments(items, bags):
        return [(10, 8), torch.randint(10, (items,)), torch.arange(bags)]

    monkeypatch.setattr(sampling, "_takes_bags", lambda b: True)  # the emulator's tensors are on the CPU
    check("bags", lambda table, ids, offsets: F.embedding_bag(ids, table, offsets), arguments, [SHORT, ROWS])


@pytest.mark.slow
def test_detection(check, monkeypatch):
    ops = pytest.importorskip("torchvision.ops")

    def boxes(count):
        return (torch.rand(count, 2, 2) * 8).cumsum(1).flatten(1)

    def regions(count, side):
        return [(1, 4, side, 12), F.pad(boxes(count), (1, 0))]

    monkeypatch.setattr(detection, "_has_kernels", lambda b: True)
    check("roi_align", lambda x, at: torch.ops.torchvision.roi_align(x, at, 1.0, 2, 2, 2, True), regions, [ROWS, SHORT])
    check("nms", lambda at, scores: ops.nms(at, scores, 0.5), lambda n: [boxes(n), (n,)], [(9, 70)])


def test_a_sum_of_a_short_row_or_a_long_one(check):
    check("reduce", lambda x: x.sum(1), lambda n: [(3, n)], [(2, 600)], lambda config: config["team"] == 32)


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 641, 2**29, 2**29 + 1, 2**30 - 1])
def test_division_by_a_size_is_exact(divide, divisor):
    top = (2**31 - 1) // divisor * divisor
    values = torch.tensor([0, 1, divisor - 1, divisor, 12345, top - 1, top, 2**31 - 1], dtype=torch.int32)
    want = values // divisor
    divide(values.data_ptr(), 0, divisor)
    assert torch.equal(values, want)


@pytest.fixture(scope="module")
def divide():
    """Divides eight numbers in place. Both devices use the same multiplier, so the CPU runs it."""
    size, view = symbol(0, 1, 2**30 - 1), allocate("int32", (8,))
    code = Code(Loop(view, E.const(size, "int32")))
    memory = code.memory[view.buffer]
    with code.loop(8) as n:
        memory.store("int32", n, div(code.let(memory.load("int32", n)), size))
    assert size in code.reciprocals
    module = host_module(code, "divide", target_for(torch.device("cpu")))
    yield module["main"]
