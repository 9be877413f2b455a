"""An attention kernel may bring a loop that prepares its mask. The layers of a model share one run of that loop."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ..ir.steps import Launch, Loop, Step
from ..ir.view import Buffer, Value, View
from ..ops.attention import Attention
from .choose import Choice

_MAX_BYTES = 2**26  # of a shared result, which stays in memory from the first layer to the last


def _prepares_mask(part: Step, attention: Attention) -> Loop | None:
    loop = part.op if isinstance(part, Launch) else None
    if not isinstance(loop, Loop) or loop.out.buffer.nbytes > _MAX_BYTES:
        return None
    return loop if all(attention.mask and value is attention.mask.buffer for value in loop.reads()) else None


def share_mask_work(choices: list[Choice]) -> list[Choice]:
    versions: Counter[Value] = Counter()
    first: dict[object, Buffer] = {}
    shared: dict[Buffer, Buffer] = {}

    def redirect(view: View) -> View:
        return replace(view, buffer=shared.get(view.buffer, view.buffer))

    def is_new(part: Step, attention: Attention) -> bool:
        if loop := _prepares_mask(part, attention):
            out = loop.out
            key = (loop.value, loop.reduced, out.dtype, out.shape, out.strides, *map(versions.get, loop.reads()))
            shared[out.buffer] = first.setdefault(key, out.buffer)
            return shared[out.buffer] is out.buffer
        return True

    result = []
    for choice in choices:
        if isinstance(choice.step, Attention):
            kept = [part for part in choice.steps if is_new(part, choice.step)]
            choice = replace(choice, steps=[part.map_views(redirect) for part in kept])
        versions.update(choice.step.writes())
        result.append(choice)
    return result
