"""Models to measure and tune, named by a short spec.

Importing this package does not import torch, so the command line can reject a typo at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch_tvm_backend.input_errors import InputError
from torch_tvm_backend.tools.models.parsing import parse_dtype, parse_shapes
from torch_tvm_backend.tools.models.specs import ModelRequest
from torch_tvm_backend.tools.models.workloads import WORKLOADS

if TYPE_CHECKING:
    import torch

    from torch_tvm_backend.tools.models.loader import Model

__all__ = ["WORKLOADS", "InputError", "ModelRequest", "load"]


def load(
    spec: str,
    shapes: str | Sequence[Sequence[int]] | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    batch: int | None = None,
) -> Model:
    """Build a model and its example inputs, the same on every call.

    `spec` is a workload's name, `torchvision:NAME`, `timm:NAME`, `hf:NAME`, `file.py:factory` or a `.pt2` export.
    `shapes` has one shape per input, and `batch` replaces the first dimension of each.
    `device` defaults to the GPU if there is one.
    """
    from torch_tvm_backend.tools.models.loader import load_request

    if isinstance(shapes, str):
        shapes = parse_shapes(shapes)
    request = ModelRequest(
        spec,
        shapes=tuple(tuple(shape) for shape in shapes or ()),
        dtype=None if dtype is None else parse_dtype(str(dtype)),
        device=None if device is None else str(device),
        batch=batch,
    )
    return load_request(request)
