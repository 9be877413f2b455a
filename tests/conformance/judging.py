"""Runs ATen calls through the compiler, and holds each result against eager's."""

import contextlib
from collections import Counter
from dataclasses import replace
from unittest import mock

import torch
import torch.nn.functional as F
from aten_calls import as_graph
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tvm_backend import compiler
from torch_tvm_backend.dispatch import candidates
from torch_tvm_backend.ir.canonical import buffers_of
from torch_tvm_backend.ir.steps import Call, value_of
from torch_tvm_backend.ir.view import Buffer, Opaque, View
from torch_tvm_backend.lowering import Settings, lower
from torch_tvm_backend.lowering.standalone import lower_standalone
from torch_tvm_backend.ops.group import pattern_of
from torch_tvm_backend.ops.group.decomposed import Decomposed
from torch_tvm_backend.ops.reference import expected
from torch_tvm_backend.options import parse_options
from torch_tvm_backend.passes.memory.weights import is_weight_step, mark_static
from torch_tvm_backend.runtime.frame import conforming, flat, torch_dtype, window
from torch_tvm_backend.stages import optimized, run_passes

# torch.testing.assert_close's own, as (relative, absolute)
_TOLERANCES = {torch.float32: (1.3e-6, 1e-5), torch.float16: (1e-3, 1e-5), torch.bfloat16: (1.6e-2, 1e-5)}


@contextlib.contextmanager
def library_last():
    """The vendor library is offered only where none of our kernels accepts the op."""
    library = candidates.FAMILIES["library"]

    def configs(step, target):
        ours = any(f.configs(step, target) for f in candidates.FAMILIES.values() if f.name not in ("library", "plain"))
        return [] if ours else library.configs(step, target)

    with mock.patch.dict(candidates.FAMILIES, library=replace(library, configs=configs)):
        yield


def on_kernels(module, inputs, device):
    """The outputs, and the names of the nodes that PyTorch or a library computed."""
    options = parse_options({"strict": True, "tune": "off", "cuda_graphs": False})
    with library_last(), compiler.observe() as seen:
        outputs = compiler.compile_module(module, device, options, [])(list(inputs))
    foreign = [
        c.step for c in seen[0].choices if (c.winner.family == "library" if c.winner else c.step.fallback_reason)
    ]
    return outputs, {origin.node for step in foreign for origin in step.origins}


def interpreted(module, inputs, device, target=None, training=False):
    """The same with PyTorch evaluating the fused expressions, which tests lowering and fusion without any build."""
    graph = lower(module, Settings(device), [])
    graph.training = training
    run_passes(graph, device, target or compiler.target_for(device), freeze=False)
    return interpret(graph, inputs, device)


def as_exported(module, inputs, device):
    """`interpreted`, as export lowers. What PyTorch would compute once, from constants, does not count as its work."""
    graph = lower_standalone(module, Settings(device), [])
    run_passes(graph, device, compiler.target_for(device), freeze=False)
    mark_static(graph)
    calls = (step for step in graph.steps if getattr(step, "fallback_reason", "") and not is_weight_step(step))
    return interpret(graph, inputs, device)[0], {origin.node for step in calls for origin in step.origins}


def as_decomposed(module, inputs, device):
    """`interpreted`, as `torch.compile` runs it if every decomposition wins its race."""
    graph = optimized(module, device, compiler.target_for(device), parse_options(None), [])
    graph.steps = [part for step in graph.steps for part in (step.parts if pattern_of(step, Decomposed) else [step])]
    return interpret(graph, inputs, device)


