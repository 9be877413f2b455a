"""model.h: what `native/module.c` needs to know of one model."""

from __future__ import annotations

import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import tvm_ffi

from ..axes import Varying
from ..ir.target import Target
from ..ir.view import round_up
from ..launcher import cubins
from ..lowering.builder import dtype_name
from ..lowering.indexing import FAILURES
from ..runtime import formulas
from ..toolchain.x86 import feature_test
from .functions import Function, Operand, Variant
from .samples import Sample
from .storage import ALIGNMENT, State, Storage

MAX_NODES = 18_000  # in the CUDA graphs of all sizes that vary: about 125 MB, as under `torch.compile`
_source = functools.partial(
    formulas.source, spellings={kind: f"{kind}_of({{}}, {{}})" for kind in ("div", "min", "max")}
)


SAMPLES_FILE = "samples.bin"


@dataclass(frozen=True)
class DeviceCode:
    """`images` has the cubins and any PTX in a row."""

    kernels: Sequence[cubins.Kernel] = ()
    images: bytes = b""
    ptx_at: Sequence[int] = ()  # for each kernel
    shared_bytes: int = 0  # what a card needs to run the PTX


def _braces(items: Iterable[Any]) -> str:
    return "{" + ", ".join(str(int(item) if isinstance(item, bool) else item) for item in items) + "}"


def _array(kind: str, items: Sequence[Any]) -> str:
    return f"(const {kind}[]){_braces(items)}" if items else "NULL"


def _axis(axis: int | Varying | None) -> str:
    if isinstance(axis, Varying):
        return _braces((axis.sizes[0], axis.sizes[-1], axis.sizes.step, axis.name))
    return _braces((axis or 0, axis or 0, 1, "FIXED"))


def _name_and_dtype(name: str, dtype: str) -> tuple[str, str]:
    return json.dumps(name, ensure_ascii=False), _braces((tvm_ffi.dtype(dtype).type_code, tvm_ffi.dtype(dtype).bits, 1))


def _operand(operand: Operand) -> str:
    axes = list(map(_axis, operand.shape))
    described = *_name_and_dtype(operand.name, operand.dtype), len(axes)
    return _braces((*described, _array("struct axis", axes), operand.is_read, operand.is_written))


def _state(state: State) -> str:
    layout, source = state.layout, "ZEROS" if state.source is None else state.source
    operand = Operand(state.name, dtype_name(layout.dtype), tuple(layout.shape), True, True)
    strides = _array("word", () if layout.is_contiguous() else layout.stride())
    return _braces((state.offset, state.nbytes, source, _operand(operand), strides))


def _locator(name: str, variant: Variant) -> str:
    """The C of `runtime/formulas.py`'s `locator`, and of the sizes that a call needs."""
    plan, count = variant.plan, len(variant.symbols)
    values = [f"({each.start} + {each.step} * at[{size}]) / {divisor}" for (size, each), divisor in variant.symbols]
    values += (functools.reduce("max_of({}, {})".format, map(_source, ends)) for ends in plan.places)
    point = [f"point[{n}] = {value};" for n, value in enumerate(values)]
    lines = [
        f"static void {name}(const word* at, word* extents, word* numbers) {{",
        f"word point[{len(point) + 1}];",
        *point[:count],
        *(f"if (extents) *extents++ = {_source(extent)};" for shape in variant.output_shapes for extent in shape),
        "if (!numbers) return;",
        *point[count:],
        *(f"*numbers++ = {_source(each)};" for each in (*plan.symbols, *plan.varying_offsets())),
    ]
    return "\n  ".join(lines) + "\n}"


def _staging(function: Function, variant: Variant, target: Target) -> list[int]:
    """Each operand's place in the arena, and then the arena's end."""
    pairs = zip(function.operands, variant.operand_elements, strict=True)
    nbytes = (round_up(each.itemsize * elements, ALIGNMENT) if target.is_gpu else 0 for each, elements in pairs)
    return list(itertools.accumulate(nbytes, initial=round_up(variant.arena_bytes, ALIGNMENT)))


def _number_count(variant: Variant) -> int:
    return len(variant.plan.symbols) + len(variant.plan.varying_offsets())


def _compressed(table: Any) -> tuple[list[Any], Any]:
    """Values of a size that go to the same variants share a row. For each size, its values' offsets into the rest."""
    rows = []
    for axis in range(table.ndim):
        firsts: dict[bytes, tuple[int, int]] = {}
        slices = enumerate(np.moveaxis(table, axis, 0))
        rows.append(np.array([firsts.setdefault(each.tobytes(), (len(firsts), n))[0] for n, each in slices]))
        table = table.take([n for _, n in firsts.values()], axis)
    return [each * math.prod(table.shape[axis + 1 :]) for axis, each in enumerate(rows)], table


