"""Keeps attention on PyTorch's fused kernels."""

import torch
from torch import fx


def unblock_fused_attention(module: fx.GraphModule) -> None:
    """In Dynamo's graph, before AOTAutograd picks the kernel.

    The fused GPU kernels refuse a mask that is broadcast along the keys, which transformers builds under tracing,
    and attention then becomes float32 matmuls.
    """
    graph, changed = module.graph, False
    for node in graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention):
        mask = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
        example, result = (getattr(each, "meta", {}).get("example_value") for each in (mask, node))
        if example is None or result is None or not example.is_cuda or not example.dim():
            continue
        if not isinstance(example.stride(-1), int) or example.stride(-1) or not result.is_contiguous():
            continue
        with graph.inserting_before(node):
            node.replace_input_with(mask, graph.call_method("contiguous", (mask,)))
        with graph.inserting_after(node):  # later views were traced on the contiguous result
            dense = graph.call_method("contiguous")
        node.replace_all_uses_with(dense)
        dense.args = (node,)
        changed = True
    if changed:
        module.recompile()
