"""The wheel, in a new environment outside the checkout, and a machine with no compilers or CUDA toolkit."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PACKAGE = "torch_tvm_backend"
LOADER = Path("/lib64/ld-linux-x86-64.so.2")

USER_PROGRAM = """
import sys, torch
assert "tvm" not in sys.modules and "torch._dynamo" not in sys.modules
model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()), torch.randn(4, 8)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="tvm", options={"strict": True})(x), model(x))
print(sys.modules["torch_tvm_backend.compiler"].__file__)
"""


def run(*command, **settings):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_package_and_the_records(wheel):
    files = (path for path in (ROOT / PACKAGE).rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    records = (f"{PACKAGE}/tuning_cache/{path.name}" for path in ROOT.glob("tuning_cache/*.jsonl"))
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert shipped == {*(str(path.relative_to(ROOT)) for path in files), *records}


def test_the_wheel_serves_torch_compile_with_no_import_and_no_c_compiler(wheel, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel, env=variables)
    # Borrow the dependencies. A folder that is added this way does not bring its editable installs along.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    variables |= {"PATH": str(python.parent), "TORCH_TVM_CACHE_DIR": str(tmp_path / "cache")}

    done = run(python, "-c", USER_PROGRAM, cwd=tmp_path, env=variables)
    assert done.stdout.startswith(str(tmp_path))
    assert done.stderr.count("no C compiler") == 1
    assert "bench" in run("torch-tvm", "--help", cwd=tmp_path, env=variables).stdout


@pytest.mark.skipif(not (torch.version.cuda or "").startswith("13") or not LOADER.exists(), reason="needs CUDA 13, x86")
def test_build_workers_make_cubins_from_pip_packages_alone(tmp_path, monkeypatch):
    """They do not import torch, which would load CUDA's runtime for them. Without it TVM quietly keeps only source."""
    import emulator
    import tvm

    from torch_tvm_backend.ir.steps import copy
    from torch_tvm_backend.ir.view import allocate
    from torch_tvm_backend.kernels.loops import gpu_loop
    from torch_tvm_backend.toolchain.build_pool import BuildPool
    from torch_tvm_backend.toolchain.builds import KernelStore

    # A build only needs the driver's names to resolve.
    library = Path(tvm.__file__).with_name("lib") / "libtvm_runtime_cuda.so"
    names = sorted(set(re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", library.read_bytes())))
    (tmp_path / "driver.c").write_bytes(b"".join(b"int %s(void) { return 100; }\n" % name for name in names))
    run("cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", tmp_path / "driver.c")
    for tool in ("cc", "ld"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    # Without its cache, the loader finds no toolkit.
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {LOADER} --inhibit-cache "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    for name in ("PATH", "LD_LIBRARY_PATH", "CUDA_PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))

    target, loop = emulator.small_gpu(), copy(allocate("float16", (64,)), allocate("float32", (64,)))
    (launch,) = gpu_loop.FAMILY.expand(loop, gpu_loop.FAMILY.configs(loop, target)[0], target)
    job = KernelStore(tmp_path, target).job(launch)
    assert BuildPool("cuda").submit(job, tmp_path / "kernel.so").result(timeout=120) == ""
    assert f".nv.info.{job.name}".encode() in (tmp_path / "kernel.so").read_bytes()
