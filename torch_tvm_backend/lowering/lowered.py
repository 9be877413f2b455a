"""The state of lowering: each node's value in the IR, and the storages and aliases that it has in eager."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_map

from ..ir.view import View
from . import fallback
from .builder import Builder, Settings
from .collectives import InFlight
from .fallback import needs_own_storage
from .host_scalars import HostScalars
from .nodes import storage_of
from .sizes import shape_of, size_of, strides_of


class Lowered:
    def __init__(self, module: fx.GraphModule, settings: Settings, excluded: Collection[str]) -> None:
        self.module, self.excluded, self.b = module, excluded, Builder(settings)
        self.values: dict[fx.Node, Any] = {}
        self.scalars = HostScalars(self.b, self.values)
        self.constants = self.b.constants
        self.folded: dict[fx.Node, torch.Tensor] = {}  # constant folding's results, which are small
        self.owners: dict[int | None, fx.Node] = {}  # for each of eager's storages, the node that made it
        self.restrided: set[int | None] = set()  # eager's storages for inputs that have other strides
        self.aliased: set[int | None] = set()  # those of inputs of which a fallback returns a view
        self.in_flight = InFlight(module.graph)
        self.updates = fallback.updates_in(module.graph)
        self.mutated = {storage_of(update.all_input_nodes[0].meta.get("val")) for update in self.updates}
        ends = (n for n in module.graph.nodes if n.op == "output" or (n.op == "call_function" and needs_own_storage(n)))
        self.exposed = {storage_of(source.meta.get("val")) for end in ends for source in end.all_input_nodes}

    def as_in_eager(self, node: fx.Node) -> Any:
        value = self.values[node]
        if isinstance(value, list | tuple):
            return tree_map(
                lambda v, meta: self.b.with_strides(v, strides_of(meta)) if isinstance(v, View) else v,
                list(value),
                list(node.meta["val"]),
            )
        return self.b.with_strides(value, strides_of(node.meta["val"])) if isinstance(value, View) else value

    def within_owner(self, node: fx.Node, owner_view: View) -> View:
        meta, owner = node.meta["val"], self.owners[storage_of(node.meta["val"])].meta["val"]
        offset = owner_view.offset + size_of(meta.storage_offset()) - size_of(owner.storage_offset())
        return View(owner_view.buffer, shape_of(meta), strides_of(meta), offset)

    def is_view(self, node: fx.Node) -> bool:
        return isinstance(self.values[node], View)

    def is_view_within(self, node: fx.Node, owner: fx.Node) -> bool:
        return self.is_view(node) and self.is_view(owner) and node.meta["val"].dtype == owner.meta["val"].dtype

    def is_input_memory(self, meta: Any) -> bool:
        owner = self.owners.get(storage_of(meta))
        return owner is not None and owner.op == "placeholder" and storage_of(meta) not in self.restrided
