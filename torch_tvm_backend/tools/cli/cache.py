"""`torch-tvm cache`."""

import contextlib
import re
from pathlib import Path
from typing import Annotated

import typer

from torch_tvm_backend.cache import inventory
from torch_tvm_backend.cache.files import write_atomically
from torch_tvm_backend.cache.importing import import_file
from torch_tvm_backend.cache.records import Record
from torch_tvm_backend.input_errors import InputError, as_input_error
from torch_tvm_backend.options import default_cache_dir
from torch_tvm_backend.tools.durations import parse_duration
from torch_tvm_backend.tools.text import count

app = typer.Typer(
    no_args_is_help=True,
    help="Inspect, share and tidy the tuning cache.",
    epilog="Example: torch-tvm cache export records.jsonl",
)

CacheDir = Annotated[
    Path | None,
    typer.Option("--cache-dir", metavar="FOLDER", help="Default: $TORCH_TVM_CACHE_DIR, else the user's cache folder."),
]
Match = Annotated[str, typer.Option(metavar="TEXT", help="Only records whose op, device or toolchain contains this.")]


def _root(cache_dir: Path | None) -> Path:
    root = (cache_dir or default_cache_dir()).expanduser()
    if root.exists() and not root.is_dir():
        raise InputError(f"{root} is not a folder; give the cache's folder with --cache-dir")
    return root


def _changing(path: Path) -> contextlib.AbstractContextManager[None]:
    return as_input_error(f"cannot write to {path}", "check its permissions and free space", OSError)


def _matching(root: Path, match: str) -> list[Record]:
    found = (r for r in inventory.records(root) if match.lower() in f"{r.summary} {r.device} {r.toolchain}".lower())
    return sorted(found, key=lambda record: (record.device, record.toolchain, record.summary, record.op))


def _files(entries: list[inventory.Entry], noun: str) -> str:
    return f"{count(len(entries), noun)} ({sum(entry.size for entry in entries) / 2**20:.1f} MiB)"


@app.command("list", epilog="Example: torch-tvm cache list --match conv")
def list_(match: Match = "", cache_dir: CacheDir = None) -> None:
    """Show each record's fastest kernel."""
    root, heading = _root(cache_dir), None
    records, workloads = _matching(root, match), sorted(map(str, inventory.workloads(root)))
    for record in records:
        if heading != (heading := f"{record.device}; {record.toolchain}"):
            print(heading)
        best = min((t for t in record.trials if not t.error), key=lambda t: (t.us is None, t.us), default=None)
        time = f"{best.us:.1f} us" if best and best.us is not None else "untimed"
        note = "" if record.checked else "  (not yet checked here)"
        print(f"  {time:>12}  {best.family if best else '-':<12}  {record.effort:<5}  {record.summary}{note}")
    if workloads:
        print("From old logs", *(each for each in workloads if match.lower() in each), sep="\n  ")
    print(f"{root}: {count(len(records), 'record')}, {_files(inventory.entries(root, 'kernels'), 'built kernel')}")


@app.command(epilog="Example: torch-tvm cache export records.jsonl --match H100")
def export(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write the records; - for stdout.")],
    match: Match = "",
    cache_dir: CacheDir = None,
) -> None:
    """Write the records as lines of JSON. They hold no code."""
    root = _root(cache_dir)
    records = _matching(root, match)
    if not records:
        raise InputError(f"{root} has no {'such ' * bool(match)}records; run torch-tvm warmup MODEL first")
    text = "".join(f"{record.to_line()}\n" for record in records)
    if str(file) == "-":
        print(text, end="")
        return
    with _changing(file):
        if file.exists() and not file.is_file():  # a pipe or a device must not be replaced
            file.write_text(text)
        else:
            write_atomically(file.resolve(), text.encode())
    print(f"wrote {count(len(records), 'record')} to {file}")


@app.command("import", epilog="Example: torch-tvm cache import records.jsonl ansor.json autotvm.log")
def import_(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Exports, or logs of Ansor or AutoTVM.")],
    cache_dir: CacheDir = None,
) -> None:
    """Add exported records, or the workloads in old tuning logs."""
    root = _root(cache_dir)
    for file in files:
        with _changing(root):
            result = import_file(root, file)
        for number, reason in result.skipped:
            print(f"skipped line {number} because {reason}")
        for workload in result.workloads.values():
            print(f"recovered {workload}{', with its tile sizes' if workload.tiles else ''}")
        if not (result.added or result.kept or result.workloads):
            raise InputError(f"nothing in {file} can be imported; give an export, or a log of Ansor or AutoTVM")
        if result.added or result.kept:
            print(f"added {count(result.added, 'record')}; the cache already had {result.kept} at least as good")
        if result.workloads:
            print(f"recovered {count(len(result.workloads), 'workload')}; tune them with: torch-tvm warmup --imported")


@app.command(epilog="Example: torch-tvm cache prune --max-mb 200 --unused-for 30d")
def prune(
    max_mb: Annotated[
        int | None,
        typer.Option(metavar="N", help="Keep this many MiB of kernels. Default: $TORCH_TVM_CACHE_MAX_MB, else 1024."),
    ] = None,
    unused_for: Annotated[
        str | None, typer.Option(metavar="TIME", help="Also delete kernels not loaded for this long, such as 30d.")
    ] = None,
    cache_dir: CacheDir = None,
) -> None:
    """Delete damaged files and the least recently used kernels. Good records stay."""
    root = _root(cache_dir)
    if max_mb is not None and max_mb < 0:
        raise InputError(f"--max-mb {max_mb} is negative; give 0 or more")
    cap = inventory.kernel_cap(root) if max_mb is None else max_mb * 2**20
    if unused_for is not None and re.fullmatch(r"[0-9.]+", number := unused_for.strip()):
        raise InputError(f"--unused-for {number} has no unit; write {number}d for days, or {number}s for seconds")
    seconds = None if unused_for is None else parse_duration(unused_for)
    with _changing(root):
        deleted = inventory.prune(root, cap, seconds)
    print(f"deleted {_files(deleted, 'file')} from {root}")


@app.command(epilog="Example: torch-tvm cache clear --kernels")
def clear(
    kernels: Annotated[bool, typer.Option("--kernels", help="Only the built kernels. Keep the measurements.")] = False,
    cache_dir: CacheDir = None,
) -> None:
    """Delete everything that the backend wrote in the cache, and nothing else."""
    root = _root(cache_dir)
    with _changing(root):
        deleted = inventory.clear(root, kernels_only=kernels)
    print(f"deleted {_files(deleted, 'file')} from {root}")
