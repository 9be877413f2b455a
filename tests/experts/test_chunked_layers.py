"""The ops of linear attention and state-space layers: summed broadcast products, and small triangular systems."""

import random

import pytest
import torch
from any_size import assert_like_eager
from fused_steps import fused_steps
from support import assert_as_accurate_as_eager, compile_and_run, only_family, slow_after
from torch.fx.experimental.proxy_tensor import make_fx

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.exporting import tracing
from torch_tvm_backend.frontend.substitution import solve_substitutions
from torch_tvm_backend.ops.contraction import Matmul
from torch_tvm_backend.ops.triangular_solve import TriangularSolve


def matmuls(steps):
    return [part for step in steps for part in step.members if isinstance(part, Matmul)]


@pytest.mark.parametrize("seed", slow_after(4, range(24)))
def test_random_summed_products(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    roles = [*"rcd", *rng.choices("brcd", k=rng.randrange(3))]  # batch, row, column and depth
    sizes = [rng.randint(16, 21) if number < 3 else rng.randint(1, 3) for number in range(len(roles))]
    rng.shuffle(axes := list(zip(roles, sizes, strict=True)))
    dtypes = [rng.choice((torch.float32, torch.float32, torch.bfloat16)) for _ in range(2)]
    a, b = (
        torch.randn([1 if role == missing else size for role, size in axes]).to(device, dtype)
        for missing, dtype in zip("cr", dtypes, strict=True)
    )
    depth, keepdim = [n for n, (role, _) in enumerate(axes) if role == "d"], rng.random() < 0.5
    reduce = rng.choice((torch.sum, torch.mean))

    def function(a, b):
        return reduce(a * b, depth, keepdim).relu()

    run = compile_and_run(function, a, b, tune="off")
    assert len(matmuls(choice.step for choice in run.choices)) == 1
    assert_as_accurate_as_eager(run.output, function, a, b)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a + b).sum(-1),
        lambda a, b: (a * b).amax(-1),
        lambda a, b: (a * b).sum(0),
        lambda a, b: (a * b[:, :3]).sum(-1),
        lambda a, b: (a * b).relu().sum(-1),
        lambda a, b: (a * b).softmax(-1),
        lambda a, b: (a * b).var(-1),
        lambda a, b: (a.int() * b.int()).sum(-1),
    ],
)
def test_near_misses_stay_reductions(function):
    assert not matmuls(fused_steps(function, torch.randn(20, 1, 24), torch.randn(1, 20, 24)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_summed_product_never_goes_to_a_library_that_may_round(device, dtype):
    a = torch.full((64, 512), 20, dtype=dtype, device=device)  # the sums are beyond float16, and their means are not
    run = compile_and_run(lambda a: (a[:, None] * a).mean(-1), a)
    (choice,) = run.choices
    families = {trial.family for trial in choice.trials}
    assert isinstance(choice.step, Matmul) and "library" not in families and "direct" in families
    assert (run.output == 400).all()


@pytest.mark.parametrize("rows", [20, 40])
def test_summed_products_stay_apart_from_matmuls_that_a_library_may_run(rows):
    first, second = (torch.nn.Linear(256, 256, bias=False) for _ in range(2))
    steps = fused_steps(lambda x: first(x) @ (x[:, None] * second.weight).sum(-1).T, torch.randn(rows, 256))
    assert [step.columns for step in matmuls(steps) if step.exact] == [256]


def test_a_summed_product_of_sizes_that_vary():
    def make(rows, depth):
        return torch.randn(rows, 1, depth), torch.randn(1, 20, depth)

    run = assert_like_eager(lambda a, b: (a * b).sum(-1), make, [(17, 40), (16, 50)])
    assert matmuls(choice.step for choice in run.choices)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("seed", slow_after(2, range(12)))
def test_random_triangular_systems(request, on_gpu, seed):
    device, rng = request.getfixturevalue("cuda_like")() if on_gpu else "cpu", random.Random(seed)
    torch.manual_seed(seed)
    rows, columns = (7, 1, 64, 70, 16)[seed % 5], rng.choice((1, 19, 64))
    how = {name: rng.random() < 0.5 for name in ("upper", "left", "unitriangular")}
    matrix = torch.randn(*rng.choice([(), (3, 1)]), rows, rows) / rows + 2 * torch.eye(rows)
    unread = torch.ones(rows, rows, dtype=torch.bool).tril(how["unitriangular"] - 1)
    matrix = matrix.masked_fill(unread if how["upper"] else unread.mT, torch.nan).to(device)
    right = torch.randn(2, *(rows, columns)[:: 1 if how["left"] else -1], device=device)

    def function(matrix, right):
        return torch.linalg.solve_triangular(matrix, right, **how)

    with only_family("triangular_solve"):
        run = compile_and_run(function, matrix, right, tune="off")
    assert run.kernels["triangular_solve"] == 1
    assert_as_accurate_as_eager(run.output, function, matrix, right)


def substituted(rows, lower, update):
    def function(x, decay):
        a = lower(x * decay)
        for i in rows:
            a[..., i, :i] = update(a[..., i, :i].clone(), a[..., :i, :i].clone())
        return a

    return function


LOWER = (
    lambda x: -x.tril(-1),
    lambda x: -x.masked_fill(torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(), 0),
)
UPDATES = (
    lambda row, block: row + (row.unsqueeze(-1) * block).sum(-2),
    lambda row, block: row - (block * -row[..., None]).sum(-2),
)


@pytest.mark.parametrize("seed", slow_after(2, range(8)))
def test_forward_substitution_is_a_solve(device, seed):
    rng = random.Random(seed)
    size, batch = rng.randint(8, 20), [rng.randint(1, 5) for _ in range(seed % 4)]
    function = substituted(range(1, size), LOWER[seed % 2], UPDATES[seed // 2 % 2])
    args = torch.randn(*batch, size, size, device=device), torch.rand(size, device=device) / 3
    run = compile_and_run(function, *args, tune="off")
    steps = [part for choice in run.choices for part in choice.step.members]
    assert sum(isinstance(step, TriangularSolve) for step in steps) == 1 and len(steps) <= 5 and not run.fallbacks
    torch.testing.assert_close(run.output, function(*args))


@pytest.mark.parametrize(
    "function",
    [
        substituted(range(1, 9), lambda x: -x.tril(), UPDATES[0]),
        substituted(range(8, 0, -1), LOWER[0], UPDATES[0]),
        substituted([*range(1, 8), 7], LOWER[0], UPDATES[0]),
        substituted(range(1, 9), LOWER[0], lambda row, block: row + (row.unsqueeze(-2) * block).sum(-1)),
        substituted(range(1, 9), LOWER[0], lambda row, block: UPDATES[0](row, block) * 1.000001),
        substituted(range(1, 9), LOWER[0], lambda row, block: UPDATES[0](row, block).clamp(max=1e3)),
        substituted(range(1, 9), LOWER[0], lambda row, block: UPDATES[0](row, block.sum(0))),
    ],
    ids=["a diagonal", "upwards", "a row twice", "transposed", "scaled", "clamped", "across the batch"],
)
def test_near_misses_of_forward_substitution(function):
    module = make_fx(torch.func.functionalize(function), tracing_mode="fake")(torch.randn(3, 9, 9), torch.rand(9))
    before = module.code
    solve_substitutions(module)
    assert module.code == before and before.count("select_scatter.default") == 8


def test_an_export_solves_too():
    function = substituted(range(1, 8), LOWER[0], UPDATES[0])
    model = type("Model", (torch.nn.Module,), {"forward": lambda _, x, decay: function(x, decay)})()
    traced = tracing.trace(model, tracing.Example(args := (torch.randn(2, 8, 8), torch.rand(8) / 3), {}))
    assert "linalg_solve_triangular" in traced.module.code and "select_scatter" not in traced.module.code
    torch.testing.assert_close(traced.module(*args)[0], function(*args))


@pytest.mark.slow
def test_forward_substitution_at_any_batch():
    function, decay = substituted(range(1, 8), LOWER[0], UPDATES[0]), torch.rand(8) / 3
    compiled = torch.compile(function, backend="tvm", options={"strict": True, "tune": "off"})
    with observe() as seen:
        for batch in (3, 7):
            torch._dynamo.mark_dynamic(x := torch.randn(batch, 8, 8), 0)
            torch.testing.assert_close(compiled(x, decay), function(x, decay))
    assert sum(isinstance(choice.step, TriangularSolve) for each in seen for choice in each.choices) == 1
