"""A fast, verified TVM backend for torch.compile. Importing it makes `backend="tvm"` mean this backend."""

from . import hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .decompositions import register_decomposition
    from .executor.model import load
    from .exporting.stages import export
    from .runtime.frozen import refresh_weights
    from .tools.explanation.gather import explain
    from .tools.warming.run import warmup

__version__ = "0.1.0"
__all__ = ["__version__", "explain", "export", "load", "refresh_weights", "register_decomposition", "warmup"]
_LAZY = {
    "explain": ".tools.explanation.gather",
    "export": ".exporting.stages",
    "load": ".executor.model",
    "refresh_weights": ".runtime.frozen",
    "register_decomposition": ".decompositions",
    "warmup": ".tools.warming.run",
}

hook.install()


def __getattr__(name: str) -> object:
    """`import torch` imports this package, which must therefore not import torch."""
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_LAZY[name], __name__), name)
