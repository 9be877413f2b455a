"""Lowering for export, where PyTorch can run only the ops that follow from weights alone.

Any other call that the rules leave to PyTorch gets a plain rule, our decomposition, or else PyTorch's.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ..ir.graph import Graph
from ..ir.size import SizeDependent
from ..ir.steps import Call, value_of
from ..ir.view import FLOAT_TYPES, ITEM_SIZES, Opaque, Role, View, allocate
from . import fallback
from .builder import Settings, dtype_name
from .decomposing import decompositions_of, obstacle
from .indexing import check_truth
from .nodes import is_empty, is_strided
from .registry import PLAIN_RULES, Declined, require, rule_name
from .sizes import shape_of
from .translate import Translator, lower, operand_shapes

_DEEPEST_DECOMPOSITION = 8


class DecomposingTranslator(Translator):
    """Unless it is `standalone`, it takes only PyTorch's decompositions: our plain forms are no match for a call."""

    def __init__(self, module: fx.GraphModule, settings: Settings, excluded: Collection[str]) -> None:
        super().__init__(module, settings, excluded)
        self._fixed: set[fx.Node] = set()  # those that follow from weights alone
        self._within: tuple[str, ...] = ()  # the calls whose decompositions this graph is part of

    def placeholder(self, node: fx.Node, role: Role) -> View | Opaque | int:
        value = super().placeholder(node, Role.WEIGHT if is_empty(node.meta.get("val")) else role)
        if isinstance(value, View | Opaque) and value_of(value).static:
            self._fixed.add(node)
        return value

    def translate(self, node: fx.Node) -> Any:
        meta: Any = node.meta.get("val")
        if str(node.target).startswith("aten._assert_tensor_metadata."):  # it held when the graph was traced
            return None
        if str(node.target).startswith("aten._assert_async."):
            with contextlib.suppress(Declined):
                return check_truth(self.b, self._rule_argument(node.all_input_nodes[0]), str(node.args[-1]))
        if is_empty(meta) and not free_symbols(meta):
            self._fixed.add(node)
            return self.constant(torch.empty(meta.shape, dtype=meta.dtype, device=meta.device))
        if self._fixed.issuperset(node.all_input_nodes) and (node.op == "get_attr" or fallback.is_pure(node)):
            self._fixed.add(node)
        return super().translate(node)

    def decompose(self, node: fx.Node) -> Any:
        """Translates one node whose inputs have their values. It raises Declined where it would call PyTorch."""
        self._within = (node.name,)
        return self.translate(node)

    def _rule_argument(self, source: fx.Node) -> Any:
        """A constant on the CPU moves to the device, and a float64 scalar beside other floats becomes a float32 one."""
        try:
            return super()._rule_argument(source)
        except Declined:
            meta: Any = source.meta.get("val")
            if source not in self._fixed or not is_strided(meta) or is_empty(meta):
                raise
            has_floats = any(
                dtype_name(getattr(x, "dtype", torch.int64)) in FLOAT_TYPES for x in (self.b.meta, *self.b.operands)
            )
            dtype = torch.float32 if meta.dtype == torch.float64 and not meta.dim() and has_floats else meta.dtype
            if dtype_name(dtype) not in ITEM_SIZES:
                raise
        moved = allocate(dtype_name(dtype), shape_of(meta))
        self.b.emit(Call("to", torch.Tensor.to, (self.values[source], self.b.settings.device, dtype), (moved,)))
        return moved

    def _lowered(self, node: fx.Node) -> Any:
        try:
            return super()._lowered(node)
        except (Declined, SizeDependent):
            is_primitive = str(node.target).startswith("prims.")  # some announce the wrong dtype
            if (node in self._fixed and not is_primitive) or not fallback.is_pure(node):
                raise
            if self.b.settings.standalone and (rule := PLAIN_RULES.get(rule_name(node.target))):
                with contextlib.suppress(Declined, SizeDependent):
                    return self._apply_rule(node, rule)
            call = f"{node.target}({operand_shapes(node)})"  # an op and its primitive are each other's decomposition
            if call not in self._within and len(self._within) < _DEEPEST_DECOMPOSITION:
                used = self._used_results(node, len(tree_leaves(self.b.meta)))
                for module in decompositions_of(node, used, ours=self.b.settings.standalone):
                    with contextlib.suppress(Declined, SizeDependent):
                        return self._inlined(node, module, call)
            raise

    def _inlined(self, node: fx.Node, module: fx.GraphModule, call: str) -> Any:
        """It emits nothing unless the whole decomposition can be lowered, so that an error names the user's op."""
        inner = DecomposingTranslator(module, self.b.settings, ())
        inner._within = (*self._within, call)
        for given, source in zip(module.graph.find_nodes(op="placeholder"), node.all_input_nodes, strict=True):
            inner.values[given] = self.values[source]
            inner._fixed |= {given} if source in self._fixed else set()
        metas, structure = tree_flatten(self.b.meta)
        results = inner.body()
        for result, meta in zip(results, metas, strict=True):
            if result is not None:
                require((result.shape, result.dtype) == (shape_of(meta), dtype_name(meta.dtype)), "another result")
        self.constants.update(inner.constants)
        for step in inner.b.steps:
            self.b.emit(step)
        return tree_unflatten(results, structure)

    def _call(self, node: fx.Node, reason: str) -> Any:
        require(not self._within or node in self._fixed, reason)
        return super()._call(node, obstacle(node, reason))

    def _used_results(self, node: fx.Node, count: int) -> set[int]:
        metas = tree_leaves(self.b.meta)
        return {n for n in super()._used_results(node, count) if not is_empty(metas[n])}


def lower_standalone(
    module: fx.GraphModule, settings: Settings, static: Collection[int], excluded: Collection[str] = ()
) -> Graph:
    return lower(module, replace(settings, standalone=True), static, excluded, DecomposingTranslator)
