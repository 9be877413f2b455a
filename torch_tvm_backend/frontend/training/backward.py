"""The backward graph of a training step, with a program for each layout and ownership of the saved tensors."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode

from ...compat.torch_internals import forward_mode_is_on, has_storage, is_zero_tensor, no_autocast
from ...dispatch.parking import may_park
from ...ir.view import ITEM_SIZES, Shape, allocate
from ...lowering import GIVEN_STRIDES
from ...lowering.builder import dtype_name
from ...lowering.nodes import DONATED, SLABS, storage_of
from ...lowering.sizes import shape_of, strides_of, with_sizes
from ...options import Options
from ...passes.memory.slabs import Slabs
from ...runtime.frame import copy_with_strides
from ..graph_info import is_strided, is_symbolic
from ..specialize import CompiledGraph, Runner, Specialization
from .donation import PRIVATE, is_worth_donating, solely_owned
from .handle import Packing, members_of
from .layouts import StrideRule, eager_strides, observable_storages, stride_pattern, strides_by

_KNOWN_LAYOUTS = 256
_NO_SLABS = Slabs({}, {}, (), "")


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
        metas, shown = [node.meta.get("val") for node in self._placeholders], observable_storages(module)
        self._tangents = [n for n, node in enumerate(self._placeholders) if node.name.startswith("tangents_")]
        dense = {n: rule for n, meta in enumerate(metas) if (rule := eager_strides(meta))}
        others = ((n, meta) for n, meta in enumerate(metas) if n not in dense and is_strided(meta))
        self._by_point = {n: rule for n, meta in others if (rule := self._info.ranges.function_for(meta.stride()))}
        self._eager: dict[int, StrideRule | None] = dict.fromkeys(self._by_point) | dense
        self._patterns: dict[Hashable, tuple[Hashable, ...]] = {}
        free = {n for n in dense if storage_of(metas[n]) not in shown and self._is_ours(metas[n])}
        self._fixed_layout = [n for n in self._eager if n not in free]
        saved = (n for n in self._eager if n not in self._tangents and n not in self._fixed_layout)
        private = (n for n in saved if PRIVATE in self._placeholders[n].meta)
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
                (n, stride_pattern(args[n].shape, args[n].stride()))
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

    def _has_saved_plan(self, wanted: Specialization, args: list[Any]) -> bool:
        """Only wide plans need to know ahead, and training has none."""
        return False

    def _program(self, wanted: Specialization, args: list[Any]) -> Runner | None:
        """The graph's views are valid for eager's strides only, so its metadata keeps those."""
        args, slabs = self._without_slabs(args), self._call.packing[0] if self._call.packing else _NO_SLABS
        mismatches, stand_ins = self._stride_mismatches(args, self._eager), args.copy()
        with FakeTensorMode(), with_sizes(self._info.ranges.sizes_in(wanted.box)):
            for n, strides in mismatches.items():
                given, meta = args[n].stride(), self._placeholders[n].meta
                if self._symbolic:
                    given = strides_by(stride_pattern(args[n].shape, given), shape_of(meta["val"]))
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
