"""The examples of docs/deployment.md run. `test_export.py` builds the one in C++."""

import re
import shutil
import subprocess
import venv
from importlib import metadata
from pathlib import Path

import pytest
from exported_models import ROOT

PAGE = (ROOT / "docs/deployment.md").read_text()
EXPORT, EXPORT_FUNCTIONS, CALL_FUNCTIONS, LOAD, STOCK = re.findall(
    r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE
)


def environment_with(folder, *distributions):
    """As the page's container has it. TVM and this package must take under 100 MB."""
    venv.create(folder, symlinks=True)
    packages, (removed,) = next(folder.glob("lib/*/site-packages")), re.findall(r"rm \S+/site-packages/(\S+)", PAGE)
    for distribution in map(metadata.distribution, distributions):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            (packages / name).symlink_to(distribution.locate_file(name))
    (packages / "torch_tvm_backend").symlink_to(ROOT / "torch_tvm_backend")
    whole = (packages / "tvm").resolve()
    (packages / "tvm").unlink()
    shutil.copytree(whole, packages / "tvm", ignore=shutil.ignore_patterns(Path(removed).name))  # TVM resolves links
    files = (file for name in ("tvm", "tvm_ffi", "torch_tvm_backend") for file in (packages / name).rglob("*"))
    assert (whole.parent / removed).exists() and sum(file.stat().st_size for file in files) < 100e6
    return folder / "bin/python"


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    needed = ("apache-tvm", "apache-tvm-ffi", "numpy", "ml_dtypes", "typing_extensions")
    return environment_with(tmp_path_factory.mktemp("container"), *needed)


def test_the_examples_run_with_only_tvms_runtime_and_numpy(container, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(EXPORT, {})
    subprocess.run([container, "-I", "-c", f"import sys; sys.modules['torch_tvm_backend'] = None\n{STOCK}"], check=True)
    assert "median" in subprocess.check_output([container, "-I", "-c", LOAD], text=True)


@pytest.mark.slow
def test_the_example_of_several_functions(container, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(EXPORT_FUNCTIONS, {})
    subprocess.run([container, "-I", "-c", CALL_FUNCTIONS], check=True)


def test_the_page_pins_what_the_package_does():
    pins = set(re.findall(r"apache-tvm[\w-]*==[\w.]+", PAGE))
    assert pins == set(re.findall(r"apache-tvm[\w-]*==[\w.]+", (ROOT / "pyproject.toml").read_text()))
