"""Masks and written-out attention where sizes vary. A mask may become a band only if it is one at every size."""

import emulator
import pytest
import torch
import torch.nn.functional as F
from any_size import assert_like_eager, traced
from attention_support import attention_steps

from torch_tvm_backend import compiler, stages
from torch_tvm_backend.ir.instances import symbols_of
from torch_tvm_backend.ir.size import symbol
from torch_tvm_backend.options import parse_options

RANGES = [(2, 4), (9, 32)]
BATCH, LENGTH = (symbol(number, *each) for number, each in enumerate(RANGES))


def tokens(batch, length):
    return [torch.randn(batch, 2, length, 16).half()]


def attention_in(function, make=tokens, ranges=RANGES):
    module, device = traced(function, make, ranges)
    (step,) = attention_steps(stages.optimized(module, device, emulator.small_gpu(), parse_options(None), ()).steps)
    return step


def distance(n):
    return torch.arange(n) - torch.arange(n)[:, None]


def same_document(positions):
    """As transformers looks for packed sequences."""
    documents = (torch.diff(positions, prepend=positions[:1] - 1) != 1).cumsum(0)[torch.arange(positions.shape[0])]
    return documents == documents[:, None]


def padded(mask):
    """As PyTorch aligns a mask's rows for its memory-efficient kernel."""
    return F.pad(mask, (0, 8 - mask.shape[-1] % 8))[..., : mask.shape[-1]]


CAUSAL = (1 - LENGTH, 0)
MASKS = {
    "tril": (lambda n: torch.ones(n, n, dtype=torch.bool).tril(), CAUSAL),
    "finite": (lambda n: torch.where(distance(n) > 0, -65504.0, 0.0).half(), CAUSAL),
    "aligned": (lambda n: padded((distance(n) <= 0).half().log()), CAUSAL),
    "one document": (lambda n: (distance(n) <= 0) & same_document(torch.arange(n)), CAUSAL),
    "window": (lambda n: distance(n).abs() <= 4, (-4, 4)),
    "window beyond the range": (lambda n: (distance(n) <= 0) & (distance(n) > -99), CAUSAL),
    "two documents near the top": (lambda n: (distance(n) <= 0) & same_document(torch.arange(n) % 30), None),
}
# Each of these is causal at the top of the range, and not below.
IMPOSTORS = {
    "a size as a number": lambda n: distance(n) * 2 <= 32 - n,
    "a sum over the length": lambda n: distance(n) <= 32 - torch.ones(n).sum(),
    "the last position": lambda n: distance(n) * 2 <= 31 - torch.arange(n)[-1],
    "an index from the end": lambda n: distance(n) <= 31 - torch.arange(n)[torch.arange(1) - 1],
    "flipped": lambda n: torch.arange(n) <= 31 - torch.arange(n).flip(0)[:, None],
    "reshaped": lambda n: torch.arange(n) * 32 <= torch.arange(n * n).view(n, n),
    "padding that is read": lambda n: distance(n) <= 1 - F.pad(torch.ones(n), (0, 32))[31],
}


@pytest.mark.parametrize("name", MASKS)
def test_a_constant_mask_becomes_a_band(name):
    build, diagonals = MASKS[name]
    step = attention_in(lambda x: F.scaled_dot_product_attention(x, x, x, build(x.shape[2])))
    assert (None if step.mask else step.diagonals) == diagonals and (step.mask or step.causal == (diagonals == CAUSAL))


@pytest.mark.parametrize("name", IMPOSTORS)
def test_a_mask_that_is_a_band_only_at_the_top_is_kept(name):
    build = IMPOSTORS[name]
    assert torch.equal(build(32), distance(32) <= 0) and not torch.equal(build(9), distance(9) <= 0)
    step = attention_in(lambda x: F.scaled_dot_product_attention(x, x, x, build(x.shape[2])))
    assert step.mask and not step.is_banded


