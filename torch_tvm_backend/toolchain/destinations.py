"""The machine that an exported file is for, as `export`'s `target` names it."""

from __future__ import annotations

import platform
import re
import shutil
from dataclasses import dataclass, replace

import torch

from ..errors import ToolchainError
from ..input_errors import InputError
from ..ir.target import Target
from .machine import GPUS, target_for
from .x86 import X86_LEVELS

_LEVELS = {name: vector_bytes for vector_bytes, (name, _) in X86_LEVELS.items()}
_GPU = re.compile(r"sm_(\d+)(?::([1-9]\d{0,2}))?(?:\+(aarch64|x86-64))?")
# The targets with dot products of 8-bit integers, which no level includes, and LLVM's name for those.
_DOT_PRODUCTS = {"x86-64-v3+vnni": "avxvnni", "x86-64-v4+vnni": "avx512vnni", "aarch64+dotprod": "dotprod"}
_CPU_CORES = 8  # for the heuristics; a loaded model uses all that there are


@dataclass(frozen=True)
class Destination:
    target: Target  # what kernels are chosen for
    machine: str = platform.machine()  # the CPU's kind, also where it drives a GPU
    runs_here: bool = True
    is_named: bool = False  # False for the device that the model is on
    dot_products: str = ""  # the feature, if the target's name asks for it

    def __post_init__(self) -> None:
        """Kernels must not count on dot products that this CPU has, and that the file's level lacks."""
        unasked = {f"+{each}": f"-{each}" for each in _DOT_PRODUCTS.values() if each != self.dot_products}
        features = tuple(sorted(unasked.get(each, each) for each in self.target.features))
        object.__setattr__(self, "target", replace(self.target, features=features))

    @property
    def triple(self) -> str:
        """Empty for this machine's own."""
        return "" if self.machine == platform.machine() else f"{self.machine}-linux-gnu"

    @property
    def has_ptx(self) -> bool:
        """Hopper's wgmma is in no later card."""
        return self.is_named and self.target.is_gpu and self.target.arch != "sm_90"

    def portable(self) -> tuple[Target, tuple[str, ...]]:
        """What the code is built for: any CPU with the same vectors. Also gives the features that it must have."""
        if self.target.is_gpu:
            return replace(self.target, triple=self.triple), ()
        arch, features = X86_LEVELS[self.target.vector_bytes] if self.machine == "x86_64" else ("generic", ())
        asked = (self.dot_products,) if self.dot_products else ()
        flags = tuple(f"+{each}" for each in (*(["neon"] if self.machine == "aarch64" else []), *asked))
        return replace(self.target, arch=arch, features=flags, triple=self.triple), (*features, *asked)

    def cross_compiler(self) -> str | None:
        """None if this machine's own compiler serves."""
        name = f"{self.triple}-gcc"
        if self.triple and shutil.which(name) is None:
            fix = f"On Debian or Ubuntu, run: apt-get install gcc-{self.triple.replace('_', '-')}"
            raise ToolchainError(f"exporting for {self.machine} needs {name}, which is not on the PATH. {fix}")
        return name if self.triple else None

    def stand_in(self) -> Destination | None:
        """This CPU, for which another CPU's kernels can be built too: their vectors are LLVM's, of any width."""
        return None if self.target.is_gpu else Destination(target_for(torch.device("cpu")))


def _cpu(full_name: str) -> Destination:
    name, dots = full_name.partition("+")[0], _DOT_PRODUCTS.get(full_name, "")
    asked = (f"+{dots}",) if dots else ()
    machine, vector_bytes = ("x86_64", _LEVELS[name]) if name in _LEVELS else (name, 16)
    here = target_for(torch.device("cpu"))
    if machine != platform.machine() or vector_bytes > here.vector_bytes or not set(asked) <= set(here.features):
        features = asked if name in _LEVELS else ("+neon", *asked)
        target = Target("cpu", name, name, _CPU_CORES, vector_bytes=vector_bytes, features=features)
        return Destination(target, machine, runs_here=False, is_named=True, dot_products=dots)
    if vector_bytes < here.vector_bytes:  # its races need records of their own
        here = replace(here, name=f"{here.name} as {name}", arch=name, vector_bytes=vector_bytes, features=asked)
    return Destination(here, is_named=True, dot_products=dots)


def parse_destination(name: str) -> Destination:
    if not isinstance(name, str):
        raise TypeError(f"target must be a string such as 'aarch64' or 'sm_75', not {type(name).__name__}")
    if name in (*_LEVELS, "aarch64", *_DOT_PRODUCTS):
        return _cpu(name)
    if not (found := _GPU.fullmatch(name)) or int(found[1]) not in GPUS:
        cpus, gpus = ", ".join([*_LEVELS, "aarch64", *_DOT_PRODUCTS]), ", ".join(f"sm_{each}" for each in GPUS)
        forms = "A GPU may have its count of multiprocessors and its host, as in sm_87:8+aarch64"
        raise InputError(f"there is no target {name!r}. The CPUs are {cpus}, and the GPUs {gpus}. {forms}")
    arch, (cores, shared_memory) = f"sm_{int(found[1])}", GPUS[int(found[1])]
    target = Target("cuda", arch, arch, int(found[2] or cores), shared_memory)
    return Destination(target, (found[3] or platform.machine()).replace("-", "_"), runs_here=False, is_named=True)
