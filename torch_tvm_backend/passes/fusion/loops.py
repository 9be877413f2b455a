"""Vertical fusion: loops into the loops that read them, and element-wise loops into their producers' epilogues.

t = x * 2; y = relu(t)            ->  y = relu(x * 2)                  (inline_producers)
t = matmul(x, w); y = gelu(t + b) ->  y = matmul(x, w) [gelu(sum + b)] (absorb_consumers)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.graph import Graph
from ...ir.hazards import Uses, dependencies
from ...ir.size import hint
from ...ir.steps import Loop, Step
from ...ir.target import Target
from ...ir.view import Buffer
from ...ops.contraction import Contraction
from ...ops.weight_gradient import WeightGradient

_MAX_NODES = 200  # in one fused expression
_MAX_EPILOGUE_NODES = 80  # an epilogue is unrolled over many accumulators
_CHEAP_NODES = 16  # a loop this small is worth recomputing for each reader


def _loads_of(loop: Loop, buffer: Buffer) -> list[Expr]:
    return [node for node in E.loads(loop.value) if node.attr.buffer is buffer]


def _is_cheap(loop: Loop, target: Target) -> bool:
    nodes = E.walk(loop.value)
    costly = E.LIBM if target.is_gpu else E.COSTLY
    return len(nodes) <= _CHEAP_NODES and not any(n.op in costly or (n.op == "load" and n.args) for n in nodes)


def _scatters_along(loop: Loop, reduced: tuple[int, ...]) -> bool:
    """A scatter behind a reduction stores one result for each row, and not a whole row, as a norm would give it."""
    return loop.place is not None and not E.varying_axes(loop.place).isdisjoint(reduced)


def _with_row_results(consumer: Loop, producer: Loop) -> Loop | None:
    """A reduction whose result is broadcast back over the same domain, as in a hand-written norm."""
    reads = _loads_of(consumer, producer.out.buffer)
    if consumer.reduced not in ((), producer.reduced) or any(read is not E.load(producer.out) for read in reads):
        return None
    if _scatters_along(consumer, producer.reduced):
        return None
    return replace(consumer, value=E.substitute(consumer.value, {reads[0]: producer.value}), reduced=producer.reduced)


def inlined(consumer: Loop, producer: Loop) -> Loop | None:
    producer = domain.simplify(producer)
    while reads := _loads_of(consumer, producer.out.buffer):
        if mapping := domain.locate(reads[0].attr, producer.out):
            value = E.substitute(consumer.value, {reads[0]: domain.remap_value(producer.value, mapping)})
            consumer = replace(consumer, value=value)
        elif split := domain.find_split(reads[0].attr, producer.out):
            axis, inner = split
            consumer = domain.split(consumer, axis, consumer.shape[axis] // inner, inner)
        else:
            return None
    return consumer


def _costs_no_traffic(loop: Loop, target: Target) -> bool:
    """Whether reading its operand takes less than reading its result, as with a cast to a wider type."""
    large = [node.attr for node in E.loads(loop.value) if hint(node.attr.distinct) * 8 >= hint(loop.out.numel)]
    return not loop.reduced and _is_cheap(loop, target) and sum(view.itemsize for view in large) < loop.out.itemsize


def _inline_one(uses: Uses, number: int, consumer: Loop, target: Target, training: bool) -> bool:
    for buffer in consumer.reads():
        source = uses.sole_writer(buffer)
        producer = None if source is None else uses.steps[source]
        if source is None or not isinstance(producer, Loop) or not producer.out.covers_buffer:
            continue
        reads = _loads_of(consumer, producer.out.buffer)
        private = uses.is_private_to(buffer, number)
        repeated = hint(consumer.out.numel) * len(reads) > 2 * hint(producer.out.numel)
        for_each_reader = not producer.reads() or (training and _costs_no_traffic(producer, target))
        if any(read.args for read in reads) or not (private or for_each_reader):
            continue
        if not uses.may_move(source, number, as_copy=True):
            continue
        if producer.reduced:
            fused = _with_row_results(consumer, producer) if private else None
        else:
            fused = inlined(consumer, producer) if _is_cheap(producer, target) or (private and not repeated) else None
        if fused and len(E.walk(fused.value)) <= _MAX_NODES:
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


def _with_absorbed_copy(producer: WeightGradient, consumer: Loop) -> Step | None:
    """It has no epilogue, but may store in any layout and float type."""
    source = consumer.value.attr if consumer.value.op == "load" and not consumer.value.args else None
    if source is None or not source.covers_buffer or source.distinct != consumer.out.numel:
        return None
    if (mapping := domain.locate(producer.out, source)) is None:
        return None
    return replace(producer, out=domain.remap(consumer, mapping).out, origins=producer.origins + consumer.origins)


def absorbed(producer: Step, consumer: Loop) -> Step | None:
    if isinstance(producer, WeightGradient):
        return _with_absorbed_copy(producer, consumer)
    host = producer.epilogue if isinstance(producer, Contraction) else producer
    if not isinstance(host, Loop) or (host is producer and not host.reduced) or not host.out.covers_buffer:
        return None
    reads = _loads_of(consumer, host.out.buffer)
    if (
        len(reads) != 1
        or reads[0].args
        or not reads[0].attr.covers_buffer
        or reads[0].attr.distinct != consumer.out.numel
    ):
        return None
    mapping = domain.locate(host.out, reads[0].attr)
    if mapping is None:
        return None
    moved = domain.remap(consumer, mapping)
    value = E.substitute(moved.value, dict.fromkeys(_loads_of(moved, host.out.buffer), host.value))
    if len(E.walk(value)) > _MAX_EPILOGUE_NODES or _scatters_along(moved, host.reduced):
        return None
    fused, origins = Loop(moved.out, value, host.reduced), producer.origins + consumer.origins
    return (
        replace(producer, epilogue=fused, origins=origins)
        if isinstance(producer, Contraction)
        else replace(fused, origins=origins)
    )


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
        sources = [uses.sole_writer(value) for value in step.reads() if uses.is_private_to(value, number)]
        movable = (n for n in sources if n is not None and may_absorb(uses.steps[n], step) and uses.may_move(n, number))
        # The producer that finishes last takes it, which leaves the others free to run alongside.
        for source in sorted(movable, key=lambda n: -depths[n]):
            if fused := absorbed(uses.steps[source], reshaped(step)):
                uses.remove(source)
                uses.put(number, fused)
                break
    uses.commit()
