"""Fuses products of a few rows with their siblings, with the loop before them and with the loops after them.

    h = norm(x); q = matmul(h, wq); k = matmul(h, wk); cache[at] = rotate(k)  ->  q, cache = projections(x, wq, wk)

No weight is copied. It runs after writes have been put in place, so it moves steps across all kinds of hazard.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.graph import Graph
from ...ir.hazards import StepSet, Uses, conflicts, overwrites, write_alike
from ...ir.size import hint
from ...ir.steps import Loop, Step, origins_of, value_of
from ...ir.target import Target
from ...ir.view import Buffer, Value, View
from ...ops.attention import Attention
from ...ops.contraction import Matmul
from ...ops.projections import Projections, from_matmul, streams_weights
from ..simplify.dead_code import remove_dead_steps
from . import narrow_weights
from .branches import Products, as_branches, inlined, over_sums
from .bundles import bundle_small_loops

_MIN_COLUMNS = 16
_MAX_MEMBERS = 64  # steps in one region, whose operands must fit in a kernel's parameters


def _loaded(step: Step) -> set[Value]:
    return set(map(value_of, step.loaded()))


@dataclass
class _Region:
    """Steps that can run as one, each as loops over the products' sums, and the steps that must then run later."""

    products: Products = field(default_factory=dict)
    members: dict[Step, list[Loop]] = field(default_factory=dict)
    later: StepSet = field(default_factory=StepSet)


def _kind(step: Projections) -> tuple[object, ...]:
    """What siblings have in common."""
    source = step.sources[0]
    return step.x, source.layout, source.weight.dtype, source.scales and source.scales.shape[0]


def _trimmed(loop: Loop, reads: list[View]) -> Loop:
    """A product's own store, without the columns that only absorbed loops took."""
    spans = []
    for view in reads:
        if (mapping := domain.locate(view, loop.out)) is None:
            return loop
        moves = zip(mapping.shape, mapping.moves, strict=True)
        reach = sum((size - 1) * move[1] for size, move in moves if move and move[0] == 1)
        spans += [mapping.origin[1], mapping.origin[1] + reach]
    return domain.narrow(loop, 1, min(spans), max(spans) + 1 - min(spans))


