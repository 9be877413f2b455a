"""A lookup's kernel is checked before it is used, whatever arithmetic its indices come from."""

import subprocess
import sys

import pytest
import torch
from support import compile_and_run
from torch.testing import assert_close

from torch_tvm_backend import errors
from torch_tvm_backend.errors import CompileError, FallbackWarning
from torch_tvm_backend.kernels.codegen.gpu_emitter import GpuEmitter
from torch_tvm_backend.lowering import indexing
from torch_tvm_backend.toolchain.builds import KernelStore

LOOKUPS = {
    "offset": lambda table, ids, others: table[ids - 1000],
    "scaled": lambda table, ids, others: table[ids // 4 - 250],
    "two ranges": lambda table, ids, others: table[ids - 1000] + table[others + 70],
    "difference": lambda table, ids, others: table[ids - others - 1070],
    "from floats": lambda table, ids, others: table[(ids.float() * 0.5).long() - 500],
    "scatter": lambda table, ids, others: table.index_add(0, ids - 1000, table[:6]),
}


@pytest.fixture
def args(cuda_like, monkeypatch, tmp_path):
    """As on a GPU, where no step of its own checks the indices, so that their arithmetic fuses into the lookup."""
    device = cuda_like("sm_80")
    monkeypatch.setenv("TORCH_TVM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(KernelStore, "request", lambda *args, **kwargs: None)
    monkeypatch.setattr(indexing.Builder, "emit", _without_index_checks(indexing.Builder.emit))
    monkeypatch.setattr(errors, "_warned", set())
    return torch.randn(9, 4, device=device), torch.arange(1000, 1006, device=device), torch.full((6,), -70).to(device)


def _without_index_checks(emit):
    return lambda b, step: None if getattr(step, "name", "") == "check_indices" else emit(b, step)


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_kernel_that_takes_the_wrong_row_is_caught(args, monkeypatch, name):
    monkeypatch.setattr(GpuEmitter, "checked", lambda self, index, size: self.code.let(size - 1 - index))
    with pytest.raises(CompileError, match=r"differ from PyTorch's|no index names"):
        compile_and_run(LOOKUPS[name], *args, tune="off")


def test_a_right_one_is_used(args):
    run = compile_and_run(LOOKUPS["two ranges"], *args, tune="off")
    assert run.kernels == {"loop": 1} and not run.fallbacks
    assert_close(run.output, LOOKUPS["two ranges"](*args))


def test_one_that_cannot_be_checked_is_not_used(args):
    def lookup(table, ids, others):
        return table[ids * ids - 1_000_000]

    table, ids, others = args
    with pytest.warns(FallbackWarning, match="no inputs with valid indices"):
        run = compile_and_run(lookup, table, ids[:1].repeat(3), others, tune="off")
    assert "aten.index.Tensor" in run.fallbacks and torch.equal(run.output, table[:1].repeat(3, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("access", ["table[ids]", "table.index_copy_(0, ids, table[:2] + 1)"])
def test_an_index_out_of_range_asserts_on_a_gpu(access):
    """In a process of its own, which the assertion leaves without a usable device."""
    program = f"""
import torch, torch_tvm_backend
run = torch.compile(lambda table, ids: {access}, backend="tvm", options={{"strict": True, "tune": "off"}})
table = torch.randn(9, 4, device="cuda")
for last in (8, 9):
    run(table, torch.tensor([0, last], device="cuda"))
    torch.cuda.synchronize()
    print("passed", last, flush=True)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert "passed 8" in done.stdout and "passed 9" not in done.stdout
    assert "torch_tvm_backend:0" in done.stderr + done.stdout and "device-side assert" in done.stderr
