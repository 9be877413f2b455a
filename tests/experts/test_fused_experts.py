"""What a grouped product takes in, and its gradients: seeded random shapes and routings against float64."""

import itertools
import random
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from any_size import assert_like_eager
from emulator import small_gpu
from fused_steps import fused_steps
from support import Run, compile_and_run, only_family, relative_errors, slow, slow_after
from test_grouped_products import ends_of, routings
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

import torch_tvm_backend
from torch_tvm_backend.compiler import observe
from torch_tvm_backend.dispatch.candidates import expand, offered
from torch_tvm_backend.ir.steps import Call
from torch_tvm_backend.lowering import Settings, lower
from torch_tvm_backend.ops.grouped_matmul import GroupedMatmul
from torch_tvm_backend.passes.fusion.gathered_rows import weigh_rows_in_their_sum

ARCHITECTURES = {"hopper_grouped": "sm_90", "ampere_grouped": "sm_80"}


def grouped_mm(x, weight, ends):
    return torch._grouped_mm(x, weight, ends)


def group_by_group(x, weight, ends):
    spans = zip([0, *ends.tolist()], ends.tolist(), strict=False)
    if weight.dim() == 2:
        return torch.stack([x[:, start:end] @ weight[start:end] for start, end in spans])
    return torch.cat([x[start:end] @ each for each, (start, end) in zip(weight, spans, strict=True)])


def assert_accurate(got, function, *args):
    """At most twice eager's error. PyTorch's grouped product has no float64."""
    wide = tree_map_only(torch.Tensor, lambda t: t.double() if t.dtype == torch.bfloat16 else t, args)
    with mock.patch.object(torch, "_grouped_mm", group_by_group):
        want, eager = function(*wide), function(*args)
    assert all(a <= 2 * b for a, b in zip(relative_errors(got, want), relative_errors(eager, want), strict=True))


def again(run, *args):
    """With the same kernels: another grad mode would compile anew."""
    with torch.no_grad(), observe() as seen:
        output = run.function(*args)
    assert not seen
    return output


