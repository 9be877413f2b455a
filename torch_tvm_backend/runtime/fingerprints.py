"""Samples of a weight's bits, which show a change that no version counter does.

Batch norm in training and any write through `.data` make such changes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ..ir.view import ceil_div
from ..ops.refresh import ROW, TableForm

_SAMPLED = 16  # elements of each weight
_GOLDEN_RATIO = 0.6180339887498949  # its multiples spread evenly, so that the samples line up with no row or column


def most_samples(itemsize: int) -> int:
    """Of one weight. A sample is a 32-bit word, so a wider element takes several."""
    return _SAMPLED * ceil_div(itemsize, 4)


def samples_of(tensor: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The address of an aligned 32-bit word for each sample, and the mask of the element's bits in it."""
    count, size = tensor.numel(), tensor.element_size()
    turns = np.arange(min(count, _SAMPLED))
    positions = (
        turns if count <= _SAMPLED else ((turns + turns * _GOLDEN_RATIO % 1) * (count / _SAMPLED)).astype(np.int64)
    )
    coordinates = np.unravel_index(positions, tuple(tensor.shape) or (1,))
    starts = tensor.data_ptr() + np.dot(tensor.stride() or (1,), coordinates) * size
    addresses = np.add.outer(starts, np.arange(0, size, 4)).ravel()
    return addresses & ~3, ((1 << 8 * min(size, 4)) - 1) << addresses % 4 * 8 & 0xFFFFFFFF


def in_user_capture(device: torch.device) -> bool:
    """The user's graph prepares the weights at each replay, and nothing may be read back meanwhile."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _places(weights: Sequence[torch.Tensor]) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each weight, with the start and the end of its room in the group's rows."""
    ends = itertools.accumulate((most_samples(tensor.element_size()) for tensor in weights), initial=0)
    return ((tensor, *room) for tensor, room in zip(weights, itertools.pairwise(ends), strict=True))


def _sample_rows(weights: Sequence[torch.Tensor], rows: int) -> np.ndarray:
    samples = np.zeros((rows * ROW, 2), np.int64)
    for tensor, start, _ in _places(weights):
        addresses, masks = samples_of(tensor)
        samples[start : start + len(addresses)] = np.stack([addresses, masks << 32], 1)
    return samples


def taken_samples(weights: Sequence[torch.Tensor], rows: int, device: torch.device) -> torch.Tensor:
    """A group's rows of samples, with their bits. This waits for the work that the device has been given."""
    if in_user_capture(device):
        return torch.zeros(rows * ROW * 2, dtype=torch.int64, device=device)
    samples = torch.from_numpy(_sample_rows(weights, rows)).to(device)
    for tensor, start, end in _places(weights):
        own, storage = samples[start:end], tensor.untyped_storage()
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
    if in_user_capture(device):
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
