"""Sizes that are known only when a program runs.

A size is an `int` or a `Size`: a polynomial in symbols, each of which has a finite range. Arithmetic stays symbolic,
and gives an `int` where the result is the same all over the range. Nothing is ever guarded, so what is compiled for a
range holds for all of it:

| On a `Size` | What happens |
|---|---|
| `==`, `!=`, truth | Equal only if it is the same polynomial. So `n % 8 == 0` asks whether 8 always divides n |
| `<`, `<=`, `min`, `sorted` | The range answers, or they raise `SizeDependent`. `surely_le` gives False instead |
| `int()`, `range()`, `/` | They raise `SizeDependent` |
| A heuristic | It reads `hint(n)`, and a limit reads `lowest(n)` or `highest(n)` |

Whoever catches `SizeDependent` does without that rule, rewrite or kernel. Code that knows nothing of sizes thus cannot
go wrong, as long as its branch for "not equal" is the general one.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

_MAX_POINTS = 2**16  # bounds are exact where there are no more points to try
_OPERATIONS: dict[str, Callable[..., Any]] = {"div": operator.floordiv, "min": np.minimum, "max": np.maximum}


class SizeDependent(Exception):
    """The answer differs within the range."""


@dataclass(frozen=True, order=True)
class Symbol:
    number: int  # its place among the values that a call passes
    low: int
    high: int

    def __repr__(self) -> str:
        return f"s{self.number}<{self.low}..{self.high}>"

    @property
    def example(self) -> int:
        """A little above the geometric mean, which lies on a tile's edge, and odd, so that it fills no tile."""
        if self.low < 1:
            return self.high if self.high < 1 else min(1, self.high)
        return min(math.isqrt(self.low * self.high) * 7 // 6 | 1, self.high)


@dataclass(frozen=True)
class Atom:
    """What a polynomial cannot express: a quotient that rounds down, a minimum or a maximum."""

    kind: str
    a: int
    b: int

    def __repr__(self) -> str:
        return f"{self.kind}({self.a}, {self.b})"


Monomial = tuple[Symbol | Atom, ...]
Terms = Mapping[Monomial, int]
Point = Mapping[Symbol, Any]

if TYPE_CHECKING:  # a Size may stand wherever an int does
    _Integer = int
else:
    _Integer = object


def _arithmetic(function: Callable[[int, int], Any], *, reflected: bool = False) -> Any:
    cached = functools.lru_cache(2**14)(function)

    def method(self: Size, other: object) -> Any:
        if isinstance(other, float):
            self._refuse()
        if not isinstance(other, int | Size):
            return NotImplemented
        return cached(other, self) if reflected else cached(self, other)

    return method


def _terms(size: int) -> Terms:
    return size.terms if isinstance(size, Size) else {(): int(size)} if size else {}


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    return len(monomial), list(map(repr, monomial))


def _sum(terms: Iterable[tuple[Monomial, int]]) -> int:
    total: Counter[Monomial] = Counter()
    for monomial, factor in terms:
        total[tuple(sorted(monomial, key=repr))] += factor
    kept = {monomial: total[monomial] for monomial in sorted(total, key=_rank, reverse=True) if total[monomial]}
    return Size(kept) if any(kept) else kept.get((), 0)


def _add(a: int, b: int) -> int:
    return _sum([*_terms(a).items(), *_terms(b).items()])


def _multiply(a: int, b: int) -> int:
    return _sum((m + n, x * y) for m, x in _terms(a).items() for n, y in _terms(b).items())


def _atom(kind: str, a: int, b: int) -> int:
    size = Size({(Atom(kind, a, b),): 1})
    return size.bounds[0] if size.bounds[0] == size.bounds[1] else size


def _long_division(a: int, b: int) -> tuple[int, int]:
    """The terms of `a` that the leading term of `b` divides go into the quotient."""
    (lead, scale), quotient = next(iter(_terms(b).items())), 0
    while fitting := [(m, x) for m, x in _terms(a).items() if not x % scale and not Counter(lead) - Counter(m)]:
        monomial, factor = fitting[0]
        part = _sum([(tuple((Counter(monomial) - Counter(lead)).elements()), factor // scale)])
        quotient, a = quotient + part, a - part * b
    return quotient, a


def _divide(a: int, b: int) -> int:
    if lowest(b) < 1:
        raise SizeDependent(f"a division by {b}")
    quotient, rest = _long_division(a, b)
    if isinstance(b, Size):
        return quotient + (rest and _atom("div", rest, b))
    if not isinstance(rest, Size):
        return quotient + rest // b
    (lead, scale), *_ = rest.terms.items()
    if scale < 0:  # one spelling for rounding up
        return quotient - (b - 1 - rest) // b
    carry, constant = divmod(rest.terms.get((), 0), b)
    varying = rest - carry * b - constant
    common = gcd(varying, b)
    if common > 1:
        return quotient + carry + (varying // common + constant // common) // (b // common)
    inner = lead[0] if list(_terms(varying).items()) == [(lead[:1], 1)] else None
    if isinstance(inner, Atom) and inner.kind == "div" and not isinstance(inner.b, Size):
        return quotient + carry + (inner.a + constant * inner.b) // (inner.b * b)
    return quotient + carry + _atom("div", varying + constant, b)


def _at_most(a: int, b: int) -> bool:
    if not surely_le(a, b) and not surely_le(b + 1, a):
        raise SizeDependent(f"whether {a} <= {b}")
    return surely_le(a, b)


class Size(_Integer):
    terms: Terms

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        products = ("*".join([*[str(x)] * (x != 1 or not m), *map(repr, m)]) for m, x in terms.items())
        self._text = "+".join(products).replace("+-", "-")

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self._text == other._text

    def __bool__(self) -> bool:
        return True

    def _refuse(self, *_: object) -> NoReturn:
        raise SizeDependent(f"the value of {self}")

    __index__ = __int__ = __float__ = __truediv__ = __rtruediv__ = bit_length = _refuse
    __and__ = __rand__ = __or__ = __ror__ = __rshift__ = __rlshift__ = __rpow__ = _refuse
    __add__ = __radd__ = _arithmetic(_add)
    __mul__ = __rmul__ = _arithmetic(_multiply)
    __sub__ = _arithmetic(lambda a, b: a + b * -1)
    __rsub__ = _arithmetic(lambda a, b: a + b * -1, reflected=True)
    __floordiv__ = _arithmetic(_divide)
    __rfloordiv__ = _arithmetic(_divide, reflected=True)
    __mod__ = _arithmetic(lambda a, b: a - a // b * b)
    __rmod__ = _arithmetic(lambda a, b: a - a // b * b, reflected=True)
    __divmod__ = _arithmetic(lambda a, b: (a // b, a % b))
    __rdivmod__ = _arithmetic(lambda a, b: (a // b, a % b), reflected=True)
    __le__ = _arithmetic(_at_most)
    __ge__ = _arithmetic(_at_most, reflected=True)
    __lt__ = _arithmetic(lambda a, b: _at_most(a + 1, b))
    __gt__ = _arithmetic(lambda a, b: _at_most(a + 1, b), reflected=True)

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return largest(self, -self)

    def __pow__(self, power: Any, _: Any = None) -> Any:
        return math.prod([self] * power) if isinstance(power, int) and power >= 0 else self._refuse()

    @functools.cached_property
    def symbols(self) -> frozenset[Symbol]:
        atoms = {atom for monomial in self.terms for atom in monomial}
        inner = (each.symbols for a in atoms if isinstance(a, Atom) for each in (a.a, a.b) if isinstance(each, Size))
        return frozenset(atom for atom in atoms if isinstance(atom, Symbol)).union(*inner)

    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value, or a wider interval."""
        axes = {symbol: range(symbol.low, symbol.high + 1) for symbol in self.symbols}
        low, high = _expanded_bounds(self.terms)
        is_polynomial = all(isinstance(atom, Symbol) for monomial in self.terms for atom in monomial)
        if is_polynomial or math.prod(map(len, axes.values())) > _MAX_POINTS or max(-low, high) >= 2**62:
            return low, high
        values = evaluate(self, dict(zip(axes, np.meshgrid(*axes.values(), sparse=True), strict=True)))
        return int(values.min()), int(values.max())


def _atom_bounds(atom: Symbol | Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    corners = [int(_OPERATIONS[atom.kind](a, b)) for a in _bounds(atom.a) for b in _bounds(atom.b)]
    return min(corners), max(corners)


def _expanded_bounds(terms: Terms) -> tuple[int, int]:
    """With each atom as its least value plus an excess, like terms cancel, as in `n * m - n`."""
    excesses: Counter[Monomial] = Counter()
    for monomial, factor in terms.items():
        for picks in itertools.product((False, True), repeat=len(monomial)):
            least = (_atom_bounds(atom)[0] for atom, pick in zip(monomial, picks, strict=True) if not pick)
            excesses[tuple(itertools.compress(monomial, picks))] += factor * math.prod(least)
    base = excesses.pop((), 0)
    reaches = [x * math.prod(high - low for low, high in map(_atom_bounds, m)) for m, x in excesses.items()]
    return base + sum(min(reach, 0) for reach in reaches), base + sum(max(reach, 0) for reach in reaches)


def _bounds(size: int) -> tuple[int, int]:
    return size.bounds if isinstance(size, Size) else (size, size)


def symbol(number: int, low: int, high: int) -> int:
    return Size({(Symbol(number, low, high),): 1}) if low < high else low


def evaluate(size: int, point: Point, operations: Mapping[str, Callable[..., Any]] = _OPERATIONS) -> Any:
    """With other `operations`, the point's values may be anything that adds and multiplies, such as TIRx variables."""
    if not isinstance(size, Size):
        return size

    def value(atom: Symbol | Atom) -> Any:
        if isinstance(atom, Symbol):
            return point[atom]
        result = operations[atom.kind](evaluate(atom.a, point, operations), evaluate(atom.b, point, operations))
        return int(result) if isinstance(result, np.integer) else result

    return sum(math.prod(map(value, monomial), start=factor) for monomial, factor in size.terms.items())


def hint(size: int) -> int:
    """A typical value, for a heuristic."""
    return evaluate(size, {each: each.example for each in size.symbols}) if isinstance(size, Size) else size


def lowest(size: int) -> int:
    return _bounds(size)[0]


def highest(size: int) -> int:
    return _bounds(size)[1]


def surely_le(a: int, b: int) -> bool:
    return lowest(b - a) >= 0


def smallest(a: int, b: int) -> int:
    return a if surely_le(a, b) else b if surely_le(b, a) else _atom("min", *sorted((a, b), key=repr))


def largest(a: int, b: int) -> int:
    return b if surely_le(a, b) else a if surely_le(b, a) else _atom("max", *sorted((a, b), key=repr))


def gcd(*sizes: int) -> int:
    """The greatest number that is known to divide them all."""
    return math.gcd(*(factor for size in sizes for factor in _terms(size).values()))
