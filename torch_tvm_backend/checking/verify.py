"""The `verify` option: after each fused op, a step that checks its result on the real inputs."""

from __future__ import annotations

import torch

from ..errors import VerificationError
from ..ir.canonical import buffers_of
from ..ir.steps import Call, Step
from ..ir.summary import summarize
from ..ir.view import View
from ..runtime.frame import window
from .check import Mismatch, compare
from .reference import expected


def verification(step: Step) -> list[Step]:
    if isinstance(step, Call):
        return []
    buffers = buffers_of(step)
    outputs = [view.without_repeats() for view in step.outputs() if isinstance(view, View)]

    def verify(*memory: torch.Tensor) -> None:
        tensors = dict(zip(buffers, memory, strict=True))
        try:
            compare(step, tensors, [window(tensors[view.buffer], view) for view in outputs], expected(step, tensors))
        except Mismatch as mismatch:
            raise VerificationError.about(step.origins, summarize(step), str(mismatch)) from None

    whole = tuple(View(buffer, (buffer.size,), (1,)) for buffer in buffers)
    return [Call("verify", verify, whole, (), capturable=False, pure=False)]
