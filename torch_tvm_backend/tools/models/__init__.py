"""Models to measure and tune, named by a short spec.

Importing this package does not import torch, so the command line can reject a typo at once.
"""

from typing import TYPE_CHECKING

from torch_tvm_backend.input_errors import InputError
from torch_tvm_backend.tools.models.specs import ModelRequest
from torch_tvm_backend.tools.models.workloads import WORKLOADS

if TYPE_CHECKING:
    from torch_tvm_backend.tools.models.loader import Model

__all__ = ["WORKLOADS", "InputError", "ModelRequest", "load"]


def load(spec: str, dtype: str | None = None, device: str | None = None) -> "Model":
    """Build a model and its example inputs, the same on every call. `spec` has one of `specs.SPEC_FORMS`.

    `dtype` is PyTorch's name for it. `device` defaults to the GPU if there is one.
    """
    from torch_tvm_backend.tools.models.loader import load_request

    return load_request(ModelRequest(spec, dtype=dtype, device=device))
