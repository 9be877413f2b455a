"""One program's entry in the cache: its plans and their kernels. Loading it skips lowering, the passes and dispatch."""

from __future__ import annotations

from collections.abc import Collection

from ...cache.records import record_key
from ...compiler import Compilation, plain_pytorch, program_of
from ...dispatch.background import switches_held
from ...options import Options
from ...runtime.executable import Executable
from ...runtime.program import Program
from ...toolchain.machine import toolchain
from .archive import Archive


def load_program(archive: Archive, entry: str, weights: Collection[int], options: Options) -> Program | None:
    with plain_pytorch():  # as its constants were made
        if (saved := archive.load(entry)) is None:
            return None
        parts, training = saved
        main, prepare, library_free = (part and Executable(*part) for part in parts)
        return program_of(main, prepare, library_free, weights, archive.kernels, options, training=training)


def save_program(archive: Archive, entry: str, compilation: Compilation) -> None:
    if compilation.had_failures or not switches_held():
        return
    program = compilation.program
    parts = [each and (each.plan, dict(each.kernels)) for each in (program.main, program.prepare, program.library_free)]
    kernels = {name: function for part in parts if part for name, function in part[1].items()}
    tasks = {choice.task for choice in compilation.choices if choice.task}
    keys = sorted({record_key(task.op, task.target.name, toolchain(task.target)) for task in tasks})
    archive.save(entry, (parts, compilation.training), kernels, [f"records/{key}.json" for key in keys])
