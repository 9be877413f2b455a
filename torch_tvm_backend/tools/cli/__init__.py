"""The `torch-tvm` command. Nothing here imports torch, so that `--help` answers at once."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from torch_tvm_backend import __version__
from torch_tvm_backend.errors import CompileError, ExportError, ToolchainError
from torch_tvm_backend.input_errors import InputError
from torch_tvm_backend.tools.cli import bench, cache, check, explain, export, warmup
from torch_tvm_backend.tools.cli.arguments import Verbose
from torch_tvm_backend.tools.cli.console import configure_logging, print_error
from torch_tvm_backend.tools.doctor import examine

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command(epilog=bench.EXAMPLES)(bench.bench)
app.command(epilog=explain.EXAMPLES)(explain.explain)
app.command(epilog=warmup.EXAMPLES)(warmup.warmup)
app.command(epilog=export.EXAMPLES)(export.export)
app.command(epilog=check.EXAMPLES)(check.check)
app.add_typer(cache.app, name="cache")


@app.command(epilog="Example: torch-tvm doctor")
def doctor(verbose: Verbose = False) -> None:
    """Check the installation by building and running kernels."""
    configure_logging(verbose)
    failed = False
    for finding in examine():
        print(f"{finding.status:<8}{finding.subject:<13}{finding.detail}", flush=True)
        failed = failed or finding.status == "failed"
    raise typer.Exit(int(failed))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"torch-tvm {__version__}")
        raise typer.Exit


@app.callback(epilog="Example: torch-tvm bench torchvision:resnet18")
def _commands(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A TVM backend for torch.compile."""


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="torch-tvm")
    except InputError as error:
        print_error(str(error))
        sys.exit(2)
    except (CompileError, ExportError, ToolchainError) as error:
        print_error(str(error))
        sys.exit(1)
