import shlex
import time
from dataclasses import replace
from pathlib import Path

import emulator
import pytest
import torch
from torch import nn

import torch_tvm_backend
from torch_tvm_backend import compiler
from torch_tvm_backend.dispatch.search import evolution
from torch_tvm_backend.ir import expr as E
from torch_tvm_backend.ir.steps import Call, Launch, Loop
from torch_tvm_backend.ir.view import allocate
from torch_tvm_backend.kernels.codegen import nvrtc
from torch_tvm_backend.kernels.searched import schedules
from torch_tvm_backend.ops.contraction import Matmul
from torch_tvm_backend.options import parse_options
from torch_tvm_backend.toolchain.build_job import BuildJob
from torch_tvm_backend.tools.cli import main
from torch_tvm_backend.tools.explanation import gather, report
from torch_tvm_backend.tools.explanation.advice import advise
from torch_tvm_backend.tools.explanation.dump import dump_kernel
from torch_tvm_backend.tools.explanation.report import Explanation, Op
from torch_tvm_backend.tools.explanation.roofline import bytes_moved
from torch_tvm_backend.tools.explanation.step_times import split_at_marks

NAP_S = 0.02


@torch.library.custom_op("explained::nap", mutates_args=())
def nap(x: torch.Tensor) -> torch.Tensor:
    time.sleep(NAP_S)
    return x.clone()


nap.register_fake(torch.empty_like)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU())

    def forward(self, x):
        y = self.stem(x)
        torch._dynamo.graph_break()
        return nap(y) + 1


def test_each_op_gets_its_module_kernel_and_time(device, tmp_path):
    model, x = Net().eval().to(device), torch.randn(1, 16, 12, 12, device=device)
    options = {"strict": True, "cache_dir": tmp_path / "cache"}
    facts = torch_tvm_backend.explain(model, x, options=options, dump=tmp_path / "source")

    (conv,) = (op for op in facts.ops if op.summary.startswith("conv"))
    (sleeper,) = (op for op in facts.ops if op.fallback_reason)
    assert conv.modules == ("stem.0", "stem.1", "stem.2") and conv.reason == "race"
    assert conv.runners_up and conv.race_us > 0 and conv.us > conv.roofline_us > 0
    assert sleeper.kernel == "explained.nap.default" and sleeper.reason == "fallback"
    if device == "cpu":
        assert sleeper.us > 0.95e6 * NAP_S > conv.us
    assert facts.graphs == 2 and facts.weights_us > 0
    text = str(facts)
    assert "Left to PyTorch\n- explained.nap.default" in text
    assert "graph break" in text and f"{__file__}:" in text

    names = [name for op in facts.ops for name in op.kernel_names]
    relax = "".join(path.read_text() for path in (tmp_path / "source").glob("graph*.relax.txt"))
    assert names and all(name in relax and (tmp_path / "source" / f"{name}.tir.txt").exists() for name in names)

    again = torch_tvm_backend.explain(torch.compile(model.stem, backend="tvm"), x, options={**options, "freeze": True})
    assert again.graphs == 1 and again.weights_us == 0
    assert [op.reason for op in again.ops if op.summary.startswith("conv")] == ["record"]


def test_a_graph_that_runs_twice_counts_twice():
    def step(x):
        torch._dynamo.graph_break()
        return x.sin()

    def twice(x):
        for _ in range(2):
            x = step(x)
        return x

    (op,) = torch_tvm_backend.explain(twice, torch.randn(64)).ops
    assert op.calls == 2


def test_the_checks_of_verify_are_shown_apart():
    facts = torch_tvm_backend.explain(torch.sin, torch.randn(64), options={"verify": True})
    assert {op.reason == "support" for op in facts.ops} == {True, False}


def test_dumped_cuda_source_stands_alone(cuda_like, monkeypatch, tmp_path):
    device = cuda_like("sm_80")
    monkeypatch.setattr(gather, "target_for", compiler.target_for)
    torch_tvm_backend.explain(torch.sin, torch.randn(64, device=device), options={"tune": "off"}, dump=tmp_path)
    (path,) = tmp_path.glob("*.cu")
    source = path.read_text()
    assert f"{path.stem}(" in source and path.stem in (tmp_path / "kernels.tsv").read_text()
    monkeypatch.setattr(nvrtc, "full_source", str)
    assert nvrtc.compile_cubin(source, "sm_80").startswith(b"\x7fELF")


def test_a_searched_schedule_is_dumped_too(monkeypatch, tmp_path):
    x, weight, out = (allocate("float32", (1, 64, 64)) for _ in range(3))
    step, target = Matmul(x, weight, Loop(out, E.ACCUMULATOR), tf32=False), emulator.small_gpu("sm_80")
    config = evolution.propose(step, target, [], 4)[0]
    (launch,) = (part for part in schedules.expand(step, config, target) if isinstance(part, Launch))
    dump_kernel(BuildJob(launch, "found", target), tmp_path)
    assert "threadIdx.x" in (tmp_path / "found.tir.txt").read_text()
    source = (tmp_path / "found.cu").read_text()
    monkeypatch.setattr(nvrtc, "full_source", str)
    assert b"found_kernel" in nvrtc.compile_cubin(source, "sm_80")


