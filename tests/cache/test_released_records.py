"""Records that a release has stored must open, whole, in every later one."""

import json
from pathlib import Path

import torch_tvm_backend
from torch_tvm_backend.cache.records import Record, Trial, parse_record
from torch_tvm_backend.cache.store import all_shipped_records
from torch_tvm_backend.dispatch.candidates import offered
from torch_tvm_backend.ir.steps import copy
from torch_tvm_backend.ir.target import Target
from torch_tvm_backend.ir.view import allocate
from torch_tvm_backend.ops.group.bundle import bundled

FORMAT_1 = (
    '{"format":1,"op":"0c1e5b7f9a2d4c6e8f013579","summary":"matmul","device":"A card","arch":"sm_90","toolchain":"t",'
    '"effort":"quick","trials":[{"family":"hopper","config":{"columns":32,"halo":true},"us":2.5,"weights_us":1.5},'
    '{"family":"library","config":{"kind":"plain"},"error":"it differs"}],"checked":true}'
)


def test_format_1_opens_under_the_name_that_it_was_saved_with():
    trials = (
        Trial("hopper", {"columns": 32, "halo": True}, 2.5, 1.5),
        Trial("library", {"kind": "plain"}, error="it differs"),
    )
    record = parse_record(FORMAT_1)
    assert record == Record("0c1e5b7f9a2d4c6e8f013579", "matmul", "A card", "sm_90", "t", "quick", trials)
    assert record.key == "ae1a42ccaa1aeb595f7ca18b"


def test_shipped_records_open_and_are_small():
    files = list((Path(torch_tvm_backend.__file__).parents[1] / "tuning_cache").glob("*.jsonl"))
    assert sum(file.stat().st_size for file in files) < 10**6
    assert len(list(all_shipped_records())) == sum(len(file.read_text().splitlines()) for file in files) > 0


def test_a_bundle_that_lost_to_its_loops_still_does():
    trials = [{"family": "bundle", "config": {"together": flag}, "us": us} for flag, us in ((True, 9.0), (False, 4.0))]
    stored = json.loads(FORMAT_1) | {"trials": trials}
    loops = [copy(allocate("float32", (n,)), allocate("float32", (n,))) for n in (8, 16)]
    offers = offered(*bundled(loops), Target("cuda", "NVIDIA H200", "sm_90", 132, 232448))
    together, unfused = parse_record(json.dumps(stored)).trials
    assert unfused.us == 4.0 and all(trial.config in offers[trial.family] for trial in (together, unfused))
