"""One ATen graph from AOTAutograd, specialized for each hot set of shapes, and compiled once with dynamic shapes."""

from __future__ import annotations

import operator
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ..cache import warmed
from ..checking.whole_call import verified_call
from ..compat.dynamo import enable_python_dispatcher
from ..compat.torch_internals import counts_writes
from ..compiler import SHAPES_VARY, compile_module, plain_pytorch, report_failure
from ..dispatch.background import background, expecting, switches_held
from ..errors import warn_once
from ..lowering.nodes import storage_of
from ..options import Options
from ..runtime import overlap, weight_guard
from ..symbolic import compile_symbolic
from ..toolchain.builds import kernel_store
from ..toolchain.machine import target_for
from ..toolchain.requirements import require_tvm_cuda
from .graph_info import GraphInfo, graph_info, is_strided
from .scalars import SpecializedFloats
from .snapshots import Metadata, snapshot
from .updates import without_updates
from .zero_points import ZeroPoints, mark_symmetric

_HOT_CALLS = 8  # after the first, a set of shapes is compiled once it has been seen this often
_MAX_PROGRAMS = 16
_MAX_COUNTED = 4096

Runner = Callable[[list[Any]], Sequence[Any]]


class GuardedValues(NamedTuple):
    """The argument values on which a program is specialized. Each call checks them, as part of its key."""

    floats: SpecializedFloats
    all_zeros: Sequence[int]


def _has_metadata(module: fx.GraphModule) -> bool:
    used = (node for node in module.graph.nodes if node.op == "call_function" and node.users)
    return all(node.meta.get("val") is not None for node in used if node.target is not operator.getitem)


def _returns_shared_memory(module: fx.GraphModule) -> bool:
    """Whether a result lies in a storage that two arguments share by the metadata, though they need not."""
    owners = Counter(storage_of(node.meta.get("val")) for node in module.graph.find_nodes(op="placeholder"))
    results = {storage_of(node.meta.get("val")) for node in module.graph.output_node().all_input_nodes}
    return any(owners[storage] > 1 for storage in results - {None})


def _metadata_matches(module: fx.GraphModule, args: Sequence[Any]) -> bool:
    """Whether the graph's metadata is complete, and true of these arguments."""
    metas = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    pairs = [(arg, meta) for arg, meta in zip(args, metas, strict=True) if is_strided(arg)]
    same = all(meta is not None and (not is_strided(meta) or arg.dtype == meta.dtype) for arg, meta in pairs)
    return same and _has_metadata(module) and not _returns_shared_memory(module)


class _ShapeProp(fx.Interpreter):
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
            arg = Metadata.of(arg) if is_strided(arg) else arg
            if isinstance(arg, Metadata):
                return arg.empty()
            return mode.from_tensor(arg) if isinstance(arg, torch.Tensor) else arg

        _ShapeProp(concrete).run(*map(fake, args))

    def folded(node: fx.Node) -> Any:
        return node.meta["val"] if type(node.meta.get("val")) in (int, bool, float) else node

    for node in list(graph.nodes):
        node.args, node.kwargs = fx.map_arg(node.args, folded), fx.map_arg(node.kwargs, folded)
        if node.target is torch.ops.aten._assert_scalar.default and node.args[0] is True:
            graph.erase_node(node)
    return concrete


