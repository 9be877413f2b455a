"""One program for all the shapes of a symbolic graph: our kernels for loops and rows, PyTorch for the rest."""

from .program import SymbolicProgram, compile_symbolic, observe

__all__ = ["SymbolicProgram", "compile_symbolic", "observe"]
