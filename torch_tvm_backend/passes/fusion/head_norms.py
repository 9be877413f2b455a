"""Takes a loop that mixes the elements of each row, as a rotary embedding does, into the norms that make those rows.

t[:n] = norm(a); t[n:] = norm(b); y = rotate(t)  ->  y[:n] = rotate(norm(a)); y[n:] = rotate(norm(b))
"""

from __future__ import annotations

import math
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.size import highest, hint
from ...ir.steps import Loop, Step
from ...ir.view import Buffer, View, put
from .loops import MAX_NODES

_LEAST_ELEMENTS = 2**16  # smaller loops, as in decoding, already share one launch in a bundle
_LONGEST_ROW = 1024  # a longer row does not stay in a warp's registers


def _whole(reads: list[View]) -> View | None:
    """The element that belongs to each point of the reader: one of its reads, or else two halves side by side."""
    first, second = sorted(reads, key=lambda view: hint(view.offset))[:2]
    pairs = (d for d in range(first.rank) if first.shape[d] == 2 and not first.strides[d])
    joined = [replace(first, strides=put(first.strides, d, second.offset - first.offset)) for d in pairs]
    return next((view for view in (*reads, *joined) if view.covers_buffer and view.distinct == view.numel), None)


def _unmarked(value: Expr) -> Expr:
    return E.rewrite(value, lambda node: _unmarked(node.attr) if node.op == "mark" else node)


def _in_same_row(read: View, norm: Loop) -> Expr | None:
    """What `read` loads from the norm's result, if at each point that is an element of the point's own row."""
    mapping = domain.locate(read, norm.out)
    kept = (d for d in range(read.rank) if d not in norm.reduced and read.shape[d] != 1)
    if mapping is None or any(mapping.moves[d] != (d, 1) for d in kept):
        return None
    if any((move := mapping.moves[d]) and move[0] not in norm.reduced for d in norm.reduced):
        return None
    # The reductions are the same all along the row, so they are not moved.
    marked = E.rewrite(norm.value, lambda node: Expr("mark", node.dtype, (), node) if node.op in E.REDUCTIONS else node)
    return _unmarked(domain.remap_value(marked, mapping))


def _fused(norm: Step, reader: Loop, whole: View) -> Loop | None:
    """The part of `reader` that lies over the norm's rows."""
    if not isinstance(norm, Loop) or not norm.reduced or norm.place or norm.out.distinct != norm.out.numel:
        return None
    if highest(math.prod(norm.shape[d] for d in norm.reduced)) > _LONGEST_ROW:
        return None
    norm = domain.split_to_fit(norm, whole)
    if (mapping := domain.locate(norm.out, whole)) is None:
        return None
    part, values = domain.remap(reader, mapping), dict[Expr, Expr]()
    for read in E.loads(part.value, whole.buffer):
        if (value := _in_same_row(read.attr, norm)) is None:
            return None
        values[read] = value
    fused = Loop(part.out, E.substitute(part.value, values), norm.reduced, origins=norm.origins + reader.origins)
    return fused if len(E.walk(fused.value)) <= MAX_NODES else None


def _parts(uses: Uses, number: int, reader: Loop, buffer: Buffer) -> list[Loop]:
    """One for each norm that writes a slice of the buffer, or none."""
    reads, writers = E.loads(reader.value, buffer), sorted(uses.writers[buffer])
    if len(reads) < 2 or any(read.args for read in reads) or not (whole := _whole([read.attr for read in reads])):
        return []
    if not uses.is_private_to(buffer, number) or not all(uses.may_move(n, number, along=writers) for n in writers):
        return []
    parts = [part for n in writers if (part := _fused(uses.steps[n], reader, whole))]
    return parts if len(parts) == len(writers) and sum(part.out.numel for part in parts) == reader.out.numel else []


def fuse_head_norms(graph: Graph) -> None:
    uses, replaced = Uses(graph), dict[int, list[Loop]]()
    for number, step in enumerate(graph.steps):
        if not isinstance(step, Loop) or not step.is_elementwise or hint(step.out.numel) < _LEAST_ELEMENTS:
            continue
        for buffer in dict.fromkeys(node.attr.buffer for node in E.loads(step.value)):
            if parts := _parts(uses, number, step, buffer):
                # Each runs in the reader's place, where the tables that it reads are ready.
                replaced |= {n: [] for n in uses.writers[buffer]} | {number: parts}
                break
    graph.steps = [new for number, step in enumerate(graph.steps) for new in replaced.get(number, [step])]
