"""From a functional ATen graph to the strided graph. An op without a rule becomes a call back to ATen."""

# Importing these registers their rules.
from . import (  # noqa: F401
    attention,
    batch_statistics,
    contractions,
    conv_gradients,
    detection,
    dropout,
    flex_attention,
    gradients,
    indexing,
    movement,
    norms,
    packed_weights,
    packs,
    pointwise,
    pool_gradients,
    quantize_ops,
    quantized,
    reductions,
    sampling,
    scans,
    views,
    windows,
    writes,
)
from .builder import Settings
from .nodes import ALL_ZEROS, ANY_STRIDES, GIVEN_STRIDES, SIZES, TRAINING, VIEW_OF_INPUT
from .registry import RULES
from .translate import lower

__all__ = [
    "ALL_ZEROS",
    "ANY_STRIDES",
    "GIVEN_STRIDES",
    "RULES",
    "SIZES",
    "TRAINING",
    "VIEW_OF_INPUT",
    "Settings",
    "lower",
]
