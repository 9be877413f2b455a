"""Makes the quantization of activations cheap: once for all the products that share it, and inside its producer.

q1 = quantize(x); q2 = quantize(x)             ->  q1 alone                 (share_repeated_loops)
t = int8_matmul(q, w); y = t * scale           ->  y in the epilogue, first (narrow_integer_sums)
t = norm(x); s = amax(abs(t)); q = int8(t / s) ->  s, q = group(all three)  (fuse_row_quantization)
"""

from __future__ import annotations

from ...ir import expr as E
from ...ir.dtypes import QUANTIZED_TYPES
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.size import highest, hint
from ...ir.steps import Loop, Step
from ...ir.view import Buffer
from ...ops.contraction import Contraction
from ...ops.group import Group
from ...ops.group.rows import RowWise, over_rows
from .loops import absorb_consumers

_MAX_NODES = 200
_LONGEST_ROW = 2**16  # a block keeps a row in its registers, up to this many elements


def _has_quantized_products(graph: Graph) -> bool:
    return any(isinstance(step, Contraction) and step.is_quantized for step in graph.steps)


def share_repeated_loops(graph: Graph) -> None:
    """Common subexpression elimination. Each quantized layer quantizes its input, though its siblings have already."""
    if not _has_quantized_products(graph):
        return
    uses, first = Uses(graph), dict[object, Buffer]()
    for number in range(len(graph.steps)):
        step = uses.steps[number]
        if not isinstance(step, Loop) or step.place or not step.out.covers_buffer:
            continue
        out = step.out
        if out.buffer in uses.outputs or len(uses.writers[out.buffer]) > 1 or uses.is_versioned(out.buffer):
            continue
        earlier = first.setdefault((step.value, step.reduced, out.dtype, out.shape, out.strides), out.buffer)
        if earlier is not out.buffer:
            uses.remove(number)
            uses.rename(out.buffer, earlier)
    uses.commit()


def narrow_integer_sums(graph: Graph) -> None:
    """Scaling and requantization go into their product first. Inlined into their readers, they would leave it to
    store 32 bits for each sum. Ops with a second large operand wait, so that its dequantization can be inlined."""

    def narrows(producer: Step, loop: Loop) -> bool:
        if not isinstance(producer, Contraction) or not producer.is_quantized:
            return False
        others = [node.attr for node in E.loads(loop.value) if node.attr.buffer not in producer.writes()]
        stored = producer.epilogue.out.itemsize
        # torchao rounds to 16 bits between its two scales.
        is_scaling = stored == 2 and any(view.buffer.static for view in others)
        return (stored > 2 or is_scaling) and all(hint(view.distinct) < hint(loop.out.numel) for view in others)

    if _has_quantized_products(graph):
        absorb_consumers(graph, narrows)


def _as_rows(uses: Uses, members: dict[int, Loop]) -> Group | None:
    """The group will run where its last member does."""
    if not all(uses.may_move(number, max(members), along=members) for number in members):
        return None
    parts = [members[number] for number in sorted(members)]
    results = [part.out for part in parts if uses.is_needed_beyond(part.out.buffer, members)]
    loops = over_rows(parts, {view.buffer for view in results})
    if (
        not loops
        or highest(loops[0].shape[-1]) > _LONGEST_ROW
        or len(E.walk(loop.value for loop in loops)) > _MAX_NODES
    ):
        return None
    return Group.of(RowWise(tuple(loops)), parts, results)


def _producers(uses: Uses, group: dict[int, Loop]) -> set[int]:
    writers = (uses.sole_writer(value) for loop in group.values() for value in loop.reads())
    return {number for number in writers if number is not None}


def _with_producers(uses: Uses, last: int, cast: Loop) -> dict[int, Loop]:
    """Latest first, so that all of a producer's readers have joined by the time that it is tried."""
    group, tried, is_static = {last: cast}, {last}, cast.out.buffer.static
    while waiting := _producers(uses, group) - tried:
        tried.add(number := max(waiting))
        producer = uses.steps[number]
        if isinstance(producer, Loop) and not producer.place and producer.out.buffer.static == is_static:
            group |= {number: producer} if _as_rows(uses, group | {number: producer}) else {}
    return group


def fuse_row_quantization(graph: Graph) -> None:
    """A cast to 8 bits, the reductions that find its scale, and what made the rows become one step."""
    uses = Uses(graph)
    for last in reversed(range(len(graph.steps))):
        cast = uses.steps.get(last)
        if not isinstance(cast, Loop) or cast.out.dtype not in QUANTIZED_TYPES or cast.place:
            continue
        members = _with_producers(uses, last, cast)
        if len(members) > 1 and any(loop.reduced for loop in members.values()) and (group := _as_rows(uses, members)):
            uses.fuse(members, last, group)
    uses.commit()
