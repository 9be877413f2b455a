"""A reduction in stages gives what it gives in one loop, however its rows are laid out and cut."""

import random

import pytest
import torch

from torch_tvm_backend.ir import domain
from torch_tvm_backend.ir import expr as E
from torch_tvm_backend.ir.steps import Loop
from torch_tvm_backend.ir.view import allocate
from torch_tvm_backend.lowering.reductions import mean, variance
from torch_tvm_backend.ops.loop.stages import Cut, in_stages
from torch_tvm_backend.ops.reference import expected, with_result


def normalized(x, axes, weight):
    return (E.load(x) - mean(E.load(x), x, axes)) * (E.apply("rsqrt", variance(x, axes)) * weight)


def softmax(x, axes, weight):
    power = E.apply("exp", E.load(x) - E.reduce("amax", E.load(x)))
    return power / E.reduce("sum", power) * weight


def mixed_types(x, axes, weight):
    count = E.reduce("sum", E.cast(E.load(x) > weight, "int64"))
    return E.cast(count, "float32") + variance(x, axes) + E.cast(E.reduce("amin", E.load(x) > -2), "float32")


@pytest.mark.parametrize("formula", [normalized, softmax, mixed_types])
def test_random_layouts_and_cuts(formula):
    rng = random.Random(0)
    for _ in range(40):
        shape = [rng.choice((2, 3, 8, 37)) for _ in range(rng.randint(1, 4))]
        order, axes = (
            rng.sample(range(len(shape)), len(shape)),
            rng.sample(range(len(shape)), rng.randint(1, len(shape))),
        )
        x, weight = allocate("float32", shape, order), allocate("float32", [rng.choice((1, n)) for n in shape])
        kept = [1 if d in axes and formula is mixed_types else n for d, n in enumerate(shape)]
        value = formula(x, axes, E.load(weight.expand(shape)))
        loop = domain.simplify(Loop(allocate("float32", kept, order).expand(shape), value, tuple(sorted(axes))))
        tensors = {view.buffer: torch.randn(view.buffer.size) for view in (x, weight)}
        (want,) = expected(loop, tensors)
        for stage in in_stages(loop, Cut.of(loop, rng.choice((2, 3, 7, 20))), planar=rng.random() < 0.5):
            (got,) = expected(stage, tensors)
            tensors = with_result(stage, tensors, got)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
