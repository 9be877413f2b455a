"""Tables for the terminal."""

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from torch_tvm_backend.tools.bench.reports.tables import Table, printable


def print_lines(console: Console, lines: list[str], style: str = "") -> None:
    for line in lines:
        console.print(Text(printable(line), style), soft_wrap=True)


def print_table(console: Console, table: Table) -> None:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(table.header):
        is_text = index < table.text_columns
        # Where there are several columns of text, they wrap so that figures need not.
        no_wrap = not is_text and table.text_columns > 1
        grid.add_column(
            Text(printable(heading)), justify="left" if is_text else "right", overflow="fold", no_wrap=no_wrap
        )
    for row in table.rows:
        grid.add_row(*(Text(printable(cell), "bold red" if cell in ("wrong", "crashed") else "") for cell in row))
    console.print()
    print_lines(console, [table.title], "bold")
    console.print(grid)
    print_lines(console, table.notes)
