"""The shapes that `warmup` was given, so that a symbolic graph compiles them at first sight.

A warm-up sees a graph at fixed shapes, with other arguments and nodes than the symbolic one. What the two share is
the sizes of their tensors, weights included. A chance match only makes a shape compile early.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from .files import warn_about_cache, write_atomically
from .inventory import entries


def _fingerprint(args: Iterable[object], others: int = 0) -> int:
    """An order-independent hash of the tensors' shapes, added to the fingerprint `others`."""
    tensors = (arg for arg in args if isinstance(arg, torch.Tensor) and arg.dim() and not arg.is_nested)
    return sum((hash((t.element_size(), t.is_cuda, *t.shape)) for t in tensors), others) % 2**64


def remember(root: Path, args: Iterable[object]) -> None:
    try:
        write_atomically(root / "shapes" / f"{_fingerprint(args):016x}", b"")
    except OSError as error:
        warn_about_cache(root, f"it cannot be written ({error.strerror})")


def recognizer(root: Path, example: Sequence[object], varying: Sequence[int]) -> Callable[[Sequence[object]], bool]:
    """Whether arguments were warmed up. They differ from the example's at the positions in `varying` only."""
    known = {int(entry.path.name, 16) for entry in entries(root, "shapes")}
    fixed = _fingerprint(arg for n, arg in enumerate(example) if n not in varying)
    return lambda args: bool(known) and _fingerprint((args[n] for n in varying), fixed) in known
