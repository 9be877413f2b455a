"""Floats that reach a graph as 0-d CPU tensors, compiled as constants for as long as they do not change.

Under `dynamic=True` Dynamo passes every Python float this way, even a norm's epsilon. Our tuned kernels cannot read
such a tensor, so its op would run in PyTorch. One that does change is copied to the device at the start of each call.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ..compiler import plain_pytorch
from ..ir.view import FLOAT_TYPES
from ..lowering.builder import dtype_name
from ..lowering.fallback import is_pure

aten = torch.ops.aten
_TENSORIFY_CAST = torch.ops.prims.convert_element_type.default  # a user's own cast is `_to_copy`
# The ops that Dynamo rewrites to take a float as a tensor, and the overloads that they had before.
_TAKING_A_NUMBER: dict[Any, Any] = {
    **{op.Tensor: op.Tensor for op in (aten.add, aten.sub, aten.mul, aten.div)},
    **{op.Tensor: op.Scalar for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)},
    aten.pow.Tensor_Tensor: aten.pow.Tensor_Scalar,
}
_COMMUTING = (aten.add.Tensor, aten.mul.Tensor)
_RETRIES = 2  # each change costs a compilation, so after this many no float is specialized


def is_host_scalar(meta: object) -> bool:
    """Such a tensor may stand beside those of any device."""
    return isinstance(meta, torch.Tensor) and meta.device.type == "cpu" and meta.dim() == 0


def _read(args: Sequence[Any], positions: Sequence[int]) -> list[str]:
    """The values as text, in which NaN equals itself and the two zeros differ."""
    return [args[n].item().hex() for n in positions]


def _derived(graph: fx.Graph, positions: Sequence[int]) -> dict[fx.Node, set[int]]:
    """The scalars that follow from these arguments alone, in order, each with the arguments that it needs."""
    inputs = graph.find_nodes(op="placeholder")
    needs = {inputs[n]: {n} for n in positions}
    for node in graph.nodes:
        if node.op == "call_function" and is_host_scalar(node.meta.get("val")) and is_pure(node):
            sources = node.all_input_nodes
            if all(source in needs for source in sources) and (sources or node.target is aten.scalar_tensor.default):
                needs[node] = set().union(*(needs[source] for source in sources))
    return needs


def _operands(node: fx.Node, scalars: dict[fx.Node, set[int]]) -> tuple[fx.Node, fx.Node] | None:
    """The op's tensor and its scalar, if it gives the same with a number in the scalar's place."""
    if node.target not in _TAKING_A_NUMBER or node in scalars:
        return None
    tensor, scalar = node.args[:2]
    if not isinstance(tensor, fx.Node) or not isinstance(scalar, fx.Node):
        return None
    if tensor in scalars and node.target in _COMMUTING and not node.kwargs:
        tensor, scalar = scalar, tensor
    if scalar not in scalars or not isinstance(meta := tensor.meta.get("val"), torch.Tensor):
        return None
    if node.target is aten.pow.Tensor_Tensor and scalar.target is not _TENSORIFY_CAST:
        return None  # a number's shortcuts differ from a tensor's power: the square root of -inf is NaN
    # A number weighs less in type promotion than a tensor does.
    stand_in = torch.empty((1,) * min(meta.dim(), 1), dtype=meta.dtype, device="cpu")
    one = torch.ones((), dtype=scalar.meta["val"].dtype, device="cpu")
    same = one.is_floating_point() and torch.result_type(stand_in, one) == torch.result_type(stand_in, 1.0)
    return (tensor, scalar) if same else None


def _captured(node: fx.Node, scalars: dict[fx.Node, set[int]]) -> list[fx.Node]:
    """The scalars that flex attention's functions of the score read."""
    is_flex = node.op == "call_function" and str(node.target).startswith("flex_attention")
    return [source for source in node.all_input_nodes if source in scalars] if is_flex else []


def _unrounded(scalar: fx.Node, user: fx.Node) -> fx.Node:
    """Skip a rounding that the op does anyway. It then equals the op of a static graph, and shares its records."""
    rounds = scalar.target is _TENSORIFY_CAST and scalar.meta["val"].dtype == torch.float32
    return scalar.all_input_nodes[0] if rounds and dtype_name(user.meta["val"].dtype) in FLOAT_TYPES else scalar


