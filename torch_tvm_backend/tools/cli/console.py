"""A command's output: results go to stdout; progress, logs and errors to stderr."""

import logging
import os
import sys

from rich.console import Console

_WIDTH_WHEN_PIPED = 200


def configure_logging(verbose: bool) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("torch_tvm_backend").setLevel(logging.INFO if verbose else logging.WARNING)


def print_error(message: str) -> None:
    print("error:", *message.splitlines(), file=sys.stderr, flush=True)


def results_console(piped_width: int = _WIDTH_WHEN_PIPED) -> Console:
    has_width = sys.stdout.isatty() or os.environ.get("COLUMNS", "").isdigit()
    return Console(file=sys.stdout, width=None if has_width else piped_width)
