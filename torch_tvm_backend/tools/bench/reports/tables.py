"""The words and figures of a report."""

from collections.abc import Callable, Sequence
from statistics import quantiles

from torch_tvm_backend.tools.bench.contenders import OUR_BACKENDS
from torch_tvm_backend.tools.bench.ranking import mean_speedup
from torch_tvm_backend.tools.bench.results import ContenderResult, ModelResult, Results
from torch_tvm_backend.tools.models.workloads import FIELD_WORKLOADS
from torch_tvm_backend.tools.text import Row, Table, figure

_OUR_KERNEL_PREFIX = "tvm_"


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
    has_traffic = any(entry.p99_ms for entry in model.contenders)

    def row(entry: ContenderResult) -> Row:
        return {
            "Contender": entry.name,
            "Mean ms" if has_traffic else "ms": _figure(entry.median_ms),
            "p99 ms": _figure(entry.p99_ms),
            "First sight ms": _figure(entry.first_sight_ms),
            "Spread": _spread(entry),
            "Speed-up [95%]": _speedup_with_interval(model, entry),
            "Items/s": _figure(throughput(model, entry)),
            "Host ms": _figure(entry.host_ms),
            "First s": _seconds(entry.first_call_s),
            "MiB": _figure(entry.peak_memory_bytes and entry.peak_memory_bytes / 2**20),
            "Error": None if entry.error is None else f"{entry.error:.1e}{'' if entry.within_bound else '*'}",
        }

    inputs = "" if has_traffic else format_shapes(model.shapes)
    title = f"{model.name} ({', '.join(filter(None, (inputs, model.dtype)))})" if inputs else model.name
    return Table(title, list(map(row, model.contenders)), _model_notes(model))


def summary_table(results: Results) -> Table:
    means = {"Model": "Geometric mean", **{name: _mean_cell(results, name) for name in results.contender_names}}
    return Table("Milliseconds per call (best peer's time / this time)", [*_grid(results, _summary_cell), means])


def later_tables(results: Results) -> list[Table]:
    """What is measured after the timing, where it was asked for."""
    tables = [Table("First call in a new process, in seconds: cold / warm", _grid(results, _fresh_starts))]
    if "cuda" in results.environment:  # on a CPU the profiler sees only PyTorch's ops
        tables.append(Table("Share of kernel time in TVM's kernels", _grid(results, _our_share)))
    return [table for table in tables if len(table.header) > 1]


def _grid(results: Results, cell: Callable[[ContenderResult], str | None]) -> list[Row]:
    return [
        {"Model": model.name, **{entry.name: cell(entry) for entry in model.contenders}} for model in results.models
    ]


def _model_notes(model: ModelResult) -> list[str]:
    notes = [model.failure] if model.failure else []
    notes += [f"{entry.name}: {note}" for entry in model.contenders for note in entry.notes]
    if model.reference == "eager":
        notes.append("Errors are against eager, because a float64 run failed or eager overflows.")
    elif any(entry.within_bound is False and entry.error is not None for entry in model.contenders):
        is_quantized = model.spec in FIELD_WORKLOADS and FIELD_WORKLOADS[model.spec].quantization
        notes.append(f"* Beyond {'1.2 times' if is_quantized else 'twice'} eager's error plus 1e-6.")
    return notes


def _figure(value: float | None) -> str | None:
    return None if value is None else figure(value)


def _spread(entry: ContenderResult) -> str | None:
    if not entry.median_ms:
        return None
    low, _, high = quantiles(entry.round_ms, method="inclusive")
    return f"{(high - low) / entry.median_ms:.1%}"


def _speedup_with_interval(model: ModelResult, entry: ContenderResult) -> str | None:
    if entry.status != "ok":
        return entry.status
    if entry.name == model.best_peer:
        return "best peer"
    if entry.speedup_interval is None:
        return None
    low, high = entry.speedup_interval
    verdict = "no clear difference" if low <= 1 <= high else f"{entry.speedup:.2f}x"
    return f"{verdict} [{low:.2f}, {high:.2f}]"


def _seconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds:.2f}"


def _summary_cell(entry: ContenderResult) -> str:
    if entry.status != "ok" or entry.median_ms is None:
        return entry.status
    return figure(entry.median_ms) + (f" ({entry.speedup:.2f}x)" if entry.speedup else "")


def _mean_cell(results: Results, name: str) -> str | None:
    mean, count = mean_speedup(results, name)
    if mean is None:
        return None
    return f"{mean:.2f}x" + ("" if count == len(results.models) else f" on {count} of {len(results.models)}")


def _fresh_starts(entry: ContenderResult) -> str | None:
    if entry.cold_first_call_s is None:
        return None
    return f"{_seconds(entry.cold_first_call_s)} / {_seconds(entry.warm_first_call_s) or '-'}"


def _our_share(entry: ContenderResult) -> str | None:
    total = sum(entry.kernel_us.values())
    if entry.backend not in OUR_BACKENDS or not total:
        return None
    return f"{sum(time for name, time in entry.kernel_us.items() if name.startswith(_OUR_KERNEL_PREFIX)) / total:.0%}"
