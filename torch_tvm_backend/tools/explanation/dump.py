"""A compiled program's source, as files to read."""

from __future__ import annotations

from pathlib import Path

from ...ir.steps import Launch
from ...kernels.codegen import nvrtc
from ...kernels.codegen.code import GpuCode
from ...kernels.codegen.compile import device_function, host_function
from ...kernels.codegen.scheduled import Scheduled, cuda_source
from ...runtime.program import Program
from ...toolchain.build_job import BuildJob
from ...toolchain.builds import KernelStore


def dump_program(program: Program, kernels: KernelStore, folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for stem, executable in ((name, program.main), (f"{name}_weights", program.prepare)):
        if executable is None or executable.relax_module is None:
            continue
        (folder / f"{stem}.relax.txt").write_text(executable.relax_module.script())
        jobs = (kernels.job(step) for step in executable.schedule.steps if isinstance(step, Launch))
        for job in {job.name: job for job in jobs}.values():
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
