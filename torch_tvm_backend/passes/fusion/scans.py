"""Fuses element-wise loops into the prefix sum that they feed or follow.

t = exp(x); u = cumsum(t); y = u > p  ->  y = cumsum(exp(x)) > p
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.size import hint
from ...ir.steps import Loop, Step
from ...ops.scan import Scan
from .loops import absorbed

_MAX_NODES = 100


def _is_plain(uses: Uses, loop: Loop) -> bool:
    """Whether it is an element-wise loop that makes a whole buffer of its own."""
    return loop.is_elementwise and loop.out.covers_buffer and len(uses.writers[loop.out.buffer]) == 1


def _merged(uses: Uses, producer: Step, consumer: Step) -> Step | None:
    if isinstance(consumer, Scan) and isinstance(producer, Loop) and _is_plain(uses, producer):
        reads = E.loads(consumer.loop.value, producer.out.buffer)
        repeats = any(read.args or hint(read.attr.numel) > hint(producer.out.numel) for read in reads)
        if not repeats and not uses.is_versioned(producer.out.buffer):
            return domain.inlined(consumer.loop, producer)
    if isinstance(producer, Scan) and isinstance(consumer, Loop) and _is_plain(uses, consumer):
        return absorbed(producer.loop, domain.simplify(consumer))
    return None


def fuse_scans(graph: Graph) -> None:
    if not any(isinstance(step, Scan) for step in graph.steps):
        return
    uses = Uses(graph)
    for number in range(len(graph.steps)):
        for source, producer in uses.private_producers(number, Step):
            loop = _merged(uses, producer, consumer := uses.steps[number])
            if isinstance(loop, Loop) and len(loop.reduced) == 1 and len(E.walk(loop.value)) <= _MAX_NODES:
                uses.fuse(
                    [source], number, Scan(replace(loop, origins=()), origins=producer.origins + consumer.origins)
                )
    uses.commit()
