"""`torch-tvm doctor`."""

import typer

from torch_tvm_backend.tools.cli import arguments
from torch_tvm_backend.tools.cli.console import configure_logging

EXAMPLES = "Example: torch-tvm doctor"


def doctor(verbose: arguments.Verbose = False) -> None:
    """Check the installation by building and running kernels."""
    configure_logging(verbose)
    from torch_tvm_backend.tools.doctor import examine

    failed = False
    for finding in examine():
        print(f"{finding.status:<8}{finding.subject:<13}{finding.detail}", flush=True)
        failed = failed or finding.status == "failed"
    raise typer.Exit(int(failed))
