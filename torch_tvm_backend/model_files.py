"""Models that PyTorch has saved: exported programs and TorchScript."""

from __future__ import annotations

import os
import warnings
import zipfile
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from .errors import ExportError

_SAVE = "save the PyTorch model with torch.export.save or torch.jit.save"


def load_model(path: str | os.PathLike[str], device: torch.device | None = None) -> ExportedProgram | nn.Module:
    """`device` is for TorchScript, whose constants cannot be moved later."""
    if str(path).endswith(".onnx"):
        raise ExportError(f"{path} is an ONNX file, and only PyTorch's models can be read; {_SAVE}")
    names: set[str] = set()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
    if not names or ("data.pkl" in names and "constants.pkl" not in names):  # the latter is from `torch.save`
        raise ExportError(f"{path} is not an exported program or a TorchScript file; {_SAVE}")
    try:
        return torch.jit.load(path, device) if "constants.pkl" in names else torch.export.load(path)
    except Exception as error:
        raise ExportError(f"cannot load {path} ({error}); {_SAVE}, under this version of PyTorch") from error


def from_torchscript(model: torch.jit.ScriptModule, args: tuple[Any, ...]) -> nn.Module:
    """The result takes other sizes too where the model does, but an axis that has size 1 in `args` keeps it."""
    from .compat.torchscript import TS2EPConverter

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Manually populate")  # of each weight that the graph does not read
            return TS2EPConverter(model, args).convert().module()
    except Exception as error:
        raise ExportError(f"PyTorch cannot convert the TorchScript model: {error}") from error