def test_a_profile_is_split_among_steps_even_if_it_lost_events():
    steps = [Launch("loop", print, None, {}), Call("convolution", print, (), ()), Call("view", print, (), ())]
    mark = ("at::cuda::(anonymous namespace)::spin_kernel(long)", 1)
    run = [mark, mark, ("tvm_loop_0a", 2), mark, ("Memset", 3), ("cudnn", 4), mark, mark]
    assert split_at_marks(run[3:] + run * 2, steps) == [[2, 7, 0]] * 2
    assert split_at_marks(run + run[:3] + run[4:], steps) == []
    assert split_at_marks([], steps) == []


def test_the_roofline_counts_each_byte_once():
    x, bias, out = allocate("float16", (8, 4)), allocate("float32", (1, 4)), allocate("float16", (8, 4))
    assert bytes_moved(Loop(out, E.load(x) * E.load(x) + E.load(bias.expand((8, 4))))) == 64 + 16 + 64


QUIET = Explanation("a GPU", True, 100, 1, 1, [Op(("fc",), "matmul", "hopper", "race", 100, race_us=90)])


def with_op(**changes):
    return {"ops": [replace(QUIET.ops[0], **changes)]}


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({"weights_us": 1}, {}, None),
        ({"weights_us": 30}, {}, "freeze=True"),
        ({"overheads": {report.WRAPPERS: 60}, "call_us": 160}, {}, "host is the limit"),
        ({"overheads": {report.COPIES: 30}}, {}, "30.0 µs (30.0%) of copies"),
        ({"weights_us": 30, "training": True}, {}, None),
        ({"eager_us": 50}, {}, "slower than eager, which would save 50.0 µs. The ops alone"),
        ({"eager_us": 110, "call_us": 140, "overheads": {report.WRAPPERS: 40}}, {}, "is the graphs' wrappers"),
        ({"call_us": 400}, {}, "idle machine"),
        (with_op(only_copies=True), {}, "static cache"),
        ({"refused_captures": ["it differed"]}, {}, "it differed"),
        ({"graphs": 0, "ops": []}, {}, "Nothing was compiled"),
        ({}, {"cuda_graphs": False}, "cuda_graphs=False"),
        (with_op(us=None), {}, "not timed"),
        (with_op(race_us=20), {}, "did not predict"),
        (with_op(untuned=True), {}, "HOW"),
        (with_op(outside_cuda_graph=True), {}, "cannot be captured"),
        (with_op(float32_products=True), {}, "precision="),
        (with_op(float32_products=True) | {"on_gpu": False}, {}, None),
    ],
)
def test_advice_needs_evidence(changes, options, expected):
    advice = advise(replace(QUIET, **changes), parse_options(options), "HOW")
    assert [expected in line for line in advice] == [True] * bool(expected)


def test_an_op_that_is_slower_than_in_its_race_is_flagged():
    assert "! 100" in str(replace(QUIET, **with_op(race_us=20))) and "!" not in str(QUIET)


def test_a_remainder_that_is_a_rounding_error_reads_as_zero():
    (row,) = (line for line in str(replace(QUIET, call_us=100 - 1e-14)).splitlines() if "not attributed" in line)
    assert row.split()[-3:-1] == ["0.00", "0.0%"]


@pytest.mark.gpu
def test_the_check_of_frozen_weights_has_a_row_of_its_own():
    model, x = torch.nn.Conv2d(16, 16, 3).cuda().half(), torch.randn(1, 16, 8, 8, device="cuda").half()
    facts = torch_tvm_backend.explain(model, x, options={"strict": True, "tune": "off", "freeze": True})
    (row,) = (line for line in str(facts).splitlines() if "check for changed weights" in line)
    assert "refresh" in row and "PyTorch" not in row


def test_the_command_gives_the_warmup_line_for_untuned_ops(capsys, tmp_path):
    (tmp_path / "my net.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(8, 24)\n")
    model = [f"{tmp_path}/my net.py:build", "--shape", "4x8", "--device", "cpu"]

    with pytest.raises(SystemExit) as stopped:
        main(["explain", *model, "--options", f"tune=off,cache_dir={tmp_path}"])
    command = capsys.readouterr().out.partition("To tune them: ")[2].partition("\n")[0]
    assert not stopped.value.code
    assert shlex.split(command) == ["torch-tvm", "warmup", *model, "--options", f"cache_dir={tmp_path}"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--options", "freez=true"], "freeze"),
        (["--shape", "2x9"], "check --shape"),
        (["--dump", f"{__file__}/source"], "--dump"),
        (["--batch", "1,2", "--dump", "source"], "one run"),
    ],
)
def test_a_mistake_is_one_line(capsys, arguments, expected):
    with pytest.raises(SystemExit) as stopped:
        main(["explain", f"{Path(__file__).parent}/bench/bench_subjects.py:tiny", *arguments])
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2 and expected in line


def test_the_command_explains_a_training_step(capsys):
    model = f"{Path(__file__).parent}/bench/bench_subjects.py:tiny"
    with pytest.raises(SystemExit) as stopped:
        main(["explain", model, "--train", "--device", "cpu", "--options", "tune=off"])
    out = capsys.readouterr().out
    assert not stopped.value.code and out.count("matmul") >= 2 and "2 graphs" in out and "freeze" not in out
