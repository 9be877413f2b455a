"""Holds kernels, and whole calls, to PyTorch's results."""

import importlib
from pathlib import Path

from .. import ops
from ..ops.reference import expected

for _path in sorted(Path(ops.__file__).parent.glob("*/check.py")):  # each registers its kind of step
    importlib.import_module(f"{ops.__name__}.{_path.parent.name}.check")

__all__ = ["expected"]
