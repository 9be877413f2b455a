"""Attention's dropout: its mask, and that both passes use one mask whichever way each of them runs."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import Run, only_family, relative_error, slow, slow_after
from test_attention_gradients import HOPPER, assert_accurate, bias_problem, causal_problem, gradients, random_problem
from torch.utils.checkpoint import checkpoint

from torch_tvm_backend import errors
from torch_tvm_backend.compiler import observe
from torch_tvm_backend.dispatch.candidates import FAMILIES
from torch_tvm_backend.errors import FallbackWarning
from torch_tvm_backend.frontend import specialize
from torch_tvm_backend.lowering import dropout
from torch_tvm_backend.lowering.attention_dropout import DRAW_SEEDS, FORWARD

aten, FORWARD_FAMILY, P = torch.ops.aten, "hopper_attention", 0.3
EFFICIENT = "aten._scaled_dot_product_efficient_attention.default"


@pytest.fixture
def hopper(cuda_like, monkeypatch):
    """Gives the device. On the CPU, that one's generator stands in for the GPU's."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(dropout, "draw", lambda device, advance: torch.randint(2**60, (2,)) * 4)
    return cuda_like


@pytest.fixture
def in_pytorch(monkeypatch):
    """No kernel is built: each ATen graph runs in PyTorch, as after a failure."""
    monkeypatch.setattr(specialize, "compile_module", lambda *_: None)


def attend(query, key, value, mask=None, *, is_causal=False, kind="cudnn", p=P):
    """Called by name, PyTorch's fused ops can be traced on the CPU too."""
    op = getattr(aten, f"_scaled_dot_product_{kind}_attention")
    mask = mask if mask is None else mask.expand(*query.shape[:3], key.shape[2])
    return op(query, key, value, *(() if kind == "flash" else (mask, True)), p, is_causal)[:1]


causal = partial(attend, is_causal=True)


def next_factors(query, key, p=P):
    """Those that the next attention multiplies its probabilities by. With equal scores, one-hot values show them."""
    with torch.random.fork_rng([query.device] * query.is_cuda):
        seeds, keys = DRAW_SEEDS(query.detach(), key.detach(), False, 0), key.shape[2]
    zeros = [torch.zeros(*query.shape[:2], n, 1, device=query.device) for n in (query.shape[2], keys)]
    one_hot = torch.eye(keys, device=query.device).expand(*query.shape[:2], -1, -1)
    return FORWARD(*zeros, one_hot, None, seeds, p, False, None, [0, 1, 2, 3])[0] * keys


def dense(factors, is_causal, query, key, value, mask=0):
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = query @ key.mT * query.shape[3] ** -0.5 + mask
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return [(torch._safe_softmax(scores, -1) * factors.to(query.dtype)) @ value]


def compiled(function, **options):
    return torch.compile(function, backend="tvm", options={"strict": True, "tune": "off", **options})


def assert_step_uses_one_mask(function, leaves, weights, *, is_causal=True):
    """Both passes are held to float64 with the mask that is due. Gives the result."""
    reference = partial(dense, next_factors(*leaves[:2]), is_causal)
    own = [each.detach().requires_grad_() for each in leaves]
    (result,) = function(*own)
    result.backward(*weights)  # a reentrant checkpoint refuses `torch.autograd.grad`
    assert_accurate([each.grad for each in own], reference, leaves, weights)
    with torch.no_grad():
        want = reference(*(each.double() for each in leaves))
        assert relative_error([result], want) <= 2 * relative_error(reference(*leaves), want)
    return result.detach()


