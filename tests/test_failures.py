"""What users see when the compiler is at fault."""

from collections import Counter

import pytest
import torch
from support import compile_and_run
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from torch_tvm_backend import errors, passes
from torch_tvm_backend.dispatch import race
from torch_tvm_backend.errors import CompileError, FallbackWarning, VerificationError
from torch_tvm_backend.frontend import graph_info, specialize
from torch_tvm_backend.kernels.codegen.cpu_emitter import CpuEmitter
from torch_tvm_backend.lowering import RULES
from torch_tvm_backend.options import parse_options
from torch_tvm_backend.toolchain.builds import KernelStore


def program(x):
    y = x.sin().logcumsumexp(0)
    return y.cosh().logcumsumexp(1) * 2


_NAMES_THE_OP = rf"(?s)aten\.cosh.*3.*21.*test_failures.py\", line {program.__code__.co_firstlineno + 2}.*report it"


def _broken(*args, **kwargs):
    raise ValueError("broken on purpose")


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    """Kernels are built in this process, so that they are spoilt, and are kept from other tests."""
    monkeypatch.setenv("TORCH_TVM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(KernelStore, "request", lambda *args, **kwargs: None)
    monkeypatch.setattr(errors, "_warned", set())


def _spoil_cosh(monkeypatch, spoilt):
    real = CpuEmitter.float_function
    monkeypatch.setattr(
        CpuEmitter,
        "float_function",
        lambda self, op, *a: spoilt(self, real, *a) if op == "cosh" else real(self, op, *a),
    )


@pytest.fixture(params=["lowering", "building", "wrong_kernel"])
def fault(request, monkeypatch):
    if request.param == "lowering":
        monkeypatch.setitem(RULES, "aten.cosh.default", _broken)
    else:
        _spoil_cosh(monkeypatch, _broken if request.param == "building" else lambda e, real, x: real(e, "sinh", x))


def test_strict_raises_and_names_the_op_shape_and_line(fault):
    with pytest.raises(CompileError, match=_NAMES_THE_OP):
        compile_and_run(program, torch.rand(3, 21))


def test_otherwise_only_that_op_runs_in_pytorch(fault):
    x = torch.rand(3, 21)
    with pytest.warns(FallbackWarning, match=_NAMES_THE_OP):
        run = compile_and_run(program, x, strict=False)
    assert_close(run.output, program(x))
    assert "aten.cosh.default" in run.fallbacks and run.kernels.total() == 2


def test_an_op_that_fails_in_every_layer_at_several_sizes_costs_only_itself(monkeypatch):
    def layers(x):
        for size in (3, 4, 5, 6, 7, 8) * 2:
            x = x.logcumsumexp(0).repeat(3, 1)[:size].logcumsumexp(1).cosh().logcumsumexp(0).sin()
        return x

    def unless_cosh(step, *args):
        return _broken() if "cosh" in step.summary() else real(step, *args)

    real, x = race.Sample, torch.rand(3, 2) / 9
    monkeypatch.setattr(race, "Sample", unless_cosh)
    with pytest.warns(FallbackWarning, match=r"aten\.cosh.*broken on purpose"):
        run = compile_and_run(layers, x, strict=False, tune="off")
    assert_close(run.output, layers(x), rtol=1e-3, atol=1e-3)
    assert set(run.fallbacks) == {"aten.cosh.default", "aten.logcumsumexp.default"} and run.kernels.total() >= 12


def test_a_pass_that_fails_is_left_out(monkeypatch):
    def carried(tail, x):
        both = torch.cat([tail, x.sin()])
        tail.copy_(x)
        return both * 2

    def write_into_concatenations(graph):
        del graph.steps[0]

    monkeypatch.setattr(passes, "write_into_concatenations", write_into_concatenations)
    tail, x = torch.rand(2, 5).unbind()
    tail, theirs = tail.clone(), tail.clone()
    with pytest.warns(FallbackWarning, match=r"(?s)not written.*without that pass"):
        run = compile_and_run(carried, tail, x, strict=False)
    assert_close((run.output, tail), (carried(theirs, x), theirs))
    assert not run.fallbacks


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("faulty", "subject"), [("tanh", "output 0"), ("atan", "the write to input")])
def test_verify_finds_a_faulty_translation(monkeypatch, device, faulty, subject, dynamic):
    def step(state, x):
        state[1] = x[0].atan()
        return x.tanh()

    monkeypatch.setitem(RULES, f"aten.{faulty}.default", RULES["aten.sin.default"])
    with pytest.raises(VerificationError, match=rf"{subject}.*whole graph"):
        compile_and_run(step, *(torch.rand(n, 21, device=device) for n in (90, 3)), verify=True, dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_verify_passes_a_training_step_with_dropout_and_attention(device, dtype):
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True, device=device, dtype=dtype)
    x = torch.randn(2, 9, 32, device=device, dtype=dtype)
    run = compile_and_run(layer, x, grad=True, verify=True, tune="off")
    run.output.square().sum().backward()
    assert run.kernels and all(weight.grad.isfinite().all() for weight in layer.parameters())


