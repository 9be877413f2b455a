"""A kernel may bring launches that prepare an attention's mask, or sort a scatter's indices. Layers share one run."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from ..ir import expr as E
from ..ir.canonical import launch_form
from ..ir.graph import Graph
from ..ir.hazards import Uses
from ..ir.size import highest
from ..ir.steps import Launch, Loop, Step, views_in
from ..ir.view import Buffer, Role, Value
from ..ops.attention import Attention
from ..ops.attention_gradient import AttentionGradient
from .choose import Choice

_MAX_BYTES = 2**26  # of a shared result, which stays in memory from the first layer to the last


def _common_operands(step: Step) -> set[Value]:
    """Those that other layers are likely to read too."""
    if not isinstance(step, Attention | AttentionGradient):
        indices = (at for part in step.members if isinstance(part, Loop) and part.place for at in part.place.args[1:])
        return {node.attr.buffer for index in indices for node in E.loads(index)}
    forward = step if isinstance(step, Attention) else step.forward
    return {*step.reads()} - {forward.query.buffer, forward.key.buffer, forward.value.buffer}


def _preparation(uses: Uses, number: int, whole: Step, common: set[Value]) -> tuple[list[int], list[Buffer]] | None:
    """If this part of `whole` is the last to write some small scratch memory, all of whose writers are launches that
    read only `common` operands: their numbers, and the buffers."""
    numbers = sorted({n for value in uses.steps[number].writes() for n in uses.writers[value]})
    parts = [uses.steps[n] for n in numbers]
    read_common = all(isinstance(part, Launch) and part.reads() and common.issuperset(part.reads()) for part in parts)
    if numbers[-1:] != [number] or not read_common:
        return None
    buffers = list(dict.fromkeys(view.buffer for part in parts for view in views_in(part.outputs())))
    is_scratch = all(each not in whole.writes() and each.role is not Role.STATE for each in buffers)
    is_small = sum(highest(each.nbytes) for each in buffers) <= _MAX_BYTES
    has_no_other_writers = all(uses.writers[each].issubset(numbers) for each in buffers)
    return (numbers, buffers) if is_scratch and is_small and has_no_other_writers else None


def _key(launch: Step, scratch: list[Buffer]) -> Hashable:
    assert isinstance(launch, Launch)
    form = launch_form(launch)
    operands = ((scratch.index(each) if each in scratch else each, at) for each, at in form.sources)
    return launch.name, form.text, repr(launch.config), *operands


def share_preparations(choices: list[Choice]) -> list[Choice]:
    uses = Uses(Graph([], {}, [part for choice in choices for part in choice.steps], []))
    numbers = {part: number for number, part in uses.steps.items()}
    first: dict[Hashable, tuple[list[int], list[Buffer]]] = {}
    for choice in choices:
        common = _common_operands(choice.step)
        for number in map(numbers.__getitem__, choice.steps if common else ()):
            if not (found := _preparation(uses, number, choice.step, common)):
                continue
            writers, scratch = found
            key = tuple(_key(uses.steps[n], scratch) for n in writers)
            if key in first and all(uses.may_move(n, number, as_copy=True) for n in first[key][0]):
                for n in writers:
                    uses.remove(n)
                for old, new in zip(scratch, first[key][1], strict=True):
                    uses.rename(old, new)
            else:
                first[key] = found
            common.update(first[key][1])
    return [
        replace(choice, steps=[uses.steps[numbers[part]] for part in choice.steps if numbers[part] in uses.steps])
        for choice in choices
    ]
