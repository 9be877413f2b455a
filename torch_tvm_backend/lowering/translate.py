"""Walks the ATen graph, applying a rule to each op or falling back."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from ..errors import CompileError
from ..ir.graph import Graph
from ..ir.steps import Call, Commit, Origin, Step, copy, value_of
from ..ir.view import ITEM_SIZES, Layout, Opaque, Role, Value, View, allocate_strided
from . import fallback
from .builder import Builder, Settings, dtype_name, static_shape
from .fallback import needs_own_storage
from .registry import RULES, Declined, require, rule_name

__all__ = ["Settings", "lower"]
ANY_STRIDES = "tvm_any_strides"  # in an output node's meta: whoever reads it does not need eager's strides
GIVEN_STRIDES = "tvm_given_strides"  # in a placeholder's meta: those of the argument, where they are not eager's
VIEW_OF_INPUT = "tvm_view_of_input"  # in an output node's meta: the number of the mutated input that it is a view of
ALL_ZEROS = "tvm_all_zeros"  # in the meta of a weight's zero points: whether the weight is symmetric
TRAINING = "tvm_training"  # in the meta of the nodes of a forward or a backward graph
DONATED = "tvm_donated"  # in a placeholder's meta: nothing but this call holds the argument
_FOLD_LIMIT = 2**16  # elements


def storage_of(meta: Any) -> int | None:
    is_strided = isinstance(meta, torch.Tensor) and meta.layout == torch.strided
    return meta.untyped_storage()._cdata if is_strided else None


def origin_of(node: fx.Node) -> Origin:
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    path = modules[-1][0] if modules else ""
    for noise in ("L['self']", "L['fn']", "_modules", "['", "']"):
        path = path.replace(noise, ".")
    places = [
        line.strip() for line in (node.meta.get("stack_trace") or "").splitlines() if line.strip().startswith("File ")
    ]
    own = [place for place in places if "/torch/" not in place] or places or [""]
    return Origin(node.name, str(node.target), ".".join(filter(None, path.split("."))), own[-1])


def _plain(structure: Any) -> Any:
    """FX's immutable containers as ordinary ones."""
    if isinstance(structure, dict):
        return {key: _plain(value) for key, value in structure.items()}
    if isinstance(structure, list | tuple):
        return (list if isinstance(structure, list) else tuple)(map(_plain, structure))
    return structure


def _without_empty_pieces(node: fx.Node) -> tuple[Any, ...]:
    """The node's arguments. A key-value cache, for one, starts as an empty tensor."""
    if node.target is not torch.ops.aten.cat.default:
        return node.args
    pieces: Any = node.args[0]
    sizes = [piece.meta["val"].numel() for piece in pieces]
    return [piece for piece, n in zip(pieces, sizes, strict=True) if not isinstance(n, int) or n], *node.args[1:]


