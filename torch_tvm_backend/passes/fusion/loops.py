"""Vertical fusion: loops into the loops that read them, and element-wise loops into their producers' epilogues.

t = x * 2; y = relu(t)            ->  y = relu(x * 2)                  (inline_producers)
t = matmul(x, w); y = gelu(t + b) ->  y = matmul(x, w) [gelu(sum + b)] (absorb_consumers)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.hazards import Uses, dependencies
from ...ir.size import hint
from ...ir.steps import Loop, Step
from ...ir.target import Target
from ...ir.view import View
from ...ops.contraction import Contraction
from ...ops.grouped_matmul import GroupedGradient, GroupedMatmul
from ...ops.weight_gradient import WeightGradient

Product = Contraction | GroupedMatmul | GroupedGradient
MAX_NODES = 200  # in one fused expression
_MAX_EPILOGUE_NODES = 80  # an epilogue is unrolled over many accumulators
_CHEAP_NODES = 16  # a loop this small is worth recomputing for each reader


def is_cheap(loop: Loop, target: Target) -> bool:
    nodes = E.walk(loop.value)
    costly = E.LIBM if target.is_gpu else E.COSTLY
    return len(nodes) <= _CHEAP_NODES and not any(n.op in costly or (n.op == "load" and n.args) for n in nodes)


def rereads(consumer: Loop, producer: Loop) -> bool:
    """Whether inlining would work out each of the producer's values more than twice."""
    return hint(consumer.out.numel) * len(E.loads(consumer.value, producer.out.buffer)) > 2 * hint(producer.out.numel)


def _scatters_along(loop: Loop, reduced: tuple[int, ...]) -> bool:
    """A scatter behind a reduction stores one result for each row, and not a whole row, as a norm would give it."""
    return loop.place is not None and not E.varying_axes(loop.place).isdisjoint(reduced)


def _with_row_results(consumer: Loop, producer: Loop) -> Loop | None:
    """A reduction whose result is broadcast back over the same domain, as in a hand-written norm."""
    reads = E.loads(consumer.value, producer.out.buffer)
    if consumer.reduced not in ((), producer.reduced) or any(read is not E.load(producer.out) for read in reads):
        return None
    if _scatters_along(consumer, producer.reduced):
        return None
    return replace(consumer, value=E.substitute(consumer.value, {reads[0]: producer.value}), reduced=producer.reduced)


def _through_padding(consumer: Loop, producer: Loop) -> Loop | None:
    """A reduction over a padded mask that follows from far smaller operands, as in `create_block_mask`."""
    reads, largest = E.loads(consumer.value, producer.out.buffer), domain.largest_load(producer)
    if not consumer.reduced or not producer.is_elementwise or producer.out.dtype != "bool" or len(reads) != 1:
        return None
    if largest and hint(largest.distinct) * 8 > hint(producer.out.numel):
        return None
    value = domain.padded_value(reads[0], producer)
    return replace(consumer, value=E.substitute(consumer.value, {reads[0]: value})) if value else None


def _costs_no_traffic(loop: Loop, target: Target) -> bool:
    """Whether reading its operand takes less than reading its result, as with a cast to a wider type."""
    large = [node.attr for node in E.loads(loop.value) if hint(node.attr.distinct) * 8 >= hint(loop.out.numel)]
    return not loop.reduced and is_cheap(loop, target) and sum(view.itemsize for view in large) < loop.out.itemsize


def _inline_one(uses: Uses, number: int, consumer: Loop, target: Target, training: bool) -> bool:
    for buffer in consumer.reads():
        source = uses.sole_writer(buffer)
        producer = None if source is None else uses.steps[source]
        if source is None or not isinstance(producer, Loop) or not producer.out.covers_buffer:
            continue
        reads = E.loads(consumer.value, producer.out.buffer)
        private = uses.is_private_to(buffer, number)
        repeated = rereads(consumer, producer)
        for_each_reader = not producer.reads() or (training and _costs_no_traffic(producer, target))
        is_gathered = any(read.args for read in reads)
        if not (private or (for_each_reader and not is_gathered)):
            continue
        if not uses.may_move(source, number, as_copy=True):
            continue
        if is_gathered:
            fused = None if repeated else _through_padding(consumer, producer)
        elif producer.reduced:
            fused = _with_row_results(consumer, producer) if private else None
        else:
            is_worth_it = is_cheap(producer, target) or (private and not repeated)
            fused = domain.inlined(consumer, producer) if is_worth_it else None
        if fused and len(E.walk(fused.value)) <= MAX_NODES:
            uses.put(number, replace(fused, origins=producer.origins + consumer.origins))
            if private:
                uses.remove(source)
            return True
    return False


def inline_producers(graph: Graph, target: Target) -> None:
    """Last step first, so that a value with several readers becomes private once they have merged."""
    uses = Uses(graph)
    for number in reversed(range(len(graph.steps))):
        while isinstance(step := uses.steps.get(number), Loop):
            if not _inline_one(uses, number, step, target, graph.training):
                break
    uses.commit()


def over_points_of(out: View, consumer: Loop) -> Loop | None:
    """The consumer over the points of `out`, if it reads each element of that buffer once."""
    reads = [node.plain_view for node in E.loads(consumer.value, out.buffer)]
    if len(reads) != 1 or not (read := reads[0]) or not read.covers_buffer or read.distinct != consumer.out.numel:
        return None
    mapping = domain.locate(out, read)
    return domain.remap(consumer, mapping) if mapping else None


def absorbed(producer: Step, consumer: Loop) -> Step | None:
    """A product or a reduction with `consumer` as its epilogue."""
    origins = producer.origins + consumer.origins
    if isinstance(producer, WeightGradient):  # it has no epilogue, but may store in any layout and float type
        moved = over_points_of(producer.out, consumer) if consumer.value.plain_view else None
        return replace(producer, out=moved.out, origins=origins) if moved else None
    if isinstance(producer, GroupedMatmul | GroupedGradient) and consumer.place:  # their kernels store whole tiles
        return None
    host = producer.epilogue if isinstance(producer, Product) else producer
    if not isinstance(host, Loop) or (host is producer and not host.reduced) or not host.out.covers_buffer:
        return None
    if (moved := over_points_of(host.out, consumer)) is None:
        return None
    value = E.substitute(moved.value, dict.fromkeys(E.loads(moved.value, host.out.buffer), host.value))
    if len(E.walk(value)) > _MAX_EPILOGUE_NODES or _scatters_along(moved, host.reduced):
        return None
    fused = Loop(moved.out, value, host.reduced)
    return replace(replace(producer, epilogue=fused) if isinstance(producer, Product) else fused, origins=origins)


def absorb_consumers(
    graph: Graph,
    may_absorb: Callable[[Step, Loop], bool] = lambda *_: True,
    reshaped: Callable[[Loop], Loop] = domain.simplify,
) -> None:
    uses = Uses(graph)
    depths: list[int] = []
    for needs in dependencies(graph.steps):
        depths.append(1 + max((depths[n] for n in needs), default=0))
    for number, step in enumerate(graph.steps):
        if not isinstance(step, Loop) or step.reduced:
            continue
        # The producer that finishes last takes it, which leaves the others free to run alongside.
        for source, producer in sorted(uses.private_producers(number, Step), key=lambda found: -depths[found[0]]):
            if may_absorb(producer, step) and (fused := absorbed(producer, reshaped(step))):
                uses.fuse([source], number, fused)
                break
    uses.commit()
