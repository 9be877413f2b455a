"""Which masks become the causal flag, and which repeated heads are read in place, in training and in inference."""

import pytest
import torch
import torch.nn.functional as F
from attention_support import attention_steps, optimized_steps
from torch.testing import assert_close

from torch_tvm_backend.frontend import specialize
from torch_tvm_backend.frontend.training.joint.editing import argument, fake

LENGTH = 12
SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 9}


def in_training(monkeypatch, function, *args, weights=None):
    """(causal, masked, key heads), on which the forward and the backward op agree. The graphs run in PyTorch."""
    graphs, weights = [], weights or args
    monkeypatch.setattr(specialize, "compile_module", lambda module, *_: graphs.append(module.graph))
    compiled = torch.compile(function, backend="tvm", fullgraph=True, options={"strict": True})
    got, want = ((out := run(*args), torch.autograd.grad(out.sin().sum(), weights)) for run in (compiled, function))
    assert_close(got, want, rtol=1e-4, atol=1e-4)
    forward, backward = (
        (argument(node, "is_causal"), bool(argument(node, "attn_mask")), fake(argument(node, "key")).shape[1])
        for graph in graphs
        for node in graph.nodes
        if "scaled_dot_product" in str(node.target)
    )
    assert forward == backward
    return forward


def in_inference(function, *args):
    (step,) = attention_steps(optimized_steps(function, *args))
    return step.causal, step.mask is not None, step.key.shape[1]


@pytest.mark.parametrize(
    ("kind", "changes", "padded", "expected"),
    [
        ("Llama", {"num_key_value_heads": 2}, False, (True, False, 2)),
        ("Qwen3", {"num_key_value_heads": 2, "head_dim": 16}, True, (False, True, 2)),
        ("GPT2", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}, False, (True, False, 4)),
        ("Bert", {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}, False, (False, False, 4)),
    ],
)
@pytest.mark.parametrize("any_size", [False, True])
def test_transformers_models(monkeypatch, kind, changes, padded, expected, any_size):
    transformers = pytest.importorskip("transformers")
    model = getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**SIZES | changes))
    ids = torch.randint(9, (2, LENGTH))
    torch._dynamo.maybe_mark_dynamic(ids, [1] * any_size)

    def run(ids):
        return model(ids, attention_mask=ids > 0 if padded else None, use_cache=False)[0]

    assert in_training(monkeypatch, run, ids, weights=[model.get_input_embeddings().weight]) == expected
    model.eval()
    # Only our kernels take a flag beside a mask.
    assert any_size or in_inference(run, ids) == (kind != "Bert", *expected[1:])


def distance():
    return torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]


def filled_above(diagonal, fill):
    return torch.full((LENGTH, LENGTH), fill).triu(diagonal)


CAUSAL, DROPPED, KEPT = (True, False), (False, False), (False, True)
MASKS = {
    "literal": (lambda: torch.tensor([[j <= i for j in range(LENGTH)] for i in range(LENGTH)]), CAUSAL),
    "literal zero": (lambda: torch.where(distance() <= 0, torch.tensor(0.0), -torch.inf), CAUSAL),
    "through float64": (lambda: (distance() <= 0).double().log().float(), CAUSAL),
    "lowest float": (lambda: filled_above(1, torch.finfo(torch.float32).min), CAUSAL),
    "one row of zeros": (lambda: torch.zeros(1, LENGTH), DROPPED),
    "one hidden key": (lambda: torch.arange(LENGTH)[None] != 3, KEPT),
    "shifted": (lambda: distance() <= 1, KEPT),
    "transposed": (lambda: distance() >= 0, KEPT),
    "a hole": (lambda: (distance() <= 0) & ((distance() != -3) | (torch.arange(LENGTH) != 5)), KEPT),
    "one head differs": (lambda: torch.stack([distance() <= 0, distance() <= 1])[None], KEPT),
    "a weak bias": (lambda: filled_above(1, -3.0), KEPT),
    "a bias below the diagonal": (lambda: filled_above(1, -torch.inf) + distance().clamp(max=0), KEPT),
}


@pytest.mark.parametrize("name", MASKS)
def test_only_a_constant_mask_that_equals_a_flag_is_dropped_in_training(monkeypatch, name):
    build, expected = MASKS[name]
    x = torch.randn(1, 2, LENGTH, 8, requires_grad=True)
    assert in_training(monkeypatch, lambda x: F.scaled_dot_product_attention(x, x, x, build()), x)[:2] == expected


def repeat_kv(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(x.shape[0], 4, *x.shape[2:])


def tile(x):
    return x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)


@pytest.mark.parametrize(
    ("for_key", "for_value", "heads"),
    [
        (repeat_kv, lambda x: x.repeat_interleave(2, 1), 2),
        (tile, tile, 4),
        (repeat_kv, tile, 4),
    ],
)
def test_only_heads_that_are_interleaved_are_shared(monkeypatch, for_key, for_value, heads):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, for_key(key), for_value(value))

    args = [torch.randn(2, n, LENGTH, 8, requires_grad=True) for n in (4, 2, 2)]
    assert in_training(monkeypatch, attend, *args) == in_inference(attend, *args) == (False, False, heads)
