"""Which ops of a graph fuse into symbolic kernels, and which run in PyTorch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection

from torch import fx

from ..ir import expr as E
from ..ir.target import Target
from ..lowering import fallback
from .cost import can_run, is_worth_fusing, is_worth_running_alone
from .formulas import nest_of
from .kernel import Kernel
from .layouts import Layouts, operation_of
from .nest import Nest, inlined, simplified


class Plan:
    """`needs` lists the nodes that get a value, in order, each with the values that it is made from."""

    def __init__(self, layouts: Layouts, target: Target, excluded: Collection[str]) -> None:
        self.layouts, self.target = layouts, target
        self.kernels: dict[fx.Node, Kernel] = {}
        self._nest = functools.cache(lambda n: None if operation_of(n)[0].name in excluded else nest_of(n, layouts))
        needs: dict[fx.Node, list[fx.Node]] = {}
        wanted: set[fx.Node] = set()
        for node in reversed(layouts.graph.nodes):
            if node in wanted or node.op == "output" or (node.op == "call_function" and not fallback.is_pure(node)):
                needs[node] = self._sources(node)
                wanted.update(needs[node])
        self.needs = dict(reversed(needs.items()))

    def _sources(self, node: fx.Node) -> list[fx.Node]:
        if self.layouts.is_view(node):
            return [self.layouts[node].owner]
        nest = self._nest(node)
        if nest is None or not can_run(nest, self.target):
            return node.all_input_nodes
        nest, members = self._fused(node, nest)
        if len(members) == 1 and not is_worth_running_alone(nest, self.target):
            return node.all_input_nodes
        self.kernels[node] = Kernel(nest, sorted(members))
        return list(dict.fromkeys(operand.attr.source for operand in nest.operands()))

    def _fused(self, node: fx.Node, nest: Nest) -> tuple[Nest, set[fx.Node]]:
        """The latest producer goes first, so that a value with several readers is private once they have merged."""
        members, tried = {node}, set[fx.Node]()
        while sources := {operand.attr.source for operand in nest.operands()} - tried:
            tried.add(source := max(sources))
            fused = self._with_producer(nest, source, members)
            if fused and is_worth_fusing(fused, self.target):
                nest = fused
                members.add(source)
        return nest, members

    def _with_producer(self, nest: Nest, source: fx.Node, members: set[fx.Node]) -> Nest | None:
        producer = self._nest(source)
        producer = producer and simplified(producer)
        if producer is None or len(producer.reduced) > 1:
            return None
        if producer.shape and producer.operands() and not self._is_private(source, members):
            return None
        repeated = any(0 in each.attr.strides for each in nest.operands() if each.attr.source is source)
        if repeated and not producer.reduced and any(node.op in E.LIBM for node in E.walk(producer.value)):
            return None
        return inlined(nest, source, producer)

    def _is_private(self, node: fx.Node, members: set[fx.Node]) -> bool:
        def passes_it_on(user: fx.Node) -> bool:
            several = user.op != "output" and isinstance(user.meta.get("val"), list | tuple)
            return several or self.layouts.is_view(user) or (user.target is operator.getitem and not user.users)

        return all(user in members or (passes_it_on(user) and self._is_private(user, members)) for user in node.users)