class _Fusion:
    def __init__(self, graph: Graph) -> None:
        self.steps, self._kept = graph.steps, {*graph.input_values(), *graph.output_values()}
        self._loaded = functools.cache(_loaded)
        self.lone = {step for step in self.steps if isinstance(step, Projections)}

    def _readers(self, value: Value) -> list[Step]:
        return [step for step in self.steps if value in self._loaded(step)]

    def _writers(self, value: Value) -> list[Step]:
        return [step for step in self.steps if value in step.writes()]

    def _absorbed(self, step: Step, region: _Region) -> list[Loop] | None:
        written = defaultdict[Buffer, list[Loop]](list)
        for loop in (loop for loops in region.members.values() for loop in loops):
            written[loop.out.buffer].append(loop)
        # The members of a region run in no order, so only a read of another's result can be allowed: it is inlined.
        in_place = any(not self._loaded(each).isdisjoint(step.writes()) for each in (step, *region.members))
        if in_place or any(write_alike(step, member) for member in region.members):
            return None
        writers = (other for value in self._loaded(step) & written.keys() for other in self._writers(value))
        if any(other not in region.members for other in writers) or len(region.members) >= _MAX_MEMBERS:
            return None
        products = dict(region.products)
        reader = over_sums(step, products) if isinstance(step, Projections) else step
        loops = inlined(reader, written) if isinstance(reader, Loop) and not reader.reduced else None
        region.products.update(products if loops else {})
        return loops

    def _grow(self, first: Projections, banned: set[Step]) -> _Region:
        region, made = _Region(), set[Value]()
        for step in self.steps[self.steps.index(first) :]:
            sibling = step in self.lone and isinstance(step, Projections) and _kind(step) == _kind(first)
            wanted = sibling or (isinstance(step, Loop) and not made.isdisjoint(self._loaded(step)))
            must_wait = region.later.conflicts_with(step)
            if wanted and step not in banned and not must_wait and (loops := self._absorbed(step, region)):
                region.members[step] = loops
                made.update(step.writes())
            elif must_wait or any(conflicts(step, member) for member in region.members):
                region.later.add(step)
        return region

    def _stores(self, region: _Region) -> Iterable[Loop]:
        """Those whose results are of use outside the region."""
        for step, loops in region.members.items():
            buffer = loops[0].out.buffer
            readers = [other for other in self._readers(buffer) if other not in region.members]
            reads = [v for other in readers for v in other.inputs() if isinstance(v, View) and v.buffer is buffer]
            plain = isinstance(step, Projections) and loops[0].out == step.stores[0].out and not loops[0].place
            if reads and plain and loops[0].out.covers_buffer and buffer not in self._kept:
                yield _trimmed(loops[0], reads)
            elif reads or buffer in self._kept:
                yield from loops

    def _prologue(self, first: Projections, region: _Region, read_by_stores: set[Value]) -> tuple[Loop, Expr] | None:
        """The loop that makes x for these products alone, and its value over (rows, depth)."""
        x = first.x.attr
        writers = self._writers(x.buffer)
        if len(writers) != 1 or not isinstance(loop := writers[0], Loop) or loop.place or x.buffer in self._kept:
            return None
        if x.buffer in read_by_stores or any(step not in region.members for step in self._readers(x.buffer)):
            return None
        following = self.steps[self.steps.index(loop) : max(map(self.steps.index, region.members)) + 1]
        if any(overwrites(step, loop) for step in following):
            return None
        simple = domain.simplify(loop)
        mapping, last = domain.locate(x, simple.out), simple.out.rank - 1
        if mapping is None or not simple.out.covers_buffer:
            return None
        along_rows = simple.reduced == (last,) and simple.shape[last] == first.depth and mapping.moves[1] == (last, 1)
        in_floats = all(node.dtype == "float32" for node in E.reductions(simple.value))
        if simple.reduced and not (along_rows and in_floats):
            return None
        return loop, domain.remap_value(simple.value, mapping)

    def fuse(self, first: Projections) -> bool:
        """Grows a region greedily, then drops its last offending steps until the rest has the form of branches."""
        banned: set[Step] = set()
        while first in (region := self._grow(first, banned)).members:
            branches, refused = as_branches(list(self._stores(region)), region.products, first.rows)
            if not refused:
                break
            culprits = [
                step
                for step, loops in region.members.items()
                if any(E.loads(loop.value, buffer) for loop in loops for buffer in refused)
            ]
            banned.add((culprits or [*region.members])[-1])
        else:
            return False
        fused = replace(first, branches=tuple(branches))
        read_by_stores = {value for store in fused.stores for value in store.reads()}
        prologue = self._prologue(first, region, read_by_stores)
        taken = [*(prologue[:1] if prologue else ()), *region.members]
        fused = replace(fused, x=prologue[1] if prologue else fused.x, origins=origins_of(taken))
        if len(taken) == 1:
            return False
        end = max(map(self.steps.index, region.members)) + 1
        others = [step for step in self.steps[:end] if step not in taken]
        before, after = ([step for step in others if (step in region.later) == late] for late in (False, True))
        self.steps = [*before, fused, *after, *self.steps[end:]]
        self.lone.difference_update(taken)
        return True


def _allow_early_weights(graph: Graph) -> None:
    """Under programmatic dependent launch, a kernel may prefetch weights before it waits for its predecessor.

    That is safe if no step writes them, and if it depends on a step of this graph, so that earlier calls have ended.
    """
    written: set[Value] = {value for step in graph.steps for value in step.writes()}
    made: set[Value] = set()
    for number, step in enumerate(graph.steps):
        if isinstance(step, Projections) and not made.isdisjoint(step.reads()):
            buffers: list[Buffer] = [v.buffer for source in step.sources for v in (source.weight, source.scales) if v]
            graph.steps[number] = replace(step, early_weights=written.isdisjoint(buffers))
        if not isinstance(step, Attention) or not made.isdisjoint(step.reads()):  # it admits successors at once
            made.update(value for value in step.writes() if not value.static)


def fuse_projections(graph: Graph, target: Target) -> None:
    uses, originals = Uses(graph), dict[Step, Step]()
    for number, step in enumerate(graph.steps):
        if not isinstance(step, Matmul) or step.x.buffer.static or step.is_quantized or step.exact:
            continue
        streams = streams_weights(target) and hint(step.columns) >= _MIN_COLUMNS
        exact = replace(step, tf32=False)  # eager may not round so few rows, and memory sets the pace anyway
        narrow = (streams and narrow_weights.as_projections(uses, exact)) or narrow_weights.as_dot_products(uses, step)
        if narrow:
            uses.put(number, narrow)
        elif streams and step.weight.buffer.static and (lone := from_matmul(exact)):
            uses.put(number, lone)
            originals[lone] = step
    uses.commit()
    remove_dead_steps(graph)
    fusion = _Fusion(graph)
    fused = [fusion.fuse(step) for step in graph.steps if step in fusion.lone and isinstance(step, Projections)]
    # A product that stands alone, such as a classifier's, stays a Matmul, which has more kinds of candidates.
    graph.steps = fusion.steps if any(fused) else [originals.get(step, step) for step in graph.steps]
    if any(fused):
        bundle_small_loops(graph)
    _allow_early_weights(graph)
