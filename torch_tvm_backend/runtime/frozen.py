"""The programs that hold prepared weights."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from .shared_groups import forget_groups

if TYPE_CHECKING:
    from .program import Program

programs: weakref.WeakSet[Program] = weakref.WeakSet()


def refresh_weights() -> None:
    """Has every model that was compiled with `freeze` prepare its weights again at its next call.

    That happens by itself when a weight is replaced, is changed in place by an op that PyTorch counts, or has most of
    its values changed by any means. Call this after writing to only a few values through `.data` or NumPy.
    """
    forget_groups()
    for program in list(programs):
        program.forget_weights()
