"""Whatever happens to the cache, the model's result is right, with at most one warning."""

import errno
import json
import os
import shutil
import warnings
from dataclasses import replace

import pytest
import torch
import tuning_support
from support import compile_and_run
from tuning_support import command, product, python, record, rogue_family

from torch_tvm_backend import errors
from torch_tvm_backend.cache import files, inventory, store
from torch_tvm_backend.cache.records import Trial
from torch_tvm_backend.dispatch import task
from torch_tvm_backend.dispatch.race import Race
from torch_tvm_backend.toolchain import builds


def run(folder, **options):
    """As a new process would. Gives the choice for the matmul, and the warnings."""
    for forget in (torch._dynamo.reset, store.record_store.cache_clear, builds.kernel_store.cache_clear):
        forget()
    errors._warned.clear()
    function, x, w = product()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = compile_and_run(function, x, w, cache_dir=folder, **options)
    torch.testing.assert_close(result.output, x @ w)
    (choice,) = (choice for choice in result.choices if choice.winner)
    return choice, [str(w.message) for w in caught if issubclass(w.category, errors.FallbackWarning)]


@pytest.fixture(scope="module")
def warm_original(tmp_path_factory):
    """A cache in which our own kernel has won."""
    folder = tmp_path_factory.mktemp("warm")
    assert run(folder)[0].reason == "race"
    (saved,) = inventory.records(folder)
    trials = tuple(replace(t, us=0.01, weights_us=0) if t.family == "direct" else t for t in saved.trials)
    store.RecordStore(folder).write(replace(saved, trials=trials))
    return folder


@pytest.fixture
def warm(warm_original, tmp_path):
    return shutil.copytree(warm_original, tmp_path / "cache")


def test_a_new_process_on_a_warm_cache_neither_times_nor_builds(warm):
    source = """
import sys, torch
from support import compile_and_run
from tuning_support import product
from torch_tvm_backend.dispatch import race
from torch_tvm_backend.toolchain import builds
race.Race.run = builds.BuildJob.module = builds.start_pool = None
function, x, w = product()
run = compile_and_run(function, x, w, cache_dir=sys.argv[1])
torch.testing.assert_close(run.output, x @ w)
print(*(f"{choice.reason} {choice.winner.family}" for choice in run.choices))
"""
    assert python(source, warm).communicate(timeout=200)[0] == "record direct\n"


@pytest.mark.parametrize("content", [b"", b"\xff\x00garbage", b'{"format":1,"op":"', b"[" * 100_000])
def test_damaged_records_and_kernels_are_replaced(warm, content):
    for path in (*warm.glob("records/*"), *warm.glob("kernels/*")):
        path.write_bytes(content)
    choice, warned = run(warm)
    assert (choice.reason, len(warned)) == ("race", 1)
    assert not any(trial.error for trial in choice.trials)
    choice, warned = run(warm)
    assert (choice.reason, warned) == ("record", [])


def test_a_truncated_kernel_is_built_again(warm):
    for path in warm.glob("kernels/*"):
        path.write_bytes(path.read_bytes()[:3000])
    choice, warned = run(warm)
    assert (choice.reason, choice.winner.family, warned) == ("record", "direct", [])


def test_a_newer_releases_record_is_left_alone(warm):
    (path,) = warm.glob("records/*")
    newer = json.dumps({**json.loads(path.read_text()), "format": 2})
    path.write_text(newer)
    choice, warned = run(warm)
    inventory.prune(warm, cap=0)
    assert (choice.reason, len(warned), path.read_text()) == ("race", 1, newer)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_folder_that_cannot_be_written(warm, monkeypatch, code):
    (path,) = warm.glob("records/*")
    path.write_text(path.read_text().replace('"quick"', '"off"'))
    before, real = path.read_text(), os.open
    inventory.clear(warm, kernels_only=True)

    def failing(name, flags, *rest, **more):  # permissions would not stop root
        if not (str(name).startswith(str(warm)) and flags & os.O_CREAT):
            return real(name, flags, *rest, **more)
        if code == errno.EROFS:
            raise OSError(code, os.strerror(code))
        os.close(real(name, flags))
        return real("/dev/full", os.O_WRONLY)

    monkeypatch.setattr(files.os, "open", failing)
    monkeypatch.setattr(builds.KernelStore, "request", lambda *_, **__: None)  # the pool would not see the patch
    choice, warned = run(warm)
    assert choice.reason == "race" and not any(trial.error for trial in choice.trials)
    assert len(warned) == 1 and os.strerror(code) in warned[0]
    assert path.read_text() == before and not list(warm.rglob(".*.tmp"))


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "cache").touch()
    choice, warned = run(tmp_path / "cache")
    assert (choice.reason, len(warned)) == ("race", 1)


def test_kernels_are_not_loaded_from_a_folder_that_others_can_write(warm):
    (warm / "kernels").chmod(0o777)
    choice, warned = run(warm)
    assert choice.winner.family == "direct" and len(warned) == 1 and "other users" in warned[0]
    with open("/proc/self/maps") as maps:
        assert str(warm) not in maps.read()


