"""The ATen calls that PyTorch's OpInfo samples make, forwards and backwards, and many of them run as one graph."""

import contextlib
import operator
import random
from dataclasses import dataclass
from unittest import mock

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tvm_backend.ir.view import ITEM_SIZES
from torch_tvm_backend.lowering import RULES
from torch_tvm_backend.runtime.frame import flat

DTYPES = [getattr(torch, name) for name in ITEM_SIZES if "float8" not in name]  # OpInfo has few for float8
_LARGEST = 20_000  # elements


@dataclass
class AtenCall:
    op: object
    args: tuple
    kwargs: dict

    @property
    def tensors(self):
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, torch.Tensor)]

    def __repr__(self):
        shown = tree_map_only(torch.Tensor, lambda t: f"{t.dtype}{list(t.shape)}{t.stride()}", (self.args, self.kwargs))
        return f"{self.op}{shown}".replace("'", "").replace("torch.", "")

    @property
    def is_attention(self):
        return "scaled_dot_product" in str(self.op)

    @property
    def named(self):
        names = (argument.name for argument in self.op._schema.arguments)
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def eager(self, convert=lambda tensor: tensor):
        args, kwargs = tree_map_only(torch.Tensor, convert, (self.args, self.kwargs))
        return self.op(*args, **kwargs)


def _snapshot(tensor):
    tensor = tensor.detach()
    return flat(tensor).clone().as_strided(tensor.shape, tensor.stride()) if tensor.numel() else tensor


def _is_plain(tensor):
    ordinary = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return ordinary and tensor.dtype in DTYPES and tensor.numel() <= _LARGEST and not tensor._is_zerotensor()


class _Recorder(TorchDispatchMode):
    def __init__(self, calls, ops):
        super().__init__()
        self.calls, self.ops = calls, ops

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        call = AtenCall(op, args, kwargs or {})
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if call.is_attention:  # its other results are for the backward pass, and dropout is random
            results = results[:1]
        wanted = (
            str(op) in self.ops and not call.named.get("dropout_p") and op is not torch.ops.aten.native_dropout.default
        )
        if wanted and all(map(_is_plain, call.tensors + results)) and repr(call) not in self.calls:
            self.calls[repr(call)] = AtenCall(op, *tree_map_only(torch.Tensor, _snapshot, (args, call.kwargs)))
        return result


def _run_sample(info, sample, backward):
    results = [r for r in tree_leaves(info(sample.input, *sample.args, **sample.kwargs)) if isinstance(r, torch.Tensor)]
    results = [result for result in results if result.requires_grad]
    if backward and results:
        torch.autograd.backward(results, [torch.randn_like(result) for result in results])


def all_infos():
    with mock.patch("torch.backends.disable_global_flags"):  # the import would freeze them for all later tests
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def relevant_infos():
    """The OpInfos named after an op that has a rule, and those of torch.nn.functional, which reach many of them."""
    names = {name.split(".")[1].strip("_") for name in RULES}
    names |= {"to", "__getitem__", "__rsub__", "__rpow__", "linalg.vector_norm", "matmul", "reshape", "contiguous"}
    return [
        info
        for info in all_infos()
        if info.name.strip("_") in names
        or info.name in names
        or (info.name.startswith("nn.functional.") and not info.name.endswith("_loss"))
    ]


@contextlib.contextmanager
def _without_stack_walks():
    """For each sample, OpInfo searches the stack for a unittest case, which takes longer than the sample."""
    with (
        mock.patch("torch.testing._internal.common_utils.extract_test_fn", lambda: None),
        mock.patch("torch.testing._internal.opinfo.core.extract_test_fn", lambda: None, create=True),
    ):
        yield


def record(info, dtype, device, limit=None, ops=RULES):
    """The distinct calls to `ops` of at most `limit` samples, chosen by a fixed seed."""
    if dtype not in info.supported_dtypes(device):
        return []
    backward = dtype.is_floating_point and info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    backward = backward and "attention" not in info.name  # test_attention_gradients.py has those
    with _without_stack_walks():
        samples, calls = list(info.sample_inputs(device, dtype, requires_grad=backward)), {}
    random.Random(f"{info.name}{dtype}").shuffle(samples)
    for sample in samples[:limit]:
        with (
            _Recorder(calls, ops),
            contextlib.suppress(RuntimeError),
        ):  # on a GPU, eager refuses a few of its own samples
            _run_sample(info, sample, backward)
    return list(calls.values())


def _training_calls(dtype, device):
    """Sums that are short and sums that are cut into parts, in both layouts, and pooling over ties and NaN."""
    aten, calls = torch.ops.aten, []
    weight, bias = torch.randn(2, 4, device=device)
    for x in (torch.randn(3, 4, 5), torch.randn(3, 4, 20, 22), torch.randn(2, 37, 15, 4).permute(0, 3, 1, 2)):
        x, running = (x + 3).to(device, dtype), (bias / 4, weight.abs())
        _, *saved = aten._native_batch_norm_legit.no_stats(x, weight, bias, True, 0.1, 1e-5)
        calls += [
            (aten._native_batch_norm_legit_functional.default, x, weight, bias, *running, True, 0.1, 1e-5),
            (aten.native_batch_norm_backward.default, x.sin(), x, weight, *running, *saved, True, 1e-5, [True] * 3),
        ]
    calls += [(aten._native_batch_norm_legit.no_stats, x.float(), None, None, True, 0.1, 1e-5)]
    coarse = x[:, :, :9, :8].round().clamp(min=3).contiguous()
    coarse[0, 0, :3], coarse[1, 1, 2:4, 2:4] = -torch.inf, torch.nan
    for geometry in (([3, 3], [2, 2], [1, 1], [1, 1], True), ([3, 2], [1, 3], [1, 0], [2, 1], False)):
        peaks, indices = aten.max_pool2d_with_indices(coarse, *geometry)
        calls += [
            (aten.max_pool2d_with_indices.default, coarse, *geometry),
            (aten.max_pool2d_with_indices_backward.default, torch.randn_like(peaks), coarse, *geometry, indices),
        ]
    grad = torch.randn(2, 4, 3, 4, device=device).to(dtype)
    return [
        *calls,
        (aten._adaptive_avg_pool2d_backward.default, grad, coarse),
        (aten.avg_pool2d_backward.default, grad[:, :, :2].contiguous(), coarse, [4, 2], [], [0, 0], False, True, None),
        (aten.slice_backward.default, grad, [2, 4, 7, 4], 2, -5, 5, 1),
        (aten.select_backward.default, grad, [2, 3, 4, 3, 4], 1, -1),
    ]


