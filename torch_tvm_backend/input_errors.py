"""Mistakes that the user can fix."""

import difflib
from collections.abc import Iterable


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
