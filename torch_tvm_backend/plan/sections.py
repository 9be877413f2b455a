"""A plan in pieces: runs of instructions that can be one CUDA graph, and between them the calls that cannot."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from .plan import FunctionCall, Instruction, Plan, slots_in


@dataclass(frozen=True)
class Section:
    numbers: range  # of its instructions
    capturable: bool
    calls_pytorch: bool
    given: list[int]  # the slots that it uses and that have their values already
    rewritten: list[int]  # those of them that it writes
    allocated: list[int]  # outputs that it is the first to write
    returned: list[int]  # results of its calls that outlive it
    finished: list[int]  # slots that nothing needs after it


def _is_capturable(instruction: Instruction) -> bool:
    return not isinstance(instruction, FunctionCall) or instruction.capturable


def sections_of(plan: Plan) -> list[Section]:
    """On the CPU there is at most one."""
    on_gpu, instructions = plan.device != "cpu", plan.instructions
    last_use = {slot: number for number, each in enumerate(instructions) for slot in each.slots()}
    last_use |= dict.fromkeys(slots_in(plan.outputs), len(instructions))
    known, sections = {*range(plan.arguments), *dict(plan.constants)}, []
    for capturable, run in itertools.groupby(enumerate(instructions), lambda pair: on_gpu and _is_capturable(pair[1])):
        members = dict(run)
        numbers = range(min(members), max(members) + 1)
        calls = [each for each in members.values() if isinstance(each, FunctionCall)]
        used = dict.fromkeys(slot for each in members.values() for slot in each.slots())
        written = {slot for each in members.values() for slot in each.writes}
        results = {slot for call in calls for slot in call.writes}
        section = Section(
            numbers,
            capturable,
            bool(calls),
            given=[slot for slot in used if slot in known],
            rewritten=[slot for slot in used if slot in known and slot in written],
            allocated=[slot for slot in used if slot not in known and slot not in results],
            returned=[slot for slot in used if slot in results and last_use[slot] not in numbers],
            finished=[slot for slot in used if last_use[slot] in numbers and slot >= plan.arguments],
        )
        sections.append(section)
        known.update(used)
    return sections
