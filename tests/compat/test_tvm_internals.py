"""What compat/ assumes of TVM. tests/dispatch/search covers `tune_context`."""

import subprocess
import sys

import pytest

from torch_tvm_backend.compat import tvm_internals
from torch_tvm_backend.toolchain.requirements import import_tvm


def test_setting_a_stream_returns_the_previous_one():
    before = tvm_internals.set_stream(0, 1234)
    assert tvm_internals.set_stream(0, before) == 1234


def test_the_cuda_compiler_is_replaced_only_meanwhile():
    import_tvm()
    import tvm

    original = tvm.get_global_func("tvm_callback_cuda_compile")
    with tvm_internals.compiling_cuda_with(str.encode):
        assert bytes(tvm.get_global_func("tvm_callback_cuda_compile")("source")) == b"source"
    assert tvm.get_global_func("tvm_callback_cuda_compile").same_as(original)


@pytest.mark.slow
def test_intrinsics_are_registered_without_walking_the_stack_through_inspect():
    program = """
import inspect, tvm.s_tir
from torch_tvm_backend.compat.tvm_internals import register_tensor_intrinsics
inspect.getframeinfo = None
register_tensor_intrinsics()
assert tvm.s_tir.TensorIntrin.get("wmma_sync_16x16x16_f16f16f32")
assert tvm.tirx.script.parser.entry.inspect is inspect
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
