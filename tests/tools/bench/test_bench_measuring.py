import copy
import logging
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list

from torch_tvm_backend.tools.bench.compiling import check_contender, compile_module
from torch_tvm_backend.tools.bench.contenders import parse_contender
from torch_tvm_backend.tools.bench.memory import MemoryMeter
from torch_tvm_backend.tools.bench.race import _collect_warnings
from torch_tvm_backend.tools.bench.timing import time_kernels
from torch_tvm_backend.tools.models import InputError

MIB = 2**20
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_contenders_take_options_from_presets_flags_and_their_own_text():
    shared = {"tune": "off", "freeze": False}
    assert parse_contender("tvm:freeze=true", shared).options == {"tune": "off", "freeze": True}
    assert parse_contender("inductor-frozen", shared).options == {"freezing": True, "triton.cudagraphs": True}
    assert parse_contender("aot_eager", shared).options == {}


@pytest.mark.parametrize("name", ["tvm-exported", "aot-inductor", "onnxruntime", "stock-tvm"])
def test_a_contender_need_not_be_a_backend_of_dynamos(name):
    check_contender(parse_contender(name))
    with pytest.raises(InputError, match=f"did you mean {name}"):
        check_contender(parse_contender(name[:-1]))


def test_a_mistyped_inductor_option_is_refused():
    check_contender(parse_contender("inductor-max-autotune"))
    with pytest.raises(InputError, match="did you mean freezing"):
        check_contender(parse_contender("inductor:frezing=true"))


@torch.no_grad()
def test_each_contender_has_a_dynamo_cache_of_its_own():
    module = nn.Sequential(nn.Linear(2, 2))
    runs = [compile_module(copy.deepcopy(module), parse_contender(name)) for name in ("aot_eager", "eager_noexcept")]
    for run in runs:
        run(torch.ones(2))
    assert [len(_debug_get_cache_entry_list(run._orig_mod.forward.__code__)) for run in runs] == [1, 1]


def test_our_warnings_are_kept_for_the_report():
    with _collect_warnings(parse_contender("tvm")) as messages:
        warnings.warn("ran in\nPyTorch", stacklevel=1)
        logging.getLogger("torch_tvm_backend.runtime").warning("no %s", "capture")
    assert sorted(messages) == ["no capture", "ran in PyTorch"]


@pytest.mark.gpu
@needs_gpu
def test_peak_memory_counts_a_cuda_graphs_pool_and_passing_buffers():
    device = torch.device("cuda", torch.cuda.current_device())
    meter = MemoryMeter(device)
    assert 32 * MIB <= meter.peak_bytes(lambda: torch.ones(8 * MIB, device=device)) < 40 * MIB
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.ones(16 * MIB, device=device)
    assert 64 * MIB <= meter.peak_bytes(graph.replay) < 80 * MIB


@pytest.mark.gpu
@needs_gpu
def test_a_first_calls_peak_counts_what_was_freed_but_nothing_earlier():
    earlier = torch.ones(32 * MIB, device="cuda")
    meter = MemoryMeter(earlier.device)
    torch.ones(8 * MIB, device="cuda")
    assert meter.peak_since_start() == 32 * MIB


@pytest.mark.gpu
@needs_gpu
def test_the_profile_sees_inside_a_cuda_graph():
    x = torch.ones(MIB, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.sin_()
    assert any("elementwise" in name for name in time_kernels(graph.replay, x.device))