def normal(device, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(device, torch.bfloat16)


def products_in(steps):
    return [step for step in steps if isinstance(step, GroupedMatmul)]


def halves(x, weight, bias, ends):
    gate, up = (grouped_mm(x, weight, ends) + bias).chunk(2, 1)
    return F.silu(gate) * up


def alternate_columns(x, weight, bias, ends):
    both = grouped_mm(x, weight, ends) + bias
    return both[:, 1::2].clamp(max=1).sigmoid() * (both[:, ::2] + 1)


def two_products(x, weight, bias, ends):
    up, gate = (grouped_mm(x, each, ends) for each in weight.chunk(2, 2))
    return F.gelu(gate) * up + bias.chunk(2, 1)[0]


def no_gate(x, weight, bias, ends):
    return grouped_mm(x, weight, ends) + bias


GATES = [halves, alternate_columns, two_products, no_gate]


def layer(gate):
    def function(tokens, ids, dropped, weight, bias, picks, scale, ends):
        return gate(tokens[ids].masked_fill(dropped[:, None], 0), weight, bias[picks], ends) * scale[:, None]

    return function


def layer_operands(device, picks, groups, depth, columns, *, by_column):
    rows, tokens = len(picks), len(picks) // 3 + 1
    weight = normal(device, groups, columns, depth, scale=depth**-0.5).mT
    lookup = torch.randint(-tokens, tokens, (rows,), device=device), torch.rand(rows, device=device) < 0.2
    weights = weight.contiguous() if by_column else weight, normal(device, groups, columns)
    return normal(device, tokens, depth), *lookup, *weights, picks, normal(device, rows), ends_of(picks, groups)


def check_random_layer(device, family, seed, *, large=False):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    gate, groups = GATES[seed % 4], rng.choice((8, 64, 130) if large else (2, 3, 5))
    rows = rng.randint(2, 2 * groups) if family == "direct" else rng.choice((7, (161 if large else 53) * groups + 3))
    depth, columns = (
        rng.randint(1, 12 if large else 3) * unit
        for unit in (64 if seed // 8 % 2 == 0 else 40, 208 if seed % 3 and family != "hopper_grouped" else 192)
    )
    by_column, choice = (seed + seed // 4) % 2, rng.randrange(60)
    calls = [
        layer_operands(device, p, groups, depth, columns, by_column=by_column) for p in routings(rows, groups, device)
    ]
    with only_family(family, lambda configs: [configs[choice % len(configs)]]):
        run = compile_and_run(layer(gate), *calls[0], tune="off")
    (product,) = products_in(choice.step for choice in run.choices)
    assert run.kernels[family] == 1 and product.rows and bool(product.gate) == (gate is not no_gate)
    for args in calls:
        assert_accurate(again(run, *args), layer(gate), *args)


@pytest.mark.parametrize("seed", slow_after(2, range(32)))
def test_on_hopper(cuda_like, seed):
    check_random_layer(cuda_like(), "hopper_grouped", seed)


@pytest.mark.parametrize("seed", slow_after(1, range(16)))
def test_with_mma_sync(cuda_like, seed):
    check_random_layer(cuda_like("sm_80", cores=2), "ampere_grouped", seed)


@pytest.mark.parametrize("family", ["direct", "grouped_library"])
@pytest.mark.parametrize("seed", slow_after(0, range(8)))
def test_without_a_template(cuda_like, family, seed):
    check_random_layer(cuda_like(), family, seed)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_larger_ones(cuda_like, family):
    for seed in range(32, 40):
        torch.compiler.reset()
        check_random_layer(cuda_like(ARCHITECTURES[family], cores=132), family, seed, large=True)


@pytest.mark.slow
def test_every_candidate_of_a_race_is_right_for_tokens_that_vary(cuda_like):
    device, function = cuda_like(), layer(halves)
    calls = [small_layer_operands(rows, device) for rows in (150, 171)]
    for tensor in (calls[0][n] for n in (0, 1, 2, 5, 6)):
        torch._dynamo.mark_dynamic(tensor, 0)
    run = compile_and_run(function, *calls[0], dynamic=None, background=False)
    (trials,) = (choice.trials for choice in run.choices if isinstance(choice.step, GroupedMatmul))
    ways = {(trial.family, "gather" in trial.config) for trial in trials if not trial.error}
    assert ways >= {("hopper_grouped", True), ("hopper_grouped", False), ("grouped_library", False)}
    assert_accurate(again(run, *calls[1]), function, *calls[1])


def small_layer_operands(rows=200, device="cpu", by_column=False):
    return layer_operands(device, routings(rows, 3, device)[0], 3, 64, 256, by_column=by_column)


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("gate", slow_after(1, GATES))
def test_neither_rows_nor_weights_are_copied(gate, by_column):
    args = small_layer_operands(by_column=by_column)
    *loops, product = (s for s in fused_steps(layer(gate), *args) if not isinstance(s, Call))
    for family, gpu in ((family, small_gpu(arch)) for family, arch in ARCHITECTURES.items()):
        *copies, _ = expand(product, (family, offered(product, gpu)[family][0]), gpu)
        assert all(value.size <= 3 * 256 for step in loops + copies for value in step.writes())


@pytest.mark.parametrize(
    ("function", "gathers", "gates"),
    [
        (lambda x, ids, w, ends: halves(x[ids] * 2, w, 1, ends), False, True),
        (lambda x, ids, w, ends: halves(x[ids].masked_fill(ids[:, None] > 5, 1), w, 1, ends), False, True),
        (lambda x, ids, w, ends: halves(x[ids].masked_fill(x[0] > 0, 0), w, 1, ends), False, True),
        (lambda x, ids, w, ends: halves(x.gather(0, (ids[:, None] + torch.arange(64)) % 9), w, 1, ends), False, True),
        (lambda x, ids, w, ends: (halves(rows := x[ids], w, 1, ends), rows), False, True),
        (lambda x, ids, w, ends: (y := grouped_mm(x[ids], w, ends), y[:, :128] * y[:, 128:]), True, False),
        (lambda x, ids, w, ends: (y := grouped_mm(x[ids], w, ends))[:, 1:129] * y[:, 128:], True, False),
        (lambda x, ids, w, ends: grouped_mm(y := x[ids], w, ends) * grouped_mm(y, w, ends // 2), False, False),
    ],
    ids=["scaled", "ones", "by column", "by element", "rows kept", "sums kept", "shifted", "other groups"],
)
def test_near_misses(function, gathers, gates):
    x, ids, _, weight, *_, ends = small_layer_operands()
    products = products_in(fused_steps(function, x, ids, weight, ends))
    assert {(bool(step.rows), bool(step.gate)) for step in products} == {(gathers, gates)}


def gathered_experts(x, ids, up, bias, down):
    gate, value = (torch.bmm(up[ids], x[..., None])[..., 0] + bias[ids]).chunk(2, 1)
    return torch.bmm(down[ids], (F.silu(gate) * value * x[:, :1])[..., None])[..., 0]


def gathered_operands(rows, device="cpu"):
    pools = normal(device, 5, 128, 64, scale=0.1), normal(device, 5, 128), normal(device, 5, 64, 64, scale=0.1)
    return normal(device, rows, 64), torch.randint(5, (rows,), device=device), *pools


@pytest.mark.slow
def test_rows_stay_sorted_between_gathered_weights(cuda_like):
    args = gathered_operands(19, cuda_like())
    run = compile_and_run(gathered_experts, *args, tune="off")
    first, second = products_in(choice.step for choice in run.choices)
    assert first.gate and first.rows and not second.rows and second.x.buffer is first.epilogue.out.buffer
    assert_accurate(run.output, gathered_experts, *args)


@pytest.mark.parametrize(
    "between",
    [
        lambda y: y,
        slow(lambda y: y + y[:1]),
        lambda y: y * y.roll(1, 0),
        slow(lambda y: y.T * y),
        slow(lambda y: y.softmax(1)),
    ],
    ids=["nothing", "the first row", "another row", "a column", "a reduction"],
)
def test_other_steps_between_gathered_weights(device, between):
    def function(x, ids, pool):
        return between((x[:, None] @ pool[ids])[:, 0])[:, None] @ pool[ids]

    x, ids, *_, pool = gathered_operands(64, device)
    run = compile_and_run(function, x, ids, pool, tune="off")
    assert len(products_in(choice.step for choice in run.choices)) == 2
    assert_accurate(run.output, function, x, ids, pool)


@pytest.mark.parametrize("family", slow_after(0, ARCHITECTURES))
def test_rows_that_vary(cuda_like, family):
    device = cuda_like(ARCHITECTURES[family])
    pools = gathered_operands(1, device)[2:]
    with only_family(family, beside=["radix_sort"]):
        run = assert_like_eager(
            gathered_experts, lambda n: (*gathered_operands(n, device)[:2], *pools), [(9, 150)], tolerance=0.1
        )
    assert run.kernels[family] == 2


def weight_gradient(x, y, ends):
    return grouped_mm(x.T, y, ends)


def check_random_gradient(device, family, seed, *, large=False):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    groups, rows = rng.choice((8, 64) if large else (1, 3, 4)), rng.randint(1, 1500 if large else 40) * 8
    x, y = (normal(device, rows, rng.randint(1, 30 if large else 4) * 72) for _ in range(2))
    function = (
        weight_gradient if seed % 3 else lambda x, y, ends: weight_gradient(x, y, ends).float() * y[:groups, None]
    )
    all_ends = [ends_of(picks, groups) for picks in routings(rows - seed % 5, groups, device)]
    x[rows - seed % 5 :] = torch.nan  # beyond the last group
    with only_family(family, lambda configs: [configs[seed % len(configs)]]):
        run = compile_and_run(function, x, y, all_ends[0], tune="off")
    assert run.kernels == {family: 1}
    for ends in all_ends:
        assert_accurate(got := again(run, x, y, ends), function, x, y, ends)
        assert not got[ends.diff(prepend=ends[:1] * 0) == 0].any()


@pytest.mark.parametrize("seed", slow_after(1, range(18)))
def test_the_weights_gradient_on_hopper(cuda_like, seed):
    check_random_gradient(cuda_like(), "hopper_grouped_gradient", seed)


@pytest.mark.gpu
def test_larger_gradients_on_hopper(cuda_like):
    for seed in range(18, 24):
        torch.compiler.reset()
        check_random_gradient(cuda_like(cores=132), "hopper_grouped_gradient", seed, large=True)


@pytest.mark.parametrize("seed", slow_after(1, range(3)))
def test_the_weights_gradient_in_pytorch(device, seed):
    check_random_gradient(device, "grouped_library", seed)


@pytest.mark.slow
def test_the_weights_gradient_of_rows_that_vary(cuda_like):
    device = cuda_like()

    def make(rows):
        return normal(device, rows, 72, scale=0.1), normal(device, rows, 136), ends_of(routings(rows, 3, device)[0], 3)

    run = assert_like_eager(weight_gradient, make, [(9, 300)], tolerance=2e-2)
    assert run.kernels == {"hopper_grouped_gradient": 1}


def test_other_groups_along_the_sum_are_left_to_pytorch(device):
    args = normal(device, 16, 64), normal(device, 64, 24), torch.tensor([16, 64], dtype=torch.int32, device=device)
    run = compile_and_run(grouped_mm, *args)
    assert run.fallbacks and torch.equal(run.output, grouped_mm(*args))


@pytest.mark.slow
def test_training(cuda_like):
    def experts(x, up, down, scale, ends, rank):
        y = grouped_mm(halves(x, up.mT, 0, ends), down.mT, ends) * scale[:, None]
        return y[rank].unflatten(0, (-1, 2)).sum(1)

    def step(*args, forward=experts):
        leaves = [each.detach().requires_grad_() for each in args[:4]]
        out = forward(*leaves, *args[4:])
        return out.detach(), *torch.autograd.grad(out.square().sum(), leaves)

    device = cuda_like()
    args = normal(device, 160, 64), normal(device, 3, 128, 64, scale=0.1), normal(device, 3, 64, 64, scale=0.1)
    args += normal(device, 160), torch.tensor([70, 70, 160], device=device).int(), torch.randperm(160, device=device)
    with observe() as seen:
        got = step(*args, forward=torch.compile(experts, backend="tvm", options={"strict": True, "tune": "off"}))
    forward, backward = (Run(None, None, [each]) for each in seen)
    assert (backward.kernels["hopper_grouped"], backward.kernels["hopper_grouped_gradient"]) == (2, 2)
    assert all(len(choice.steps) == 1 for choice in backward.choices), "an operand was copied"
    assert (
        products_in(choice.step for choice in forward.choices)[1].epilogue.out.buffer
        in forward.choices[-1].step.reads()
    )
    assert_accurate(got, step, *args)


@pytest.mark.parametrize(
    ("read", "is_fused"),
    [
        (lambda y, ids: [y[ids]], True),
        (lambda y, ids: [y[ids], y], False),
        (lambda y, ids: [y[ids.repeat(2)]], False),
        (lambda y, ids: [F.pad(y, (0, 0, 1, -1), value=1)], False),
    ],
    ids=["a permutation", "kept", "rows twice", "padding"],
)
def test_where_weighted_rows_are_not_stored(read, is_fused):
    def function(x, weight, scale, ends, ids):
        return [y := grouped_mm(x, weight, ends), *read(y * scale[:, None], ids)]

    _, ids, _, weight, *_, scale, ends = small_layer_operands()
    traced = make_fx(function, tracing_mode="fake")(normal("cpu", len(ids), 64), weight, scale, ends, ids)
    graph = lower(traced, Settings(ids.device), [])
    before = len(graph.steps)
    weigh_rows_in_their_sum(graph)
    assert before - len(graph.steps) == is_fused


SCALES = {
    "columns": lambda q, scale: q * scale[:, :, :1],
    "blocks": lambda q, scale: (q.view(6, 4, q.shape[1] // 4, 2, -1) * scale[:, :4, None, :2, None]).view(q.shape),
    "zero points": lambda q, scale: (q - 3) * scale[:, :, :1],
}


class NarrowExperts(torch.nn.Module):
    def __init__(self, dtype, scales, spelling, columns=64, depth=64):
        super().__init__()
        self.scales, self.spelling = SCALES[scales], spelling
        self.register_buffer("weight", (torch.randn(6, columns, depth) * 30).clamp(-127, 127).to(dtype))
        self.register_buffer("scale", (torch.rand(6, columns, 4) / 100).bfloat16())

    def pool(self, dtype):
        return self.scales(self.weight.to(dtype), self.scale.to(dtype))

    def forward(self, x, picks, ends):
        pool = self.pool(x.dtype)
        if self.spelling == "bmm":
            return torch.bmm(pool[picks], x[..., None])
        return halves(x, pool.mT, 1, ends)


NARROW = list(itertools.product((torch.int8, torch.float8_e4m3fn), SCALES, ("grouped_mm", "bmm"), (11, 2)))


def narrow_operands(rows, device):
    picks = routings(rows, 6, device)[0]
    return normal(device, rows, 64), picks, ends_of(picks, 6)


@pytest.mark.parametrize(("dtype", "scales", "spelling", "rows"), [NARROW[0], *(slow(*each) for each in NARROW[1:])])
@pytest.mark.parametrize("on_gpu", slow_after(1, [True, False]))
def test_narrow_experts_are_not_widened_for_few_rows(request, on_gpu, dtype, scales, spelling, rows):
    device = request.getfixturevalue("cuda_like")() if on_gpu else "cpu"
    model, args = NarrowExperts(dtype, scales, spelling).to(device), narrow_operands(rows, device)
    run = compile_and_run(model, *args, tune="off", freeze=True)
    assert all(value.size < 64 * 64 for choice in run.choices for step in choice.steps for value in step.writes())
    assert_accurate(run.output, model, *args)


def check_random_narrow_experts(device, seed, *, large=False):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sizes = rng.randint(1, 12 if large else 4) * 64, rng.randint(1, 12 if large else 3) * 64
    dtype, scales, spelling = rng.choice(NARROW)[0], list(SCALES)[seed % 3], ("grouped_mm", "bmm")[seed // 3 % 2]
    model, rows = NarrowExperts(dtype, scales, spelling, *sizes), rng.choice((31, 1999 if large else 300))
    calls = [(normal(device, rows, sizes[1]), picks, ends_of(picks, 6)) for picks in routings(rows, 6, device)]
    with only_family("hopper_grouped_widening", lambda configs: [configs[seed // 2 % len(configs)]], ["radix_sort"]):
        run = compile_and_run(model.to(device), *calls[0], tune="off", freeze=True)
    assert run.kernels["hopper_grouped_widening"] == 1
    assert all(value.size != model.weight.numel() for each in run.choices for s in each.steps for value in s.writes())
    for args in calls:
        assert_accurate(again(run, *args), model, *args)


@pytest.mark.parametrize("seed", slow_after(1, range(12)))
def test_narrow_experts_on_hopper(cuda_like, seed):
    check_random_narrow_experts(cuda_like(), seed)


@pytest.mark.slow
def test_narrow_experts_are_raced_against_a_wide_copy(cuda_like):
    model = NarrowExperts(torch.int8, "blocks", "grouped_mm").to(device := cuda_like())
    run = compile_and_run(model, *(args := narrow_operands(40, device)), freeze=True)
    assert {trial.family for trial in run.choices[-1].trials if not trial.error} == {"hopper_grouped_widening", "apart"}
    assert_accurate(run.output, model, *args)


@pytest.mark.gpu
def test_larger_narrow_experts_on_hopper(cuda_like):
    for seed in range(12, 18):
        torch.compiler.reset()
        check_random_narrow_experts(cuda_like(cores=132), seed, large=True)


@pytest.mark.parametrize(("depth", "is_kept"), [(96, False), (64, True)])
def test_other_narrow_experts_are_widened_first(depth, is_kept):
    model, (*_, ends) = NarrowExperts(torch.int8, "columns", "grouped_mm", 64, depth), narrow_operands(99, "cpu")

    def function(x, ends):
        pool = model.pool(x.dtype)
        return grouped_mm(x, pool.mT, ends), pool if is_kept else None

    assert products_in(fused_steps(function, normal("cpu", 99, depth), ends))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["layer", "narrow"])
def test_export(device, tmp_path, kind):
    model = (
        NarrowExperts(torch.int8, "columns", "grouped_mm").to(device)
        if kind == "narrow"
        else Function(layer(alternate_columns))
    )
    make = (
        partial(narrow_operands, 11, device)
        if kind == "narrow"
        else partial(small_layer_operands, device=device, by_column=True)
    )
    path, args = torch_tvm_backend.export(model, make(), tmp_path / "model.so", {"tune": "off"}), make()
    assert_accurate(torch.from_dlpack(torch_tvm_backend.load(path, device)(*args)), model, *args)


@pytest.mark.slow
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_export_for_a_gpu(tmp_path, family):
    model, target = Function(layer(alternate_columns)), ARCHITECTURES[family]
    with only_family(family), warnings.catch_warnings(action="ignore"):  # that the file was not run
        path = torch_tvm_backend.export(
            model, small_layer_operands(by_column=True), tmp_path / "model.so", target=target
        )
    assert family.removeprefix("hopper_").encode() in path.read_bytes()


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)
