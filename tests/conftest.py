import gc
import os
import shutil
import tempfile

import pytest
import torch

import torch_tvm_backend  # noqa: F401
from torch_tvm_backend.dispatch.background import background
from torch_tvm_backend.frontend import specialize
from torch_tvm_backend.frontend.recomputation import pytorch_drops_attention


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests for which CI has no time")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        elif item.get_closest_marker("slow") and not config.getoption("slow"):
            item.add_marker(pytest.mark.skip(reason="runs with --slow"))
    gc.freeze()  # each full garbage collection would walk all that has been imported


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["TORCH_TVM_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TORCH_TVM_SEARCH_SECONDS"] = "0"
    os.environ["TORCH_TVM_SAVED_GRAPHS"] = "0"  # a test that patches the compiler must not get another test's result
    os.unsetenv("COLUMNS")  # readline, which pytest imports, exports 80, and subprocesses would wrap their tables
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ.setdefault("TORCH_TVM_BUILD_JOBS", "1")


@pytest.fixture(scope="session", autouse=True)
def _private_temporary_folder():
    """It holds the lock by which processes take turns at timing, and sharing that would idle a worker."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # tmp_path is too long for Ray's sockets
        os.chmod(folder, 0o1777)  # some tests run as another user
        tempfile.tempdir = os.environ["TMPDIR"] = folder
        yield
        tempfile.tempdir = None
        del os.environ["TMPDIR"]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()
    pytorch_drops_attention.clear()
    torch.manual_seed(0)
    # In torch 2.11, threads that share a function compiled with `dynamic` can leave its settings on for everyone.
    with torch._dynamo.config.patch(assume_static_by_default=True, automatic_dynamic_shapes=True):
        yield


@pytest.fixture(autouse=True)
def _new_ranges_compile_at_once(request, monkeypatch):
    """Unless the test asks for the background, so that others know in which call a range is compiled."""
    if "in_background" not in request.fixturenames:
        monkeypatch.setattr(background, "submit", lambda job: job())
    monkeypatch.setattr(specialize, "_WIDE_ON", ())  # test_wide_plans.py turns it on, for both devices


@pytest.fixture
def in_background():
    yield background
    background.wait()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def without_tf32():
    """For tests that compare with eager element by element, at float32's tolerance."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def cuda_like(monkeypatch):
    """A function that gives the device on which CUDA kernels for an architecture run: the GPU, else the emulator."""
    from dataclasses import replace

    import emulator
    from support import InProcessWorker

    from torch_tvm_backend import compiler
    from torch_tvm_backend.checking import rounding
    from torch_tvm_backend.dispatch.search import budget

    def choose(arch="sm_90", cores=4):
        monkeypatch.setattr(budget, "LocalWorker", InProcessWorker)
        monkeypatch.setattr(rounding, "eager_rounds", lambda step, device: True)  # small shapes get TF32 too
        if not torch.cuda.is_available():
            if shutil.which("g++") is None:
                pytest.skip("needs a CUDA GPU, or g++ for the emulator")
            emulator.emulate(monkeypatch, emulator.small_gpu(arch, cores))
            return "cpu"
        real = compiler.target_for(torch.device("cuda", 0))
        if arch == "sm_90" and real.arch != arch:
            pytest.skip("needs a Hopper GPU")
        monkeypatch.setattr(
            compiler, "target_for", lambda device: replace(real, name=f"{real.name} x{cores}", cores=cores)
        )
        return "cuda"

    return choose
