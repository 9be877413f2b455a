"""The examples of docs/deployment.md run. `test_export.py` builds the one in C++."""

import re
import subprocess
import venv
from importlib import metadata

from exported_models import ROOT

PAGE = (ROOT / "docs/deployment.md").read_text()
EXPORT, LOAD, STOCK = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def environment_with(folder, *distributions):
    """As the page's container has it."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for distribution in map(metadata.distribution, distributions):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            (packages / name).symlink_to(distribution.locate_file(name))
    return folder / "bin/python", packages


def test_the_examples_run_with_only_tvm_and_numpy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(EXPORT, {})
    needed = ("apache-tvm", "apache-tvm-ffi", "numpy", "ml_dtypes", "typing_extensions")
    python, packages = environment_with(tmp_path / "env", *needed)
    subprocess.run([python, "-I", "-c", STOCK], check=True)
    (packages / "torch_tvm_backend").symlink_to(ROOT / "torch_tvm_backend")
    assert "median" in subprocess.check_output([python, "-I", "-c", LOAD], text=True)


def test_the_page_pins_what_the_package_does():
    pins = set(re.findall(r"apache-tvm[\w-]*==[\w.]+", PAGE))
    assert pins == set(re.findall(r"apache-tvm[\w-]*==[\w.]+", (ROOT / "pyproject.toml").read_text()))
