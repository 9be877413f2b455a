"""Links the kernels, the Relax functions and `native/` into one shared library, and writes the weights."""

from __future__ import annotations

import json
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from .. import __version__
from ..errors import ToolchainError
from ..executor import file_format
from ..ir.target import Target
from ..kernels.codegen.compile import link
from ..launcher import cubins
from ..options import Options
from ..plan.relax_form import PREFIX
from ..toolchain.build_job import BuildJob, DeviceJob, ObjectJob
from ..toolchain.build_pool import start_pool
from ..toolchain.builds import KernelStore, ffi_includes
from ..toolchain.destinations import Destination
from . import relax_module
from .functions import Function
from .samples import Sample
from .storage import PAGE, Storage
from .tables import SAMPLES_FILE, DeviceCode, model_header, sample_table, scratch_bytes

_NATIVE = Path(__file__).with_name("native")
_BUILT_HERE = 12  # for no more objects than this, starting the pool takes longer than building them
EMBEDDED_BYTES = 2**30  # larger weights go into a file of their own


def _build(jobs: Mapping[Path, BuildJob], target: Target) -> None:
    pool = start_pool(target.kind) if len(jobs) > _BUILT_HERE else None
    building = {path: pool and pool.submit(job, path) for path, job in jobs.items()}
    for path, future in building.items():
        error = future.result() if future else None
        if error:
            raise ToolchainError(error)
        if error is None:
            jobs[path].write(path)


def _device_code(kernels: Mapping[str, BuildJob], store: KernelStore, to: Destination, folder: Path) -> DeviceCode:
    if not to.target.is_gpu:
        return DeviceCode()
    if to.runs_here:
        return DeviceCode(*cubins.unpack(store.device_code(job.launch) for job in kernels.values()))
    jobs = {folder / f"{name}.device": DeviceJob(job.launch, name, to.target) for name, job in kernels.items()}
    _build(jobs, to.target)
    listed, images, ptx_at, most_shared = [], bytearray(), [], 0
    for own, shared_bytes, cubin, ptx in (pickle.loads(path.read_bytes()) for path in jobs):
        listed += [replace(kernel, cubin_at=len(images)) for kernel in own]
        images += cubins.padded(cubin)
        if to.has_ptx:
            ptx_at += [len(images)] * len(own)
            images += cubins.padded(ptx)
        most_shared = max(most_shared, shared_bytes)
    return DeviceCode(listed, bytes(images), ptx_at, most_shared)


def _link(module: Any, objects: list[str], header: str, path: Path, to: Destination) -> None:
    host = {"kind": "llvm", "mtriple": to.triple} if to.triple else "llvm"
    executable = relax.build(module, target=tvm.target.Target(host), relax_pipeline=None).mod
    path.with_name("model.h").write_text(header)

    def link_all(output: str, files: list[str], **_: Any) -> None:
        sources = [str(_NATIVE / "module.c"), *objects, *(file for file in files if file.endswith(".o"))]
        flags = "-O1", "-std=gnu11", f"-I{path.parent}", *ffi_includes()
        link(output, [*sources, "-lm", "-ldl", "-pthread"], *flags, compiler=to.cross_compiler())

    triple = to.triple or tvm.get_global_func("target.llvm_get_system_triple")()
    link_all.get_target_triple = lambda: triple  # type: ignore[attr-defined]
    executable.export_library(str(path), fcompile=link_all)


def _format(function: Function) -> int:
    if function.method != "main" or any(each.padded for each in function.outputs):
        return file_format.EXTENDED
    return file_format.WITH_RANGES if function.varies else file_format.FIXED


def write_library(
    path: Path,
    functions: Sequence[Function],
    kernels: Mapping[str, BuildJob],
    store: KernelStore,
    storage: Storage,
    samples: Sequence[Sample],
    options: Options,
    to: Destination,
) -> None:
    """Leaves its working files in the folder of `path`."""
    target, (portable, features), embedded = to.target, to.portable(), storage.weights_bytes <= EMBEDDED_BYTES
    named = {"ptx": to.has_ptx, "samples": len(samples), "ran_at_export": to.runs_here} if samples else {}
    manifest = json.dumps(
        {
            "format": max(map(_format, functions)),
            "exporter": f"torch-tvm-backend {__version__}",
            "tvm": tvm.__version__,
            "machine": to.machine,
            "device": target.kind,
            "arch": portable.arch,
            "cpu_features": features,
            "tuned_on": target.name if to.runs_here else None,
            **named,
            "weights": "embedded" if embedded else "beside",
            "weights_checksum": storage.checksum,
            "state": [each.name for each in storage.states.values()],
            "state_tensors": [each.entry() for each in storage.states.values()],
            "functions": [function.signature() for function in functions],
        }
    )
    settings = {
        "features": features,
        "ARCH": f"{target.name} ({target.arch})" if target.is_gpu and to.runs_here else portable.arch,
        "TVM_RELEASE": tvm.__version__,
        "USES_GRAPHS": int(options.cuda_graphs),
        "WEIGHTS_SUFFIX": "" if embedded else file_format.WEIGHTS_SUFFIX,
        "TRAILER_BYTES": len(file_format.trailer(manifest, b"")) if embedded else 0,
    }
    module, slots = relax_module.emit(functions, manifest, options.pipeline, scratch_bytes(samples) if samples else 0)
    device_code = _device_code(kernels, store, to, path.parent)
    table, sample_data = sample_table(samples) if samples else ("", b"")
    path.with_name(cubins.FILE_NAME).write_bytes(device_code.images)
    path.with_name(SAMPLES_FILE).write_bytes(sample_data)
    jobs = {path.with_name(f"{n}.o"): ObjectJob(job.launch, n, portable, PREFIX + n) for n, job in kernels.items()}
    _build(jobs, target)
    header = model_header(functions, slots, storage, device_code, target, settings) + table
    _link(module, list(map(str, jobs)), header, path, to)
    library = path.read_bytes()
    with path.open("ab") as file:
        if embedded:
            file.write(bytes(-len(library) % PAGE))
            storage.write(file)
        else:
            with file_format.weights_beside(path).open("wb") as beside:
                storage.write(beside)
        file.write(file_format.trailer(manifest, library))
