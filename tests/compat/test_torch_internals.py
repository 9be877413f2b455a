"""What compat/ assumes of PyTorch. Where the backend would quietly lose speed or a guard, these fail."""

import contextlib
import ctypes
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

from torch_tvm_backend.compat import aot_autograd, dynamo, peers, torch_internals
from torch_tvm_backend.compat.autograd_cache import autograd_key
from torch_tvm_backend.compat.tensor_layout import field_offsets


def compiled_with(observe, function, **how):
    """`observe` gets each graph and its inputs while Dynamo calls the backend, and may return the compiled graph."""
    torch.compiler.reset()
    return torch.compile(function, backend=lambda module, inputs: observe(module, inputs) or module.forward, **how)


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of PyTorch, but no GPU")
def test_the_cuda_functions_exist():
    used = set(re.findall(r"\b_cuda_\w+", Path(torch_internals.__file__).read_text()))
    missing = {name for name in used if not hasattr(torch._C, name)}
    assert used and missing <= ({"_cuda_cudaCachingAllocator_is_enabled"} if torch.__version__ < "2.14" else set())


def test_the_offsets_lead_to_a_tensors_address_and_version():
    def word(address):
        return ctypes.c_int64.from_address(address).value

    tensor = torch.nn.Parameter(torch.zeros(9, dtype=torch.float16)[5:], requires_grad=False).add_(1).add_(1).add_(1)
    items, impl, storage, data, offset, counter, version = field_offsets()
    arguments = (tensor,)
    impl = word(word(id(arguments) + items) + impl)
    assert word(word(impl + storage) + data) + 2 * word(impl + offset) == tensor.data_ptr()
    assert [ctypes.c_uint32.from_address(word(impl + counter) + version).value] == torch_internals.versions([tensor])


def test_views_share_a_storage_id_and_count_as_its_users():
    x = torch.zeros(4)
    before, view = torch_internals.use_counts(x), x.detach()[1:]
    assert torch_internals.storage_id(view) == torch_internals.storage_id(x) != torch_internals.storage_id(x.clone())
    assert torch_internals.use_counts(x)[1] > before[1]


@pytest.mark.parametrize(
    ("read", "context"),
    [
        (torch_internals.forward_mode_is_on, forward_ad.dual_level),
        (torch_internals.any_autocast_enabled, lambda: torch.autocast("cpu")),
        (torch_internals.saved_tensor_hooks_active, torch.autograd.graph.save_on_cpu),
        (torch_internals.cudnn_enabled, lambda: torch.backends.cudnn.flags(enabled=False)),
        (torch_internals.tf32_switches, lambda: torch.backends.cudnn.flags(allow_tf32=False)),
    ],
)
def test_a_reader_follows_the_public_switch(read, context):
    before = read()
    with context():
        assert read() != before


def test_the_module_inside_a_compiled_one_is_found():
    module = torch.nn.ReLU()
    assert torch_internals.uncompiled(torch.compile(module, backend="eager")) is module


def test_a_backend_sees_symbols_and_static_inputs():
    seen, x, cache = [], torch.ones(5), torch.ones(1)
    torch._dynamo.mark_static_address(cache)

    def observe(module, _):
        hints = [symbol.node.hint for symbol in dynamo.backed_symbols(module).values()]
        static = sum(bool(dynamo.static_input_type(node)) for node in module.graph.find_nodes(op="placeholder"))
        seen.append((hints, static, dynamo.shape_env() is not None))

    compiled_with(observe, lambda x, cache: x + cache, dynamic=True)(x, cache)
    assert seen == [([5], 1, True)]
    assert dynamo.tracing_context() is None


def test_a_backend_can_add_a_guard_on_forward_mode():
    compilations = []
    compiled = compiled_with(lambda *_: compilations.append(dynamo.guard_on_forward_mode()), lambda x: x + 1)
    compiled(torch.ones(2))
    with forward_ad.dual_level():
        compiled(torch.ones(2))
    assert len(compilations) == 2


@pytest.mark.parametrize("omit", [False, True])
def test_profiler_marks_are_omitted_from_one_frame(omit):
    def function(x):
        return x + 1

    compiled_with(lambda *_: dynamo.omit_profiler_marks() if omit else None, function)(torch.ones(2))
    (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(function)
    assert any("pregraph" in name for name in entry.code.co_names) != omit
    assert torch._dynamo.config.record_runtime_overhead


def test_aot_autograd_tells_of_mutations_and_passes_one_list():
    seen = []

    def compiler(graph, _):
        seen.append([info.mutates_data for info in aot_autograd.forward_metadata().input_info])
        return aot_autograd.boxed(lambda args: graph(*args))

    def observe(module, inputs):
        return aot_autograd.trace(module, inputs, dense_tangents=True, fw_compiler=compiler)

    assert compiled_with(observe, lambda x, y: x.add_(1) * y)(torch.ones(1), torch.full((1,), 3.0)).item() == 6
    assert seen == [[True, False]]
    assert not torch.compiler.is_compiling()


def test_an_output_marked_dynamic_is_traced_with_a_symbol():
    seen, x = [], torch.ones(5, 7)
    aot_autograd.mark_dynamic(x, {1})
    compiled_with(lambda module, _: seen.extend(dynamo.backed_symbols(module).values()), lambda x: x + 1)(x)
    assert [symbol.node.hint for symbol in seen] == [7]


@torch.no_grad()
def test_the_autograd_key_tells_graphs_and_shapes_apart():
    keys = []
    for function, size in [(torch.sin, 2), (torch.sin, 2), (torch.cos, 2), (torch.sin, 3)]:
        observed = compiled_with(lambda module, _: keys.append(autograd_key(module)), lambda x, f=function: f(x))
        observed(torch.ones(size))
    assert all(keys) and keys[0] == keys[1] and len(set(keys)) == 3


def test_the_peers_are_where_the_benchmark_looks():
    assert callable(peers.benchmarker.benchmark_gpu)
    assert torch._dynamo.lookup_backend("tvm") is not peers.stock_tvm_backend


@pytest.mark.parametrize("in_a_mode", [False, True])
def test_sizes_are_read_without_dynamos_helper_unless_a_mode_is_active(in_a_mode):
    def backend(module, inputs):
        dynamo.read_sizes_directly()
        return module.forward

    run = torch.compile(lambda x: x.new_ones(x.shape[0] + x.stride(0)) + x.sum(), backend=backend, dynamic=True)
    with torch.device("cpu") if in_a_mode else contextlib.nullcontext():
        run(torch.zeros(5, 9)[:, :4])
        with mock.patch("torch._dynamo.utils.call_size", side_effect=torch._dynamo.utils.call_size) as helper:
            assert run(torch.zeros(7, 11)[:, :3]).shape == (18,)
    assert helper.called == in_a_mode
