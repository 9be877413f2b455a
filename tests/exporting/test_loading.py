"""`load` gives the model that is at a path now, and that model outlives whatever happens to the path."""

import gc
import gzip
import platform
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import tvm
from exported_models import run_python
from torch import nn
from torch.testing import assert_close

import torch_tvm_backend

X = torch.ones(2, 16)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Two files, each with its result for X."""
    folder, models = tmp_path_factory.mktemp("files"), [nn.Linear(16, 4).requires_grad_(False) for _ in range(2)]
    paths = [torch_tvm_backend.export(each, X, folder / f"{n}.so", {"tune": "off"}) for n, each in enumerate(models)]
    return [(path, model(X)) for path, model in zip(paths, models, strict=True)]


def test_after_renames_links_and_tvms_own_load(files, tmp_path):
    (first, wanted_first), (second, wanted_second) = files
    path = shutil.copy(first, tmp_path / "model.so")
    _still_loaded = tvm.runtime.load_module(str(path)), torch_tvm_backend.load(path)
    path.rename(tmp_path / "previous.so")
    shutil.copy(second, path)
    assert_close(torch_tvm_backend.load(path)(X), wanted_second)
    assert_close(torch_tvm_backend.load(tmp_path / "previous.so")(X), wanted_first)
    (tmp_path / "link.so").symlink_to(path.rename(tmp_path / "0123abcd"))
    assert_close(torch_tvm_backend.load(tmp_path / "link.so")(X), wanted_second)


def test_a_copy_over_the_loaded_file(files, tmp_path):
    code = """
import shutil, numpy as np, torch_tvm_backend
models = [torch_tvm_backend.load(shutil.copyfile(each, "model.so")) for each in sys.argv[1:]]
open("model.so", "w").close()
for model in models:
    model.reset()
    print(*model(np.ones((2, 16), np.float32))[0])
"""
    lines = run_python(code, *(path for path, _ in files), cwd=tmp_path).splitlines()
    assert_close([torch.tensor(list(map(float, line.split()))) for line in lines], [want[0] for _, want in files])


def test_loads_of_a_file_share_its_weights_and_the_last_frees_them(files):
    def copies():
        return len(
            {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "torch-tvm-model" in line}
        )

    gc.collect()
    before, models = copies(), [torch_tvm_backend.load(files[0][0]) for _ in range(3)]
    assert copies() == before + 1
    del models
    assert copies() == before


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the file is for x86-64")
@pytest.mark.parametrize("has_temporary_folder", [True, False])
def test_a_file_of_the_first_release(has_temporary_folder, tmp_path, monkeypatch):
    """Its model has a buffer `total` of ones, and `forward(x, scale=1.0)` returns `total.add_(x) * scale`."""
    path = tmp_path / "model.so"
    path.write_bytes(gzip.decompress(Path(__file__).with_name("release_0.1.0.so.gz").read_bytes()))
    if not has_temporary_folder:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    model, x = torch_tvm_backend.load(path), torch.arange(4.0)
    if has_temporary_folder:
        path.write_bytes(b"")
    assert_close([model(x), model(x, 2.0)], [(1 + x) * 2, (1 + 2 * x) * 2])  # it was exported with scale=2.0
