"""FSDP2's parameters. It frees and refills their storage, often at the same address, and hides that from their version
counters. No public interface tells which tensors those are."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from .torch_internals import storage_id


def _parameters() -> Iterator[Any]:
    registry = sys.modules.get("torch.distributed._composable_state")
    for state in (each() for each in list(registry._module_state_mapping.values())) if registry else ():
        fields = getattr(state, "__dict__", {})
        groups = fields.get("_fsdp_param_groups") or [fields.get("_fsdp_param_group")]  # older releases have one
        yield from (parameter for group in groups if group for parameter in group.fsdp_params)


def gathered_storages() -> set[int]:
    """The `storage_id`s of all unsharded parameters."""
    tensors = (x for each in _parameters() for x in (*each.all_gather_outputs, *each._unsharded_inner_tensors))
    return set(map(storage_id, tensors))
