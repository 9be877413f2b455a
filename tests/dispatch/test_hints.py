from dataclasses import replace

import pytest
import torch
from support import compile_and_run
from tuning_support import rogue_family

from torch_tvm_backend.cache import inventory, store
from torch_tvm_backend.cache.records import Trial


def choice_for(rows, folder, **options):
    torch._dynamo.reset()
    with rogue_family("first", "second", "third", quick=2):
        arguments = torch.randn(rows, 48), torch.randn(48, 40)
        return compile_and_run(lambda x, w: x @ w, *arguments, cache_dir=folder, **options).choices[0]


def tried(choice):
    return [trial.config["how"] for trial in choice.trials]


@pytest.fixture
def third_won(tmp_path):
    choice_for(8, tmp_path / "other")
    (record,) = inventory.records(tmp_path / "other")
    return replace(record, trials=(Trial("rogue", {"how": "third"}, 0.01),))


@pytest.mark.parametrize(("rows", "second"), [(16, "third"), (512, "second")])
def test_a_nearby_shapes_winner_joins_the_race(tmp_path, third_won, rows, second):
    store.RecordStore(tmp_path).write(third_won)
    choice = choice_for(rows, tmp_path)
    assert tried(choice) == ["first", second] and all(trial.us > 0.01 for trial in choice.trials)


@pytest.mark.parametrize("shipped", [False, True])
def test_another_cards_record_is_a_hint_and_no_measurement(tmp_path, third_won, monkeypatch, shipped):
    record = replace(third_won, device="another card")
    if shipped:
        monkeypatch.setattr(store, "_shipped", lambda: {record.op: [record]})
    else:
        store.RecordStore(tmp_path).write(record)
    choice = choice_for(8, tmp_path)
    assert choice.reason == "race" and tried(choice) == ["third", "first"] and choice.trials[0].us > 0.01


def test_another_architectures_record_is_no_hint(tmp_path, third_won):
    store.RecordStore(tmp_path).write(replace(third_won, device="another card", arch="other"))
    assert tried(choice_for(8, tmp_path)) == ["first", "second"]


def test_a_shipped_record_beats_an_untimed_choice(tmp_path, third_won, monkeypatch):
    assert tried(choice_for(8, tmp_path, tune="off")) == ["first"]
    monkeypatch.setattr(store, "_shipped", lambda: {third_won.op: [third_won]})
    choice = choice_for(8, tmp_path, tune="off")
    assert (choice.reason, tried(choice)) == ("record", ["third"])
