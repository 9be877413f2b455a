"""From a functional ATen graph to the strided graph. An op without a rule becomes a call back to ATen."""

# Importing these registers their rules.
from . import attention, contractions, gradients, indexing, movement, norms, pointwise, reductions, windows  # noqa: F401
from .registry import RULES
from .translate import Settings, lower

__all__ = ["RULES", "Settings", "lower"]
