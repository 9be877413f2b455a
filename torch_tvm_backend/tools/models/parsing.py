"""Shapes, dtypes, devices and options, as people type them."""

import re

from torch_tvm_backend.tools.models.errors import InputError

Shape = tuple[int, ...]
OptionValue = bool | int | float | str

_DTYPE_SPELLINGS = {
    "float32": ("fp32", "f32", "float", "single"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float64": ("fp64", "f64", "double"),
}


def _parse_sizes(text: str) -> Shape | None:
    sizes = re.split(r"\s*[x\u00d7*,]\s*|\s+", text.lower().strip("()[], \t"))
    if all(re.fullmatch(r"[0-9]{1,12}", size) and int(size) > 0 for size in sizes):
        return tuple(map(int, sizes))
    return None


def parse_shapes(text: str) -> tuple[Shape, ...]:
    """Parse one shape per input, joined by `+`: `1x3x8x8`, `1,3,8,8` or `(1, 3, 8, 8) + (1, 18, 8, 8)`."""
    shapes = []
    for part in text.split("+"):
        shape = _parse_sizes(part)
        if shape is None:
            raise InputError(f"{text!r} is not a shape; write positive sizes, such as 1x3x224x224")
        shapes.append(shape)
    return tuple(shapes)


def format_shapes(shapes: tuple[Shape, ...]) -> str:
    return "+".join("x".join(map(str, shape)) for shape in shapes)


def parse_batches(text: str) -> tuple[int, ...]:
    batches = _parse_sizes(text)
    if batches is None:
        raise InputError(f"{text!r} is not a list of batch sizes; write positive numbers, such as 1,8,64")
    return batches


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
