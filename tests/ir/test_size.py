"""Symbolic sizes against plain integers, at every point of small ranges."""

import itertools
import operator
import pickle
import random

import pytest

from torch_tvm_backend.ir import size as S
from torch_tvm_backend.ir.size import SizeDependent, Symbol, symbol
from torch_tvm_backend.ir.view import ceil_div, round_up

N, M = symbol(0, 9, 32), symbol(1, 2, 8)
POINTS = [{Symbol(0, 9, 32): n, Symbol(1, 2, 8): m} for n, m in itertools.product(range(9, 33), range(2, 9))]
OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, S.smallest, S.largest]


def random_size(rng, depth):
    """With its value at each point."""
    if not depth or rng.random() < 0.2:
        size = rng.choice([N, M, N, M, rng.randint(-9, 17), rng.choice((2, 4, 8))])
        return size, [S.evaluate(size, point) for point in POINTS]
    (a, xs), (b, ys), operation = random_size(rng, depth - 1), random_size(rng, depth - 1), rng.choice(OPERATIONS)
    if operation in (operator.floordiv, operator.mod) and S.lowest(b) < 1:
        return a, xs
    return operation(a, b), list(map(operation, xs, ys))


@pytest.mark.parametrize("enumerated", [2**16, 0])
def test_arithmetic_bounds_and_comparisons_hold_at_every_point(monkeypatch, enumerated):
    monkeypatch.setattr(S, "_MAX_POINTS", enumerated)
    rng, decided = random.Random(enumerated), 0
    for _ in range(300):
        (a, xs), (b, ys) = random_size(rng, 3), random_size(rng, 2)
        assert [S.evaluate(a, point) for point in POINTS] == xs, a
        assert S.lowest(a) <= min(xs) <= S.hint(a) <= max(xs) <= S.highest(a), a
        assert not S.gcd(a) or not any(x % S.gcd(a) for x in xs)
        assert a != b or xs == ys
        try:
            assert {a < b} == set(map(operator.lt, xs, ys))
            decided += 1
        except SizeDependent:
            assert not S.surely_le(a + 1, b)
    assert decided > 100


def test_equal_sizes_have_one_spelling():
    assert (N * M * 64 + 5) // (N * 64) == M and (N * M * 64) % (M * 8) == 0
    assert (N + 1) * (M + 2) // (N + 1) == M + 2
    assert ceil_div(N, 4) == (N + 3) // 4 and N // 2 // 2 == N // 4 and (2 * N + 1) // 4 == N // 2
    assert ceil_div(N, 32) == 1 and S.smallest(N, 512) == N and pickle.loads(pickle.dumps(N * M // 3)) == N * M // 3


def test_the_range_decides_what_it_can():
    assert N * M > N and round_up(N, 8) >= N and N % 8 < 8 and N > M
    for undecided in (lambda: N > 16, lambda: range(N), lambda: N / 2, lambda: N * 0.5, lambda: min(N, 2 * M)):
        with pytest.raises(SizeDependent):
            undecided()
