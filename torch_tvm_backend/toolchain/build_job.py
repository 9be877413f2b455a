"""Building one kernel into a shared library. This runs in build workers too, so it must not import PyTorch."""

from __future__ import annotations

import hashlib
import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..cache.files import write_atomically, write_if_absent
from ..ir.steps import Launch
from ..ir.target import Target
from ..kernels.codegen import nvrtc
from ..kernels.codegen.compile import build_module, device_module, export, host_module
from ..kernels.codegen.scheduled import Scheduled, build_scheduled, cuda_source
from ..launcher import cubins

_CHECKSUM_BYTES = 32


def seal(library: bytes) -> bytes:
    """A checksum follows each library, because loading a damaged one would crash the process."""
    return library + hashlib.sha256(library).digest()


def is_intact(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return len(content) > _CHECKSUM_BYTES and seal(content[:-_CHECKSUM_BYTES]) == content


def publish(path: Path, library: bytes) -> None:
    """An intact library is never replaced. Over NFS, that would kill any process on another host that has mapped it."""
    write_if_absent(path, seal(library))
    if not is_intact(path):
        write_atomically(path, seal(library))


@dataclass(frozen=True)
class BuildJob:
    launch: Launch
    name: str
    target: Target

    def code(self) -> Any:
        return self.launch.generate(self.launch.op, self.launch.config, self.target)

    def module(self) -> Any:
        code = self.code()
        if isinstance(code, Scheduled):
            return build_scheduled(code, self.name, self.target)
        return build_module(code, self.name, self.target)

    def write(self, path: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            draft = Path(folder, "kernel.so")
            export(self.module(), draft)
            publish(path, draft.read_bytes())


@dataclass(frozen=True)
class ObjectJob(BuildJob):
    """A kernel's host code as an object file, to be linked with others. A GPU's device code is not in it."""

    symbol: str

    def write(self, path: Path) -> None:
        code = self.code()
        build = build_scheduled if isinstance(code, Scheduled) else host_module
        build(code, self.name, self.target, self.symbol).write_to_file(str(path))


@dataclass(frozen=True)
class DeviceJob(BuildJob):
    """For a GPU that is not here: a pickle of the kernels, their shared memory, the cubin and the PTX."""

    def write(self, path: Path) -> None:
        if isinstance(code := self.code(), Scheduled):  # its shared memory is within what every card has
            (module,) = build_scheduled(code, self.name, self.target).imports
            source, shared_bytes = cuda_source(module.inspect_source("cuda")), 0
        else:
            module = device_module(code, self.name, self.target)
            source, shared_bytes = module.inspect_source("cuda"), code.shared_bytes
        kernels = cubins.unpack([module])[0]
        path.write_bytes(pickle.dumps((kernels, shared_bytes, *nvrtc.compile_cuda(source, self.target.arch))))
