"""One ATen graph from AOTAutograd, compiled for each set of shapes that proves worth it, and once for all others."""

from __future__ import annotations

import operator
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from ..cache import warmed
from ..compiler import compile_module, report_failure
from ..errors import warn_once
from ..ir.view import extent
from ..lowering.fallback import updates_in
from ..lowering.translate import storage_of
from ..options import Options
from ..runtime import overlap
from ..symbolic import SymbolicProgram, compile_symbolic
from ..toolchain.builds import kernel_store
from ..toolchain.machine import target_for
from ..toolchain.requirements import require_tvm_cuda
from .scalars import SteadyFloats
from .switches import switch_reader
from .updates import without_updates
from .zero_points import mark_zero_points

_HOT_CALLS = 8  # after the first, a set of shapes is compiled once it has been seen this often
_MAX_PROGRAMS = 16
_MAX_COUNTED = 4096

Runner = Callable[[list[Any]], Sequence[Any]]


def is_strided(meta: Any) -> bool:
    return isinstance(meta, torch.Tensor) and meta.layout == torch.strided


def is_symbolic(meta: Any) -> bool:
    if is_strided(meta):
        return not all(isinstance(n, int) for n in (*meta.shape, *meta.stride()))
    return isinstance(meta, torch.SymInt | torch.SymFloat | torch.SymBool)


def _devices(module: fx.GraphModule) -> Counter[torch.device]:
    metas = (leaf for node in module.graph.nodes for leaf in tree_leaves(node.meta.get("val")))
    return Counter(meta.device for meta in metas if isinstance(meta, torch.Tensor))


def _main_device(module: fx.GraphModule) -> torch.device | None:
    devices = _devices(module)
    gpus = [device for device, _ in devices.most_common() if device.type == "cuda" and torch.version.cuda]
    return gpus[0] if gpus else torch.device("cpu") if torch.device("cpu") in devices else None


def _order_dependent_op(module: fx.GraphModule) -> torch._ops.OpOverload | None:
    """Our passes would reorder stream switches, and any in-place op but the closing copies into the inputs."""
    updates = [each for each in updates_in(module.graph) if all(user.op == "output" for user in each.users)]
    ops = (n.target for n in module.graph.nodes if isinstance(n.target, torch._ops.OpOverload) and n not in updates)
    return next((op for op in ops if op._schema.is_mutable or op.namespace == "streams"), None)


def _warn_if_unsupported(module: fx.GraphModule) -> None:
    if op := _order_dependent_op(module):
        warn_once(op, f"torch-tvm-backend runs a whole graph in PyTorch, because it must keep its order around {op}.")
    for kind in {"ROCm" if device.type == "cuda" and torch.version.hip else device.type for device in _devices(module)}:
        if kind not in ("cpu", "cuda", "meta"):
            warn_once(kind, f"torch-tvm-backend has no kernels for {kind} devices, so PyTorch runs all ops on them.")


def _has_metadata(module: fx.GraphModule) -> bool:
    used = (node for node in module.graph.nodes if node.op == "call_function" and node.users)
    return all(node.meta.get("val") is not None for node in used if node.target is not operator.getitem)


def _returns_shared_memory(module: fx.GraphModule) -> bool:
    """Whether a result lies in a storage that two arguments share by the metadata, though they need not."""
    owners = Counter(storage_of(node.meta.get("val")) for node in module.graph.find_nodes(op="placeholder"))
    results = {storage_of(node.meta.get("val")) for node in module.graph.output_node().all_input_nodes}
    return any(owners[storage] > 1 for storage in results - {None})


def _describes(module: fx.GraphModule, args: Sequence[Any]) -> bool:
    """Whether the graph's metadata is complete, and true of these arguments."""
    metas = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    same = all(arg.dtype == m.dtype for arg, m in zip(args, metas, strict=True) if is_strided(arg) and is_strided(m))
    return same and _has_metadata(module) and not _returns_shared_memory(module)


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
        enable_python_dispatcher(),
    ):

        def fake(arg: Any) -> Any:
            if not isinstance(arg, torch.Tensor) or arg.layout != torch.strided:
                return mode.from_tensor(arg) if isinstance(arg, torch.Tensor) else arg
            memory = torch.empty(
                arg.storage_offset() + extent(arg.shape, arg.stride()), dtype=arg.dtype, device=arg.device
            )
            tensor = memory.as_strided(arg.shape, arg.stride(), arg.storage_offset())
            return torch._neg_view(tensor) if arg.is_neg() else tensor.conj() if arg.is_conj() else tensor

        _Shapes(concrete).run(*map(fake, args))

    def folded(node: fx.Node) -> Any:
        return node.meta["val"] if type(node.meta.get("val")) in (int, bool, float) else node

    for node in list(graph.nodes):
        node.args, node.kwargs = fx.map_arg(node.args, folded), fx.map_arg(node.kwargs, folded)
        if node.target is torch.ops.aten._assert_scalar.default and node.args[0] is True:
            graph.erase_node(node)
    return concrete


def _overlaps(graph: fx.Graph, written: Sequence[int], options: Options) -> overlap.Overlaps:
    """A write that AOTAutograd makes after the graph would, by the version counter, spoil any saved sibling view."""
    metas = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    library = kernel_store(options.cache_dir, target_for(torch.device("cpu"))).c_library(overlap.SOURCE)
    return overlap.Overlaps(metas, frozenset(written), library, by_storage=len(written) > len(updates_in(graph)))


