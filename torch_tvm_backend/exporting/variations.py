"""Other values for an example's inputs and for the state, with which the model is still valid.

An index out of range is fatal on a GPU, so whatever an index is computed from keeps its values, token ids apart.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ..lowering.fallback import updates_in
from .tracing import Traced

aten = torch.ops.aten
_INDEX_TYPES = (torch.int32, torch.int64)
_ANY_INTEGERS = {aten._to_copy, aten.clone, aten.copy, aten.copy_, aten.cat, aten.sum, aten.cumsum, aten._unsafe_view}
_ANY_INTEGERS |= {aten.slice_scatter, aten.select_scatter}
_RANKING = {aten.argmax, aten.argmin, aten.topk, aten.sort}  # their indices are in range whatever they are given
_DIVISIONS = {aten.div, aten.floor_divide, aten.fmod, aten.remainder}
_ROUNDING = {aten.round, aten.floor, aten.ceil, aten.trunc, aten.sign}


def _packet(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, tree_leaves(node.meta.get("val"))))


def _is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False)


def _indices_of(node: fx.Node) -> list[fx.Node]:
    """Any integer operand counts, unless the op is known to take every value."""
    if _packet(node) is aten._assert_async:  # which must go on holding
        return node.all_input_nodes
    if _packet(node) in _DIVISIONS and not _tensors(node)[0].is_floating_point():  # by anything but zero
        return [each for each in node.args[1:2] if isinstance(each, fx.Node)]
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    if _packet(node) is None or is_pointwise or _is_view(node) or _packet(node) in _ANY_INTEGERS:
        return []
    return [each for each in node.all_input_nodes if any(tensor.dtype in _INDEX_TYPES for tensor in _tensors(each))]


def _sources(nodes: Iterable[fx.Node], updates: dict[fx.Node, fx.Node]) -> set[fx.Node]:
    found, queue = set(), list(nodes)
    while queue:
        if (node := queue.pop()) in found or _packet(node) is aten.sym_size:  # which reads no values
            continue
        found.add(node)
        if _packet(node) not in _RANKING or not _tensors(node.all_input_nodes[0])[0].is_floating_point():
            queue += [*node.all_input_nodes, *([updates[node]] if node in updates else [])]
    return found


def _origin(node: fx.Node) -> fx.Node:
    return _origin(node.all_input_nodes[0]) if _is_view(node) else node


def makes_decisions(traces: Sequence[Traced]) -> bool:
    """Whether rounding can change a result by much, as at a near tie in an argmax."""

    def decides(node: fx.Node) -> bool:
        takes_floats = any(tensor.is_floating_point() for each in node.all_input_nodes for tensor in _tensors(each))
        gives_others = torch.is_tensor(value := node.meta.get("val")) and not value.is_floating_point()
        return takes_floats and (gives_others or _packet(node) in _ROUNDING)

    return any(decides(node) for traced in traces for node in traced.module.graph.nodes)


class Variations:
    """Tensors are known by their names among the traces' arguments."""

    def __init__(self, traces: Sequence[Traced]) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._kept: set[str] = set()
        self._vocabularies: dict[str, int] = {}  # for ids that are only looked up: the smallest table's rows
        for traced in traces:
            graph = traced.module.graph
            names = dict(zip(graph.find_nodes(op="placeholder"), (each.name for each in traced.arguments), strict=True))
            indices = []
            for node in graph.nodes:
                rows = node.args[0].meta["val"].shape[0] if _packet(node) is aten.embedding else None
                if isinstance(rows, int) and (name := names.get(_origin(node.args[1]))):  # not a table that varies
                    self._vocabularies[name] = min(rows, self._vocabularies.get(name, rows))
                else:
                    indices += _indices_of(node)
            updates = {each.all_input_nodes[0]: each for each in updates_in(graph)}
            state_ids = [node for node in updates if names[node] in self._vocabularies]  # they may advance from there
            self._kept |= {names[node] for node in _sources([*indices, *state_ids], updates) if node in names}

    def keeps(self, name: str) -> bool:
        return name in self._kept

    def _uniform(self, like: torch.Tensor) -> torch.Tensor:
        return torch.rand(like.shape, generator=self._generator).to(like.device)

    def input(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Floats move towards zero, which keeps their signs and their range. Masks keep their first column."""
        if name in self._kept:
            return tensor.clone()
        if name in self._vocabularies:
            return torch.randint(self._vocabularies[name], tensor.shape, generator=self._generator).to(tensor)
        if tensor.is_floating_point():
            values = tensor.float()
            factors = 1 - self._uniform(tensor)
            return (values * factors if values.any() else factors).to(tensor.dtype)
        if not tensor.ndim or not tensor.numel():
            return tensor.clone()
        order = [0, *(1 + torch.randperm(tensor.shape[-1] - 1, generator=self._generator)).tolist()]
        return tensor[..., order].contiguous()

    def made_up(self, name: str, like: torch.Tensor, count: int, style: int, random: torch.Generator) -> torch.Tensor:
        """Up to `count` values that owe nothing to those of `like`. More models accept each later style of the four."""
        if like.is_floating_point():
            values = 0.1 + 0.8 * torch.rand(count, generator=random) if style else torch.randn(count, generator=random)
        elif style < 2 and name in self._vocabularies:
            values = torch.randint(self._vocabularies[name], (count,), generator=random)
        elif style < 2 and name in self._kept and like.dtype != torch.bool:
            values = torch.arange(like.shape[-1] if like.ndim else 1)  # such as positions, which must not repeat
        elif not style:  # pixels, or a mask that hides little
            values = torch.randint(128, (count,), generator=random)
            values = values if like.dtype in (torch.int8, torch.uint8) else values > 8
        else:
            values = torch.full((1,), int(style != 2))
        return values[: like.numel()].to(like.dtype)

    def state(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Nothing stays zero, unless it is an index."""
        if name in self._kept or name in self._vocabularies:
            return tensor.clone()
        if tensor.is_floating_point():
            return (tensor.float().where(tensor.float() != 0, 1) * (1 - self._uniform(tensor))).to(tensor.dtype)
        if tensor.dtype == torch.bool:
            return self._uniform(tensor) < 0.5
        return tensor + (1 + 3 * self._uniform(tensor)).to(tensor.dtype)
