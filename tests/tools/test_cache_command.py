import json
import os
import time
from dataclasses import replace

import pytest
from tuning_support import command, python, record

from torch_tvm_backend.cache import inventory, lines
from torch_tvm_backend.cache.records import Trial
from torch_tvm_backend.cache.store import RecordStore
from torch_tvm_backend.tools.durations import parse_duration
from torch_tvm_backend.tools.models import InputError


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TVM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def kernel(root, number, days):
    path = root / "kernels" / f"tvm_loop_{number:016x}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(2**19))
    os.utime(path, (time.time() - days * 86400,) * 2)
    return path


def test_list_and_export_select_records(root, capsys):
    for each in (record("a"), record("b", device="other card")):
        RecordStore(root).write(each)
    _, out, _ = command(capsys, "cache", "list", "--match", "OTHER")
    assert "5.0 us  library       quick  op b" in out and "op a" not in out
    assert command(capsys, "cache", "export", "-", "--match", "op a")[1] == record("a").to_line() + "\n"


CLEAN = f"{record('a').to_line()}\n{record('b').to_line()}\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode("utf-16"),
        ("\n" + CLEAN.replace("\n", "  \n\n")).encode(),
        (CLEAN + record("c").to_line()[:70]).encode(),
    ],
    ids=["clean", "crlf and mark", "utf-16", "blank lines", "cut"],
)
def test_import_reads_files_however_they_were_saved(root, tmp_path, capsys, content):
    (tmp_path / "in").write_bytes(content)
    assert command(capsys, "cache", "import", tmp_path / "in")[0] == 0
    assert sorted(inventory.records(root), key=lambda r: r.op) == [record(op, checked=False) for op in "ab"]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("[" * 100_000, "nested more than 16"),
        ('"' + "x" * 2**20 + '"', "longer than"),
        ('"\\' * 400_000, "not JSON"),
        ("__import__('os').abort()", "not JSON"),
        (record().to_line().replace('"format":1', '"format":2'), "format is 2"),
        (record().to_line().replace("5.0", "NaN"), "not a time"),
        (record().to_line().replace("5.0", "1" + "0" * 400), "not a time"),
        (record(device="\ud800").to_line(), "cannot be printed"),
        (json.dumps({**json.loads(record().to_line()), "trials": 3}), '"trials"'),
    ],
    ids=range(9),
)
def test_import_says_why_it_skips_a_line(root, tmp_path, capsys, line, reason):
    (tmp_path / "in").write_text(f"\n{line}\n")
    status, out, err = command(capsys, "cache", "import", tmp_path / "in")
    assert status == 2 and out.startswith("skipped line 2 because") and reason in out and err.count("\n") == 1
    assert not root.exists()


def test_import_refuses_a_huge_or_missing_file(root, tmp_path, capsys):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(lines.MAX_FILE_BYTES + 1)
    assert "larger than 256 MiB" in command(capsys, "cache", "import", tmp_path / "huge")[2]
    assert "No such file" in command(capsys, "cache", "import", tmp_path / "missing")[2]


def test_import_keeps_the_better_record(root, tmp_path, capsys):
    for each in (record("a", "full"), record("b", "off")):
        RecordStore(root).write(each)
    (tmp_path / "in").write_text(CLEAN)
    command(capsys, "cache", "import", tmp_path / "in")
    assert {r.op: (r.effort, r.checked) for r in inventory.records(root)} == {
        "a": ("full", True),
        "b": ("quick", False),
    }


@pytest.mark.parametrize("winner_is", ["ours", "imported"])
def test_import_merges_trials_and_keeps_the_fastest(root, tmp_path, capsys, winner_is):
    few, many = (
        [Trial("hopper", {}, 1.0, checked_with="x")],
        [Trial("mma", {"n": n}, 5.0, checked_with="x") for n in range(3)],
    )
    ours, theirs = (few, many) if winner_is == "ours" else (many, few)
    RecordStore(root).write(record(trials=ours))
    (tmp_path / "in").write_text(record(trials=[*theirs, replace(ours[0], us=99.0)]).to_line())
    assert "added 1 record" in command(capsys, "cache", "import", tmp_path / "in")[1]
    (both,) = inventory.records(root)
    unchecked = [replace(trial, checked_with="") for trial in theirs]
    assert sorted(both.trials, key=repr) == sorted(ours + unchecked, key=repr) and not both.checked
    assert "added 0 records" in command(capsys, "cache", "import", tmp_path / "in")[1]


def test_prune_and_clear_delete_only_our_files(root, capsys):
    new, middle, old = (kernel(root, n, days) for n, days in enumerate((0, 5, 50)))
    store = RecordStore(root)
    store.write(record())
    damaged, foreign = store.path("0" * 24), [root / "notes", root / "records/mine.json", root / "kernels/mine.so"]
    abandoned, in_flight = (root / "records" / f".{damaged.name}.{digit * 32}.tmp" for digit in "01")
    for path in (damaged, abandoned, in_flight, *foreign):
        path.write_text("?")
    os.utime(abandoned, (0, 0))

    def left(*arguments):
        assert command(capsys, "cache", *arguments)[0] == 0
        return {path for path in root.rglob("*") if path.is_file()}

    kept = {store.path(record().key), in_flight, *foreign}
    assert left("prune") == {new, middle, old, *kept}
    assert left("prune", "--max-mb", "1") == {new, middle, *kept}
    assert left("prune", "--unused-for", "2d") == {new, *kept}
    assert left("clear", "--kernels") == kept
    assert left("clear") == set(foreign)


def test_the_cap_on_kernels_drops_the_least_recently_used(root, monkeypatch):
    paths = [kernel(root, n, days) for n, days in enumerate((3, 9, 1))]
    monkeypatch.setenv("TORCH_TVM_CACHE_MAX_MB", "1")
    inventory.trim_kernels(root)
    assert [path.exists() for path in paths] == [True, False, True]


def test_cache_commands_do_not_import_torch(root):
    source = (
        "import sys; sys.modules['torch'] = None; import torch_tvm_backend.tools.cli as c; c.main(['cache', 'list'])"
    )
    assert "0 records" in python(source).communicate(timeout=60)[0]


def test_durations():
    texts = ["90", 1.5, "5m", "1h30m", "2 Minutes", "30d"]
    assert [parse_duration(text) for text in texts] == [90, 1.5, 300, 5400, 120, 30 * 86400]
    for text in ("", "0", -5, "soon", "5ms", "1,5m", float("nan")):
        with pytest.raises(InputError):
            parse_duration(text)


@pytest.mark.parametrize("number", ["30", " 1.5"])
def test_prune_refuses_a_bare_number(root, capsys, number):
    path = kernel(root, 0, 1)
    status, _, err = command(capsys, "cache", "prune", "--unused-for", number)
    assert status == 2 and f"write {number.strip()}d for days" in err and path.exists()


def test_import_of_a_binary_file_is_one_line(root, tmp_path, capsys):
    (tmp_path / "in").write_bytes(bytes(range(256)) * 40)
    status, out, err = command(capsys, "cache", "import", tmp_path / "in")
    assert (status, out, err.count("\n")) == (2, "", 1) and "binary file" in err


def test_the_version(capsys):
    assert command(capsys, "--version")[:2] == (0, "torch-tvm 0.1.0\n")
