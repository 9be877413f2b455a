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


def _allocate(builder: Any, operand: Operand) -> Any:
    storage = builder.emit(vm.alloc_storage(relax.ShapeExpr([operand.nbytes]), 0, "uint8"))
    return builder.emit(vm.alloc_tensor(storage, 0, relax.ShapeExpr(operand.shape), operand.dtype), operand.name)


def _call_native(builder: Any, name: str, *arguments: Any) -> None:
    values = [tvm.tirx.const(each, "int64") if isinstance(each, int) else each for each in arguments]
    builder.emit(relax.op.call_builtin_with_ctx(relax_form.PREFIX + name, values, ty_args=[relax.AnyType()]))


def _define_typed(builder: Any, function: Function, number: int, launches: Sequence[Any]) -> None:
    with builder.function(function.name, inputs := list(map(_variable, function.inputs)), pure=False):
        outputs = [_allocate(builder, each) for each in function.outputs]
        _call_native(builder, "run", number, *launches, *inputs, *outputs)
        builder.emit_func_output(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
    with builder.function(f"{function.name}_into", operands := list(map(_variable, function.operands)), pure=False):
        _call_native(builder, "run", number, *launches, *operands)
        builder.emit_func_output(relax.Tuple([]))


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
        _define_typed(builder, function, number, [defined[in_order.name], defined[recorded.name]])
        slots.append(in_order.slots)
    with builder.function("reset", [], pure=False):
        _call_native(builder, "reset", _allocate(builder, Operand("on_device", "uint8", (1,), False, False)))
        builder.emit_func_output(relax.Tuple([]))
    for name, into_model in (("_read_state", 0), ("_write_state", 1)):
        with builder.function(name, [state := relax.Var("state", relax.AnyType())], pure=False):
            _call_native(builder, "copy_state", state, into_model)
            builder.emit_func_output(relax.Tuple([]))
    with builder.function("manifest", []):
        builder.emit_func_output(tvm.ir.StringImm(manifest))
    return builder.get(), slots
