"""Other kinds of model, of argument and of file."""

import pickle
import shutil
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch
from support import compile_and_run
from torch import nn
from torch.testing import assert_close

import torch_tvm_backend
from torch_tvm_backend.cache import inventory
from torch_tvm_backend.dispatch.race import Race
from torch_tvm_backend.exporting import library
from torch_tvm_backend.tools.cli import main

OPTIONS = {"strict": True, "tune": "off"}


def test_the_command_exports_a_pt2_at_several_shapes(tmp_path, monkeypatch, capsys, unchecked):
    monkeypatch.chdir(tmp_path)
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}]), "model.pt2")
    with pytest.raises(SystemExit) as stopped:
        main(["export", "model.pt2", "-o", "model.so", "--batch", "2,4", "--device", "cpu", "--options", "tune=off"])
    assert not stopped.value.code and "main_1(input: float32[4, 3])" in capsys.readouterr().out
    loaded = torch_tvm_backend.load("model.so")
    assert_close(loaded(x.repeat(2, 1)), model(x.repeat(2, 1)))
    with pytest.raises(SystemExit) as stopped:
        main(["export", "model.pt2", "-o", "model.onnx"])
    assert stopped.value.code == 2 and "ends in .so" in capsys.readouterr().err

    # A new export under the same name is a new model, and the old one lives on.
    torch.export.save(torch.export.export(newer := nn.Linear(3, 3), (x,)), "model.pt2")
    assert_close(torch_tvm_backend.load(torch_tvm_backend.export("model.pt2", None, "model.so", OPTIONS))(x), newer(x))
    assert_close(loaded(x), model(x))


def test_large_weights_lie_beside_it_as_safetensors(tmp_path, monkeypatch, unchecked):
    safetensors = pytest.importorskip("safetensors.torch")
    monkeypatch.setattr(library, "EMBEDDED_BYTES", 0)
    model, ids = nn.Embedding(7, 5).bfloat16(), torch.tensor([6, 0])
    path = torch_tvm_backend.export(model, ids, tmp_path / "model.so", OPTIONS)
    beside = tmp_path / "model.so.safetensors"
    assert_close(safetensors.load_file(beside)["0.weight"][:35], model.weight.flatten())
    for name in ("whole", "cut", "alone"):
        (tmp_path / f"{name}.so").write_bytes(path.read_bytes())
    (tmp_path / "whole.so.safetensors").write_bytes(beside.read_bytes())
    (tmp_path / "cut.so.safetensors").write_bytes(beside.read_bytes()[:-1])
    got = torch_tvm_backend.load(tmp_path / "whole.so")(ids.numpy())
    assert got.dtype == ml_dtypes.bfloat16 and (got.astype(np.float32) == model(ids).detach().float().numpy()).all()
    blobs = [shutil.copy(each, tmp_path / blob) for each, blob in ((path, "01ab"), (beside, "23cd"))]
    for name, blob in zip(("linked.so", "linked.so.safetensors"), blobs, strict=True):
        (tmp_path / name).symlink_to(blob)
    linked = torch_tvm_backend.load(tmp_path / "linked.so")
    blobs[1].write_bytes(beside.read_bytes()[:-256] + bytes(256))
    assert_close(linked(ids), model(ids))
    with pytest.raises(ValueError, match=r"linked.so.safetensors is damaged"):
        torch_tvm_backend.load(tmp_path / "linked.so")
    with pytest.raises(RuntimeError, match=r"cut.so.safetensors .* truncated"):
        torch_tvm_backend.load(tmp_path / "cut.so")
    with pytest.raises(RuntimeError, match=r"alone.so.safetensors: No such file"):
        torch_tvm_backend.load(tmp_path / "alone.so")


class Aliasing(nn.Module):
    def forward(self, pair, total):
        total += pair[0]
        both = pair[0] * pair[1]
        return [pair[1], both, both, both[1:, ::2], total]


