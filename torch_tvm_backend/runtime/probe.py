"""Finds out by trying which of a plan's calls into PyTorch a CUDA graph can hold.

One that waits for the GPU makes its capture fail. One that launches a kernel on another stream is captured without
complaint, so its operands are poison during the capture, and its replay must then give what the plain call gave.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .capture import CaptureContext, capture
from .frame import copy_into, flat

_SLAB = 2**22  # elements


def _poisoned_like(tensor: torch.Tensor) -> torch.Tensor:
    """NaN, or for integers zero, which is safe as an index."""
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    flat(copy).view(torch.uint8).fill_(255 if tensor.is_floating_point() or tensor.is_complex() else 0)
    return copy


def _agree(got: torch.Tensor, want: torch.Tensor) -> bool:
    if want.numel() > _SLAB:  # the comparison takes a dozen times its operands' memory
        axis = want.shape.index(max(want.shape))
        return all(map(_agree, got.chunk(2, axis), want.chunk(2, axis)))
    if not (want.is_floating_point() or want.is_complex()):
        return torch.equal(got, want)
    kind = want.dtype if want.is_complex() else torch.float32
    got, want = got.to(kind), want.to(kind)  # library kernels that sum with atomics vary a little from run to run
    scale = float(want.abs().nan_to_num_(0, 0, 0).sum()) / max(want.numel(), 1)
    return torch.allclose(got, want, rtol=0.02, atol=0.02 * scale, equal_nan=True)


class Probe:
    """As a frame's `after_call`, it tries the calls numbered in `candidates`, and collects those that are `refused`."""

    def __init__(self, device: int, candidates: set[int]) -> None:
        self._context, self._candidates = CaptureContext(device), candidates
        self._verdicts: dict[str, bool] = {}
        self.refused: set[int] = set()

    def __call__(self, number: int, function: Callable[..., Any], operands: Any, results: dict[int, Any]) -> None:
        if number not in self._candidates:
            return
        kind = repr((function, tree_map_only(torch.Tensor, lambda t: (t.dtype, t.shape, t.stride()), operands)))
        if kind not in self._verdicts:
            self._verdicts[kind] = self._replays(function, operands, results)
        if not self._verdicts[kind]:
            self.refused.add(number)

    def _replays(self, function: Callable[..., Any], operands: Any, results: dict[int, torch.Tensor]) -> bool:
        # Inside a capture, memory-efficient attention hands its kernel the address of a seed that is on the CPU.
        if any(isinstance(operand, torch.Tensor) and not operand.is_cuda for operand in tree_leaves(operands)):
            return False
        returned: list[Any] = []
        try:
            args, kwargs = stand_ins = tree_map_only(torch.Tensor, _poisoned_like, operands)
            graph = capture(lambda _: returned.append(function(*args, **kwargs)), self._context, allocates=True)
            torch.cuda.default_stream().synchronize()  # where a kernel that escaped would be
            for stand_in, operand in zip(tree_leaves(stand_ins), tree_leaves(operands), strict=True):
                if isinstance(operand, torch.Tensor):
                    copy_into(stand_in, operand)
            graph.launch()
            return all(_agree(tree_leaves(returned)[place], want) for place, want in results.items())
        except RuntimeError:
            return False
