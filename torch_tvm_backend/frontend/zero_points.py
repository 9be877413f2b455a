"""Symmetric weights, told from the others by their zero points' values, which no guard of Dynamo's covers."""

from __future__ import annotations

import ctypes
import operator
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx

from ..compat.torch_internals import counts_writes, storage_id
from ..lowering import ALL_ZEROS
from ..lowering.fallback import updates_in
from ..runtime import frozen
from ..runtime.fingerprints import in_user_capture
from ..runtime.weight_guard import WeightGuard

_MAX_PATTERNS = 8  # each costs a compilation; any further one runs as if no weight were symmetric
_MAX_CHECKS = 256


def _zero_points(module: fx.GraphModule) -> list[fx.Node]:
    nodes = (n for n in module.graph.nodes if str(n.target) == "quantized_decomposed.dequantize_per_channel.default")
    return [node.args[2] for node in nodes if node.args[2] is not None]


def zero_point_arguments(module: fx.GraphModule) -> list[int]:
    """The indices of the arguments that are zero points, and that the graph only reads."""
    written = {update.args[0] for update in updates_in(module.graph)}
    sources = set(_zero_points(module)) - written
    return [n for n, node in enumerate(module.graph.find_nodes(op="placeholder")) if node in sources]


def mark_symmetric(module: fx.GraphModule, all_zeros: Collection[int]) -> None:
    """Tells lowering which zero points are 0. `all_zeros` has argument indices; constants are read here."""
    inputs = module.graph.find_nodes(op="placeholder")
    symmetric = {inputs[n] for n in all_zeros}
    for source in _zero_points(module):
        if source.op == "get_attr":
            source.meta[ALL_ZEROS] = not operator.attrgetter(str(source.target))(module).any()
        else:
            source.meta[ALL_ZEROS] = source in symmetric


def mark_zero_points(module: fx.GraphModule, weights: Sequence[Any]) -> None:
    """For weights that never change. None stands for an argument that may."""
    mark_symmetric(module, [n for n in zero_point_arguments(module) if weights[n] is not None and not weights[n].any()])


def _is_all_zeros(tensor: torch.Tensor) -> bool:
    """Comparing a CPU tensor's bytes is several times as fast as any op."""
    if not tensor.is_contiguous():
        return not tensor.any()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes) == bytes(tensor.nbytes)


@dataclass(frozen=True)
class _CachedCheck:
    guard: WeightGuard
    all_zeros: tuple[int, ...]
    is_versioned: bool  # whether a write would show in the version counters
    storages: dict[int, weakref.ref[Any]]  # by `storage_id`


class ZeroPoints:
    """The guard on the arguments at `positions`. `library` is built from `weight_guard.SOURCE`.

    On the CPU it reads them in every call. Reading them on a GPU waits for the device, so there it does that only
    when an address or a version counter has changed.
    """

    def __init__(self, positions: Sequence[int], library: Path | None, *, on_gpu: bool) -> None:
        self._positions, self._library, self._on_gpu = positions, library, on_gpu
        self._checks: dict[tuple[int, ...], _CachedCheck] = {}
        self._patterns: set[tuple[int, ...]] = set()
        frozen.weight_caches.add(self)

    def all_zeros(self, args: Sequence[Any]) -> tuple[int, ...]:
        """The positions that a program for this call may take for zeros."""
        if not self._on_gpu:
            return self._pattern([args[n] for n in self._positions])
        known = next((each for each in tuple(self._checks.values()) if each.guard.holds(args)), None)
        if known and known.is_versioned:
            return known.all_zeros
        if in_user_capture(args[self._positions[0]].device):
            return known.all_zeros if known else ()
        return self._read(args)

    def forget_weights(self, storages: Collection[int] | None = None) -> None:
        for key, check in tuple(self._checks.items()):
            if storages is None or not check.storages.keys().isdisjoint(storages):
                self._checks.pop(key, None)

    def _pattern(self, on_cpu: Sequence[torch.Tensor]) -> tuple[int, ...]:
        pattern = tuple(n for n, tensor in zip(self._positions, on_cpu, strict=True) if _is_all_zeros(tensor))
        if len(self._patterns) < _MAX_PATTERNS:
            self._patterns.add(pattern)
        return pattern if pattern in self._patterns else ()

    def _read(self, args: Sequence[Any]) -> tuple[int, ...]:
        tensors, checks = [args[n] for n in self._positions], self._checks
        guard = WeightGuard(args, self._positions, self._positions, self._library)
        on_cpu = torch.cat([each.flatten() for each in tensors]).cpu().split([each.numel() for each in tensors])
        key, pattern = tuple(guard.addresses), self._pattern(on_cpu)
        if len(checks) >= _MAX_CHECKS:
            checks.clear()
        # Other tensors may later be allocated at the same addresses.
        storages = {storage_id(x): weakref.ref(x.untyped_storage(), lambda _: checks.pop(key, None)) for x in tensors}
        checks[key] = _CachedCheck(guard, pattern, all(map(counts_writes, tensors)), storages)
        return pattern
