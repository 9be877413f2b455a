"""Every family of kernels. Among those of equal priority, the one listed first goes first."""

from . import cpu_sort, library, sort
from .apart import apart_family
from .attention import hopper_attention, split_attention, unfused, warp_attention
from .detection import roi_align, suppression
from .gemm import (
    ampere,
    cpu_gemm,
    hopper,
    hopper_deform,
    hopper_exact,
    hopper_padded,
    hopper_statistics,
    hopper_volume,
    hopper_weight_gradient,
    hopper_window,
    large,
    large_sequels,
    mma,
    packed,
    stem,
    vendor_quantized,
)
from .loops import bags, cpu_siblings, depthwise, direct, gpu_bundle, gpu_rows, gpu_sweep, scan, staged
from .searched import schedules
from .streaming import family as streaming

LOOP_FAMILIES = direct.LOOP_FAMILIES
_FOR_ONE_STEP = (
    *map(staged.unless_too_long, LOOP_FAMILIES),
    staged.FAMILY,
    scan.FAMILY,
    bags.FAMILY,
    sort.FAMILY,
    suppression.FAMILY,
    roi_align.FAMILY,
    split_attention.FAMILY,
    hopper_attention.FAMILY,
    warp_attention.FAMILY,
    stem.FAMILY,
    direct.FAMILY,
    streaming.FAMILY,
    large.FAMILY,
    hopper.FAMILY,
    hopper_deform.FAMILY,
    hopper_volume.FAMILY,
    hopper_weight_gradient.FAMILY,
    mma.FAMILY,
    ampere.FAMILY,
    hopper_padded.FAMILY,
    hopper_exact.FAMILY,
    packed.FAMILY,
    library.FAMILY,
    vendor_quantized.FAMILY,
    *cpu_gemm.FAMILIES,
    cpu_sort.FAMILY,
)
ALL_FAMILIES = (
    *_FOR_ONE_STEP,
    depthwise.FAMILY,
    hopper_window.FAMILY,
    hopper_statistics.FAMILY,
    large_sequels.FAMILY,
    gpu_rows.FAMILY,
    gpu_sweep.FAMILY,
    cpu_siblings.FAMILY,
    gpu_bundle.FAMILY,
    apart_family(_FOR_ONE_STEP),
    streaming.unfused_family([library.FAMILY, direct.FAMILY, hopper.FAMILY]),
    *unfused.unfused_families([*cpu_gemm.FAMILIES, mma.FAMILY, direct.FAMILY]),
    schedules.FAMILY,
)
