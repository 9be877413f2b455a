"""What a matmul fuses does not depend on its template: gated pairs and rotary embeddings on each."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_as_accurate_as_eager, compile_and_run, only_family, slow, slow_after

from torch_tvm_backend.kernels.gemm import any_template, fusions
from torch_tvm_backend.ops.group import Group


@pytest.fixture(params=["hopper", "ampere", "mma"])
def template(request, monkeypatch):
    """The only one on offer. Groups form wherever it can run them."""
    monkeypatch.setattr(any_template, "_TEMPLATES", {request.param: any_template._TEMPLATES[request.param]})
    monkeypatch.setattr(any_template, "_is_worth_a_group", lambda group, target: True)
    return request.param


def check(function, inputs, template, pick):
    with only_family("fused_matmul", lambda configs: [pick(configs)]):
        run = compile_and_run(function, *inputs, tune="off")
    (choice,) = (choice for choice in run.choices if isinstance(choice.step, Group))
    assert (choice.winner.family, choice.winner.config["template"]) == ("fused_matmul", template)
    assert_as_accurate_as_eager(run.output, function, *inputs)


def swiglu(x, gate, up, bias):
    return F.silu(F.linear(x, gate, bias)) * F.linear(x, up)


def swiglu_inputs(device, rows, depth, columns):
    shapes = (rows, depth), (columns, depth), (columns, depth), (columns,)
    return [(torch.randn(shape, device=device) / 3).half() for shape in shapes]


@pytest.mark.parametrize("seed", slow_after(1, range(8)))
def test_a_gated_pair(cuda_like, template, seed):
    rng = random.Random(seed)
    device, columns = cuda_like(cores=rng.choice((2, 16))), rng.randint(3, 20) * 8 + (seed % 4 == 3)
    inputs = swiglu_inputs(device, rng.randint(40, 300), 8 * rng.randint(4, 30), columns)
    check(swiglu, inputs, template, lambda configs: configs[seed % len(configs)])


@pytest.mark.parametrize("template", ["hopper"], indirect=True)
def test_a_gated_pair_with_split_k(cuda_like, template):
    inputs = swiglu_inputs(cuda_like(cores=64), 50, 512, 72)
    check(swiglu, inputs, template, lambda configs: next(config for config in configs if config["split"] > 1))


@pytest.mark.parametrize("seed", slow_after(1, range(8)))
def test_a_depth_that_its_split_does_not_divide(cuda_like, seed):
    rng = random.Random(seed)
    split, rows, columns = rng.choice((2, 3, 4)), rng.randint(33, 130), 8 * rng.randint(2, 9)
    depth = 64 * (6 * split + rng.randint(1, split - 1)) - 8 * rng.randint(0, 7)
    x, weight, _, bias = swiglu_inputs(cuda_like(cores=64), rows, depth, columns)
    with only_family("hopper", lambda configs: [rng.choice([each for each in configs if each["split"] == split])]):
        run = compile_and_run(F.linear, x, weight, bias, tune="off")
    assert run.kernels == {"hopper": 1}
    assert_as_accurate_as_eager(run.output, F.linear, x, weight, bias)


@pytest.mark.parametrize(
    ("rows", "depth", "groups"), [(48, 256, 1), slow(48, 128, 0), slow(300, 256, 0), slow(32, 256, 0)]
)
def test_a_few_rows_form_a_group_if_their_weights_are_large(cuda_like, monkeypatch, rows, depth, groups):
    monkeypatch.setattr(fusions, "_LARGE_WEIGHT_BYTES", 2 * 256 * 64 * 2)
    inputs = swiglu_inputs(cuda_like(cores=64), rows, depth, 64)
    run = compile_and_run(swiglu, *inputs, tune="off")
    assert run.kernels["fused_matmul"] == groups
    assert_as_accurate_as_eager(run.output, swiglu, *inputs)


@pytest.mark.parametrize("seed", slow_after(1, range(6)))
def test_a_rotary_embedding(cuda_like, template, seed):
    rng = random.Random(seed)
    device, head, length, heads = (
        cuda_like(cores=2),
        (32, 64)[seed % 2],
        rng.randint(40, 150),
        [rng.randint(1, 3), 1, 1],
    )

    def project(x, weight, cos, sin):
        q, k, v = F.linear(x, weight).unflatten(-1, (-1, head)).transpose(1, 2).split(heads, 1)
        rotated = (t * cos + torch.cat([-t[..., head // 2 :], t[..., : head // 2]], -1) * sin for t in (q, k))
        return *rotated, v.cumsum(2)

    shapes = (2, length, 40), (sum(heads) * head, 40), (length, head), (length, head)
    inputs = [torch.randn(shape, device=device).half() for shape in shapes]
    check(project, inputs, template, lambda configs: configs[seed % len(configs)])


@pytest.mark.parametrize(("rows", "fuses"), [(256, True), (64, False)])
def test_without_wgmma_only_a_large_pair_becomes_a_group(cuda_like, monkeypatch, rows, fuses):
    monkeypatch.setenv("TORCH_TVM_CUDA_ARCH", "sm_86")
    inputs = swiglu_inputs(cuda_like("sm_86", cores=2), rows, 32, 128)
    run = compile_and_run(swiglu, *inputs, tune="off")
    assert ("fused_matmul" in run.kernels) == fuses
    assert_as_accurate_as_eager(run.output, swiglu, *inputs)
