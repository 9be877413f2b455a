"""Models that end in non-maximum suppression."""

import platform
import subprocess

import numpy as np
import pytest
import torch
import tvm
from exported_models import build_cpp_example
from support import slow_after
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torchvision.ops import batched_nms, nms

import torch_tvm_backend
from torch_tvm_backend.errors import ExportError

OPTIONS = {"strict": True, "tune": "off"}


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, boxes, scores):
        return self.function(boxes, scores)


def candidates(count, spread=12, device="cpu"):
    """On a coarse grid, so that scores tie, boxes are empty and overlaps lie at the threshold."""
    corners, sides = torch.randint(spread, (count, 2)), torch.randint(5, (count, 2)) if spread > 1 else 3
    return (torch.cat([corners, corners + sides], 1) * 0.3).to(device), torch.rand(count, 3).round(decimals=1).to(
        device
    )


def detect(boxes, scores):
    best, labels = scores.max(1)
    keep, any_class = batched_nms(boxes, best, labels, 0.5)[:20], nms(boxes, best, 0.2)
    table = torch.cat([boxes[keep] * 2, best[keep, None]], 1)[None]
    return {"table": table, "labels": labels[keep], "any_class": any_class, "mean": scores.mean(0)}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def exported(request, tmp_path_factory):
    path, example = tmp_path_factory.mktemp("nms") / "model.so", candidates(50, device=request.param)
    return torch_tvm_backend.export(Calling(detect), example, path, OPTIONS), request.param


def test_results_have_eagers_lengths(exported):
    (path, device), lengths = exported, set()
    model = torch_tvm_backend.load(path)
    for spread in (1, 2, 3, 6, 12, 40) * 20:
        inputs = candidates(50, spread, device)
        assert_close(model(*inputs), wanted := detect(*inputs))
        lengths.add(len(wanted["any_class"]))
    assert 1 in lengths and len(lengths) > 10 and model.manifest["format"] == 3
    wanted, inputs = tree_map(lambda x: x.cpu().numpy(), (wanted, inputs))
    assert_close(model(*inputs), wanted)
    model.run(boxes=inputs[0], scores=inputs[1])
    assert_close([model.get_output(n).numpy() for n in range(4)], list(wanted.values()))


def test_stock_tvm_gets_padding_and_lengths(exported):
    device, inputs = tvm.device(exported[1]), candidates(50, 2)
    vm = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(exported[0])), device)
    table, _, any_class, _, *lengths = vm["main"](*(tvm.runtime.tensor(x.numpy(), device) for x in inputs))
    wanted = detect(*(x.to(exported[1]) for x in inputs))
    assert [each.numpy() for each in lengths] == [len(wanted["labels"]), len(wanted["any_class"])]
    assert table.shape == (1, 20, 5) and any_class.numpy().tolist() == (wanted["any_class"].tolist() + [0] * 50)[:50]


@pytest.mark.slow
def test_the_cpp_example_cuts_the_padding(exported, tmp_path):
    program, inputs = build_cpp_example(tmp_path / "build", f"-DWITH_CUDA={exported[1] == 'cuda'}"), candidates(50, 2)
    for name, x in zip("ab", inputs, strict=True):
        x.numpy().tofile(tmp_path / name)
    printed = subprocess.check_output([program, exported[0], "a", "b"], cwd=tmp_path, text=True)
    wanted = detect(*(x.to(exported[1]) for x in inputs))["table"].cpu()
    assert printed.startswith(f"output0.bin:1x{wanted.shape[1]}x5\n")
    assert_close(np.fromfile(tmp_path / "output0.bin", np.float32), wanted.flatten().numpy())


