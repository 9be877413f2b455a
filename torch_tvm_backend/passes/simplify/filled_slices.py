"""Lets a tensor that is filled slice by slice be written once, and not be made anew for each slice.

y = zeros(n, m); y[0] = a; y[1] = b; ...  ->  y = stack([a, b, ...])
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.size import hint
from ...ir.steps import Loop, Step

_MIN_SLICES = 3  # fewer are cheap to choose among, and then fuse with their reader
_MANY_SLICES, _LARGE = 16, 2**16  # below both, or along the innermost axis, one launch for all slices is quicker


def _assignment(step: Step) -> tuple[int, int] | None:
    """The axis and the index of the slice in which a loop differs from the tensor that it reads."""
    if not isinstance(step, Loop) or not step.is_elementwise or step.value.op != "where":
        return None
    condition, _, rest = step.value.args
    if condition.op != "eq" or condition.args[1].op != "const" or not isinstance(condition.args[1].attr, int):
        return None
    axes = [d for d in range(step.out.rank) if condition.args[0] is E.position(d, step.out.rank)]
    return (axes[0], condition.args[1].attr) if axes and rest.plain_view and step.out.covers_buffer else None


def _slices(uses: Uses, number: int, axis: int) -> dict[int, int]:
    """Back from the last assignment along this axis: for each index, the step that assigns it."""
    found: dict[int, int] = {}
    while (assigned := _assignment(step := uses.steps[number])) and assigned[0] == axis and assigned[1] not in found:
        assert isinstance(step, Loop)
        found[assigned[1]] = number
        _, value, rest = step.value.args
        source = uses.sole_writer(rest.attr.buffer)
        if source is None or not uses.is_private_to(rest.attr.buffer, number) or E.loads(value, rest.attr.buffer):
            break
        if not isinstance(before := uses.steps[source], Loop) or E.load(before.out) is not rest:
            break
        if before.out.dtype != step.out.dtype:
            break
        number = source
    return found


def stack_filled_slices(graph: Graph) -> None:
    if sum(_assignment(step) is not None for step in graph.steps) < _MIN_SLICES:
        return
    uses = Uses(graph)
    for last in reversed(range(len(graph.steps))):
        if not (assigned := _assignment(step := uses.steps[last])) or not isinstance(step, Loop):
            continue
        axis, out = assigned[0], step.out
        slices, length = _slices(uses, last, axis), out.shape[axis]
        is_own = uses.sole_writer(out.buffer) is not None and not uses.is_versioned(out.buffer)
        if not is_own or len(slices) < _MIN_SLICES or not isinstance(length, int) or {*slices} != {*range(length)}:
            continue
        if length < _MANY_SLICES and (hint(out.numel) < _LARGE or out.strides[axis] == 1):
            continue
        for index, number in slices.items():
            (loop,) = uses.steps[number].inner_loops()
            uses.put(number, domain.narrow(replace(loop, out=out, value=loop.value.args[1]), axis, index, 1))
    uses.commit()
