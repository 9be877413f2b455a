"""What calling an ATen graph needs to know about it, as plain data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ..errors import warn_once
from ..lowering.collectives import is_point_to_point
from ..lowering.fallback import is_attention, is_pure, updates_in
from ..lowering.nodes import is_strided as is_strided
from .ranges import Ranges
from .scalars import SpecializedFloats
from .switches import Reader, switch_reader
from .zero_points import zero_point_arguments


def is_symbolic(meta: Any) -> bool:
    if is_strided(meta):
        return not all(isinstance(n, int) for n in (*meta.shape, *meta.stride()))
    return isinstance(meta, torch.SymInt | torch.SymFloat | torch.SymBool)


def _has_symbolic_offset(meta: Any) -> bool:
    return is_strided(meta) and is_symbolic(meta.storage_offset())


def _devices(module: fx.GraphModule) -> Counter[torch.device]:
    metas = (leaf for node in module.graph.nodes for leaf in tree_leaves(node.meta.get("val")))
    return Counter(meta.device for meta in metas if isinstance(meta, torch.Tensor))


def _main_device(module: fx.GraphModule) -> torch.device | None:
    devices = _devices(module)
    gpus = [device for device, _ in devices.most_common() if device.type == "cuda" and torch.version.cuda]
    return gpus[0] if gpus else torch.device("cpu") if torch.device("cpu") in devices else None


def _order_dependent_op(module: fx.GraphModule) -> torch._ops.OpOverload | None:
    """Our passes would reorder stream switches, and any in-place op but the closing copies into the inputs."""
    updates = [each for each in updates_in(module.graph) if all(user.op == "output" for user in each.users)]
    ops = (n.target for n in module.graph.nodes if isinstance(n.target, torch._ops.OpOverload) and n not in updates)
    return next((op for op in ops if op._schema.is_mutable or op.namespace == "streams" or is_point_to_point(op)), None)


def _warn_if_unsupported(module: fx.GraphModule) -> None:
    if op := _order_dependent_op(module):
        warn_once(op, f"torch-tvm-backend runs a whole graph in PyTorch, because it must keep its order around {op}.")
    for kind in {"ROCm" if device.type == "cuda" and torch.version.hip else device.type for device in _devices(module)}:
        if kind not in ("cpu", "cuda", "meta"):
            warn_once(kind, f"torch-tvm-backend has no kernels for {kind} devices, so PyTorch runs all ops on them.")


@dataclass(frozen=True)
class GraphInfo:
    """The sequences hold argument indices."""

    device: torch.device | None  # None if PyTorch has to run it all
    switches: Reader
    weights: Sequence[int]
    written: Sequence[int]
    # AOTAutograd's writes after the graph bump the version counter, which invalidates any saved sibling view.
    written_afterwards: bool
    symbolic: Sequence[int]
    ranges: Ranges
    floats: Sequence[int]
    zero_points: Sequence[int]
    drops_attention: bool  # with PyTorch's op


def graph_info(module: fx.GraphModule, weights: Sequence[int], written: Sequence[int]) -> GraphInfo:
    _warn_if_unsupported(module)
    device = None if _order_dependent_op(module) else _main_device(module)
    metas = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    return GraphInfo(
        device,
        switch_reader(module, device),
        list(weights),
        list(written),
        len(written) > len(updates_in(module.graph)),
        [n for n, meta in enumerate(metas) if is_symbolic(meta) or _has_symbolic_offset(meta)],
        Ranges.of(module),
        SpecializedFloats.of(module.graph, device).positions if device else [],
        [n for n in zero_point_arguments(module) if is_strided(metas[n]) and metas[n].device == device],
        any(is_attention(node) and not is_pure(node) for node in module.graph.nodes),
    )
