"""The Relax virtual machines that run a plan's module."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from ..plan.relax_form import PREFIX

_registry_lock = threading.Lock()


class VmPool:
    """A pool, because one VM cannot run two calls at once."""

    def __init__(self, module: Any, names: list[str], packed: Mapping[str, Callable[..., Any]]) -> None:
        self.module, self._names, self._packed = module, names, packed
        # The bytecode alone. Given the whole executable, a VM would first link its empty C module with a C compiler.
        self._executable = relax.build(module, target="llvm", relax_pipeline=None).mod
        self.idle = [self.create()]

    def create(self) -> dict[str, Callable[..., Any]]:
        """A VM looks its packed functions up once, so they need their global names only while it starts."""
        with _registry_lock:
            try:
                for name, function in self._packed.items():
                    tvm_ffi.register_global_func(PREFIX + name, function, override=True)
                machine = relax.VirtualMachine(self._executable, tvm.cpu())
            finally:
                for name in self._packed:
                    tvm_ffi.remove_global_func(PREFIX + name)
        functions = {name: machine[name] for name in self._names}
        return functions | {"__machine__": machine.__getitem__}  # its functions do not keep it alive
