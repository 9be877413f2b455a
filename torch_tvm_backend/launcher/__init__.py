"""The native launcher, which puts a GPU kernel on a stream or into a CUDA graph that is built node by node.

`launches.h` is that launcher, for exported models too. `in_process.c` serves `torch.compile` with it. Without a C
compiler, kernels keep TVM's own launcher, and their graphs are captured.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import tvm_ffi

from . import cubins

SOURCE = Path(__file__).with_name("in_process.c")

_lock = threading.Lock()
_native: dict[str, Any] = {}  # the functions of one copy of the library, which all kernels must share
_device_functions: dict[object, Any] = {}  # kept for ever, since host code holds no reference to the one that it found
_adopted: dict[int, Any] = {}  # the kernels' host functions, by id


def adopt(module: Any, library: Path) -> Callable[..., Any]:
    """A kernel library's host function, which from now on launches through `library`, built from SOURCE.

    Host code looks its device function up among the module's imports and then by global name, once.
    """
    kernels, code = cubins.unpack(module.imports)
    with _lock:
        if not _native:
            loaded, names = tvm_ffi.load_module(str(library)), ("switch_stream", "mark_step", "await_step")
            _native.update({name: loaded[f"torch_tvm.{name}"] for name in (*names, "kernel", "build_graph")})
        for each in kernels:
            if (key := (each, hash(code))) not in _device_functions:
                _device_functions[key] = _native["kernel"](
                    each.name, each.parameters, each.sizes, each.starts_early, code
                )
            tvm_ffi.register_global_func(each.name, _device_functions[key], override=True)
        module.clear_imports()
        main = module["main"]
        _adopted[id(main)] = main
    return main


def has_adopted(kernels: Iterable[Callable[..., Any]]) -> bool:
    return bool(_adopted) and all(id(each) in _adopted for each in kernels)


class Lanes:
    """What `runtime.capture.Branches` is to a capture: the plan's streams, as chains of nodes."""

    def fork(self) -> None:
        pass  # a lane's first node follows nothing

    def switch(self, number: int) -> None:
        _native["switch_stream"](0, number)

    def mark(self, number: int) -> None:
        _native["mark_step"](0, number)

    def wait_for(self, number: int) -> None:
        _native["await_step"](0, number)

    def join(self) -> None:
        pass  # a graph ends when all its nodes have


def build_graph(work: Callable[[Lanes], object], instructions: int) -> int:
    """The CUgraphExec of the adopted kernels that `work` launches, of a plan with so many instructions."""
    return _native["build_graph"](lambda: work(Lanes()) and None, instructions)