def calls_beyond_opinfo(dtype, device):
    """For the overloads that only tracing produces, or that OpInfo's samples leave to PyTorch."""
    aten, x = torch.ops.aten, torch.testing.make_tensor(2, 4, 5, 6, dtype=dtype, device=device, low=-9, high=9)
    order, row = torch.tensor([1, -1, 0], device=device), x[0, :, 0, 0].clone()
    calls = [
        (aten._reshape_alias.default, x, [8, 30], [30, 1]),
        (aten._unsafe_index.Tensor, x, [None, order]),
        (aten._unsafe_index_put.default, x, [None, order], x[:, :3].flip(0)),
        (aten.copy.default, x.float(), x[0]),
        (aten.fill.Tensor, x, x[1, 1, 1, 1]),
        (aten.flatten_dense_tensors.default, [x, row, x[1].mT]),
        (aten.lift_fresh_copy.default, x),
        (aten.split_with_sizes_copy.default, x, [1, 3], 1),
        (aten.unsafe_split_with_sizes.default, x, [1, 3], 1),
        (torch.ops.prims.convert_element_type.default, x, torch.float16),
        *((getattr(aten, name).Scalar, x, 3) for name in ("eq", "ne", "lt", "le", "gt", "ge", "mul", "div", "add")),
    ]
    if dtype != torch.bool:
        calls += [(op, x, 3) for op in (aten.clamp.default, aten.clamp_max.default, aten.rsub.Scalar, aten.sub.Scalar)]
        calls += [(op, x, n) for op in (aten.fmod.Scalar, aten.remainder.Scalar) for n in (3, -4)]
    if dtype.is_floating_point:
        statistics = (x, row, row + 1, row / 4, row.abs() + 1, 0.1, 1e-5)
        calls += [(aten.pow.Scalar, 1.5, x)]
        if x.is_cpu:  # on a GPU, torch 2.11 can call its CPU kernel and raise
            calls += [(aten._batch_norm_no_update.default, *statistics)]
        calls += [
            (aten._native_batch_norm_legit_no_training.default, *statistics),
            (aten.max_pool2d.default, x, [2, 3]),
            (aten.max_pool3d.default, x, [2, 2, 3]),
        ]
        calls += [(aten.native_dropout_backward.default, x, x > 0, 1.25), *_training_calls(dtype, device)]
    else:
        calls += [(getattr(aten, f"bitwise_{name}").Scalar, x, 5) for name in ("and", "or", "xor")]
    result = [AtenCall(op, tuple(args), {}) for op, *args in calls]
    if dtype in (torch.int32, torch.int64):
        shifts = [aten.__lshift__.Scalar, aten.__rshift__.Scalar]
        shifts += [aten.bitwise_left_shift.Tensor_Scalar, aten.bitwise_right_shift.Tensor_Scalar]
        result += [AtenCall(op, (x, n), {}) for op in shifts for n in (2, 30)]
    if not dtype.is_floating_point and dtype != torch.bool:
        divisions = [(op, mode) for op in (aten.div.Scalar_mode, aten.div.Tensor_mode) for mode in ("floor", "trunc")]
        result += [AtenCall(op, (x, n), {"rounding_mode": mode}) for op, mode in divisions for n in (3, -4)]
        result += [AtenCall(aten.floor_divide.default, (x, n), {}) for n in (3, -4)]
    return result


def as_graph(calls):
    """A graph of independent calls, its inputs, and for each output the call and the number of its result."""
    graph, inputs, outputs, labels = fx.Graph(), [], [], []
    mode = FakeTensorMode()

    def placeholder(tensor):
        node = graph.placeholder(f"x{len(inputs)}")
        node.meta["val"] = mode.from_tensor(tensor)
        inputs.append(tensor)
        return node

    for call, (args, kwargs) in [(c, tree_map_only(torch.Tensor, placeholder, (c.args, c.kwargs))) for c in calls]:
        node, result = graph.call_function(call.op, args, kwargs), call.eager()
        node.meta["val"] = meta = tree_map_only(torch.Tensor, mode.from_tensor, result)
        node.meta["stack_trace"] = f"File {call}"
        if isinstance(result, torch.Tensor):
            outputs.append(node)
            labels.append((call, 0))
            continue
        for number in range(len(result))[: 1 if _has_only_first_result(call) else None]:
            if result[number] is not None:
                outputs.append(graph.call_function(operator.getitem, (node, number)))
                outputs[-1].meta["val"] = meta[number]
                labels.append((call, number))
    graph.output(outputs)
    return fx.GraphModule({}, graph), inputs, labels


def _has_only_first_result(call):
    """Asking for the others would hand the op to PyTorch."""
    name = str(call.op)
    in_training = "backward" in name or "legit_functional" in name or "no_stats" in name
    return call.is_attention or ("batch_norm" in name and not in_training)
