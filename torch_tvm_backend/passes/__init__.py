"""Rewrites of the strided graph. `optimize` is the entry point, and `_passes` gives the reasons for their order.

A pass takes the graph and edits its list of steps. It asks `ir/hazards.py` before it moves one, and knows no kernel:
where a fusion is of use only with a kernel for it, the pass asks `has_kernel`.
"""

import logging
from collections.abc import Callable, Collection
from functools import partial

from ..errors import CompileError
from ..ir.graph import Graph
from ..ir.size import SizeDependent
from ..ir.steps import Step
from ..ir.target import Feature, Target
from ..ir.validator import InvalidGraph, Validator
from .fusion.attention_patterns import fuse_attention
from .fusion.bundles import batch_loose_loops, bundle_lone_loops
from .fusion.chains import chain_products
from .fusion.conv_neighbours import fold_into_convs, pool_in_depthwise_convs
from .fusion.counting import sort_by_counting
from .fusion.float8_attention import attend_in_float8
from .fusion.gated import pair_gated_experts, pair_gated_matmuls
from .fusion.gathered_rows import gather_in_grouped_products, weigh_rows_in_their_sum
from .fusion.gathered_weights import read_weights_in_place
from .fusion.head_norms import fuse_head_norms
from .fusion.loops import absorb_consumers, inline_producers
from .fusion.modulation import absorb_modulations
from .fusion.narrow_weights import widen_experts_where_used
from .fusion.paged_keys import read_pages
from .fusion.projections import fuse_projections
from .fusion.quantization import fuse_row_quantization, narrow_integer_sums, share_repeated_loops
from .fusion.rotary import fuse_rotations
from .fusion.scans import fuse_scans
from .fusion.scattered_sums import fuse_scattered_sums
from .fusion.sibling_matmuls import merge_sibling_matmuls
from .fusion.siblings import fuse_siblings
from .fusion.state_updates import fuse_state_updates
from .fusion.summed_convs import join_summed_convs
from .fusion.top_rows import fuse_top_rows
from .memory.in_place import copy_remaining_versions, write_in_place
from .memory.relocate import read_through_copies, write_into_concatenations
from .memory.waits import sink_waits
from .memory.weights import mark_static
from .simplify.attention_biases import inline_biases
from .simplify.attention_operands import BandFinder, simplify_attention
from .simplify.dead_code import remove_dead_steps
from .simplify.filled_slices import stack_filled_slices
from .simplify.halves import join_halves
from .simplify.summed_products import multiply_summed_products
from .simplify.widening import gather_before_widening

log = logging.getLogger(__name__)
Pass = Callable[[Graph], None]
HasKernel = Callable[[Step], bool]


def _passes(
    target: Target, freeze: bool, training: bool, float8: bool, has_kernel: HasKernel, find_band: BandFinder
) -> list[tuple[Pass, bool]]:
    """Each with whether it applies."""
    gpu, inline = target.is_gpu, partial(inline_producers, target=target)
    return [
        # Patterns are matched first, while each ATen op is still a step of its own.
        (partial(fuse_attention, find_band=find_band, has_kernel=has_kernel), gpu),
        (partial(inline_biases, find_band=find_band), target.has(Feature.MMA_BFLOAT16)),
        (partial(simplify_attention, find_band=find_band), True),
        (partial(read_pages, has_kernel=has_kernel), True),
        (partial(multiply_summed_products, has_kernel=has_kernel), True),
        (partial(read_weights_in_place, on_gpu=gpu), not training),  # a backward pass needs the gathered weights
        (stack_filled_slices, not training),
        (remove_dead_steps, True),  # a dead reader would keep its producer from being fused
        (share_repeated_loops, True),
        # Inlining would make these producers store 32 bits for each element.
        (narrow_integer_sums, True),
        (gather_before_widening, gpu),
        # Chains of loops collapse before they become epilogues, which may leave a value with one reader again.
        (inline, True),
        (absorb_consumers, True),
        (pair_gated_experts, gpu),
        (gather_in_grouped_products, gpu),  # once the gate is no second reader of the rows
        (weigh_rows_in_their_sum, training),
        (inline, True),
        (fuse_scans, True),
        (partial(join_summed_convs, target=target), gpu and not training),  # it leaves a concatenation
        # Only the copies that fusion has left are worth removing: a moved buffer has several writers, and cannot fuse.
        (read_through_copies, True),
        (write_into_concatenations, True),
        # Groups are made of finished epilogues, and need to know the weights. Rotations read the merged products.
        (mark_static, True),
        (partial(sort_by_counting, has_kernel=has_kernel), gpu),
        (partial(widen_experts_where_used, has_kernel=has_kernel), True),
        (merge_sibling_matmuls, gpu and freeze),
        (partial(join_halves, target=target), gpu),
        (partial(fuse_rotations, has_kernel=has_kernel), gpu),
        (fuse_head_norms, gpu and not training),
        (partial(attend_in_float8, has_kernel=has_kernel), float8 and not training),  # it extends those norms
        (partial(pair_gated_matmuls, has_kernel=has_kernel), gpu),
        (fuse_row_quantization, gpu),
        (partial(fold_into_convs, target=target), gpu),
        (partial(pool_in_depthwise_convs, has_kernel=has_kernel), gpu),
        (absorb_modulations, gpu),  # late, since its lookups would hide the patterns above
        (partial(fuse_top_rows, has_kernel=has_kernel), gpu),
        # Up to here each element is written once. The fusions that follow write state in place themselves.
        (write_in_place, True),
        (copy_remaining_versions, True),
        # These three come after that, since they keep state on chip and have to see where it is overwritten.
        (partial(chain_products, target=target, has_kernel=has_kernel), gpu and not training),
        (partial(fuse_state_updates, has_kernel=has_kernel), gpu and not training),
        (partial(fuse_scattered_sums, has_kernel=has_kernel), gpu),
        (partial(fuse_siblings, target=target), training or gpu),
        (batch_loose_loops, training and gpu),
        (mark_static, True),  # again, for the buffers that are new
        (partial(fuse_projections, target=target), True),
        (bundle_lone_loops, gpu and not training),
        (sink_waits, True),  # last, since other passes would move its readers and the steps that it overlaps
    ]


def optimize(
    graph: Graph,
    target: Target,
    *,
    freeze: bool,
    has_kernel: HasKernel,
    find_band: BandFinder,
    excluded: Collection[str] = (),
    float8: bool = False,
) -> None:
    """The graph is validated after each pass that changed it. An error names the pass, which may then be `excluded`."""
    graph.validate = Validator(graph).check
    graph.validate(graph)
    for run, applies in _passes(target, freeze, graph.training, float8, has_kernel, find_band):
        name, before = f"pass {getattr(run, 'func', run).__name__}", list(graph.steps)
        if not applies or (name in excluded and run not in (mark_static, copy_remaining_versions)):
            continue
        try:
            run(graph)
            if graph.steps != before:
                graph.validate(graph)
        except SizeDependent as unknown:
            log.info("the %s is skipped, because it needs to know %s", name, unknown, exc_info=True)
            graph.steps = before
        except InvalidGraph as error:
            raise CompileError.in_pass(name, error.origins, str(error)) from error
        except Exception as error:
            raise CompileError.in_pass(name, (), repr(error)) from error
