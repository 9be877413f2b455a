"""Kernels and caches among hosts that differ: in their CPU's features, their architecture or their user."""

import contextlib
import errno
import os
import platform
import shutil
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import emulator
import pytest
import torch
import tvm
from support import compile_and_run
from tuning_support import product, python, rogue_family

from torch_tvm_backend.cache import inventory
from torch_tvm_backend.compat import threads
from torch_tvm_backend.errors import ToolchainError
from torch_tvm_backend.ir.steps import copy
from torch_tvm_backend.ir.view import allocate
from torch_tvm_backend.kernels.codegen import nvrtc, scheduled
from torch_tvm_backend.kernels.loops import cpu_loop, gpu_loop
from torch_tvm_backend.toolchain import build_job, builds, machine

CPU = torch.device("cpu")
NOBODY = 65534
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")


def launch_for(target, size=256):
    family = gpu_loop.FAMILY if target.is_gpu else cpu_loop.FAMILY
    loop = copy(allocate("float16", (size,)), allocate("float32", (size,)))
    (launch,) = family.expand(loop, family.configs(loop, target)[0], target)
    return launch


@x86_only
def test_the_target_has_the_features_that_the_machine_reports():
    flags = set(
        next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("flags")).split()
    )
    features = machine.target_for(CPU).features
    for name in ("avx", "avx2", "avx512f", "fma4"):
        assert f"{'+' if name in flags else '-'}{name}" in features


@x86_only
@pytest.mark.parametrize("sign", "+-")
def test_masked_features_are_not_used_whatever_the_processors_name(tmp_path, sign):
    target = replace(machine.target_for(CPU), arch="skylake-avx512", vector_bytes=64, features=(f"{sign}avx512f",))
    assembly = builds.KernelStore(tmp_path, target).job(launch_for(target)).module().inspect_source("s")
    assert ("zmm" in assembly) == (sign == "+")
    assert tvm.target.codegen.llvm_cpu_has_features("avx512f", scheduled.tvm_target(target)) == (sign == "+")


@pytest.fixture
def become_arm(monkeypatch):
    def become():
        monkeypatch.setattr(platform, "machine", lambda: "aarch64")
        machine.host_platform.cache_clear()

    yield become
    machine.host_platform.cache_clear()


@x86_only
def test_hosts_of_two_architectures_share_no_library(tmp_path, become_arm):
    def libraries():
        store = builds.KernelStore(tmp_path, emulator.small_gpu())
        return {store.job(launch_for(emulator.small_gpu())).name, store.c_library(threads.SOURCE)}

    on_x86 = libraries()
    become_arm()
    assert not libraries() & on_x86


@x86_only
def test_an_arm_host_checks_a_record_that_names_no_host_and_saves_its_own(tmp_path, become_arm):
    with rogue_family("right", "slow"):
        compile_and_run(*product(), cache_dir=tmp_path)
        (before,) = inventory.records(tmp_path)
        torch._dynamo.reset()
        become_arm()
        assert compile_and_run(*product(), cache_dir=tmp_path).choices[0].reason == "record"
    (own,) = (record for record in inventory.records(tmp_path) if record != before)
    assert own.toolchain == f"{before.toolchain}, aarch64" and len(list(inventory.records(tmp_path))) == 2


@pytest.mark.parametrize("hard_links", [True, False])
def test_only_a_damaged_library_is_replaced(tmp_path, monkeypatch, hard_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links")

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    path = tmp_path / "kernel.so"
    build_job.publish(path, b"first")
    inode = path.stat().st_ino
    build_job.publish(path, b"second")
    assert (path.stat().st_ino, path.read_bytes()) == (inode, build_job.seal(b"first"))
    path.write_bytes(b"fir")
    build_job.publish(path, b"third")
    assert path.read_bytes() == build_job.seal(b"third") and list(tmp_path.iterdir()) == [path]


@pytest.fixture
def warmed_by_root():
    """Not in pytest's folder, which other users cannot enter."""
    if os.geteuid():
        pytest.skip("needs root, to become another user")
    root, umask, target = Path(tempfile.mkdtemp()), os.umask(0o022), machine.target_for(CPU)
    root.chmod(0o755)
    builds.KernelStore(root / "cache", target).load(launch_for(target))
    yield root / "cache"
    os.umask(umask)
    shutil.rmtree(root)


@contextlib.contextmanager
def as_nobody():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        os.seteuid(NOBODY)
        try:
            yield caught
        finally:
            os.seteuid(0)


def test_a_cache_that_root_warmed_serves_a_user_without_a_compiler(warmed_by_root, monkeypatch):
    monkeypatch.setattr(builds, "c_compiler", lambda: None)
    target = machine.target_for(CPU)
    with as_nobody() as caught:
        store = builds.KernelStore(warmed_by_root, target)
        store.load(launch_for(target))
    assert (store.built, caught) == (0, [])


def test_what_roots_cache_lacks_is_built_elsewhere(warmed_by_root):
    target, before = machine.target_for(CPU), inventory.entries(warmed_by_root, "kernels")
    with as_nobody() as caught:
        store = builds.KernelStore(warmed_by_root, target)
        store.load(launch_for(target, 512))
    assert store.built == 1 and inventory.entries(warmed_by_root, "kernels") == before
    assert ["cannot write" in str(warning.message) for warning in caught] == [True]


def test_an_unreadable_cache_is_named_as_the_cause(warmed_by_root):
    (warmed_by_root / "kernels").chmod(0o700)
    target = machine.target_for(CPU)
    with as_nobody() as caught:
        builds.KernelStore(warmed_by_root, target)
    assert ["chmod -R a+rX" in str(warning.message) for warning in caught] == [True]


def test_ctrl_c_while_tvm_is_imported_costs_only_that_call():
    source = """
import signal, sys, torch, torch_tvm_backend
signal.signal(signal.SIGINT, signal.default_int_handler)
imported = []

def press_ctrl_c_in_mid_import(event, arguments):
    if event == "import" and arguments[0].startswith("tvm."):
        imported.append(arguments[0])
        if len(imported) == 100:
            signal.raise_signal(signal.SIGINT)

sys.addaudithook(press_ctrl_c_in_mid_import)
function = torch.compile(lambda x: x.sin() + 1, backend="tvm", options={"strict": True, "tune": "off"})
try:
    function(torch.zeros(4))
except KeyboardInterrupt:
    print(function(torch.zeros(4)).sum().item())
"""
    assert python(source).communicate(timeout=200)[0] == "4.0\n"


def test_nvrtc_says_what_is_wrong_with_a_source():
    with pytest.raises(ToolchainError, match=r'sm_80.*"missing" is undefined'):
        nvrtc.compile_cubin('extern "C" __global__ void broken() { missing(); }', "sm_80")


def test_a_missing_nvrtc_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(ToolchainError, match="pip install"):
        nvrtc._bindings.__wrapped__()
