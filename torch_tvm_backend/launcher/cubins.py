"""Device code, and what `launches.h` needs to know to launch each kernel."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import tvm_ffi

from ..errors import ToolchainError

T = TypeVar("T")
FILE_NAME, ALIGNMENT = "cubins.bin", 256
_FLOAT32 = bytes([2, 32, 1, 0])  # as a DLDataType
_TENSOR_MAP = 1  # as an ArgExtraTags
_STARTS_EARLY = "tirx.use_programtic_dependent_launch"
_SIZES = [f"{kind}.{axis}" for kind in ("blockIdx", "threadIdx") for axis in "xyz"]
_SIZES += ["tirx.use_dyn_shared_memory", *(f"clusterCtaIdx.{axis}" for axis in "xyz")]


@dataclass(frozen=True)
class Kernel:
    """`struct kernel` in `ffi.h`."""

    name: str
    cubin_at: int
    parameters: str
    sizes: str
    starts_early: bool


class _Reader(io.BytesIO):
    """Of TVM's serialization, which is the only form in which a CUDA module shows its cubin and its signatures."""

    def number(self, size: int = 8) -> int:
        return int.from_bytes(self.read(size), "little")

    def blob(self) -> bytes:
        return self.read(self.number())

    def text(self) -> str:
        return self.blob().decode()

    def array(self, item: Callable[[], T]) -> list[T]:
        return [item() for _ in range(self.number())]


def _kernel(reader: _Reader, cubin_at: int) -> Kernel:
    _, name = reader.text(), reader.text()
    dtypes, tags = reader.array(lambda: reader.read(4)), reader.array(reader.text)
    maps = {place for place, kind in enumerate(reader.array(lambda: reader.number(4))) if kind == _TENSOR_MAP}
    if unknown := set(tags) - {*_SIZES, _STARTS_EARLY}:
        raise ToolchainError(f"the launcher cannot start {name}, which needs {', '.join(unknown)}")
    parameters = "".join("t" if n in maps else "f" if dtype == _FLOAT32 else "w" for n, dtype in enumerate(dtypes))
    sizes = "".join(str(_SIZES.index(tag)) for tag in tags if tag != _STARTS_EARLY)
    return Kernel(name, cubin_at, parameters, sizes, _STARTS_EARLY in tags)


def padded(image: bytes) -> bytes:
    """With at least one zero, with which PTX must end."""
    return image + bytes(ALIGNMENT - len(image) % ALIGNMENT)


def unpack(modules: Iterable[Any]) -> tuple[list[Kernel], bytes]:
    """The kernels of these CUDA modules, and all their cubins in a row."""
    kernels, cubins = [], bytearray()
    for module in modules:
        packed = _Reader(tvm_ffi.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes())
        packed.number(), packed.array(packed.number), packed.array(packed.number), packed.text()  # size, imports, kind
        reader = _Reader(packed.blob())
        reader.text()  # the code's format
        kernels += [_kernel(reader, len(cubins)) for _ in range(reader.number())]
        cubins += padded(reader.blob())
    if len({kernel.name for kernel in kernels}) < len(kernels):
        raise ToolchainError("two of the model's kernels have the same name")
    return kernels, bytes(cubins)
