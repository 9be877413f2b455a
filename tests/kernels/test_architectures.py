"""Each GPU is offered only kernels that it can run, and all of those compile for it."""

import itertools
import re
from pathlib import Path

import emulator
import pytest
from support import slow

import torch_tvm_backend
from torch_tvm_backend.dispatch.candidates import expand, offered
from torch_tvm_backend.ir import expr as E
from torch_tvm_backend.ir.steps import Launch, Loop
from torch_tvm_backend.ir.target import Feature
from torch_tvm_backend.ir.view import allocate, channels_last
from torch_tvm_backend.kernels.codegen import nvrtc
from torch_tvm_backend.ops.attention import Attention
from torch_tvm_backend.ops.contraction import Conv, Matmul
from torch_tvm_backend.ops.sort import Sort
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
    if target.has(Feature.CP_ASYNC):
        expected.add("ampere")
    assert compiled == expected


def matmul(rows, size=512, dtype="float16"):
    weight = allocate(dtype, (1, size, size)).permute(0, 2, 1)
    return Matmul(
        allocate(dtype, (1, rows, size)), weight, Loop(allocate(dtype, (1, rows, size)), E.ACCUMULATOR), False
    )


def decoding(arch):
    """The streaming kernel and split attention, which copy between memories with more than cp.async."""
    target = emulator.small_gpu(arch, cores=40)
    query, cache = allocate("float16", (1, 2, 1, 128)), allocate("float16", (1, 2, 4096, 128))
    step = Attention(query, cache, cache, None, allocate("float16", query.shape), 0.1, False)
    for family, each in (("streaming", matmul(4)), ("split_attention", step)):
        launch = expand(each, (family, offered(each, target)[family][0]), target)[0]
        yield launch.config, emulator.cuda_source(BuildJob(launch, "kernel", target))[1]


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_no_copy_compiles_to_a_call_into_the_driver(arch):
    """The driver reserves gigabytes of stack for a kernel that makes one."""
    (config, streaming), (_, attention) = decoding(arch)
    assert config["copy"] == "bulk"
    for source in (streaming, attention):
        assert b"__cuda_syscall" not in nvrtc.compile_cubin(source, arch)


@pytest.mark.parametrize("step", [matmul(256), conv("float16"), attention("float16")[0]])
def test_the_libraries_go_before_mma_sync_only_where_they_have_tcgen05(step):
    first = {arch: next(iter(offered(step, emulator.small_gpu(arch)))) for arch in ("sm_100", "sm_120")}
    assert first["sm_100"] == "library" and first["sm_120"] in ("mma", "attention")


@pytest.mark.parametrize(
    ("feature", "archs"),
    [
        (Feature.MMA_FLOAT16, [75, 80, 86, 89, 90, 100, 120]),
        (Feature.CP_ASYNC, [80, 86, 89, 90, 100, 120]),
        (Feature.MMA_FLOAT8, [89, 90, 100, 120]),
        (Feature.TMA, [90, 100, 120]),
        (Feature.CLUSTERS, [90, 100]),
        (Feature.WGMMA, [90]),
        (Feature.TCGEN05, [100]),
    ],
)
def test_features(feature, archs):
    assert [arch for arch in emulator.SHARED_MEMORY if emulator.small_gpu(arch).has(feature)] == [
        f"sm_{n}" for n in archs
    ]


def test_only_targets_compare_compute_capabilities():
    package, comparison = Path(torch_tvm_backend.__file__).parent, re.compile(r"capability(\(\w*\))? *([<>]|[!=]=)")
    comparing = {path.name for path in package.rglob("*.py") if comparison.search(path.read_text())}
    assert comparing <= {"target.py", "machine.py"}
