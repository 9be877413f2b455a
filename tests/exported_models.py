"""Small models for the tests of export."""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
import tvm
from torch import nn

ROOT = Path(__file__).parents[1]


class Tally(nn.Module):
    """It has keyword inputs, a lookup, a constant argument, nested results, and state of both kinds."""

    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(1000, 32), nn.Linear(32, 8)
        self.register_buffer("total", torch.ones(8))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, ids, weights, scale=1.0):
        y = self.linear(self.embedding(ids)) * weights[..., None] * scale
        self.total.add_(y.sum((0, 1)))
        self.calls += 1
        return {"y": y.transpose(0, 1), "state": (self.total, self.calls), "nothing": None}


def tally_inputs(batch, device="cpu"):
    return {"weights": torch.rand(batch, 3, device=device), "ids": torch.randint(1000, (batch, 3), device=device)}


class Branches(nn.Module):
    """Its convs can run side by side, and on Hopper they load through TMA."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(64, 64, size, padding=size // 2) for size in (1, 3, 5))

    def forward(self, x):
        return torch.cat([conv(x).relu() for conv in self.convs], 1)


def asserting(x):
    """It is here because pytest rewrites the assertions in a file of tests."""
    assert (x < 100).all() and not x.isnan().any(), "out of range"
    torch._assert(x.min() > -100, "too small")
    torch._check(x.argmax().item() != 31)
    torch._check(x.argmax().byte().item() < 300)  # beyond a byte
    return x


def run_python(code, *arguments, cwd=None):
    """Its output."""
    prelude = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
    done = subprocess.run(
        [sys.executable, "-c", prelude + code, *map(str, arguments)], capture_output=True, text=True, cwd=cwd
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def build_cpp_example(folder, *flags):
    packages = f"-DTVM_PACKAGES={Path(tvm.__file__).parents[1]}"
    subprocess.run(["cmake", "-S", ROOT / "examples/cpp", "-B", folder, packages, *flags], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder / "run_model"


def build_fake_driver(folder):
    try:
        (header,) = (each.locate() for each in metadata.files("nvidia-cuda-runtime") if each.name == "cuda.h")
    except metadata.PackageNotFoundError:
        pytest.skip("needs cuda.h, from nvidia-cuda-runtime")
    tvms = Path(tvm.__file__).with_name("lib") / "libtvm_runtime_cuda.so"
    wanted = set(re.findall(r"\bcuda[A-Z]\w+", subprocess.check_output(["nm", "-Du", tvms], text=True)))
    stubs = (f"__attribute__((weak)) int {name}() {{ __builtin_trap(); }}" for name in wanted)
    (folder / "stubs.c").write_text("\n".join(stubs))
    (folder / "versions").write_text("libcudart.so.13 { cuda*; };")
    fake = [ROOT / "tests/exporting/fake_cuda.c", f"-I{Path(header).parent}"]
    for name, sources in (
        ("libcudart.so.13", [*fake, "stubs.c", "-Wl,--version-script=versions"]),
        ("libcuda.so.1", ["-Wl,--no-as-needed", "libcudart.so.13"]),
        ("alone/libcuda.so.1", [*fake, "-DALWAYS_IN_CONTEXT"]),
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{Path(name).name}", "-o", name, *sources]
        subprocess.run(command, cwd=folder, check=True)
