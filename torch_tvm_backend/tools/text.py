"""Figures and tables as plain text, which each format escapes in its own way, and their layout in a terminal."""

from collections.abc import Mapping, Sequence

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

Row = Mapping[str, str | None]  # cells by their column's heading


class Table:
    """A column without any cell is left out. The first columns hold text, and the others figures."""

    def __init__(self, title: str, rows: Sequence[Row], notes: Sequence[str] = (), text_columns: int = 1) -> None:
        self.title, self.notes, self.text_columns = title, notes, text_columns
        headings = dict.fromkeys(heading for row in rows for heading in row)
        self.header = [heading for heading in headings if any(row.get(heading) is not None for row in rows)]
        self.rows = [[row.get(heading) or "-" for heading in self.header] for row in rows]


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def print_lines(console: Console, lines: Sequence[str], style: str = "") -> None:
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
