"""The graphs of a training step, and the layouts in which activations pass from forward to backward."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols, statically_known_true

from ...compat.aot_autograd import min_cut_rematerialization_partition
from ...compat.dynamo import guard_on_saved_tensor_hooks
from ...compat.shape_env import expression
from ...compat.torch_internals import forward_mode_is_on, has_storage, is_zero_tensor, no_autocast
from ...dispatch.parking import may_park
from ...ir.view import ITEM_SIZES, Shape, allocate, dense_strides
from ...lowering import ANY_STRIDES, GIVEN_STRIDES, TRAINING
from ...lowering.builder import dtype_name
from ...lowering.fallback import needs_own_storage, updates_in
from ...lowering.nodes import DONATED, SLABS, storage_of
from ...lowering.sizes import shape_of, strides_of, with_sizes
from ...options import Options
from ...passes.memory.slabs import Slabs
from ...runtime.frame import copy_with_strides
from ..graph_info import is_strided, is_symbolic
from ..metadata import input_metas
from ..specialize import CompiledGraph, Runner, Specialization
from ..zero_points import zero_point_arguments
from .donation import is_worth_donating, solely_owned
from .handle import Packing, members_of, saving_handle, taking_handle
from .joint import rewrite
from .joint.editing import InsertBefore, fake, insert_after
from .joint.recomputing import read_in_backward, storages
from .saved_tensors import narrow_pooling_indices, pack_statistics

aten = torch.ops.aten
StrideRule = Callable[[Sequence[int]], Shape]
StridePattern = tuple[tuple[int, int, int], ...]  # innermost first: an axis, and its stride over the last one's reach
_KNOWN_LAYOUTS = 256
_PERIODS = 8  # of the backward pass, each with slabs of its own, so that their memory is released in time
_NO_SLABS = Slabs({}, {}, (), "")
_PRIVATE = "tvm_private"  # in a backward placeholder's meta: neither the caller nor a saved-tensor hook has seen it


def _eager_strides(meta: Any) -> StrideRule | None:
    """A function from the real shape to eager's strides, if the fake tensor tells them."""
    if not is_strided(meta):
        return None
    if not is_symbolic(meta):
        strides = meta.stride()
        return lambda shape: strides
    if has_free_unbacked_symbols(meta):
        return None
    order: list[int] = []
    pending, step = sorted(range(meta.dim()), key=lambda d: not statically_known_true(meta.shape[d] == 1)), 1
    while pending:
        fits = (d for d in pending if statically_known_true((meta.shape[d] == 1) | (meta.stride(d) == step)))
        if (axis := next(fits, None)) is None:
            return None
        pending.remove(axis)
        order.insert(0, axis)
        step = step * meta.shape[axis]
    return lambda shape: dense_strides(shape, order)


def _before_updates(nodes: Sequence[fx.Node], updates: Sequence[fx.Node]) -> list[fx.Node]:
    """The nodes, with a copy in place of each whose memory the updates overwrite."""
    overwritten = {storage_of(update.all_input_nodes[0].meta.get("val")) for update in updates} - {None}
    stale = {node for node in nodes if storage_of(node.meta.get("val")) in overwritten and node not in updates}
    return [insert_after(node, aten.clone.default, fake(node).clone()) if node in stale else node for node in nodes]


def partition(joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **more: Any) -> tuple[fx.GraphModule, ...]:
    """Saves as few bytes as recomputing the cheap ops allows. Only our backward graph reads the saved tensors."""
    saved_by_eager = read_in_backward(joint.graph)  # the nodes keep their fake storages, and so their ids, alive
    rewrite(joint)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **more)
    output = forward.graph.output_node()
    results: Any = output.args[0]
    visible, saved = results[:num_fwd_outputs], list(results[num_fwd_outputs:])
    narrow_pooling_indices(saved, backward.graph)
    pack_statistics(saved, backward.graph)
    # An input that the backward graph changes too has to be the caller's own tensor.
    changed_later = {update.all_input_nodes[0].name for update in updates_in(backward.graph)}
    updates = [each for each in updates_in(forward.graph) if each.all_input_nodes[0].name not in changed_later]
    saved = _before_updates(saved, updates)
    # Cross-entropy, for one, needs the logits, which eager does not save and so lets the caller change.
    reachable = storages([*forward.graph.find_nodes(op="placeholder"), *visible])
    changeable = reachable - storages([*saved_by_eager, *(node for node in saved if node.name in changed_later)])
    saved = [
        InsertBefore(output)(aten.clone.default, node) if storages([node]) & changeable else node for node in saved
    ]
    output.args = ((*visible, *saved),)
    for node in set(saved).difference(visible):
        if _eager_strides(node.meta.get("val")):
            node.meta[ANY_STRIDES] = True
    for node in (*forward.graph.nodes, *backward.graph.nodes):
        node.meta[TRAINING] = True
    forward.recompile()
    backward.recompile()
    private = [n for n, node in enumerate(saved) if is_strided(fake(node)) and storages([node]).isdisjoint(reachable)]
    if not private or guard_on_saved_tensor_hooks() is not False:
        return forward, backward
    # The saved numbers are the forward graph's last results, and the backward graph's first arguments.
    first = sum(isinstance(fake(node), torch.SymInt | torch.SymFloat | torch.SymBool) for node in saved)
    members, inputs = {num_fwd_outputs + n: first + n for n in private}, backward.graph.find_nodes(op="placeholder")
    for n in members.values():
        inputs[n].meta[_PRIVATE] = True
    periods = _slab_periods(backward, members.values())
    output.meta[SLABS] = {n: (periods[index], index) for n, index in members.items() if index in periods}, ()
    forward = saving_handle(forward, num_fwd_outputs, members)
    handle = fake(forward.graph.output_node().args[0][num_fwd_outputs])  # type: ignore[index]
    return forward, taking_handle(backward, first, list(members.values()), handle)


