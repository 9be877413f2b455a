"""From a functional ATen graph to the strided graph. An op without a rule becomes a call back to ATen."""

import importlib
import pkgutil

from .builder import Settings
from .nodes import ALL_ZEROS, ANY_STRIDES, GIVEN_STRIDES, SIZES, TRAINING, VIEW_OF_INPUT
from .registry import RULES
from .translate import lower

for _module in pkgutil.iter_modules(__path__):  # importing a module registers its rules
    importlib.import_module(f"{__name__}.{_module.name}")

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
