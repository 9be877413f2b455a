"""Checks TVM's version before it is imported, since the wrong one crashes instead of raising."""

import functools
from importlib import metadata

from .errors import ToolchainError

_PINS = {"apache-tvm": "0.27.0.post1", "apache-tvm-ffi": "0.1.14.post1"}


@functools.cache
def require_tvm() -> None:
    fix = "pip install " + " ".join(f"{name}=={version}" for name, version in _PINS.items())
    for name, wanted in _PINS.items():
        try:
            found = metadata.version(name)
        except metadata.PackageNotFoundError:
            raise ToolchainError(f"torch-tvm-backend needs {name}, which is not installed. Run: {fix}") from None
        if found.split(".")[:3] != wanted.split(".")[:3]:
            raise ToolchainError(f"torch-tvm-backend needs {name} {wanted}, but {found} is installed. Run: {fix}")
