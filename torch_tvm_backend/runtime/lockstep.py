"""Collectives inside a CUDA graph, for the `capture_collectives` option.

NCCL wants all ranks to capture a collective in the same call, and to replay it together. Which addresses recur differs
between ranks, so such a plan gets one graph, which is recorded in its second call and works on copies.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import torch

from ..ir.view import Role
from ..plan.plan import FunctionCall, Plan
from ..plan.sections import sections_of

_COLLECTIVE, _WAIT = "_c10d_functional.", "_c10d_functional.wait_tensor."


def collectives_of(plan: Plan) -> dict[int, FunctionCall]:
    return {number: call for number, call in plan.calls().items() if call.name.startswith(_COLLECTIVE)}


def is_in_lockstep(plan: Plan) -> bool:
    return any(call.capturable for call in collectives_of(plan).values())


def _uses_nccl() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and "nccl" in distributed.get_backend()


def with_collectives_captured(plan: Plan, static: Collection[int]) -> Plan:
    """If the whole call can then be one graph on copies, and otherwise with none captured. It must use one stream."""
    calls = collectives_of(plan)
    split = plan.never_capturing(calls)
    steps = (replace(calls[n], capturable=True) if n in calls else each for n, each in enumerate(plan.instructions))
    whole = replace(plan, instructions=tuple(steps))
    if not calls or plan.symbols or not _uses_nccl() or len(sections := sections_of(whole)) > 1:
        return split
    awaited = {slot for call in calls.values() if call.name.startswith(_WAIT) for slot in call.slots()}
    joins = all(awaited.issuperset(call.results) for call in calls.values() if not call.name.startswith(_WAIT))
    copied = [plan.slots[slot] for slot in (*sections[0].given, *sections[0].returned) if slot not in static]
    return whole if joins and all(each.layout and each.role is not Role.STATE for each in copied) else split
