"""The report's charts, as SVG."""

import io
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

from torch_tvm_backend.tools.bench.ranking import mean_speedup
from torch_tvm_backend.tools.bench.reports.tables import format_shapes, throughput
from torch_tvm_backend.tools.bench.results import ContenderResult, ModelResult, Results
from torch_tvm_backend.tools.text import figure, printable

# Okabe and Ito's colours, which colour-blind readers can tell apart. Eager comes first, and gets the grey.
_PALETTE = ("#999999", "#e69f00", "#56b4e9", "#0072b2", "#009e73", "#cc79a7", "#d55e00", "#f0e442")
_LONGEST_KERNELS = 8
_MAX_SPEEDUP_AXIS = 4.0


def _colours(results: Results) -> dict[str, str]:
    return {name: _PALETTE[index % len(_PALETTE)] for index, name in enumerate(results.contender_names)}


def _label(text: str, length: int = 70) -> str:
    """Cut from the middle, since names that are alike tend to differ at an end. A dollar sign would start math."""
    text, half = printable(text), (length - 1) // 2
    short = text if len(text) <= length else f"{text[:half]}\N{HORIZONTAL ELLIPSIS}{text[-half:]}"
    return short.replace("$", r"\$")


def _axes(title: str, inches_high: float, grid_along: Literal["x", "y"]) -> Any:
    from matplotlib.figure import Figure  # only now, so that other commands start at once

    axes = Figure((8.5, inches_high), layout="constrained").subplots()
    axes.figure.suptitle(_label(title, 90), fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    axes.grid(axis=grid_along, color="#e3e6ea")
    return axes


def _as_svg(axes: Any, colours: dict[str, str]) -> str:
    """Text stays text, and equal charts give equal bytes."""
    import matplotlib
    from matplotlib.patches import Patch

    keys = [Patch(color=colour) for colour in colours.values()]
    axes.figure.legend(keys, map(_label, colours), loc="outside lower center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "torch-tvm"}):
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        axes.figure.savefig(text := io.StringIO(), format="svg", metadata=unsigned)
    return text.getvalue()[text.getvalue().index("<svg") :]


def speedup_chart(results: Results) -> str:
    """One group of bars per model, with the intervals as whiskers."""
    colours = _colours(results)
    groups = [(model.name, model.contenders) for model in results.models if model.contenders]
    if len(groups) > 1:
        means = [ContenderResult(name, name, speedup=mean_speedup(results, name)[0]) for name in colours]
        groups.append(("Geometric mean", means))
    largest = max((entry.speedup or 1 for _, entries in groups for entry in entries), default=1)
    limit, rows = min(max(largest, 1), _MAX_SPEEDUP_AXIS), sum(len(entries) + 1 for _, entries in groups)
    title = f"Speed-up over the best peer on {results.environment.get('device', 'an unknown device')}"
    axes, row = _axes(title, 1.5 + 0.14 * rows, "x"), 0
    middles = []
    for _, entries in groups:
        middles.append(row + (len(entries) - 1) / 2)
        for entry in entries:
            end = min(entry.speedup or 0, limit)
            is_cut_short = (entry.speedup or 0) > limit
            axes.barh(row, end, color=colours[entry.name], hatch="//" if is_cut_short else None, edgecolor="white")
            if entry.speedup_interval:
                low, end = (min(bound, limit) for bound in entry.speedup_interval)
                axes.plot([low, end], [row, row], color="black", linewidth=0.8)
            label = f"{entry.speedup:.2f}x" if entry.speedup else "" if entry.status == "ok" else entry.status
            axes.annotate(label, (end, row), (4, 0), textcoords="offset points", va="center", fontsize=7)
            row += 1
        row += 1
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_yticks(middles, [_label(name, 28) for name, _ in groups])
    axes.set(xlim=(0, 1.12 * limit), ylim=(max(rows - 1, 0), -1))
    axes.xaxis.set_major_formatter("{x:g}x")
    return _as_svg(axes, colours)


def batch_charts(results: Results) -> list[str]:
    """One chart for each model that ran at several batch sizes."""
    sweeps: dict[str, list[ModelResult]] = defaultdict(list)
    for model in results.models:
        if model.contenders and model.shapes:
            sample = format_shapes([shape[1:] for shape in model.shapes])
            sweeps[f"{model.spec} (Nx{sample})"].append(model)
    return [
        _batch_chart(name, sorted(models, key=lambda model: model.batch), _colours(results))
        for name, models in sweeps.items()
        if len({model.batch for model in models}) > 1
    ]


def _batch_chart(name: str, models: Sequence[ModelResult], colours: dict[str, str]) -> str:
    axes = _axes(f"Items per second by batch size: {name}", 3.5, "y")
    for contender, colour in colours.items():
        rates = [throughput(model, entry) if (entry := model.contender(contender)) else None for model in models]
        axes.plot([model.batch for model in models], rates, marker="o", color=colour)
    axes.set_xscale("log", base=2)
    axes.set_xticks([model.batch for model in models], [str(model.batch) for model in models])
    axes.set_ylim(bottom=0)
    return _as_svg(axes, colours)


def kernel_chart(model: ModelResult, results: Results) -> str:
    """Each profiled contender's longest kernels, on one scale. Empty if there is no profile."""
    colours = _colours(results)
    profiles = {entry.name: _longest_kernels(entry) for entry in model.contenders if entry.kernel_us}
    longest = max((time for kernels in profiles.values() for _, time in kernels), default=0)
    if not longest:
        return ""
    bars = [(name, kernel, time) for name, kernels in profiles.items() for kernel, time in kernels]
    axes = _axes("Time per op, in microseconds per call", 1.3 + 0.2 * len(bars), "x")
    drawn = axes.barh(range(len(bars)), [time for _, _, time in bars], color=[colours[name] for name, _, _ in bars])
    axes.bar_label(drawn, [figure(time) for _, _, time in bars], padding=4, fontsize=7)
    axes.set_yticks(range(len(bars)), [_label(kernel, 58) for _, kernel, _ in bars], fontsize=8)
    axes.set(xlim=(0, 1.12 * longest), ylim=(len(bars), -1))
    totals = {name: figure(sum(time for _, time in kernels)) for name, kernels in profiles.items()}
    return _as_svg(axes, {f"{name}: {total} in all": colours[name] for name, total in totals.items()})


def _longest_kernels(entry: ContenderResult) -> list[tuple[str, float]]:
    kernels = sorted(entry.kernel_us.items(), key=lambda item: -item[1])
    shown, rest = kernels[:_LONGEST_KERNELS], kernels[_LONGEST_KERNELS:]
    return [*shown, (f"{len(rest)} more", sum(time for _, time in rest))] if rest else shown
