"""The report as one HTML page, which loads nothing and runs no script."""

import html

from torch_tvm_backend.tools.bench.reports import charts, tables
from torch_tvm_backend.tools.bench.results import Results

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
div { overflow-x: auto; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: 0.25rem 0.7rem; border-bottom: 1px solid #e3e6ea; text-align: right; white-space: nowrap; }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
svg { display: block; max-width: 100%; height: auto; margin-top: 1.5rem; }
</style>
<h1>Benchmark results</h1>"""


def to_html(results: Results) -> str:
    parts = [_HEAD, *map(_paragraph, tables.describe_run(results)), charts.speedup_chart(results)]
    parts += map(_section, [tables.summary_table(results), *tables.later_tables(results)])
    parts += charts.batch_charts(results)
    colours = charts.contender_colours(results)
    for model in results.models:
        parts += [_section(tables.model_table(model)), charts.kernel_chart(model, colours) or ""]
    return "\n".join([*parts, "</html>\n"])


def _escape(text: str) -> str:
    return html.escape(tables.printable(text))


def _paragraph(text: str) -> str:
    return f"<p>{_escape(text)}</p>"


def _row(cells: list[str], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{_escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _section(table: tables.Table) -> str:
    rows = "\n".join([_row(table.header, "th"), *(_row(row, "td") for row in table.rows)])
    grid = f"<div><table>{rows}</table></div>" if table.rows else ""
    return "\n".join([f"<h2>{_escape(table.title)}</h2>", grid, *map(_paragraph, table.notes)])
