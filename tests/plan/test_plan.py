"""A plan is plain data."""

import math
import pickle
from dataclasses import replace

import pytest
import torch
from any_size import assert_like_eager
from support import compile_and_run
from torch import nn
from torch.testing import assert_close

from torch_tvm_backend.plan.sections import sections_of
from torch_tvm_backend.runtime.executable import Executable


def program(x, weight, cache, at):
    y = nn.functional.conv2d(x, weight).relu().flatten(1)
    cache[at] = y[:, :5] + torch.tensor([1.0, 2, 3, 4, 5], device=x.device)
    wide = y.double().masked_fill(y > 3, -math.inf).cumsum(1)
    return y.t(), wide.to(torch.complex128) * 2j, y.view(torch.int32)


def arguments(device):
    torch.manual_seed(1)
    shapes = (2, 8, 6, 6), (8, 8, 3, 3), (7, 5)
    return [*(torch.randn(shape, device=device) for shape in shapes), torch.tensor([4, 1], device=device)]


def test_a_plan_survives_pickling(device):
    first, second = arguments(device), arguments(device)
    run = compile_and_run(program, *first, tune="off")
    main = run.compilations[0].program.main
    assert main.plan.calls() and main.plan.constants
    plan = pickle.loads(pickle.dumps(main.plan))
    assert plan.instructions == main.plan.instructions
    assert_close(Executable(plan, main.kernels)(second), list(run.output), equal_nan=True)
    assert_close(second, first)


def layers(x, weight):
    for _ in range(3):
        x = (x @ weight.tanh()).sin() + x.cumprod(1).mean(0)
        x = torch.cat([x[1:], x[:1]]).softmax(0)
    return x, x[: (x.shape[0] + 1) // 2].t()


@pytest.fixture
def ranged(device):
    weight = torch.randn(24, 24, device=device)

    def make(rows):
        return [torch.rand(rows, 24, device=device), weight]

    return make, assert_like_eager(layers, make, [(9, 512)], weights=[1], freeze=True)


def test_a_plan_for_a_range_survives_pickling(ranged):
    make, run = ranged
    program, args = run.compilations[0].program, make(77)
    plan, kernels = program.main.plan, program.main.kernels
    assert plan.places and plan.varying_offsets() and "offset0" in program.main.relax_module.script()
    copy = pickle.loads(pickle.dumps(plan))
    assert (copy.instructions, copy.slots, copy.places) == (plan.instructions, plan.slots, plan.places)
    assert_close(Executable(copy, kernels).at([77])([*args, *program.prepare(args)]), list(layers(*args)))
    assert program.main.at([512]).arena_bytes <= plan.arena_bytes < 10 * program.main.at([64]).arena_bytes
    assert 6 * program.main.at([64]).arena_bytes < plan.arena_bytes


def test_a_call_that_cannot_be_captured_splits_the_plan():
    plan = compile_and_run(lambda x: x.sin().lgamma().cos().lgamma() * 2, torch.randn(9))
    plan = replace(plan.compilations[0].program.main.plan, device="cuda:0")
    (whole,) = sections_of(plan)
    assert whole.capturable and not whole.returned
    before, between, after = sections_of(plan.never_capturing({3}))
    assert [list(each.numbers) for each in (before, between, after)] == [[0, 1, 2], [3], [4]]
    assert [each.capturable for each in (before, between, after)] == [True, False, True]
    assert between.returned == after.given and after.allocated == whole.allocated
