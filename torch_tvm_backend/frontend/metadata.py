"""The fake tensors from which lowering reads each op's sizes. They are worked out anew where tracing's will not do."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_symbols

from ..compat.dynamo import enable_python_dispatcher
from ..compat.shape_env import Facts, env_of, env_with, expression, facts_about
from ..lowering.nodes import is_strided, storage_of


class _Tensor(NamedTuple):
    shape: Sequence[Any]
    strides: Sequence[Any]
    offset: Any
    dtype: torch.dtype
    device: torch.device
    is_neg: bool
    is_conj: bool

    @classmethod
    def of(cls, x: torch.Tensor) -> _Tensor:
        return cls(x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.is_neg(), x.is_conj())

    def with_sizes(self, change: Callable[[Any], Any]) -> _Tensor:
        return _Tensor([*map(change, self.shape)], [*map(change, self.strides)], change(self.offset), *self[3:])

    def empty(self) -> torch.Tensor:
        reach = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        memory = torch.empty(self.offset + (0 if 0 in self.shape else reach), dtype=self.dtype, device=self.device)
        tensor = memory.as_strided(self.shape, self.strides, self.offset)
        return torch._neg_view(tensor) if self.is_neg else tensor.conj() if self.is_conj else tensor


class _ShapeProp(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        result = node.meta["val"] = super().run_node(node)
        return result


def input_metas(module: fx.GraphModule) -> list[Any]:
    return [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {})).meta.update(module.graph.output_node().meta)
    return fx.GraphModule(module, graph)


def _has_metadata(module: fx.GraphModule) -> bool:
    used = (node for node in module.graph.nodes if node.op == "call_function" and node.users)
    return all(node.meta.get("val") is not None for node in used if node.target is not operator.getitem)


def _returns_shared_memory(module: fx.GraphModule) -> bool:
    """Whether a result lies in a storage that two arguments share by the metadata, though they need not."""
    owners = Counter(map(storage_of, input_metas(module)))
    results = {storage_of(node.meta.get("val")) for node in module.graph.output_node().all_input_nodes}
    return any(owners[storage] > 1 for storage in results - {None})


def metadata_matches(module: fx.GraphModule, args: Sequence[Any]) -> bool:
    """Whether the graph's metadata is complete, and true of these arguments."""
    pairs = [(arg, meta) for arg, meta in zip(args, input_metas(module), strict=True) if is_strided(arg)]
    same = all(meta is not None and (not is_strided(meta) or arg.dtype == meta.dtype) for arg, meta in pairs)
    return same and _has_metadata(module) and not _returns_shared_memory(module)


def _propagated(module: fx.GraphModule, mode: FakeTensorMode, inputs: Sequence[Any]) -> fx.GraphModule:
    """A copy of the graph. Its ops ask of the sizes what they asked in tracing, so no new guard is needed."""
    assert mode.shape_env is not None
    copy = copy_of(module)
    with mode, enable_python_dispatcher(), mode.shape_env.suppress_guards():
        _ShapeProp(copy).run(*(each.empty() if isinstance(each, _Tensor) else each for each in inputs))
    return copy


def _new_mode(env: ShapeEnv) -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=env, static_shapes=True)


def at_shapes_of(module: fx.GraphModule, args: Sequence[Any]) -> fx.GraphModule:
    """For a graph at fixed shapes."""
    mode = _new_mode(ShapeEnv())
    return _propagated(
        module,
        mode,
        [_Tensor.of(x) if is_strided(x) else mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in args],
    )


def with_dtypes_of(module: fx.GraphModule, args: Sequence[Any]) -> fx.GraphModule:
    """For a dynamic graph. Its inputs keep their symbolic sizes, and each gets a storage of its own."""
    inputs = [
        _Tensor.of(meta)._replace(dtype=getattr(arg, "dtype", meta.dtype)) if is_strided(meta) else meta
        for meta, arg in zip(input_metas(module), args, strict=True)
    ]
    return _propagated(module, _new_mode(env_of(module)), inputs)


class SavedInputs(NamedTuple):
    """A dynamic graph's inputs as plain data, from which a later process works out all other metadata."""

    inputs: list[Any]
    facts: Facts

    @classmethod
    def of(cls, module: fx.GraphModule) -> SavedInputs:
        metas = input_metas(module)
        inputs = [_Tensor.of(x).with_sizes(expression) if is_strided(x) else expression(x) for x in metas]
        return cls(inputs, facts_about(free_symbols(metas), env_of(module)))

    def passed_to(self, module: fx.GraphModule) -> fx.GraphModule:
        env = env_with(self.facts)

        def size(expr: Any) -> Any:
            return env.create_symintnode(expr, hint=None)

        inputs = [each.with_sizes(size) if isinstance(each, _Tensor) else size(each) for each in self.inputs]
        return _propagated(module, _new_mode(env), inputs)
