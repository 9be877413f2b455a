"""A later process loads an inference graph from the cache. Resetting Dynamo stands in for a new process here."""

import functools
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from saved_graphs import empty_cache, started, work_done  # noqa: F401
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from torch_tvm_backend import compiler
from torch_tvm_backend.cache import inventory
from torch_tvm_backend.errors import CompileError, FallbackWarning
from torch_tvm_backend.frontend.graph_cache import archive
from torch_tvm_backend.toolchain.built import BuiltKernels


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(8, 4), nn.Buffer(torch.zeros(4))

    def forward(self, x):
        self.calls.add_(1)
        return (self.linear(x) + self.calls).tanh()


def test_a_warm_start_neither_traces_nor_compiles(device):
    x = torch.randn(3, 8, device=device)
    started(Counting().to(device), freeze=True)(x)
    ours, theirs = Counting().to(device), Counting().to(device)
    theirs.load_state_dict(ours.state_dict())
    run, version = started(ours, freeze=True), ours.calls._version
    with work_done() as counts:
        for _ in range(3):
            assert_close(run(x), theirs(x))
    assert counts() == (0, 0) and ours.calls._version == version + 3


def test_what_differs_is_compiled_again(cache):
    def compilations(function, x, **options):
        with work_done() as counts:
            assert_close(started(function, **options)(x), function(x))
        return counts()[1]

    x = torch.randn(4, 4)
    assert [compilations(lambda x: x * 3, x) for _ in range(2)] == [1, 0]
    assert compilations(lambda x: x * 3.001, x) == compilations(lambda x: x * 3, x.t()) == 1
    assert compilations(lambda x: x * 3, x, freeze=True) == 1
    for record in inventory.entries(cache, "records"):  # as after a warm-up that found a better kernel
        record.path.write_bytes(record.path.read_bytes() + b"\n")
    assert [compilations(lambda x: x * 3, x) for _ in range(2)] == [1, 0]
    for pattern in ("*.graph", "tvm_cpu_loop*.so"):
        for path in (cache / "kernels").glob(pattern):
            damaged = path.read_bytes()[:-9]
            path.unlink()
            path.write_bytes(damaged)
        with mock.patch.object(archive, "built_kernels", BuiltKernels):  # which has loaded none
            assert compilations(lambda x: x * 3, x) == 1


def test_requires_grad_is_part_of_the_key():
    def function(x):
        with torch.enable_grad():
            return x.sin() * 2

    for wanted in (False, True):
        assert started(function)(torch.randn(4, requires_grad=wanted)).requires_grad == wanted