def _function(function: Function, slots: Iterator[list[int]], target: Target) -> str:
    named, variants = [*range(len(function.operands)), "WEIGHTS", "STATE"], []
    for number, variant in enumerate(function.variants):
        taken = [named[slot] for slot in next(slots)]
        staged = _array("word", _staging(function, variant, target))
        counts = len(taken), _number_count(variant), len(variant.plan.instructions)
        variants.append(_braces((f"locate_{function.name}_at{number}", staged, _array("int", taken), *counts)))
    rows, table = _compressed(function.table)
    sizes = [_braces((len(each), _array("int", each.tolist()))) for each in rows]
    operands = _array("struct operand", list(map(_operand, function.operands))), len(function.operands)
    choice = _array("struct size", sizes), len(sizes), _array("unsigned char", table.ravel().tolist())
    return _braces((*operands, len(function.inputs), *choice, _array("struct variant", variants)))


def _included(symbol: str, file: str) -> str:
    text = f'.pushsection .rodata\n.balign {ALIGNMENT}\n{symbol}: .incbin "{file}"\n.popsection'
    return f'__asm__({json.dumps(text)});\nextern const char {symbol}[] __attribute__((visibility("hidden")));'


def _device_code(code: DeviceCode) -> list[str]:
    entries = (_braces(json.dumps(part) for part in astuple(kernel)) for kernel in code.kernels)
    return [
        f"static const struct kernel kernels[] = {_braces(entries)};",
        f"static const word* const ptx_at = {_array('word', code.ptx_at)};",
        f"#define SHARED_BYTES {code.shared_bytes}LL",
        _included("cubins", cubins.FILE_NAME),
    ]


def scratch_bytes(samples: Sequence[Sample]) -> int:
    return max(ALIGNMENT, *(each.offsets[-1] for each in samples))


def sample_table(samples: Sequence[Sample]) -> tuple[str, bytes]:
    """More of model.h, and the content of SAMPLES_FILE."""
    data, places, entries = bytearray(), dict[bytes, int](), []

    def place(content: bytes) -> int:
        if content not in places:
            places[content] = len(data)
            data.extend(content + bytes(-len(content) % 8))
        return places[content]

    for sample in samples:
        answers = []
        for each in sample.answers:
            where = "STATE" if each.operand is None else each.operand, each.offset, place(each.probes), each.count
            answers.append(_braces((*_name_and_dtype(each.name, dtype_name(each.dtype)), *where, each.limit)))
        arrays = (
            _array("word", [extent for shape in sample.shapes for extent in shape]),
            _array("word", sample.offsets),
            _array("struct block", [_braces((place(block), len(block))) for block in sample.blocks]),
            _array("struct answer", answers),
        )
        description = json.dumps(sample.description, ensure_ascii=False)
        entries.append(_braces((sample.function, description, *arrays, len(answers), sample.is_one_of_three)))
    lines = [
        f"#define SAMPLE_BYTES {scratch_bytes(samples)}LL",
        f"static const struct sample samples[] = {_braces(entries)};",
        _included("sample_data", SAMPLES_FILE),
    ]
    return "\n".join(lines) + "\n", bytes(data)


def model_header(
    functions: Sequence[Function],
    slots: list[list[int]],
    storage: Storage,
    device_code: DeviceCode,
    target: Target,
    settings: dict[str, Any],
) -> str:
    """`slots` has an entry for each variant. `settings` are further macros, and under "features" what the CPU needs."""
    remaining, variants = iter(slots), [(function, each) for function in functions for each in function.variants]
    entries = [_function(function, remaining, target) for function in functions]
    macros = {
        "CAPABILITY": replace(target, limit=0).capability,  # cubins are built for the real card
        "MAX_OPERANDS": max(len(function.operands) for function in functions),
        "MAX_SIZES": max(function.table.ndim for function in functions),
        "MAX_EXTENTS": max(sum(map(len, each.output_shapes)) for _, each in variants),
        "MAX_NUMBERS": max(_number_count(each) for _, each in variants),
        "MAX_NODES": MAX_NODES,
        "ARENA_BYTES": max(*(_staging(*pair, target)[-1] for pair in variants), ALIGNMENT),
        "STATE_BYTES": storage.state_bytes,
        "WEIGHTS_BYTES": storage.weights_bytes,
        "WEIGHTS_HEADER_BYTES": len(storage.header()),
        "WEIGHTS_ID": storage.header_start,
        "WEIGHTS_CHECKSUM": storage.checksum,
        **settings,
    }
    features = " ".join(f'F("{feature}", {feature_test(feature)})' for feature in macros.pop("features"))
    failures = (_braces(map(json.dumps, (kind.__name__, message))) for message, kind in FAILURES.items())
    lines = [
        *(f"#define {name} {json.dumps(value)}{'LL' * name.endswith('BYTES')}" for name, value in macros.items()),
        f"#define FOR_EACH_CPU_FEATURE(F) {features}",
        f"static const char* const failures[][2] = {_braces(failures)};",
        f"static const struct state states[] = {_braces([*map(_state, storage.states.values()), _braces([0])])};",
        *(_locator(f"locate_{f.name}_at{n}", each) for f in functions for n, each in enumerate(f.variants)),
        f"static const struct function functions[] = {_braces(entries)};",
        *(_device_code(device_code) if target.is_gpu else ()),
    ]
    return "\n".join(lines) + "\n"
