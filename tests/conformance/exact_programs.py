"""Seeded random formulas that have one right answer, bit for bit.

Integers lie near their limits. Floats go only through operations that IEEE 754 rounds exactly, and the formulas
repeat themselves on equal inputs, so that most differences cancel.
"""

import random

import torch

_SHAPES = ((3, 5), (4, 16), (7, 37), (2, 130))
_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int32, torch.int64, torch.int64)


def _common_ops(rng):
    axis = rng.randrange(2)
    return [
        *[lambda a, b: a * b] * 3,
        lambda a, b: a + b,
        lambda a, b: a - b,
        lambda a, b: -a,
        lambda a, b: a.abs(),
        lambda a, b: a * a,
        lambda a, b: torch.maximum(a, b),
        lambda a, b: torch.where(a < b, a, b * b),
        lambda a, b: torch.where(a + b > a, b, a),
        lambda a, b: a - b.amax(axis, keepdim=True),
        lambda a, b: a.amin(axis, keepdim=True) - a,
        lambda a, b: a.flip(axis),
    ]


def _integer_ops(rng, dtype):
    limits, other = torch.iinfo(dtype), rng.choice(_INTEGERS)
    large, small = rng.choice((limits.max, limits.max // 2 + 1, limits.max // 3, 31)), rng.choice((2, 3, 7, 100))
    return [
        lambda a, b: a * large,
        lambda a, b: a + large,
        lambda a, b: a * small // small,
        lambda a, b: a * small % small + b % small,
        lambda a, b: torch.div(a, small, rounding_mode="trunc") - a.fmod(small),
        lambda a, b: torch.sub(a, b, alpha=small),
        lambda a, b: a ^ ~b,
        lambda a, b: a**3,
        lambda a, b: (a.to(other) * small // 2).to(dtype),
        lambda a, b: ((a * b).sum(1, keepdim=True) // small).to(dtype) + a,
        lambda a, b: (a * a >= 0).to(dtype) + b.clamp(min=1),
    ]


def _float_ops(rng):
    factor = rng.choice((0.1, -0.37, 3.0, 1e3))
    return [
        *[lambda a, b: a * factor] * 2,
        lambda a, b: a * factor + 0.3,
        lambda a, b: a / (b.abs() + 1),
        lambda a, b: a.relu(),
        lambda a, b: (a * b).floor(),
        lambda a, b: a.half().float(),
        lambda a, b: (a == a.amax(1, keepdim=True)) * b,
    ]


def _formula(rng, ops, length):
    """A function of two tensors, in which each step combines two earlier values."""
    steps = [(rng.choice(ops()), max(rng.randrange(n + 2), n), rng.randrange(n + 2)) for n in range(length)]

    def formula(*values):
        for op, first, second in steps:
            values = (*values, op(values[first], values[second]))
        return values[-1] - values[-2] if length > 3 else values[-1]

    return formula


def integer_program(seed, device):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtype, shape = rng.choice(_INTEGERS), rng.choice(_SHAPES)
    limits = torch.iinfo(dtype)
    edges = torch.tensor([limits.min, limits.max, 0, limits.max // 2, int(limits.max**0.5)], dtype=dtype)

    def near_an_edge():
        nudges = torch.randint(-2, 3, shape, generator=generator).to(dtype)
        return (edges[torch.randint(len(edges), shape, generator=generator)] + nudges).to(device)

    formula = _formula(rng, lambda: _common_ops(rng) + _integer_ops(rng, dtype), 7)
    return lambda a, b: [formula(a, b)], [near_an_edge(), near_an_edge()]


def cancelling_program(seed, device):
    """One formula on the inputs, against the same on their copies, in another kernel, or as eager worked it out."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape, formula = rng.choice(_SHAPES), _formula(rng, lambda: _common_ops(rng) + _float_ops(rng), rng.randint(1, 5))
    a, b = (torch.randn(shape, generator=generator).to(device) * 7 for _ in range(2))
    cancel = rng.choice([torch.sub, lambda x, y: -x + y, lambda x, y: x * 0.3 - y * 0.3, lambda x, y: x * y - y * y])
    stored, rival = rng.random() < 0.4, rng.choice(("copies", "itself", "eager"))

    def program(a, b, same_a, same_b, known):
        other = known if rival == "eager" else formula(a, b) if rival == "itself" else formula(same_a, same_b)
        return [cancel(formula(a, b), other) + formula(b, a) * 1e-9, *[other] * stored]

    return program, [a, b, a.clone(), b.clone(), formula(a, b)]
