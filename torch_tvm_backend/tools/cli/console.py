"""A command's output: results go to stdout; progress, logs and errors to stderr."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

logger = logging.getLogger(__name__)

_WIDTH_WHEN_PIPED = 200


def configure_logging(verbose: bool) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("torch_tvm_backend").setLevel(logging.INFO if verbose else logging.WARNING)


def print_error(message: str) -> None:
    print("error:", *message.splitlines(), file=sys.stderr, flush=True)


def results_console(piped_width: int = _WIDTH_WHEN_PIPED) -> Console:
    has_width = sys.stdout.isatty() or os.environ.get("COLUMNS", "").isdigit()
    return Console(file=sys.stdout, width=None if has_width else piped_width)


@contextlib.contextmanager
def progress_line() -> Iterator[Callable[[str | None], None]]:
    """Yield a function that shows what is going on now. Given None, it clears the line for other output."""
    start = time.monotonic()
    progress = Progress(
        SpinnerColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        # Drawing takes CPU time from whatever is being measured.
        refresh_per_second=2,
    )
    task = progress.add_task("")
    drawn = sys.stderr.isatty() and not logger.isEnabledFor(logging.INFO)

    def show(activity: str | None) -> None:
        if activity is not None:
            logger.info("[%6.1f s] %s", time.monotonic() - start, activity)
            progress.update(task, description=activity)
        if drawn:
            progress.stop() if activity is None else progress.start()

    try:
        yield show
    finally:
        show(None)
