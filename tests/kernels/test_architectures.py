"""Each GPU is offered only kernels that it can run, and all of those compile for it."""

import itertools

import emulator
import pytest
from support import slow

from torch_tvm_backend.dispatch.candidates import expand, offered
from torch_tvm_backend.ir import expr as E
from torch_tvm_backend.ir.steps import Attention, Conv, Launch, Loop, Sort
from torch_tvm_backend.ir.view import allocate, channels_last
from torch_tvm_backend.kernels.codegen import nvrtc
from torch_tvm_backend.toolchain.build_job import BuildJob


def conv(dtype, inputs=64, groups=1, deformable=False):
    x, out = (allocate(dtype, (1, channels, 28, 28), channels_last(4)) for channels in (inputs, 64))
    weight = allocate(dtype, (64, inputs // groups, 3, 3), channels_last(4))
    offsets = allocate(dtype, (1, 18, 28, 28)) if deformable else None
    epilogue = Loop(out, E.apply("max", E.ACCUMULATOR, 0))
    return Conv(x, weight, epilogue, dtype == "float32", (1, 1), (1, 1), (1, 1), groups, offsets=offsets)


def softmax(dtype):
    power = E.apply("exp", E.load(allocate(dtype, (8, 512))))
    return Loop(allocate(dtype, (8, 512)), power / E.reduce("sum", power), (1,))


def sort(dtype):
    return Sort(allocate(dtype, (1, 3000)), allocate(dtype, (1, 3000)), allocate("int64", (1, 3000)), True, True)


def attention(dtype):
    query, key, value, out = (allocate(dtype, (1, 2, 100, 128)) for _ in range(4))
    decoding = Attention(query.narrow(2, 0, 1), key, value, None, out.narrow(2, 0, 1), 0.1, False)
    return [Attention(query, key, value, None, out, 0.1, True), decoding] if dtype != "float32" else []


def cases():
    """Without --slow, the oldest card gets every dtype, and so does Hopper. The others get float16."""
    for arch, dtype in itertools.product(emulator.SHARED_MEMORY, ("float16", "bfloat16", "float32")):
        yield (arch, dtype) if arch in ("sm_75", "sm_90") or dtype == "float16" else slow(arch, dtype)


@pytest.mark.parametrize(("arch", "dtype"), list(cases()))
def test_offered_kernels_compile(arch, dtype):
    target = emulator.small_gpu(arch, cores=40)
    steps = [conv(dtype), conv(dtype, inputs=3), conv(dtype, groups=64), conv(dtype, deformable=True)]
    compiled = set()
    for step in [*steps, softmax(dtype), sort(dtype), *attention(dtype)]:
        for family, configs in offered(step, target).items():
            if isinstance(step, Attention) and family in compiled:
                continue
            for launch in expand(step, (family, configs[0]), target) if family != "library" else ():
                assert isinstance(launch, Launch)
                code, source = emulator.cuda_source(BuildJob(launch, "kernel", target))
                assert code.shared_bytes <= target.shared_memory
                assert nvrtc.compile_cubin(source, arch).startswith(b"\x7fELF")
                compiled.add(family)
    expected = {"direct", "reduce", "sort"} | ({"spare_attention"} if dtype != "float32" else set())
    if arch != "sm_75" or dtype == "float16":
        expected |= {"mma", "stem"} if dtype == "float32" else {"mma", "stem", "attention", "split_attention"}
    if arch == "sm_90":
        expected |= {"hopper"} if dtype == "float32" else {"hopper", "hopper_deform", "hopper_attention"}
    if target.capability >= 80:
        expected.add("ampere")
    assert compiled == expected
