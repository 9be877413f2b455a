"""The callable for one graph at fixed sizes, or in one range. It guards the weights, and starts the replays."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..compat import fsdp, torch_internals
from ..errors import CompileError, warn_once
from ..ir.view import Role
from . import frozen
from .executable import Executable
from .lockstep import collectives_of
from .probe import Probe
from .replay import Replay
from .shared_groups import forget_groups
from .shared_weights import shared
from .weight_guard import WeightGuard
from .workspace import Workspace

# Models of one class share a compiled graph, and so do the layers of a model that is compiled layer by layer.
_FEW_BINDINGS, _MANY_BINDINGS = 16, 256
_BINDING_BYTES = 2**30  # what the replays of more than a few may hold together
_FEW_LAUNCHES = 4
_CHEAPER_THAN_A_MISS = 2  # launches that cost less than a failed lookup of a CUDA graph
_SMALL_ARENA = 2**24  # bytes; a replay keeps its arena, and a few launches on more than this hide the host's time


@dataclass
class _Binding:
    """The prepared weights and the CUDA graphs for one set of weight tensors."""

    guard: WeightGuard
    prepared: list[Any]
    sources: frozenset[int]  # the `storage_id`s of the weights that those were prepared from
    ready: torch.cuda.Event | None = None  # when the prepared weights were finished, for calls on other streams
    finalizers: list[Any] = field(default_factory=list)
    calls: int = 0
    replay: Replay | None = None


@dataclass
class _CaptureFailure:
    """Reports a failed capture, and keeps its reason for `explain`."""

    strict: bool
    reason: str = ""

    def __call__(self, error: RuntimeError) -> None:
        self.reason = str(error).partition("\n")[0]
        message = f"torch-tvm-backend could not use a CUDA graph: {self.reason}"
        if self.strict and not torch_internals.is_out_of_memory(error):
            raise CompileError(message) from error
        warn_once("capture", message)


def _is_short(main: Executable) -> bool:
    return len(main.plan.instructions) <= _FEW_LAUNCHES and not main.plan.calls()


def _replay_pays(main: Executable) -> bool:
    capturable = any(section.capturable for section in main.sections)
    return capturable and (not _is_short(main) or (main.plan.arena_bytes <= _SMALL_ARENA and not main.plan.symbols))


def _replay_bytes(main: Executable) -> int:
    """The most memory that a replay holds: the arena, and a copy of each input, output and library result."""
    if main.plan.symbols:
        return 0  # it is all in the workspace
    copied = (slot for slot in main.plan.slots if slot.role not in (Role.WEIGHT, Role.STATE))
    return main.plan.arena_bytes + sum(slot.nbytes for slot in copied)


class Program:
    """`prepare` makes the further arguments of `main` from the weights.

    `static` has the indices of the arguments whose addresses should not change: weights and a model's own state.
    `guard_library` is built from `weight_guard.SOURCE`. Unless it `samples_weights`, the plan does that itself.
    The programs for the ranges of one graph should be given the same `workspace` before their first calls.
    `library_free` is `main` with our own kernels for its library calls, to launch sizes that have no CUDA graph.
    """

    def __init__(
        self,
        main: Executable,
        prepare: Executable | None,
        static: Collection[int],
        guard_library: Path | None,
        *,
        cuda_graphs: bool,
        samples_weights: bool,
        strict: bool,
        keeps_arena: bool = True,
        library_free: Executable | None = None,
    ) -> None:
        self.main, self.prepare, self.library_free, self.workspace = main, prepare, library_free, Workspace()
        self._keeps_arena, self._guard_library, self._refuse = keeps_arena, guard_library, _CaptureFailure(strict)
        self._gpu = main.device.index if main.device.type == "cuda" else None
        self._captures = cuda_graphs and _replay_pays(main)
        self._is_tiny = _is_short(main) and len(main.plan.instructions) <= _CHEAPER_THAN_A_MISS
        self._untried = {n for n, call in main.plan.calls().items() if call.capturable and self._captures}
        self._untried -= collectives_of(main.plan).keys()  # a probe would run one a second time
        self._static = sorted(n for n in static if main.plan.slots[n].role in (Role.WEIGHT, Role.STATE))
        folded = {slot for section in prepare.sections for slot in section.given} if prepare else set()
        self._folded = [n for n in self._static if n in folded]
        self._sampled = [n for n in self._folded if samples_weights and main.plan.slots[n].layout]
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        affordable = _BINDING_BYTES // max(1, _replay_bytes(main) if self._captures else 0)
        self._max_bindings = min(max(affordable, _FEW_BINDINGS), _MANY_BINDINGS)
        self._lock = threading.RLock()
        if self._folded:
            frozen.weight_caches.add(self)
            frozen.follow_optimizers()

    @property
    def replays(self) -> list[Any]:
        """The replays that hold a CUDA graph."""
        return [each.replay for each in tuple(self._bindings.values()) if each.replay and each.replay.graphs]

    @property
    def capture_refusal(self) -> str:
        return self._refuse.reason

    def __call__(self, args: Sequence[Any], sizes: tuple[int, ...] = ()) -> list[Any]:
        """`sizes` has a value for each of the plan's symbols."""
        captured_by_user, stream = False, 0
        if self._gpu is not None:
            if torch_internals.current_device() != self._gpu:
                with torch.cuda.device(self._gpu):
                    return self(args, sizes)
            stream = torch_internals.raw_stream(self._gpu)
            captured_by_user = torch_internals.is_capturing(stream)
        if captured_by_user or not (self._captures or self.prepare):
            # The user's graph may outlive anything kept here, so it prepares the weights itself.
            main = self.main.at(sizes) if sizes else self.main
            return main([*args, *self.prepare(args)] if self.prepare else args)
        for binding in tuple(self._bindings.values()):
            if binding.guard.holds(args):
                break
        else:
            binding = self._bind(args)
        if binding.replay is None:
            self._await_weights(binding)
            binding.calls += 1
            if self._untried:
                return self._try_calls([*args, *binding.prepared], sizes)
            # Capturing on the second call spares those whose weights move or change all the time.
            if not self._captures or (binding.calls < 2 and not sizes) or not self._start_replay(binding):
                return self.main.at(sizes)([*args, *binding.prepared])
        replay: Any = binding.replay
        if self._is_tiny and replay.overflowed:
            self._stop_replaying()
        return replay(args, sizes, stream)

    def _stop_replaying(self) -> None:
        with self._lock:
            self._captures = False
            self._bindings.clear()

    def forget_weights(self, storages: Collection[int] | None = None) -> None:
        with self._lock:
            for key, binding in tuple(self._bindings.items()):
                if storages is None or not binding.sources.isdisjoint(storages):
                    self._bindings.pop(key, None)
                    forget_groups()

    def _bind(self, args: Sequence[Any]) -> _Binding:
        guard = WeightGuard(args, self._static, self._folded, self._guard_library, self._sampled)
        key, program = tuple(guard.addresses), weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := program()) is not None:
                alive._bindings.pop(key, None)

        with self._lock:
            self._bindings.pop(key, None)
            if self._captures and len(self._bindings) >= _FEW_BINDINGS and _is_short(self.main):
                self._stop_replaying()  # finding the binding would cost more than the launches
            while len(self._bindings) >= self._max_bindings:
                self._bindings.pop(next(iter(self._bindings)), None)
            prepared = self.prepare(args) if self.prepare else []
            given = {args[n].untyped_storage().data_ptr() for n in self._sampled}
            prepared = [shared(each, given) for each in prepared] if self._sampled else prepared
            binding = _Binding(guard, prepared, frozenset(torch_internals.storage_id(args[n]) for n in self._folded))
            if binding.prepared and self._gpu is not None:
                binding.ready = torch.cuda.current_stream().record_event()
            # Other weights may later be allocated at the same addresses.
            binding.finalizers = [weakref.ref(args[n].untyped_storage(), forget) for n in self._static]
            is_gathered = binding.sources and not binding.sources.isdisjoint(fsdp.gathered_storages())
            # Otherwise a change could not be seen.
            if not is_gathered and all(torch_internals.counts_writes(args[n]) for n in self._folded):
                self._bindings[key] = binding
        return binding

    def _await_weights(self, binding: _Binding) -> None:
        if (ready := binding.ready) is not None:
            if ready.query():
                binding.ready = None
            else:
                ready.wait()

    def _try_calls(self, args: list[Any], sizes: tuple[int, ...]) -> list[Any]:
        """A plain run, after which the calls that a CUDA graph cannot hold stand between the graphs."""
        with self._lock:
            main, refused = self.main.at(sizes), self._untried
            frame = main.new_frame(args, main.new_arena())
            if torch_internals.allocator_serves_captures():
                frame.after_call = probe = Probe(main.device.index, self._untried)
                refused = probe.refused
            results = main.run_all(frame)
            if refused:
                plan = main.plan.never_capturing({*refused, *collectives_of(main.plan)})
                self.main = Executable(plan, main.kernels, main.transform)
                self._captures = _replay_pays(self.main)
            self._untried = set()
            return results

    def _start_replay(self, binding: _Binding) -> bool:
        with self._lock:
            plan, prepared = self.main.plan, binding.prepared
            static = {*self._static, *range(plan.arguments - len(prepared), plan.arguments), *dict(plan.constants)}
            workspace = self.workspace if plan.symbols else Workspace(grows=False)
            try:
                binding.replay = binding.replay or Replay(
                    self.main,
                    self.library_free,
                    static,
                    prepared,
                    self._refuse,
                    workspace,
                    keeps_arena=self._keeps_arena,
                )
            except torch.OutOfMemoryError as error:
                self._captures = False
                self._refuse(error)
        return binding.replay is not None