def assert_ran_on_our_kernels(seen, forward=1, backward=1):
    run = Run(None, None, seen)
    assert not [name for name in run.fallbacks if "attention" in name or "seeds" in name]
    assert (run.kernels[FORWARD_FAMILY], run.kernels[HOPPER]) == (forward, backward)


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.93])
def test_the_mask_has_the_right_rate_and_no_correlations(hopper, p):
    query = torch.empty(2, 2, 512, 8, device=hopper())
    factors = next_factors(query, query, p)
    dropped, error = (factors == 0).float(), factors.numel() ** -0.5
    assert abs(dropped.mean() - p) < 4 * error * (p * (1 - p)) ** 0.5
    assert abs(factors.max() * (1 - p) - 1) < 2**-16 / (1 - p)
    places = dropped.view(-1, 32, 16, 32, 16).transpose(2, 3).reshape(-1, 256)  # in a block
    assert (places.mean(0) - p).abs().max() < 6 * (p * (1 - p) / len(places)) ** 0.5
    centred = (dropped - p) / (p * (1 - p)) ** 0.5
    shifts = [(1, 0, 0, 0), (0, 1, 0, 0), *((0, 0, q, k) for q in (0, 1, 2, 8, 9, 16) for k in (0, 1, 2, 7, 8, 9, 16))]
    for shift in filter(any, shifts):
        assert abs((centred * centred.roll(shift, (0, 1, 2, 3))).mean()) < 7 * error, shift


def test_the_mask_does_not_depend_on_the_sizes(hopper):
    query = torch.empty(2, 3, 50, 8, device=hopper())
    part = next_factors(query[:1, :2, :21], query[:, :, :37])
    assert torch.equal(part == 0, next_factors(query, query)[:1, :2, :21, :37] == 0)


def check_random_problem(device, seed, *, large=False):
    rng = random.Random(seed)
    leaves, weights = random_problem(rng, device, (torch.float16, torch.bfloat16)[seed % 2], large=large)
    is_causal, choice = seed % 3 != 1, rng.randrange(840)
    offer = FAMILIES[FORWARD_FAMILY].configs

    def pick(configs):
        return configs and [configs[choice % len(configs)]]

    with only_family(HOPPER, pick, beside=FAMILIES), observe() as seen:
        FAMILIES[FORWARD_FAMILY] = replace(FAMILIES[FORWARD_FAMILY], configs=lambda *step: pick(offer(*step)))
        function = compiled(partial(attend, is_causal=is_causal))
        assert_step_uses_one_mask(function, leaves, weights, is_causal=is_causal)
    assert_ran_on_our_kernels(seen)


@pytest.mark.parametrize("seed", slow_after(1, range(12)))
def test_random_problems(hopper, seed):
    check_random_problem(hopper(cores=1 + seed % 2 * 2), seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12, 18))
def test_larger_random_problems(hopper, seed):
    check_random_problem(hopper(cores=20), seed, large=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "config"),
    [
        (64, {"columns": [128]}),
        (128, {"columns": [64], "grouped": True}),
        (64, {"columns": [128, 128], "grouped": True}),
        (256, {}),
    ],
)
def test_each_design_of_the_backward_pass(hopper, width, config):
    problem = causal_problem(hopper(cores=1), 150, width)
    with only_family(HOPPER, lambda configs: [configs[0] | config], beside=FAMILIES), observe() as seen:
        assert_step_uses_one_mask(compiled(causal), *problem)
    assert_ran_on_our_kernels(seen)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["kernels", "in_pytorch"])
def test_with_the_gradient_of_a_mask(hopper, request, way):
    if way == "in_pytorch":
        request.getfixturevalue(way)
    problem = bias_problem(hopper(), "hqk")
    with observe() as seen:
        assert_step_uses_one_mask(compiled(partial(attend, kind="efficient")), *problem, is_causal=False)
    assert_ran_on_our_kernels(seen, *[way == "kernels"] * 2)


@pytest.mark.slow
def test_no_other_kernel_enters_the_race(hopper):
    """Few queries would suit flash-decoding."""
    (query, *others), (weight,) = causal_problem(hopper(), 40, 16, 2, 2)
    with observe() as seen:
        function = compiled(attend, tune="quick")
        assert_step_uses_one_mask(function, [query[:, :, :4], *others], [weight[:, :, :4]], is_causal=False)
    offers = [set(each.task.configs) for each in Run(None, None, seen).choices if "dropout" in each.step.summary()]
    assert offers == [{FORWARD_FAMILY}, {HOPPER}]


