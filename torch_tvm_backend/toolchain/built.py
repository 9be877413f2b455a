"""The kernels that a cache holds already."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..ir.steps import Step
from ..ir.target import Target
from .build_job import BuildJob, is_intact
from .builds import KernelStore


class NotCached(LookupError):
    """Its message names what the cache lacks."""


class BuiltKernels(KernelStore):
    """A store that builds nothing."""

    @property
    def folder(self) -> Path:
        """No other user can write there, so code may be loaded from it."""
        return self._folder

    def request(self, steps: Iterable[Step], *, more_to_come: bool = False) -> None:
        pass

    def named(self, name: str) -> Callable[..., Any]:
        return self._function(SimpleNamespace(name=name))  # type: ignore[arg-type]

    def _module(self, job: BuildJob) -> Any:
        if not is_intact(self._folder / f"{job.name}.so"):
            raise NotCached(f"the kernel {job.name}")
        return super()._module(job)


@functools.cache
def built_kernels(root: Path, target: Target) -> BuiltKernels:
    return BuiltKernels(root, target)
