"""A record is found by its op's key. If lowering, a pass or a step changes a key, stored records are orphaned."""

import copy
import dataclasses
import functools
import math

import pytest
import torch
from torch import nn
from torch._functorch.aot_autograd import aot_export_module
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from torch_tvm_backend.cache.files import digest
from torch_tvm_backend.cache.store import shipped_records
from torch_tvm_backend.dispatch.candidates import offered
from torch_tvm_backend.ir.canonical import buffers_of, canonical
from torch_tvm_backend.ir.keys import describe
from torch_tvm_backend.ir.steps import Call, Loop
from torch_tvm_backend.ir.target import Target
from torch_tvm_backend.lowering import Settings, lower
from torch_tvm_backend.ops.attention import Attention
from torch_tvm_backend.ops.bags import Bags
from torch_tvm_backend.ops.contraction import Conv, Matmul
from torch_tvm_backend.ops.detection import RoiAlign, Suppression
from torch_tvm_backend.ops.group import Group, Pattern
from torch_tvm_backend.ops.group.bundle import Bundle
from torch_tvm_backend.ops.group.gated import Gated
from torch_tvm_backend.ops.group.pooled import Pooled
from torch_tvm_backend.ops.group.readers import ExtraOutputs, NormReader, WindowReader
from torch_tvm_backend.ops.group.rotary import Rotary
from torch_tvm_backend.ops.group.rows import RowWise
from torch_tvm_backend.ops.group.siblings import Siblings
from torch_tvm_backend.ops.group.statistics import BatchStatistics, NormStatistics
from torch_tvm_backend.ops.projections import Branch, Projections, Source
from torch_tvm_backend.ops.scan import Scan
from torch_tvm_backend.ops.sort import Sort
from torch_tvm_backend.ops.weight_gradient import WeightGradient
from torch_tvm_backend.stages import run_passes
from torch_tvm_backend.tools.models import WORKLOADS, networks

HOPPER = Target("cuda", "NVIDIA H200", "sm_90", 132, 232448)
# With PyTorch's default switches. Attention aside, a trace on the CPU has the ops of one on a GPU.
SETTINGS = Settings(torch.device("cpu"), None, conv_tf32=True, matmul_tf32=False)
aten = torch.ops.aten


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return tree_leaves(self.function(*inputs))


def trace(function, examples):
    with FakeTensorMode(), torch.no_grad():
        fakes = [torch.empty(example.shape, dtype=example.dtype) for example in examples]
        return aot_export_module(Function(function), fakes, trace_joint=False)[0]


def fused_ops(module, weights, freeze):
    attention = [node.name for node in module.graph.nodes if "for_cpu" in str(node.target)]  # it has other operands
    graph = lower(module, SETTINGS, weights, attention)
    run_passes(graph, SETTINGS.device, HOPPER, freeze=freeze)
    forms = (canonical(step) for step in graph.steps if not isinstance(step, Call))
    return {digest(form.text): form.step for form in forms}


def two_layer_bert():
    transformers = pytest.importorskip("transformers")
    return transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, use_cache=False))


def from_torchvision(name):
    return lambda: pytest.importorskip("torchvision").models.get_model(name)


