"""Batch norm's gradient in training mode, which has no use for the running statistics.

Before: batch_norm_backward(grad, x, weight, running_mean, running_var, ...)
After:  batch_norm_backward(grad, x, weight, None, None, ...)
"""

from __future__ import annotations

import torch
from torch import fx

from .editing import argument, set_argument


def drop_running_statistics(graph: fx.Graph) -> None:
    """Each tensor that is saved costs the host an allocation and several checks in every step."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.native_batch_norm_backward.default):
        if argument(node, "train") is True:
            set_argument(node, "running_mean", None)
            set_argument(node, "running_var", None)
