"""Samples of a weight's bits, which show a change that no version counter does.

A fused optimizer, batch norm in training and any write through `.data` make such changes.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from ..ir.refresh import ROW, TableForm

SAMPLES = 16  # of each weight
_GOLDEN_RATIO = 0.6180339887498949  # its multiples spread evenly, so that the samples line up with no row or column


def samples_of(tensor: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The address of an aligned 32-bit word for each sample, and the mask of the element's bits in it."""
    count, size = tensor.numel(), tensor.element_size()
    turns = np.arange(min(count, SAMPLES))
    positions = (
        turns if count <= SAMPLES else ((turns + turns * _GOLDEN_RATIO % 1) * (count / SAMPLES)).astype(np.int64)
    )
    coordinates = np.unravel_index(positions, tuple(tensor.shape) or (1,))
    addresses = tensor.data_ptr() + np.dot(tensor.stride() or (1,), coordinates) * size
    return addresses & ~3, ((1 << 8 * min(size, 4)) - 1) << addresses % 4 * 8 & 0xFFFFFFFF


def make_table(
    form: Sequence[int],
    weights: Sequence[Sequence[torch.Tensor]],
    jobs: Sequence[Sequence[tuple[int, Sequence[torch.Tensor]]]],
) -> torch.Tensor:
    """The table of a `Refresh` step, from each group's weights and jobs. The samples' bits are yet to be taken."""
    layout, device = TableForm(*form), weights[0][0].device
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # the user's graph prepares at each replay
        return torch.zeros(layout.size, dtype=torch.int64, device=device)
    table = np.zeros(layout.size, np.int64)
    samples = table[: layout.starts].reshape(layout.groups, layout.rows * ROW, 2)
    for group, tensors in zip(samples, weights, strict=True):
        addresses, masks = (np.concatenate(part) for part in zip(*map(samples_of, tensors), strict=True))
        group[: len(addresses)] = np.stack([addresses, masks << 32], 1)
    table[layout.starts + 1 : layout.first_job] = np.cumsum([len(group) for group in jobs])
    rows = table[layout.first_job :].reshape(layout.jobs, 1 + layout.operands)
    for row, (recipe, operands) in zip(rows, (job for group in jobs for job in group), strict=True):
        row[: 1 + len(operands)] = recipe, *(operand.data_ptr() for operand in operands)
    return torch.from_numpy(table).to(device)
