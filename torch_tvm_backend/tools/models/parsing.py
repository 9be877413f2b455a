"""Shapes, dtypes, devices and options, as people type them."""

import re
from typing import NamedTuple

from torch_tvm_backend.input_errors import InputError

Shape = tuple[int, ...]
OptionValue = bool | int | float | str

_DTYPE_SPELLINGS = {
    "float32": ("fp32", "f32", "float", "single"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float64": ("fp64", "f64", "double"),
}
_SIZE = re.compile(r"([0-9]{1,12})(?:\.\.([0-9]{1,12})(?:/([0-9]{1,12}))?)?")
_INTEGER_LIMITS = {"int64": 2**63 - 1, "int32": 2**31, "int16": 2**15, "int8": 2**7, "uint8": 2**8, "bool": 2}


class InputSpec(NamedTuple):
    """One input of `--shape`."""

    axes: tuple[range, ...]  # the sizes that each may have
    dtype: str | None = None
    limit: int = 2  # integers are drawn from below it; 0 and 1 suit both masks and token ids

    @property
    def largest(self) -> Shape:
        return tuple(sizes[-1] for sizes in self.axes)

    def __str__(self) -> str:
        shape = "x".join(f"{s[0]}..{s[-1]}/{s.step}".removesuffix("/1") if s[1:] else str(s[0]) for s in self.axes)
        return ":".join(filter(None, (shape, self.dtype, "" if self.limit == 2 else str(self.limit))))


def _parse_axes(text: str, complaint: str) -> tuple[range, ...]:
    axes = []
    for size in re.split(r"\s*[x\u00d7*,]\s*|\s+", text.lower().strip("()[], \t")):
        found = _SIZE.fullmatch(size)
        if not found or not (found[2] or int(found[1])):
            raise InputError(complaint)
        low, high, step = int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
        if not 0 < low <= high or not step:
            raise InputError(f"{size!r} is not a range of sizes; write it as 8..512, or with a step as 128..640/16")
        axes.append(range(low, high + 1, step))
    return tuple(axes)


def parse_inputs(text: str) -> tuple[InputSpec, ...]:
    """Shapes joined by `+`, each with any dtype and limit: `(1, 3, 8) + 1..16x8..512:int64:30522 + 1,128:bool`."""
    complaint = f"{text!r} is not a shape; write positive sizes, such as 1x3x224x224"
    parts = (part.partition(":") for part in text.split("+"))
    return tuple(
        InputSpec(_parse_axes(shape, complaint), *_parse_type(kind) if colon else (None, 2))
        for shape, colon, kind in parts
    )


def _parse_type(text: str) -> tuple[str, int]:
    name, has_limit, limit = (part.strip() for part in text.lower().removeprefix("torch.").partition(":"))
    name = {"long": "int64", "int": "int32"}.get(name, name)
    if name not in _INTEGER_LIMITS:
        return parse_dtype(text, f"fp32, fp16, bf16, fp64, {', '.join(_INTEGER_LIMITS)}"), 2
    if has_limit and not (re.fullmatch("[0-9]{1,19}", limit) and 0 < int(limit) <= _INTEGER_LIMITS[name]):
        raise InputError(f"{limit!r} is no limit for {name}; give a whole number from 1 to {_INTEGER_LIMITS[name]}")
    return name, int(limit or 2)


def parse_batches(text: str) -> tuple[int, ...]:
    complaint = f"{text!r} is not a list of batch sizes; write positive numbers, such as 1,8,64"
    if ".." in text:
        raise InputError(complaint)
    return tuple(sizes[0] for sizes in _parse_axes(text, complaint))


def parse_dtype(text: str, known: str = "fp32, fp16, bf16 or fp64") -> str:
    """Return PyTorch's name for a floating-point dtype."""
    spelling = text.strip().lower().removeprefix("torch.")
    for name, aliases in _DTYPE_SPELLINGS.items():
        if spelling == name or spelling in aliases:
            return name
    raise InputError(f"unknown dtype {text!r}; use {known}")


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
