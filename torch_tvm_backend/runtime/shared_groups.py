"""One copy of each group of prepared weights on a GPU, however many shapes' programs prepare it.

A group comes with the samples that it was made from. So whichever program repairs it, all see it as it then is.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence

import torch

from ..compat import torch_internals
from .fingerprints import in_user_capture, taken_samples

_members: weakref.WeakValueDictionary[tuple[Hashable, int], torch.Tensor] = weakref.WeakValueDictionary()


def shared_group(
    recipe: str, rows: int, weights: Sequence[torch.Tensor], drafts: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """The samples and then the buffers: those that another program made by this recipe, else copies of the drafts."""
    may_share = bool(recipe) and not in_user_capture(drafts[0].device)
    key = (recipe, rows, *(weight.data_ptr() for weight in weights), *torch_internals.versions(weights))
    known = [tensor for n in range(1 + len(drafts)) if (tensor := _members.get((key, n))) is not None]
    if may_share and len(known) > len(drafts):
        return known
    copies = [draft.clone() for draft in drafts]
    group = [taken_samples(weights, rows, drafts[0].device), *copies]
    if may_share:
        _members.update({(key, number): tensor for number, tensor in enumerate(group)})
    return group


def forget_groups() -> None:
    _members.clear()