class CompiledGraph:
    """`weights` and `written` are argument indices. A call raises OverlapError if a written one overlaps another."""

    _boxed_call = True  # AOTAutograd passes one list

    def __init__(
        self, module: fx.GraphModule, options: Options, weights: Sequence[int], written: Sequence[int] = ()
    ) -> None:
        self._module = module
        self._start(graph_info(module, weights, written), options)

    def _start(self, info: GraphInfo, options: Options) -> None:
        self._info, self._options, self._weights = info, options, frozenset(info.weights)
        self._device, self._switches, self._symbolic = info.device, info.switches, info.symbolic
        self._on_gpu = self._device is not None and self._device.type == "cuda"
        if self._on_gpu:
            require_tvm_cuda()
        self._overlaps: overlap.Overlaps | None = None
        self._floats = SpecializedFloats(info.floats)
        self._zero_points: ZeroPoints | None = None
        self._invalidated: set[Hashable] = set()  # keys that the background gave up on, because a switch changed
        self._runners: dict[Hashable, Runner] = {}
        self._call_counts: Counter[Hashable] = Counter()
        self._dynamic_program: Callable[[list[Any]], Sequence[Any] | None] | None = None
        self._warmed: Callable[[list[Any]], bool] | None = None
        self._lock = threading.Lock()

    def __call__(self, args: list[Any], variant: Hashable = None) -> Sequence[Any]:
        """A caller whose arguments no guard covers tells them apart by `variant`."""
        if not self._runners and any(isinstance(arg, FakeTensor) for arg in args):
            return self._in_pytorch(args)  # DistributedDataParallel learns the outputs' shapes this way
        if self._info.written:
            (self._overlaps or self._find_overlaps(args)).refuse(args)
        runner = self.runner_for(args, variant)
        return background.serve(runner, args) if background.jobs else runner(args)

    def runner_for(self, args: list[Any], variant: Hashable = None) -> Runner:
        key: Hashable = self._switches()
        if variant:
            key = (key, variant)
        if self._symbolic:
            varying = (args[n] for n in self._symbolic)
            key = (key, *((a.shape, a.stride()) if isinstance(a, torch.Tensor) else a for a in varying))
            if self._info.offsets:
                key = (key, *(args[n].storage_offset() for n in self._info.offsets))
        floats = self._floats
        if floats.positions and floats.after(args) is not floats:
            floats = self._follow_floats(args)
        if floats.positions:
            key = (key, floats)
        all_zeros: Sequence[int] = ()
        if self._info.zero_points:
            all_zeros = (self._zero_points or self._guard_zero_points()).all_zeros(args)
            key = (key, all_zeros)
        runner = self._runners.get(key) or self._runner(
            key, args, GuardedValues(floats, all_zeros), guarded=not variant
        )
        return partial(self._verified, runner) if self._options.verify else runner

    def _verified(self, runner: Runner, args: list[Any]) -> Sequence[Any]:
        return verified_call(runner, self._module, self._options.precision, args)

    def _c_library(self, source: Path) -> Path | None:
        return kernel_store(self._options.cache_dir, target_for(torch.device("cpu"))).c_library(source)

    def _guard_zero_points(self) -> ZeroPoints:
        self._zero_points = ZeroPoints(
            self._info.zero_points, self._c_library(weight_guard.SOURCE), on_gpu=self._on_gpu
        )
        return self._zero_points

    def _find_overlaps(self, args: list[Any]) -> overlap.Overlaps:
        library = self._c_library(overlap.SOURCE)
        written, by_storage = frozenset(self._info.written), self._info.written_afterwards
        self._overlaps = overlap.Overlaps(args, self._symbolic, written, library, by_storage=by_storage)
        return self._overlaps

    def _follow_floats(self, args: list[Any]) -> SpecializedFloats:
        """The programs for the old values stay: a CUDA graph that the user captured may use their memory."""
        with self._lock:
            self._floats = self._floats.after(args)
            return self._floats

    def call_unboxed(self, *args: Any) -> Sequence[Any]:
        """The fast path for static shapes, where only PyTorch's switches choose among the runners."""
        runner: Any = self._runners.get(self._switches())
        if not runner or background.jobs or self._options.verify or (self._info.written and not self._overlaps):
            return self(list(args))
        if self._overlaps:
            self._overlaps.refuse(args)
        return runner(args)

    def _in_pytorch(self, args: list[Any]) -> Sequence[Any]:
        return self._module.forward(*args)

    def _at_rare_shapes(self, args: list[Any]) -> Sequence[Any]:
        results = self._dynamic_program(args) if self._dynamic_program else None
        return self._in_pytorch(args) if results is None else self._store_updates(args, results)

    def _is_hot(self, key: Hashable) -> bool:
        if len(self._call_counts) >= _MAX_COUNTED:
            self._call_counts.clear()
        self._call_counts[key] += 1
        return self._call_counts[key] >= _HOT_CALLS

    def _runner(self, key: Hashable, args: list[Any], values: GuardedValues, *, guarded: bool) -> Runner:
        if self._device is None:
            return self._in_pytorch
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            if self._dynamic_program:
                return self._at_rare_shapes
            warn_once(
                "first call",
                "torch-tvm-backend cannot tune inside a CUDA graph capture; call the model once before capturing it.",
            )
            return self._in_pytorch
        with self._lock:
            if key in self._runners:
                return self._runners[key]
            if self._symbolic and self._warmed is None:
                self._warmed = warmed.recognizer(self._options.cache_dir, args, self._symbolic)
            if self._symbolic and (self._runners or self._dynamic_program):
                return self._runner_for_new_shapes(key, args, values)
            if self._options.freeze:
                self._unfreeze_inference_tensors(args)
            with self._on_its_device():
                runner = self._runners[key] = self._first_runner(key, args, values, guarded)
            return runner

    def _unfreeze_inference_tensors(self, args: list[Any]) -> None:
        """Weights whose changes no version counter would show are not frozen. Dynamo guards on which those are."""
        read = (n for n in self._weights.difference(self._info.written) if isinstance(args[n], torch.Tensor))
        if not (unversioned := {n for n in read if not counts_writes(args[n])}):
            return
        warn_once(
            "uncounted",
            "torch-tvm-backend does not freeze weights that were made under torch.inference_mode(), because changes to "
            "them cannot be seen. Build, load and convert the model outside it; calling it inside is fine.",
        )
        if 2 * len(unversioned) > len(self._weights):  # as plain inputs, so many would slow down each replay
            self._options = replace(self._options, freeze=False)
        else:
            self._weights -= unversioned

    def _on_its_device(self) -> torch.cuda.device:
        return torch.cuda.device(self._device if self._on_gpu else -1)

    def _first_runner(self, key: Hashable, args: list[Any], values: GuardedValues, guarded: bool) -> Runner:
        runner = self._program(key, args, values) or self._in_pytorch
        if self._symbolic and _has_metadata(self._module):  # now, so that no rare shape ever waits for a build
            assert self._device is not None
            pure, self._store_updates = without_updates(self._module)
            self._dynamic_program = compile_symbolic(pure, self._device, self._options, guarded)
        return runner

    def _runner_for_new_shapes(self, key: Hashable, args: list[Any], values: GuardedValues) -> Runner:
        if len(self._runners) >= _MAX_PROGRAMS:
            return self._at_rare_shapes
        # Under deterministic algorithms, a shape that got other kernels once it was hot would get other bits too.
        at_once = torch.are_deterministic_algorithms_enabled() or (self._warmed and self._warmed(args))
        if not at_once and not self._is_hot(key):
            return self._at_rare_shapes
        if at_once or not self._options.background or key in self._invalidated:
            with self._on_its_device():
                self._runners[key] = self._program(key, args, values) or self._at_rare_shapes
        else:
            self._runners[key] = self._at_rare_shapes
            stand_ins = snapshot(args, values.floats.positions)
            background.submit(partial(self._compile_in_background, key, stand_ins, values, self._global_state()))
        return self._runners.get(key, self._at_rare_shapes)

    def _global_state(self) -> Hashable:
        """What a background compilation depends on. Dynamo's guards check some of it, but only during a call."""
        return self._switches(), torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()

    def _compile_in_background(
        self, key: Hashable, stand_ins: list[Any], values: GuardedValues, state: Hashable
    ) -> None:
        """Any error is raised by the next call of this shape, as if that call had compiled."""
        runner: Runner | None
        with expecting(self._global_state, state):
            try:
                with self._on_its_device(), plain_pytorch():
                    runner = self._program(key, stand_ins, values) if switches_held() else None
            except Exception as error:
                runner = partial(self._raise_once, key, error)
            if not switches_held():
                self._invalidated.add(key)
                del self._runners[key]
            elif runner:
                self._runners[key] = runner

    def _raise_once(self, key: Hashable, error: Exception, args: list[Any]) -> Sequence[Any]:
        self._runners.pop(key, None)
        raise error

    def _program(self, key: Hashable, args: list[Any], values: GuardedValues) -> Runner | None:
        assert self._device is not None
        return self._compile(args, self._device, values)

    def _concrete(self, args: list[Any], values: GuardedValues) -> fx.GraphModule | None:
        try:
            described = not self._symbolic and _metadata_matches(self._module, args)
            module = values.floats.as_constants(self._module if described else _at_shapes_of(self._module, args), args)
        except Exception as error:
            report_failure(error, self._options)
            return None
        mark_symmetric(module, values.all_zeros)
        if self._symbolic:
            module.meta[SHAPES_VARY] = True
        return module

    def _compile(self, args: list[Any], device: torch.device, values: GuardedValues) -> Runner | None:
        module = self._concrete(args, values)
        return compile_module(module, device, self._options, self._weights) if module else None
