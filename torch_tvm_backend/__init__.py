"""A fast, verified TVM backend for torch.compile. Importing it makes `backend="tvm"` mean this backend."""

from . import hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .executor.model import load
    from .exporting.run import export
    from .runtime.frozen import refresh_weights
    from .tools.explanation import explain
    from .tools.warming import warmup

__version__ = "0.1.0"
__all__ = ["__version__", "explain", "export", "load", "refresh_weights", "warmup"]

hook.install()


def __getattr__(name: str) -> object:
    """`import torch` imports this package, which must therefore not import torch."""
    if name == "explain":
        from .tools.explanation import explain

        return explain
    if name == "export":
        from .exporting.run import export

        return export
    if name == "load":
        from .executor.model import load

        return load
    if name == "warmup":
        from .tools.warming import warmup

        return warmup
    if name == "refresh_weights":
        from .runtime.frozen import refresh_weights

        return refresh_weights
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
