"""A plan in pieces: runs of instructions that can be one CUDA graph, and between them the calls that cannot.

All that a graph touches is allocated throughout it. So a backward pass may be cut in two, for its later gradients to
take the memory of saved tensors that are done with.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from .plan import FunctionCall, Instruction, Plan, slots_in

_LEAST_SAVING = 2**27  # bytes, for which another launch is worth it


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
    released: list[int]  # the same, of the donated arguments


def _is_capturable(instruction: Instruction) -> bool:
    return not isinstance(instruction, FunctionCall) or instruction.capturable


def _cut(plan: Plan, last_use: dict[int, int]) -> int:
    """The instruction before which releasing donated arguments lowers the peak most, or 0."""
    count, outputs = len(plan.instructions), set(slots_in(plan.outputs))
    first_use = {slot: n for n in reversed(range(count)) for slot in plan.instructions[n].slots()}
    made = {slot for slot in first_use if slot >= plan.arguments}.difference(dict(plan.constants))

    def bytes_before(slots: Iterable[int], place: dict[int, int]) -> list[int]:
        """For each instruction, of the slots whose place is earlier."""
        nbytes = [0] * (count + 1)
        for slot in slots:
            nbytes[place.get(slot, count)] += plan.slots[slot].nbytes
        return list(itertools.accumulate(nbytes[:count], initial=0))

    released, allocated = bytes_before(plan.donated, last_use), bytes_before(made & outputs, first_use)
    born, dead = bytes_before(made - outputs, first_use), bytes_before(made - outputs, last_use)
    # A call's result that is alive at the cut needs memory outside the graphs' pool.
    savings = [min(released[n], allocated[-1] - allocated[n]) - (born[n] - dead[n]) for n in range(count + 1)]
    return savings.index(max(savings)) if max(savings) >= _LEAST_SAVING else 0


def sections_of(plan: Plan) -> list[Section]:
    """On the CPU there is at most one."""
    on_gpu, instructions = plan.device != "cpu", plan.instructions
    last_use = {slot: number for number, each in enumerate(instructions) for slot in each.slots()}
    last_use |= dict.fromkeys(slots_in(plan.outputs), len(instructions))
    known, sections = {*range(plan.arguments), *dict(plan.constants)}, []
    cut = _cut(plan, last_use) if on_gpu and plan.donated else 0
    runs = itertools.groupby(enumerate(instructions), lambda pair: (on_gpu and _is_capturable(pair[1]), pair[0] < cut))
    for (capturable, _), run in runs:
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
            released=[slot for slot in plan.donated if last_use.get(slot, -1) in numbers],
        )
        sections.append(section)
        known.update(used)
    return sections


def pooled_at_peak(plan: Plan, sections: list[Section]) -> list[int]:
    """The results of calls that are in a CUDA graph's pool when that is fullest."""
    peak: list[int] = []
    for section in (each for each in sections if each.capturable and each.calls_pytorch):
        alive: list[int] = []
        for call in (plan.instructions[number] for number in section.numbers):
            if isinstance(call, FunctionCall):
                made = (slot for slot in call.results if slot is not None and slot not in section.returned)
                alive = [*(slot for slot in alive if slot not in call.releases), *made]
                peak = max(peak, alive, key=lambda slots: sum(plan.slots[slot].nbytes for slot in slots))
    return peak
