"""Where AOTAutograd has to run again, a later process still loads the programs, by their ATen graphs."""

import copy
import functools
from unittest import mock

import pytest
import torch
from saved_graphs import empty_cache, started, work_done  # noqa: F401
from support import slow
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_tvm_backend import compiler
from torch_tvm_backend.errors import CompileError
from torch_tvm_backend.frontend import specialize
from torch_tvm_backend.frontend.graph_cache import programs
from torch_tvm_backend.frontend.graph_cache.aten_keys import program_key
from torch_tvm_backend.ir.size import symbol
from torch_tvm_backend.lowering import nodes
from torch_tvm_backend.options import parse_options

pytestmark = pytest.mark.usefixtures("without_tf32")


def step(run, *args, weights=(), retain=False):
    torch.manual_seed(1)
    with torch.enable_grad():
        result = run(*args)
        leaves = [x for x in (*args, *weights) if x.requires_grad]
        tangent = torch.linspace(-1, 1, result.numel(), device=result.device).view(result.shape).to(result.dtype)
        grads = [torch.autograd.grad(result, leaves, tangent, retain_graph=retain) for _ in range(1 + retain)]
    return result, grads


def compilations(function, *args, retain=False, dynamic=False, **options):
    """In a training step after a restart, whose results must be eager's."""
    with work_done() as counts:
        ours = step(started(function, dynamic, **options), *args, retain=retain)
    assert_close(ours, step(function, *args, retain=retain), rtol=1e-4, atol=1e-4)
    return counts()[1]


def leaf(*shape, device="cpu"):
    return torch.randn(shape, device=device, requires_grad=True)


@pytest.mark.parametrize("autocast", [False, slow(True)])
def test_a_training_step_starts_warm(device, autocast):
    layers = nn.Conv2d(4, 8, 1, bias=False), nn.BatchNorm2d(8), nn.Tanh(), nn.Dropout(0.3)
    theirs, x = nn.Sequential(*layers).to(device), torch.randn(4, 4, 16, 16, device=device)
    cold, ours = copy.deepcopy(theirs), copy.deepcopy(theirs)
    mixed = torch.autocast(device, torch.bfloat16, enabled=autocast)
    first = step(mixed(started(cold)), x, weights=cold.parameters())
    run, close = mixed(started(ours, cache_only=True)), 0.2 if autocast else 1e-3
    with work_done() as counts, mock.patch.object(programs, "program_of", wraps=programs.program_of) as loaded:
        for _ in range(4):  # on a GPU, the later steps replay CUDA graphs
            got, want = step(run, x, weights=ours.parameters()), step(mixed(theirs), x, weights=theirs.parameters())
            assert_close(got, want, rtol=close, atol=close)
            assert_close(got, first, rtol=close / 10, atol=close / 10)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=close / 10, atol=close / 10)
    assert counts() == (1, 0) and [call.kwargs["training"] for call in loaded.call_args_list] == [True, True]


def test_a_program_that_overwrites_saved_tensors_never_serves_a_retained_graph(device):
    def function(x, y):
        return (x @ y).sin() @ y

    x, y = leaf(2**15, 8, device=device), torch.randn(8, 8, device=device)
    assert [compilations(function, x, y, retain=retain) for retain in (False, True, False, True)] == [2, 1, 0, 0]


def test_a_backward_program_serves_only_its_own_strides():
    def function(x):
        return x.exp() * x

    def transposed(x):
        return x.t().contiguous().t() if x.dim() == 2 else x

    x = leaf(6, 6)
    for pack, expected in [(torch.clone, 2), (transposed, 1), (transposed, 0), (torch.clone, 0)]:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            assert compilations(function, x) == expected


def test_literals_are_part_of_the_key(device):
    def scaled(values):
        return lambda x: x * torch.tensor(values, device=device)

    x = leaf(3, device=device)
    assert [compilations(scaled([1.0, 2.0, last]), x) for last in (3.0, 3.0, 4.0)] == [2, 0, 2]


def test_a_range_of_a_training_step_starts_warm(device):
    def function(x):
        return x.sin() * x.shape[0]

    counts = [compilations(function, leaf(size, device=device), dynamic=True) for size in (9, 20, 40)]
    assert counts == [2, 0, 2]


def test_cache_only_and_deterministic_algorithms(request):
    x = leaf(5)
    with pytest.raises(CompileError, match="cache_only"):
        compilations(torch.cos, x, cache_only=True)
    assert [compilations(torch.cos, x, cache_only=only) for only in (False, True)] == [2, 0]
    request.addfinalizer(functools.partial(torch.use_deterministic_algorithms, False))
    torch.use_deterministic_algorithms(True)
    assert [compilations(torch.cos, x) for _ in range(2)] == [2, 2]


@pytest.mark.slow
def test_dropout_and_checkpoints_are_part_of_the_key(device):
    def model(p, recomputes):
        def layer(x):
            return F.dropout((x @ x).sin(), p).cos()

        return functools.partial(checkpoint, layer, use_reentrant=False) if recomputes else layer

    x = leaf(32, 32, device=device)
    cases = [(0.25, False), (0.25, False), (0.5, False), (0.0, False), (0.0, True), (0.0, True)]
    assert [compilations(model(*case), x) for case in cases] == [2, 0, 2, 2, 2, 0]
    assert compilations(model(0.25, True), x) == 2


