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


def is_users_capture(device: torch.device) -> bool:
    """The user's graph prepares the weights at each replay, and nothing may be read back meanwhile."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _sample_rows(weights: Sequence[torch.Tensor], rows: int) -> np.ndarray:
    samples = np.zeros((rows * ROW, 2), np.int64)
    for start, tensor in zip(range(0, rows * ROW, SAMPLES), weights, strict=False):
        addresses, masks = samples_of(tensor)
        samples[start : start + len(addresses)] = np.stack([addresses, masks << 32], 1)
    return samples


def taken_samples(weights: Sequence[torch.Tensor], rows: int, device: torch.device) -> torch.Tensor:
    """A group's rows of samples, with their bits. This waits for the work that the device has been given."""
    if is_users_capture(device):
        return torch.zeros(rows * ROW * 2, dtype=torch.int64, device=device)
    samples = torch.from_numpy(_sample_rows(weights, rows)).to(device)
    for tensor, own in zip(weights, samples.split(SAMPLES), strict=False):
        storage = tensor.untyped_storage()
        memory = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
        places = (own[:, :1] - storage.data_ptr() + torch.arange(4, device=device)).clamp(0, len(memory) - 1)
        own[:, 1] |= memory[places].view(torch.int32).squeeze(1) & own[:, 1] >> 32 & 0xFFFFFFFF
    return samples.cpu().to(device).flatten()


def make_table(
    form: Sequence[int],
    sampled: Sequence[Sequence[torch.Tensor]],
    jobs: Sequence[Sequence[tuple[int, Sequence[torch.Tensor]]]],
) -> torch.Tensor:
    """The table of a `Refresh` step. For each group, `sampled` has its weights, whose bits are yet to be taken, or
    else its samples, if those lie apart."""
    layout, device = TableForm(*form), sampled[0][0].device  # type: ignore[arg-type]
    if is_users_capture(device):
        return torch.zeros(layout.size, dtype=torch.int64, device=device)
    table = np.zeros(layout.size, np.int64)
    if layout.samples_apart:
        table[: layout.starts] = [samples.data_ptr() for (samples,) in sampled]
    else:
        table[: layout.starts] = np.concatenate([_sample_rows(weights, layout.rows) for weights in sampled]).ravel()
    table[layout.starts + 1 : layout.first_job] = np.cumsum([len(group) for group in jobs])
    rows = table[layout.first_job :][: layout.jobs * (1 + layout.operands)].reshape(layout.jobs, -1)
    for row, (recipe, operands) in zip(rows, (job for group in jobs for job in group), strict=True):
        row[: 1 + len(operands)] = recipe, *(operand.data_ptr() for operand in operands)
    return torch.from_numpy(table).to(device)
