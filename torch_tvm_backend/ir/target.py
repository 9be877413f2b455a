"""What kernels need to know of the device. They ask for a feature, and never for a compute capability."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Feature(Enum):
    """Of a GPU."""

    MMA_FLOAT16 = auto()  # mma.sync on float16
    MMA_BFLOAT16 = auto()
    MMA_TF32 = auto()
    MMA_INT8 = auto()  # in the shape m16n8k32
    MMA_FLOAT8 = auto()
    CP_ASYNC = auto()  # with mbarriers
    TMA = auto()  # bulk copies, with or without a tensor map
    CLUSTERS = auto()  # with distributed shared memory
    DEPENDENT_LAUNCH = auto()  # a kernel may start before the previous one has ended
    WGMMA = auto()
    TCGEN05 = auto()  # we have no kernel for it, and mma.sync reaches only a part of such a card's peak
    CUDNN_ATTENTION = auto()  # PyTorch uses it by default


_TURING = frozenset({Feature.MMA_FLOAT16})
_AMPERE = _TURING | {Feature.MMA_BFLOAT16, Feature.MMA_TF32, Feature.MMA_INT8, Feature.CP_ASYNC}
_ADA = _AMPERE | {Feature.MMA_FLOAT8}
_SINCE_HOPPER = _ADA | {Feature.TMA, Feature.DEPENDENT_LAUNCH, Feature.CUDNN_ATTENTION}
# Each entry holds from its compute capability up to the next one's.
_FEATURES: dict[int, frozenset[Feature]] = {
    0: frozenset(),
    75: _TURING,
    80: _AMPERE,
    89: _ADA,
    90: _SINCE_HOPPER | {Feature.CLUSTERS, Feature.WGMMA},
    100: _SINCE_HOPPER | {Feature.CLUSTERS, Feature.TCGEN05},
    120: _SINCE_HOPPER,  # it has clusters, but their TMA copies compile to calls into the driver
}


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
    triple: str = ""  # of the CPU that runs the host code, if it is of another kind than this one

    @property
    def is_gpu(self) -> bool:
        return self.kind == "cuda"

    @property
    def capability(self) -> int:
        return self.limit or int(self.arch.removeprefix("sm_")) if self.is_gpu else 0

    def has(self, feature: Feature) -> bool:
        return feature in _FEATURES[max(first for first in _FEATURES if first <= self.capability)]
