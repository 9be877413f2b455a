"""The graphs of a training step."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from .options import Options
from .runtime.frame import copy_with_strides
from .specialize import CompiledGraph, is_strided, is_symbolic


class BackwardGraph(CompiledGraph):
    """No guard covers its arguments: a saved-tensor hook, for one, may give a tensor back with other strides,
    and some ops save another dtype than their fakes announce.
    """

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        super().__init__(module, options, [])
        metas = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
        self._strides = [(n, m.stride()) for n, m in enumerate(metas) if is_strided(m) and not is_symbolic(m)]

    def __call__(self, args: list[Any], variant: Hashable = None) -> Sequence[Any]:
        given = args.copy()
        args.clear()
        for n, strides in self._strides:
            arg = given[n]
            if arg is not None and (arg.stride() != strides or arg.is_neg() or arg._is_zerotensor()):
                given[n] = copy_with_strides(arg, strides)
        with torch._C._DisableAutocast():  # the casts are in the graph already
            return super().__call__(given, tuple([getattr(arg, "dtype", None) for arg in given]))
