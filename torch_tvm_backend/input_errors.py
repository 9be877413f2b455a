"""Mistakes that the user can fix."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class InputError(ValueError):
    """Bad input. The message is one line, with the cause and the fix."""


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    """The fix for a mistyped name: the nearest known one, if any is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"did you mean {nearest[0]}?" if nearest else otherwise


def summarize(error: BaseException) -> str:
    """One line for an exception whose message may run to pages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # A first line that ends in a colon only introduces the cause.
    shown = lines[:2] if lines and lines[0].endswith(":") else lines[:1]
    return f"{type(error).__name__}: {' '.join(shown)}".removesuffix(": ")[:300]


@contextlib.contextmanager
def as_input_error(
    problem: str, fix: str, caught: type[Exception] | tuple[type[Exception], ...] = Exception
) -> Iterator[None]:
    """For code that fails when the user has made a mistake. The message puts the cause between problem and fix."""
    try:
        yield
    except caught as error:
        cause = getattr(error, "strerror", None) if caught is OSError else None  # `problem` names the path
        raise InputError(f"{problem} ({cause or summarize(error)}); {fix}") from error
