"""Whether an input that a graph writes shares memory with another input. The graph assumes that none does."""

from __future__ import annotations

import ctypes
import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..compat.tensor_layout import field_offsets
from ..compat.torch_internals import storage_id
from ..ir.view import extent

SOURCE = Path(__file__).with_name("overlap.c")
_MAX_WORK = 1000  # the exact answer is NP-hard, so beyond this NumPy says yes


class OverlapError(Exception):
    """Raised before anything is written."""


def _as_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """An array for address arithmetic only: the memory may be a GPU's."""
    size = tensor.element_size()
    layout = {"shape": tuple(tensor.shape), "strides": tuple(stride * size for stride in tensor.stride())}
    interface = {"data": (tensor.data_ptr(), True), "typestr": f"|V{size}", "version": 3, **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _has_memory(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and tensor.device.type != "meta"


def _bytes(tensor: torch.Tensor) -> int:
    return extent(tensor.shape, tensor.stride()) * tensor.element_size() if tensor.numel() else 0


class Overlaps:
    """`varying` has the indices of the arguments whose shapes change, and `written` of those that are written.

    With `by_storage`, two views of one storage count as overlapping wherever they lie.
    `library` is built from SOURCE. It compares address ranges, so that few calls need the exact test.
    """

    def __init__(
        self,
        args: Sequence[Any],
        varying: Collection[int],
        written: Collection[int],
        library: Path | None,
        *,
        by_storage: bool,
    ) -> None:
        self._written, self._by_storage = written, by_storage
        self._positions = sorted((n for n, m in enumerate(args) if _has_memory(m)), key=lambda n: n not in written)
        self._may_overlap: Any = None
        if library and (fields := field_offsets()):
            inputs = (
                (n, args[n].element_size(), 0 if by_storage or n in varying else _bytes(args[n]), n in written, 0, 0, 0)
                for n in self._positions
            )
            words = [*fields, len(self._positions), *itertools.chain.from_iterable(inputs)]
            self._table = (ctypes.c_int64 * len(words))(*words)
            self._may_overlap = ctypes.PyDLL(str(library)).may_overlap  # the GIL guards the table
            self._may_overlap.argtypes = ctypes.py_object, ctypes.c_void_p, ctypes.c_int

    def refuse(self, args: Sequence[Any]) -> None:
        args = tuple(args)
        if self._may_overlap and not self._may_overlap(args, self._table, False):
            return
        if self._exists(args):
            raise OverlapError
        if self._may_overlap:
            self._may_overlap(args, self._table, True)

    def _exists(self, args: Sequence[Any]) -> bool:
        """Interleaved views, such as the keys and values of one cache, need not share an element."""
        if self._by_storage:
            users = Counter(storage_id(args[n]) for n in self._positions)
            if any(users[storage_id(args[n])] > 1 for n in self._positions if n in self._written):
                return True
        present = (n for n in self._positions if args[n].numel() and args[n].data_ptr())
        open_spans: list[tuple[int, int]] = []
        for start, n in sorted((args[n].data_ptr(), n) for n in present):
            open_spans = [(end, other) for end, other in open_spans if end > start]
            rivals = (args[other] for _, other in open_spans if n in self._written or other in self._written)
            if any(np.may_share_memory(_as_array(args[n]), _as_array(rival), _MAX_WORK) for rival in rivals):  # type: ignore[arg-type]
                return True
            open_spans.append((start + _bytes(args[n]), n))
        return False
