"""The report's charts, as SVG."""

import math
from collections import defaultdict
from collections.abc import Sequence

from torch_tvm_backend.tools.bench.ranking import mean_speedup
from torch_tvm_backend.tools.bench.reports.svg import GRID, INK, MUTED, PAPER, WIDTH, Drawing, shorten, ticks
from torch_tvm_backend.tools.bench.reports.tables import figure, throughput
from torch_tvm_backend.tools.bench.results import ContenderResult, ModelResult, Results
from torch_tvm_backend.tools.models.parsing import format_shapes

# Okabe and Ito's colours, which colour-blind readers can tell apart. Eager comes first, and gets the grey.
_PALETTE = ("#999999", "#e69f00", "#56b4e9", "#0072b2", "#009e73", "#cc79a7", "#d55e00", "#f0e442")
_LONGEST_KERNELS = 8
_MAX_SPEEDUP_AXIS = 4.0


def contender_colours(results: Results) -> dict[str, str]:
    return {name: _PALETTE[index % len(_PALETTE)] for index, name in enumerate(results.contender_names)}


def speedup_chart(results: Results) -> str:
    """One group of bars per model, with the intervals as whiskers."""
    colours = contender_colours(results)
    groups = [(model.name, model.contenders) for model in results.models if model.contenders]
    if len(groups) > 1:
        means = [ContenderResult(name, name, speedup=mean_speedup(results, name)[0]) for name in colours]
        groups.append(("Geometric mean", means))
    largest = max((entry.speedup or 1 for _, entries in groups for entry in entries), default=1)
    axis = ticks(min(max(largest, 1), _MAX_SPEEDUP_AXIS))
    left, right, pitch, gap = 200, WIDTH - 70, 12, 10

    def x_of(speedup: float) -> float:
        return left + (right - left) * min(speedup / axis[-1], 1)

    drawing = Drawing(f"Speed-up over the best peer on {results.environment.get('device', 'an unknown device')}")
    y = drawing.legend(colours)
    bottom = y + sum(len(entries) * pitch + gap for _, entries in groups)
    for tick in axis:
        drawing.line([(x_of(tick), y), (x_of(tick), bottom)], GRID)
        drawing.text(x_of(tick), bottom + 12, f"{tick:g}x", anchor="middle", colour=MUTED)
    drawing.line([(x_of(1), y), (x_of(1), bottom)], MUTED)
    y += gap / 2
    for name, entries in groups:
        drawing.text(left - 8, y + len(entries) * pitch / 2, shorten(name, 28), anchor="end")
        for entry in entries:
            middle, end = y + pitch / 2, float(left)
            if entry.speedup:
                end = x_of(entry.speedup)
                drawing.bar(left, y + 1, end - left, pitch - 2, colours[entry.name])
                if entry.speedup > axis[-1]:  # A gap shows that the bar is cut short.
                    drawing.line([(end - 18, y + pitch), (end - 12, y)], PAPER, width=4)
            if entry.speedup_interval:
                low, high = map(x_of, entry.speedup_interval)
                drawing.line([(low, middle), (high, middle)], INK)
                end = high
            label = f"{entry.speedup:.2f}x" if entry.speedup else "" if entry.status == "ok" else entry.status
            drawing.text(end + 4, middle, label, size=10)
            y += pitch
        y += gap
    return drawing.finish(bottom + 28)


def batch_charts(results: Results) -> list[str]:
    """One chart for each model that ran at several batch sizes."""
    sweeps: dict[str, list[ModelResult]] = defaultdict(list)
    for model in results.models:
        if model.contenders and model.shapes:
            sample = format_shapes(tuple(tuple(shape[1:]) for shape in model.shapes))
            sweeps[f"{model.spec} (Nx{sample})"].append(model)
    return [
        _batch_chart(name, sorted(models, key=lambda model: model.batch), contender_colours(results))
        for name, models in sweeps.items()
        if len({model.batch for model in models}) > 1
    ]


def _batch_chart(name: str, models: Sequence[ModelResult], colours: dict[str, str]) -> str:
    curves: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for model in models:
        for entry in model.contenders:
            if rate := throughput(model, entry):
                curves[entry.name].append((model.batch, rate))
    axis = ticks(max((rate for curve in curves.values() for _, rate in curve), default=1))
    drawing = Drawing(f"Items per second by batch size: {shorten(name, 60)}")
    top = drawing.legend(colours) + 8
    left, right, bottom = 90, WIDTH - 40, top + 220

    def point(batch: int, rate: float) -> tuple[float, float]:
        across = math.log(batch / models[0].batch) / math.log(models[-1].batch / models[0].batch)
        return left + (right - left) * across, bottom - (bottom - top) * rate / axis[-1]

    for tick in axis:
        y = point(1, tick)[1]
        drawing.line([(left, y), (right, y)], GRID)
        drawing.text(left - 8, y, f"{tick:,.10g}", anchor="end", colour=MUTED)
    for model in models:
        drawing.text(point(model.batch, 0)[0], bottom + 14, str(model.batch), anchor="middle", colour=MUTED)
    for contender, curve in curves.items():
        drawing.line([point(*pair) for pair in curve], colours[contender], width=2)
        for pair in curve:
            drawing.dot(*point(*pair), colours[contender])
    return drawing.finish(bottom + 32)


def kernel_chart(model: ModelResult, colours: dict[str, str]) -> str | None:
    """Each profiled contender's longest kernels, on one scale."""
    profiles = {entry.name: _longest_kernels(entry) for entry in model.contenders if entry.kernel_us}
    longest = max((time for kernels in profiles.values() for _, time in kernels), default=0)
    if not longest:
        return None
    drawing = Drawing("Time per op, in microseconds per call")
    left, right, pitch, y = 420, WIDTH - 70, 16, 48
    for name, kernels in profiles.items():
        drawing.text(12, y, f"{shorten(name, 80)}: {figure(sum(time for _, time in kernels))} in all", bold=True)
        for kernel, time in kernels:
            y += pitch
            length = (right - left) * time / longest
            drawing.text(left - 8, y, shorten(kernel, 58), anchor="end", size=11, tooltip=kernel)
            drawing.bar(left, y - 6, length, 12, colours[name])
            drawing.text(left + length + 4, y, figure(time), size=10)
        y += pitch + 10
    return drawing.finish(y - 8)


def _longest_kernels(entry: ContenderResult) -> list[tuple[str, float]]:
    kernels = sorted(entry.kernel_us.items(), key=lambda item: -item[1])
    shown, rest = kernels[:_LONGEST_KERNELS], kernels[_LONGEST_KERNELS:]
    return [*shown, (f"{len(rest)} more", sum(time for _, time in rest))] if rest else shown