class _Translator:
    def __init__(self, module: fx.GraphModule, settings: Settings, excluded: Collection[str]) -> None:
        self.module, self.excluded, self.b = module, excluded, Builder(settings)
        self.values: dict[fx.Node, Any] = {}
        self.constants = self.b.constants
        self.known: dict[fx.Node, torch.Tensor] = {}  # small tensors that do not depend on the inputs
        self.owners: dict[int | None, fx.Node] = {}  # for each of eager's storages, the node that made it
        self.restrided: set[int | None] = set()  # eager's storages for inputs that have other strides
        self.aliased: set[int | None] = set()  # and for inputs of which a call returns a view
        self.updates = fallback.updates_in(module.graph)
        self.mutated = {storage_of(update.all_input_nodes[0].meta.get("val")) for update in self.updates}
        ends = (n for n in module.graph.nodes if n.op == "output" or (n.op == "call_function" and needs_own_storage(n)))
        self.exposed = {storage_of(source.meta.get("val")) for end in ends for source in end.all_input_nodes}

    def placeholder(self, node: fx.Node) -> View | Opaque:
        place = self.describe(node.meta.get("val"))
        if GIVEN_STRIDES not in node.meta:
            return place
        assert isinstance(place, View)
        self.restrided.add(storage_of(node.meta["val"]))
        return allocate_strided(place.dtype, place.shape, node.meta[GIVEN_STRIDES])

    def describe(self, meta: Any) -> View | Opaque:
        """A place for a value that PyTorch provides."""
        if not isinstance(meta, torch.Tensor) or meta.layout != torch.strided or meta.is_neg():
            return Opaque()
        if not all(isinstance(n, int) for n in (*meta.shape, *meta.stride())) or meta.device != self.b.settings.device:
            return Opaque()
        dtype, shape = dtype_name(meta.dtype), static_shape(meta)
        if not meta.numel() or dtype not in ITEM_SIZES:
            return Opaque(layout=None if meta.is_conj() else Layout(dtype, shape, meta.stride()))
        return allocate_strided(dtype, shape, meta.stride())

    def constant(self, value: Any) -> View | Opaque:
        place = self.describe(value)
        value_of(place).role = Role.WEIGHT
        self.constants[value_of(place)] = value
        return place

    def translate(self, node: fx.Node) -> Any:
        fallback.correct_statistics_types(node)
        self.b.origin, self.b.target, self.b.meta = origin_of(node), node.target, node.meta.get("val")
        if node.op == "get_attr":
            value = operator.attrgetter(str(node.target))(self.module)
            if isinstance(value, torch.Tensor) and value.numel() <= _FOLD_LIMIT:
                self.known[node] = value
            return self.constant(value)
        if node in self.updates:  # `commit` makes them, after everything that reads the old values
            return self.values[node.all_input_nodes[0]]
        if node.target is operator.getitem and isinstance(self.values[node.all_input_nodes[0]], list | tuple):
            return self.values[node.all_input_nodes[0]][node.args[1]]
        if self._fold(node) and self.known[node].device == self.b.settings.device:
            return self.constant(self.known[node])
        try:
            return self._apply_rule(node)
        except Declined as declined:
            return self._call(node, str(declined))
        except Exception as error:
            raise CompileError.about([self.b.origin], _shapes(node), f"lowering failed with {error!r}") from error

    def _fold(self, node: fx.Node) -> bool:
        """Literal tensors start life on the CPU, and would keep whatever uses them out of a CUDA graph."""
        sources, meta = node.all_input_nodes, self.b.meta
        if not sources or any(source not in self.known for source in sources) or not fallback.is_pure(node):
            return False
        if not isinstance(meta, torch.Tensor) or not isinstance(meta.numel(), int) or meta.numel() > _FOLD_LIMIT:
            return False
        self.known[node] = self.b.target(
            *fx.map_arg(node.args, self.known.__getitem__), **fx.map_arg(node.kwargs, self.known.__getitem__)
        )
        return True

    def _rule_argument(self, source: fx.Node) -> Any:
        value = self.values[source]
        if isinstance(value, Opaque) and source in self.known and self.known[source].dim() == 0:
            value = self.constant(self.known[source].to(self.b.settings.device))
        require(not isinstance(value, Opaque), "an operand that is empty, dynamic, or of another dtype or device")
        return value

    def _apply_rule(self, node: fx.Node) -> Any:
        require(node.name not in self.excluded, "its kernel failed to compile")
        require(
            rule_name(node.target) in RULES,
            "PyTorch's fused attention" if fallback.is_attention(node) else "no lowering",
        )
        metas = tree_leaves(self.b.meta)
        used = self._used_results(node, len(metas))
        first = next((n for n, meta in enumerate(metas) if meta is not None), 0)
        supported = all(isinstance(self.describe(metas[n]), View) for n in {first, *used})
        require(supported, "a result that is empty, dynamic, or of another dtype or device")
        args, kwargs = _plain(fx.map_arg((_without_empty_pieces(node), node.kwargs), self._rule_argument))
        result = RULES[rule_name(node.target)](self.b, *args, **kwargs)
        views = result if isinstance(result, list | tuple) else [result]
        require(all(views[n] is not None for n in used), "a secondary result is used")
        for n in used:
            assert (views[n].shape, views[n].dtype) == (static_shape(metas[n]), dtype_name(metas[n].dtype))
        return result

    def _used_results(self, node: fx.Node, count: int) -> set[int]:
        flat = isinstance(self.b.meta, list | tuple) and len(self.b.meta) == count
        if flat and all(user.target is operator.getitem for user in node.users):
            return {user.args[1] for user in node.users if user.users}  # type: ignore[misc]
        return set(range(count))

    def _as_in_eager(self, node: fx.Node) -> Any:
        value = self.values[node]
        if isinstance(value, list | tuple):
            return tree_map(
                lambda v, meta: self.b.with_strides(v, meta.stride()) if isinstance(v, View) else v,
                list(value),
                list(node.meta["val"]),
            )
        return self.b.with_strides(value, node.meta["val"].stride()) if isinstance(value, View) else value

    def _within_owner(self, node: fx.Node, owner_view: View) -> View:
        meta, owner = node.meta["val"], self.owners[storage_of(node.meta["val"])].meta["val"]
        offset = owner_view.offset + meta.storage_offset() - owner.storage_offset()
        return View(owner_view.buffer, static_shape(meta), meta.stride(), offset)

    def _in_own_storage(self, node: fx.Node) -> Any:
        """For as_strided and its kin, which address the storage and not the tensor."""
        owner = self.owners.get(storage_of(node.meta.get("val")))
        if owner is None or owner.op == "placeholder" or not self._is_view_within(node, owner):
            return self._as_in_eager(node)
        source = self._as_in_eager(owner)
        private = allocate_strided(source.dtype, source.shape, source.strides)
        flat = replace(source, shape=(private.buffer.size,), strides=(1,))
        self.b.emit(Call("clone", torch.clone, (flat,), (replace(flat, buffer=private.buffer, offset=0),)))
        return self._within_owner(node, private)

    def _is_view(self, node: fx.Node) -> bool:
        return isinstance(self.values[node], View)

    def _is_view_within(self, node: fx.Node, owner: fx.Node) -> bool:
        return self._is_view(node) and self._is_view(owner) and node.meta["val"].dtype == owner.meta["val"].dtype

    def _is_input_memory(self, meta: Any) -> bool:
        owner = self.owners.get(storage_of(meta))
        return owner is not None and owner.op == "placeholder" and storage_of(meta) not in self.restrided

    def _needs_real_storage(self, node: fx.Node, results: Sequence[Any]) -> bool:
        """Whether it addresses, or makes a view of, storage that shows. A CUDA graph may be given a copy instead."""
        storages = {storage_of(source.meta.get("val")) for source in node.all_input_nodes} & self.exposed
        if not needs_own_storage(node):
            storages &= set(map(storage_of, results))
        owners = (self.owners[storage] for storage in storages if storage is not None)
        return any(owner.op == "placeholder" or not self._is_view(owner) for owner in owners)

    def _call(self, node: fx.Node, reason: str) -> Any:
        argument = self._in_own_storage if needs_own_storage(node) else self._as_in_eager
        args, kwargs = _plain(fx.map_arg((node.args, node.kwargs), argument))
        metas, structure = tree_flatten(self.b.meta)
        used = self._used_results(node, len(metas))
        results = [self.describe(meta) if n in used else None for n, meta in enumerate(metas)]
        ours = {storage_of(source.meta.get("val")) for source in node.all_input_nodes if self._is_view(source)}
        lasting = {storage_of(meta) for meta in metas if self._is_input_memory(meta)} - self.mutated
        self.aliased |= lasting
        aliases = any(storage_of(meta) in ours - lasting for meta in metas)
        function = partial(fallback.cloning_results, self.b.target) if aliases else fallback.function_of(node)
        name, pure = str(node.target), fallback.is_pure(node)
        capturable = pure and not self._needs_real_storage(node, metas)
        self.b.emit(
            Call(name, function, args, tuple(results), kwargs, reason, capturable, pure, fallback.is_attention(node))
        )
        return tree_unflatten(results, structure)

    def outputs(self, results: Sequence[Any]) -> list[Any]:
        """Eager's strides and eager's sharing: results alias each other, and the inputs, exactly when its do."""
        nodes = list(dict.fromkeys(node for node in results if isinstance(node, fx.Node)))
        sharers = Counter(storage_of(node.meta.get("val")) for node in nodes)
        exposed = {storage_of(node.meta.get("val")) for node in nodes if ANY_STRIDES not in node.meta}
        fresh: dict[fx.Node, Any] = {}
        finished = {}
        for node in nodes:
            meta = node.meta.get("val")
            owner = self.owners.get(storage_of(meta), node)
            same_kind = self._is_view_within(node, owner)
            self.b.origin = origin_of(node)
            if owner is not node and isinstance(self.values[owner], Opaque):
                self._make_anew_at_each_call(self.values[owner])
            if view := self._within_state(node):
                finished[node] = view
            elif self._is_input_memory(meta):
                finished[node] = self._within_owner(node, self.values[owner]) if same_kind else self.values[node]
            elif storage_of(meta) not in exposed and self._is_view(node):
                finished[node] = self._owned(node, any_strides=True)
            elif sharers[storage_of(meta)] > 1 and same_kind:
                finished[node] = self._within_owner(
                    node, fresh.get(owner) or fresh.setdefault(owner, self._owned(owner))
                )
            else:
                finished[node] = self._owned(node)
        return [finished[node] if isinstance(node, fx.Node) else node for node in results]

    def _within_state(self, node: fx.Node) -> View | None:
        """A result that eager gives as a view of a mutated input. The graph has it as a view of the new value."""
        if VIEW_OF_INPUT not in node.meta or not self._is_view(node):
            return None
        given, view = self.module.graph.find_nodes(op="placeholder")[node.meta[VIEW_OF_INPUT]], self.values[node]
        state = self.values[given]
        for update in self.updates:
            new = self.values[update.args[1]]  # type: ignore[index]
            if update.args[0] is given and isinstance(new, View) and new.is_laid_out_as(state):
                return replace(view, buffer=state.buffer) if view.buffer is new.buffer else None
        return None

    def donated(self) -> frozenset[Value]:
        offered = (node for node in self.module.graph.find_nodes(op="placeholder") if DONATED in node.meta)
        return frozenset(value_of(self.values[n]) for n in offered if storage_of(n.meta["val"]) not in self.aliased)

    def commit(self) -> None:
        """Inputs that only PyTorch handles get their new values from it."""
        last: list[Step] = []
        for update in self.updates:
            given, source = update.args[:2]
            assert isinstance(given, fx.Node) and isinstance(source, fx.Node)
            state, new, self.b.origin = self.values[given], self.values[source], origin_of(update)
            if isinstance(state, View) and isinstance(new, View) and update.name not in self.excluded:
                last.append(Commit(new.expand(state.shape), state, origins=(self.b.origin,)))
                continue
            if storage_of(source.meta.get("val")) in self.mutated or (isinstance(new, View) and self.b.is_state(new)):
                self.b.emit(Call("clone", torch.clone, (new,), (new := Opaque(),)))
            reason = "an input that is empty, dynamic, or of another dtype or device"
            call = Call(str(update.target), update.target, (state, new), (), {}, reason, capturable=False, pure=False)  # type: ignore[arg-type]
            last.append(replace(call, origins=(self.b.origin,)))
        self.b.steps += sorted(last, key=lambda step: isinstance(step, Call))

    def _make_anew_at_each_call(self, value: Opaque) -> None:
        """The caller gets a view of it, so neither frozen weights nor a CUDA graph may keep it."""
        self.b.steps = [
            replace(step, pure=False, capturable=False) if isinstance(step, Call) and value in step.results else step
            for step in self.b.steps
        ]

    def _owned(self, node: fx.Node, *, any_strides: bool = False) -> Any:
        saves_copy = any_strides and not self.values[node].has_strides(node.meta["val"].stride())
        value = self.values[node] if saves_copy else self._as_in_eager(node)
        if isinstance(value, View) and value.buffer in self.constants:
            result = allocate_strided(value.dtype, value.shape, value.strides)
            self.b.emit(copy(value, result))
            return result
        if isinstance(value, Opaque) and isinstance(self.constants.get(value), torch.Tensor):
            self.b.emit(Call("clone", torch.clone, (value,), (clone := Opaque(),), capturable=False))
            return clone
        return value