@pytest.mark.slow
@pytest.mark.parametrize("is_program", [False, True])
def test_any_number_of_boxes(is_program, device, tmp_path):
    model, example = Calling(detect), candidates(30, device=device)
    ranges = [{0: Dim("boxes", min=21 if is_program else 1, max=64)}] * 2
    how = {"target": "x86-64-v2"} if (device, platform.machine()) == ("cpu", "x86_64") else {}
    given = torch.export.export(model, example, dynamic_shapes=ranges) if is_program else model
    path = torch_tvm_backend.export(given, example, tmp_path / "model.so", OPTIONS, dynamic_shapes=ranges, **how)
    loaded = torch_tvm_backend.load(path)
    for count in range(21 if is_program else 1, 65):
        inputs = candidates(count, device=device)
        assert_close(loaded(*inputs), detect(*inputs))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*was not run")
def test_a_file_for_a_gpu_has_its_kernels(tmp_path):
    ranges = [{0: Dim("boxes", min=40, max=64)}] * 2
    path = tmp_path / "model.so"
    torch_tvm_backend.export(Calling(detect), candidates(50), path, OPTIONS, dynamic_shapes=ranges, target="sm_75")
    assert b"tvm_nms_sweep" in path.read_bytes()


def in_place(boxes, scores, keep):
    kept = boxes[keep]
    kept[:, 2:] -= kept[:, :2]
    kept[:, 0] = torch.where((kept[:, 1] > 1) & (keep > 3), scores[keep, 1], 0.0)
    return kept


ROW_BY_ROW = [
    in_place,
    lambda b, s, k: (b[k].unbind(1)[2] - b[k][:, 0]).clamp(min=0.5),
    lambda b, s, k: torch.stack([s[k].argmax(1), k // 3], -1)[:4][:9],
    lambda b, s, k: b.index_select(0, k)[:, [1, 0]].sum(1, keepdim=True).squeeze(1).half().view(-1, 1),
    lambda b, s, k: s[None][:, k] > 0.5,
]
NEAR_MISSES = [
    lambda b, s, k: k[1:],
    lambda b, s, k: k[::2],
    lambda b, s, k: k[:-1],
    lambda b, s, k: k[:2],  # which tracing takes to be of length 2
    lambda b, s, k: k[-1],
    lambda b, s, k: k.flip(0),
    lambda b, s, k: k.cumsum(0),
    lambda b, s, k: k.squeeze(),
    lambda b, s, k: k + k.shape[0],
    lambda b, s, k: (k, k.shape[0]),
    lambda b, s, k: b[k].T,
    lambda b, s, k: b[k].flatten(),
    lambda b, s, k: b[k] - b[k].mean(0),
    lambda b, s, k: s[k].softmax(0),
    lambda b, s, k: b[k][k.clamp(max=0) - 1],
    lambda b, s, k: (x := k * 0 - 1)[x],
    lambda b, s, k: torch.cat([k, k]),
    lambda b, s, k: torch.where(k > 3),
    lambda b, s, k: k[s[k, 0] > 0.5],
    lambda b, s, k: (torch._check(k.shape[0] < 40), k)[1],
    lambda b, s, k: nms(b[k], s[k, 1], 0.1),
]


def after_nms(function):
    return Calling(lambda boxes, scores: function(boxes, scores, nms(boxes, scores[:, 0], 0.3)))


@pytest.mark.slow
def test_what_may_follow(tmp_path):
    model = after_nms(lambda *args: [each(*args) for each in ROW_BY_ROW])
    loaded = torch_tvm_backend.load(torch_tvm_backend.export(model, candidates(30), tmp_path / "model.so", OPTIONS))
    for spread in (1, 2, 4, 30):
        assert_close(loaded(*(inputs := candidates(30, spread))), model(*inputs))


@pytest.mark.parametrize("number", slow_after(2, range(len(NEAR_MISSES))))
def test_what_padding_would_change_is_refused(number, tmp_path):
    with pytest.raises(ExportError, match="nms exports at the end of a model"):
        torch_tvm_backend.export(after_nms(NEAR_MISSES[number]), candidates(30), tmp_path / "model.so", OPTIONS)
