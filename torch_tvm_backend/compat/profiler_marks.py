"""Dynamo brackets the fetching of a graph's arguments with two calls that mark it for the profiler.

They run with the profiler off too, and take longer than a small graph's own call.
"""

from __future__ import annotations

import contextlib

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator


def omit_profiler_marks() -> None:
    """From the frame being compiled, whose bytecode Dynamo writes after the backend has returned."""
    try:
        frame = InstructionTranslator.current_tx()
    except AttributeError:
        return
    if frame is not None:
        undo = contextlib.ExitStack()
        undo.enter_context(torch._dynamo.config.patch(record_runtime_overhead=False))
        frame.output.add_cleanup_hook(undo.close)
