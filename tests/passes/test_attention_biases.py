"""Biases that are computed from smaller tensors, soft caps and sinks: seeded random programs against float64."""

import math
import random

import emulator
import pytest
import torch
import torch.nn.functional as F
from any_size import traced
from attention_support import attention_steps, optimized_steps, run_on
from support import assert_as_accurate_as_eager, compile_and_run, only_family, slow_after

from torch_tvm_backend import stages
from torch_tvm_backend.ir import expr as E
from torch_tvm_backend.ir.steps import Loop, views_in
from torch_tvm_backend.options import parse_options
from torch_tvm_backend.passes.simplify import attention_biases

FAMILIES = ["hopper_attention", "attention", "split_attention"]
SPELLINGS = ["fused", "written out"]


@pytest.fixture(autouse=True)
def _at_small_sizes_too(monkeypatch):
    monkeypatch.setattr(attention_biases, "_FEW_ELEMENTS", 0)
    monkeypatch.setattr(attention_biases, "_CACHED_ELEMENTS", 2**12)


def positions(query, key):
    return torch.arange(query.shape[2], device=key.device)[:, None], torch.arange(key.shape[2], device=key.device)


def buckets(query, key, table):
    q, k = positions(query, key)
    far = ((k - q).abs().clamp_min(3).float() / 2.9).log().mul(2.3).long().clamp_max(4) + 3
    return F.embedding(torch.where((k - q).abs() < 3, (k - q).abs(), far) + (k > q) * 8, table).permute(2, 0, 1)


def relative(query, key, table):
    q, k = positions(query, key)
    return table[(q - k + 3).clamp(-7, 8) + 7].permute(2, 0, 1)


def alibi(query, key, table):
    q, k = positions(query, key)
    return -(table[0].abs()[:, None, None] / 8 * (k.float() - q.float()).abs()).to(table.dtype)


def sloping_keys(query, key, table):
    return (table[0, :, None, None] / 32 * positions(query, key)[1]).to(table.dtype)


def not_relative(query, key, table):
    q, k = positions(query, key)
    return table[(k + q) % 16].permute(2, 0, 1)


