"""The callable for one graph at fixed shapes. It follows the weights, and decides when to replay a CUDA graph."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..errors import CompileError, warn_once
from ..ir.steps import value_of
from ..ir.view import Buffer
from . import torch_internals
from .executable import Executable
from .replay import Replay
from .watch import Watch

# Models of one class share a compiled graph, and so do the layers of a model that is compiled layer by layer.
_FEW_BINDINGS, _MANY_BINDINGS = 16, 256
_BINDING_BYTES = 2**30  # what the replays of more than a few may hold together
_SMALL_ARENA = 2**24  # bytes; a replay keeps its arena, and a few launches on more than this hide the host's time


@dataclass
class _Binding:
    """What holds for one set of weight tensors."""

    watch: Watch
    prepared: list[Any]
    ready: torch.cuda.Event | None = None  # when the prepared weights were finished, for calls on other streams
    watchers: list[Any] = field(default_factory=list)
    calls: int = 0
    replay: Replay | None = None


def _report_refusal(strict: bool, error: RuntimeError) -> None:
    message = f"torch-tvm-backend could not use a CUDA graph: {str(error).splitlines()[0]}"
    if strict and not torch_internals.is_out_of_memory(error):
        raise CompileError(message) from error
    warn_once("capture", message)


def _replay_bytes(main: Executable) -> int:
    """At most: the arena, and a copy of each input, output and library result."""
    return main.plan.size + sum(value.nbytes for value in main.stored if isinstance(value, Buffer) and not value.static)


class Program:
    """`watch_library` is built from `watch.SOURCE`."""

    def __init__(
        self, main: Executable, prepare: Executable | None, watch_library: Path | None, *, strict: bool
    ) -> None:
        self.main, self.prepare, self._watch_library = main, prepare, watch_library
        self.capture_refusal, self._refuse = "", partial(_report_refusal, strict)
        self._gpu = main.device.index if main.device.type == "cuda" else None
        pays = bool(main.schedule.body) or (main.schedule.replayed and main.plan.size <= _SMALL_ARENA)
        if pays and not torch_internals.allocator_caches():
            self.capture_refusal = "PyTorch's caching allocator is switched off"
        self._captures = pays and not self.capture_refusal
        inputs = (prepare or main).graph.inputs
        baked = {value for step in prepare.graph.steps for value in step.reads()} if prepare else set()
        self._weights = [n for n, operand in enumerate(inputs) if operand is not None and value_of(operand).static]
        self._baked_weights = [n for n in self._weights if value_of(inputs[n]) in baked]  # type: ignore[arg-type]
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        affordable = _BINDING_BYTES // max(1, _replay_bytes(main) if self._captures else 0)
        self._max_bindings = min(max(affordable, _FEW_BINDINGS), _MANY_BINDINGS)
        self._lock = threading.RLock()

    @property
    def replays(self) -> list[Replay]:
        return [binding.replay for binding in tuple(self._bindings.values()) if binding.replay]

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        captured_by_user, stream = False, 0
        if self._gpu is not None:
            if torch_internals.current_device() != self._gpu:
                with torch.cuda.device(self._gpu):
                    return self(args)
            stream = torch_internals.raw_stream(self._gpu)
            captured_by_user = torch_internals.is_capturing(stream)
        if captured_by_user or not (self._captures or self.prepare):
            # The user's graph may outlive anything kept here, so it prepares the weights itself.
            return self.main([*args, *self.prepare(args)] if self.prepare else args)
        for binding in tuple(self._bindings.values()):
            if binding.watch.holds(args):
                break
        else:
            binding = self._bind(args)
        if binding.replay is None:
            self._await_weights(binding)
            binding.calls += 1
            # Capturing on the second call spares those whose weights move or change all the time.
            if not self._captures or binding.calls < 2 or not self._capture(binding, args):
                return self.main([*args, *binding.prepared])
        return binding.replay(args, stream)  # type: ignore[misc]

    def _bind(self, args: Sequence[Any]) -> _Binding:
        watch = Watch(args, self._weights, self._baked_weights, self._watch_library)
        key, program = tuple(watch.addresses), weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := program()) is not None:
                alive._bindings.pop(key, None)

        with self._lock:
            self._bindings.pop(key, None)
            if self._captures and len(self._bindings) >= _FEW_BINDINGS and not self.main.schedule.body:
                self._captures = False  # finding the binding would cost more than the launches
                self._bindings.clear()
            while len(self._bindings) >= self._max_bindings:
                self._bindings.pop(next(iter(self._bindings)), None)
            binding = _Binding(watch, self.prepare(args) if self.prepare else [])
            if binding.prepared and self._gpu is not None:
                binding.ready = torch.cuda.current_stream().record_event()
            # Other weights may later be allocated at the same addresses.
            binding.watchers = [weakref.ref(args[n].untyped_storage(), forget) for n in self._weights]
            self._bindings[key] = binding
        return binding

    def _await_weights(self, binding: _Binding) -> None:
        if (ready := binding.ready) is not None:
            if ready.query():
                binding.ready = None
            else:
                ready.wait()

    def _capture(self, binding: _Binding, args: Sequence[Any]) -> bool:
        with self._lock, torch.inference_mode(False), torch.no_grad():  # its tensors serve calls in either mode
            try:
                binding.replay = binding.replay or Replay(self.main, args, binding.prepared, self._refuse)
            except RuntimeError as error:
                self._captures, self.capture_refusal = False, str(error).splitlines()[0]
                self._refuse(error)
        return binding.replay is not None
