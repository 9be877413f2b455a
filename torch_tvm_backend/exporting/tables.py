"""model.h: what `native/module.c` needs to know of one model."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace
from typing import Any

import tvm_ffi

from ..ir.target import Target
from ..ir.view import round_up
from ..launcher import cubins
from ..toolchain.x86 import feature_test
from .functions import Function, Operand
from .storage import ALIGNMENT, Storage


def _braces(items: Iterable[Any]) -> str:
    return "{" + ", ".join(str(int(item) if isinstance(item, bool) else item) for item in items) + "}"


def _array(kind: str, items: Sequence[Any]) -> str:
    return f"(const {kind}[]){_braces(items)}" if items else "NULL"


def _operand(operand: Operand, staged_at: int) -> str:
    dtype, shape = tvm_ffi.dtype(operand.dtype), operand.shape
    described = json.dumps(operand.name, ensure_ascii=False), _braces((dtype.type_code, dtype.bits, 1)), len(shape)
    return _braces((*described, _array("word", shape), operand.nbytes, staged_at, operand.is_read, operand.is_written))


def _function(function: Function, slots: list[int], target: Target) -> tuple[str, int]:
    """Its entry, and the bytes of arena that it needs."""
    operands, end = [], round_up(function.plan.arena_bytes, ALIGNMENT)
    for operand in function.operands:
        operands.append(_operand(operand, end))
        end += round_up(operand.nbytes, ALIGNMENT) if target.is_gpu else 0
    named = [*range(len(operands)), "WEIGHTS", "STATE"]
    taken = _array("int", [named[slot] for slot in slots])
    return _braces((_array("struct operand", operands), len(operands), taken, len(slots))), end


def _device_code(kernels: Sequence[cubins.Kernel]) -> list[str]:
    entries = (_braces(json.dumps(part) for part in astuple(kernel)) for kernel in kernels)
    included = f'.pushsection .rodata\n.balign {ALIGNMENT}\ncubins: .incbin "{cubins.FILE_NAME}"\n.popsection'
    return [
        f"static const struct kernel kernels[] = {_braces(entries)};",
        f"__asm__({json.dumps(included)});",
        'extern const char cubins[] __attribute__((visibility("hidden")));',
    ]


def model_header(
    functions: Sequence[Function],
    slots: list[list[int]],
    storage: Storage,
    kernels: Sequence[cubins.Kernel],
    target: Target,
    settings: dict[str, Any],
) -> str:
    """`settings` are further macros, and under "features" what the CPU must have."""
    entries, arenas = zip(*(_function(*pair, target) for pair in zip(functions, slots, strict=True)), strict=True)
    macros = {
        "CAPABILITY": replace(target, limit=0).capability,  # cubins are built for the real card
        "MAX_OPERANDS": max(len(function.operands) for function in functions),
        "INSTRUCTIONS": max(len(function.plan.instructions) for function in functions),
        "ARENA_BYTES": max(*arenas, ALIGNMENT),
        "STATE_BYTES": storage.state_bytes,
        "WEIGHTS_BYTES": storage.weights_bytes,
        "WEIGHTS_HEADER_BYTES": len(storage.header()),
        "WEIGHTS_ID": storage.header_start,
        "WEIGHTS_CHECKSUM": storage.checksum,
        **settings,
    }
    features = " ".join(f'F("{feature}", {feature_test(feature)})' for feature in macros.pop("features"))
    states = [
        (each.offset, each.nbytes, "ZEROS" if each.source is None else each.source) for each in storage.states.values()
    ]
    lines = [
        *(f"#define {name} {json.dumps(value)}{'LL' * name.endswith('BYTES')}" for name, value in macros.items()),
        f"#define FOR_EACH_CPU_FEATURE(F) {features}",
        f"static const struct state states[] = {_braces(map(_braces, [*states, (0, 0, 0)]))};",
        f"static const struct function functions[] = {_braces(entries)};",
        *(_device_code(kernels) if target.is_gpu else ()),
    ]
    return "\n".join(lines) + "\n"