@pytest.mark.slow
@pytest.mark.parametrize("failing", [FORWARD_FAMILY, HOPPER])
def test_a_pass_whose_kernel_fails_keeps_the_mask(hopper, monkeypatch, failing):
    def broken(*_):
        raise RuntimeError("broken on purpose")

    problem = causal_problem(hopper(), 72, 16)
    monkeypatch.setattr(errors, "_warned", set())
    monkeypatch.setitem(FAMILIES, failing, replace(FAMILIES[failing], expand=broken))
    with observe() as seen, pytest.warns(FallbackWarning, match="broken on purpose"):
        assert_step_uses_one_mask(compiled(causal, strict=False), *problem)
    run = Run(None, None, seen)
    assert run.kernels.keys() & {FORWARD_FAMILY, HOPPER} == {FORWARD_FAMILY, HOPPER} - {failing}
    assert len([name for name in run.fallbacks if name.startswith("torch_tvm.attention")]) == 1


@pytest.mark.slow
def test_each_step_draws_anew_and_a_seed_repeats_them_under_deterministic_algorithms(hopper):
    problem, function, results = causal_problem(hopper(), 40, 16), compiled(causal), []
    torch.use_deterministic_algorithms(True)
    try:
        with observe() as seen:
            for _ in range(2):
                torch.manual_seed(5)
                results.append([assert_step_uses_one_mask(function, *problem) for _ in range(3)])
    finally:
        torch.use_deterministic_algorithms(False)
    assert_ran_on_our_kernels(seen)
    assert all(map(torch.equal, *results)) and not torch.equal(*results[0][:2])


@pytest.mark.slow
def test_sizes_that_vary(hopper):
    """`dynamic=True` makes the heads' width a symbol too."""
    device, options = hopper(cores=2), {"strict": True, "tune": "off"}
    function = torch.compile(partial(causal, kind="flash"), backend="tvm", dynamic=True, options=options)
    with observe() as seen:
        for length in (70, 33, 128):
            assert_step_uses_one_mask(function, *causal_problem(device, length, 16, 2, 2))
    assert_ran_on_our_kernels(seen)


def checkpointed(function, **settings):
    return lambda *leaves: [checkpoint(lambda *leaves: function(*leaves)[0], *leaves, **settings)]


def test_a_checkpoint_inside_recomputes_the_mask(hopper, in_pytorch):
    function = compiled(checkpointed(causal, use_reentrant=False))
    assert_step_uses_one_mask(function, *causal_problem(hopper(), 24, 8))


@pytest.mark.slow
def test_a_checkpoint_inside_recomputes_the_mask_in_our_kernels(hopper):
    problem, function = causal_problem(hopper(), 40, 16), compiled(checkpointed(causal, use_reentrant=False))
    with observe() as seen:
        for _ in range(4):
            assert_step_uses_one_mask(function, *problem)
    assert_ran_on_our_kernels(seen, forward=2)


def in_a_backward_pass(function, *leaves):
    """As a reentrant checkpoint's second pass, after a first one in PyTorch."""
    start = torch.ones((), requires_grad=True)
    start.register_hook(lambda _: torch.enable_grad()(function)(*leaves))
    start.backward()


def after_a_pass_without_gradients(function, *leaves):
    """As in gradient caching."""
    with torch.no_grad(), pytest.raises(InterruptedError):
        function(*leaves)
    function(*leaves)


REPEATS = {
    "checkpoint": lambda function, *leaves: checkpoint(function, *leaves, use_reentrant=False),
    "reentrant checkpoint": lambda function, *leaves: checkpoint(function, *leaves, use_reentrant=True),
    "second pass": in_a_backward_pass,
    "gradient caching": after_a_pass_without_gradients,
}


@pytest.mark.parametrize("repeat", REPEATS)
def test_a_pass_that_may_be_repeated_keeps_pytorchs_op(hopper, monkeypatch, repeat):
    """Even after the function has been compiled with our mask."""
    leaves = [each.requires_grad_() for each in causal_problem(hopper(), 24, 8, 2, 2)[0]]
    function = compiled(partial(attend, kind="efficient"))
    assert attention_ops(monkeypatch, function, leaves) == {str(FORWARD)}
    assert attention_ops(monkeypatch, partial(REPEATS[repeat], function), leaves) == {EFFICIENT}


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_outside_gives_eagers_gradients(hopper, reentrant):
    def layer(*leaves):
        return [F.scaled_dot_product_attention(*leaves, dropout_p=P, is_causal=True)]

    def step(function):
        torch.manual_seed(3)
        own = [each.detach().requires_grad_() for each in leaves]
        checkpointed(function, use_reentrant=reentrant)(*own)[0].backward(*weights)
        return [each.grad for each in own]

    leaves, weights = causal_problem(hopper(), 200, 64, 2, 2)
    assert relative_error(step(compiled(layer)), step(layer)) < 5e-3


