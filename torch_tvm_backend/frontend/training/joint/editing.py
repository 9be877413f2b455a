"""Small edits of an ATen graph that keep its fake tensors up to date."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true, sym_eq

from ....compat.dynamo import detect_fake_mode
from ....lowering.nodes import is_strided

VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
_NOT_INHERITED = ("val", "tensor_meta", "unbacked_bindings", "eager_input_vals")


def fake(node: Any) -> Any:
    return node.meta["val"]


def has_shape(node: Any, shape: Sequence[Any]) -> bool:
    """At every size. `==` would compare the sizes of the first call, and add guards."""
    return is_strided(fake(node)) and statically_known_true(sym_eq(tuple(fake(node).shape), tuple(shape)))


def is_contiguous(node: Any) -> bool:
    """False too where the sizes depend on data."""
    return is_strided(fake(node)) and not has_free_unbacked_symbols(fake(node)) and fake(node).is_contiguous()


def calls(node: object, *ops: object) -> bool:
    return isinstance(node, fx.Node) and node.target in ops


def sole_user(node: fx.Node | None) -> fx.Node | None:
    return next(iter(node.users)) if node is not None and len(node.users) == 1 else None


def argument(node: Any, name: str) -> Any:
    """A node's argument, by its name in the op's schema. None if the op has no such argument."""
    for number, each in enumerate(node.target._schema.arguments):
        if each.name == name:
            return node.args[number] if number < len(node.args) else node.kwargs.get(name, each.default_value)
    return None


def set_argument(node: Any, name: str, value: Any) -> None:
    number = [each.name for each in node.target._schema.arguments].index(name)
    if number < len(node.args):
        node.update_arg(number, value)
    else:
        node.update_kwarg(name, value)


class InsertBefore:
    """Adds ops in front of a node. They inherit its source line, forward or backward tag, and checkpoint policy."""

    def __init__(self, anchor: fx.Node) -> None:
        self._anchor = anchor
        self._mode: Any = detect_fake_mode([fake(node) for node in anchor.all_input_nodes])

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self._anchor.graph.inserting_before(self._anchor):
            node = self._anchor.graph.call_function(op, args, kwargs)
        node.meta = {key: value for key, value in self._anchor.meta.items() if key not in _NOT_INHERITED}
        with self._mode:
            node.meta["val"] = op(*fx.map_arg(args, fake), **fx.map_arg(kwargs, fake))
        return node

    def size(self, node: Any, axis: int) -> int | fx.Node:
        """As an argument for further ops."""
        size = fake(node).shape[axis]
        return size if isinstance(size, int) else self(torch.ops.aten.sym_size.int, node, axis)

    def once(self, op: Any, source: fx.Node, *args: Any, **kwargs: Any) -> fx.Node:
        """Adds the op, or reuses an identical call from earlier in the graph."""
        wanted = op, (source, *args), kwargs
        earlier = (user for user in source.users if (user.target, user.args, user.kwargs) == wanted)
        return next((user for user in earlier if user < self._anchor), None) or self(op, source, *args, **kwargs)


def insert_after(node: fx.Node, op: Any, meta: torch.Tensor, **kwargs: Any) -> fx.Node:
    """A unary op on the node, as early as can be. Compiled autograd needs the placeholders to come first."""
    with node.graph.inserting_after(node.graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node):
        result = node.graph.call_function(op, (node,), kwargs)
    result.meta["val"] = meta
    return result


def update_fake(node: Any) -> None:
    """Recomputes the fakes of a multi-output op and of its `getitem`s, after its arguments have changed."""
    with detect_fake_mode([fake(source) for source in node.all_input_nodes]):  # type: ignore[union-attr]
        node.meta["val"] = node.target(*fx.map_arg(node.args, fake), **fx.map_arg(node.kwargs, fake))
    for user in node.users:
        user.meta["val"] = fake(node)[user.args[1]]


def replace(old: fx.Node, new: fx.Node) -> None:
    """`new` is a fresh tensor with the strides of `old`. It takes over the fake, whose storage later views share."""
    new.meta["val"] = fake(old)
    old.replace_all_uses_with(new)
