"""Loads an exported file's code from a private copy.

dlopen answers a name or an inode that it knows with the library that it has, and code that is mapped from a file
crashes once that file is written over. With a copy, nothing that happened or happens to the path matters.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from .file_format import read, weights_beside
from .tvm_runtime import builtin, ffi

_POOLED_ALLOCATOR = 2
_MFD_CLOEXEC = 1
_numbers = itertools.count(1)


class Library:
    """The models that are loaded from one version of a file share this, and with it their weights."""

    def __init__(self, file: BinaryIO) -> None:
        # A debugger opens the library by its name, so the descriptor stays open and the name does not say "self".
        weakref.finalize(self, os.close, descriptor := os.dup(file.fileno()))
        # Descriptors' numbers recur, so a serial number is spelled into the name, in parts that lead nowhere.
        serial = f"{next(_numbers):b}".replace("0", "/").replace("1", "./")
        name = f"{os.path.realpath('/proc/self')}/fd/{serial}{descriptor}"
        self.module = builtin("ffi.Module.load_from_file.so")(name, "so")

    def start_vm(self, device: Any) -> Any:
        vm = self.module["vm_load_executable"]()
        devices = [device] if device.type == "cpu" else [device, ffi.device("cpu", 0)]
        vm["vm_initialization"](
            *(n for each in devices for n in (each.dlpack_device_type(), each.index, _POOLED_ALLOCATOR))
        )
        return vm


def _from_memory(code: bytes, weights: BinaryIO) -> Library:
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"torch-tvm-model", _MFD_CLOEXEC)  # not in every Python
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    with open(descriptor, "wb") as copy:
        copy.write(code)
        copy.flush()
        library = Library(copy)
    name = ctypes.cast(ctypes.create_string_buffer(os.fsencode(weights.name)), ctypes.c_void_p)
    library.module.get_function("torch_tvm.use_weights", query_imports=True)(weights.fileno(), name)
    return library


def _from_folder(file: BinaryIO, weights: BinaryIO, *, on_gpu: bool) -> Library:
    """For files of release 0.1.0, which find their weights by their own real path, and map them."""
    try:
        with tempfile.TemporaryDirectory(prefix="torch-tvm-") as folder:
            copy = Path(folder, Path(file.name).name)
            for source, path in ({weights: weights_beside(copy)} | {file: copy}).items():
                if on_gpu and source is not file:  # they are uploaded at once
                    path.symlink_to(f"/proc/self/fd/{source.fileno()}")
                    continue
                with path.open("wb") as destination:
                    source.seek(0)
                    shutil.copyfileobj(source, destination, 2**20)
            with copy.open("rb") as opened:
                return Library(opened)
    except (OSError, RuntimeError):  # the temporary folder is full, read-only, or may not hold code
        return Library(file)


def _version(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


_libraries: weakref.WeakValueDictionary[object, Library] = weakref.WeakValueDictionary()


def _open_weights(path: Path) -> BinaryIO:
    """Beside the file that a link leads to, else beside the link, as in a cache whose files are named by hash."""
    resolved = weights_beside(path.resolve())
    beside = resolved if resolved.exists() else weights_beside(path)
    try:
        return beside.open("rb")
    except OSError as error:
        raise RuntimeError(f"cannot open the model's weights, {beside}: {error.strerror}") from None


def open_library(path: Path, prepare: Callable[[dict[str, Any]], None]) -> tuple[Library, dict[str, Any]]:
    """Also gives the manifest, which `prepare` sees before any of the file's code runs."""
    with contextlib.ExitStack() as files:
        file = files.enter_context(path.open("rb"))
        code, manifest = read(file)
        prepare(manifest)
        weights = files.enter_context(_open_weights(path)) if manifest["weights"] == "beside" else file
        key = _version(file), _version(weights), hash(code)
        if (library := _libraries.get(key)) is None:
            if "weights_checksum" in manifest:
                library = _from_memory(code, weights)
            else:
                library = _from_folder(file, weights, on_gpu=manifest["device"] == "cuda")
            if json.loads(library.start_vm(ffi.device("cpu", 0))["manifest"]()) != manifest:
                raise ValueError(f"{path} is damaged: its manifest is not that of its code")
            _libraries[key] = library
    return library, manifest
