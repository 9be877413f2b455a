"""A compiled program's source, as files to read."""

from __future__ import annotations

from pathlib import Path

from ...compiler import Compilation
from ...ir.steps import Launch
from ...kernels.codegen import nvrtc
from ...kernels.codegen.code import GpuCode
from ...kernels.codegen.compile import device_function, host_function
from ...kernels.codegen.scheduled import Scheduled, cuda_source
from ...toolchain.build_job import BuildJob
from ...toolchain.builds import KernelStore


def dump_program(compilation: Compilation, kernels: KernelStore, folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    program = compilation.program
    for stem, executable in ((name, program.main), (f"{name}_weights", program.prepare)):
        if executable is not None and executable.relax_module is not None:
            (folder / f"{stem}.relax.txt").write_text(executable.relax_module.script())
    steps = (step for choice in compilation.choices for step in choice.steps if isinstance(step, Launch))
    for job in {job.name: job for job in map(kernels.job, steps)}.values():
        dump_kernel(job, folder)


def dump_kernel(job: BuildJob, folder: Path) -> None:
    code = job.code()
    if isinstance(code, Scheduled):
        functions = [code.function]
    else:
        functions = [host_function(code, job.name, job.target)]
        functions += [device_function(code, job.name, job.target)] if isinstance(code, GpuCode) else []
    (folder / f"{job.name}.tir.txt").write_text("\n\n".join(function.script() for function in functions))
    if job.target.is_gpu:
        generated = job.module().imports[0].inspect_source("cuda")
        source = nvrtc.full_source(cuda_source(generated) if isinstance(code, Scheduled) else generated)
        (folder / f"{job.name}.cu").write_text(source)
