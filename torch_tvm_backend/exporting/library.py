"""Links the kernels, the Relax functions and `native/` into one shared library, and writes the weights."""

from __future__ import annotations

import json
import platform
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
from ..toolchain.build_job import BuildJob, ObjectJob
from ..toolchain.builds import KernelStore, ffi_includes, start_pool
from ..toolchain.x86 import X86_LEVELS
from . import relax_module
from .functions import Function
from .storage import PAGE, Storage
from .tables import model_header

_NATIVE = Path(__file__).with_name("native")
_BUILT_HERE = 12  # for no more objects than this, starting the pool takes longer than building them
EMBEDDED_BYTES = 2**30  # larger weights go into a file of their own


def _portable(target: Target) -> tuple[Target, tuple[str, ...]]:
    """Any CPU with the same vectors may run the file. Also gives the features that it must have."""
    if target.is_gpu:
        return target, ()
    arch, features = X86_LEVELS[target.vector_bytes] if platform.machine() == "x86_64" else ("generic", ())
    return replace(target, arch=arch, features=()), features


def _objects(kernels: Mapping[str, BuildJob], target: Target, portable: Target, folder: Path) -> list[str]:
    jobs = {folder / f"{name}.o": ObjectJob(job.launch, name, portable, PREFIX + name) for name, job in kernels.items()}
    pool = start_pool(target) if len(jobs) > _BUILT_HERE else None
    building = {path: pool and pool.submit(job, path) for path, job in jobs.items()}
    for path, future in building.items():
        error = future.result() if future else None
        if error:
            raise ToolchainError(error)
        if error is None:
            jobs[path].write(path)
    return list(map(str, jobs))


def _link(module: Any, objects: list[str], header: str, path: Path) -> None:
    executable = relax.build(module, target="llvm", relax_pipeline=None).mod
    path.with_name("model.h").write_text(header)

    def link_all(output: str, files: list[str], **_: Any) -> None:
        sources = [str(_NATIVE / "module.c"), *objects, *(file for file in files if file.endswith(".o"))]
        link(output, [*sources, "-lm", "-ldl", "-pthread"], "-O1", "-std=gnu11", f"-I{path.parent}", *ffi_includes())

    link_all.get_target_triple = tvm.get_global_func("target.llvm_get_system_triple")  # type: ignore[attr-defined]
    executable.export_library(str(path), fcompile=link_all)


def write_library(
    path: Path,
    functions: Sequence[Function],
    kernels: Mapping[str, BuildJob],
    store: KernelStore,
    storage: Storage,
    target: Target,
    options: Options,
) -> None:
    """Leaves its working files in the folder of `path`."""
    (portable, features), embedded = _portable(target), storage.weights_bytes <= EMBEDDED_BYTES
    manifest = json.dumps(
        {
            "format": file_format.WITH_RANGES if any(each.varies for each in functions) else file_format.FIXED,
            "exporter": f"torch-tvm-backend {__version__}",
            "tvm": tvm.__version__,
            "machine": platform.machine(),
            "device": target.kind,
            "arch": portable.arch,
            "cpu_features": features,
            "tuned_on": target.name,
            "weights": "embedded" if embedded else "beside",
            "weights_checksum": storage.checksum,
            "state": list(storage.states),
            "functions": [function.signature() for function in functions],
        }
    )
    settings = {
        "features": features,
        "ARCH": f"{target.name} ({target.arch})" if target.is_gpu else portable.arch,
        "TVM_RELEASE": tvm.__version__,
        "USES_GRAPHS": int(options.cuda_graphs),
        "WEIGHTS_SUFFIX": "" if embedded else file_format.WEIGHTS_SUFFIX,
        "TRAILER_BYTES": len(file_format.trailer(manifest, b"")) if embedded else 0,
    }
    module, slots = relax_module.emit(functions, manifest, options.pipeline)
    on_gpu, device_code = cubins.unpack(store.device_code(job.launch) for job in kernels.values() if target.is_gpu)
    path.with_name(cubins.FILE_NAME).write_bytes(device_code)
    objects = _objects(kernels, target, portable, path.parent)
    _link(module, objects, model_header(functions, slots, storage, on_gpu, target, settings), path)
    library = path.read_bytes()
    with path.open("ab") as file:
        if embedded:
            file.write(bytes(-len(library) % PAGE))
            storage.write(file)
        else:
            with file_format.weights_beside(path).open("wb") as beside:
                storage.write(beside)
        file.write(file_format.trailer(manifest, library))
