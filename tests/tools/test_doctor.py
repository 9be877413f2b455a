import pytest
import torch

from torch_tvm_backend.toolchain import requirements
from torch_tvm_backend.tools import doctor
from torch_tvm_backend.tools.cli import main


def run_doctor(capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["doctor"])
    lines = capsys.readouterr().out.splitlines()
    return stopped.value.code, {line[8:21].strip(): (line[:8].strip(), line[21:]) for line in lines}


def test_kernels_run_even_if_the_cache_is_unusable(capsys, monkeypatch):
    monkeypatch.setenv("TORCH_TVM_CACHE_DIR", f"{__file__}/cache")
    status, findings = run_doctor(capsys)
    assert status == 0
    assert findings["cache"][0] == "warning" and "TORCH_TVM_CACHE_DIR" in findings["cache"][1]
    assert findings["CPU kernels"][0] == "ok" and "cpu_loop" in findings["CPU kernels"][1]
    if torch.cuda.is_available():
        assert findings["GPU kernels"][0] == "ok" and "CUDA graph" in findings["GPU kernels"][1]
    else:
        assert findings["GPU"][0] == "warning"


def test_a_wrong_tvm_fails_with_the_fix(capsys, monkeypatch):
    monkeypatch.setitem(requirements._PINS, "apache-tvm-ffi", "0.0.1")
    monkeypatch.setattr(doctor, "require_tvm", requirements.require_tvm.__wrapped__)
    status, findings = run_doctor(capsys)
    assert status == 1 and list(findings)[-1] == "TVM"
    assert findings["TVM"][0] == "failed" and "pip install" in findings["TVM"][1]


def test_a_gpu_that_tvm_cannot_use_fails_with_the_fix(monkeypatch):
    import tvm

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(tvm, "get_global_func", lambda name, allow_missing: None)
    finding = doctor._find("GPU", doctor._gpu)
    assert finding.status == "failed" and "CUDA 13 build of PyTorch" in finding.detail
