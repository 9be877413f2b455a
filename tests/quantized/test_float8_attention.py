"""Attention under precision="fp8"."""

import pytest
import torch
import torch.nn.functional as F
from support import compile_and_run, only_family, slow

from torch_tvm_backend.frontend import specialize
from torch_tvm_backend.passes.fusion import float8_attention, head_norms

LIMIT = 0.07  # of the relative error: four roundings to 3 bits, of which those of Q and K grow with the scores


@pytest.fixture
def at_any_size(monkeypatch):
    if not torch.cuda.is_available():  # each op is still verified, but a whole call may be inexact only on a GPU
        monkeypatch.setattr(specialize, "verified_call", lambda run, module, precision, args: run(args))
    monkeypatch.setattr(float8_attention, "_LEAST_FLOPS", 0)
    monkeypatch.setattr(float8_attention, "_LEAST_FLOPS_PER_ELEMENT", 0)
    monkeypatch.setattr(head_norms, "_LEAST_ELEMENTS", 0)


def attend(query, key, value, causal=False, normed=False):
    if normed:  # two sequences with norms of their own, then a rotation
        pieces = (
            F.rms_norm(piece * n, query.shape[-1:], eps=n) for n, piece in enumerate(query.tensor_split([9], 1), 1)
        )
        query = torch.cat(list(pieces), 1)
        real, imaginary = query.unflatten(-1, (-1, 2)).unbind(-1)
        query = query * 0.6 + torch.stack([-imaginary, real], -1).flatten(-2) * 0.8
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    key, value = (
        x[:, :, None].expand(-1, -1, query.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (key, value)
    )
    return F.scaled_dot_product_attention(query, key, value, is_causal=causal)


def operands(device, queries, keys, heads=2, key_heads=2, width=128, dtype=torch.bfloat16):
    """Scales differ from head to head, and the keys share a large offset."""
    query, key, value = (torch.randn(1, *n, width) for n in ((queries, heads), (keys, key_heads), (keys, key_heads)))
    key = key + 8 * torch.randn(key_heads, width)
    value = value * torch.logspace(-3, 3, key_heads)[:, None]
    return [each.to(device, dtype) for each in (query * torch.rand(queries, heads, 1).add(0.5), key, value)]


def assert_close_for_each_head(output, *args):
    wanted = attend(*(each.double() if torch.is_tensor(each) else each for each in args))
    errors = (output - wanted).norm(dim=(2, 3)) / wanted.norm(dim=(2, 3))
    assert errors.max() < LIMIT


def check(*args, choice=0):
    with only_family("float8_attention", lambda configs: [configs[choice]], beside=["rows"]):
        run = compile_and_run(attend, *args, tune="off", precision="fp8", verify=True)
    assert run.kernels["float8_attention"] == 1 and not run.fallbacks
    assert_close_for_each_head(run.output, *args)
    return run


@pytest.mark.usefixtures("at_any_size")
def test_ragged_tiles_and_a_norm_that_quantizes_its_queries(cuda_like):
    run = check(*operands(cuda_like(cores=1), 70, 300), False, True)
    assert run.kernels["rows"] == 2


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("choice", [slow(0), slow(1)])
def test_causal_with_shared_heads(cuda_like, choice):
    check(*operands(cuda_like(cores=3), 320, 320, 2, 1, 96, torch.float16), True, choice=choice)


@pytest.mark.slow
@pytest.mark.usefixtures("at_any_size")
def test_lengths_that_vary(cuda_like):
    args = operands(cuda_like(cores=2), 40, 150)
    for each in args:
        torch._dynamo.mark_dynamic(each, 1)
    check(*args)


@pytest.mark.slow
@pytest.mark.usefixtures("at_any_size")
def test_the_race_accepts_the_kernels(cuda_like):
    args = operands(cuda_like(cores=2), 20, 160)
    run = compile_and_run(attend, *args, precision="fp8")
    assert run.kernels["float8_attention"] == 1
    assert_close_for_each_head(run.output, *args)


@pytest.mark.parametrize(
    ("arch", "precision", "forced"), [("sm_90", "fp8", False), ("sm_89", "fp8", True), ("sm_90", "torch", True)]
)
def test_short_sequences_other_cards_and_the_default_keep_16_bits(cuda_like, request, arch, precision, forced):
    if arch != "sm_90" and torch.cuda.is_available():
        pytest.skip("the real card is not that one")
    if forced:
        request.getfixturevalue("at_any_size")
    run = compile_and_run(attend, *operands(cuda_like(arch), 17, 17), tune="off", precision=precision)
    assert not run.kernels["float8_attention"] and not run.fallbacks


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "causal", "choice"), [(4608, False, 0), (8001, True, 0), (4001, False, 1)])
def test_long_sequences(cuda_like, length, causal, choice):
    check(*operands(cuda_like(), length, length, 8, 4), causal, True, choice=choice)
