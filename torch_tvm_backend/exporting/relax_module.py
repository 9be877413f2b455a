"""The Relax functions of an exported module.

The public ones take typed tensors, and hand them to `native/module.c`. That calls back the functions which launch the
kernels on plain addresses, at each call or once for a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relax
from tvm.relax.op import vm

from ..plan import relax_form
from ..plan.sections import sections_of
from .functions import Function, Operand


def _variable(operand: Operand) -> Any:
    return relax.Var(operand.name, relax.TensorType(operand.shape, operand.dtype))


class _Body:
    def __init__(self) -> None:
        self._bindings: list[Any] = []

    def bind(self, value: Any, variable: Any = None) -> Any:
        variable = relax.Var(f"v{len(self._bindings)}", relax.AnyType()) if variable is None else variable
        self._bindings.append(relax.VarBinding(variable, value))
        return variable

    def allocate(self, operand: Operand) -> Any:
        size = relax.ShapeExpr([operand.nbytes])
        storage = self.bind(vm.alloc_storage(size, 0, "uint8"))
        tensor = vm.alloc_tensor(storage, 0, relax.ShapeExpr(operand.shape), operand.dtype)
        return self.bind(tensor, _variable(operand))

    def call_native(self, name: str, *arguments: Any) -> None:
        self.bind(relax.op.call_builtin_with_ctx(relax_form.PREFIX + name, arguments, ty_args=[relax.AnyType()]))

    def function(self, parameters: Sequence[Any], result: Any) -> Any:
        body = relax.SeqExpr([relax.BindingBlock(self._bindings)], result)
        return relax.Function(parameters, body, relax.BlockBuilder().normalize(result).ty, is_pure=False)


def _typed(function: Function, number: int, launches: Sequence[Any], *, allocates: bool) -> Any:
    body, inputs = _Body(), list(map(_variable, function.inputs))
    outputs = list(map(body.allocate if allocates else _variable, function.outputs))
    body.call_native("run", tvm.tirx.const(number, "int64"), *launches, *inputs, *outputs)
    if allocates:
        return body.function(inputs, outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
    return body.function([*inputs, *outputs], relax.Tuple([]))


def _reset() -> Any:
    body = _Body()
    body.call_native("reset", body.allocate(Operand("on_device", "uint8", (1,), False, False)))
    return body.function([], relax.Tuple([]))


def _copy_state(*, into_model: bool) -> Any:
    body, tensor = _Body(), relax.Var("state", relax.AnyType())
    body.call_native("copy_state", tensor, tvm.tirx.const(int(into_model), "int64"))
    return body.function([tensor], relax.Tuple([]))


def emit(
    functions: Sequence[Function], manifest: str, transform: Callable[[Any], Any] | None
) -> tuple[Any, list[list[int]]]:
    """The module, and for each function the slots whose addresses its launches take. `transform` is the user's."""
    builder, slots = relax.BlockBuilder(), []

    def define(name: str, function: Any) -> Any:
        return builder.add_func(builder.normalize(function.with_attr("global_symbol", name)), name)

    for number, function in enumerate(functions):
        module, (in_order,), (recorded,) = relax_form.emit(function.plan, sections_of(function.plan))
        module = transform(module) if transform else module
        names = dict.fromkeys((in_order.name, recorded.name))
        defined = {name: define(f"{name.replace('main', 'launches')}_{number}", module[name]) for name in names}
        launches = defined[in_order.name], defined[recorded.name]
        define(function.name, _typed(function, number, launches, allocates=True))
        define(f"{function.name}_into", _typed(function, number, launches, allocates=False))
        slots.append(in_order.slots)
    define("reset", _reset())
    define("_read_state", _copy_state(into_model=False))
    define("_write_state", _copy_state(into_model=True))
    define("manifest", _Body().function([], tvm.ir.StringImm(manifest)))
    return builder.get(), slots
