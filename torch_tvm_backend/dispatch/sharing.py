"""An attention kernel may bring loops that prepare its mask. The layers of a model share one run of those."""

from __future__ import annotations

from dataclasses import replace

from ..ir.graph import Graph
from ..ir.hazards import Uses
from ..ir.steps import Launch, Loop, Step
from ..ir.view import Buffer, Value
from ..ops.attention import Attention
from ..ops.attention_gradient import AttentionGradient
from .choose import Choice

_MAX_BYTES = 2**26  # of a shared result, which stays in memory from the first layer to the last


def _prepares_mask(part: Step, masks: set[Value]) -> Loop | None:
    loop = part.op if isinstance(part, Launch) else None
    if not isinstance(loop, Loop) or loop.out.buffer.nbytes > _MAX_BYTES:
        return None
    return loop if loop.reads() and masks.issuperset(loop.reads()) else None


def share_mask_work(choices: list[Choice]) -> list[Choice]:
    uses = Uses(Graph([], {}, [part for choice in choices for part in choice.steps], []))
    numbers, first = {part: number for number, part in uses.steps.items()}, dict[object, tuple[int, Buffer]]()
    for choice in choices:
        if not isinstance(step := choice.step, Attention | AttentionGradient):
            continue
        forward = step if isinstance(step, Attention) else step.forward
        masks = {*step.reads()} - {forward.query.buffer, forward.key.buffer, forward.value.buffer}
        for number in map(numbers.__getitem__, choice.steps):
            if loop := _prepares_mask(uses.steps[number], masks):
                out = loop.out
                key = (loop.value, loop.reduced, out.dtype, out.shape, out.strides)
                if key in first and uses.may_move(first[key][0], number, as_copy=True):
                    uses.remove(number)
                    uses.rename(out.buffer, first[key][1])
                else:
                    first[key] = number, out.buffer
                masks.add(first[key][1])
    return [
        replace(choice, steps=[uses.steps[numbers[part]] for part in choice.steps if numbers[part] in uses.steps])
        for choice in choices
    ]
