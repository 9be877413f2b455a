"""Whether a pass may be one of two that have to draw the same random numbers, as under an activation checkpoint.

The other one may run in PyTorch, so such a pass keeps PyTorch's attention with dropout, whose mask ours cannot draw.
"""

from __future__ import annotations

import threading

from ..compat.torch_internals import is_in_backward_pass, saved_tensor_hooks_active

# Set once a compiled graph has PyTorch's op. Gradient caching repeats such a pass, and shows no other sign.
pytorch_drops_attention = threading.Event()


def may_be_recomputed() -> bool:
    """A checkpoint has hooks in both passes or, if it is reentrant, no gradients until its backward pass."""
    return saved_tensor_hooks_active() or is_in_backward_pass() or pytorch_drops_attention.is_set()
