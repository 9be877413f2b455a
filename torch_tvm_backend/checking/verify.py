"""The `verify` option: after each fused op, a step that checks its result on the real inputs."""

from __future__ import annotations

import torch

from ..errors import VerificationError
from ..ir.canonical import buffers_of
from ..ir.instances import at, symbols_of
from ..ir.size import symbol
from ..ir.steps import Call, Step, views_in
from ..ir.view import Buffer, Opaque, whole
from ..ops.comparison import Mismatch, compare
from ..ops.reference import distinct, expected
from ..passes.memory.weights import is_weight_step
from ..runtime.frame import torch_dtype

_STALE = ". If a weight was edited through `.data` or NumPy, call torch_tvm_backend.refresh_weights()"


def verified(step: Step, parts: list[Step], *, frozen: bool) -> list[Step]:
    """The parts that run a step, and its check. What the step changes in place is set aside first."""
    if isinstance(step, Call):
        return parts
    stored = {value for part in parts for value in part.writes()}
    unstored = [buffer for buffer in buffers_of(step) if buffer not in stored and buffer not in step.reads()]
    buffers = [buffer for buffer in buffers_of(step) if buffer not in unstored]
    earlier = {buffer: Opaque() for buffer in buffers if buffer in step.reads() and buffer in step.writes()}
    if earlier and frozen and is_weight_step(step):  # it runs before the call, and its result's readers are checked
        return parts
    hint = _STALE if frozen and any(buffer.static for buffer in buffers) else ""

    def verify(after: list[torch.Tensor], before: list[torch.Tensor], values: list[int]) -> None:
        stand_ins: dict[Buffer, Buffer] = {}
        sized = at(step, dict(zip(symbols_of(step), values, strict=True)), stand_ins)
        tensors = {stand_ins[buffer]: tensor for buffer, tensor in zip(buffers, after, strict=True)}
        for each in map(stand_ins.__getitem__, unstored):
            tensors[each] = after[0].new_empty(each.size, dtype=torch_dtype(each.dtype))
        results = [distinct(tensors, view) for view in views_in(sized.outputs())]
        tensors.update(zip(map(stand_ins.__getitem__, earlier), before, strict=True))
        try:
            compare(sized, tensors, results, expected(sized, tensors))
        except Mismatch as mismatch:
            raise VerificationError.about(step.origins, sized.summary(), f"{mismatch}{hint}") from None

    sizes = [symbol(each.number, each.low, each.high) for each in symbols_of(step)]
    clones = [Call("clone", torch.clone, (whole(buffer),), (copy,), pure=False) for buffer, copy in earlier.items()]
    return [
        *clones,
        *parts,
        Call("verify", verify, ([*map(whole, buffers)], [*earlier.values()], sizes), (), pure=False),
    ]
