"""The key of a program whose Dynamo graph is not saved: all that the compiler is given, after AOTAutograd has run.

Autocast, tensor subclasses, checkpoints, dropout and the partitioner have left their traces in the ATen graph by then.
So have the call's strides, donated arguments, floats and range, which specializing writes into its metadata.
"""

from __future__ import annotations

import functools
import hashlib
import operator
import struct
from collections.abc import Collection
from typing import Any

import sympy
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from ...cache.files import digest
from ...compiler import plain_pytorch
from ...ir.size import Size
from ...lowering import SIZES
from ...lowering.nodes import MARK_PREFIX, is_strided, storage_of, trains
from ...options import Options
from ...plan.names import name_of
from .keys import is_wanted, may_save, settings_key

# A custom op may change and keep its name, and a collective's plan may depend on its process group.
_NAMESPACES = ("aten", "prims", "torch_tvm", "torchvision", "quantized_decomposed")
_HIGHER_ORDER = ("flex_attention", "flex_attention_backward", "out_dtype")
_TOLD_BY_REPR = (bool, int, str, type(None), Size, torch.dtype, torch.device, torch.layout, torch.memory_format)


class _NoKey(Exception):
    """The graph holds something that no text describes in full."""


def _function(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        if target.namespace in _NAMESPACES:
            return str(target)
    elif isinstance(target, torch._ops.OperatorBase):
        if str(target) in _HIGHER_ORDER:
            return str(target)
    elif named := name_of(target):
        return named.name
    raise _NoKey


def _literal(node: fx.Node, tensor: Any) -> str:
    """Any other constant is somebody's tensor, whose later changes a saved copy would miss."""
    is_literal = all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
    if not is_literal or type(tensor) is not torch.Tensor or not is_strided(tensor) or tensor.is_meta:
        raise _NoKey
    values = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(values.view(torch.uint8).numpy().tobytes()).hexdigest()


class _Describer:
    """Nodes and storages go by their numbers, since their names and addresses differ between processes."""

    def __init__(self) -> None:
        self._nodes: dict[fx.Node, int] = {}
        self._storages: dict[int | None, int] = {}
        self._spelled = functools.cache(sympy.srepr)  # `str` would round floats
        self.devices = {torch.device("cpu")}

    def graph(self, module: fx.GraphModule) -> str:
        return digest(self.value(module.meta.get(SIZES)), *(self._node(node, module) for node in module.graph.nodes))

    def _node(self, node: fx.Node, module: fx.GraphModule) -> object:
        self._nodes[node] = len(self._nodes)
        target: object = None
        if node.op == "get_attr":
            held = operator.attrgetter(str(node.target))(module)
            target = self.graph(held) if isinstance(held, fx.GraphModule) else (_literal(node, held), self.value(held))
        elif node.op == "call_function":
            target = _function(node.target)
        elif node.op not in ("placeholder", "output"):
            raise _NoKey
        marks = {key: node.meta[key] for key in sorted(key for key in node.meta if str(key).startswith(MARK_PREFIX))}
        return node.op, target, trains(node), self.value((node.args, node.kwargs, node.meta.get("val"), marks))

    def value(self, item: Any) -> object:
        if type(item) in _TOLD_BY_REPR:
            return item
        if isinstance(item, fx.Node):
            return "node", self._nodes[item]
        if isinstance(item, list | tuple):
            return [isinstance(item, list), *map(self.value, item)]
        if isinstance(item, dict):
            return "dict", self.value(list(item.items()))
        if type(item) in (FakeTensor, torch.Tensor) and is_strided(item):
            self.devices.add(item.device)
            storage = self._storages.setdefault(storage_of(item), len(self._storages))
            layout = self.value((item.shape, item.stride(), item.storage_offset()))
            return "tensor", item.dtype, item.device, storage, layout, item.is_neg(), item.is_conj()
        if type(item) in (float, complex):
            return type(item), struct.pack("dd", item.real, item.imag)  # NaNs of either sign print alike
        if isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool):
            return type(item), self._spelled(item.node.expr)
        if isinstance(item, sympy.Symbol):
            return "symbol", self._spelled(item)
        return "op", _function(item)


def program_key(module: fx.GraphModule, device: torch.device, options: Options, weights: Collection[int]) -> str | None:
    """From the compiler's arguments. None if its result is not to be saved."""
    if not is_wanted() or not may_save(options):
        return None
    describer = _Describer()
    try:
        with plain_pytorch():
            graph = describer.graph(module)
    except _NoKey:
        return None
    settings = settings_key(options, describer.devices)
    return settings and digest(graph, device, sorted(weights), settings)
