"""One ATen graph from AOTAutograd, with a program for each box of size ranges, flags and guarded values it meets."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from ..checking.whole_call import verified_call
from ..compat.fsdp import gathered_storages
from ..compat.shape_env import python_function
from ..compat.torch_internals import counts_writes, has_storage, storage_id
from ..compiler import compile_graph_at, compile_module, plain_pytorch, report_failure
from ..dispatch.background import background, expecting, switches_held
from ..errors import warn_once
from ..lowering import SIZES
from ..options import Options
from ..runtime import overlap, weight_guard
from ..runtime.capture import ignore_other_captures
from ..runtime.program import Program
from ..runtime.workspace import Workspace
from ..toolchain.build_pool import in_background
from ..toolchain.builds import kernel_store
from ..toolchain.machine import target_for
from ..toolchain.requirements import require_tvm_cuda
from .graph_cache.archive import Archive, archive_for
from .graph_cache.aten_keys import program_key
from .graph_cache.programs import load_program, save_program
from .graph_info import GraphInfo, graph_info
from .metadata import at_shapes_of, copy_of, metadata_matches, with_dtypes_of
from .ranges import Box, Point, contains, pins_a_size, values_in
from .recomputation import pytorch_drops_attention
from .scalars import SpecializedFloats, read_on_device
from .zero_points import ZeroPoints, mark_symmetric

_MAX_PROGRAMS = 64  # of a dynamic graph
_PINNED = 4  # a program with a pinned size counts as so many, since each new size would ask for another
_MAX_KNOWN_CALLS = 4096
_WIDE_ON = ("cuda",)  # on a CPU, PyTorch stands in nearly as well, and checks at large sizes take long
_IN_A_CAPTURE = "torch-tvm-backend cannot tune inside a CUDA graph capture; call the model once before capturing it."
_UNCOUNTED = (
    "torch-tvm-backend does not freeze weights that were made under torch.inference_mode(), because changes to "
    "them cannot be seen. Build, load and convert the model outside it; calling it inside is fine."
)

Runner = Callable[..., Sequence[Any]]


class Specialization(NamedTuple):
    """What one program is compiled for. The key, which each call works out, has the floats and the zeros too."""

    key: Hashable
    box: Box
    floats: SpecializedFloats
    all_zeros: Sequence[int]


# None while it compiles in the background. If that fails, the next call in its box raises the error as its own.
_Entry = Runner | Exception | None


def _cost(box: Box) -> int:
    return _PINNED if pins_a_size(box) else 1


class CompiledGraph:
    """`weights` and `written` are argument indices. A call raises OverlapError if a written one overlaps another."""

    _boxed_call = True  # AOTAutograd passes one list

    def __init__(
        self, module: fx.GraphModule, options: Options, weights: Sequence[int], written: Sequence[int] = ()
    ) -> None:
        self._module = module
        self._start(graph_info(module, weights, written), options)

    def _start(self, info: GraphInfo, options: Options) -> None:
        if info.drops_attention:
            pytorch_drops_attention.set()
        self._info, self._options, self._weights = info, options, frozenset(info.weights)
        self._device, self._switches, self._symbolic = info.device, info.switches, info.symbolic
        self._on_gpu = self._device is not None and self._device.type == "cuda"
        if self._on_gpu:
            require_tvm_cuda()
        self._overlaps: overlap.Overlaps | None = None
        self._floats = SpecializedFloats(info.floats)
        self._zero_points: ZeroPoints | None = None
        self._point_of: Callable[[Sequence[Any]], Point] = python_function(info.ranges.reader)
        self._programs: dict[Hashable, dict[Box, _Entry]] = {}
        self._runners: dict[Hashable, Runner] = {}  # by key and point: the programs, with their sizes filled in
        self._wide: tuple[Hashable, Box, Runner] | None = None  # with its key; it stands in for programs not yet there
        self._spent = 0  # of _MAX_PROGRAMS
        self._invalidated: set[Hashable] = set()  # keys that the background gave up on, because a switch changed
        self._lock, self._workspace = threading.Lock(), Workspace()
        self.writes_inputs, self.compiles_in_background = bool(info.written), bool(info.symbolic) and options.background
        self.caches_weights = options.freeze or (self._on_gpu and bool(info.zero_points))
        self.stand_in: Runner | None = None  # for a call that has no program, in place of the ATen graph

    def __call__(self, args: list[Any], variant: Hashable = None) -> Sequence[Any]:
        """A caller whose arguments no guard covers tells them apart by `variant`."""
        if not self._programs and any(isinstance(arg, FakeTensor) for arg in args):
            return self._in_pytorch(args)  # DistributedDataParallel learns the outputs' shapes this way
        if self._info.written:
            (self._overlaps or self._find_overlaps(args)).refuse(args)
        runner = self.runner_for(args, variant)
        return background.serve(runner, args) if background.jobs else runner(args)

    def runner_for(self, args: list[Any], variant: Hashable = None) -> Runner:
        key: Hashable = self._switches()
        if variant:
            key = (key, variant)
        floats = self._floats
        if floats.positions and floats.after(args) is not floats:
            floats = self._follow_floats(args)
        if floats.positions:
            key = (key, floats)
        all_zeros: Sequence[int] = ()
        if self._info.zero_points:
            all_zeros = (self._zero_points or self._guard_zero_points()).all_zeros(args)
            key = (key, all_zeros)
        point = self._point_of(args)
        runner = self._runners.get((key, point)) or self._runner(
            Specialization(key, (), floats, all_zeros), point, args
        )
        return partial(self._verified, runner) if self._options.verify else runner

    def _verified(self, runner: Runner, args: list[Any]) -> Sequence[Any]:
        return verified_call(runner, self._module, self._options.precision, args)

    def c_library(self, source: Path) -> Path | None:
        return kernel_store(self._options.cache_dir, target_for(torch.device("cpu"))).c_library(source)

    def _guard_zero_points(self) -> ZeroPoints:
        self._zero_points = ZeroPoints(self._info.zero_points, self.c_library(weight_guard.SOURCE), on_gpu=self._on_gpu)
        return self._zero_points

    def _find_overlaps(self, args: list[Any]) -> overlap.Overlaps:
        library = self.c_library(overlap.SOURCE)
        written, by_storage = frozenset(self._info.written), self._info.written_afterwards
        self._overlaps = overlap.Overlaps(args, self._symbolic, written, library, by_storage=by_storage)
        return self._overlaps

    def _follow_floats(self, args: list[Any]) -> SpecializedFloats:
        """The programs for the old values stay: a CUDA graph that the user captured may use their memory."""
        with self._lock:
            self._floats = self._floats.after(args)
            return self._floats

    def call_unboxed(self, *args: Any) -> Sequence[Any]:
        """The fast path, where only PyTorch's switches and the sizes choose among the runners."""
        runner: Any = self._runners.get((self._switches(), self._point_of(args) if self._symbolic else ()))
        if not runner or background.jobs or self._options.verify or (self._info.written and not self._overlaps):
            return self(list(args))
        if self._overlaps:
            self._overlaps.refuse(args)
        return runner(args)

    def _in_pytorch(self, args: list[Any]) -> Sequence[Any]:
        return self._module.forward(*args)

    def _runner(self, wanted: Specialization, point: Point, args: list[Any]) -> Runner:
        """For a call unlike those before it."""
        if self._device is None:
            return self._remembered(wanted.key, point, self._in_pytorch)
        if not (found := self._program_for(wanted.key, point)):
            if self._info.ranges.is_launch_bound(point) and (wide := self._wide_runner(wanted.key, point)):
                return self._remembered(wanted.key, point, wide)
            if self._on_gpu and torch.cuda.is_current_stream_capturing():
                warn_once("first call", _IN_A_CAPTURE)
                return self._in_pytorch
            with self._lock:
                found = self._program_for(wanted.key, point) or self._add_program(wanted, point, args)
        box, program = found
        if program is None:
            return self._wide_runner(wanted.key, point) or self.stand_in or self._in_pytorch
        if isinstance(program, Exception):
            self._forget(wanted.key, box)
            raise program
        return self._remembered(wanted.key, point, self._with_sizes(program, box, point))

    def _remembered(self, key: Hashable, point: Point, runner: Runner) -> Runner:
        if len(self._runners) >= _MAX_KNOWN_CALLS:
            self._runners.clear()
        self._runners[key, point] = runner
        return runner

    def _with_sizes(self, program: Runner, box: Box, point: Point) -> Runner:
        sizes = values_in(box, point) if box and program != self._in_pytorch else ()
        if isinstance(program, Program):
            program.workspace = self._workspace
        return partial(program, sizes=sizes) if sizes else program

    def _wide_runner(self, key: Hashable, point: Point) -> Runner | None:
        if self._wide and self._wide[0] == key and contains(self._wide[1], point):
            return self._with_sizes(self._wide[2], self._wide[1], point)
        return None

    def _program_for(self, key: Hashable, point: Point) -> tuple[Box, _Entry] | None:
        programs = tuple(self._programs.get(key, {}).items())
        return next((each for each in programs if contains(each[0], point)), None)

    def _add_program(self, wanted: Specialization, point: Point, args: list[Any]) -> tuple[Box, _Entry]:
        options, is_first = self._options, not self._programs
        if self._spent >= _MAX_PROGRAMS and not options.cache_only:
            return (), self._wide_runner(wanted.key, point) or self.stand_in or self._in_pytorch
        box, is_launch_bound = self._info.ranges.box_for(point), self._info.ranges.is_launch_bound(point)
        wanted, programs = wanted._replace(box=box), self._programs.get(wanted.key, {})
        # Under deterministic algorithms, a size that got other kernels later would get other bits too.
        at_once = options.cache_only or not options.background or torch.are_deterministic_algorithms_enabled()
        at_once = at_once or not self._symbolic or wanted.key in self._invalidated
        if options.freeze and (is_first or not self._symbolic):
            self._unfreeze_unversioned(args)
        if is_first and (not at_once or (options.cache_only and is_launch_bound)):
            self._add_wide_program(wanted, point, args)
        if is_first and self._wide and is_launch_bound:
            self._programs[wanted.key] = programs
            return self._wide[1:]
        if at_once or (is_first and (not self._wide or self._has_saved_plan(wanted, args))):
            with self._on_its_device():
                programs[box] = self._program(wanted, args) or self._in_pytorch
            self._programs[wanted.key] = programs
        else:
            programs[box], self._programs[wanted.key] = None, programs
            # The graph's metadata describes the caller's tensors, which may be converted or freed meanwhile.
            floats = [arg.clone() if n in wanted.floats.positions else None for n, arg in enumerate(args)]
            background.submit(partial(self._compile_in_background, wanted, floats, self._global_state()))
        self._spent += _cost(box) if self._symbolic else 0
        return box, programs.get(box)

    def _add_wide_program(self, wanted: Specialization, point: Point, args: list[Any]) -> None:
        """After a warm-up the boxes' own programs are saved, and none is compiled to stand in for them."""
        if self._device is None or self._device.type not in _WIDE_ON:
            return
        wide = wanted._replace(box=self._info.ranges.box_for(point, wide=True))
        may_compile = not self._options.cache_only and not self._has_saved_plan(wanted, args)
        if wide.box != wanted.box and (may_compile or self._has_saved_plan(wide, args)):
            with self._on_its_device(), contextlib.suppress(torch.OutOfMemoryError):  # at sizes that nobody asked for
                if program := self._program(wide, args):
                    self._wide = wanted.key, wide.box, program

    def _has_saved_plan(self, wanted: Specialization, args: list[Any]) -> bool:
        assert self._device is not None
        module = self._specialized(wanted, args)
        entry = module and program_key(module, self._device, self._options, self._weights)
        return bool(entry and archive_for(self._options, self._device).has(entry))

    def _forget(self, key: Hashable, box: Box) -> None:
        if self._programs[key].pop(box, False) is not False:
            self._spent -= _cost(box)

    def _unfreeze_unversioned(self, args: list[Any]) -> None:
        """Weights whose changes no version counter would show are not frozen. Nor are FSDP's, which would stay
        unsharded. A program that is given such weights later prepares them in every call."""
        read = [n for n in self._weights.difference(self._info.written) if isinstance(args[n], torch.Tensor)]
        if unversioned := {n for n in read if not counts_writes(args[n])}:
            warn_once("uncounted", _UNCOUNTED)
        gathered = gathered_storages()
        unversioned |= {n for n in read if has_storage(args[n]) and storage_id(args[n]) in gathered}
        if 2 * len(unversioned) > len(self._weights):  # as plain inputs, so many would slow down each replay
            self._options = replace(self._options, freeze=False)
        else:
            self._weights -= unversioned

    def _on_its_device(self) -> torch.cuda.device:
        return torch.cuda.device(self._device if self._on_gpu else -1)

    def _global_state(self) -> Hashable:
        """What a background compilation depends on. Dynamo's guards check some of it, but only during a call."""
        return self._switches(), torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()

    def _compile_in_background(self, wanted: Specialization, floats: list[Any], state: Hashable) -> None:
        program: _Entry
        with expecting(self._global_state, state):
            try:
                with self._on_its_device(), plain_pytorch():
                    if self._on_gpu and in_background.get():
                        ignore_other_captures()
                    program = self._program(wanted, floats) if switches_held() else None
            except Exception as error:
                program = error
            if switches_held():
                self._programs[wanted.key][wanted.box] = program or self._in_pytorch
            else:
                self._invalidated.add(wanted.key)
                self._forget(wanted.key, wanted.box)

    def _program(self, wanted: Specialization, args: list[Any]) -> Runner | None:
        assert self._device is not None
        if (module := self._specialized(wanted, args)) is None:
            return None
        if (entry := program_key(module, self._device, self._options, self._weights)) is None:
            return compile_module(module, self._device, self._options, self._weights)
        archive = archive_for(self._options, self._device)
        loaded = load_program(archive, entry, self._weights, self._options)
        return loaded or self._compiled_and_saved(module, archive, entry)

    def _compiled_and_saved(self, module: fx.GraphModule, archive: Archive, entry: str) -> Runner | None:
        assert self._device is not None
        if (compilation := compile_graph_at(module, self._device, self._options, self._weights)) is None:
            return None
        save_program(archive, entry, compilation)
        return compilation.program

    def _described(self, args: list[Any]) -> fx.GraphModule:
        """The graph, with metadata that is true of the call."""
        if metadata_matches(self._module, args):
            return self._module
        return (with_dtypes_of if self._symbolic else at_shapes_of)(self._module, args)

    def _specialized(self, wanted: Specialization, args: list[Any]) -> fx.GraphModule | None:
        try:
            module = self._described(args)
            if self._symbolic or self._info.floats:
                module = copy_of(module)  # its other programs, perhaps in another thread, start from the original
            if wanted.floats.positions:
                wanted.floats.make_constants(module.graph, args)
            if len(wanted.floats.positions) < len(self._info.floats):
                read_on_device(module.graph, self._info.floats)
        except Exception as error:
            report_failure(error, self._options)
            return None
        if self._symbolic:
            module.meta[SIZES] = self._info.ranges.sizes_in(wanted.box)
        mark_symmetric(module, wanted.all_zeros)
        return module