def test_seeds_are_saved_under_a_memory_budget_of_nothing(hopper, in_pytorch):
    with torch._functorch.config.patch(activation_memory_budget=0):
        assert_step_uses_one_mask(compiled(causal), *causal_problem(hopper(), 24, 8))


@pytest.mark.slow
def test_operands_with_repeats_or_unaligned_rows(hopper):
    """One head of keys serves the whole batch, and the queries start at an odd address."""
    device = hopper()
    query, key, weight = (
        torch.randn(n, n, 40, width, device=device).half() for n, width in ((2, 17), (1, 16), (2, 16))
    )

    def spread(query, key):
        return query[..., 1:], *[(key * 2).expand(2, 2, -1, -1)] * 2

    factors = next_factors(query, key)
    with observe() as seen:
        got = gradients(compiled(lambda *x: attend(*spread(*x))), [query, key], [weight])
    assert_accurate(got, lambda *x: dense(factors, False, *spread(*x)), [query, key], [weight])
    assert_ran_on_our_kernels(seen)


@pytest.mark.slow
def test_compiled_autograd_keeps_the_mask(hopper):
    leaves, weights = causal_problem(hopper(), 40, 16)
    reference = partial(dense, next_factors(*leaves[:2]), True)
    (result,) = compiled(causal)(*(each.requires_grad_() for each in leaves))
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled(lambda: result.backward(*weights))()
    assert_accurate([each.grad for each in leaves], reference, leaves, weights)


@pytest.mark.slow
def test_batched_gradients_keep_the_mask(hopper):
    leaves, (weight,) = causal_problem(hopper(), 40, 16)
    (result,) = compiled(causal)(*(each.requires_grad_() for each in leaves))
    batched = torch.autograd.grad(result, leaves, torch.stack([weight, -weight]), True, is_grads_batched=True)
    assert relative_error([-each[1] for each in batched], torch.autograd.grad(result, leaves, weight)) < 5e-3


def test_equal_calls_draw_their_own_masks_and_advance_the_generator_as_in_eager(hopper, in_pytorch, monkeypatch):
    leaves, draw, advances = causal_problem(hopper(), 23, 8, 3, 3)[0], dropout.draw, []
    monkeypatch.setattr(dropout, "draw", lambda device, advance: advances.append(advance) or draw(device, advance))
    function = compiled(lambda *x: [attend(*x, kind=kind)[0] * 2 for kind in ("cudnn", "cudnn", "flash")])
    assert not torch.equal(*function(*(each.requires_grad_() for each in leaves))[:2])
    assert advances == [3 * 23 * 23 + 1] * 2 + [3 * 32]


def attention_ops(monkeypatch, function, leaves):
    """Those in the last forward graph that a call reaches, which is not run."""
    targets = set()

    def stop(module, *_):
        targets.clear()
        targets.update(str(node.target) for each in module.modules() for node in each.graph.nodes)
        raise InterruptedError

    monkeypatch.setattr(specialize, "compile_module", stop)
    with pytest.raises(InterruptedError):
        function(*leaves)
    return {name for name in targets if "attention" in name}


@pytest.mark.parametrize(
    ("arch", "width", "dtype", "p"),
    [
        ("sm_90", 8, torch.float32, P),
        slow("sm_90", 264, torch.float16, P),
        slow("sm_90", 8, torch.float16, 1e-6),
        slow("sm_80", 8, torch.float16, P),
    ],
)
def test_other_calls_keep_pytorchs_ops(hopper, monkeypatch, arch, width, dtype, p):
    if arch != "sm_90" and torch.cuda.is_available():
        pytest.skip("the card is what it is")
    leaves = [each.requires_grad_() for each in causal_problem(hopper(arch), 24, width, 2, 2, dtype)[0]]
    assert attention_ops(monkeypatch, compiled(partial(attend, kind="efficient", p=p)), leaves) == {EFFICIENT}


