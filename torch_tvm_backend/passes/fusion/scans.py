"""Fuses element-wise loops into the prefix sum that they feed or follow.

t = exp(x); u = cumsum(t); y = u > p  ->  y = cumsum(exp(x)) > p
"""

from __future__ import annotations

from ...ir import domain
from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.size import hint
from ...ir.steps import Loop, Step
from ...ops.scan import Scan
from .loops import absorbed, inlined

_MAX_NODES = 100


def _is_plain(uses: Uses, step: object) -> bool:
    """Whether it is an element-wise loop that makes a whole buffer of its own."""
    if not isinstance(step, Loop) or step.reduced or step.place or not step.out.covers_buffer:
        return False
    return len(uses.writers[step.out.buffer]) == 1 and not uses.is_versioned(step.out.buffer)


def _merge(uses: Uses, first: int, second: int) -> None:
    producer, consumer = uses.steps[first], uses.steps[second]
    loop: Step | None = None
    if isinstance(consumer, Scan) and isinstance(producer, Loop) and _is_plain(uses, producer):
        reads = [read for read in E.loads(consumer.loop.value) if read.attr.buffer is producer.out.buffer]
        if not any(read.args or hint(read.attr.numel) > hint(producer.out.numel) for read in reads):
            loop = inlined(consumer.loop, producer)
    elif isinstance(producer, Scan) and isinstance(consumer, Loop) and _is_plain(uses, consumer):
        loop = absorbed(producer.loop, domain.simplify(consumer))
    if not isinstance(loop, Loop) or len(loop.reduced) != 1 or len(E.walk(loop.value)) > _MAX_NODES:
        return
    if not uses.may_move(first, second):
        return
    uses.remove(first)
    uses.put(second, Scan(Loop(loop.out, loop.value, loop.reduced), origins=producer.origins + consumer.origins))


def fuse_scans(graph: Graph) -> None:
    if not any(isinstance(step, Scan) for step in graph.steps):
        return
    uses = Uses(graph)
    for number in range(len(graph.steps)):
        for value in uses.steps[number].reads():
            if uses.is_private_to(value, number) and (source := uses.sole_writer(value)) is not None:
                _merge(uses, source, number)
    uses.commit()