def _slab_periods(backward: fx.GraphModule, indices: Iterable[int]) -> dict[int, int]:
    """For the arguments that only the plan looks at: in which part of the pass each is last read."""
    inputs, shown = backward.graph.find_nodes(op="placeholder"), _observable_storages(backward)
    numbers = (meta for meta in input_metas(backward) if isinstance(meta, torch.SymInt))
    known, guarded = set(map(expression, numbers)), zero_point_arguments(backward)

    def is_plain(meta: torch.Tensor) -> bool:
        is_dense = meta.dim() and not meta.is_neg() and _eager_strides(meta)
        return bool(is_dense) and storage_of(meta) not in shown and free_symbols(meta) <= known

    plain = (n for n in indices if inputs[n].users and is_plain(fake(inputs[n])) and n not in guarded)
    in_order = sorted(plain, key=lambda n: max(inputs[n].users))
    return {n: rank * _PERIODS // len(in_order) for rank, n in enumerate(in_order)}


def _observable_storages(module: fx.GraphModule) -> set[int | None]:
    """The storages whose layout is observable: the graph returns a view of them, or addresses them as raw memory."""
    users = (n for n in module.graph.nodes if n.op == "output" or (n.op == "call_function" and needs_own_storage(n)))
    return {storage_of(source.meta.get("val")) for user in users for source in user.all_input_nodes}


@functools.lru_cache(2**12)
def _stride_pattern(shape: Shape, strides: Shape) -> StridePattern:
    """The same at every size for a dense tensor, and for a slice of one."""
    pattern, reach = [], 1
    for axis in sorted(range(len(shape)), key=strides.__getitem__):
        if shape[axis] != 1 and strides[axis]:
            pattern.append((axis, *divmod(strides[axis], reach)))
            reach = strides[axis] * shape[axis]
    return tuple(pattern)


def _strides_by(pattern: StridePattern, shape: Shape) -> Shape:
    strides, reach = [0] * len(shape), 1
    for axis, multiple, rest in pattern:
        strides[axis] = multiple * reach + rest
        reach = strides[axis] * shape[axis]
    return tuple(strides)


def _is_unbatched(arg: Any) -> bool:
    """False under `vmap`, as for the gradients of a vectorized Jacobian. PyTorch then has to see each op."""
    return not isinstance(arg, Tensor) or has_storage(arg) or arg.layout != torch.strided


class BackwardGraph(CompiledGraph):
    """Compiled for the strides and dtypes that its arguments turn out to have. No guard covers them: the forward graph
    picks its own layouts, a saved-tensor hook may change them, and some ops save other dtypes than their fakes say.
    It is also specialized on which saved tensors are donated: nobody else holds them, so it may reuse their memory.
    """

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        super().__init__(module, options, [])
        self._call = threading.local()
        self._placeholders = list(module.graph.find_nodes(op="placeholder"))
        metas, shown = [node.meta.get("val") for node in self._placeholders], _observable_storages(module)
        self._tangents = [n for n, node in enumerate(self._placeholders) if node.name.startswith("tangents_")]
        dense = {n: rule for n, meta in enumerate(metas) if (rule := _eager_strides(meta))}
        others = ((n, meta) for n, meta in enumerate(metas) if n not in dense and is_strided(meta))
        self._by_point = {n: rule for n, meta in others if (rule := self._info.ranges.function_for(meta.stride()))}
        self._eager: dict[int, StrideRule | None] = dict.fromkeys(self._by_point) | dense
        self._patterns: dict[Hashable, tuple[Hashable, ...]] = {}
        free = {n for n in dense if storage_of(metas[n]) not in shown and self._is_ours(metas[n])}
        self._fixed_layout = [n for n in self._eager if n not in free]
        saved = (n for n in self._eager if n not in self._tangents and n not in self._fixed_layout)
        private = (n for n in saved if _PRIVATE in self._placeholders[n].meta)
        self._donatable = [n for n in private if is_worth_donating(metas[n])]

    def _is_ours(self, meta: torch.Tensor) -> bool:
        """Whether lowering represents this tensor as a strided `View`."""
        plain = dtype_name(meta.dtype) in ITEM_SIZES and not meta.is_neg()
        has_sizes = not is_symbolic(meta) or self._info.ranges.function_for(meta.shape) is not None
        return plain and has_sizes and meta.device == self._device

    def _eager_strides_of(self, args: list[Any], number: int) -> Shape:
        rule = self._eager[number]
        return rule(args[number].shape) if rule else self._by_point[number](*self._point_of(args))

    def _stride_mismatches(self, args: list[Any], numbers: Iterable[int]) -> dict[int, Shape]:
        """Eager's strides for those arguments that have others."""
        wanted = ((n, self._eager_strides_of(args, n)) for n in numbers if args[n] is not None)
        return {n: strides for n, strides in wanted if args[n].stride() != strides and args[n].numel()}

    def _restride(self, args: list[Any], numbers: Iterable[int]) -> None:
        for n, strides in self._stride_mismatches(args, numbers).items():
            args[n] = copy_with_strides(args[n], strides)

    def run(self, args: list[Any], packing: Packing | None) -> Sequence[Any]:
        given, self._call.packing, slabs = args.copy(), packing, packing[0] if packing else _NO_SLABS
        args.clear()
        if not all(_is_unbatched(given[n]) for n in self._tangents) or forward_mode_is_on():
            with no_autocast():
                return self._in_pytorch(given)
        self._restride(given, self._fixed_layout)
        loose = (n for n in self._donatable if n not in slabs.members)
        self._call.donated = solely_owned(given, (*slabs.indices, *loose))
        layouts = self._at_any_size(given, self._layouts(given), slabs) if self._symbolic else self._layouts(given)
        variant = torch.are_deterministic_algorithms_enabled(), self._call.donated, slabs.key, *layouts
        with no_autocast():  # the casts are in the graph already
            return self(given, variant)

    def _layouts(self, args: list[Any]) -> tuple[Hashable, ...]:
        """Strides and dtypes, once lazy negations and zeros are in memory. There are hundreds, hence `map`."""
        tensors = [arg for arg in map(args.__getitem__, self._eager) if arg is not None]
        if any(map(Tensor.is_neg, tensors)) or any(map(is_zero_tensor, tensors)):
            for n in self._eager:
                if args[n] is not None and (args[n].is_neg() or is_zero_tensor(args[n])):
                    args[n] = copy_with_strides(args[n], self._eager_strides_of(args, n))
            return self._layouts(args)
        return *map(Tensor.stride, tensors), *map(getattr, args, repeat("dtype"), repeat(None))

    def _at_any_size(self, args: list[Any], layouts: tuple[Hashable, ...], slabs: Slabs) -> tuple[Hashable, ...]:
        """The layouts in a form that the sizes of one range share."""
        key = self._point_of(args), slabs.key, layouts
        if (patterns := self._patterns.get(key)) is None:
            if len(self._patterns) >= _KNOWN_LAYOUTS:
                self._patterns.clear()
            others = (
                (n, _stride_pattern(args[n].shape, args[n].stride()))
                for n in self._stride_mismatches(args, (n for n in self._eager if n not in slabs.members))
            )
            patterns = self._patterns[key] = *others, *layouts[-len(args) :]
        return patterns

    def _without_slabs(self, args: list[Any]) -> list[Any]:
        members = members_of(args, self._call.packing)
        return [members.get(n, arg) for n, arg in enumerate(args)] if members else args

    def _in_pytorch(self, args: list[Any]) -> Sequence[Any]:
        args = self._without_slabs(args)
        self._restride(args, [n for n in self._eager if _is_unbatched(args[n])])
        return super()._in_pytorch(args)

    def _program(self, wanted: Specialization, args: list[Any]) -> Runner | None:
        """The graph's views are valid for eager's strides only, so its metadata keeps those."""
        args, slabs = self._without_slabs(args), self._call.packing[0] if self._call.packing else _NO_SLABS
        mismatches, stand_ins = self._stride_mismatches(args, self._eager), args.copy()
        with FakeTensorMode(), with_sizes(self._info.ranges.sizes_in(wanted.box)):
            for n, strides in mismatches.items():
                given, meta = args[n].stride(), self._placeholders[n].meta
                if self._symbolic:
                    given = _strides_by(_stride_pattern(args[n].shape, given), shape_of(meta["val"]))
                meta[GIVEN_STRIDES] = given
                stand_ins[n] = torch.empty_strided(args[n].shape, strides, dtype=args[n].dtype, device=self._device)
            for n, order in slabs.orders.items():  # this call's strides may be ambiguous, where a size is 1
                meta = self._placeholders[n].meta
                dense = allocate("bool", shape_of(meta["val"]), order)
                if not dense.has_strides(strides_of(meta["val"])):
                    meta[GIVEN_STRIDES] = dense.strides
        groups = {
            first: tuple(n for n, (slab, *_) in slabs.members.items() if slab == first) for first in slabs.indices
        }
        self._module.graph.output_node().meta[SLABS] = {}, tuple(groups.values())
        for n in (member for each in self._call.donated for member in groups.get(each, [each])):
            self._placeholders[n].meta[DONATED] = True
        try:
            with may_park(args[n] for n in self._call.donated):
                return super()._program(wanted, stand_ins)
        finally:
            for node in self._placeholders:
                node.meta.pop(GIVEN_STRIDES, None)
                node.meta.pop(DONATED, None)
