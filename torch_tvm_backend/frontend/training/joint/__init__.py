"""Rewrites of AOTAutograd's joint graph, where an op and its gradient can be changed together before partitioning."""

from torch import fx

from .attention import simplify_attention
from .batch_norm import drop_running_statistics
from .cross_entropy import fuse_cross_entropy
from .permutations import gather_permuted_gradients
from .recomputing import drop_detaches, forbid_recomputing_from_visible_tensors
from .slices import concatenate_slice_gradients, stack_select_gradients
from .tied_weights import scatter_into_other_gradient


def rewrite(joint: fx.GraphModule) -> None:
    drop_detaches(joint.graph)
    simplify_attention(joint)
    drop_running_statistics(joint.graph)
    fuse_cross_entropy(joint.graph)
    gather_permuted_gradients(joint.graph)
    scatter_into_other_gradient(joint.graph)
    concatenate_slice_gradients(joint.graph)
    stack_select_gradients(joint.graph)
    joint.graph.eliminate_dead_code()
    forbid_recomputing_from_visible_tensors(joint.graph)
    joint.recompile()
