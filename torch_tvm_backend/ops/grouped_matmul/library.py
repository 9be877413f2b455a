"""A grouped product as one matmul for each group, which is both a candidate and the reference."""

from __future__ import annotations

import itertools

import torch


def group_by_group(
    x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor, dtype: torch.dtype | None = None
) -> torch.Tensor:
    out = x.new_empty(len(x), weight.shape[2], dtype=dtype)
    bounds = itertools.accumulate([0, *ends.tolist()[:-1], len(x)], max)
    for group, (start, end) in enumerate(itertools.pairwise(bounds)):
        if len(rows := x[start:end]):
            torch.mm(rows.to(out.dtype), weight[group].to(out.dtype), out=out[start:end])
    return out
