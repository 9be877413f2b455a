"""Built kernels: kept on disk, built in parallel when they are missing, and loaded once."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import tvm_ffi
import tvm_ffi.libinfo

from .. import launcher
from ..cache.files import digest, warn_about_cache
from ..cache.inventory import trim_kernels
from ..compat import threads
from ..errors import ToolchainError, warn_once
from ..ir.canonical import launch_form
from ..ir.steps import Launch, Step
from ..ir.target import Target
from ..kernels.codegen.compile import c_compiler, link
from .build_job import BuildJob, is_intact, publish
from .build_pool import pools, start_pool
from .machine import host_platform, versions

_BUILT_HERE = 2  # for no more kernels than this, starting the pool takes longer than building them


@functools.cache
def source_digest() -> str:
    """A digest of all the source that goes into a kernel's code."""
    package = Path(__file__).parents[1]
    files = sorted(
        path
        for folder in ("ir", "ops", "kernels")
        for path in (package / folder).rglob("*")
        if path.suffix in (".py", ".cuh")
    )
    return digest(*(path.read_text() for path in files))


def _private_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="torch-tvm-")
    owner = os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if owner == os.getpid() else None)
    return Path(folder)


def _trusted_folder(root: Path) -> Path:
    """Kernels are code, so they load only from a folder that no other user can write."""
    folder = root / "kernels"
    try:
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        for path in (folder, root):
            status = path.stat()
            shared = status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and status.st_gid != os.getegid())
            protected = path is root and status.st_mode & stat.S_ISVTX
            if status.st_uid not in (0, os.geteuid()) or (shared and not protected):
                raise PermissionError(0, f"other users can write to {path}")
        if not os.access(folder, os.R_OK | os.X_OK, effective_ids=True):
            raise PermissionError(0, f"this user cannot read {folder}; its owner can run: chmod -R a+rX {root}")
    except OSError as error:
        warn_about_cache(root, f"built kernels are not kept there ({error.strerror})")
        return _private_folder()
    return folder


def ffi_includes() -> list[str]:
    """The flags with which C finds the headers of TVM's FFI."""
    return [f"-I{tvm_ffi.libinfo.find_include_path()}", f"-I{tvm_ffi.libinfo.find_dlpack_include_path()}"]


class KernelStore:
    def __init__(self, root: Path, target: Target) -> None:
        self._root, self._target, self._folder = root, target, _trusted_folder(root)
        self._loaded: dict[str, Callable[..., Any]] = {}
        self._modules: dict[str, tuple[Any, list[Any]]] = {}  # each with its device code
        self._libraries: dict[Path, Path | None] = {}
        self._building: dict[str, Future[str | None]] = {}
        self._lock = threading.RLock()
        self.built = 0  # kernels that this process had to build
        atexit.register(lambda: trim_kernels(root) if self.built else None)

    def job(self, launch: Launch) -> BuildJob:
        form = launch_form(launch)
        target = self._target if self._target.is_gpu else replace(self._target, name="", cores=0)
        built_with = versions(target), host_platform(), source_digest()
        code = digest(launch.name, form.text, sorted(launch.config.items()), target, *built_with)
        return BuildJob(replace(launch, op=form.step, origins=()), f"tvm_{launch.name}_{code[:16]}", self._target)

    def _path(self, name: str) -> Path:
        path = self._folder / f"{name}.so"
        if os.access(self._folder, os.W_OK, effective_ids=True) or not self._folder.exists() or is_intact(path):
            return path
        warn_about_cache(self._root, "it lacks a kernel, and this user cannot write there")
        return self._spare_folder / path.name

    def request(self, steps: Iterable[Step], *, more_to_come: bool = False) -> None:
        """Start building whichever of these kernels are missing."""
        with self._lock:
            jobs = {job.name: job for job in (self.job(step) for step in steps if isinstance(step, Launch))}
            known = self._loaded.keys() | self._building.keys()
            missing = [job for name, job in jobs.items() if name not in known and not is_intact(self._path(name))]
            worthwhile = more_to_come or len(missing) > _BUILT_HERE or self._target.kind in pools
            for job in missing if worthwhile and c_compiler() else ():
                self._building[job.name] = start_pool(self._target.kind).submit(job, self._path(job.name))
                self.built += 1

    def wait(self, steps: Iterable[Step]) -> None:
        """Wait for these kernels' builds. On the CPU wait for all, since builds would disturb a timing."""
        names = (
            [self.job(s).name for s in steps if isinstance(s, Launch)] if self._target.is_gpu else list(self._building)
        )
        if self._target.is_gpu and self._building:
            self.c_library(launcher.SOURCE)  # meanwhile
        for future in filter(None, map(self._building.get, names)):
            future.result()

    def load(self, launch: Launch) -> tuple[str, Callable[..., Any]]:
        job = self.job(launch)
        return job.name, self._function(job)

    def _function(self, job: BuildJob) -> Callable[..., Any]:
        with self._lock:
            if job.name not in self._loaded:
                module = self._module(job)
                self._modules[job.name] = module, (device_code := list(module.imports))
                library = self.c_library(launcher.SOURCE) if self._target.is_gpu and device_code else None
                self._loaded[job.name] = launcher.adopt(module, library) if library else module["main"]
            return self._loaded[job.name]

    def device_code(self, launch: Launch) -> Any:
        """The module that holds a GPU kernel's cubin."""
        return self._modules[self.load(launch)[0]][1][0]

    def _module(self, job: BuildJob) -> Any:
        path = self._path(job.name)
        error = self._building.pop(job.name).result() if job.name in self._building else None
        if error and not error.startswith(("OSError", "PermissionError", "FileNotFoundError")):
            raise ToolchainError(error)
        if not is_intact(path):
            self.built += 1
            if c_compiler() is None:
                warn_once(
                    "cc",
                    "torch-tvm-backend found no C compiler to link with, "
                    "so kernels are built one at a time and are not cached.",
                )
                return job.module()
            path = self._written(path, job.write)
        with contextlib.suppress(OSError):
            os.utime(path)  # the least recently used kernels are the first to go
        module = tvm_ffi.load_module(str(path))
        if not self._target.is_gpu and self._thread_hook is not None:
            threads.share_pytorch_threads(path, self._thread_hook)
        return module

    def _written(self, path: Path, write: Callable[[Path], None]) -> Path:
        try:
            write(path)
        except OSError as error:
            warn_about_cache(self._root, f"it cannot be written ({error.strerror})")
            path = self._spare_folder / path.name
            write(path)
        return path

    @functools.cached_property
    def _spare_folder(self) -> Path:
        return _private_folder()

    @functools.cached_property
    def _thread_hook(self) -> Path | None:
        return self.c_library(threads.SOURCE) if threads.pytorch_uses_openmp() else None

    def c_library(self, source: Path) -> Path | None:
        """One of the runtime's C files, built. None if that would need a compiler, and there is none."""

        def write(path: Path) -> None:
            with tempfile.TemporaryDirectory() as folder:
                link(f"{folder}/built.so", [str(source)], "-O2", *ffi_includes())
                publish(path, Path(folder, "built.so").read_bytes())

        with self._lock:
            if source not in self._libraries:
                texts = [each.read_text() for each in (source, *sorted(source.parent.glob("*.h")))]
                path = self._path(f"tvm_{source.stem}_{digest(*texts, host_platform(), tvm_ffi.__version__)[:16]}")
                built = path if is_intact(path) else self._written(path, write) if c_compiler() else None
                self._libraries[source] = built
            return self._libraries[source]


@functools.cache
def kernel_store(root: Path, target: Target) -> KernelStore:
    return KernelStore(root, target)
