"""The progress bar. It is drawn only on a terminal or in a notebook."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column


@contextlib.contextmanager
def progress_bar(start: float, seconds: float, *, wanted: bool) -> Iterator[Callable[[str], None]]:
    """Yields a function that redraws it with a new text. Nothing draws in the background, where it would disturb."""
    console = Console(stderr=True)
    bar = Progress(
        BarColumn(20),
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
        console=console,
        expand=True,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        disable=not (wanted and (console.is_terminal or console.is_jupyter)),
    )
    task = bar.add_task("", total=seconds)

    def show(text: str) -> None:
        spent = time.monotonic() - start
        minutes, rest = divmod(max(0, round(seconds - spent)), 60)
        bar.update(task, completed=spent, description=f"{minutes}:{rest:02} left  {text}", refresh=True)

    with contextlib.nullcontext() if bar.disable else bar:
        yield show
