"""One ATen graph from AOTAutograd, compiled on first use for each set of shapes that proves worth it."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from .compiler import compile_module
from .errors import warn_once
from .options import Options
from .requirements import require_tvm_cuda
from .runtime import torch_internals

_HOT_CALLS = 8  # after the first, a set of shapes is compiled once it has been seen this often
_MAX_PROGRAMS = 16
_MAX_COUNTED = 4096

Runner = Callable[[list[Any]], Sequence[Any]]


def _is_symbolic(meta: Any) -> bool:
    if isinstance(meta, torch.Tensor):
        return meta.layout == torch.strided and not all(isinstance(n, int) for n in (*meta.shape, *meta.stride()))
    return isinstance(meta, torch.SymInt)


def _main_device(module: fx.GraphModule) -> torch.device | None:
    metas = (leaf for node in module.graph.nodes for leaf in tree_leaves(node.meta.get("val")))
    devices = Counter(meta.device for meta in metas if isinstance(meta, torch.Tensor))
    gpus = [device for device, _ in devices.most_common() if device.type == "cuda" and torch.version.cuda]
    return gpus[0] if gpus else torch.device("cpu") if torch.device("cpu") in devices else None


def _mutates(module: fx.GraphModule) -> bool:
    """AOTAutograd leaves a few in-place ops in, for example for sharded training. Our passes would reorder them."""
    return any(
        isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable for node in module.graph.nodes
    )


class _Shapes(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        result = node.meta["val"] = super().run_node(node)
        return result


def _at_shapes_of(module: fx.GraphModule, args: Sequence[Any]) -> fx.GraphModule:
    """A copy of the graph, with the arguments' concrete sizes in its metadata and in place of its size arithmetic."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    concrete = fx.GraphModule(module, graph)
    with (
        FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True) as mode,
        torch._dispatch.python.enable_python_dispatcher(),
    ):

        def fake(arg: Any) -> Any:
            if not isinstance(arg, torch.Tensor) or arg.layout != torch.strided:
                return mode.from_tensor(arg) if isinstance(arg, torch.Tensor) else arg
            return torch.empty_strided(arg.shape, arg.stride(), dtype=arg.dtype, device=arg.device)

        _Shapes(concrete).run(*map(fake, args))

    def folded(node: fx.Node) -> Any:
        return node.meta["val"] if type(node.meta.get("val")) in (int, bool, float) else node

    for node in graph.nodes:
        node.args, node.kwargs = fx.map_arg(node.args, folded), fx.map_arg(node.kwargs, folded)
    return concrete


class CompiledGraph:
    _boxed_call = True  # AOTAutograd passes one list

    def __init__(self, module: fx.GraphModule, options: Options, weights: Sequence[int]) -> None:
        self._module, self._options, self._weights = module, options, frozenset(weights)
        self._device = None if _mutates(module) else _main_device(module)
        self._on_gpu = self._device is not None and self._device.type == "cuda"
        if self._on_gpu:
            require_tvm_cuda()
        inputs = module.graph.find_nodes(op="placeholder")
        self._symbolic = [n for n, node in enumerate(inputs) if _is_symbolic(node.meta.get("val"))]
        self._runners: dict[Hashable, Runner] = {}
        self._sightings: Counter[Hashable] = Counter()
        self._lock = threading.Lock()

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        key: Hashable = torch_internals.tf32_switches() if self._on_gpu else None
        if self._symbolic:
            varying = (args[n] for n in self._symbolic)
            key = (key, *((a.shape, a.stride()) if isinstance(a, torch.Tensor) else a for a in varying))
        return (self._runners.get(key) or self._runner(key, args))(args)

    def call_unboxed(self, *args: Any) -> Sequence[Any]:
        return self(list(args))

    def _in_pytorch(self, args: list[Any]) -> Sequence[Any]:
        return self._module.forward(*args)

    def _runner(self, key: Hashable, args: list[Any]) -> Runner:
        if self._device is None:
            return self._in_pytorch
        if self._on_gpu and torch_internals.is_capturing():
            warn_once(
                "first call",
                "torch-tvm-backend cannot tune inside a CUDA graph capture; call the model once before capturing it.",
            )
            return self._in_pytorch
        with self._lock:
            if key in self._runners:
                return self._runners[key]
            if self._symbolic and self._runners:
                if len(self._sightings) >= _MAX_COUNTED:
                    self._sightings.clear()
                self._sightings[key] += 1
                if self._sightings[key] < _HOT_CALLS or len(self._runners) >= _MAX_PROGRAMS:
                    return self._in_pytorch
            with torch.cuda.device(self._device if self._on_gpu else -1):
                module = _at_shapes_of(self._module, args) if self._symbolic else self._module
                runner = self._runners[key] = (
                    compile_module(module, self._device, self._options, self._weights) or self._in_pytorch
                )
            return runner
