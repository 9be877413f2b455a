"""The Relax form of a schedule, and the virtual machines that run it.

Relax tensors have no strides, so the program passes plain addresses. Kernels are called directly, with a base
address and a byte offset for each buffer. A call into PyTorch is a packed function of the frame, and returns the
addresses of its results.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from ..ir.view import Buffer

_registry_lock = threading.Lock()
_CUDA = int(tvm_ffi.DLDeviceType.kDLCUDA)
PREFIX = "torch_tvm."


@dataclass(frozen=True)
class Instruction:
    function: str
    operands: Sequence[tuple[Buffer | None, int]] | None = None  # None is the arena; without operands, the frame
    results: Sequence[Buffer] = ()


@dataclass
class RelaxProgram:
    packed: dict[str, Callable[..., Any]] = field(default_factory=dict)
    functions: dict[str, Any] = field(default_factory=dict)

    def add(self, name: str, instructions: Sequence[Instruction]) -> list[Buffer]:
        """Define a function of the frame, the arena's address, and the address of each buffer in the result."""
        anything, numbers = relax.AnyType(), itertools.count()
        frame, arena = relax.Var("frame", anything), relax.Var("arena", anything)
        addresses: dict[Buffer | None, Any] = {None: arena}
        given: dict[Buffer, Any] = {}
        bindings = []

        def call(function: str, *arguments: Any) -> Any:
            result = relax.Var(f"v{next(numbers)}", anything)
            bindings.append(
                relax.VarBinding(result, relax.Call(relax.ExternFunc(function), arguments, ret_ty=anything))
            )
            return result

        for instruction in instructions:
            arguments = [frame] if instruction.operands is None else []
            for buffer, offset in instruction.operands or ():
                if buffer is not None and buffer not in addresses:
                    addresses[buffer] = given[buffer] = relax.Var(f"address{len(given)}", anything)
                arguments += [addresses[buffer], tvm.tirx.const(offset, "int64")]
            result = call(PREFIX + instruction.function, *arguments)
            for number, buffer in enumerate(instruction.results):
                alone = len(instruction.results) == 1
                addresses[buffer] = (
                    result if alone else call("vm.builtin.tuple_getitem", result, tvm.tirx.const(number, "int64"))
                )
        body = relax.SeqExpr([relax.BindingBlock(bindings)], arena)
        function = relax.Function([frame, arena, *given.values()], body, anything, is_pure=False)
        self.functions[name] = function.with_attr("global_symbol", name)
        return list(given)

    def module(self) -> Any:
        return relax.transform.Normalize()(tvm.IRModule(self.functions))


class Machines:
    """A pool, because one VM cannot run two calls at once."""

    def __init__(self, program: RelaxProgram, transform: Callable[[Any], Any] | None = None) -> None:
        self._packed, self._names = program.packed, list(program.functions)
        self.module = program.module() if transform is None else transform(program.module())
        # The bytecode alone. Given the whole executable, a VM would first link its empty C module with a C compiler.
        self._executable = relax.build(self.module, target="llvm", relax_pipeline=None).mod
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


def set_stream(device_index: int, stream: int) -> int:
    """Set this thread's stream for TVM kernels, and return the previous one."""
    return tvm_ffi.core._env_set_current_stream(_CUDA, device_index, stream)
