"""Which steps keep their order."""

import random

import pytest
import torch

from torch_tvm_backend.ir.graph import Graph
from torch_tvm_backend.ir.hazards import StepSet, Uses, dependencies, disjoint
from torch_tvm_backend.ir.steps import Call, Inherit, copy
from torch_tvm_backend.ir.view import allocate

A, B, C, D = (allocate("float32", (4, 8)) for _ in range(4))
LEFT, RIGHT = (lambda view, start=start: view.narrow(1, start, 4) for start in (0, 4))


@pytest.mark.parametrize(
    ("other", "may_move", "may_repeat"),
    [
        (copy(C, D), True, True),
        (copy(A, C), True, True),  # two reads
        (copy(B, C), False, True),  # it reads the result
        (copy(C, B), False, True),  # it overwrites the result
        (copy(C, A), False, False),  # it overwrites the operand
        (Inherit(A, C), False, False),  # it is about to
        (copy(RIGHT(C), RIGHT(A)), True, True),
        (copy(RIGHT(B), RIGHT(C)), True, True),
    ],
)
def test_a_step_crosses_only_what_it_does_not_conflict_with(other, may_move, may_repeat):
    steps = [copy(LEFT(A), LEFT(B)), other, copy(D, allocate("float32", (4, 8)))]
    for ordered, start, stop in ((steps, 0, 2), (steps[::-1], 2, 0)):
        uses = Uses(Graph([], {}, ordered, []))
        assert (uses.may_move(start, stop), uses.may_move(start, stop, as_copy=True)) == (may_move, may_repeat)
        assert uses.may_move(start, stop, along=[1])
    assert dependencies(steps[:2])[1] == ([] if may_move else [0])
    (others := StepSet()).add(other)
    assert others.conflicts_with(steps[0]) != may_move


def test_side_effects_keep_their_order():
    steps = [Call("effect", print, (), (), pure=pure) for pure in (False, True, False, False)]
    assert dependencies(steps) == [[], [], [0], [2]]
    (earlier := StepSet()).add(steps[0])
    assert [earlier.conflicts_with(step) for step in steps[1:3]] == [False, True]


def test_views_that_are_called_disjoint_share_no_element():
    rng, base, places, count = random.Random(0), allocate("int32", (6, 5, 8)), torch.arange(240), 0

    def part():
        view = base
        for axis, size in enumerate(base.shape):
            start, step = rng.randrange(size), rng.choice((1, 1, 2))
            view = view.narrow(axis, start, rng.randint(1, len(range(start, size, step))), step)
        return view.permute(*rng.sample(range(3), 3))

    for a, b in ((part(), part()) for _ in range(2000)):
        if disjoint(a, b):
            count += 1
            assert not torch.isin(*(places.as_strided(v.shape, v.strides, v.offset).flatten() for v in (a, b))).any()
    assert count > 500


def test_many_writes_to_one_buffer_stay_in_order():
    state, row = allocate("float32", (300, 8)), allocate("float32", (8,))
    steps = [copy(row, state.select(0, n % 200)) for n in range(300)] + [copy(state.select(0, 7), row)]
    before = []
    for needs in dependencies(steps):
        before.append({earlier for need in needs for earlier in (need, *before[need])})
    assert all(n - 200 in before[n] for n in range(200, 300)) and before[-1] == set(range(300))
    assert not before[20]
