"""Random programs through torch.compile, called again and again on inputs that lie elsewhere each time.

Every fourth has symbolic shapes. TORCH_TVM_CONFORMANCE=all runs forty times as many.
"""

import contextlib
import os
import random

import pytest
import torch
from programs import PURE, WRITING, random_program
from torch.testing import assert_close

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.ir.view import extent

pytestmark = [pytest.mark.usefixtures("without_tf32"), pytest.mark.filterwarnings("ignore:.*overlaps another input")]
_SCALE = 40 if os.environ.get("TORCH_TVM_CONFORMANCE") == "all" else 1
_LENGTH = 5


def placed(rng, examples, how):
    """The size of a pool of memory, and a function that lays the float inputs out in such a pool."""
    sizes = {n: extent(x.shape, x.stride()) for n, x in enumerate(examples) if x.is_floating_point()}
    starts, end = {}, 0
    for n in rng.sample(list(sizes), len(sizes)):
        starts[n] = rng.randrange(max(sizes.values())) if how == "overlapping" else end + rng.choice((0, 0, 1, 4))
        end = max(end, starts[n] + sizes[n])

    def lay_out(pool):
        pools = {n: pool.clone() if how == "apart" else pool for n in starts}
        views = {n: pools[n].as_strided(examples[n].shape, examples[n].stride(), starts[n]) for n in starts}
        return [views.get(n, example) for n, example in enumerate(examples)], list(pools.values())

    return end, lay_out


def place_among(result, pools):
    """Which memory it is a view of, and where."""
    shared = (
        n for n, pool in enumerate(pools) if pool.untyped_storage().data_ptr() == result.untyped_storage().data_ptr()
    )
    return next(((n, result.storage_offset()) for n in shared), None)


def results_and_memory(function, lay_out, pool):
    inputs, pools = lay_out(pool.clone())
    with torch.no_grad():
        results = function(*inputs)
    return results, pools, [place_among(result, pools) or () for result in results]


def gradients(function, lay_out, pool):
    leaf, generator = pool.clone().requires_grad_(), torch.Generator().manual_seed(0)
    results = function(*lay_out(leaf * 1)[0])
    loss = sum((result * torch.randn(result.shape, generator=generator).to(pool.device)).sum() for result in results)
    return results, torch.autograd.grad(loss, leaf)


@contextlib.contextmanager
def _skip_where_aot_autograd_refuses():
    try:
        yield
    except torch._dynamo.exc.BackendCompilerFailed as error:
        if "a tensor being mutated that has internal overlap" in str(error):
            pytest.skip("AOTAutograd refuses a write through windows that overlap")
        raise


def assert_calls_like_eager(seed, device, kinds, outcome):
    rng = random.Random(seed)
    program, examples = random_program(seed, device, _LENGTH, kinds)
    options = {"strict": True, "tune": "off"}
    compiled = torch.compile(program, backend="tvm", fullgraph=True, dynamic=seed % 4 == 3, options=options)
    with observe() as seen:
        for how in rng.sample(["apart", "packed", "packed", "overlapping", "overlapping"], 5):
            size, lay_out = placed(rng, examples, how)
            pool = torch.randn(size, generator=torch.Generator().manual_seed(rng.getrandbits(31))).to(device)
            with _skip_where_aot_autograd_refuses():
                got, want = (outcome(function, lay_out, pool) for function in (compiled, program))
            assert_close(got, want, rtol=1e-4, atol=1e-4, msg=lambda text, how=how: f"{how}: {text}")
    assert seen or seed % 4 == 3


@pytest.mark.parametrize("seed", range(30_000, 30_000 + 2 * _SCALE))
def test_inputs_that_alias(device, seed):
    assert_calls_like_eager(seed, device, PURE, results_and_memory)


@pytest.mark.parametrize("seed", range(40_000, 40_000 + 4 * _SCALE))
def test_writes_to_inputs(device, seed):
    assert_calls_like_eager(seed, device, WRITING, results_and_memory)


@pytest.mark.parametrize("seed", range(50_002, 50_002 + 2 * _SCALE))
def test_gradients(device, seed):
    assert_calls_like_eager(seed, device, PURE, gradients)


def is_differentiable(seed, device):
    """Autograd refuses many writes, such as one to a value that it has saved."""
    program, examples = random_program(seed, device, _LENGTH, WRITING)
    size, lay_out = placed(random.Random(seed), examples, "packed")
    try:
        gradients(program, lay_out, torch.ones(size, device=device))
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize("first", range(60_000, 60_000 + 50 * _SCALE, 50))
def test_gradients_through_writes(device, first):
    seed = next(seed for seed in range(first, first + 50) if is_differentiable(seed, device))
    assert_calls_like_eager(seed, device, WRITING, gradients)
