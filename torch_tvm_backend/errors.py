"""What can go wrong."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from .ir.steps import Origin


class CompileError(RuntimeError):
    """The backend could not compile part of a graph. Raised only under `strict=True`."""

    nodes: tuple[str, ...] = ()

    @classmethod
    def about(cls, origins: Sequence[Origin], operands: str, cause: str) -> CompileError:
        ops = ", ".join(dict.fromkeys(origin.op for origin in origins))
        source = next((origin.source for origin in origins if origin.source), "an unknown line")
        error = cls(
            f"torch-tvm-backend could not compile {ops} ({operands}) from {source}: {cause}\n"
            "This is a bug. Please report it on the project's issue tracker, with this message and the output of "
            "`torch-tvm doctor`."
        )
        error.nodes = tuple(origin.node for origin in origins)
        return error


class ToolchainError(RuntimeError):
    """Something that kernels are built with is missing, is the wrong version, or failed."""


class FallbackWarning(UserWarning):
    """Part of a graph runs in PyTorch, or more slowly, because something failed."""


_warned: set[object] = set()


def forget_warnings() -> None:
    _warned.clear()


def warn_once(topic: object, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, FallbackWarning, stacklevel=2)
