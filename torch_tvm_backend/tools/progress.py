"""The progress line on stderr. It is drawn only on a terminal or in a notebook."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def progress_line(deadline: float | None = None, *, wanted: bool = True) -> Iterator[Callable[[str | None], None]]:
    """Yield a function that shows what is going on now. Given None, it clears the line for other output."""
    start, console = time.monotonic(), Console(stderr=True)
    progress = Progress(
        BarColumn(20),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
        console=console,
        expand=True,
        transient=True,
        redirect_stdout=False,
        auto_refresh=deadline is None,  # a search redraws between its trials, which a thread would disturb
        refresh_per_second=2,  # drawing takes CPU time from whatever is being measured
    )
    task = progress.add_task("", total=deadline and deadline - start)
    drawn = wanted and (console.is_terminal or console.is_jupyter) and not logger.isEnabledFor(logging.INFO)

    def show(activity: str | None) -> None:
        if activity is not None and deadline is None:  # a search logs its own trials
            logger.info("[%6.1f s] %s", time.monotonic() - start, activity)
        if drawn:
            progress.stop() if activity is None else progress.start()
            progress.update(task, completed=time.monotonic() - start, description=activity, refresh=bool(activity))

    try:
        yield show
    finally:
        show(None)
