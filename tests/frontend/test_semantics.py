"""Behaviour that callers rely on, beyond the values of single ops."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import compile_and_run
from torch import nn
from torch.testing import assert_close


def storage(tensor):
    return tensor.untyped_storage().data_ptr()


def like_eager(function, *args, fallbacks=(), **options):
    """Values, strides, changes to the arguments, and which tensors share memory."""
    theirs = copy.deepcopy(args)
    run, want = compile_and_run(function, *args, **options), function(*theirs)
    got, want = ([*(r if isinstance(r, tuple) else (r,)), *a] for r, a in ((run.output, args), (want, theirs)))
    assert_close(got, want, equal_nan=True)
    pairs = [(a, b) for a, b in zip(got, want, strict=True) if isinstance(a, torch.Tensor) and a.numel()]
    for a, b in pairs:
        assert all(size == 1 or s == t for size, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))
    for (a, b), (c, d) in itertools.combinations(pairs, 2):
        assert (storage(a) == storage(c)) == (storage(b) == storage(d))
    if fallbacks is not None:
        assert run.kernels and {name.split(".")[1] for name in run.fallbacks if "." in name} == set(fallbacks)
    return run


def _write_slice(x):
    x[1:3, ::2].mul_(2)
    return x + 1


def _write_through_view(x):
    y = x.exp()
    y.t()[0].zero_()
    y.diagonal().add_(1)
    return y


def _views_of_one_result(x):
    y = x.sin()
    return y, y.t(), y[1:], y[2, 1::2], y.unsqueeze(0).expand(2, 4, 6)


def _strided_window(x):
    return (x.sin() + x.cos().sum())[1:].as_strided((3, 3), (2, 1), 1) * 2


def _complex_detour(x):
    z = torch.view_as_complex(x.sin().view(4, 3, 2))
    return torch.view_as_real(z * z.conj()) + 1, z.conj().imag * 2


def _wide_views(x):
    y = x.sin().double()
    return y[1:, ::2], y[2], y.t()[1:].float()


PROGRAMS = {
    "write_slice": _write_slice,
    "write_through_view": _write_through_view,
    "return_mutated_input": lambda x: x.relu_(),
    "transpose_input": lambda x: x.t_() * 2,
    "views_of_one_result": _views_of_one_result,
    "views_of_the_input": lambda x: (x[1], x.t(), x, x + 1),
    "neutral_arithmetic": lambda x: (x * 1, x + 0, x.clone(), x.to(torch.float32, copy=True), torch.cat([x])),
    "equal_results": lambda x: (x.sin(), x.sin(), torch.zeros_like(x), torch.zeros_like(x)),
    "padded_result": lambda x: torch.empty_strided((4, 6), (9, 1), device=x.device).copy_(x * 2),
    "strided_window": _strided_window,
    "reinterpreted": lambda x: (x * 2).view(torch.int32) & 0x7F800000,
    "complex_detour": _complex_detour,
    "wide_views": _wide_views,
    "with_empty_piece": lambda x: torch.cat([x.new_empty(0), x * 2, x[:0]]),
    "scalar_result": lambda x: (x.sum(), x[1, 2] * 2),
    "empty_result": lambda x: (x[:0] * 2, x[:0].sum(0) + x),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_aliasing_and_mutation(device, name):
    assert like_eager(PROGRAMS[name], torch.randn(4, 6, device=device), fallbacks=None).kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8])
def test_an_input_may_start_anywhere(device, dtype):
    memory = (torch.rand(200, device=device) * 9).to(dtype)
    run = compile_and_run(lambda x: x * x + 1, memory[:128])
    for start in (1, 2, 3, 5, 16):
        assert_close(run.function(memory[start : start + 128]), memory[start : start + 128] ** 2 + 1)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(2, 0, 1),
        lambda x: x[1:, ::2, 3:],
        lambda x: x[:, :1].expand(4, 7, 10),
        lambda x: x[0].unfold(1, 4, 2),
        lambda x: x[1, 2, 3],
        lambda x: x[:, :0],
    ],
    ids=["permuted", "sliced", "expanded", "overlapping", "0-d", "empty"],
)
def test_odd_input_layouts(device, view):
    like_eager(lambda x: (x.tanh() + 1, x.sum(-1)), view(torch.randn(4, 6, 10, device=device)), fallbacks=None)


def test_results_survive_later_calls_and_may_be_overwritten(device):
    def program(x):
        return (x @ x).tanh() @ x, torch.tensor([1.0, 2.0], device=x.device), torch.ones_like(x)

    inputs = [torch.randn(8, 8, device=device) for _ in range(5)]
    run = compile_and_run(program, inputs[0], freeze=True)
    for result in run.output:
        result.zero_()
    assert_close([run.function(x) for x in inputs], [program(x) for x in inputs])


@torch.no_grad()
def test_a_view_of_something_made_from_frozen_weights_is_the_callers_own(device):
    def program(x):
        return (layer.weight.double() + 1).t(), (layer.weight * 2)[1:], layer(x)

    layer, x = nn.Linear(4, 4).to(device), torch.randn(3, 4, device=device)
    compiled = compile_and_run(program, x, freeze=True).function
    for _ in range(4):
        results = compiled(x)
        assert_close(results, program(x))
        for result in results:
            result.zero_()


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_changed_weights_are_used(device, freeze, without_tf32):
    def make():
        return nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(32, 3)).to(device).eval()

    model, x = make(), torch.randn(2, 8, 4, 4, device=device)
    changes = [
        lambda: model.load_state_dict(make().state_dict()),
        lambda: model.load_state_dict(make().state_dict(), assign=True),
        lambda: model[1].running_mean.add_(1),
        lambda: setattr(model[0].weight, "data", model[0].weight.data * 2),
    ]
    compiled = compile_and_run(model, x, freeze=freeze, tune="off").function
    for change in changes + [lambda: model[0].weight.data.neg_()] * (not freeze):
        change()
        for _ in range(3):
            assert_close(compiled(x), model(x))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_buffer_that_the_model_updates(device, freeze):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(6, device=device))

        def forward(self, x):
            result = x - self.mean.exp()
            self.mean.lerp_(x.mean(0), 0.5)
            return result

    ours, theirs, x = Average(), Average(), torch.randn(4, 6, device=device)
    run = compile_and_run(ours, x, freeze=freeze)
    theirs(x)
    with torch.no_grad():
        for _ in range(4):
            assert_close((run.function(x), ours.mean), (theirs(x), theirs.mean))


def test_python_scalars_may_change(device):
    def program(x, gain, shift):
        return (x * gain + shift).clamp(max=gain)

    x = torch.randn(24, device=device)
    compiled = compile_and_run(program, x, 0.5, 1, dynamic=None).function
    for gain, shift in [(0.5, 2), (1.5, 3), (-2.0, 3), (1e-3, -7)] * 10:
        assert_close(compiled(x, gain, shift), program(x, gain, shift))


def test_a_cpu_scalar_tensor_may_change(device):
    x = torch.randn(24, device=device, dtype=torch.float16) / 100
    compiled = compile_and_run(lambda x, scale: (x * scale).relu(), x, torch.tensor(2.0)).function
    for scale in (3.0, 4.0, -1.0, 70000.0):
        assert_close(compiled(x, torch.tensor(scale)), (x.float() * scale).half().relu())


def test_hyperbolic_functions_just_short_of_overflow(device):
    x = torch.arange(-99, 101, device=device)
    run = compile_and_run(lambda x: (x.sinh(), x.cosh()), x)
    assert not run.fallbacks
    assert_close(run.output, (x.double().sinh().float(), x.double().cosh().float()), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_nan_and_infinities(device, dtype):
    def program(a, b):
        pooled = F.max_pool2d(torch.stack([a, b])[None], 2), a.amax(1), a.min(1).values, a.argmax(1), b.argmin(1)
        return a.relu(), a.clamp(-1, 1), a.maximum(b), a.minimum(b), a * 0, a - a, a != b, a <= b, b.softmax(1), *pooled

    special = torch.tensor([-2, 0.5, math.inf, -math.inf, math.nan, 0], dtype=dtype, device=device)
    like_eager(program, special.repeat(6, 1), special[:, None].repeat(1, 6))


def test_integer_arithmetic(device):
    def program(x):
        return x // 3, x // -3, x % 3, x % -3, x.fmod(-3), x.div(3, rounding_mode="trunc"), x / 2, x * 0.25, x >= 2.5

    like_eager(program, torch.arange(-9, 10, device=device))
    like_eager(lambda x: (x + 100, x * x, -x, x.abs(), x.sum()), torch.arange(-128, 128, device=device).to(torch.int8))


def test_integer_division_by_zero_raises():
    ones = torch.ones(9, dtype=torch.int64)
    compiled = compile_and_run(lambda x, y: (x + 1) // y, ones, ones.clone()).function
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(ones, ones - 1)


def test_a_long_float16_sum_does_not_stall(device):
    like_eager(lambda x: x.sum(-1), torch.ones(2, 20_000, device=device, dtype=torch.float16))


@pytest.mark.parametrize(
    ("lookup", "error", "bad"),
    [
        (lambda table, at: table[at], IndexError, (6, -7, 2**32)),
        (lambda table, at: F.embedding(at, table), IndexError, (6, -1)),
        (lambda table, at: table.index_select(0, at), IndexError, (6, -1)),
        (lambda table, at: table.gather(0, at[:, None]), RuntimeError, (6, -1)),
    ],
    ids=["index", "embedding", "index_select", "gather"],
)
def test_an_index_out_of_range_raises_and_the_next_call_works(lookup, error, bad):
    table, good = torch.randn(6, 16), torch.tensor([5, 0, 2])
    compiled = like_eager(lookup, table, good).function
    for value, function in itertools.product(bad, (lookup, compiled)):
        with pytest.raises(error):
            function(table, torch.tensor([1, value, 2]))
    assert_close(compiled(table, good), lookup(table, good))


def test_negative_indices_count_from_the_end(device):
    like_eager(lambda x, at: x[at, at], torch.randn(6, 7, 5, device=device), torch.tensor([-1, 2, -6], device=device))


@pytest.mark.parametrize("freeze", [False, True])
def test_random_ops_draw_eagers_numbers(device, freeze):
    def program(x):
        return (x + torch.rand(x.shape, device=x.device)) * torch.randn(x.shape, device=x.device)

    x = torch.randn(64, device=device)
    results = []
    for function in (torch.compile(program, backend="tvm", options={"strict": True, "freeze": freeze}), program):
        torch.manual_seed(1)
        results.append([function(x) for _ in range(4)])
    assert_close(*results)


def test_dropout_draws_a_new_mask_at_each_call(device):
    x = torch.rand(1000, device=device) + 1
    compiled = compile_and_run(lambda x: F.dropout(x * 2, 0.25), x).function
    results = [compiled(x) for _ in range(4)]
    for earlier, later in itertools.pairwise(results):
        assert 650 < later.count_nonzero() < 850 and not torch.equal(earlier, later)
        assert_close(later, x * 2 * (later != 0) / 0.75)


def test_autocast_and_inference_mode(device):
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 4)).to(device)
    x = torch.randn(3, 16, device=device)
    compiled = compile_and_run(model, x, freeze=True).function
    with torch.inference_mode():
        assert_close(compiled(x + 1), model(x + 1))
        with torch.autocast(device, torch.bfloat16):
            assert_close(compiled(x), model(x), rtol=0.016, atol=0.016)
    with torch.no_grad():
        assert not compiled(x).is_inference()


def test_other_default_dtypes_and_devices():
    x = torch.arange(12)
    torch.set_default_dtype(torch.float64)
    try:
        like_eager(lambda x: (x / 3, x > 2.5, x.float().softmax(0), x + 1), x, fallbacks=None)
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.device("meta"):
        assert_close(compile_and_run(lambda x: (x * 3).flip(0), x).output, (x * 3).flip(0))


_kept = []


@torch.library.custom_op("semantics::remember", mutates_args=())
def remember(x: torch.Tensor) -> torch.Tensor:
    _kept.append(x)
    return x.t().contiguous().t() + 1  # not the strides that the fake announces


@torch.library.custom_op("semantics::double", mutates_args=("x",))
def double(x: torch.Tensor) -> None:
    x.mul_(2)


remember.register_fake(lambda x: x.new_empty(x.shape))


def test_a_custom_op_may_keep_its_argument_and_choose_its_strides(device):
    def program(x):
        return remember(remember(remember(x.sin()).cos()).exp()) * 2

    x = torch.randn(5, 8, device=device)
    _kept.clear()
    assert_close(compile_and_run(program, x).output, program(x))
    assert_close(_kept[:3], _kept[3:])


def test_a_custom_op_may_write_into_a_view(device):
    def program(x):
        y, z = x.sin(), x.cos().logcumsumexp(0)
        double(y[1:, ::2])
        return y + z

    like_eager(program, torch.randn(5, 8, device=device), fallbacks=None)


def test_control_flow_and_sizes_that_depend_on_data(device):
    def program(x):
        y = torch.cond(x.sum() > 0, lambda v: v.sin(), lambda v: v.cos(), (x * 2,))
        return y[y > 0].sum() + x * x.argmax().item()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        x = torch.randn(30, device=device)
        compiled = like_eager(program, x, fallbacks=None).function
        for other in (-x, x.flip(0), x):
            assert_close(compiled(other), program(other))


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    x = torch.zeros(2**31 + 64, dtype=torch.uint8, device="cuda")
    x[-3] = 7
    run = compile_and_run(lambda x: x + 1, x, tune="off")
    assert run.kernels and torch.equal(run.output, x + 1)


@pytest.mark.parametrize("factors", [{"alpha": 0}, {"beta": 0}], ids=str)
def test_a_factor_of_zero_hides_nan_where_it_does_in_eager(device, factors):
    def products(bias, a, b):
        stacked = torch.baddbmm(bias, a[None], b[None], **factors)
        return torch.addmm(bias, a, b, **factors) + 1, torch.addmv(bias[0], a, b[0], **factors), stacked

    bias, a, b = torch.randn(3, 8, 8, device=device)
    (a if "alpha" in factors else bias)[0, 0] = torch.nan
    got = compile_and_run(products, bias, a, b).output
    assert_close(got, products(bias, a, b), equal_nan=True)
    assert got[0].isfinite().all()