def interpret(graph, inputs, device):
    given = {value_of(place): x for place, x in zip(graph.inputs, inputs, strict=True) if place} | graph.constants
    memory = {value: flat(x) if isinstance(value, Buffer) else x for value, x in given.items()}

    def fetch(item):
        item = tree_map_only(View, lambda view: window(memory[view.buffer], view), item)
        return tree_map_only(Opaque, memory.get, item)

    for step in graph.steps:
        if isinstance(step, Call):
            returned = tree_leaves(step.function(*fetch(step.args), **fetch(step.kwargs)))
            for place, x in zip(step.results, returned, strict=False):
                if place:
                    memory[value_of(place)] = flat(conforming(x, place, step.name)) if isinstance(place, View) else x
            continue
        for buffer in set(buffers_of(step)) - set(memory):
            memory[buffer] = torch.full((buffer.size,), 77, dtype=torch_dtype(buffer.dtype), device=device)
        for view, result in zip(step.outputs(), expected(step, memory), strict=True):
            window(memory[view.buffer], view.without_repeats()).copy_(result)
    foreign = [step for step in graph.steps if isinstance(step, Call) and step.fallback_reason]
    return fetch(graph.outputs), {origin.node for step in foreign for origin in step.origins}


def difference(got, want, exact):
    """None if `got` is as good as eager's `want`. `exact` gives the result of a float64 run, if it is needed."""
    if (got.shape, got.dtype, got.device) != (want.shape, want.dtype, want.device):
        return f"{got.dtype}{list(got.shape)} instead of {want.dtype}{list(want.shape)}"
    if any(size > 1 and a != b for size, a, b in zip(got.shape, got.stride(), want.stride(), strict=True)):
        return f"strides {got.stride()} instead of {want.stride()}" if got.numel() else None
    right = got == want
    if want.dtype in _TOLERANCES:
        relative, absolute = _TOLERANCES[want.dtype]
        right = torch.isclose(got, want, relative, absolute, equal_nan=True)
        if not right.all():  # eager rounds too, so twice its own error is allowed
            truth = exact().double()
            eager_error = float((want.double() - truth).nan_to_num(0, 0, 0).abs().max())
            right |= torch.isclose(got.double(), truth, relative, absolute + 2 * eager_error, equal_nan=True)
    return None if right.all() else f"{got[~right][:3].tolist()} instead of {want[~right][:3].tolist()}"


def _widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def _in_float64(call):
    """A softmax's gradient names its input's dtype, which on a GPU has to agree with the tensors'."""
    names_a_dtype = str(call.op).endswith("softmax_backward_data.default")
    return replace(call, args=(*call.args[:-1], torch.float64)) if names_a_dtype else call


def _result(call, number, convert=lambda tensor: tensor):
    result = call.eager(convert)
    return result if isinstance(result, torch.Tensor) else result[number]


def _exact(call, number):
    if not call.is_attention:
        return _result(_in_float64(call), number, _widened)
    named = tree_map_only(torch.Tensor, _widened, call.named)  # the fused ops have no float64
    how = {"attn_mask": named.get("attn_bias"), "is_causal": named.get("is_causal", False), "scale": named.get("scale")}
    return F.scaled_dot_product_attention(named["query"], named["key"], named["value"], enable_gqa=True, **how)


def _judge(call, number, got):
    want, name = _result(call, number), str(call.op)
    if "empty" in name:
        return None if (got.shape, got.dtype) == (want.shape, want.dtype) else "another shape or dtype"
    if number == 1 and name in ("aten.sort.default", "aten.topk.default") and got.dim():  # ties come in any order
        axis = call.kwargs.get("dim", (*call.args, -1, -1)[1 if "sort" in name else 2])
        return difference(call.args[0].gather(axis, got).contiguous(), _result(call, 0).contiguous(), lambda: want)
    return difference(got, want, lambda: _exact(call, number))


def check_calls(calls, device, run=on_kernels):
    """What went wrong, and for each overload how many of its calls ran without PyTorch."""
    module, inputs, labels = as_graph(calls)
    outputs, foreign = run(module, inputs, torch.empty(0, device=device).device)
    verdicts = ((call, _judge(call, number, got)) for (call, number), got in zip(labels, outputs, strict=True))
    ours = Counter(str(n.target) for n in module.graph.nodes if "stack_trace" in n.meta and n.name not in foreign)
    return [f"{call}: {verdict}" for call, verdict in verdicts if verdict], ours
