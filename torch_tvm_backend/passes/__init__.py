"""Rewrites of the strided graph, and the plan for running it."""

from ..ir.graph import Graph
from ..ir.target import Target
from .bundles import batch_loose_loops
from .cleanup import remove_dead_steps
from .conv_neighbours import fuse_around_convs, gather_before_widening
from .fuse import absorb_consumers, inline_producers
from .gated import pair_gated_matmuls
from .halves import join_halves
from .in_place import write_in_place
from .modulation import absorb_modulations
from .projections import fuse_projections
from .quantization import fuse_row_quantization, narrow_integer_sums, share_repeated_loops
from .quantized_siblings import merge_quantized_siblings
from .relocate import merge_sibling_matmuls, read_through_copies, write_into_concatenations
from .rotary import fuse_rotations
from .scans import fuse_scans
from .siblings import fuse_siblings
from .weights import mark_static


def optimize(graph: Graph, target: Target, *, freeze: bool) -> None:
    remove_dead_steps(graph)
    share_repeated_loops(graph)
    narrow_integer_sums(graph)
    if target.is_gpu:
        gather_before_widening(graph)
    inline_producers(graph, target)
    absorb_consumers(graph)
    inline_producers(graph, target)
    fuse_scans(graph)
    read_through_copies(graph)
    write_into_concatenations(graph)
    mark_static(graph)
    if freeze and target.is_gpu:
        merge_sibling_matmuls(graph)
        if merge_quantized_siblings(graph):
            read_through_copies(graph)
    if target.is_gpu:
        if join_halves(graph):
            inline_producers(graph, target)
        fuse_rotations(graph, target)
        pair_gated_matmuls(graph, target)
        fuse_row_quantization(graph)
        fuse_around_convs(graph, target)
        absorb_modulations(graph)
    write_in_place(graph)
    if graph.training:
        fuse_siblings(graph, target)
    if graph.training and target.is_gpu:
        batch_loose_loops(graph)
    mark_static(graph)
    fuse_projections(graph, target)