@pytest.mark.slow
@pytest.mark.parametrize("grad", [False, True])
def test_a_nested_region_keeps_pytorchs_ops_with_and_without_gradients(hopper, monkeypatch, grad):
    leaves = [each.requires_grad_() for each in causal_problem(hopper(), 24, 8, 2, 2)[0]]
    region = torch.compiler.nested_compile_region(lambda *x: attend(*x, kind="efficient")[0] * 2)
    with torch.set_grad_enabled(grad):
        assert attention_ops(monkeypatch, compiled(lambda *x: region(*x) + region(*x)), leaves) == {EFFICIENT}


def calls_of(seen):
    return [[call.name for call in each.program.main.plan.calls().values()] for each in seen]


@pytest.mark.slow
@pytest.mark.parametrize("verify", [False, True])
def test_a_layer_reads_the_generator_once(hopper, monkeypatch, verify):
    """Its constant mask becomes the flag, and its repeated heads are not copied. `verify` runs the graph in PyTorch
    too, so with it our seeds and masks are held to those of the fallback."""
    device = hopper()
    x, weight = (torch.randn(shape, device=device).half().requires_grad_() for shape in ((2, 40, 32), (32, 64)))
    state = [0]

    def draw(_, advance):
        state[0] += advance
        return torch.tensor([-7, state[0] - advance], device=device)

    def layer(x):
        query, *shared = (each.transpose(1, 2) for each in (x @ weight / 6).view(2, 40, 4, 16).split([2, 1, 1], 2))
        key, value = (each[:, :, None].expand(-1, -1, 2, -1, -1).clone().flatten(1, 2) for each in shared)
        mask = torch.full((40, 40), -torch.inf, device=device, dtype=x.dtype).triu(1)
        return x + attend(query, key, value, mask)[0].transpose(1, 2).reshape(x.shape)

    if not verify:
        monkeypatch.setattr(dropout, "draw", draw)
    function = layer if verify else lambda x: layer(layer(x))
    with observe() as seen:
        got = gradients(lambda x, _: [compiled(function, verify=verify)(x)], [x, weight], [x.detach()])
    steps = [each.step for each in Run(None, None, seen).choices if "dropout" in each.step.summary()]
    forwards = (getattr(each, "forward", each) for each in steps)
    assert {(each.causal, each.mask, each.key.shape[1]) for each in forwards} == {(True, None, 1)}
    assert_ran_on_our_kernels(seen, *[2 - verify] * 2)
    if not verify:
        assert [names.count("generator_state") for names in calls_of(seen)] == [1, 0]
        assert state == [2 * 2 * 2 * 40 * 40]
        state[0] = 0
        torch._dynamo.reset()
        monkeypatch.setattr(specialize, "compile_module", lambda *_: None)
        want = gradients(lambda x, _: [compiled(function)(x)], [x, weight], [x.detach()])
        assert relative_error(got, want) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_each_pass_is_one_cuda_graph_and_later_dropouts_are_eagers(hopper, backend):
    def layer(*leaves):
        out = F.scaled_dot_product_attention(*leaves, dropout_p=P, is_causal=True)
        return out, torch.native_dropout(leaves[0].detach() * 2, 0.5, True)[1]

    def first_result(*leaves):
        out, mask = function(*leaves)
        masks.append(mask)
        return [out]

    problem, function, masks = causal_problem(hopper(cores=20), 200, 64, 2, 2, torch.bfloat16), compiled(layer), []
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)), observe() as seen:
        torch.manual_seed(3)
        results = [assert_step_uses_one_mask(first_result, *problem) for _ in range(5)]
        torch.manual_seed(3)
        eager = [layer(*problem[0])[1] for _ in range(5)]
    assert_ran_on_our_kernels(seen)
    assert calls_of(seen) == [["generator_state"], []]
    assert all(each.program.replays for each in seen) and not torch.equal(*results[-2:])
    assert all(map(torch.equal, masks, eager))
