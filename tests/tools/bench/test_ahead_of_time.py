from pathlib import Path

import pytest
import torch

from torch_tvm_backend.tools.bench.contenders import parse_contender
from torch_tvm_backend.tools.bench.race import Race
from torch_tvm_backend.tools.bench.results import Method
from torch_tvm_backend.tools.models import ModelRequest
from torch_tvm_backend.tools.models.parsing import parse_inputs


@pytest.mark.parametrize("name", ["tvm-exported:tune=off", "onnxruntime"])
@torch.no_grad()
def test_an_exported_model_is_checked_like_any_contender(name):
    if name == "onnxruntime":
        pytest.importorskip("onnxruntime")
        pytest.importorskip("onnxscript")
    race, contender = Race(), parse_contender(name)
    race.load(ModelRequest(f"{Path(__file__).parent}/bench_subjects.py:tiny", device="cpu"), Method())
    race.compute_reference()
    race.first_call(contender)
    found = race.check(contender)
    assert "status" not in found and 0 < found["error"] < 1e-5


@pytest.mark.slow
@torch.no_grad()
def test_our_exported_model_takes_traffic():
    race, contender, shape = Race(), parse_contender("tvm-exported:tune=off"), parse_inputs("2..8x8")
    race.load(ModelRequest(f"{Path(__file__).parent}/bench_subjects.py:tiny", shape, device="cpu"), Method())
    race.compute_reference()
    race.first_call(contender)
    found = race.check(contender)
    assert "status" not in found and 0 < found["error"] < 1e-5
    with pytest.raises(NotImplementedError, match="cannot take traffic"):
        race.first_call(parse_contender("aot-inductor"))
