"""The words and figures of a report, as plain text that each format escapes in its own way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import quantiles

from torch_tvm_backend.tools.bench.contenders import OUR_BACKENDS
from torch_tvm_backend.tools.bench.ranking import mean_speedup
from torch_tvm_backend.tools.bench.results import ContenderResult, ModelResult, Results
from torch_tvm_backend.tools.models.workloads import FIELD_WORKLOADS

_OUR_KERNEL_PREFIX = "tvm_"
_ABSENT = "-"


@dataclass(frozen=True)
class Table:
    """The first columns hold text, and the others figures."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    text_columns: int = 1


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def figure(value: float | None) -> str:
    """Three significant digits, without an exponent."""
    if value is None:
        return _ABSENT
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def format_shapes(shapes: Sequence[Sequence[int]]) -> str:
    return "+".join("x".join(map(str, shape)) for shape in shapes)


def throughput(model: ModelResult, entry: ContenderResult) -> float | None:
    has_one_size = entry.status == "ok" and not entry.p99_ms
    return model.batch / entry.median_ms * 1e3 if has_one_size and entry.median_ms else None


def describe_run(results: Results) -> list[str]:
    details = ", ".join(
        f"{name} {value}" for name, value in results.environment.items() if name not in ("device", "cpu")
    )
    method = results.method
    lines = [
        f"{results.environment.get('device', 'Unknown device')}; {details}.",
        f"Median of {method.rounds} interleaved rounds of {method.calls} calls, wall clock.",
    ]
    if method.jobs > 1:
        lines.append(f"First calls were made concurrently, by {method.jobs} processes; all else was timed alone.")
    return lines


def model_table(model: ModelResult) -> Table:
    columns: dict[str, Callable[[ContenderResult], str]] = {
        "ms": lambda entry: figure(entry.median_ms),
        "Spread": _spread,
        "Speed-up [95%]": lambda entry: _speedup_with_interval(model, entry),
        "Items/s": lambda entry: figure(throughput(model, entry)),
        "Host ms": lambda entry: figure(entry.host_ms),
        "First s": lambda entry: _seconds(entry.first_call_s),
        "MiB": lambda entry: figure(entry.peak_memory_bytes and entry.peak_memory_bytes / 2**20),
        "Error": _error,
    }
    if any(entry.p99_ms for entry in model.contenders):
        del columns["ms"], columns["Items/s"]
        columns = {
            "Mean ms": lambda entry: figure(entry.median_ms),
            "p99 ms": lambda entry: figure(entry.p99_ms),
            "First sight ms": lambda entry: figure(entry.first_sight_ms),
            **columns,
        }
    if all(entry.peak_memory_bytes is None for entry in model.contenders):
        del columns["MiB"]
    rows = [[entry.name, *(cell(entry) for cell in columns.values())] for entry in model.contenders]
    inputs = "" if "p99 ms" in columns else format_shapes(model.shapes)
    title = f"{model.name} ({', '.join(filter(None, (inputs, model.dtype)))})" if inputs else model.name
    return Table(title, ["Contender", *columns], rows, _model_notes(model))


def summary_table(results: Results) -> Table:
    names = results.contender_names
    rows = [[model.name, *(_summary_cell(model.contender(name)) for name in names)] for model in results.models]
    rows.append(["Geometric mean", *(_mean_cell(results, name) for name in names)])
    return Table("Milliseconds per call (best peer's time / this time)", ["Model", *names], rows)


def later_tables(results: Results) -> list[Table]:
    """What is measured after the timing, where it was asked for."""
    tables = [_grid(results, "First call in a new process, in seconds: cold / warm", _fresh_starts)]
    if "cuda" in results.environment:  # on a CPU the profiler sees only PyTorch's ops
        tables.append(_grid(results, "Share of kernel time in TVM's kernels", _our_share))
    return [table for table in tables if table.rows]


def _grid(results: Results, title: str, cell: Callable[[ContenderResult], str | None]) -> Table:
    cells = [{entry.name: text for entry in model.contenders if (text := cell(entry))} for model in results.models]
    names = [name for name in results.contender_names if any(name in row for row in cells)]
    rows = [
        [model.name, *(row.get(name, _ABSENT) for name in names)]
        for model, row in zip(results.models, cells, strict=True)
        if row
    ]
    return Table(title, ["Model", *names], rows)


def _model_notes(model: ModelResult) -> list[str]:
    notes = [model.failure] if model.failure else []
    notes += [f"{entry.name}: {note}" for entry in model.contenders for note in entry.notes]
    if model.reference == "eager":
        notes.append("Errors are against eager, because a float64 run failed or eager overflows.")
    elif any(entry.within_bound is False and entry.error is not None for entry in model.contenders):
        is_quantized = model.spec in FIELD_WORKLOADS and FIELD_WORKLOADS[model.spec].quantization
        notes.append(f"* Beyond {'1.2 times' if is_quantized else 'twice'} eager's error plus 1e-6.")
    return notes


def _spread(entry: ContenderResult) -> str:
    if not entry.median_ms:
        return _ABSENT
    low, _, high = quantiles(entry.round_ms, method="inclusive")
    return f"{(high - low) / entry.median_ms:.1%}"


def _speedup_with_interval(model: ModelResult, entry: ContenderResult) -> str:
    if entry.status != "ok":
        return entry.status
    if entry.name == model.best_peer:
        return "best peer"
    if entry.speedup_interval is None:
        return _ABSENT
    low, high = entry.speedup_interval
    verdict = "no clear difference" if low <= 1 <= high else f"{entry.speedup:.2f}x"
    return f"{verdict} [{low:.2f}, {high:.2f}]"


def _seconds(seconds: float | None) -> str:
    return _ABSENT if seconds is None else f"{seconds:.2f}"


def _error(entry: ContenderResult) -> str:
    return _ABSENT if entry.error is None else f"{entry.error:.1e}{'' if entry.within_bound else '*'}"


def _summary_cell(entry: ContenderResult | None) -> str:
    if entry is None:
        return _ABSENT
    if entry.status != "ok":
        return entry.status
    return figure(entry.median_ms) + (f" ({entry.speedup:.2f}x)" if entry.speedup else "")


def _mean_cell(results: Results, name: str) -> str:
    mean, count = mean_speedup(results, name)
    if mean is None:
        return _ABSENT
    return f"{mean:.2f}x" + ("" if count == len(results.models) else f" on {count} of {len(results.models)}")


def _fresh_starts(entry: ContenderResult) -> str | None:
    if entry.cold_first_call_s is None:
        return None
    return f"{_seconds(entry.cold_first_call_s)} / {_seconds(entry.warm_first_call_s)}"


def _our_share(entry: ContenderResult) -> str | None:
    total = sum(entry.kernel_us.values())
    if entry.backend not in OUR_BACKENDS or not total:
        return None
    return f"{sum(time for name, time in entry.kernel_us.items() if name.startswith(_OUR_KERNEL_PREFIX)) / total:.0%}"