@pytest.mark.slow
def test_attention_with_dropout_gives_the_same_after_a_warm_start(device):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.2, is_causal=True)

    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    args = [torch.randn(2, 2, 128, 64, device=device, dtype=dtype, requires_grad=True) for _ in range(3)]
    cold, run = step(started(function), *args), started(function)
    with work_done() as counts:
        for _ in range(3):
            assert_close(step(run, *args), cold, rtol=2e-2, atol=2e-2)
    assert counts() == (1, 0)


@pytest.mark.parametrize("freeze", [True, slow(False)])
def test_torchaos_weights_start_warm(device, freeze):
    ao = pytest.importorskip("torchao.quantization")

    def compiled(config):
        model, x = nn.Linear(64, 32, device=device), torch.randn(32, 64, device=device)
        ao.quantize_(model, config)
        run = started(model, freeze=freeze)
        with work_done() as counts:
            for _ in range(3):
                assert_close(run(x), model(x), rtol=2e-2, atol=2e-2)
        return counts()[1]

    weights, both = ao.Int8WeightOnlyConfig, ao.Int8DynamicActivationInt8WeightConfig
    assert [compiled(config()) for config in (weights, weights, both, both)] == [1, 0, 1, 0]


def test_a_saved_range_is_loaded_without_a_wide_plan(device, in_background, monkeypatch):
    def function(x):
        return x.sum(0).sin(), x[1:]  # a view of an input needs AOTAutograd's wrapper

    monkeypatch.setattr(specialize, "_WIDE_ON", (device,))
    monkeypatch.setattr("torch_tvm_backend.frontend.ranges._LAUNCH_BOUND_BYTES", 0)
    x, compiled = torch.randn(20, device=device), []
    for _ in range(2):
        with work_done() as counts, torch.inference_mode():  # which the background thread is not in
            assert_close(started(function, True)(x), function(x))
            compiled.append(len(in_background.jobs))
            in_background.wait()
        compiled.append(counts()[1])
    assert compiled[1:] == [2, 0, 0]


def test_observers_see_the_compiler_run():
    x = leaf(5)
    compilations(torch.sin, x)
    with compiler.observe() as seen:
        compilations(torch.sin, x)
    assert len(seen) == 2


def times(number):
    return lambda x, y: x * number + y


def graph(function=None, *args, mode="fake"):
    return make_fx(function or times(2.0), tracing_mode=mode)(*(args or (torch.ones(4, 4), torch.ones(4, 4))))


def key(module, weights=(), **options):
    return program_key(module, torch.device("cpu"), parse_options(options), weights)


def marked(name, value):
    module = graph()
    next(iter(module.graph.nodes)).meta[name] = value
    return module


def in_range(top):
    module = graph(mode="symbolic")
    module.meta[nodes.SIZES] = {next(iter(module.graph.nodes)).meta["val"].shape[0].node.expr: symbol(0, 2, top)}
    return module


def test_each_near_miss_has_a_key_of_its_own():
    x, y, memory = torch.ones(4, 4), torch.ones(4, 4), torch.ones(20)
    numbers = 2, 2.0000000000000004, 0.0, -0.0, True, 1, float("nan"), -float("nan")
    inputs = x.t(), x.double(), x[:1], memory[4:].view(4, 4), torch._neg_view(x), y.view(4, 4)
    names = [value for name, value in vars(nodes).items() if name.isupper() and name != "MARK_PREFIX"]
    assert names and all(name.startswith(nodes.MARK_PREFIX) for name in names)
    modules = [
        graph(),
        graph(lambda x, y: y * 2.0 + x),
        *(graph(times(number)) for number in numbers),
        *(graph(times(2.0), each, y) for each in inputs),
        *(marked(name, True) for name in names),
        *(marked(nodes.GIVEN_STRIDES, strides) for strides in [(1, 4), (8, 1)]),
        marked("original_aten", torch.ops.aten._foreach_add.List),
        *map(in_range, (8, 32)),
    ]
    keys = [*map(key, modules), key(graph(), [0]), key(graph(), freeze=True), key(graph(), precision="bf16")]
    for switch in (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=True),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
        torch.compiler.config.patch(cache_key_tag="other"),
    ):
        with switch:
            keys.append(key(modules[0]))
    assert None not in keys and len(set(keys)) == len(keys)
    assert key(graph(), cache_only=True, strict=True) == keys[0]


@torch.library.custom_op("saved_programs::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def test_what_no_key_covers_is_not_saved():
    table, x = torch.ones(4), torch.ones(4)
    assert key(graph(lambda x: x.sin(), x, mode="real"))
    assert key(graph(lambda x: x + table, x, mode="real")) is None  # its owner may change it
    assert key(graph(lambda x: twice(x), x, mode="real")) is None
    assert key(marked("val", x.to_sparse())) is None
    assert key(graph(), verify=True) is None and key(graph(), pipeline=lambda module: module) is None
