"""`torch.export`, with a way past assertions on tensors, and errors that name their cause."""

from __future__ import annotations

import dis
import inspect
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from ..errors import ExportError

_PYTORCH = Path(torch.__file__).parent
_BEFORE_JUMPS = ("TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN")


def _passing_truth(frame: Any) -> bool | None:
    """If the frame is testing an assertion's condition, the truth with which it goes on."""
    code = [each for each in dis.get_instructions(frame.f_code) if each.opname not in _BEFORE_JUMPS]

    def fails_from(offset: int) -> bool:
        first = next(each for each in code if each.offset >= offset)
        return first.opname == "LOAD_ASSERTION_ERROR" or first.argrepr.endswith("AssertionError")

    jump = next(each for each in code if each.offset >= frame.f_lasti)
    if not jump.opname.startswith("POP_JUMP") or fails_from(jump.offset + 1) == fails_from(jump.argval):
        return None
    return jump.opname.endswith("TRUE") == fails_from(jump.offset + 1)


class _PassingAssertions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "_assert" and torch.is_tensor(args[0]):  # no mode would see inside it
            return None
        if func is torch.Tensor.__bool__:
            frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
            truth = _passing_truth(next(each for each in frames if each.f_code.co_name != "__torch_function__"))
            if truth is not None:
                return truth
        return func(*args, **(kwargs or {}))


def captured(export: Callable[[], ExportedProgram]) -> ExportedProgram:
    try:
        try:
            return export()
        except GuardOnDataDependentSymNode:
            with _PassingAssertions():
                return export()
    except GuardOnDataDependentSymNode as error:
        frames = (each for each in traceback.extract_tb(error.__traceback__) if each.filename != __file__)
        own = [frame for frame in frames if not Path(frame.filename).is_relative_to(_PYTORCH)][-1:]
        where = "".join(f', at File "{frame.filename}", line {frame.lineno}:\n  {frame.line}' for frame in own)
        cause = f"a branch or a size depends on a tensor's values{where}"
        raise ExportError(f"torch.export cannot trace the model, because {cause}") from error
    except Exception as error:
        raise ExportError(f"torch.export cannot trace the model: {error}") from error
