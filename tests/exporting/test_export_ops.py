"""Ops and constructs that have no rule under `torch.compile`, and still export."""

import pytest
import torch
import torch.nn.functional as F
from exported_models import asserting, run_python
from support import slow
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torchvision.ops import deform_conv2d, nms

import torch_tvm_backend
from torch_tvm_backend.errors import ExportError
from torch_tvm_backend.tools.cli import main

OPTIONS = {"strict": True, "tune": "off"}


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(8, 8)
        self.scale, self.order = torch.tensor(2.5, dtype=torch.float64), torch.tensor([2, 0])  # they stay on the CPU

    def forward(self, *args):
        return self.function(self, *args)


def assert_exports(function, args, device, folder, tolerance=1e-4):
    model, args = Calling(function).to(device).eval(), tuple(x.to(device) for x in args)
    exported = torch_tvm_backend.load(torch_tvm_backend.export(model, args, folder / "model.so", OPTIONS))
    got = tree_map(torch.as_tensor, exported(*args))
    assert_close(got, model(*args), atol=tolerance, rtol=tolerance, check_device=bool(args))


def test_decomposed_ops(device, tmp_path):
    def function(_, x, classes):
        images = F.unfold(x[None, None], 2), F.pixel_unshuffle(x[None, None], 2)
        return x.logsumexp(1), F.cross_entropy(x, classes), F.one_hot(classes, 8), *images

    assert_exports(function, (torch.randn(4, 8), torch.tensor([1, 7, 3, 0])), device, tmp_path)


def test_what_pytorch_runs_faster(device, tmp_path, unchecked):
    def function(_, x, grid):
        pools = F.max_pool2d(x, 13, 1, 6), F.avg_pool2d(x, 10, 3, 2), F.adaptive_avg_pool2d(x, (3, 6))
        return F.grid_sample(x, grid, align_corners=False), *pools

    assert_exports(function, (torch.randn(2, 6, 20, 20), torch.randn(2, 5, 5, 2)), device, tmp_path)


