"""What kernels need to know of the device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    kind: str  # "cuda" or "cpu"
    name: str  # the device model
    arch: str  # "sm_90", or LLVM's name for the processor
    cores: int  # multiprocessors, or threads
    shared_memory: int = 0  # the most bytes that one block may use
    vector_bytes: int = 16
    features: tuple[str, ...] = ()  # a CPU's, in LLVM's notation: "+avx2", "-avx512f"
    limit: int = 0  # an older compute capability, to whose kernels a GPU is held

    @property
    def is_gpu(self) -> bool:
        return self.kind == "cuda"

    @property
    def capability(self) -> int:
        return self.limit or int(self.arch.removeprefix("sm_")) if self.is_gpu else 0
