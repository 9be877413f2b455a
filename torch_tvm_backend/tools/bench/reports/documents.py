"""The report as Markdown, and that rendered as one HTML page, which loads nothing and runs no script."""

import html
import re

from markdown_it import MarkdownIt

from torch_tvm_backend.tools.bench.reports import charts, tables
from torch_tvm_backend.tools.bench.results import Results
from torch_tvm_backend.tools.text import Table, printable

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Benchmark results</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff; }
body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }
h2 { font-size: 1.1rem; margin: 2.2rem 0 0.5rem; }
h2, p { overflow-wrap: anywhere; }
p { color: #656d76; margin: 0.3rem 0; }
table { display: block; overflow-x: auto; border-collapse: collapse; font-size: 14px; }
th, td { padding: 0.25rem 0.7rem; border-bottom: 1px solid #e3e6ea; text-align: left; white-space: nowrap; }
td { font-variant-numeric: tabular-nums; }
svg { display: block; max-width: 100%; height: auto; margin-top: 1.5rem; }
</style>"""


def to_markdown(results: Results, *, each_model: bool = True) -> str:
    sections = [tables.summary_table(results), *tables.later_tables(results)]
    if each_model:
        sections += map(tables.model_table, results.models)
    return "\n\n".join([_introduction(results), *map(_section, sections)]) + "\n"


def to_html(results: Results) -> str:
    render = MarkdownIt("js-default").render  # with tables, and without raw HTML
    parts = [_HEAD, render(_introduction(results)), charts.speedup_chart(results)]
    parts += (render(_section(table)) for table in (tables.summary_table(results), *tables.later_tables(results)))
    parts += charts.batch_charts(results)
    for model in results.models:
        parts += [render(_section(tables.model_table(model))), charts.kernel_chart(model, results)]
    return "\n".join([*parts, "</html>\n"])


def _introduction(results: Results) -> str:
    return "\n".join(["# Benchmark results\n", *map(_escape, tables.describe_run(results))])


def _section(table: Table) -> str:
    header, *rows = (f"| {' | '.join(map(_escape, row))} |" for row in (table.header, *table.rows))
    grid = ["\n".join([header, "|---|" + "--:|" * (len(table.header) - 1), *rows])] if rows else []
    return "\n\n".join([f"## {_escape(table.title)}", *grid, *map(_escape, table.notes)])


def _escape(text: str) -> str:
    # An underscore inside a word is never markup, and most names have one.
    markup = r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])"
    return html.escape(re.sub(markup, r"\\\g<0>", printable(text)), quote=False)
