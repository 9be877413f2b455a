"""`warmup`, `explain` and `bench` on ranges of sizes."""

import json

import pytest
import torch
from support import InProcessWorker
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from tuning_support import command

from torch_tvm_backend import explain, warmup
from torch_tvm_backend.compiler import observe
from torch_tvm_backend.dispatch.candidates import FAMILIES
from torch_tvm_backend.dispatch.search import budget
from torch_tvm_backend.errors import CompileError
from torch_tvm_backend.kernels.searched import schedules
from torch_tvm_backend.tools.models import InputError
from torch_tvm_backend.tools.models.parsing import parse_inputs
from torch_tvm_backend.tools.models.traffic import Traffic, axes_of_dynamic_shapes, axes_of_ranges

NET = "import torch\n\n\ndef build():\n    return torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.ReLU())\n"


@pytest.fixture(autouse=True)
def _short_searches(monkeypatch):
    monkeypatch.setattr(budget, "LocalWorker", InProcessWorker)
    monkeypatch.delitem(FAMILIES, schedules.NAME)


@pytest.fixture
def net(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    return f"{tmp_path / 'net.py'}:build"


def from_cache(model, folder, dynamic=None):
    options = {"cache_dir": folder, "cache_only": True, "strict": True}
    compiled = torch.compile(model, backend="tvm", dynamic=dynamic, options=options)

    @torch.no_grad()
    def check(x):
        torch._dynamo.maybe_mark_dynamic(x, tuple(range(x.dim() - 1)))
        assert_close(compiled(x), model(x))

    return check


@pytest.mark.parametrize("dynamic", [None, True])
def test_the_cache_serves_every_size_that_was_warmed_up(device, dynamic, tmp_path):
    class Net(nn.LayerNorm):
        def forward(self, x):
            x = super().forward(x)
            return x.relu() if x.shape[1] != 21 else -x  # one size in the middle has its own graph

    model, ranges = Net(8).to(device), {"x": {0: Dim("batch", max=3), 1: Dim("length", min=9, max=32)}}
    example, options = torch.randn(2, 5, 8, device=device), {"cache_dir": tmp_path, "strict": True}
    assert warmup(model, example, dynamic_shapes=ranges, budget=300, options=options, progress=False).complete
    check = from_cache(model, tmp_path, dynamic)
    for batch in (3, 1, 2):
        for length in range(9, 33):
            check(torch.randn(batch, length, 8, device=device))
    with pytest.raises(CompileError, match="cache_only"):
        check(torch.randn(2, 33, 8, device=device))


def test_a_list_of_shapes_serves_fixed_and_dynamic_graphs(device, tmp_path):
    model, inputs = nn.LayerNorm(8).to(device), [torch.randn(length, 8, device=device) for length in (7, 9)]
    warmup(model, inputs, budget=300, options={"cache_dir": tmp_path}, progress=False)
    check = from_cache(model, tmp_path, dynamic=True)
    for x in inputs:
        check(x.clone())
    with observe() as seen, torch.no_grad():
        torch.compile(model, backend="tvm", dynamic=False, options={"cache_dir": tmp_path})(inputs[0])
    assert [choice.reason for choice in seen[0].choices] == ["record"]


def shapes_at(traffic, choice):
    return [tuple(x.shape) for x in traffic[choice]]


def test_axes_of_one_name_move_together():
    def function(x, y):
        return x, y

    inputs, blocks = (torch.arange(6).view(2, 3), torch.ones(2, 1, 4).mT), Dim("blocks", min=2, max=5)
    for spec in ({"y": {-1: blocks}, "x": {1: 16 * blocks}}, ((None, 16 * blocks), {2: blocks})):
        traffic = Traffic(inputs, axes_of_dynamic_shapes(function, inputs, spec))
        assert shapes_at(traffic, (1,)) == [(2, 48), (2, 4, 3)] and len(traffic.drawn(9)) == 4
        assert set(traffic[3,][0][1].tolist()) == {3, 4, 5}
    specs = parse_inputs("1..4x8..64/8x8..64/8:int64:9+1..4")
    inputs = torch.ones(4, 64, 64), torch.ones(4)
    assert [each.largest for each in specs] == [(4, 64, 64), (4,)]
    assert "+".join(map(str, specs)) == "1..4x8..64/8x8..64/8:int64:9+1..4"
    ranges = [each.axes for each in specs]
    assert shapes_at(Traffic(inputs, axes_of_ranges(inputs, ranges)), (2, 0, 1)) == [(3, 8, 16), (3,)]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"x": {0: Dim("n")}}, "maximum"),
        ({"z": None}, "mirror"),
        (({2: Dim("n", max=4)},), "axes"),
        ((None, None), "mirror"),
    ],
)
def test_bad_dynamic_shapes_are_named(spec, cause):
    with pytest.raises(InputError, match=cause):
        warmup(lambda x: x + 1, torch.ones(2, 2), dynamic_shapes=spec)


@pytest.mark.parametrize("text", ["9..2x4", "0..4", "1..8/0", "1..x4"])
def test_bad_ranges_are_named(text):
    with pytest.raises(InputError, match="is not a"):
        parse_inputs(f"{text}+2..3")


def test_the_shell_warms_up_a_range(net, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCH_TVM_CACHE_DIR", str(tmp_path))
    assert not command(capsys, "warmup", net, "--shape", "5..12x8", "--device", "cpu")[0]
    check = from_cache(nn.Sequential(nn.LayerNorm(8), nn.ReLU()), tmp_path)
    for rows in (2, 8, 32):
        check(torch.randn(rows, 8))


def test_explain_names_ranges_and_the_lines_that_pin_or_fall_back(device):
    def function(x, y):
        total = sum(y[n] for n in range(len(y)))
        return (x + total).logcumsumexp(0)

    x, y = torch.randn(40, device=device), torch.randn(3, device=device)
    for each in (x, y):
        torch._dynamo.maybe_mark_dynamic(each, 0)
    facts = explain(function, x, y, options={"tune": "off", "strict": True})
    pinned, served = facts.sizes
    assert served == "x.size()[0] = 40 is served by the range 33..128"
    assert pinned.startswith("y.size()[0] is pinned to 3") and "range(len(y))" in pinned
    (left,) = (op for op in facts.ops if op.fallback_reason)
    assert "test_ranges.py" in left.source and all(op.us is not None for op in facts.ops)


def test_bench_sends_traffic(net, tmp_path, capsys):
    how = "--device", "cpu", "-c", "eager", "-c", "tvm:tune=off,strict=true", "--rounds", "4", "--calls", "5"
    command(capsys, "bench", net, "--shape", "9..32x8", *how, "-o", tmp_path / "out.json", "-o", tmp_path / "out.md")
    for entry in json.loads((tmp_path / "out.json").read_text())["models"][0]["contenders"]:
        assert entry["status"] == "ok" and entry["p99_ms"] >= entry["median_ms"] > 0 < entry["first_sight_ms"]
    assert "First sight ms" in (tmp_path / "out.md").read_text()
