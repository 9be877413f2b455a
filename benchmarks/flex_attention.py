"""Times flex_attention's kernels on a GPU against Inductor's, for docs/attention.md. Arguments pick variants."""

import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.profiler import ProfilerActivity, profile

VARIANTS = ("causal", "sliding", "prefix", "alibi", "softcap", "documents")
HEADS, FEATURES, TOKENS = 16, 128, 16384


def variant(name: str, length: int) -> tuple[Any, Any]:
    """Its score_mod and its BlockMask."""
    torch.manual_seed(0)
    document = (torch.rand(length, device="cuda") < 8 / length).cumsum(0)
    slopes, prefix = torch.exp2(-torch.arange(1, HEADS + 1, device="cuda") / 2), length // 4
    window = min(1024, prefix)
    masks = {
        "sliding": lambda b, h, q, k: (q >= k) & (q - k < window),
        "prefix": lambda b, h, q, k: (q >= k) | (k < prefix),
        "documents": lambda b, h, q, k: (q >= k) & (document[q] == document[k]),
    }
    scores = {"alibi": lambda s, b, h, q, k: s + slopes[h] * (k - q), "softcap": lambda s, *_: 30 * torch.tanh(s / 30)}
    mask = masks.get(name, lambda b, h, q, k: q >= k)
    return scores.get(name), create_block_mask(mask, None, None, length, length, "cuda")


def passes(attend: Callable[..., Any], length: int) -> tuple[list[torch.Tensor], Callable[[], Any], Callable[[], Any]]:
    """The operands and the result's gradient, and a call of each pass."""
    shape = (max(1, TOKENS // length), HEADS, length, FEATURES)
    *operands, gradient = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(4))
    leaves = [each.clone().requires_grad_() for each in operands]
    backward = partial(torch.autograd.grad, attend(*leaves), leaves, gradient, retain_graph=True)
    return [*operands, gradient], partial(torch.no_grad()(attend), *operands), backward


def busy_us(call: Callable[[], Any]) -> float:
    """The time in which any of a call's kernels runs."""
    call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    total = end = 0.0
    kernels = (event.time_range for event in profiler.events() if event.device_type.name == "CUDA")
    for start, stop in sorted((each.start, each.end) for each in kernels):
        total, end = total + max(0, stop - max(start, end)), max(end, stop)
    return total


if __name__ == "__main__":
    torch._functorch.config.donated_buffer = False  # with it, Inductor refuses to keep the graph
    print(torch.cuda.get_device_name(), "(forward and backward in µs: ours, then Inductor's)")
    for name in sys.argv[1:] or VARIANTS:
        for length in (1024, 8192, 32768):
            (score_mod, block_mask), times = variant(name, length), []
            for backend in ("tvm", "inductor"):
                torch.compiler.reset()
                compiled = torch.compile(flex_attention, backend=backend, dynamic=False)
                calls = passes(partial(compiled, score_mod=score_mod, block_mask=block_mask), length)[1:]
                times += [round(statistics.median(busy_us(call) for _ in range(3))) for call in calls]
            print(name, length, *times, flush=True)
