"""Cross-entropy and attention, rewritten together with their gradients."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from support import assert_as_accurate_as_eager, compile_and_run, relative_errors
from torch.testing import assert_close

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.frontend import specialize
from torch_tvm_backend.frontend.training import decompositions
from torch_tvm_backend.frontend.training.joint import attention_dropout
from torch_tvm_backend.frontend.training.joint.editing import argument
from torch_tvm_backend.ir.size import hint
from torch_tvm_backend.ir.steps import Call

aten = torch.ops.aten


@pytest.fixture
def graphs(monkeypatch):
    """The ATen graphs, which then run in PyTorch: the rewrites are tested, and no kernel is built."""
    seen = []
    monkeypatch.setattr(specialize, "compile_module", lambda module, *_: seen.append(module.graph))
    return seen


def compiled(function):
    return torch.compile(function, backend="tvm", options={"strict": True, "tune": "off"})


def with_gradients(function, tensors, dtype=None):
    tensors = [tensor.detach().to(dtype or tensor.dtype).requires_grad_() for tensor in tensors]
    result = function(*tensors)
    upstream = torch.arange(result.numel(), device=result.device).view(result.shape) % 3 + 1
    return result.detach(), *torch.autograd.grad(result, tensors, upstream.to(result.dtype))


def assert_within_bound(function, *tensors):
    got, eager = with_gradients(compiled(function), tensors), with_gradients(function, tensors)
    want = with_gradients(function, tensors, torch.float64)
    assert [(each.dtype, each.stride()) for each in got] == [(each.dtype, each.stride()) for each in eager]
    for ours, theirs in zip(relative_errors(got, want), relative_errors(eager, want), strict=True):
        assert ours <= 2 * theirs + 1e-6


def assert_like_eager_at_any_size(function, *calls):
    """`calls` has the shapes of the arguments of each. One graph has to serve them all."""
    run = compiled(function)
    for number, shapes in enumerate(calls):
        tensors = [torch.randn(shape) for shape in shapes]
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            assert_close(with_gradients(run, tensors), with_gradients(function, tensors), rtol=1e-4, atol=1e-4)


def ops(graphs):
    return {str(node.target).split(".")[1] for graph in graphs for node in graph.nodes if "aten." in str(node.target)}


def labels(rows, classes, device="cpu"):
    return torch.randint(classes, (rows,), device=device).index_fill(0, torch.tensor([1], device=device), -100)


@pytest.mark.parametrize(("reduction", "weighted"), [("mean", True), ("sum", False), ("none", True)])
def test_cross_entropy_far_from_zero(graphs, reduction, weighted):
    target, weight = labels(9, 7), torch.rand(7)

    def loss(logits):
        return F.cross_entropy(logits, target, weight.to(logits.dtype) if weighted else None, reduction=reduction)

    assert_within_bound(loss, torch.randn(9, 7) + 1000)
    assert not any("softmax" in op or "nll" in op for op in ops(graphs))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("reduction", "weighted"), [("mean", True), ("sum", False), ("none", True)])
def test_a_validation_loss_stores_no_log_probabilities(device, reduction, weighted, dynamic):
    def loss(logits, target, weight):
        return F.cross_entropy(logits, target, weight if weighted else None, reduction=reduction)

    args = torch.randn(9, 70, device=device) + 1000, labels(9, 70, device), torch.rand(70, device=device)
    run = compile_and_run(loss, *args, dynamic=dynamic)
    results = (out for choice in run.choices for out in choice.step.outputs())
    assert not run.fallbacks and all(hint(out.buffer.size) < 9 * 70 for out in results)
    assert_as_accurate_as_eager(run.output, loss, *args)


def test_a_validation_loss_refuses_what_eager_does():
    with pytest.raises(IndexError, match="out of bounds"):
        compile_and_run(lambda x, y: F.cross_entropy(x, y), torch.randn(3, 4), torch.arange(2, 5))
    with pytest.raises(RuntimeError, match="expected scalar type"):
        args = torch.randn(3, 4), torch.arange(3), torch.ones(4).double()
        compile_and_run(lambda x, y, weight: F.cross_entropy(x, y, weight), *args, tune="off")


def test_a_validation_loss_has_eagers_nans_and_infinities():
    def loss(logits, target):
        return F.cross_entropy(logits, target, reduction="none")

    logits, target = torch.randn(6, 5), torch.tensor([0, 1, 2, 3, 4, -100])
    logits[0, 0], logits[1], logits[2, 0], logits[3, 1], logits[4, 0] = -inf, -inf, inf, nan, -inf
    logits[5] = nan
    run = compile_and_run(loss, logits, target)
    assert not run.fallbacks
    assert_close(run.output, loss(logits, target), equal_nan=True)


def test_label_smoothing_is_left_as_it_is(graphs):
    target = labels(9, 7)
    assert_within_bound(lambda logits: F.cross_entropy(logits, target, label_smoothing=0.1), torch.randn(9, 7))
    assert "_log_softmax" in ops(graphs)


@pytest.mark.parametrize("transposed", [False, True])
def test_an_odd_vocabulary_is_padded_and_never_widened(device, transposed, request):
    if transposed:
        request.getfixturevalue("graphs")
    target = labels(12, 1027, device)

    def loss(x, weight, bias):
        logits = torch.addmm(bias, x.flatten(0, 1), weight) if transposed else F.linear(x, weight, bias)
        return F.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)).view(12, -1), target)

    shapes = (3, 4, 8), (8, 1027) if transposed else (1027, 8), (1027,)
    with observe() as seen:
        assert_within_bound(loss, *(torch.randn(shape, device=device).bfloat16() for shape in shapes))
    results = (out for each in seen for choice in each.choices for out in choice.step.outputs())
    as_large = {(out.dtype, out.buffer.size) for out in results if out.buffer.size >= 12 * 1027}
    assert transposed or ("bfloat16", 12 * 1088) in as_large
    assert not any(dtype == "float32" for dtype, _ in as_large)


def test_returned_logits_are_cut_from_the_padded_ones_and_may_have_a_gradient(graphs):
    target = labels(12, 1027)

    def loss_and_logits(x, weight):
        logits = F.linear(x, weight)
        return F.cross_entropy(logits.flatten(0, 1), target), logits

    def both(function):
        return lambda *args: torch.add(*function(*args))

    tensors = torch.randn(3, 4, 8), torch.randn(1027, 8)
    got, want = (with_gradients(both(each), tensors) for each in (compiled(loss_and_logits), loss_and_logits))
    assert max(relative_errors(got, want)) < 1e-5
    products = [
        node for graph in graphs for node in graph.nodes if node.target in (aten.mm.default, aten.addmm.default)
    ]
    assert len(products) == 3 and all(1027 not in node.args[-1].meta["val"].shape for node in products)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("classes", [lambda n: 7, lambda n: 1027, lambda n: n + 4], ids=["7", "padded", "varying"])
def test_cross_entropy_at_any_size(graphs, classes, reduction):
    def loss(x, weight):
        logits = F.linear(x, weight).flatten(0, 1)
        return F.cross_entropy(logits, torch.arange(len(logits)) % 7, ignore_index=1, reduction=reduction)

    assert_like_eager_at_any_size(loss, *([(3, n, 8), (classes(n), 8)] for n in (5, 6, 11, 2)))
    assert not any("softmax" in op or "nll" in op for op in ops(graphs))
    assert ("constant_pad_nd" in ops(graphs[2:])) == (classes(0) == 1027)


def test_a_label_out_of_range_is_refused():
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(lambda x, y: F.cross_entropy(x, y))(torch.randn(3, 4, requires_grad=True), torch.arange(2, 5))


def attention_with(mask, **how):
    def attend(query, key, value):
        at = torch.arange(query.shape[2], device=query.device)
        return F.scaled_dot_product_attention(query, key, value, mask(at[:, None], at), **how)

    return attend


_MASKS = {
    "causal": (lambda row, column: column <= row, (True, False)),
    "everything": (lambda row, column: column + row >= 0, (False, False)),
    "window": (lambda row, column: (column <= row) & (column > row - 5), (False, True)),
}


@pytest.mark.parametrize("name", _MASKS)
def test_known_masks_become_the_causal_flag(device, graphs, name):
    mask, expected = _MASKS[name]
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    assert_within_bound(
        attention_with(mask), *(torch.randn(2, 2, 64, 64, device=device, dtype=dtype) for _ in range(3))
    )
    calls = [node for graph in graphs for node in graph.nodes if "scaled_dot_product" in str(node.target)]
    assert len(calls) == 2
    for node in calls:
        given = dict(zip((each.name for each in node.target._schema.arguments), node.args, strict=False)) | node.kwargs
        assert (given.get("is_causal", False), bool(given.get("attn_mask") or given.get("attn_bias"))) == expected


@pytest.mark.parametrize(
    ("mask", "expected"),
    [*_MASKS.values(), (lambda row, column: (column <= row) & (column > row - 40), (False, True))],
    ids=[*_MASKS, "causal at the first sizes"],
)
def test_known_masks_become_the_causal_flag_at_any_size(graphs, mask, expected):
    attend = attention_with(mask)
    assert_like_eager_at_any_size(attend, *([(1, 2, length, 8)] * 3 for length in (9, 12, 70, 3)))
    calls = [node for graph in graphs[2:] for node in graph.nodes if "scaled_dot_product" in str(node.target)]
    assert {(argument(node, "is_causal"), bool(argument(node, "attn_mask"))) for node in calls} == {expected}


def test_a_mask_is_checked_again_beyond_the_range_in_which_it_was_causal(graphs):
    attend = attention_with(lambda row, column: (column <= row) & (column > row - 520))
    run = compiled(attend)
    for length in (9, 12, 600):
        tensors = [torch.randn(1, 1, length, 8) for _ in range(3)]
        assert_close(with_gradients(run, tensors), with_gradients(attend, tensors), rtol=1e-4, atol=1e-4)
    calls = [node for graph in graphs for node in graph.nodes if "scaled_dot_product" in str(node.target)]
    assert [argument(node, "is_causal") for node in calls] == [True] * 4 + [False] * 2


@pytest.mark.parametrize("scale", [-1.0, 0.0])
def test_a_causal_mask_stays_under_a_scale_that_is_not_positive(device, graphs, scale):
    attend, tensors = attention_with(_MASKS["causal"][0], scale=scale), torch.randn(3, 1, 2, 16, 8, device=device)
    assert_close(with_gradients(compiled(attend), tensors), with_gradients(attend, tensors))


def repeated(heads, times):
    """As transformers spells it."""
    batch, count, length, width = heads.shape
    return heads[:, :, None].expand(batch, count, times, length, width).reshape(batch, count * times, length, width)


def heads_attended_to(graphs):
    calls = [node for graph in graphs for node in graph.nodes if "scaled_dot_product" in str(node.target)]
    return [node.args[1 + ("backward" in str(node.target))].meta["val"].shape[1] for node in calls]


@pytest.mark.parametrize("shared", [1, 2])
@pytest.mark.parametrize("name", _MASKS)
def test_repeated_keys_and_values_are_read_where_they_are(device, graphs, name, shared):
    attend, dtype = attention_with(_MASKS[name][0]), torch.bfloat16 if device == "cuda" else torch.float32

    def grouped(query, key, value):
        return attend(query, repeated(key.sin(), 6 // shared), repeated(value.sin(), 6 // shared))

    assert_within_bound(grouped, *(torch.randn(2, n, 64, 64, device=device, dtype=dtype) for n in (6, shared, shared)))
    if shared > 1 and not any("efficient" in op for op in ops(graphs)):
        assert heads_attended_to(graphs) == [shared, shared]


def test_repeated_heads_that_something_else_reads_too_keep_their_copies(graphs):
    def grouped(query, key, value):
        key, value = repeated(key, 2), repeated(value, 2)
        return F.scaled_dot_product_attention(query, key, value) + key.sin()

    assert_within_bound(grouped, *(torch.randn(2, n, 16, 8) for n in (4, 2, 2)))
    assert heads_attended_to(graphs) == [4, 4]


def test_repeated_heads_of_any_length(graphs):
    def grouped(query, key, value):
        return F.scaled_dot_product_attention(query, repeated(key, 2), repeated(value, 2), is_causal=True)

    run = compiled(grouped)
    for length in (16, 24, 9):
        tensors = [torch.randn(2, n, length, 8) for n in (4, 2, 2)]
        assert_close(with_gradients(run, tensors), with_gradients(grouped, tensors))
    assert heads_attended_to(graphs) == [2] * 4


def test_repeated_heads_need_not_all_have_gradients(graphs):
    key = torch.randn(2, 2, 16, 8)

    def grouped(query, value):
        return F.scaled_dot_product_attention(query, repeated(key.to(query.dtype), 2), repeated(value, 2))

    assert_within_bound(grouped, torch.randn(2, 4, 16, 8), torch.randn(2, 2, 16, 8))
    assert heads_attended_to(graphs) == [2, 2]


@pytest.mark.parametrize(
    ("first", "second", "is_partition"),
    [
        (slice(4), slice(4, None), True),
        (slice(-4, None), slice(-4), True),
        (slice(4), slice(3, 7), False),
        (slice(0, 8, 2), slice(1, 8, 2), False),
    ],
)
def test_gradients_of_slices_that_make_up_a_tensor_are_concatenated(graphs, first, second, is_partition):
    assert_within_bound(lambda x: x[:, first].sin() * x[:, second], torch.randn(3, 8, 5))
    assert ("cat" in ops(graphs), "slice_backward" in ops(graphs)) == (is_partition, not is_partition)


@pytest.mark.parametrize(("places", "is_whole"), [((2, 0, 1), True), ((0, 1, 1), False), ((0, 2), False)])
def test_gradients_of_an_unpacked_tensor_are_stacked(graphs, places, is_whole):
    assert_within_bound(lambda x: sum(x[:, at].sin() * (n + 1) for n, at in enumerate(places)), torch.randn(4, 3, 5))
    assert ("stack" in ops(graphs), "select_backward" in ops(graphs)) == (is_whole, not is_whole)


@pytest.mark.parametrize(
    ("function", "is_partition"),
    [
        (lambda x: x[..., :4].sin() * x[..., 4:], True),
        (lambda x: x[:1].sin() * x[1:], True),
        (lambda x: x[:-1].sin() * x[1:], False),
    ],
)
def test_gradients_of_slices_at_any_size(graphs, function, is_partition):
    assert_like_eager_at_any_size(function, *([(n, 8)] for n in (5, 6, 11, 3)))
    assert ("cat" in ops(graphs[2:]), "slice_backward" in ops(graphs[2:])) == (is_partition, not is_partition)


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_attention_stays_in_the_cuda_graph(monkeypatch, backend, dropout):
    """But for a forward pass in which PyTorch's op draws, and for the kernel that keeps its seed on the CPU."""
    monkeypatch.setattr(attention_dropout, "_has_kernels", lambda forward: False)

    def attend(x):
        return F.scaled_dot_product_attention(x * 2, x + 1, x - 1, dropout_p=dropout, is_causal=True) * 2

    x, run = torch.randn(2, 2, 128, 64, device="cuda", dtype=torch.bfloat16) / 4, compiled(attend)
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)), observe() as seen:
        for seed in range(5):
            torch.manual_seed(seed)
            got = with_gradients(run, [x])
            torch.manual_seed(seed)
            assert max(relative_errors(got, with_gradients(attend, [x]))) < 0.02
    forward, backward = (len(each.program.main.sections) for each in seen)
    assert (forward > 1, backward > 1) == (dropout > 0, dropout > 0 and backend == "EFFICIENT_ATTENTION")


