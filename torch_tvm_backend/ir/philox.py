"""The counter-based generator Philox4x32 (Salmon et al., 2011), which PyTorch uses on the GPU with ten rounds."""

from __future__ import annotations

from collections.abc import Sequence

from . import expr as E
from .expr import Expr

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def halves(value: Expr) -> tuple[Expr, Expr]:
    """The low and the high word of an int64. Words are int32, and stand for the unsigned numbers of the same bits."""
    return E.cast(value, "int32"), E.cast(E.apply("shift_right", value, 32), "int32")


def unsigned(word: Expr) -> Expr:
    return E.cast(word, "int64") & 0xFFFFFFFF


def _xor(a: Expr, b: Expr, c: E.Operand) -> Expr:
    return E.apply("xor", E.apply("xor", a, b), c)


def philox(counter: Sequence[Expr], key: Sequence[E.Operand], rounds: int = 10) -> Sequence[Expr]:
    """Four random words, from four words of counter and two of key."""
    for _ in range(rounds):
        (low0, high0), (low1, high1) = (halves(unsigned(counter[2 * n]) * _MULTIPLIERS[n]) for n in range(2))
        counter = _xor(high1, counter[1], key[0]), low1, _xor(high0, counter[3], key[1]), low0
        key = [word + step for word, step in zip(key, _KEY_STEPS, strict=True)]
    return counter
