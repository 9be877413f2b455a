"""What export and `torch.compile` make of the calls that no rule takes, held to eager."""

import math
import operator
import random
from collections import defaultdict

import pytest
import torch
import torchvision  # noqa: F401
from aten_calls import AtenCall, all_infos, as_graph, record
from judging import as_decomposed, as_exported, check_calls
from support import slow_after
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from torch_tvm_backend.compat.decompositions import is_composite, pytorch_decomposition
from torch_tvm_backend.ir.size import symbol
from torch_tvm_backend.lowering import RULES, SIZES, Settings
from torch_tvm_backend.lowering.registry import DECOMPOSITIONS, PLAIN_RULES
from torch_tvm_backend.lowering.standalone import lower_standalone
from torch_tvm_backend.passes.memory.weights import is_weight_step, mark_static

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore")

# OpInfo's name, and the op that its samples reach.
_OPS = {
    "nn.functional.nll_loss": "nll_loss_forward.default",
    "nn.functional.unfold": "im2col.default",
    "nn.functional.pixel_unshuffle": "pixel_unshuffle.default",
    "nn.functional.adaptive_avg_pool3d": "_adaptive_avg_pool3d.default",
    "nn.functional.adaptive_max_pool2d": "adaptive_max_pool2d.default",
    "nn.functional.adaptive_avg_pool2d": "_adaptive_avg_pool2d.default",
    "nn.functional.adaptive_max_pool3d": "adaptive_max_pool3d.default",
    "nn.functional.bilinear": "_trilinear.default",
    "nn.functional.binary_cross_entropy": "binary_cross_entropy.default",
    "nn.functional.channel_shuffle": "channel_shuffle.default",
    "nn.functional.grid_sample": "grid_sampler_2d.default",
    "nn.functional.huber_loss": "huber_loss.default",
    "nn.functional.interpolate": "upsample_bicubic2d.default",
    "nn.functional.logsigmoid": "log_sigmoid_forward.default",
    "nn.functional.max_unpool2d": "max_unpool2d.default",
    "cdist": "_cdist_forward.default",
    "copysign": "copysign.Tensor",
    "floor_divide": "floor_divide.default",
    "searchsorted": "searchsorted.Tensor",
    "std_mean": "std_mean.correction",
    **{name: f"{name}.default" for name in ("aminmax", "cumprod", "diag_embed", "fmax", "fmin", "hypot", "logaddexp")},
    **{name: f"{name}.default" for name in ("masked_scatter", "nansum", "renorm", "rot90", "signbit", "unfold_copy")},
}


def assert_exported(calls):
    for call in calls:
        faults, ours = check_calls([call], "cpu", run=as_exported)
        assert not faults and ours, faults or f"{call} needs PyTorch"


@pytest.mark.parametrize("name", slow_after(4, _OPS))
def test_opinfo_samples(name):
    infos, ops = [info for info in all_infos() if info.name == name], {f"aten.{_OPS[name]}"}
    calls = [call for info in infos for call in record(info, torch.float32, "cpu", 30, ops)]
    calls = [call for call in calls if all(x.numel() for x in call.tensors)]
    assert calls
    assert_exported(random.Random(0).sample(calls, min(len(calls), 4)))


class _WithoutRule:
    def __contains__(self, name):
        op = operator.attrgetter(name)(torch.ops)
        is_plain = not (op._schema.is_mutable or op.is_view or torch.Tag.nondeterministic_seeded in op.tags)
        return is_plain and name not in RULES and not is_composite(op) and bool(pytorch_decomposition(op))


def _with_edges(x):
    if not x.is_floating_point() or 0 in x.stride():
        return x
    edges = torch.tensor([-math.inf, -1e30, -200, -1, -0.0, 0, 1e-30, 1, 200, 1e30, math.inf, math.nan])
    return x.clone().copy_(x.where(torch.rand(x.shape) > 0.3, edges[torch.randint(len(edges), x.shape)]))


