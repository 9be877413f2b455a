"""From a functional ATen graph to the strided graph. An op without a rule becomes a call back to ATen."""

from . import contractions, indexing, movement, norms, pointwise, reductions, windows  # noqa: F401  (they register rules)
from .registry import RULES
from .translate import Settings, lower

__all__ = ["RULES", "Settings", "lower"]
