"""The key of PyTorch's AOTAutograd cache, which knows all that tracing depends on. Only Inductor's result is cached."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor.codecache import FxGraphHashDetails

log = logging.getLogger(__name__)
# Ordinary models use these, and the allow-lists of some releases lack them. Their effect follows from their arguments,
# and from the dtype of autocast, which our key has.
_ALSO_ALLOWED = (
    "torch.amp.autocast_mode._enter_autocast",
    "torch.amp.autocast_mode._exit_autocast",
    "torch.autograd.grad_mode._enter_inference_mode",
    "torch.autograd.grad_mode._exit_inference_mode",
    "torch.nn.attention._backend_from_string",
    "torch.nn.attention._sdpa_kernel",
    "torch._check",
)
# The user's settings for Inductor neither widen the allow-list nor switch it off.
_INDUCTOR_SETTINGS = {
    "freezing": False,
    "fx_graph_cache": True,
    "unsafe_marked_cacheable_functions": dict.fromkeys(_ALSO_ALLOWED, ""),
}


class _GraphAndInputs(FxGraphHashDetails):
    """In place of Inductor's part of the key, which hashes all of PyTorch's source and has the number of threads."""

    def __init__(self, gm: fx.GraphModule, example_inputs: Sequence[Any], *_: Any, **__: Any) -> None:
        self.gm, self.example_inputs = gm, list(example_inputs)


class _Details(autograd_cache.AOTAutogradCacheDetails, _GraphAndInputs):
    def get_triton_source_codes_from_gm(self, gm: fx.GraphModule) -> list[str]:
        return []  # only custom ops have any, and looking imports Inductor's code generators


def autograd_key(module: fx.GraphModule) -> str | None:
    """From the fake inputs, whose sizes are symbolic where the graph's are."""
    examples = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    try:
        with (
            torch._inductor.config.patch(_INDUCTOR_SETTINGS),
            torch._functorch.config.patch(autograd_cache_normalize_inputs=False),  # it generates the code twice more
            autograd_cache.sanitize_gm_for_cache(module),
        ):
            autograd_cache.check_cacheable(module)
            details = _Details(module, examples, None, {})  # type: ignore[arg-type]
            return autograd_cache.AOTAutogradCachePickler(module).get_hash(details)
    except Exception as error:  # a refusal has one of several classes
        log.info("the graph is not saved, because PyTorch's cache has no key for it: %r", error)
        return None