# workload: (its network, the least number of distinct ops in it)
NETWORKS = {
    "unet_fp16_b1": (networks.UNet, 25),
    "resnet50_fp16_b1": (from_torchvision("resnet50"), 30),
    "mobilenet_v2_fp16_b1": (from_torchvision("mobilenet_v2"), 30),
    "bert_fp16_b1": (two_layer_bert, 6),
    "stem7x7": (lambda: networks.NETWORKS["stem"]().module, 1),
    "argsort_56k": (networks.DescendingArgsort, 1),
    "deform_256_fp16": (lambda: pytest.importorskip("torchvision").ops.DeformConv2d(256, 256, 3, padding=1), 1),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_every_op_of_a_workload_has_a_shipped_record_whose_winner_is_offered(name):
    (build, least), workload = NETWORKS[name], WORKLOADS[name]
    dtype = getattr(torch, workload.dtype)
    with torch.device("meta"):
        model = build().eval().to(dtype)
        inputs = [torch.empty(workload.shape, dtype=torch.int64 if workload.network == "bert" else dtype)]
        if name.startswith("deform"):
            inputs.append(torch.empty(2, 18, 64, 64, dtype=dtype))
    weights = dict([*model.named_parameters(), *model.named_buffers()])

    def run(*tensors):
        return torch.func.functional_call(model, dict(zip(weights, tensors, strict=False)), tensors[len(weights) :])

    module = trace(run, [*weights.values(), *inputs])
    ops = fused_ops(module, range(len(weights)), freeze=True) | fused_ops(module, range(len(weights)), freeze=False)
    assert len(ops) >= least
    assert [step.summary() for key, step in ops.items() if not shipped_records(key)] == []
    for key, step in ops.items():
        configs = offered(step, HOPPER)
        for record in shipped_records(key):
            winner = min((trial for trial in record.trials if not trial.error), key=lambda trial: trial.us or math.inf)
            assert winner.config in configs.get(winner.family, ()), f"{record.summary}: {winner}"


def half(*shape):
    return torch.empty(shape, dtype=torch.float16, device="meta")


def masked_attention(query, key, value, mask):
    return aten._scaled_dot_product_efficient_attention(query, key, value, mask, False)[0]


def causal_attention(query, key, value):
    return aten._scaled_dot_product_efficient_attention(query, key, value, None, False, is_causal=True)[0]


# name: (function, inputs, which of them are weights)
OPS = {
    "pointwise": (lambda x, y: (x * y + 1).sigmoid(), [half(8, 64), half(64)], []),
    "softmax": (lambda x: x.softmax(-1), [half(8, 64)], []),
    "layer_norm": (lambda x, w, b: torch.layer_norm(x, (64,), w, b), [half(8, 64), half(64), half(64)], [1, 2]),
    "matmul": (lambda x, w, b: nn.functional.linear(x, w, b).relu(), [half(64, 64), half(32, 64), half(32)], [1, 2]),
    "conv": (lambda x, w: torch.conv2d(x, w, None, 2, 1), [half(1, 16, 8, 8), half(32, 16, 3, 3)], [1]),
    "transposed_conv": (
        lambda x, w: torch.conv_transpose2d(x, w, None, 2),
        [half(1, 16, 8, 8), half(16, 8, 2, 2)],
        [1],
    ),
    "sort": (lambda x: x.sort(descending=True), [half(4, 512)], []),
    "masked_attention": (masked_attention, [*[half(1, 2, 128, 64)] * 3, half(1, 2, 128, 128)], []),
    "causal_attention": (causal_attention, [half(1, 2, 128, 64)] * 3, []),
}
# As release 0.1.0 computes them. Never update one.
RELEASED_KEYS = {
    "pointwise": "ed52d1828e7f3675ac399a27",
    "softmax": "38ded408288ce5bb63a3d3f2",
    "layer_norm": "92a74142d97313f0318b4efb",
    "matmul": "3195520a6399422f223c2579",
    "conv": "56190739fe9c2f3b7e36a69f",
    "transposed_conv": "542647dc31890b6d495e8d5d",
    "sort": "19aceaaa79a725450f31e2a9",
    "masked_attention": "fc216ffb851badfde1761e0b",
    "causal_attention": "50f831d4c96d00a31864404a",
}


@functools.cache
def lowered(name):
    function, inputs, weights = OPS[name]
    return fused_ops(trace(function, inputs), weights, freeze=False)


@pytest.mark.parametrize("name", OPS)
def test_an_op_keeps_its_released_key(name):
    assert RELEASED_KEYS[name] in lowered(name)


@pytest.mark.parametrize("kind", [Loop, Matmul, Conv, Sort, Attention], ids=lambda kind: kind.__name__)
def test_every_field_of_a_step_is_part_of_its_key(kind):
    step = next(step for name in OPS for step in lowered(name).values() if type(step) is kind)
    numbers = {buffer: number for number, buffer in enumerate(buffers_of(step))}
    for field in dataclasses.fields(step):
        changed = copy.copy(step)
        object.__setattr__(changed, field.name, "another value")
        assert (describe(changed, numbers) != describe(step, numbers)) == (field.name != "origins"), field.name


# The names in the keys of the other kinds, as released. Never update one.
RELEASED_TERMS = {
    Bags: "Bags term items offsets out averages",
    Branch: "Branch shape sources stores",
    Projections: "Projections x dtype rows depth branches tf32 early_weights",
    RoiAlign: "RoiAlign x regions out scale samples aligned",
    Scan: "Scan loop",
    Source: "Source weight scales first strides",
    Suppression: "Suppression boxes kept threshold",
    WeightGradient: "WeightGradient x grad out stride padding dilation groups",
    Bundle: "Bundle loops",
    Siblings: "Siblings parts results",
    **dict.fromkeys((Gated, Pooled, Rotary, RowWise), "Fused parts results"),
    **dict.fromkeys(
        (BatchStatistics, ExtraOutputs, NormReader, NormStatistics, WindowReader), "Tentative parts results"
    ),
}


@pytest.mark.parametrize("kind", RELEASED_TERMS, ids=lambda kind: kind.__name__)
def test_a_kind_keeps_the_names_in_its_key(kind):
    node = kind(*(None for field in dataclasses.fields(kind) if not field.kw_only))
    label, terms = (Group((), (), node) if isinstance(node, Pattern) else node).key_terms()
    assert " ".join([label, *terms]) == RELEASED_TERMS[kind]
