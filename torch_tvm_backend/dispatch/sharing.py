"""A kernel may bring launches that prepare an attention's mask, or sort a scatter's indices. Layers share one run."""

from __future__ import annotations

from dataclasses import replace

from ..ir import expr as E
from ..ir.canonical import launch_form
from ..ir.graph import Graph
from ..ir.hazards import Uses
from ..ir.size import highest
from ..ir.steps import Launch, Loop, Step, views_in
from ..ir.view import Buffer, Value
from ..ops.attention import Attention
from ..ops.attention_gradient import AttentionGradient
from .choose import Choice

_MAX_BYTES = 2**26  # of a shared result, which stays in memory from the first layer to the last


def _common_operands(step: Step) -> set[Value]:
    """Those that other layers are likely to read too."""
    if isinstance(step, Loop) and step.place:
        return {node.attr.buffer for index in step.place.args[1:] for node in E.loads(index)}
    if not isinstance(step, Attention | AttentionGradient):
        return set()
    forward = step if isinstance(step, Attention) else step.forward
    return {*step.reads()} - {forward.query.buffer, forward.key.buffer, forward.value.buffer}


def _scratch_of(uses: Uses, number: int, whole: Step) -> list[Buffer]:
    """What a part of `whole` writes, if all of that is small and serves only the later parts."""
    buffers = [view.buffer for view in views_in(uses.steps[number].outputs())]
    is_own = all(uses.sole_writer(each) == number and each not in whole.writes() for each in buffers)
    return buffers if is_own and sum(highest(each.nbytes) for each in buffers) <= _MAX_BYTES else []


def share_preparations(choices: list[Choice]) -> list[Choice]:
    uses = Uses(Graph([], {}, [part for choice in choices for part in choice.steps], []))
    numbers, first = {part: number for number, part in uses.steps.items()}, dict[object, tuple[int, list[Buffer]]]()
    for choice in choices:
        common = _common_operands(choice.step)
        for number in map(numbers.__getitem__, choice.steps if common else ()):
            part = uses.steps[number]
            if not (isinstance(part, Launch) and part.reads() and common.issuperset(part.reads())):
                continue
            if not (scratch := _scratch_of(uses, number, choice.step)):
                continue
            form = launch_form(part)
            key = (part.name, form.text, *((None if each in scratch else each, at) for each, at in form.sources))
            key += (repr(part.config),)
            if key in first and uses.may_move(first[key][0], number, as_copy=True):
                uses.remove(number)
                for old, new in zip(scratch, first[key][1], strict=True):
                    uses.rename(old, new)
            else:
                first[key] = number, scratch
            common.update(first[key][1])
    return [
        replace(choice, steps=[uses.steps[numbers[part]] for part in choice.steps if numbers[part] in uses.steps])
        for choice in choices
    ]