@pytest.mark.parametrize("fill", [-torch.inf, -65504.0])
def test_new_tokens_after_a_growing_cache_see_a_band(fill):
    def attend(x, past):
        keys = torch.cat([past, x], 2)
        visible = torch.arange(keys.shape[2]) <= (torch.arange(x.shape[2]) + past.shape[2])[:, None]
        return F.scaled_dot_product_attention(x, keys, keys, torch.where(visible, 0, fill).half())

    def make(new, past):
        return [torch.randn(1, 2, length, 16).half() for length in (new, past)]

    step = attention_in(attend, make)
    assert step.mask is None and step.band == (1 - BATCH, LENGTH)
    assert_like_eager(attend, make, RANGES, tolerance=4e-3)


def test_padding_stays_a_row_for_each_sequence_beside_the_causal_flag():
    def attend(x, real):
        keys = x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
        mask = torch.where(real[:, None, None] & (distance(x.shape[2]) <= 0), 0, -torch.inf).half()
        return F.scaled_dot_product_attention(keys, keys, keys, padded(mask))

    step = attention_in(attend, lambda batch, length: [*tokens(batch, length), torch.rand(batch, length) < 0.8])
    assert step.causal and step.mask.without_repeats().shape == (BATCH, 1, 1, LENGTH) and step.key.shape[1] == 2


def test_written_out_attention_is_fused():
    def attend(x):
        scores = (x @ x.mT * 0.25).masked_fill(distance(x.shape[2]) > 0, -torch.inf)
        return (scores.softmax(-1) @ x).transpose(1, 2).flatten(2)

    step = attention_in(attend)
    assert step.causal and step.mask is None and step.query.shape == (BATCH, 2, LENGTH, 16)


def transformers_attention(kind, call, **changes):
    """The steps of varying size, through Dynamo."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, vocab_size=99, **sizes | changes)
    auto = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    model = auto.from_config(config).eval()
    with torch.no_grad(), compiler.observe() as seen:
        want = call(model)
        model.forward = torch.compile(model.forward, backend="tvm", options={"strict": True, "tune": "off"})
        torch.testing.assert_close(call(model), want, rtol=1e-4, atol=1e-4)
    return [step for step in attention_steps(each.step for run in seen for each in run.choices) if symbols_of(step)]


def texts(batch, length):
    ids = torch.arange(batch * length).view(batch, length) % 7
    torch._dynamo.maybe_mark_dynamic(ids, (0, 1))
    return ids


@pytest.mark.slow
def test_llamas_mask_becomes_the_causal_flag():
    def call(model):
        return [model(texts(1, length), use_cache=False).logits for length in (11, 30)]

    (step,) = transformers_attention("llama", call, num_key_value_heads=2)
    assert (step.causal, step.mask, step.key.shape[1]) == (True, None, 2)


@pytest.mark.slow
def test_berts_padding_stays_a_row_for_each_sequence():
    def call(model):
        return [model(ids, attention_mask=texts(*ids.shape))[0] for ids in (texts(3, 11), texts(5, 30))]

    (step,) = transformers_attention("bert", call)
    assert step.mask.strides[1:3] == (0, 0) and not step.is_banded


@pytest.mark.slow
def test_generate_reads_its_growing_cache_without_repeating_heads():
    def call(model):
        ids = torch.arange(20).view(2, 10)
        how = {"max_new_tokens": 6, "min_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
        return model.generate(ids, attention_mask=(ids > 2).long(), **how).logits

    (step,) = transformers_attention("llama", call, num_key_value_heads=2)
    assert (step.query.shape[2], step.key.shape[1], step.is_banded) == (1, 2, False)


def test_a_cache_and_its_mask_share_one_symbol():
    def decode(query, keys, values, real):
        assert keys.shape[2] <= real.shape[1] <= keys.shape[2]  # which is all that transformers' code tells Dynamo
        return F.scaled_dot_product_attention(query, keys, values) * real.sum()

    compiled = torch.compile(decode, backend="tvm", options={"strict": True, "tune": "off"})
    with compiler.observe() as seen:
        for length in (11, 12, 30):
            args = [*(torch.randn(1, 2, n, 16) for n in (1, length, length)), torch.rand(1, length)]
            for tensor, axis in zip(args[1:], (2, 2, 1), strict=True):
                torch._dynamo.mark_dynamic(tensor, axis)
            torch.testing.assert_close(compiled(*args), decode(*args), rtol=1e-4, atol=1e-4)
    (run,) = seen
    (step,) = attention_steps(choice.step for choice in run.choices)
    assert len(symbols_of(step)) == 1
