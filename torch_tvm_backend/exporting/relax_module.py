"""The Relax functions of an exported module.

The public ones take typed tensors, and hand them to `native/module.c`. That calls back the functions which launch the
kernels on plain addresses, at each call or once for a CUDA graph.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relax
from tvm.relax.op import vm

from ..plan import relax_form
from ..plan.sections import sections_of
from .functions import Function, Operand


def _is_fixed(operand: Operand) -> bool:
    return all(isinstance(axis, int) for axis in operand.shape)


def _variable(operand: Operand) -> Any:
    shape = {"shape": operand.shape} if _is_fixed(operand) else {"ndim": len(operand.shape)}
    return relax.Var(operand.name, relax.TensorType(dtype=operand.dtype, **shape))


def _call_native(builder: Any, name: str, *arguments: Any, gives: Any = None) -> Any:
    values = [tvm.tirx.const(each, "int64") if isinstance(each, int) else each for each in arguments]
    kinds = [gives or relax.AnyType()]
    return builder.emit(relax.op.call_builtin_with_ctx(relax_form.PREFIX + name, values, ty_args=kinds))


def _allocate(builder: Any, operand: Operand, shape: Any = None) -> Any:
    """`shape` is a variable, which only an operand that varies needs."""
    if _is_fixed(operand):
        fixed: Any = operand.shape
        shape, nbytes = relax.ShapeExpr(fixed), relax.ShapeExpr([math.prod(fixed) * operand.itemsize])
    else:
        nbytes = _call_native(builder, "storage_shape", shape, operand.itemsize, gives=relax.ShapeType(ndim=1))
    storage = builder.emit(vm.alloc_storage(nbytes, 0, "uint8"))
    return builder.emit(vm.alloc_tensor(storage, 0, shape, operand.dtype), operand.name)


def _define_typed(builder: Any, function: Function, number: int, launches: Sequence[Any]) -> Any:
    """Gives the function that takes its outputs as arguments."""

    def output_shapes(inputs: Sequence[Any]) -> Any:
        kinds = relax.TupleType([relax.ShapeType(ndim=len(each.shape)) for each in function.outputs])
        return _call_native(builder, "shapes", number, *inputs, gives=kinds)

    with builder.function(function.name, inputs := list(map(_variable, function.inputs)), pure=False):
        shapes = output_shapes(inputs) if function.varies else None
        outputs = [
            _allocate(builder, each, None if shapes is None else builder.emit(relax.TupleGetItem(shapes, n)))
            for n, each in enumerate(function.outputs)
        ]
        _call_native(builder, "run", number, *inputs, *outputs, *launches)
        builder.emit_func_output(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
    with builder.function(f"{function.name}_into", operands := list(map(_variable, function.operands)), pure=False):
        _call_native(builder, "run", number, *operands, *launches)
        into = builder.emit_func_output(relax.Tuple([]))
    if function.varies:
        with builder.function(f"{function.name}_shapes", inputs := list(map(_variable, function.inputs)), pure=False):
            builder.emit_func_output(output_shapes(inputs))
    return into


def emit(
    functions: Sequence[Function], manifest: str, transform: Callable[[Any], Any] | None, sample_bytes: int
) -> tuple[Any, list[list[int]]]:
    """The module, and for each variant the slots whose addresses its launches take. `transform` is the user's.

    `sample_bytes` is the memory that the samples' tensors take, or 0 if there are none.
    """
    builder, slots, intos = relax.BlockBuilder(), list[list[int]](), []

    def define(name: str, function: Any) -> Any:
        return builder.add_func(builder.normalize(function.with_attr("global_symbol", name)), name)

    for number, function in enumerate(functions):
        launches: list[Any] = []
        for variant in function.variants:
            module, (in_order,), (recorded,) = relax_form.emit(variant.plan, sections_of(variant.plan))
            module = transform(module) if transform else module
            names = dict.fromkeys((in_order.name, recorded.name))
            defined = {
                name: define(f"{name.replace('main', '_launches')}_{len(slots)}", module[name]) for name in names
            }
            launches += defined[in_order.name], defined[recorded.name]
            slots.append(in_order.slots)
        intos.append(_define_typed(builder, function, number, launches))
    if sample_bytes:
        with builder.function("check", [], pure=False):
            scratch = _allocate(builder, Operand("scratch", "uint8", (sample_bytes,), False, False))
            builder.emit_func_output(_call_native(builder, "check", scratch, *intos))
    with builder.function("reset", [], pure=False):
        _call_native(builder, "reset", _allocate(builder, Operand("on_device", "uint8", (1,), False, False)))
        builder.emit_func_output(relax.Tuple([]))
    for name, into_model in (("get_state_into", 0), ("set_state", 1)):
        with builder.function(name, given := [relax.Var(n, relax.AnyType()) for n in ("name", "tensor")], pure=False):
            _call_native(builder, "copy_state", *given, into_model)
            builder.emit_func_output(relax.Tuple([]))
    with builder.function("manifest", []):
        builder.emit_func_output(tvm.ir.StringImm(manifest))
    return builder.get(), slots