def _shapes(node: fx.Node) -> str:
    metas = (source.meta.get("val") for source in node.all_input_nodes)
    return ", ".join(f"{dtype_name(m.dtype)}{list(m.shape)}" for m in metas if isinstance(m, torch.Tensor))


def _trains(node: fx.Node) -> bool:
    """An optimizer's step is known by its foreach ops."""
    return TRAINING in node.meta or str(node.meta.get("original_aten")).startswith("aten._foreach_")


def lower(module: fx.GraphModule, settings: Settings, static: Collection[int], excluded: Collection[str] = ()) -> Graph:
    """`static` numbers the inputs that are weights, unless the graph writes them.

    Nodes named in `excluded` are left to PyTorch.
    """
    training = any(map(_trains, module.graph.nodes))
    translator = _Translator(module, settings if training else replace(settings, column_sums=False), excluded)
    inputs: list[View | Opaque | None] = []
    for node in module.graph.nodes:
        if node.op == "output":
            outputs = translator.outputs(node.args[0])
            translator.commit()
            graph = Graph(inputs, translator.constants, translator.b.steps, outputs)
            graph.training, graph.donated = training, translator.donated()
            for value in graph.output_values():
                value.role = Role.OUTPUT if value.role is Role.TEMPORARY else value.role
            return graph
        if node.op == "placeholder":
            place = translator.values[node] = translator.placeholder(node)
            written = any(update.args[0] is node for update in translator.updates)
            value_of(place).role = Role.STATE if written else Role.WEIGHT if len(inputs) in static else Role.INPUT
            inputs.append(place if node.users else None)
        else:
            translator.values[node] = translator.translate(node)
        if node.meta.get(ALL_ZEROS):
            translator.b.zeros.add(value_of(translator.values[node]))
        if (storage := storage_of(node.meta.get("val"))) is not None:
            translator.owners.setdefault(storage, node)
    raise ValueError("the graph has no output node")
