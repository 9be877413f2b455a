"""What cannot be exported, and files that cannot run."""

import platform

import pytest
import torch
from torch import nn

import torch_tvm_backend
from torch_tvm_backend.errors import ExportError
from torch_tvm_backend.exporting import storage
from torch_tvm_backend.toolchain.x86 import X86_LEVELS

OPTIONS = {"strict": True, "tune": "off"}


class NeedsPyTorch(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        x = torch.special.bessel_j0(x + torch.special.airy_ai(self.weight))
        return x + torch.rand_like(x)


def test_every_op_that_needs_pytorch_is_listed_with_its_line(tmp_path):
    with pytest.raises(ExportError) as raised:
        torch_tvm_backend.export(NeedsPyTorch().eval(), torch.randn(4, 4), tmp_path / "model.so", OPTIONS)
    _, first, second = str(raised.value).splitlines()  # work on weights alone is done while exporting
    line = NeedsPyTorch.forward.__code__.co_firstlineno
    assert "bessel_j0" in first and f'{__file__}", line {line + 1}' in first
    assert "rand_like" in second and f"line {line + 2}" in second
    assert not list(tmp_path.iterdir())


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("model", "inputs", "name", "error", "message"),
    [
        (nn.Dropout(), torch.ones(3), "m.so", ExportError, r"call model.eval\(\)"),
        (Branching(), torch.ones(3), "m.so", ExportError, "torch.export cannot trace"),
        (nn.Linear(3, 3, device="meta"), torch.ones(3), "m.so", ExportError, "are on cpu and meta"),
        (nn.Linear(3, 3), (object(),), "m.so", ExportError, "input is of type object"),
        (nn.ReLU(), torch.ones(3), "m.tar", ValueError, r"ends in \.so"),
        (nn.ReLU(), torch.ones(3), "missing/m.so", FileNotFoundError, "no folder"),
        (nn.ReLU(), None, "m.so", TypeError, "inputs must be"),
        (nn.ReLU(), [], "m.so", ValueError, "empty list"),
        (torch.relu, torch.ones(3), "m.so", TypeError, "model must be"),
        ("missing.pt2", None, "m.so", FileNotFoundError, "missing.pt2"),
    ],
)
def test_bad_requests(model, inputs, name, error, message, tmp_path):
    with pytest.raises(error, match=message):
        torch_tvm_backend.export(model, inputs, tmp_path / name, OPTIONS)
    assert not list(tmp_path.iterdir())


def test_a_wrong_module_is_caught_and_the_old_file_stays(tmp_path, monkeypatch):
    path = tmp_path / "model.so"
    path.write_text("the last export")
    monkeypatch.setattr(storage, "bytes_of", lambda tensor, right=storage.bytes_of: right(tensor * 1.01))
    with pytest.raises(ExportError, match="differs from eager: output of main is off by"):
        torch_tvm_backend.export(nn.Linear(3, 3), torch.ones(3), path, OPTIONS)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "the last export"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_a_cpu_that_lacks_a_feature(tmp_path, monkeypatch):
    for size, (level, features) in dict(X86_LEVELS).items():
        monkeypatch.setitem(X86_LEVELS, size, (level, (*features, "xop", "avx512f")))  # no CPU has both
    with pytest.raises(ExportError, match=r"exported for x86-64-v\d, and this CPU lacks (xop|avx512f)"):
        torch_tvm_backend.export(nn.Linear(3, 3), torch.ones(3), tmp_path / "model.so", OPTIONS)
