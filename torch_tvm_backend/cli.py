"""The `torch-tvm` command's entry point."""

from .tools.cli import main

__all__ = ["main"]
