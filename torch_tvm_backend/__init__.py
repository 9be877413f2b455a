"""A fast, verified TVM backend for torch.compile. Importing it makes `backend="tvm"` mean this backend."""

from . import hook

__version__ = "0.1.0"
__all__ = ["__version__"]

hook.install()
