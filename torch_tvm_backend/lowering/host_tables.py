"""Tables that `forward` builds on the CPU from constants and sizes and uses on the GPU, such as relative positions.

Each of their ops would be a call into PyTorch, and the copy would split the CUDA graph. Small ones are folded into
constants. Those that are large or vary in size are built on the device instead, where they fuse with their readers.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from ..ir.view import ITEM_SIZES
from . import fallback
from .builder import dtype_name

FOLD_LIMIT = 2**18  # elements


def is_foldable(meta: Any) -> bool:
    return isinstance(meta, torch.Tensor) and isinstance(meta.numel(), int) and meta.numel() <= FOLD_LIMIT


def is_on_host(node: fx.Node) -> bool:
    return isinstance(meta := node.meta.get("val"), torch.Tensor) and meta.is_cpu


def _can_move(node: fx.Node) -> bool:
    if node.op == "get_attr":  # a literal
        return not node.meta["val"].dim()
    return node.op == "call_function" and fallback.is_pure(node) and dtype_name(node.meta["val"].dtype) in ITEM_SIZES


def _connected(start: fx.Node) -> set[fx.Node]:
    found, pending = {start}, [start]
    while pending:
        node = pending.pop()
        neighbours = {each for each in (*node.all_input_nodes, *node.users) if is_on_host(each)} - found
        found |= neighbours
        pending += neighbours
    return found


def movable_tables(graph: fx.Graph, device: torch.device) -> set[fx.Node]:
    """The nodes to build on the device: they start from sizes alone, and end only in ATen ops that run there."""

    def is_on_device(node: fx.Node) -> bool:
        return getattr(node.meta.get("val"), "device", None) == device and fallback.is_pure(node)

    seen, movable = set[fx.Node](), set[fx.Node]()
    for node in graph.nodes if device.type != "cpu" else ():
        if node in seen or not is_on_host(node) or is_foldable(node.meta["val"]):
            continue
        seen |= (table := _connected(node))
        sources = {source for each in table for source in each.all_input_nodes} - table
        users = {user for each in table for user in each.users} - table
        from_sizes = all(isinstance(source.meta.get("val"), torch.SymInt | int) for source in sources)
        if from_sizes and all(map(_can_move, table)) and all(map(is_on_device, users)):
            movable |= table
    return movable
