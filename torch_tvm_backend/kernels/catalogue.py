"""Every family of kernels. Among those of equal priority, the one listed first goes first."""

from . import library, sort
from .attention import warp_attention
from .gemm import hopper, hopper_deform, mma, stem
from .loops import direct
from .searched import schedules

LOOP_FAMILIES = direct.LOOP_FAMILIES
ALL_FAMILIES = (
    *LOOP_FAMILIES,
    sort.FAMILY,
    warp_attention.FAMILY,
    stem.FAMILY,
    direct.FAMILY,
    hopper.FAMILY,
    hopper_deform.FAMILY,
    mma.FAMILY,
    library.FAMILY,
    schedules.FAMILY,
)