@pytest.mark.slow
def test_each_decomposition_that_races_is_like_eager_on_nan_and_infinity_too():
    by_op, faults, raced = defaultdict(list), [], set()
    infos = (info for info in all_infos() if not info.name.startswith(("jiterator", "linalg", "fft", "torch.ops")))
    for call in (call for info in infos for call in record(info, torch.float32, "cpu", 8, _WithoutRule())):
        if call.tensors and all(x.numel() for x in call.tensors):
            by_op[call.op].append(call)
    for call in (call for calls in by_op.values() for call in sorted(calls, key=lambda c: -c.tensors[0].numel())[:4]):
        found, ours = check_calls([call], "cpu", run=as_decomposed)
        if ours:
            may_repeat = "max_unpool" in str(call.op)  # its indices, which is harmless only while their values agree
            edges = tree_map_only(torch.Tensor, _with_edges, (call.args, call.kwargs))
            spoiled = call if may_repeat else AtenCall(call.op, *edges)
            faults += found + check_calls([spoiled], "cpu", run=as_decomposed)[0]
            raced |= set(ours)
    assert not faults and len(raced) > 50


def _pools():
    """Over ties, NaN and a window of nothing but -inf."""
    x, volume = torch.randn(2, 3, 23, 25).round(), torch.randn(1, 2, 7, 8, 9).bfloat16()
    odd, regions = x.clone(), torch.tensor([[1, 3.3, 2.1, 30.5, 17], [0, -9.2, 8, 60, 70.1], [1, 5, 5, 5.2, 5.1]])
    odd[0, 0, :14, :14], odd[1, 1, 2:4, 2:4] = -math.inf, math.nan
    return [
        (aten.max_pool2d_with_indices.default, odd, [13, 9], [3, 2], [6, 1], [1, 2], True),
        (aten.max_pool2d.default, x.long(), [2, 3]),
        (aten.max_pool3d.default, volume, [5], [1], [2]),
        (aten.max_pool3d_with_indices.default, volume, [5, 4, 6], [2], [1]),
        (aten.adaptive_max_pool2d.default, odd, [6, 30]),
        (aten._adaptive_avg_pool2d.default, odd, [3, 6]),
        (aten.avg_pool2d.default, x, [10, 11], [3, 4], [4, 2], True, True),
        (aten.avg_pool2d.default, x, [10, 11], [3, 4], [4, 2], True, False),
        (aten.avg_pool3d.default, volume.float(), [5, 5, 5], [], [2], False, True, 7),
        (aten._upsample_bilinear2d_aa.default, x, [5, 40], False),
        (aten._upsample_bicubic2d_aa.default, x, [31, 4], True),
        *((torch.ops.torchvision.roi_align.default, x, regions, 0.5, 3, 4, n, n == 2) for n in (2, 3)),
    ]


def _integers():
    x, y = torch.randint(-50, 50, (2, 40))
    x[0], y[0], y = torch.iinfo(torch.int64).min + 1, -1, y.masked_fill_(y == 0, 3)
    ops = aten.floor_divide.default, aten.remainder.Tensor, aten.fmod.Tensor
    return [
        *(
            (op.default, torch.tensor([True, flag]))
            for op in (aten._is_all_true, aten._is_any_true)
            for flag in (False, True)
        ),
        *((op, x.to(dtype), y.to(dtype)) for op in ops for dtype in (torch.int64, torch.uint8)),
        *((op, x, -1) for op in (aten.remainder.Scalar, aten.fmod.Scalar)),
        (aten.div.Tensor_mode, x, y, {"rounding_mode": "trunc"}),
        (aten.div.Scalar_mode, x, -1, {"rounding_mode": "floor"}),
        (aten.sign.default, x),
        (aten.sgn.default, x),
        (aten.mm.default, y.view(5, 8), y.view(8, 5)),
        (aten.bmm.default, y.view(2, 5, 4).int(), y.view(2, 4, 5).int()),
    ]


def _others():
    x, index = torch.randn(6, 7), torch.randint(6, (9, 7))
    edges = torch.tensor([-math.inf, -1e30, -1, -0.0, 0, 2, 1e30, math.inf, math.nan])
    source, with_nan = torch.randn(9, 7), x.index_put((torch.tensor([1]), torch.tensor([3])), edges[-1])
    return [
        *((op, edges[:, None], edges) for op in (aten.fmax.default, aten.fmin.default, aten.hypot.default)),
        *((aten.searchsorted.Tensor, edges[:-1], edges, {"right": right}) for right in (False, True)),
        (aten.signbit.default, edges),
        (aten.kthvalue.default, x, 2, 0, True),
        (aten.median.dim, with_nan, 1),
        (aten.median.default, x),
        (aten.as_strided.default, x.T, [3, 4], [7, 2], 5),
        (aten.index_put.default, x.half(), [index[:, 0]], source.half(), True),
        (aten.index_add.default, x.bfloat16(), 0, index[:, 0], source.bfloat16()),
        (aten.scatter_add.default, x.to(torch.int8), 0, index, index.to(torch.int8)),
        (aten.scatter_reduce.two, x, 0, index, source, "sum"),
        (aten.scatter_reduce.two, x, 0, index, source, "mean", {"include_self": False}),
        (aten.split_with_sizes.default, x, [2, 0, 4]),
    ]