def test_written_inputs_and_results_that_are_views(tmp_path, device, unchecked):
    model, (a, b, total) = Aliasing(), torch.randn(3, 4, 4, device=device)
    loaded = torch_tvm_backend.load(torch_tvm_backend.export(model, ([a, b], total), tmp_path / "model.so", OPTIONS))
    for _ in range(3):
        want = model([a, b], total.clone())
        assert_close(loaded([a, b], total), want)
        assert_close(total, want[-1])
    with pytest.raises(ValueError, match=r"writes total, which must not overlap pair.0"):
        loaded([total, b], total)
    with pytest.raises(ValueError, match="writes total, which must be contiguous"):
        loaded([a, b], total.T)


class Range(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class Affine(nn.Module):
    def forward(self, x, power, scale=None, shift=None, negate=False, *, limits=None):
        x = x**power if scale is None else x**power * scale
        x = x if shift is None else x + shift
        x = x if limits is None else x.clamp(limits.low, limits.high)
        return Range(x, x + 1), (-x if negate else x).max(0)


def test_arguments_bind_as_in_forward_and_named_tuples_keep_their_names(tmp_path, unchecked):
    model, (x, other) = Affine(), torch.randn(2, 4, 3)
    limits = Range(-other.abs(), other.abs())
    keywords = [{"shift": other, "negate": True}, {"shift": other}, {"limits": limits, "scale": 2.0}]
    examples = [{"x": x, "power": 2, **each} for each in keywords]
    loaded = torch_tvm_backend.load(torch_tvm_backend.export(model, examples, tmp_path / "model.so", OPTIONS))
    for args, kwargs in [
        *(((x, 2), each) for each in keywords),
        ((x, 2, None, other), {"limits": None}),
        ((x, 2, None, other, True), {}),
        ((), {"limits": limits, "scale": 2.0, "power": 2, "x": x, "negate": False}),
    ]:
        (both, top), want = pickle.loads(pickle.dumps(loaded(*args, **kwargs))), model(*args, **kwargs)
        assert_close((both.low, both.high, top.values, top.indices), (*want[0], *want[1]))
    assert_close(loaded(x, shift=other)[0], model(x, 2, shift=other)[0])  # a constant that has no default
    swapped = NamedTuple("Range", [("high", torch.Tensor), ("low", torch.Tensor)])(*limits[::-1])
    for call in (
        lambda: loaded(x, 2, other),
        lambda: loaded(x, 2, limits=limits),
        lambda: loaded(x, 2, 2.0, None, False, limits),
        lambda: loaded(x, 2, 2.0, limits=swapped),
    ):
        with pytest.raises(TypeError, match=r"scale was not exported, so pass shift by keyword.*scale must be given"):
            call()


class TwoNames(nn.Module):
    """As transformers' static cache is."""

    def __init__(self):
        super().__init__()
        self.register_buffer("first", torch.zeros(3))
        self.register_buffer("second", self.first)

    def forward(self, x):
        self.first.add_(x)
        return self.second * 2


def test_state_that_has_two_names(tmp_path, unchecked):
    x = torch.arange(3.0)
    loaded = torch_tvm_backend.load(torch_tvm_backend.export(TwoNames(), x, tmp_path / "model.so", OPTIONS))
    assert_close([loaded(x), loaded(x)], [2 * x, 4 * x])


def test_exports_races_leave_the_ordinary_records_alone(tmp_path, monkeypatch, unchecked):
    model, x, options = nn.Linear(24, 16), torch.randn(20, 24), {"strict": True, "cache_dir": tmp_path / "cache"}
    torch_tvm_backend.export(model, x, tmp_path / "model.so", options)
    (own,) = inventory.records(options["cache_dir"])
    assert "library" not in {trial.family for trial in own.trials}
    (choice,) = compile_and_run(model, x, freeze=True, cache_dir=options["cache_dir"]).choices
    assert choice.reason == "race" and "library" in {trial.family for trial in choice.trials}
    before = set(map(repr, inventory.records(options["cache_dir"])))
    monkeypatch.delattr(Race, "run")
    assert_close(
        torch_tvm_backend.load(torch_tvm_backend.export(model, x, tmp_path / "model.so", options))(x), model(x)
    )
    assert set(map(repr, inventory.records(options["cache_dir"]))) == before