def test_gradients_from_pytorchs_decompositions(device, monkeypatch):
    monkeypatch.setattr(decompositions, "is_worth_decomposing", lambda grad: True)
    tokens = torch.randint(5, (3, 4), device=device)

    def network(table, weight, bias, slope):
        return F.prelu(F.group_norm(F.embedding(tokens, table, padding_idx=0), 2, weight, bias), slope)

    tensors = [torch.randn(shape, device=device) for shape in ((5, 6), (4,), (4,), (4,))]
    with observe() as seen:
        assert_close(with_gradients(compiled(network), tensors), with_gradients(network, tensors), rtol=1e-4, atol=1e-4)
    assert {choice.step.name for choice in seen[1].choices if isinstance(choice.step, Call)} <= {"check_indices"}


def test_a_tied_embedding_adds_its_rows_to_the_other_gradient(graphs, monkeypatch):
    monkeypatch.setattr(decompositions, "is_worth_decomposing", lambda grad: True)
    tokens = torch.randint(5, (9,))
    assert_within_bound(lambda table: F.embedding(tokens, table).sin() @ table.t(), torch.randn(5, 4))
    assert "_unsafe_index_put" in ops(graphs) and "new_zeros" not in ops(graphs)


def ranks_of(order, values=None):
    ranks = torch.empty_like(order)
    ranks[order] = torch.arange(len(order)) if values is None else values
    return ranks


