"""Rewrites of the strided graph, and the plan for running it."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

from ..errors import CompileError
from ..ir.graph import Graph
from ..ir.target import Target
from ..ir.validator import InvalidGraph, Validator
from .fusion.attention_patterns import fuse_attention
from .fusion.bundles import batch_loose_loops
from .fusion.conv_neighbours import fuse_around_convs, gather_before_widening
from .fusion.gated import pair_gated_matmuls
from .fusion.loops import absorb_consumers, inline_producers
from .fusion.modulation import absorb_modulations
from .fusion.projections import fuse_projections
from .fusion.quantization import fuse_row_quantization, narrow_integer_sums, share_repeated_loops
from .fusion.quantized_siblings import merge_quantized_siblings
from .fusion.rotary import fuse_rotations
from .fusion.scans import fuse_scans
from .fusion.siblings import fuse_siblings
from .memory.in_place import copy_remaining_versions, write_in_place
from .memory.relocate import merge_sibling_matmuls, read_through_copies, write_into_concatenations
from .memory.weights import mark_static
from .simplify.attention_operands import BandFinder, simplify_attention
from .simplify.dead_code import remove_dead_steps
from .simplify.halves import join_halves

Pass = Callable[[Graph], object]


def _pipeline(graph: Graph, target: Target, freeze: bool, find_band: BandFinder) -> Iterator[Pass]:
    gpu = target.is_gpu
    inline = partial(inline_producers, target=target)
    if gpu:
        yield partial(fuse_attention, find_band=find_band)
    yield from (partial(simplify_attention, find_band=find_band), remove_dead_steps)
    yield from (share_repeated_loops, narrow_integer_sums)
    if gpu:
        yield gather_before_widening
    yield from (inline, absorb_consumers, inline, fuse_scans, read_through_copies, write_into_concatenations)
    yield mark_static
    if gpu and freeze:
        yield merge_sibling_matmuls
        before = graph.steps
        yield merge_quantized_siblings
        if graph.steps != before:
            yield read_through_copies
    if gpu:
        before = graph.steps
        yield join_halves
        if graph.steps != before:
            yield inline
        yield from (partial(fuse_rotations, target=target), partial(pair_gated_matmuls, target=target))
        yield from (fuse_row_quantization, partial(fuse_around_convs, target=target), absorb_modulations)
    yield from (write_in_place, copy_remaining_versions)
    if graph.training:
        yield partial(fuse_siblings, target=target)
    if graph.training and gpu:
        yield batch_loose_loops
    yield from (mark_static, partial(fuse_projections, target=target))


def check_graph(validator: Validator, graph: Graph) -> None:
    """Outside any pass, so the step itself is to blame."""
    try:
        validator.check(graph)
    except InvalidGraph as error:
        raise CompileError.about(error.origins, "a graph", str(error)) from error


def optimize(
    graph: Graph,
    target: Target,
    *,
    freeze: bool,
    find_band: BandFinder = lambda *_: None,
    excluded: Collection[str] = (),
) -> Validator:
    """The validator checks the graph after each pass that changed it. A pass that fails is named in the error, and
    is skipped if it is `excluded` the next time."""
    validator = Validator(graph)
    check_graph(validator, graph)
    for run in _pipeline(graph, target, freeze, find_band):
        name, before = f"pass {getattr(run, 'func', run).__name__}", list(graph.steps)
        if name in excluded and run not in (mark_static, copy_remaining_versions):
            continue
        try:
            run(graph)
            if graph.steps != before:
                validator.check(graph)
        except InvalidGraph as error:
            raise CompileError.in_pass(name, error.origins, str(error)) from error
        except Exception as error:
            raise CompileError.in_pass(name, (), repr(error)) from error
    return validator
