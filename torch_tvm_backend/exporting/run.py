"""`torch_tvm_backend.export`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from ..errors import ExportError
from ..executor.file_format import weights_beside
from ..options import parse_options
from ..toolchain.requirements import import_tvm


def export(
    model: nn.Module | ExportedProgram | str | os.PathLike[str],
    inputs: Any,
    path: str | os.PathLike[str],
    options: Mapping[str, Any] | None = None,
) -> Path:
    """Writes the model, with its weights, as a TVM module that runs without PyTorch. Returns the file's path.

    `model` is a module, an exported program, or the path of a `.pt2` file. `inputs` is a tensor, a tuple of arguments
    or a dict of keyword arguments, or a list of these with one for each set of shapes. For an exported program, None
    stands for its own example. The model runs on the device that its tensors are on. `options` are the backend's.
    """
    chosen, path = parse_options(options), Path(path)
    if path.suffix != ".so":
        raise ValueError(f"TVM loads a library only if its name ends in .so, and {path.name!r} does not")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent}")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder")
    import_tvm()
    from .stages import write_checked

    if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        raise ExportError("cannot export under autocast; convert the model, or use the option 'precision'")
    with tempfile.TemporaryDirectory(prefix=".torch-tvm-", dir=path.parent) as folder:
        draft = Path(folder, path.name).absolute()
        write_checked(model, inputs, draft, chosen)
        if weights_beside(draft).exists():
            os.replace(weights_beside(draft), weights_beside(path))
        os.replace(draft, path)
    return path
