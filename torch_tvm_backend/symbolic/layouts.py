"""Where each tensor of a graph lies in memory, in terms of the symbols that the graph's arguments give."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import sympy
import torch
from torch import fx

from ..ir.view import ITEM_SIZES
from ..lowering import RULES, movement
from ..lowering.builder import dtype_name
from .sizes import Size, Sizes, assuming_elements, expression, normal


@dataclass(frozen=True)
class Layout:
    owner: fx.Node  # the tensor that this is a view of, or the tensor itself
    shape: Sizes
    strides: Sizes
    offset: Size = 0


def operation_of(node: fx.Node) -> tuple[fx.Node, int | None]:
    """The op that makes a tensor, and which of its results that is if it has several."""
    if node.target is operator.getitem and isinstance(node.args[1], int):
        return node.all_input_nodes[0], node.args[1]
    return node, None


def is_host_scalar(meta: object) -> bool:
    """Such a tensor may stand beside those of any device. Kernels take it by value."""
    return isinstance(meta, torch.Tensor) and meta.device.type == "cpu" and meta.dim() == 0


class Layouts(dict[fx.Node, Layout]):
    """Tensors that our kernels cannot address are left out."""

    def __init__(self, graph: fx.Graph, device: torch.device, guarded: bool) -> None:
        self.graph, self.device, self.guarded = graph, device, guarded
        self.symbols: dict[Size, tuple[fx.Node, str]] = {}  # an argument, and the code that reads the symbol from it
        self.positive: dict[Size, None] = {}  # the layouts hold only if all these are
        self._find_symbols(graph.find_nodes(op="placeholder"))
        for node in graph.nodes:
            if layout := self._layout(node):
                self[node] = layout

    def _find_symbols(self, arguments: list[fx.Node]) -> None:
        metas = {node: node.meta.get("val") for node in arguments}
        found = [(meta, node, "") for node, meta in metas.items() if isinstance(meta, torch.SymInt)]
        for node, meta in metas.items():
            if isinstance(meta, torch.Tensor) and meta.layout == torch.strided:
                found += [(size, node, f".size({d})") for d, size in enumerate(meta.shape)]  # type: ignore[misc]
                strides = meta.stride() if self.guarded else ()
                found += [(stride, node, f".stride({d})") for d, stride in enumerate(strides)]  # type: ignore[misc]
        for number, node, reader in found:
            if isinstance(symbol := expression(number), sympy.Symbol):
                self.symbols.setdefault(symbol, (node, reader))

    def _is_known(self, size: Size) -> bool:
        return isinstance(size, int) or size.free_symbols <= self.symbols.keys()

    def _simplified(self, size: Size) -> Size:
        size, assumed = assuming_elements(size)
        self.positive |= dict.fromkeys(assumed)
        return size

    def _layout(self, node: fx.Node) -> Layout | None:
        meta = node.meta.get("val")
        if not isinstance(meta, torch.Tensor) or meta.layout != torch.strided or meta.is_neg() or meta.is_nested:
            return None
        if is_host_scalar(meta) and meta.dtype == torch.float64:  # a Python float that varies
            return Layout(node, (), ())
        if dtype_name(meta.dtype) not in ITEM_SIZES or not (meta.device == self.device or is_host_scalar(meta)):
            return None
        shape, strides = (tuple(map(expression, numbers)) for numbers in (meta.shape, meta.stride()))
        if 0 in shape or not all(map(self._is_known, shape + strides)):
            return None
        shape, strides = (tuple(map(self._simplified, sizes)) for sizes in (shape, strides))
        self.positive |= dict.fromkeys(size for size in shape if not isinstance(size, int))
        op = operation_of(node)[0]
        if RULES.get(str(op.target)) in (movement.restride, movement.reshape) and op.args[0] in self:
            owner = self[op.all_input_nodes[0]].owner
            offset = normal(expression(meta.storage_offset()) - expression(owner.meta["val"].storage_offset()))
            if self._is_known(offset):
                return Layout(owner, shape, strides, self._simplified(offset))
        return Layout(node, shape, strides)

    def is_view(self, node: fx.Node) -> bool:
        return node in self and self[node].owner is not node