class CompiledGraph:
    """`weights` and `written` number some of its arguments. A call raises OverlapError if a written one overlaps."""

    _boxed_call = True  # AOTAutograd passes one list

    def __init__(
        self, module: fx.GraphModule, options: Options, weights: Sequence[int], written: Sequence[int] = ()
    ) -> None:
        self._module, self._options, self._weights = module, options, frozenset(weights)
        self._device = None if _order_dependent_op(module) else _main_device(module)
        self._on_gpu = self._device is not None and self._device.type == "cuda"
        self._switches = switch_reader(module, self._device)
        _warn_if_unsupported(module)
        if self._on_gpu:
            require_tvm_cuda()
        inputs = module.graph.find_nodes(op="placeholder")
        self._overlaps = _overlaps(module.graph, written, options) if written else None
        self._symbolic = [n for n, node in enumerate(inputs) if is_symbolic(node.meta.get("val"))]
        reads_offsets = any(node.target is torch.ops.aten.sym_storage_offset.default for node in module.graph.nodes)
        self._offsets = [n for n, node in enumerate(inputs) if reads_offsets and is_strided(node.meta.get("val"))]
        self._floats = SteadyFloats.of(module.graph, self._device) if self._device else SteadyFloats([])
        self._runners: dict[Hashable, Runner] = {}
        self._sightings: Counter[Hashable] = Counter()
        self._for_any_shape: SymbolicProgram | None = None
        self._warmed: Callable[[list[Any]], bool] = lambda args: False
        self._lock = threading.Lock()

    def __call__(self, args: list[Any], variant: Hashable = None) -> Sequence[Any]:
        """A caller whose arguments no guard covers tells them apart by `variant`."""
        if not self._runners and any(isinstance(arg, FakeTensor) for arg in args):
            return self._in_pytorch(args)  # DistributedDataParallel learns the outputs' shapes this way
        if self._overlaps:
            self._overlaps.refuse(args)
        key: Hashable = self._switches()
        if variant:
            key = (key, variant)
        if self._symbolic:
            varying = (args[n] for n in self._symbolic)
            key = (key, *((a.shape, a.stride()) if isinstance(a, torch.Tensor) else a for a in varying))
            if self._offsets:
                key = (key, *(args[n].storage_offset() for n in self._offsets))
        floats = self._floats
        if floats.positions and floats.after(args) is not floats:
            floats = self._follow_floats(args)
        if floats.positions:
            key = (key, floats)
        return (self._runners.get(key) or self._runner(key, args, floats, guarded=not variant))(args)

    def _follow_floats(self, args: list[Any]) -> SteadyFloats:
        """The programs for the old values stay: a CUDA graph that the user captured may use their memory."""
        with self._lock:
            self._floats = self._floats.after(args)
            return self._floats

    def call_unboxed(self, *args: Any) -> Sequence[Any]:
        """A static graph's key is the switches alone, and its program takes the tuple as it is."""
        runner: Any = self._runners.get(self._switches())
        if not runner:
            return self(list(args))
        if self._overlaps:
            self._overlaps.refuse(args)
        return runner(args)

    def _in_pytorch(self, args: list[Any]) -> Sequence[Any]:
        return self._module.forward(*args)

    def _at_rare_shapes(self, args: list[Any]) -> Sequence[Any]:
        results = self._for_any_shape(args) if self._for_any_shape else None
        return self._in_pytorch(args) if results is None else self._store_updates(args, results)

    def _is_rare(self, key: Hashable, args: list[Any]) -> bool:
        if len(self._runners) >= _MAX_PROGRAMS:
            return True
        if torch.are_deterministic_algorithms_enabled():
            return False  # a shape that got other kernels once it was hot would get other bits too
        if len(self._sightings) >= _MAX_COUNTED:
            self._sightings.clear()
        count = self._sightings[key] = self._sightings[key] + 1
        return count < _HOT_CALLS and not self._warmed(args)

    def _runner(self, key: Hashable, args: list[Any], floats: SteadyFloats, *, guarded: bool) -> Runner:
        if self._device is None:
            return self._in_pytorch
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            if self._for_any_shape:
                return self._at_rare_shapes
            warn_once(
                "first call",
                "torch-tvm-backend cannot tune inside a CUDA graph capture; call the model once before capturing it.",
            )
            return self._in_pytorch
        with self._lock:
            if key in self._runners:
                return self._runners[key]
            if self._symbolic and self._runners and self._is_rare(key, args):
                return self._at_rare_shapes
            with torch.cuda.device(self._device if self._on_gpu else -1):
                runner = self._compile(args, self._device, floats) or self._in_pytorch
                if self._symbolic and not self._runners:  # now, so that no rare shape ever waits for a build
                    self._warmed = warmed.recognizer(self._options.cache_dir, args, self._symbolic)
                    if _has_metadata(self._module):
                        pure, self._store_updates = without_updates(self._module)
                        self._for_any_shape = compile_symbolic(pure, self._device, self._options, guarded)
            self._runners[key] = runner
            return runner

    def _compile(self, args: list[Any], device: torch.device, floats: SteadyFloats) -> Runner | None:
        try:
            described = not self._symbolic and _describes(self._module, args)
            module = floats.as_constants(self._module if described else _at_shapes_of(self._module, args), args)
        except Exception as error:
            report_failure(error, self._options)
            return None
        mark_zero_points(module, args)
        return compile_module(module, device, self._options, self._weights)