def read_on_device(graph: fx.Graph, positions: Sequence[int]) -> None:
    """Gives each float32 op its scalar as a tensor on its own device. They are all filled before the first kernel."""
    scalars, placed = _derived(graph, positions), dict[tuple[fx.Node, torch.device], fx.Node]()
    first = next(node for node in graph.nodes if node.op != "placeholder" and node not in scalars)
    for node in (node for node in scalars if node.op != "placeholder"):
        first.prepend(node)

    def added(meta: Any, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with graph.inserting_before(first):
            node = graph.call_function(target, args, kwargs)
        node.meta["val"] = meta
        return node

    for node in list(graph.nodes):
        if not (pair := _operands(node, scalars)) or node.target is aten.pow.Tensor_Tensor:
            continue
        like, scalar = pair[0].meta["val"], pair[1]
        if like.dtype != torch.float32:  # a 16-bit op would round a tensor, and not a number
            continue
        if (key := (scalar, like.device)) not in placed:
            if scalar.meta["val"].dtype != like.dtype:
                scalar = added(like.new_empty((), device="cpu"), _TENSORIFY_CAST, scalar, like.dtype)
            if like.device.type != "cpu":  # unlike a copy, a fill does not wait for the device
                number = added(0.0, aten._local_scalar_dense.default, scalar)
                scalar = added(like.new_empty(()), aten.full.default, [], number, dtype=like.dtype, device=like.device)
            placed[key] = scalar
        node.replace_input_with(pair[1], placed[key])
    for node in graph.find_nodes(op="call_function", target=_TENSORIFY_CAST):
        if is_host_scalar(node.meta.get("val")):  # that op is written in Python, and takes longer than a small graph
            node.target, node.args, node.kwargs = aten._to_copy.default, node.args[:1], {"dtype": node.args[1]}


@dataclass(frozen=True, eq=False)
class SpecializedFloats:
    """The arguments that have had one value in every call so far."""

    positions: Sequence[int]
    values: Sequence[str] | None = None  # before the first call
    retries: int = _RETRIES

    @classmethod
    def of(cls, graph: fx.Graph, device: torch.device) -> SpecializedFloats:
        """The float arguments that our kernels cannot read, and that some op could take as a number."""

        def is_unreadable(meta: Any) -> bool:
            is_float = is_host_scalar(meta) and meta.is_floating_point()
            return is_float and (meta.device != device or meta.dtype == torch.float64)

        inputs = graph.find_nodes(op="placeholder")
        unreadable = [n for n, node in enumerate(inputs) if is_unreadable(node.meta.get("val"))]
        if not unreadable:
            return cls([])
        scalars = _derived(graph, unreadable)
        pairs = filter(None, (_operands(node, scalars) for node in graph.nodes))
        taken = [scalar for _, scalar in pairs] + [each for node in graph.nodes for each in _captured(node, scalars)]
        return cls(sorted({n for scalar in taken for n in scalars[scalar]}))

    def after(self, args: Sequence[Any]) -> SpecializedFloats:
        """The floats that stay specialized after a call with these arguments: `self`, if none changed."""
        values = _read(args, self.positions)
        if values == self.values:
            return self
        if self.values is None:
            return SpecializedFloats(self.positions, values)
        unchanged = [n for n, old, new in zip(self.positions, self.values, values, strict=True) if old == new]
        kept = unchanged if self.retries else []
        return SpecializedFloats(kept, _read(args, kept), self.retries - 1)

    def make_constants(self, graph: fx.Graph, args: Sequence[Any]) -> None:
        """Puts numbers in place of the operands that follow from the specialized arguments."""
        inputs, scalars = graph.find_nodes(op="placeholder"), _derived(graph, self.positions)
        values = {inputs[n]: args[n] for n in self.positions}
        with plain_pytorch():
            for node in (node for node in scalars if node not in values):
                operands, named = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*operands, **named)  # type: ignore[operator]
        for node in graph.nodes:
            if pair := _operands(node, scalars):
                tensor, scalar = pair
                number = float(values[_unrounded(scalar, node)].item())
                node.target, node.args = _TAKING_A_NUMBER[node.target], (tensor, number, *node.args[2:])
            for scalar in _captured(node, scalars):
                how = {"dtype": values[scalar].dtype, "device": values[scalar].device}
                with graph.inserting_before(node):
                    literal = graph.call_function(aten.scalar_tensor.default, (values[scalar].item(),), how)
                literal.meta["val"] = scalar.meta["val"].new_empty(())
                node.replace_input_with(scalar, literal)
        for node in reversed(scalars):
            if not node.users and node.op != "placeholder":
                graph.erase_node(node)
