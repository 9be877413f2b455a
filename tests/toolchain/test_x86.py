"""An exported model must refuse a CPU that lacks any instruction which its kernels may hold."""

import ctypes
import platform

import pytest
import torch
import tvm

from torch_tvm_backend.kernels.codegen.compile import link
from torch_tvm_backend.toolchain.machine import target_for
from torch_tvm_backend.toolchain.x86 import X86_LEVELS, feature_test

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
HOST = {name[1:]: name[0] == "+" for name in target_for(torch.device("cpu")).features}


def instruction_sets(cpu):
    """LLVM's list has hints for tuning too, which no host reports."""
    features = tvm.target.codegen.llvm_get_cpu_features(tvm.target.Target({"kind": "llvm", "mcpu": cpu}))
    return set(map(str, features)) & HOST.keys()


@pytest.mark.parametrize(("level", "features"), X86_LEVELS.values())
def test_a_level_lists_all_that_llvm_may_use(level, features):
    implied = {"crc32", "evex512"}  # parts of SSE4.2 and AVX-512F
    assert set(features) == instruction_sets(level) - instruction_sets("x86-64") - implied


def test_the_c_tests_agree_with_llvm(tmp_path):
    features = [*X86_LEVELS[64][1], "xop"]
    source = tmp_path / "tests.c"
    source.write_text("".join(f"int has_{n}(void) {{ return {feature_test(f)}; }}\n" for n, f in enumerate(features)))
    link(str(tmp_path / "tests.so"), [str(source)], "-O2")
    library = ctypes.CDLL(str(tmp_path / "tests.so"))
    assert {f: bool(getattr(library, f"has_{n}")()) for n, f in enumerate(features)} == {f: HOST[f] for f in features}
