"""What can go wrong."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence

from .ir.steps import Origin

_REPORT = (
    "This is a bug. Please report it on the project's issue tracker, with this message and the output of "
    "`torch-tvm doctor`."
)


def _subject(origins: Sequence[Origin], operands: str) -> str:
    if not origins:
        return operands
    ops = ", ".join(dict.fromkeys(origin.op for origin in origins))
    source = next((origin.source for origin in origins if origin.source), "an unknown line")
    return f"{ops} ({operands}) from {source}"


class CompileError(RuntimeError):
    """The backend could not compile part of a graph. Raised only under `strict=True`."""

    nodes: tuple[str, ...] = ()  # what to leave out the next time: ATen nodes, or a pass
    remedy = "That part runs in PyTorch instead."

    @classmethod
    def about(cls, origins: Sequence[Origin], operands: str, cause: str) -> CompileError:
        error = cls(f"torch-tvm-backend could not compile {_subject(origins, operands)}: {cause}\n{_REPORT}")
        error.nodes = tuple(origin.node for origin in origins)
        return error

    @classmethod
    def in_pass(cls, name: str, origins: Sequence[Origin], cause: str) -> CompileError:
        error = cls.about(origins, f"in the {name}" if origins else f"a graph in the {name}", cause)
        error.nodes, error.remedy = (name,), "The graph is compiled without that pass instead."
        return error


class UncheckableError(CompileError):
    """A kernel that cannot be checked is not used. Nothing is broken, so even under `strict` this only warns."""

    @classmethod
    def of(cls, origins: Sequence[Origin], operands: str) -> UncheckableError:
        subject = _subject(origins, operands)
        error = cls(f"torch-tvm-backend cannot check a kernel for {subject}: it found no inputs with valid indices.")
        error.nodes = tuple(origin.node for origin in origins)
        return error


class NoKernelError(CompileError):
    """No kernel takes a fused op at sizes that vary. PyTorch runs it, as it does an op without a rule."""


class VerificationError(RuntimeError):
    """Under `verify=True`, a fused op's result on the real inputs was not PyTorch's."""

    @classmethod
    def about(cls, origins: Sequence[Origin], operands: str, cause: str) -> VerificationError:
        return cls(f"torch-tvm-backend got a wrong result for {_subject(origins, operands)}: {cause}\n{_REPORT}")


class ExportError(RuntimeError):
    """The model cannot be exported, and no file was written."""


class ToolchainError(RuntimeError):
    """Something that kernels are built with is missing, is the wrong version, or failed."""


class FallbackWarning(UserWarning):
    """Part of a graph runs in PyTorch, or more slowly, because something failed."""


_warned: set[object] = set()


def forget_warnings() -> None:
    _warned.clear()


@contextlib.contextmanager
def fallback_warnings() -> Iterator[list[str]]:
    """Hides all warnings. At the end, the list has the text of each `FallbackWarning`, on one line."""
    texts: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        yield texts
    texts += [" ".join(str(each.message).split()) for each in caught if issubclass(each.category, FallbackWarning)]


def warn_once(topic: object, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, FallbackWarning, stacklevel=2)
