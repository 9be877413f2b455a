"""Every family of kernels. Among those of equal priority, the one listed first goes first."""

from .attention import (
    cpu_attention,
    hopper_attention,
    hopper_float8,
    simt_attention,
    split_attention,
    unfused,
    warp_attention,
)
from .attention.gradient import family as hopper_attention_gradient
from .detection import cpu_suppression, roi_align, suppression
from .gemm import any_template, conv_readers, packed, plain, split_epilogue
from .gemm.cpu import grouped as cpu_grouped
from .gemm.cpu import microkernel, winograd
from .gemm.sm80 import ampere, mma, stem
from .gemm.sm80 import grouped as ampere_grouped
from .gemm.sm90 import (
    conv3d,
    deformable,
    grouped,
    grouped_gradient,
    grouped_widening,
    hopper,
    large,
    padded,
    tf32x3,
    weight_gradient,
)
from .loops import (
    bags,
    chain,
    cpu_loop,
    depthwise,
    direct,
    gpu_bundle,
    gpu_reduce,
    gpu_rows,
    gpu_sweep,
    norm_readers,
    scan,
    simt_conv,
    staged,
    state_update,
    triangular_solve,
)
from .searched import schedules
from .sorting import cpu_sort, gpu_sort, radix, selection, sorted_scatter, top_rows
from .streaming import family as streaming
from .unfused import family_of_parts
from .vendor import attention_training, fallback, library, quantized
from .vendor import grouped as grouped_library

LOOP_FAMILIES = direct.LOOP_FAMILIES
_FOR_ONE_STEP = (
    *map(staged.unless_too_long, LOOP_FAMILIES),
    staged.FAMILY,
    gpu_reduce.CLUSTERED,
    gpu_reduce.TRANSPOSING,
    staged.ROWS_FIRST,
    scan.FAMILY,
    bags.FAMILY,
    triangular_solve.FAMILY,
    gpu_sort.FAMILY,
    top_rows.FAMILY,
    selection.FAMILY,
    radix.FAMILY,
    sorted_scatter.FAMILY,
    suppression.FAMILY,
    cpu_suppression.FAMILY,
    roi_align.FAMILY,
    split_attention.FAMILY,
    hopper_attention.FAMILY,
    hopper_float8.FAMILY,
    warp_attention.FAMILY,
    simt_attention.FAMILY,
    hopper_attention_gradient.FAMILY,
    stem.FAMILY,
    direct.FAMILY,
    simt_conv.FAMILY,
    direct.SPARE_GROUPED,
    streaming.FAMILY,
    large.FAMILY,
    grouped.FAMILY,
    grouped_gradient.FAMILY,
    grouped_widening.FAMILY,
    ampere_grouped.FAMILY,
    hopper.FAMILY,
    deformable.FAMILY,
    conv3d.FAMILY,
    weight_gradient.FAMILY,
    mma.FAMILY,
    ampere.FAMILY,
    padded.FAMILY,
    tf32x3.FAMILY,
    packed.FAMILY,
    split_epilogue.FAMILY,
    library.FAMILY,
    attention_training.FAMILY,
    quantized.FAMILY,
    grouped_library.FAMILY,
    *microkernel.FAMILIES,
    winograd.FAMILY,
    cpu_grouped.FAMILY,
    *cpu_attention.FAMILIES,
    cpu_sort.FAMILY,
)
ALL_FAMILIES = (
    *_FOR_ONE_STEP,
    depthwise.FAMILY,
    *conv_readers.FAMILIES,
    norm_readers.FAMILY,
    large.WITH_EXTRA_OUTPUTS,
    *any_template.FAMILIES,
    gpu_rows.FAMILY,
    gpu_sweep.FAMILY,
    cpu_loop.SIBLINGS,
    gpu_bundle.FAMILY,
    chain.FAMILY,
    state_update.FAMILY,
    fallback.FAMILY,
    family_of_parts(_FOR_ONE_STEP),
    streaming.unfused_family([library.FAMILY, direct.FAMILY, hopper.FAMILY]),
    *unfused.unfused_families([*microkernel.FAMILIES, mma.FAMILY, direct.FAMILY]),
    schedules.FAMILY,
    plain.family_over([family for family in _FOR_ONE_STEP if not family.vendor]),
)
