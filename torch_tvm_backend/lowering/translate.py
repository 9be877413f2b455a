"""Walks the ATen graph, applying a rule to each op or falling back."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_flatten, tree_is_leaf, tree_leaves, tree_unflatten

from ..errors import CompileError, warn_once
from ..ir.graph import Graph
from ..ir.instances import sizes_in
from ..ir.size import SizeDependent, lowest
from ..ir.steps import Call, Collective, Step, value_of
from ..ir.view import ITEM_SIZES, Layout, Opaque, Role, View, allocate_strided
from . import collectives, fallback
from .builder import Settings, dtype_name
from .fallback import needs_own_storage
from .host_tables import is_foldable, is_on_host, movable_tables
from .lowered import Lowered
from .nodes import ALL_ZEROS, GIVEN_STRIDES, SIZES, SLABS, UNREAD, is_strided, map_nodes, origin_of, storage_of, trains
from .registry import NO_RULE, RULES, SIZED_BY_DATA, Declined, Rule, require, rule_name
from .results import commit, donated, outputs
from .sizes import known_number, shape_of, strides_of, with_sizes
from .subgraphs import Subgraph


def _without_empty_pieces(node: fx.Node) -> tuple[Any, ...]:
    """The node's arguments, without a `cat`'s empty tensors. A KV cache, for one, starts as such."""
    if node.target is not torch.ops.aten.cat.default:
        return node.args
    pieces: Any = node.args[0]
    sizes = [piece.meta["val"].numel() for piece in pieces]
    return [piece for piece, n in zip(pieces, sizes, strict=True) if not isinstance(n, int) or n], *node.args[1:]


class Translator(Lowered):
    _moved: Collection[fx.Node] = ()  # those that eager runs on the CPU, and we on the device
    _is_moving = False  # whether the current node is one of them

    def run(self, static: Collection[int]) -> Graph:
        inputs: list[View | Opaque | None] = []
        self._moved = movable_tables(self.module.graph, self.b.settings.device)
        given: dict[fx.Node, Any] = {}
        *nodes, output = self.module.graph.nodes
        for node in nodes:
            if node.op == "placeholder":
                role = Role.WEIGHT if len(inputs) in static else Role.INPUT
                value = self.values[node] = given[node] = self.placeholder(node, role)
                inputs.append(value if isinstance(value, View | Opaque) and node.users else None)
            else:
                self._is_moving = node in self._moved
                self.values[node] = self.translate(node)
                self._is_moving = False
            if node.meta.get(ALL_ZEROS):
                self.b.zeros.add(value_of(self.values[node]))
            if (storage := storage_of(node.meta.get("val"))) is not None:
                self.owners.setdefault(storage, node)
                self.in_flight.note(node)
        self.values |= given  # a wait gives an input a second value, which is only for reading
        results = outputs(self, output.args[0])
        commit(self)
        return Graph(inputs, self.constants, self.b.steps, results)

    def placeholder(self, node: fx.Node, role: Role) -> View | Opaque | int:
        if (number := known_number(node.meta.get("val"))) is not None:
            return number
        if self.in_flight.is_awaited(node.meta.get("val")):  # the caller started a collective on it
            self.in_flight.begin(node.meta.get("val"))
            role = Role.INPUT
        place = self.describe(node.meta.get("val"))
        if GIVEN_STRIDES in node.meta:
            assert isinstance(place, View)
            self.restrided.add(storage_of(node.meta["val"]))
            place = allocate_strided(place.dtype, place.shape, node.meta[GIVEN_STRIDES])
        value_of(place).role = Role.STATE if any(update.args[0] is node for update in self.updates) else role
        return place

    def describe(self, meta: Any) -> View | Opaque:
        """A new buffer's view, or an opaque value, for what PyTorch provides."""
        if not is_strided(meta) or meta.is_neg() or meta in self.in_flight:
            return Opaque()
        try:
            dtype, shape, strides = dtype_name(meta.dtype), shape_of(meta), strides_of(meta)
        except SizeDependent:
            return Opaque()
        if meta.device != self.b.settings.device and not self._is_moving:
            return Opaque()
        if any(lowest(size) < 1 for size in shape) or dtype not in ITEM_SIZES:
            return Opaque(layout=None if meta.is_conj() else Layout(dtype, shape, strides))
        return allocate_strided(dtype, shape, strides)

    def constant(self, value: Any) -> View | Opaque:
        place = self.describe(value)
        value_of(place).role = Role.WEIGHT
        self.constants[value_of(place)] = value
        return place

    def translate(self, node: fx.Node) -> Any:
        fallback.correct_statistics_types(node)
        self.b.origin, self.b.target, self.b.meta = origin_of(node), node.target, node.meta.get("val")
        self.b.operands = [source.meta.get("val") for source in node.all_input_nodes]
        self.b.users = list(node.users)
        if node.op == "get_attr":
            value = operator.attrgetter(str(node.target))(self.module)
            value = value.to(self.b.settings.device) if self._is_moving else value
            if is_foldable(value):
                self.folded[node] = value
            return self.constant(value)
        if (number := known_number(self.b.meta)) is not None:
            return number
        if node.target is torch.ops.aten._assert_scalar.default and self.values.get(node.args[0]) is True:  # type: ignore[arg-type]
            return None
        if node in self.updates:  # `commit` makes them, after everything that reads the old values
            return self.values[node.all_input_nodes[0]]
        if node.target is operator.getitem and isinstance(self.values[node.all_input_nodes[0]], list | tuple):
            return self.values[node.all_input_nodes[0]][node.args[1]]
        if collectives.is_wait(node) and node.all_input_nodes[0].meta.get("val") in self.in_flight:
            self.b.emit(self.in_flight.end(node, self.values, self.describe))
            return self.values[node]
        self.scalars.note(node)
        if not self._is_moving and self._fold(node) and self.folded[node].device == self.b.settings.device:
            return self.constant(self.folded[node])
        try:
            return self._lowered(node)
        except Declined as declined:
            return self._call(node, str(declined))
        except SizeDependent as unknown:
            return self._call(node, f"its rule needs to know {unknown}")
        except Exception as error:
            failure = CompileError.about([self.b.origin], operand_shapes(node), f"lowering failed with {error!r}")
            # Every layer would fail alike, and each would take an attempt.
            alike = (
                n for n in node.graph.nodes if n.target is node.target and operand_shapes(n) == operand_shapes(node)
            )
            failure.nodes = tuple(each.name for each in alike)
            raise failure from error

    def _fold(self, node: fx.Node) -> bool:
        """Literals and index tables start life on the CPU, and would keep their readers out of a CUDA graph."""
        sources, meta = node.all_input_nodes, self.b.meta
        if any(source not in self.folded for source in sources) or not is_foldable(meta) or not fallback.is_pure(node):
            return False
        if not sources and not (is_on_host(node) and meta.dim() and self.b.settings.device.type != "cpu"):
            return False
        self.folded[node] = self.b.target(
            *fx.map_arg(node.args, self.folded.__getitem__), **fx.map_arg(node.kwargs, self.folded.__getitem__)
        )
        return True

    def _rule_argument(self, source: fx.Node) -> Any:
        value = None if UNREAD in source.meta else self.values[source]
        if isinstance(value, Opaque) and isinstance(module := self.constants.get(value), fx.GraphModule):
            metas = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
            return Subgraph(module, self._subgraph, [dtype_name(getattr(m, "dtype", torch.int64)) for m in metas])
        if isinstance(value, Opaque) and source in self.folded:
            value = self.constant(self.folded[source].to(self.b.settings.device))
        elif isinstance(value, Opaque):
            is_captured = "flex_attention" in rule_name(self.b.target)
            operand = self.scalars.capture(source) if is_captured else self.scalars.as_operand(source)
            value = value if operand is None else operand
        require(not isinstance(value, Opaque), "an operand that is empty, sized by data, or of another dtype or device")
        return value

    def _subgraph(self, module: fx.GraphModule, arguments: Sequence[Any]) -> tuple[list[Step], Any]:
        inner = Translator(module, self.b.settings, ())
        inner.b.in_subgraph = True
        for node, argument in zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True):
            inner.values[node] = inner.scalars.receive(node, argument)
        result = inner.body()
        self.constants.update(inner.constants)
        return inner.b.steps, result

    def body(self) -> Any:
        """The results of a subgraph whose placeholders have their values."""
        *nodes, output = (node for node in self.module.graph.nodes if node.op != "placeholder")
        for node in nodes:
            self.values[node] = self.translate(node)
        return fx.map_arg(output.args[0], self._rule_argument)

    def _lowered(self, node: fx.Node) -> Any:
        require(node.name not in self.excluded, "no kernel could be compiled for it")
        if (rule := RULES.get(rule_name(node.target))) is None:
            raise Declined("PyTorch's fused attention" if fallback.is_attention(node) else NO_RULE)
        return self._apply_rule(node, rule)

    def _apply_rule(self, node: fx.Node, rule: Rule) -> Any:
        if rule in SIZED_BY_DATA:
            return rule(self.b, *fx.map_arg(node.args, self._rule_argument))
        metas = tree_leaves(self.b.meta)
        is_computed = [meta is not None and known_number(meta) is None for meta in metas]
        used = self.b.used = {n for n in self._used_results(node, len(metas)) if is_computed[n]}
        first = next((n for n, meta in enumerate(metas) if meta is not None), 0)
        supported = all(isinstance(self.describe(metas[n]), View) for n in {first, *used})
        require(supported, "a result that is empty, sized by data, or of another dtype or device")
        args, kwargs = map_nodes((_without_empty_pieces(node), node.kwargs), self._rule_argument)
        result = rule(self.b, *args, **kwargs)
        views = tree_leaves(result)
        require(all(views[n] is not None for n in used), "a secondary result is used")
        for n in used:
            got, wanted = views[n].shape, shape_of(metas[n])
            require(got == wanted or not sizes_in((got, wanted)), "sizes that only Dynamo's guards make equal")
            assert (got, views[n].dtype) == (wanted, dtype_name(metas[n].dtype))
        return result

    def _used_results(self, node: fx.Node, count: int) -> set[int]:
        flat = isinstance(self.b.meta, list | tuple) and all(map(tree_is_leaf, self.b.meta))
        if flat and all(user.target is operator.getitem for user in node.users):
            return {user.args[1] for user in node.users if user.users}  # type: ignore[misc]
        return set(range(count))

    def _in_own_storage(self, node: fx.Node) -> Any:
        """For as_strided and its kin, which address the storage and not the tensor."""
        owner = self.owners.get(storage_of(node.meta.get("val")))
        if owner is None or owner.op == "placeholder" or not self.is_view_within(node, owner):
            return self.as_in_eager(node)
        source = self.as_in_eager(owner)
        private = allocate_strided(source.dtype, source.shape, source.strides)
        flat = replace(source, shape=(private.buffer.size,), strides=(1,))
        self.b.emit(Call("clone", torch.clone, (flat,), (replace(flat, buffer=private.buffer, offset=0),)))
        return self.within_owner(node, private)

    def _needs_real_storage(self, node: fx.Node, results: Sequence[Any]) -> bool:
        """Whether it addresses or views storage that the caller can see. A CUDA graph may be given only a copy."""
        storages = {storage_of(source.meta.get("val")) for source in node.all_input_nodes} & self.exposed
        if not needs_own_storage(node):
            storages &= set(map(storage_of, results))
        owners = (self.owners[storage] for storage in storages if storage is not None)
        return any(owner.op == "placeholder" or not self.is_view(owner) for owner in owners)

    def _call(self, node: fx.Node, reason: str) -> Any:
        if "flex_attention" in rule_name(node.target):
            warn_once(
                ("flex", reason), f"{node.target} runs in PyTorch, which stores every score, because of {reason}."
            )
        is_start, is_wait = collectives.is_start(node), collectives.is_wait(node)
        lets_go = is_wait or (is_start and self.in_flight.is_awaited(self.b.meta))  # of its operands, in this graph
        argument = self._in_own_storage if needs_own_storage(node) and not lets_go else self.as_in_eager
        args, kwargs = map_nodes((node.args, node.kwargs), argument)
        if self._is_moving and "device" in kwargs:
            kwargs["device"] = self.b.settings.device
        metas, structure = tree_flatten(self.b.meta)
        name, pure = str(node.target), fallback.is_pure(node)
        for meta in metas:  # a custom op may start a collective too
            if is_start or (not pure and not is_wait and self.in_flight.is_awaited(meta)):
                self.in_flight.begin(meta)
        used = self._used_results(node, len(metas))
        results = [self.describe(meta) if n in used else None for n, meta in enumerate(metas)]
        ours = {storage_of(source.meta.get("val")) for source in node.all_input_nodes if self.is_view(source)}
        lasting = {storage_of(meta) for meta in metas if self.is_input_memory(meta)} - self.mutated
        self.aliased |= lasting
        aliases = is_wait or any(storage_of(meta) in ours - lasting for meta in metas)  # a wait's fake hides that
        function = partial(fallback.cloning_results, self.b.target) if aliases else fallback.function_of(node)
        capturable = pure and not self._needs_real_storage(node, metas)
        kind, reason = (Collective, collectives.REASON) if is_start or is_wait else (Call, reason)
        call = kind(name, function, args, tuple(results), kwargs, reason, capturable, pure, fallback.is_attention(node))
        self.b.emit(call)
        if is_start:
            self.in_flight.hold(call, metas)
        return tree_unflatten(results, structure)


def operand_shapes(node: fx.Node) -> str:
    metas = (source.meta.get("val") for source in node.all_input_nodes)
    return ", ".join(f"{dtype_name(m.dtype)}{list(m.shape)}" for m in metas if isinstance(m, torch.Tensor))


def lower(
    module: fx.GraphModule,
    settings: Settings,
    static: Collection[int],
    excluded: Collection[str] = (),
    kind: type[Translator] = Translator,
) -> Graph:
    """`static` numbers the inputs that are weights, unless the graph writes them.

    Nodes named in `excluded` are left to PyTorch.
    """
    sizes, training = module.meta.get(SIZES, {}), any(map(trains, module.graph.nodes))
    translator = kind(module, settings if training else replace(settings, column_sums=False), excluded)
    with with_sizes(sizes):
        graph = translator.run(static)
    graph.training, graph.donated = training, donated(translator)
    graph.activations, graph.input_slabs = module.graph.output_node().meta.get(SLABS, ({}, ()))
    graph.symbols = tuple(sorted({each for size in sizes_in(list(sizes.values())) for each in size.symbols}))
    for value in graph.output_values():
        value.role = Role.OUTPUT if value.role is Role.TEMPORARY else value.role
    return graph
