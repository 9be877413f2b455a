"""Shapes, dtypes, devices and options, as people type them."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from torch_tvm_backend.input_errors import InputError

Shape = tuple[int, ...]
Ranges = tuple[tuple[range, ...], ...]  # for each input and axis
OptionValue = bool | int | float | str

_DTYPE_SPELLINGS = {
    "float32": ("fp32", "f32", "float", "single"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float64": ("fp64", "f64", "double"),
}
_RANGE = r"([0-9]{1,12})\.\.([0-9]{1,12})(?:/([0-9]{1,12}))?"
_STAND_IN = 10**12 - 1  # a size that no tensor has
_INTEGER_LIMITS = {"int64": 2**63 - 1, "int32": 2**31, "int16": 2**15, "int8": 2**7, "uint8": 2**8, "bool": 2}


def _parse_sizes(text: str, complaint: str) -> Shape:
    sizes = re.split(r"\s*[x\u00d7*,]\s*|\s+", text.lower().strip("()[], \t"))
    if all(re.fullmatch(r"[0-9]{1,12}", size) and int(size) > 0 for size in sizes):
        return tuple(map(int, sizes))
    raise InputError(complaint)


def parse_shapes(text: str) -> tuple[Shape, ...]:
    """Parse one shape per input, joined by `+`: `1x3x8x8`, `1,3,8,8` or `(1, 3, 8, 8) + (1, 18, 8, 8)`."""
    complaint = f"{text!r} is not a shape; write positive sizes, such as 1x3x224x224"
    return tuple(_parse_sizes(part, complaint) for part in text.split("+"))


def _parse_range(found: re.Match[str]) -> range:
    low, high, step = int(found[1]), int(found[2]), int(found[3] or 1)
    if not 0 < low <= high or not step:
        raise InputError(f"{found[0]!r} is not a range of sizes; write it as 8..512, or with a step as 128..640/16")
    return range(low, high + 1, step)


def split_ranges(text: str) -> tuple[str, Ranges]:
    """For `1..16x8..512`: the text at the top of its ranges, and each input's ranges if there are any."""

    def spans(shape: str) -> tuple[range, ...]:
        given = (_parse_range(found) for found in re.finditer(_RANGE, shape))
        (sizes,) = parse_shapes(re.sub(_RANGE, str(_STAND_IN), shape))
        return tuple(next(given) if size == _STAND_IN else range(size, size + 1) for size in sizes)

    top = re.sub(_RANGE, lambda found: str(_parse_range(found)[-1]), text)
    return top, () if top == text else tuple(spans(part.partition(":")[0]) for part in text.split("+"))


class InputType(NamedTuple):
    dtype: str
    limit: int = 2  # integers are drawn from below it; 0 and 1 suit both masks and token ids


def parse_inputs(text: str) -> tuple[tuple[Shape, ...], tuple[InputType | None, ...]]:
    """Shapes that may each have a dtype, and for integers a limit: `1x128:int64:30522+1x128:bool+1x8`."""
    parts = [part.partition(":") for part in text.split("+")]
    shapes = parse_shapes("+".join(shape for shape, _, _ in parts))
    types = tuple(_parse_input_type(kind) if colon else None for _, colon, kind in parts)
    return shapes, types if any(types) else ()


def _parse_input_type(text: str) -> InputType:
    name, has_limit, limit = (part.strip() for part in text.lower().removeprefix("torch.").partition(":"))
    name = {"long": "int64", "int": "int32"}.get(name, name)
    if name in _INTEGER_LIMITS:
        if has_limit and not (re.fullmatch("[0-9]{1,19}", limit) and 0 < int(limit) <= _INTEGER_LIMITS[name]):
            raise InputError(f"{limit!r} is no limit for {name}; give a whole number from 1 to {_INTEGER_LIMITS[name]}")
        return InputType(name, int(limit or 2))
    try:
        return InputType(parse_dtype(text))
    except InputError:
        raise InputError(f"unknown dtype {text!r}; use fp32, fp16, bf16, fp64, {', '.join(_INTEGER_LIMITS)}") from None


def format_inputs(shapes: Sequence[Sequence[int | range]], types: tuple[InputType | None, ...]) -> str:
    def suffix(kind: InputType | None) -> str:
        return "" if kind is None else f":{kind.dtype}" if kind.limit == 2 else f":{kind.dtype}:{kind.limit}"

    return "+".join(format_shapes((shape,)) + suffix(kind) for shape, kind in zip_longest(shapes, types))


def _format_size(size: int | range) -> str:
    if isinstance(size, int) or len(size) == 1:
        return str(size if isinstance(size, int) else size[0])
    return f"{size[0]}..{size[-1]}{f'/{size.step}' if size.step > 1 else ''}"


def format_shapes(shapes: Sequence[Sequence[int | range]]) -> str:
    return "+".join("x".join(map(_format_size, shape)) for shape in shapes)


def parse_batches(text: str) -> tuple[int, ...]:
    return _parse_sizes(text, f"{text!r} is not a list of batch sizes; write positive numbers, such as 1,8,64")


def parse_dtype(text: str) -> str:
    """Return PyTorch's name for a floating-point dtype."""
    spelling = text.strip().lower().removeprefix("torch.")
    for name, aliases in _DTYPE_SPELLINGS.items():
        if spelling == name or spelling in aliases:
            return name
    raise InputError(f"unknown dtype {text!r}; use fp32, fp16, bf16 or fp64")


def parse_device(text: str) -> str:
    device = text.strip().lower().replace("gpu", "cuda")
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", device):
        raise InputError(f"unknown device {text!r}; use cpu, cuda or cuda:N")
    return device


def parse_options(text: str) -> dict[str, OptionValue]:
    """Parse a backend's options: `freeze=true,tune=off`."""
    options = {}
    for item in text.split(","):
        name, _, value = (part.strip() for part in item.partition("="))
        if not name or not value:
            raise InputError(f"{item!r} is not an option; write NAME=VALUE, such as freeze=true")
        options[name] = _parse_value(value)
    return options


def _parse_value(text: str) -> OptionValue:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"-?[0-9]+", text):
        return int(text)
    if re.fullmatch(r"-?[0-9]*\.[0-9]+", text):
        return float(text)
    return text