def accumulating_puts(graphs):
    puts = (node for graph in graphs for node in graph.nodes if "index_put." in str(node.target))
    return sum(bool(argument(node, "accumulate")) for node in puts)


@pytest.mark.parametrize("seed", range(3))
def test_the_gradient_of_a_gather_by_a_permutation_is_a_gather(graphs, seed):
    repeats, rest = (3, 1, 2)[seed], ((5,), (), (2, 4))[seed]

    def experts(x):
        scores = (x.detach().reshape(len(x), -1)[:, :1] * torch.arange(1, repeats + 1)).sin()
        order = scores.flatten().sort(stable=seed == 1, descending=seed == 2).indices
        rows = x[order // repeats].sin().cumsum(0)
        return rows if seed == 2 else rows[ranks_of(order)]

    assert_like_eager_at_any_size(experts, *([(n, *rest)] for n in (6, 7, 11)))
    assert len(graphs) >= 4 and accumulating_puts(graphs) == 0


@pytest.mark.parametrize(
    "index",
    [
        lambda order: order % 4,
        lambda order: order // 3,
        lambda order: order[:4] // 2,
        lambda order: ranks_of(order, order // 2),
        lambda order: order.view(2, 4).sort().indices.flatten(),
        lambda order: (order // 2).sort().values,
    ],
    ids=["remainders", "unequal runs", "a part", "no inverse", "by rows", "values"],
)
def test_near_misses_of_a_permutation(graphs, index):
    assert_within_bound(lambda x: x[index(x.detach().flatten().argsort())].sin(), torch.randn(4, 2))
    assert accumulating_puts(graphs) == 1
