"""Whether a call's weights are those of an earlier call.

From Python, asking a few hundred tensors for their address and version costs more than all the rest of a call.
So a few lines of C read the fields directly.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from array import array
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from ..compat import torch_internals
from ..compat.tensor_layout import field_offsets, impl_address
from .fingerprints import samples_of

SOURCE = Path(__file__).with_name("weight_guard.c")
_WRAPPER = -1  # as in SOURCE

Check = Callable[[Sequence[Any]], bool]


@functools.cache
def _native(library: Path) -> tuple[Callable[[bytes], Check], list[int]] | None:
    try:
        checker = ctypes.PyDLL(str(library)).checker
    except OSError:
        return None
    checker.argtypes, checker.restype = [ctypes.py_object], ctypes.py_object
    return (checker, fields) if (fields := field_offsets()) else None


def of_wrappers(args: Sequence[Any], positions: Sequence[int], library: Path | None) -> Check | None:
    """Whether a later call has the same wrapper subclasses there, with the same versions. None without the C code."""
    if not (native := library and _native(library)):
        return None
    (checker, fields), wrappers = native, [args[n] for n in positions]
    with torch_internals.no_torch_function():
        rows = zip(positions, wrappers, torch_internals.versions(wrappers), strict=True)
        words = [word for n, each, version in rows for word in (n, impl_address(each), _WRAPPER, version)]
    return checker(array("q", [*fields, len(positions), 0, *words]).tobytes())


def _bits(address: int, mask: int) -> int:
    return ctypes.c_uint32.from_address(address).value & mask


class WeightGuard:
    """Guards the addresses of the arguments at `positions`, the version counters of those at `versioned`, and
    samples of the values of those at `sampled`, which must be on the CPU. `holds` tells whether a later call's
    arguments still have them.

    `library` is built from SOURCE. Without it the same is done in Python.
    """

    def __init__(
        self,
        args: Sequence[Any],
        positions: Sequence[int],
        versioned: Collection[int],
        library: Path | None,
        sampled: Collection[int] = (),
    ) -> None:
        versioned = list(versioned)

        def state(args: Sequence[Any]) -> tuple[list[int], list[int]]:
            return [args[n].data_ptr() for n in positions], torch_internals.versions([args[n] for n in versioned])

        self.addresses, versions = first = state(args)
        places = (zip(*(part.tolist() for part in samples_of(args[n])), strict=True) for n in sampled)
        samples = [(*place, _bits(*place)) for place in itertools.chain.from_iterable(places)]
        self.holds: Check = lambda now: state(now) == first and all(_bits(*place) == bits for *place, bits in samples)
        if native := library and _native(library):
            checker, fields = native
            version_of = dict(zip(versioned, versions, strict=True))
            weights = (
                (n, args[n].untyped_storage().data_ptr(), args[n].storage_offset(), version_of.get(n, -1))
                for n in positions
            )
            words = [*fields, len(positions), len(samples), *itertools.chain(*weights, *samples)]
            self.holds = checker(array("q", words).tobytes())