@pytest.mark.slow
def test_bags_scatters_and_resizing(device, tmp_path):
    def function(self, ids, offsets, x):
        how = {"mode": "mean", "padding_idx": 3, "include_last_offset": True}
        table, small = self.linear.weight, F.interpolate(x[None, None], (7, 9), mode="bilinear", antialias=True)
        bags = F.embedding_bag(ids, table, offsets, **how), F.embedding_bag(ids.view(3, 4), table, mode="sum")
        return *bags, x.index_add(0, torch.arange(600, device=x.device) // 2, x), small

    args = torch.randint(8, (12,)), torch.tensor([0, 3, 3, 10, 12]), torch.randn(600, 500)
    assert_exports(function, args, device, tmp_path)


def test_convs_that_only_a_library_ran(device, tmp_path, unchecked, without_tf32):
    def function(_, volume, filters, offsets):
        volumes = F.conv3d(volume, filters, padding=1, groups=2)
        return volumes, deform_conv2d(volume[:, :, 0], offsets, filters[:, :, 0])

    args = torch.randn(2, 12, 4, 6, 6), torch.randn(8, 6, 3, 3, 3), torch.randn(2, 18, 4, 4)
    assert_exports(function, args, device, tmp_path)


@pytest.mark.slow
def test_8_bit_products(device, tmp_path):
    args = torch.randint(-128, 128, (2, 256, 256), dtype=torch.int8)
    assert_exports(lambda _, x, y: torch._int_mm(x, y.T), args, device, tmp_path, 0)


def test_regions_assertions_empty_tensors_and_constants(device, tmp_path):
    def function(self, x, empty):
        with torch.autocast(x.device.type, torch.bfloat16):
            y = self.linear(asserting(x))
        return y, torch.cat([empty * 2, x]) * self.scale, self.linear(empty), empty.sum(0) + x[self.order]

    assert_exports(function, (torch.randn(4, 8), torch.randn(0, 8)), device, tmp_path, 0.02)


def export_assertions(device, folder):
    def function(_, x, classes):
        torch._check_tensor_all(classes != 2)
        return asserting(x) + F.one_hot(classes, 8)

    args = -torch.arange(32.0, device=device).view(4, 8), torch.tensor([1, 7, 3, 0], device=device)
    return torch_tvm_backend.export(Calling(function).to(device), args, folder / "model.so", OPTIONS)


def test_each_kind_of_assertion_still_fails(tmp_path):
    exported = torch_tvm_backend.load(export_assertions("cpu", tmp_path))
    x, classes = torch.randn(4, 8), torch.tensor([1, 0, 3, 7])
    last = x.index_put((torch.tensor(3), torch.tensor(7)), torch.tensor(99.0))  # for the argmax
    for bad in (
        (x + 200, classes),
        (x - 200, classes),
        (last, classes),
        (x, classes + 1),
        (x, classes * 0 + 2),
        (x, classes * 3),
    ):
        with pytest.raises(AssertionError, match="one of the model's assertions fails"):
            exported(*bad)
    x[3, 7] = -9
    assert_close(torch.as_tensor(exported(x, classes)), x + F.one_hot(classes, 8))


CALLING_IN_VAIN = """
import numpy as np, sys, torch_tvm_backend
model = torch_tvm_backend.load(sys.argv[1])
try:
    model({})
except Exception as error:
    print("failed:", error)
"""


@pytest.mark.gpu
def test_an_assertion_fails_on_the_device(tmp_path):
    program = CALLING_IN_VAIN.format("np.zeros((4, 8), np.float32), np.array([1, 7, 8, 0])")
    assert "failed:" in run_python(program, export_assertions("cuda", tmp_path))


def dividing(self, x, y, ids, offsets):
    bags = F.embedding_bag(ids, self.linear.weight, offsets, mode="sum")
    return x // y[0], x % y[1], x.fmod(y[2]), x // (self.order.to(x.device) + 1), bags


def dividing_inputs(y=(3, -2, 5), offsets=(0, 2, 2, 5)):
    return torch.tensor([7, -9]), torch.tensor(y), torch.arange(6), torch.tensor(offsets)


def test_zero_divisors_and_bad_offsets(tmp_path):
    assert_exports(dividing, dividing_inputs(), "cpu", tmp_path)
    exported = torch_tvm_backend.load(tmp_path / "model.so")
    for y in ((0, 1, 1), (1, 0, 1), (1, 1, 0)):
        with pytest.raises(ValueError, match="an integer is divided by zero"):
            exported(*dividing_inputs(y=y))
    for offsets in ((0, 3, 2, 5), (0, 2, 5, 4), (1, 2, 2, 5), (0, -1, 2, 5)):
        with pytest.raises(ValueError, match="offsets must start at 0 and never decrease"):
            exported(*dividing_inputs(offsets=offsets))
    with pytest.raises(IndexError, match="7 is out of bounds"):
        exported(*dividing_inputs(offsets=(0, 2, 2, 7)))
    assert exported(*dividing_inputs(offsets=(0, 0, 6, 6)))[0].tolist() == [2, -3]


@pytest.mark.slow
def test_a_size_that_may_be_a_zero_divisor(tmp_path):
    model, ranges = Calling(lambda _, x: x // (x.shape[0] - 10)), [[{0: torch.export.Dim("n", min=5, max=16)}]]
    path = torch_tvm_backend.export(model, torch.arange(6), tmp_path / "model.so", OPTIONS, dynamic_shapes=ranges)
    assert torch_tvm_backend.load(path)(torch.arange(12))[-1] == 5
    with pytest.raises(ValueError, match="an integer is divided by zero"):
        torch_tvm_backend.load(path)(torch.arange(10))


@pytest.mark.gpu
def test_a_zero_divisor_and_bad_offsets_fail_on_the_device(tmp_path):
    assert_exports(dividing, dividing_inputs(), "cuda", tmp_path)
    for bad in ({"y": (1, 0, 1)}, {"offsets": (0, 3, 2, 5)}):
        given = [x.tolist() for x in dividing_inputs(**bad)]
        assert "failed:" in run_python(CALLING_IN_VAIN.format(f"*map(np.array, {given})"), tmp_path / "model.so")


def test_factorized_weights_and_side_effects(tmp_path):
    def solving(self, x):
        return x @ torch.linalg.inv(self.linear.weight) + torch.linalg.solve(self.linear.weight, self.linear.bias)

    assert_exports(solving, (torch.randn(2, 8),), "cpu", tmp_path, 1e-3)
    with pytest.raises(ExportError, match=r"side effects: aten\._print"):
        assert_exports(lambda _, x: (torch.ops.aten._print("called"), x + 1)[1], (torch.randn(2),), "cpu", tmp_path)


def test_no_inputs(device, tmp_path, unchecked):
    assert_exports(lambda self: self.linear(self.linear.bias).relu(), (), device, tmp_path)


@pytest.mark.parametrize(
    ("function", "lines"),
    [
        (lambda x: x.lgamma() + (x + 1).lgamma().mvlgamma(1), [r"lgamma.* line \d+.*, and 1 more", "aten.mvlgamma"]),
        (lambda x: (x.double() * 2).exp().float(), ["_to_copy.*float64"]),
        (
            lambda x: x[x > 0].exp().sum() + nms(x[:, :4], x[:, 4], 0.5).sum(),
            ["index.*on the data", "nms.*on the data", "nms exports at the end of a model"],
        ),
        slow(lambda x: x * x.max().item(), [r"item\(\)"]),
        (lambda x: torch.while_loop(lambda x: x.sum() < 9, lambda x: (x + 1,), (x,)), ["while_loop .control flow"]),
        (lambda x: x[: int(x.argmax())], [r"int\(x.argmax"]),
    ],
)
def test_each_cause_is_listed_once(function, lines, tmp_path):
    with pytest.raises(ExportError, match=r"^.*" + "".join(rf"\n.*{line}.*" for line in lines) + "$"):
        torch_tvm_backend.export(Calling(lambda _, x: function(x)).eval(), torch.randn(4, 8), tmp_path / "m.so")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["traced", slow("scripted")])
def test_torchscript_files(kind, tmp_path, unchecked):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()).eval()
    examples, path = [torch.randn(size, 3, 6, 6) for size in (1, 3)], tmp_path / "model.pt"
    (torch.jit.trace(model, examples[0]) if kind == "traced" else torch.jit.script(model)).save(path)
    exported = torch_tvm_backend.load(torch_tvm_backend.export(path, examples, tmp_path / "model.so", OPTIONS))
    assert_close(list(map(exported, examples)), list(map(model, examples)))
    with pytest.raises(SystemExit, match="0"):
        main(f"export {path} -o {tmp_path}/cli.so --shape 3x3x6x6 --device cpu --options tune=off".split())
    assert_close(torch_tvm_backend.load(tmp_path / "cli.so")(examples[1]), model(examples[1]))


@pytest.mark.parametrize(("name", "message"), [("m.onnx", "is an ONNX file"), ("m.pt", "not an exported program or")])
def test_other_files(name, message, tmp_path, capsys):
    torch.save({"weight": torch.ones(3)}, tmp_path / name)
    with pytest.raises(ExportError, match=message):
        torch_tvm_backend.export(tmp_path / name, torch.ones(3), tmp_path / "model.so")
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(tmp_path / name), "-o", str(tmp_path / "model.so")])
    assert message in " ".join(capsys.readouterr().err.split())