def rows_and_columns(query, key, table):
    """As in SAM."""
    width = next(n for n in (10, 7, 1) if key.shape[2] % n == 0)
    rows, columns = (query[..., -n:].log_softmax(-1) for n in (key.shape[2] // width, width))
    return (rows[..., None] + columns[..., None, :]).flatten(3)


def windows(query, key, table):
    """As in Swin, with two windows in each image."""
    q, k = positions(query, key)
    shift = torch.stack([q // 5 == k // 5, q % 2 == k % 2]).logical_not().to(table.dtype) * -100
    return (not_relative(query, key, table) + shift[:, None]).repeat(len(query) // 2, 1, 1, 1)


def unmasked(x, seen):
    return x


def added(x, seen):
    return x + torch.where(seen, 0.0, -math.inf).to(x.dtype)


def lowest_added(x, seen):
    return x + (1 - seen.to(x.dtype)) * -65504.0


def filled(x, seen):
    return x.masked_fill(~seen, -math.inf)


def lowest_filled(x, seen):
    return torch.where(seen, x, -65504.0)


def attention(spelling, bias, hide, causal=False):
    def function(query, key, value, table, seen):
        q, k = positions(query, key)
        mask = hide(bias(query, key, table), seen & (k <= q) if causal else seen)
        if spelling == "fused":
            return F.scaled_dot_product_attention(query, key, value, mask.expand(*query.shape[:3], key.shape[2]))
        return (query @ key.mT / 4 + mask).softmax(-1) @ value

    return function


def operands(batch, heads, queries, keys, device="cpu", dtype=torch.float16):
    tensors = [torch.randn(batch, heads, n, 16) for n in (queries, keys, keys)] + [torch.randn(16, heads)]
    seen = torch.arange(keys) < torch.randint(1, keys + 1, (batch, 1, 1, 1))
    seen[0, ..., 3] = False  # a hole, for which a kernel has to read the mask
    return [*(each.to(device, dtype) for each in tensors), seen.to(device)]


def largest_temporary(steps):
    return max(view.buffer.size for step in steps for view in views_in(step.outputs()) if view.dtype != "int64")


BIASES = [buckets, rows_and_columns, alibi, relative, sloping_keys, not_relative, windows]
HIDINGS = [lowest_filled, unmasked, added, filled, lowest_added]


@pytest.mark.parametrize("seed", slow_after(3, range(35)))
def test_random_programs(cuda_like, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    family, keys = FAMILIES[seed % 3], rng.choice((49, 70, 140))
    function = attention(rng.choice(SPELLINGS), BIASES[seed % 7], HIDINGS[seed % 5], causal=rng.random() < 0.3)
    queries = rng.choice((2, 3) if family == "split_attention" else (20, 33, 70))
    args = operands(
        rng.choice((2, 4)),
        rng.choice((2, 3)),
        queries,
        keys,
        cuda_like(),
        rng.choice((torch.float16, torch.float16, torch.bfloat16)),
    )
    assert_as_accurate_as_eager(run_on(family, function, *args).output, function, *args, slack=1e-4)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("bias", "hide"), [(buckets, lowest_filled), (relative, added), (alibi, lowest_added), (rows_and_columns, filled)]
)
def test_only_the_padding_stays_a_mask(spelling, bias, hide):
    steps = optimized_steps(attention(spelling, bias, hide), *operands(2, 3, 140, 140))
    (step,) = attention_steps(steps)
    assert step.mask.without_repeats().shape == (2, 1, 1, 140) and largest_temporary(steps) < 140 * 140
    assert set(E.operations(step.score).split(",")) <= {"add", "div", "rem"}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_shifted_windows_are_stored_for_one_image(spelling):
    (step,) = attention_steps(optimized_steps(attention(spelling, windows, unmasked), *operands(8, 2, 24, 24)))
    assert step.mask is None and [load.attr.buffer.size for load in E.loads(step.score)] == [2 * 2 * 24 * 24]


@pytest.mark.parametrize(
    ("bias", "hide", "length"),
    [
        (buckets, unmasked, 24),  # it is small, and the batch shares it
        (not_relative, unmasked, 72),
        (lambda query, key, table: query @ key.flip(2).mT, added, 72),
    ],
)
def test_a_bias_that_gains_nothing_stays_a_mask(bias, hide, length):
    (step,) = attention_steps(optimized_steps(attention("fused", bias, hide), *operands(2, 3, length, length)))
    assert step.is_plain and step.mask


def test_a_wide_range_of_sizes_is_judged_by_its_top(monkeypatch):
    monkeypatch.setattr(attention_biases, "_FEW_ELEMENTS", 2**19)
    function = attention("fused", buckets, added, causal=True)
    module, device = traced(function, lambda length: operands(2, 3, length, length), [(2, 1024)])
    (step,) = attention_steps(stages.optimized(module, device, emulator.small_gpu(), parse_options(None), ()).steps)
    assert step.score and step.causal and step.mask.strides[1:3] == (0, 0)


def test_a_bias_of_zeros_is_dropped():
    function = attention("written out", lambda query, key, table: table.new_zeros(3, 72, 72), lowest_added)
    (step,) = attention_steps(optimized_steps(function, *operands(2, 3, 72, 72)))
    assert step.is_plain and step.mask.without_repeats().shape == (2, 1, 1, 72)


@pytest.mark.parametrize("spelling", slow_after(1, SPELLINGS[::-1]))
@pytest.mark.parametrize("hide", [lowest_filled, filled])
def test_a_query_that_sees_no_key_and_a_hidden_nan(cuda_like, spelling, hide):
    def logarithmic(query, key, table):
        q, k = positions(query, key)
        return -table[0, :, None, None].abs() * (q - k + 0.5).log().to(table.dtype)

    function, args = attention(spelling, logarithmic, hide, causal=True), operands(2, 2, 43, 43, cuda_like())
    args[4][1, ..., :9], args[4][1, ..., 9:] = False, True
    run = run_on("attention", function, *args)
    assert all(step.score for step in attention_steps(choice.step for choice in run.choices))
    want = function(*(each.double() for each in args[:4]), args[4])
    torch.testing.assert_close(run.output.double(), want, rtol=0.01, atol=0.01, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_plan_serves_other_lengths(cuda_like, spelling):
    function, device = attention(spelling, buckets, lowest_filled), cuda_like()
    compiled = None
    for length in (150, 131, 177):
        args = operands(2, 2, length, length, device)
        for tensor, axis in zip(args, (2, 2, 2, None, 3), strict=True):
            torch._dynamo.maybe_mark_dynamic(tensor, axis or [])
        with only_family("hopper_attention"), torch.no_grad():
            if compiled is None:
                run = compile_and_run(function, *args, dynamic=None, tune="off")
                (step,), compiled = attention_steps(choice.step for choice in run.choices), run.function
                assert step.score and not isinstance(step.scores[3], int) and step.mask.strides[1:3] == (0, 0)
            assert_as_accurate_as_eager(compiled(*args), function, *args, slack=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("bias", "hide"), [(buckets, lowest_filled), (rows_and_columns, unmasked), (windows, added)])
def test_the_winner_of_a_race(bias, hide):
    function, args = attention("fused", bias, hide), operands(4, 4, 140, 140, "cuda")
    assert_as_accurate_as_eager(compile_and_run(function, *args).output, function, *args, slack=1e-4)


def soft_cap(scores, table, seen):
    return added((scores / 3).tanh() * 3, seen).softmax(-1, torch.promote_types(table.dtype, torch.float32))


def sink(scores, table, seen, first=False):
    pieces = [lowest_added(scores, seen), table[0, :, None, None].expand(*scores.shape[:3], 1) + 3]
    logits = torch.cat(pieces[::-1] if first else pieces, -1)
    weights = (logits if first else logits - logits.max(-1, keepdim=True).values).softmax(-1)
    return weights[..., 1:] if first else weights[..., :-1]


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


CHAINS = {
    "soft cap": soft_cap,
    "sink": sink,
    "sink first": lambda *args: sink(*args, first=True),
    "read twice": lambda scores, table, seen: (scores * scores.sigmoid() + scores).softmax(-1),
    "temperatures": lambda scores, table, seen: filled(scores * table[1, :, None, None], seen).softmax(-1),
    "finite fill": lambda scores, table, seen: lowest_filled(scores, seen & seen[..., 3:4]).softmax(-1),
    "mild fill": lambda scores, table, seen: scores.masked_fill(~seen, -2).softmax(-1),
    "wide mask": lambda scores, table, seen: lowest_added(wide(scores), seen).softmax(-1),
    "capped mask": lambda scores, table, seen: filled(scores, seen).tanh().softmax(-1),
    "threshold": lambda scores, table, seen: torch.where(scores.abs() < 99, scores, -math.inf).softmax(-1),
}


def with_chain(chain):
    return lambda query, key, value, table, seen: chain(query @ key.mT / 4, table, seen).to(value.dtype) @ value


@pytest.mark.parametrize("name", slow_after(2, CHAINS))
def test_any_elementwise_chain_is_fused(cuda_like, name):
    family = FAMILIES[list(CHAINS).index(name) % 3]
    function, args = with_chain(CHAINS[name]), operands(2, 2, 2 if "split" in family else 24, 136, cuda_like())
    assert_as_accurate_as_eager(run_on(family, function, *args).output, function, *args, slack=1e-4)


def test_a_row_of_minus_infinity_in_a_score_is_still_nan(cuda_like):
    function = with_chain(lambda scores, table, seen: (wide(scores) + wide(seen.half().log())).softmax(-1))
    args = operands(2, 2, 24, 24, cuda_like())
    args[4][1] = False
    got = run_on("attention", function, *args).output
    assert got[0].isfinite().all() and got[1].isnan().all()


def joined(scores, column):
    return torch.cat([scores, column.expand(*scores.shape[:3], 1)], -1)


@pytest.mark.parametrize(
    "chain",
    [
        lambda scores, table, seen: joined(scores, table[0, 0]).softmax(-1)[..., 1:],  # another column is dropped
        lambda scores, table, seen: joined(scores, scores[..., :1]).softmax(-1)[..., :-1],
        lambda scores, table, seen: ((x := joined(scores, table[0, 0])) - x.amax(-2, True)).softmax(-1)[..., :-1],
        lambda scores, table, seen: (scores + scores.mT).softmax(-1),
        lambda scores, table, seen: (scores / scores.amax(-1, True)).softmax(-1),
    ],
)
def test_near_misses_stay_matmuls(chain):
    steps = optimized_steps(with_chain(chain), *operands(2, 2, 24, 24))
    assert not attention_steps(steps) and any(isinstance(step, Loop) and step.reduced for step in steps)


@pytest.mark.gpu
def test_a_permuted_bias_does_not_send_pytorch_to_its_math_kernel():
    def attend(query, key, value, bias):
        return F.scaled_dot_product_attention(query, key, value, bias.permute(2, 0, 1)[None] * 2)

    operands = [torch.randn(shape).cuda().half() for shape in (*[(2, 4, 128, 64)] * 3, (128, 128, 4))]
    run = compile_and_run(attend, *operands, tune="off")
    assert len(attention_steps(choice.step for choice in run.choices)) == 1 and not run.fallbacks
    torch.testing.assert_close(run.output, attend(*operands), rtol=4e-3, atol=4e-3)
