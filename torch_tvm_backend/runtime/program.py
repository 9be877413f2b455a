"""The callable for one graph at fixed shapes. It follows the weights, and decides when to replay a CUDA graph."""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import CompileError, warn_once
from ..ir.steps import value_of
from . import torch_internals
from .executable import Executable
from .replay import Replay

_MAX_BINDINGS = 16  # models of one class share a compiled graph
_address = torch.Tensor.data_ptr


@dataclass
class _Binding:
    """What holds for one set of weight tensors."""

    versions: list[int]
    prepared: list[Any]
    ready: torch.cuda.Event | None = None  # when the prepared weights were finished, for calls on other streams
    watchers: list[Any] = field(default_factory=list)
    calls: int = 0
    replay: Replay | None = None


def _getter(positions: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return operator.itemgetter(*positions) if len(positions) > 1 else lambda args: [args[n] for n in positions]


class Program:
    def __init__(self, main: Executable, prepare: Executable | None, *, strict: bool) -> None:
        self.main, self.prepare, self._strict = main, prepare, strict
        self.capture_refusal = ""
        self._gpu = main.device.index if main.device.type == "cuda" else None
        self._captures = bool(main.schedule.body)
        inputs = (prepare or main).graph.inputs
        static = [n for n, operand in enumerate(inputs) if operand is not None and value_of(operand).static]
        baked = {value for step in prepare.graph.steps for value in step.reads()} if prepare else set()
        self._weights = _getter(static)
        self._baked_weights = _getter([n for n in static if value_of(inputs[n]) in baked])  # type: ignore[arg-type]
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        self._lock = threading.RLock()

    @property
    def is_replaying(self) -> bool:
        return any(binding.replay for binding in self._bindings.values())

    def __call__(self, args: list[Any]) -> list[Any]:
        captured_by_user = False
        if self._gpu is not None:
            if torch_internals.current_device() != self._gpu:
                with torch.cuda.device(self._gpu):
                    return self(args)
            captured_by_user = torch_internals.is_capturing()
        if captured_by_user or not (self._captures or self.prepare):
            # The user's graph may outlive anything kept here, so it prepares the weights itself.
            return self.main([*args, *self.prepare(args)] if self.prepare else args)
        key = tuple(map(_address, self._weights(args)))
        binding, versions = self._bindings.get(key), torch_internals.versions(self._baked_weights(args))
        if binding is None or binding.versions != versions:
            binding = self._bind(key, versions, args)
        if binding.prepared:
            args = args + binding.prepared
        if binding.replay is None:
            self._await_weights(binding)
            binding.calls += 1
            # Capturing on the second call spares those whose weights move or change all the time.
            if not self._captures or binding.calls < 2 or not self._capture(binding, args):
                return self.main(args)
        return binding.replay(args)  # type: ignore[misc]

    def _bind(self, key: tuple[int, ...], versions: list[int], args: list[Any]) -> _Binding:
        with self._lock:
            self._bindings.pop(key, None)
            while len(self._bindings) >= _MAX_BINDINGS:
                self._bindings.pop(next(iter(self._bindings)), None)
            binding = _Binding(versions, self.prepare(args) if self.prepare else [])
            if binding.prepared and self._gpu is not None:
                binding.ready = torch.cuda.current_stream().record_event()
            # Other weights may later be allocated at the same addresses.
            program = weakref.ref(self)

            def forget(_: object) -> None:
                if (alive := program()) is not None:
                    alive._bindings.pop(key, None)

            binding.watchers = [weakref.ref(weight.untyped_storage(), forget) for weight in self._weights(args)]
            self._bindings[key] = binding
        return binding

    def _await_weights(self, binding: _Binding) -> None:
        if (ready := binding.ready) is not None:
            if ready.query():
                binding.ready = None
            else:
                ready.wait()

    def _capture(self, binding: _Binding, args: list[Any]) -> bool:
        with self._lock, torch.inference_mode(False), torch.no_grad():  # its tensors serve calls in either mode
            try:
                binding.replay = binding.replay or Replay(self.main, args)
            except RuntimeError as error:
                self._captures, self.capture_refusal = False, str(error).splitlines()[0]
                message = f"torch-tvm-backend could not use a CUDA graph: {self.capture_refusal}"
                if self._strict and not isinstance(error, torch.OutOfMemoryError):
                    raise CompileError(message) from error
                warn_once("capture", message)
        return binding.replay is not None