def test_eight_writers_killed_in_mid_write_lose_nothing(tmp_path):
    source = """
import itertools, pathlib, sys
from torch_tvm_backend.cache.records import Record, Trial
from torch_tvm_backend.cache.store import RecordStore
store, me = RecordStore(pathlib.Path(sys.argv[1])), sys.argv[2]
for n in itertools.count():
    for op in ("shared", me):
        store.put(Record(op, op, "card", "sm_90", "tools", "quick", (Trial("f", {"pad": "x" * 50000}, 1.0 + n),)))
    if n == 10:
        print(flush=True)
"""
    writers = [python(source, tmp_path, n) for n in range(8)]
    try:
        for writer in writers:
            assert writer.stdout.readline() == "\n"
            assert store.RecordStore(tmp_path).read(record("shared").key).trials
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    assert sorted(each.op for each in inventory.records(tmp_path)) == [*"01234567", "shared"]


def test_a_quick_race_does_not_erase_a_search_that_ended_meanwhile(tmp_path):
    searched, raced = Trial("hopper", {"columns": 96}, 2.0), Trial("library", {}, 5.0)
    store.RecordStore(tmp_path).put(record(effort="full", trials=[searched]))
    store.RecordStore(tmp_path).put(record(trials=[raced]), replaces=None)
    assert list(inventory.records(tmp_path)) == [record(effort="full", trials=[searched, raced])]


def test_a_wrong_candidate_cannot_win(tmp_path):
    with rogue_family("wrong", "slow"):
        choice, warned = run(tmp_path / "a", strict=False)
        assert choice.winner.config == {"how": "slow"} and len(warned) == 1
        with pytest.raises(Exception, match="differ from PyTorch"):
            run(tmp_path / "b")


def test_a_race_leaves_out_what_crashed_in_an_unfinished_search(tmp_path):
    with rogue_family("slow", "wrong", "right"):
        run(tmp_path, tune="off")
        (saved,) = inventory.records(tmp_path)
        crashed = Trial("rogue", {"how": "wrong"}, error="it crashed")
        store.RecordStore(tmp_path).write(replace(saved, trials=(*saved.trials, crashed)))
        assert [trial.config["how"] for trial in run(tmp_path)[0].trials] == ["slow", "right"]


def test_imported_records_are_checked_once_and_not_timed(warm, tmp_path, capsys, monkeypatch):
    (saved,) = inventory.records(warm)
    failed_there = Trial("direct", {}, error="it crashed")
    store.RecordStore(warm).write(replace(saved, trials=(*saved.trials, failed_there)))
    command(capsys, "cache", "export", tmp_path / "out.jsonl", "--cache-dir", warm)
    command(capsys, "cache", "import", tmp_path / "out.jsonl", "--cache-dir", tmp_path / "other")
    races, real = [], Race.run
    monkeypatch.setattr(Race, "run", lambda *args, timed: races.append(timed) or real(*args, timed=timed))
    for _ in range(2):
        choice, warned = run(tmp_path / "other")
        assert (choice.reason, choice.winner.family, warned, races) == ("record", "direct", [], [False])


@pytest.mark.parametrize("how", ["wrong", "not offered"])
def test_an_imported_record_cannot_make_a_wrong_kernel_win(tmp_path, how):
    with rogue_family("slow", "right", "wrong", quick=2):
        run(tmp_path)
        (saved,) = inventory.records(tmp_path)
        store.RecordStore(tmp_path).write(replace(saved, trials=(Trial("rogue", {"how": how}, 0.01),), checked=False))
        choice, _ = run(tmp_path)
    assert (choice.reason, choice.winner.config) == ("race", {"how": "right"})


@pytest.mark.parametrize("written_by", ["an earlier source", "release 0.1.0"])
def test_after_a_change_of_source_a_record_is_checked_once_and_not_timed(warm, monkeypatch, written_by):
    if written_by == "release 0.1.0":
        (saved,) = inventory.records(warm)
        store.RecordStore(warm).write(replace(saved.from_elsewhere(), checked=True))
    else:
        monkeypatch.setattr(task, "source_digest", lambda: "edited")
    races, real = [], Race.run
    monkeypatch.setattr(Race, "run", lambda *args, timed: races.append(timed) or real(*args, timed=timed))
    for _ in range(2):
        choice, warned = run(warm)
        assert (choice.reason, choice.winner.family, warned, races) == ("record", "direct", [], [False])


def test_an_edit_that_breaks_the_recorded_winner_is_caught(tmp_path, monkeypatch):
    with rogue_family("right", "slow"):
        assert run(tmp_path)[0].winner.config == {"how": "right"}
        monkeypatch.setattr(task, "source_digest", lambda: "edited")
        real = tuning_support._misbehave
        monkeypatch.setattr(tuning_support, "_misbehave", lambda how, *args: real(how, *args) + (how == "right"))
        choice, warned = run(tmp_path, strict=False)
    assert (choice.winner.config, len(warned)) == ({"how": "slow"}, 1)


def test_a_runner_up_is_checked_before_it_first_serves(tmp_path):
    with rogue_family("right", "slow"):
        run(tmp_path)
    (saved,) = inventory.records(tmp_path)
    imported = Trial("rogue", {"how": "wrong"}, saved.trials[0].us + 1)
    store.RecordStore(tmp_path).write(replace(saved, trials=(*saved.trials, imported)))
    with rogue_family("slow", "wrong", quick=1):  # the winner is no longer offered
        assert run(tmp_path)[0].winner.config == {"how": "slow"}
