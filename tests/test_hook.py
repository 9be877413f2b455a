"""Taking over the name "tvm". Each case needs a fresh interpreter."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

from torch_tvm_backend import hook
from torch_tvm_backend.errors import ToolchainError
from torch_tvm_backend.toolchain import requirements

_OWNERS = (
    "from torch._dynamo import lookup_backend as f; print(*(f(n).__module__ for n in ('tvm', 'torch_tvm', 'eager')))"
)
_OURS = "torch_tvm_backend.hook"


def python(code, **environment):
    environment = {**os.environ, "PYTHONPATH": str(Path(hook.__file__).parents[1]), **environment}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(
    "start",
    [
        "import torch_tvm_backend, torch, sys; assert not {'tvm', 'torch._dynamo'} & set(sys.modules)",
        "import torch._dynamo; torch._dynamo.list_backends(); import torch_tvm_backend",
    ],
    ids=["before_dynamo", "after_dynamo"],
)
def test_both_names_are_ours_and_other_backends_remain(start):
    assert python(f"{start}\n{_OWNERS}") == [_OURS, _OURS, "torch._dynamo.backends.debugging"]


def test_the_off_switch_leaves_the_stock_backend():
    owners = python(f"import torch_tvm_backend\n{_OWNERS}", TORCH_TVM_OVERRIDE="0")
    assert owners[:2] == ["torch._dynamo.backends.tvm", _OURS]


def test_importing_is_cheap():
    seconds, *modules = python(
        "import sys, time; before = set(sys.modules); start = time.process_time(); import torch_tvm_backend\n"
        "print(time.process_time() - start, *set(sys.modules) - before)"
    )
    assert set(modules) <= {"__future__", "torch_tvm_backend", _OURS}
    assert float(seconds) < 0.02


def test_an_unknown_dynamo_still_imports(tmp_path):
    folder = tmp_path / "torch" / "_dynamo" / "backends"
    folder.mkdir(parents=True)
    for package in (folder, *folder.parents[:2]):
        (package / "__init__.py").touch()
    (folder / "registry.py").write_text("marker = 'imported'")
    code = f"import sys, torch_tvm_backend; sys.path.insert(0, {str(tmp_path)!r})\n"
    assert python(code + "from torch._dynamo.backends.registry import marker; print(marker)") == ["imported"]


def test_a_wrong_ffi_version_is_explained(monkeypatch):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0.1.16" if name == "apache-tvm-ffi" else real(name))
    requirements.require_tvm.cache_clear()
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=r"0\.1\.16 is installed.*pip install") as raised:
        torch.compile(torch.relu, backend="tvm")(torch.ones(2))
    assert isinstance(raised.value.inner_exception, ToolchainError)


def test_only_our_frames_go_without_dynamos_profiler_marks():
    def marks(backend):
        torch._dynamo.reset()
        compiled, x = torch.compile(lambda x: x + 1, backend=backend), torch.ones(3)
        compiled(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            compiled(x)
        return [event.name for event in profiler.events() if "Pregraph" in event.name]

    assert not marks("tvm") and marks("eager")
