"""Whether an attention mask that depends on no input equals the causal flag, or hides nothing."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols

from ....checking.known_masks import band_of, find_band
from ....compat.shape_env import env_of, facts_about, guard_on_limit
from ....compiler import plain_pytorch
from ....ir import expr as E
from ....ir.size import SizeDependent, symbol
from ....ir.steps import Pair
from ....ir.view import View
from ....lowering import SIZES, Settings, lower
from ....lowering.fallback import is_pure
from ....lowering.sizes import size_of, with_sizes
from ....ops.attention import HIDING
from ....passes.simplify.attention_operands import Masks
from ....passes.simplify.definitions import Definitions
from .editing import fake

_HEADROOM = 8  # a mask is checked up to so many times the first call's sizes
_LEAST_LENGTHS = {"cpu": 512, "cuda": 8192}  # and at least up to these


def _subgraph(joint: fx.GraphModule, mask: fx.Node) -> fx.GraphModule | None:
    """The ops that compute the mask from sizes. None if it depends on anything else."""
    needed, pending = set(), [mask]
    while pending:
        needed.add(node := pending.pop())
        if node.op != "get_attr" and not isinstance(node.meta.get("val"), torch.SymInt):
            if node.op != "call_function" or not is_pure(node):
                return None
            pending += set(node.all_input_nodes) - needed
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in sorted(needed):
        is_size = isinstance(node.meta.get("val"), torch.SymInt)
        copies[node] = graph.placeholder(node.name) if is_size else graph.node_copy(node, copies.__getitem__)
        copies[node].meta.update(node.meta)
    graph.output([copies[mask]])
    return fx.GraphModule(joint, graph)


def _flag(band: Pair | None, queries: int, keys: int) -> bool | None:
    return False if band == (1 - queries, keys - 1) else True if band == (1 - keys, 0) and queries == keys else None


def _at_fixed_sizes(module: fx.GraphModule, queries: int, keys: int) -> bool | None:
    (values,) = module()
    if type(values) is not torch.Tensor:
        return None
    once = values[tuple(slice(None if stride else 1) for stride in values.stride())]
    full = once.expand(*once.shape[:-2], queries, keys)
    hiding = HIDING if full.itemsize == 2 else torch.finfo(full.dtype).min
    return _flag(band_of(lambda first, count: full.narrow(-2, first, count), full.shape, hiding), queries, keys)


def _at_any_size(module: fx.GraphModule, device: torch.device, lengths: Any, facts: Any) -> tuple[bool | None, Any]:
    """By the passes' proof, which holds for finite ranges. Also gives the tops of those."""
    tops = {}
    for each, (hint, bounds) in facts.items():
        least = _LEAST_LENGTHS.get(device.type, 0) if each in free_symbols(lengths) else 0
        tops[each] = int(min(max(_HEADROOM * hint, least), bounds.upper))
    sizes = module.meta[SIZES] = {s: symbol(n, int(facts[s][1].lower), top) for n, (s, top) in enumerate(tops.items())}
    with with_sizes(sizes):
        queries, keys = map(size_of, lengths)
    graph = lower(module, Settings(device), ())
    if not isinstance(mask := graph.outputs[0], View):
        return None, tops
    shape = (*(1, 1, *mask.shape[:-2])[-2:], queries, keys)
    masks = Masks(Definitions(graph), functools.partial(find_band, device=device))
    return _flag(masks.constant_band(E.load(mask.expand(shape)), shape), queries, keys), tops


def causal_flag(joint: fx.GraphModule, mask: fx.Node, *lengths: Any) -> bool | None:
    """The value of `is_causal` that stands for the mask, or None if neither does. `lengths` are the queries' and the
    keys'. Where sizes vary, Dynamo then guards that they stay in the range that was checked."""
    module, meta = _subgraph(joint, mask), fake(mask)
    metas = [*lengths, *(node.meta.get("val") for node in module.graph.nodes if node.users)] if module else []
    if not module or has_free_unbacked_symbols(metas) or not meta.is_floating_point() or not meta.numel():
        return None
    with unset_fake_temporarily(), plain_pytorch():
        if not (symbols := free_symbols(metas)):
            return _at_fixed_sizes(module, *lengths)
        try:
            flag, tops = _at_any_size(module, meta.device, lengths, facts_about(symbols, env_of(joint)))
        except SizeDependent:
            return None
    if flag is not None:
        for each, top in tops.items():
            guard_on_limit(each, top, env_of(joint))
    return flag
