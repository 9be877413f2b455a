"""TVM's internals. Build workers import this, so it must not import PyTorch."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import linecache
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any

import tvm_ffi

_CUDA = int(tvm_ffi.DLDeviceType.kDLCUDA)
_COMPILE_CALLBACK = "tvm_callback_cuda_compile"
_callback_lock = threading.Lock()
_STACK_READERS = ("tvm.script.parser.core.parser", "tvm.tirx.script.parser.entry")


def set_stream(device_index: int, stream: int) -> int:
    """Set this thread's stream for TVM kernels, and return the previous one. `use_raw_stream` costs more."""
    return tvm_ffi.core._env_set_current_stream(_CUDA, device_index, stream)


@contextlib.contextmanager
def compiling_cuda_with(to_cubin: Callable[[str], bytes]) -> Iterator[None]:
    """TVM compiles CUDA source through one global function, whose own version needs a toolkit's headers."""
    with _callback_lock:
        original = tvm_ffi.get_global_func(_COMPILE_CALLBACK)
        tvm_ffi.register_global_func(_COMPILE_CALLBACK, lambda code: bytearray(to_cubin(code)), True)
        try:
            yield
        finally:
            tvm_ffi.register_global_func(_COMPILE_CALLBACK, original, True)


def tune_context(*fields: Any) -> Any:
    """An initialized `TuneContext`. The public constructor imports every tensor intrinsic, even where none is used."""
    from tvm.s_tir.meta_schedule import _ffi_api

    context = _ffi_api.TuneContext(*fields)
    _ffi_api.TuneContextInitialize(context)
    return context


def _outer_frames(frame: FrameType) -> list[inspect.FrameInfo]:
    places = ((each, each.f_code.co_filename, line, each.f_code.co_name) for each, line in traceback.walk_stack(frame))
    return [inspect.FrameInfo(*place, [linecache.getline(*place[1:3])], 0) for place in places]


@functools.cache
def register_tensor_intrinsics() -> None:
    """TVMScript calls `inspect.stack` for each function, which scans all loaded modules for each of importlib's frames:
    a minute in all. So TVMScript's modules, and no others, see an `inspect` that skips the scan meanwhile."""
    quick = {"getouterframes": _outer_frames, "stack": lambda *_: _outer_frames(sys._getframe(1))}
    with contextlib.ExitStack() as undo:
        for names in (vars(importlib.import_module(name)) for name in _STACK_READERS):
            names["inspect"] = SimpleNamespace(**vars(inspect) | quick)
            undo.callback(names.update, inspect=inspect)
        importlib.import_module("tvm.s_tir.tensor_intrin")
