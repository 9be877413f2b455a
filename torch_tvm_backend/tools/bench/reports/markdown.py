"""The report as Markdown."""

import html
import re

from torch_tvm_backend.tools.bench.reports import tables
from torch_tvm_backend.tools.bench.results import Results


def to_markdown(results: Results) -> str:
    sections = [tables.summary_table(results), *tables.later_tables(results), *map(tables.model_table, results.models)]
    blocks = ["# Benchmark results", "\n".join(map(_escape, tables.describe_run(results)))]
    for table in sections:
        blocks += [f"## {_escape(table.title)}", format_table(table), *map(_escape, table.notes)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def format_table(table: tables.Table) -> str:
    if not table.rows:
        return ""
    header, *rows = (f"| {' | '.join(map(_escape, row))} |" for row in (table.header, *table.rows))
    return "\n".join([header, "|---|" + "--:|" * (len(table.header) - 1), *rows])


def _escape(text: str) -> str:
    # An underscore inside a word is never markup, and most names have one.
    markup = r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])"
    return html.escape(re.sub(markup, r"\\\g<0>", tables.printable(text)), quote=False)
