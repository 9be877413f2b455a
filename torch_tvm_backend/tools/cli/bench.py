"""`torch-tvm bench`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from torch_tvm_backend.options import parse_options
from torch_tvm_backend.tools.bench.contenders import (
    DEFAULT_CONTENDERS,
    OUR_BACKENDS,
    TRAINING_CONTENDERS,
    parse_contender,
)
from torch_tvm_backend.tools.bench.ranking import MIN_ROUNDS, find_regressions
from torch_tvm_backend.tools.bench.reports import check_destination, tables, write_report
from torch_tvm_backend.tools.bench.results import Method, ModelResult, Results, read_results
from torch_tvm_backend.tools.bench.runner import BenchSettings, run_benchmark
from torch_tvm_backend.tools.cli.arguments import ModelFlags, Models, with_model_flags
from torch_tvm_backend.tools.cli.console import print_error, results_console
from torch_tvm_backend.tools.models import WORKLOADS, InputError, ModelRequest
from torch_tvm_backend.tools.models.workloads import FIELD_WORKLOADS
from torch_tvm_backend.tools.progress import progress_line
from torch_tvm_backend.tools.text import print_lines, print_table

logger = logging.getLogger(__name__)

# \b keeps a paragraph from being rewrapped.
EXAMPLES = f"""\b
Examples:
  torch-tvm bench torchvision:resnet18 --batch 1,8 -o report.html
  torch-tvm bench net.py:build --shape 1x3x64x64 -c tvm:tune=off -c tvm
  torch-tvm bench hf:bert --shape 1..16x8..512
  torch-tvm bench --jobs 12 -o new.json --baseline old.json

Workloads: {", ".join(WORKLOADS)}.

The field suite, which runs only by name: {", ".join(FIELD_WORKLOADS)}.
"""

_CONTENDER_HELP = (
    "eager, inductor, inductor-graphs, inductor-frozen, inductor-folded, inductor-tuned, inductor-max-autotune,"
    " stock-tvm, tvm, tvm-exported, aot-inductor, onnxruntime or another installed backend, with any options."
    " Repeatable."
    f" Default: {', '.join(DEFAULT_CONTENDERS)}; with --train, {', '.join(TRAINING_CONTENDERS)}."
)


@with_model_flags
def bench(
    flags: ModelFlags,
    models: Models = None,
    contender: Annotated[
        list[str] | None, typer.Option("--contender", "-c", metavar="NAME[:OPTION=VALUE,...]", help=_CONTENDER_HELP)
    ] = None,
    output: Annotated[
        list[Path] | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write a .json, .md or .html report. Repeatable."),
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="OLD.json", help="Exit with 1 on a regression from these results.")
    ] = None,
    rounds: Annotated[int, typer.Option(metavar="N", help="Timed rounds per contender.")] = Method.rounds,
    calls: Annotated[
        int, typer.Option(metavar="N", help="Calls per round. With ranges, each has its own size.")
    ] = Method.calls,
    jobs: Annotated[int, typer.Option(metavar="N", help="Models to compile at once. Each is timed alone.")] = 1,
    timeout: Annotated[
        int, typer.Option(metavar="SECONDS", help="Give up on a step, such as a first call, after this long.")
    ] = 3600,
    profile: Annotated[bool, typer.Option("--profile", help="Also record the time in each kernel.")] = False,
    cold_start: Annotated[
        bool, typer.Option("--cold-start", help="Also time first calls in new processes, on empty and warm caches.")
    ] = False,
    train: Annotated[
        bool, typer.Option("--train", help="Time a training step with fused AdamW. --dtype is then autocast's.")
    ] = False,
) -> None:
    """Race backends on models, and check every output.

    With no MODEL, it runs the twelve workloads.
    """
    requests = flags.requests(models or list(WORKLOADS), train)
    if train and not models:
        raise InputError("--train needs a model, such as torchvision:resnet50 --batch 64")
    usual = TRAINING_CONTENDERS if train else DEFAULT_CONTENDERS
    entered = (parse_contender(text, flags.backend_options) for text in contender or usual)
    contenders = list({entry.name: entry for entry in entered}.values())
    for entry in contenders:
        if entry.is_ours:
            parse_options(entry.options)  # for its errors
    _require_at_least(MIN_ROUNDS, rounds=rounds)
    _require_at_least(1, calls=calls, jobs=jobs, timeout=timeout)
    for path in output or ():
        check_destination(path)
    earlier = read_results(baseline) if baseline else None

    settings = BenchSettings(contenders, Method(rounds, calls, min(jobs, len(requests))), timeout, profile, cold_start)
    results = _run_and_report(requests, settings, output or ())
    raise typer.Exit(_exit_status(results, earlier))


def _require_at_least(least: int, **flags: int) -> None:
    for flag, value in flags.items():
        if value < least:
            raise InputError(f"--{flag} {value} is too few; give at least {least}")


def _run_and_report(requests: Sequence[ModelRequest], settings: BenchSettings, outputs: Sequence[Path]) -> Results:
    console = results_console()
    shown: list[ModelResult] = []

    def save(results: Results) -> None:
        show(None)
        for model in results.models[len(shown) :]:
            if model.failure:
                print_error(f"{model.name}: {model.failure}")
            else:
                print_lines(console, tables.describe_run(results) if all(each.failure for each in shown) else [])
                print_table(console, tables.model_table(model))
            shown.append(model)
        if results.contender_names:  # A typo must not replace an earlier report with an empty one.
            for path in outputs:
                write_report(results, path)

    with progress_line() as show:
        results = run_benchmark(requests, settings, show, save)
    for table in tables.later_tables(results):
        print_table(console, table)
    if results.contender_names and len(results.models) > 1:
        print_table(console, tables.summary_table(results))
    return results


def _exit_status(results: Results, baseline: Results | None) -> int:
    if any(model.failure for model in results.models):
        return 2
    problems = [
        f"{model.name}, {entry.name}: {entry.status}; {entry.notes[0]}"
        for model in results.models
        for entry in model.contenders
        if entry.backend in OUR_BACKENDS and entry.status != "ok"
    ]
    if baseline is not None:
        if (device := baseline.environment.get("device")) != results.environment["device"]:
            logger.warning("warning: the baseline was measured on another device, %s", device)
        problems += [f"regression in {regression}" for regression in find_regressions(baseline, results)]
    for problem in problems:
        print_error(problem)
    return 1 if problems else 0
