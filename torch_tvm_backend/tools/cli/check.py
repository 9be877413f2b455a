"""`torch-tvm check`, which needs no PyTorch."""

from pathlib import Path
from typing import Annotated

import typer

from torch_tvm_backend.input_errors import InputError
from torch_tvm_backend.tools.cli.console import print_error

EXAMPLES = "Example: torch-tvm check model.so"


def check(
    file: Annotated[Path, typer.Argument(metavar="FILE.so", help="A model that was exported with --target.")],
    device: Annotated[
        str | None, typer.Option("--device", metavar="DEVICE", help="cuda:N, among several GPUs.")
    ] = None,
) -> None:
    """Run an exported file's sample inputs, and compare with eager's answers.

    The file is code, so check only one that you trust.
    """
    from torch_tvm_backend.executor.model import load

    try:
        print(f"{load(file, device).check()}.")
    except (OSError, ValueError) as error:
        raise InputError(str(error)) from None
    except (RuntimeError, ImportError, IndexError, AssertionError) as error:
        print_error(str(error))
        raise typer.Exit(1) from None
