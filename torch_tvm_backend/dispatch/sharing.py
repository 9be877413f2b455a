"""An attention kernel may bring a loop that prepares its mask. The layers of a model share one run of that loop."""

from __future__ import annotations

from dataclasses import replace

from ..ir.graph import Graph
from ..ir.hazards import Uses
from ..ir.steps import Launch, Loop, Step
from ..ir.view import Buffer, View
from ..ops.attention import Attention
from .choose import Choice

_MAX_BYTES = 2**26  # of a shared result, which stays in memory from the first layer to the last


def _prepares_mask(part: Step, mask: View) -> Loop | None:
    loop = part.op if isinstance(part, Launch) else None
    if not isinstance(loop, Loop) or loop.out.buffer.nbytes > _MAX_BYTES:
        return None
    return loop if all(value is mask.buffer for value in loop.reads()) else None


def share_mask_work(choices: list[Choice]) -> list[Choice]:
    uses = Uses(Graph([], {}, [part for choice in choices for part in choice.steps], []))
    numbers, first = {part: number for number, part in uses.steps.items()}, dict[object, tuple[int, Buffer]]()
    for choice in choices:
        mask = choice.step.mask if isinstance(choice.step, Attention) else None
        for part in choice.steps:
            if mask and (loop := _prepares_mask(part, mask)):
                number, out = numbers[part], loop.out
                key = (loop.value, loop.reduced, out.dtype, out.shape, out.strides)
                if key in first and uses.may_move(first[key][0], number, as_copy=True):
                    uses.remove(number)
                    uses.rename(out.buffer, first[key][1])
                else:
                    first[key] = number, out.buffer
    return [
        replace(choice, steps=[uses.steps[numbers[part]] for part in choice.steps if numbers[part] in uses.steps])
        for choice in choices
    ]