def _calls(make):
    given = ((op, args) if isinstance(args[-1], dict) else (op, [*args, {}]) for op, *args in make())
    return [AtenCall(op, tuple(args[:-1]), args[-1]) for op, args in given]


@pytest.mark.parametrize("make", [_pools, _integers, _others])
def test_our_own_forms(make):
    assert_exported(_calls(make))


@pytest.mark.parametrize("seed", slow_after(1, range(30)))
def test_random_windows(seed):
    rng, x = random.Random(seed), torch.randn(1, 2, 26, 29).round()
    size = [rng.randint(9, 12), rng.randint(10, 13)]
    window = size, [rng.randint(1, 14) for _ in size], [rng.randint(0, n // 2) for n in size]
    ceil_mode, counts_padding, dilation = seed % 3 != 2, rng.random() < 0.5, [rng.randint(1, 2)]
    assert_exported([AtenCall(aten.max_pool2d_with_indices.default, (x, *window, dilation, ceil_mode), {})])
    assert_exported([AtenCall(aten.avg_pool2d.default, (x, *window, ceil_mode, counts_padding), {})])


def test_each_of_our_forms_is_tested():
    tested = {str(call.op) for make in (_pools, _integers, _others) for call in _calls(make)}
    tested |= {f"aten.{op}" for op in _OPS.values()}
    elsewhere = {"prims.signbit.default", "aten._embedding_bag.default", "aten._embedding_bag_forward_only.default"}
    elsewhere |= {"torch_tvm.survivors.default"}
    assert {*DECOMPOSITIONS, *PLAIN_RULES} - tested == elsewhere  # by copysign, and in tests/exporting


def test_what_has_no_form_stays_one_call():
    x, index = torch.rand(4, 5), torch.randint(4, (4, 5))
    for call in (
        AtenCall(aten.mvlgamma.default, (x + 3, 2), {}),  # its decomposition ends in lgamma
        AtenCall(aten.scatter_reduce.two, (x, 0, index, x, "prod"), {}),
    ):
        faults, ours = check_calls([call], "cpu", run=as_exported)
        assert not faults and not ours


def test_constants_on_the_host_move_to_the_device_once():
    x = torch.empty(4, 5, device="meta")
    calls = [AtenCall(aten.index.Tensor, (x, [torch.tensor([2, 0])]), {})]
    calls += [AtenCall(aten.mul.Tensor, (x.clone(), torch.tensor(2.5, dtype=torch.float64)), {})]
    graph = lower_standalone(as_graph(calls)[0], Settings(x.device), [1, 3])
    mark_static(graph)
    assert [step.name for step in graph.steps if is_weight_step(step)] == ["to", "to"]
    assert [type(step).__name__ for step in graph.steps if not is_weight_step(step)] == ["Loop", "Loop"]


def test_a_decompositions_guards_must_hold_all_over_each_range(monkeypatch):
    monkeypatch.setitem(DECOMPOSITIONS, "aten.lgamma.default", lambda x: x + 1 if x.shape[0] > 8 else x - 1)
    module = make_fx(lambda x: [x.lgamma()], tracing_mode="symbolic")(torch.randn(12))
    side = module.graph.find_nodes(op="placeholder")[0].meta["val"].shape[0].node.expr

    def reasons(low):
        module.meta[SIZES] = {side: symbol(0, low, 16)}
        steps = lower_standalone(module, Settings(torch.device("cpu")), []).steps
        return [step.fallback_reason for step in steps if getattr(step, "fallback_reason", "")]

    assert reasons(9) == []
    assert reasons(2) == ["its decomposition holds only for some of the sizes"]
