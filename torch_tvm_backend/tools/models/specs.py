"""What a MODEL argument names, and the request that goes with it."""

import re
from dataclasses import dataclass
from pathlib import Path

from torch_tvm_backend.input_errors import InputError, suggest
from torch_tvm_backend.tools.models.parsing import InputSpec
from torch_tvm_backend.tools.models.workloads import ALL_WORKLOADS

SPEC_FORMS = (
    "a workload's name, torchvision:NAME, timm:NAME, hf:NAME, file.py:factory, package.module:factory or model.pt2"
)


@dataclass(frozen=True)
class ModelRequest:
    """A model and the ways in which its inputs differ from its own defaults."""

    spec: str
    inputs: tuple[InputSpec, ...] = ()
    dtype: str | None = None
    device: str | None = None
    batch: int | None = None
    train: bool = False
    pretrained: bool = False

    @property
    def has_ranges(self) -> bool:
        return any(len(sizes) > 1 for each in self.inputs for sizes in each.axes)

    @property
    def name(self) -> str:
        batch = f"batch {self.batch}" if self.batch else ""
        inputs = "+".join(map(str, self.inputs))
        return " ".join(filter(None, (self.spec, inputs, self.dtype, batch, "training" if self.train else "")))


def split_spec(spec: str) -> tuple[str, str]:
    """Return a spec's source (workload, torchvision, timm, hf, factory or export) and the name within it."""
    if spec in ALL_WORKLOADS:
        return "workload", spec
    library, _, name = spec.partition(":")
    if library in ("torchvision", "timm", "hf") and name:
        return library, name
    if spec.endswith((".pt2", ".pt", ".pth", ".ts", ".torchscript", ".onnx")):
        _require_file(spec)
        return "export", spec
    if spec.endswith(".py"):
        raise InputError(f"{spec!r} names no function; write {spec}:FUNCTION")
    path = spec.rpartition(":")[0]
    if path.endswith(".py"):
        _require_file(path)
        return "factory", spec
    if re.fullmatch(r"[^\W\d]\w*(\.\w+)+:\w+", spec):
        return "factory", spec
    raise InputError(f"unknown model {spec!r}; {suggest(spec, ALL_WORKLOADS, f'use {SPEC_FORMS}')}")


def _require_file(path: str) -> None:
    if not Path(path).is_file():
        raise InputError(f"there is no file {path!r}; give a path that is absolute or starts from {Path.cwd()}")