def test_a_failure_to_specialize_falls_back(monkeypatch):
    monkeypatch.setattr(specialize, "metadata_matches", _broken)
    x = torch.rand(3, 21)
    with pytest.warns(FallbackWarning, match="broken on purpose"):
        assert_close(torch.compile(program, backend="tvm", dynamic=True)(x), program(x))


def test_verify_finds_a_fault_that_only_the_real_inputs_show(monkeypatch):
    def saturating(emitter, real, x):
        from tvm import tirx

        limit = tirx.Broadcast(tirx.const(9.0, "float32"), int(str(x.ty.dtype).partition("x")[2]))
        return real(emitter, "cosh", emitter.code.let(tirx.Min(x, limit)))

    def scaled(x):
        return (x * 1.5).cumprod(0).cosh().logcumsumexp(1)

    _spoil_cosh(monkeypatch, saturating)
    compiled = compile_and_run(scaled, torch.rand(3, 21), verify=True).function
    with pytest.raises(VerificationError, match=r"wrong result for aten\.cosh.*3x21.*test_failures.py"):
        compiled(torch.rand(3, 21) / 4 + 2)


@pytest.mark.parametrize(
    "touchy",
    [
        lambda x: (x.exp() * 1e4).sin(),
        lambda x: (1 - (x * 1e-4).exp()) * 1e4,
        lambda x: x.exp() * 1000 % 1 > 0.5,
        lambda x: (x + 100).square().mean(1) - (x + 100).mean(1).square(),
    ],
    ids=["large_angle", "cancellation", "jump", "one_pass_variance"],
)
def test_a_right_kernel_is_not_blamed_for_an_ill_conditioned_formula(device, touchy):
    assert compile_and_run(touchy, torch.randn(50, 300, device=device), verify=True).kernels


def test_verify_passes_a_correct_model(device):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 9)
    model, x = nn.Sequential(*layers, nn.Softmax(-1)).to(device).eval(), torch.randn(2, 3, 6, 6, device=device)
    run = compile_and_run(lambda x: model(x).topk(3), x, verify=True, freeze=True, tune="off")
    steps = run.compilations[0].graph.steps
    assert sum(step.name == "verify" for step in steps) == run.kernels.total()


def test_a_rule_that_fails_at_varying_sizes_is_reported(monkeypatch):
    monkeypatch.setitem(RULES, "aten.tanh.default", _broken)
    x = torch.rand(30, 21)
    with pytest.raises(CompileError, match=r"aten\.tanh.*broken on purpose"):
        compile_and_run(lambda x: x.tanh() + 1, x, dynamic=True)
    with pytest.warns(FallbackWarning, match="broken on purpose"):
        run = compile_and_run(lambda x: x.tanh() + 2, x, dynamic=True, strict=False)
    assert_close(run.function(x[:17]), x[:17].tanh() + 2)


def test_a_graph_that_goes_to_pytorch_whole_says_so():
    x = torch.rand(3)
    module = make_fx(lambda x: [x.sin().add_(1)], tracing_mode="fake")(x)
    with pytest.warns(FallbackWarning, match=r"whole graph in PyTorch.*aten\.add_"):
        assert_close(specialize.CompiledGraph(module, parse_options({}), [])([x]), [x.sin() + 1])


@pytest.mark.parametrize(("device_type", "hip", "name"), [("xpu", None, "xpu"), ("cuda", "7.0", "ROCm")])
def test_a_device_without_kernels_is_named(monkeypatch, device_type, hip, name):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(graph_info, "_devices", lambda module: Counter([torch.device(device_type, 0)]))
    x = torch.rand(3, 21)
    with pytest.warns(FallbackWarning, match=f"no kernels for {name} devices"):
        assert_close(torch.compile(program, backend="tvm")(x), program(x))