def test_a_region_of_autocast_is_saved_with_its_dtype(request):
    def function(x):
        with torch.autocast("cpu"):
            return x @ x

    x = torch.randn(8, 8)
    request.addfinalizer(functools.partial(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu")))
    for dtype, traces in [(torch.bfloat16, 1), (torch.float16, 1), (torch.bfloat16, 0)]:
        torch.set_autocast_dtype("cpu", dtype)
        with work_done() as counts:
            assert_close(started(function)(x), function(x), rtol=2e-2, atol=2e-2)
        assert counts()[0] == traces


def test_inference_under_autocast_neither_traces_nor_compiles(device):
    def function(x):
        with torch.autocast(device, enabled=False):
            exact = torch.addbmm(x, x[None], x[None])  # a call into PyTorch, which autocast would round
        return x @ x, exact

    x, cases = torch.randn(8, 8, device=device), [torch.bfloat16, torch.float16, None]
    for dtype, work in [*((each, (1, 1)) for each in cases), *((each, (0, 0)) for each in cases)]:
        with work_done() as counts, torch.autocast(device, dtype, enabled=dtype is not None):
            run = started(function)
            for _ in range(3):
                (product, exact), want = run(x), function(x)
                assert_close(product, want[0], rtol=2e-2, atol=2e-2)
                assert_close(exact, want[1])
        assert counts() == work


@pytest.mark.parametrize("region", [torch.inference_mode, functools.partial(sdpa_kernel, SDPBackend.MATH)])
def test_pytorchs_own_contexts_are_saved(region):
    def function(x):
        with region():
            return x.sin() + 1

    x = torch.randn(8)
    started(function)(x)
    with work_done() as counts:
        assert_close(started(function)(x), function(x))
    assert counts() == (0, 0)


def as_autograd_function(body):
    class Activation(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return body(x)

    torch.compiler.allow_in_graph(Activation)
    return lambda x: Activation.apply(x)


def behind_a_decorator_of_pytorchs(body):
    return torch.compiler.allow_in_graph(torch.no_grad()(lambda x: body(x)))


def under_a_name_of_pytorchs(body):
    return torch.compiler.allow_in_graph(functools.wraps(nn.functional.softsign)(lambda x: body(x)))


@pytest.mark.parametrize("hide", [as_autograd_function, behind_a_decorator_of_pytorchs, under_a_name_of_pytorchs])
def test_a_function_that_dynamo_does_not_look_into_is_traced_again(hide):
    x = torch.randn(8)
    for body in (torch.sin, torch.cos):
        hidden = hide(body)
        assert_close(started(lambda x, hidden=hidden: hidden(x) + 1)(x), body(x) + 1)
        with work_done() as counts:
            started(lambda x, hidden=hidden: hidden(x) + 1)(x)
        assert counts() == (1, 0)


def test_a_dynamic_graph_starts_warm_and_can_compile_another_range(device):
    def function(x, weight):
        return nn.functional.layer_norm(x * weight, x.shape[-1:], eps=epsilon).flatten()

    weight, epsilon = torch.randn(1, device=device), 0.01  # a float that makes Dynamo start again
    started(function, True)(torch.randn(3, 9, device=device), weight)
    run = started(function, True)
    with work_done() as counts:
        for x in (torch.randn(shape, device=device) for shape in [(3, 9), (5, 17), (8, 32)]):
            assert_close(run(x, weight), function(x, weight))
        assert counts() == (0, 0)
        for x in (torch.randn(shape, device=device) for shape in [(3, 40), (5, 100)]):
            assert_close(run(x, weight), function(x, weight))
        assert counts() == (0, 1)
        assert_close(started(function, True)(x, weight), function(x, weight))
        assert counts() == (0, 1)


def test_guards_that_tracing_added_hold_after_a_warm_start():
    def function(x, y):
        return torch.ops.aten.conv1d(x[None], y[None])[0] + x.reshape(-1)[:1].sum()

    def guards(run):
        for length in (9, 12):
            args = torch.randn(2, length), torch.randn(2, 3)
            assert_close(run(*args), function(*args))
        (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)
        return {line.split("#")[0].strip(" |+-") for line in str(entry.guard_manager).splitlines() if ".size()" in line}

    cold = guards(started(function, True))
    with work_done() as counts:
        assert guards(started(function, True)) >= cold
    assert cold and counts()[0] == 0


def test_cache_only_builds_and_times_nothing(cache, request):
    def function(x):
        return (x @ x).relu()

    x = torch.randn(8, 8)
    with pytest.raises(CompileError, match=r"cache_only=True.*lacks a kernel for matmul.*torch-tvm warmup"):
        started(function, cache_only=True)(x)
    with pytest.warns(FallbackWarning, match="cache_only"), mock.patch("torch_tvm_backend.errors._warned", set()):
        assert_close(started(function, cache_only=True, strict=False)(x), function(x))
    assert not inventory.entries(cache, "kernels")
    started(function, tune="quick")(x)
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(threads + 1)
    with mock.patch("torch_tvm_backend.dispatch.timing.Timer.__call__", None), compiler.observe() as seen:
        for options in ({"cache_only": True}, {"tune": "quick"}):
            assert_close(started(function, **options)(x), function(x))
    assert [choice.reason for each in seen for choice in each.choices] == ["record"] * 2


def sine_of_square(x):
    return (x * x).sin()


def test_another_process_runs_on_cache_artifacts_and_on_aot_compile(tmp_path):
    torch.compiler._cache.CacheArtifactManager.clear()
    x = torch.randn(5, 3)
    started(sine_of_square, cache_only=False)(x)
    (tmp_path / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
    with torch._dynamo.config.patch(enable_aot_compile=True):
        ahead = torch.compile(lambda x: x.cos() + 2, backend="tvm", fullgraph=True).aot_compile(((x,), {}))
        assert_close(ahead(x), x.cos() + 2)
        ahead.save_compiled_function(str(tmp_path / "function"))
    program = f"""
import torch, torch_tvm_backend
from torch._dynamo.utils import counters
torch.set_grad_enabled(False)
torch.compiler.load_cache_artifacts(open({str(tmp_path / "artifacts")!r}, "rb").read())
x, options = torch.randn(5, 3), {{"strict": True, "tune": "off", "cache_only": True}}
run = torch.compile(lambda x: (x * x).sin(), backend="tvm", dynamic=False, options=options)
torch.testing.assert_close(run(x), (x * x).sin())
ahead = torch.compiler.load_compiled_function(open({str(tmp_path / "function")!r}, "rb"))
torch.testing.assert_close(ahead(x), x.cos() + 2)
assert not counters["aot_autograd"]
"""
    environment = {**os.environ, "TORCH_TVM_CACHE_DIR": str(tmp_path / "empty")}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
