"""`explain` accounts for a whole call, of models as people call them."""

import itertools
import time

import pytest
import torch
from torch import nn

import torch_tvm_backend
from torch_tvm_backend.tools.explanation import report
from torch_tvm_backend.tools.explanation.call_times import Reading, gpu_overheads, split_call
from torch_tvm_backend.tools.explanation.gather import users_name
from torch_tvm_backend.tools.explanation.step_times import PROFILED_RUNS, DeviceEvent
from torch_tvm_backend.tools.models.blueprint import split_inputs
from torch_tvm_backend.tools.models.decoder import Decoder

OPTIONS = {"strict": True, "tune": "off"}


def test_python_between_graphs_is_a_row_and_the_rows_add_up(device):
    @torch.compiler.disable
    def dawdle():
        time.sleep(0.05)

    def function(x):
        x = x.sin()
        dawdle()
        return x.cos()

    facts = torch_tvm_backend.explain(function, torch.randn(64, device=device), options=OPTIONS)
    assert facts.overheads[report.BETWEEN_GRAPHS] > 0.8 * facts.call_us > 40_000
    assert abs(facts.unattributed_us) < 0.1 * facts.call_us and facts.eager_us > 50_000
    assert report.BETWEEN_GRAPHS[:20] in str(facts) and "not attributed" in str(facts)


def test_a_cpu_whose_speed_drifts_is_not_mistaken_for_lost_time():
    calls = itertools.count()

    @torch.library.custom_op("explain_tests::speeding_up", mutates_args=())
    def speeding_up(x: torch.Tensor) -> torch.Tensor:
        time.sleep(0.1 * 0.985 ** next(calls))
        return x.clone()

    speeding_up.register_fake(torch.empty_like)
    facts = torch_tvm_backend.explain(lambda x: speeding_up(x.sin()), torch.randn(64), options=OPTIONS)
    assert abs(facts.unattributed_us) < 0.1 * facts.call_us
    assert facts.call_us < 1.2 * facts.eager_us


def test_an_op_that_is_slow_only_inside_a_real_call_gets_that_time():
    """As one is that writes to freshly mapped memory."""
    page_faults = []

    @torch.library.custom_op("explain_tests::first_touch", mutates_args=())
    def first_touch(x: torch.Tensor) -> torch.Tensor:
        time.sleep(page_faults.pop() if page_faults else 0)
        return x.clone()

    first_touch.register_fake(torch.empty_like)
    unmap = torch.compiler.disable(lambda: page_faults.append(0.03))
    facts = torch_tvm_backend.explain(lambda x: unmap() or first_touch(x.sin()), torch.randn(64), options=OPTIONS)
    (op,) = (op for op in facts.ops if "first_touch" in op.summary)
    assert op.us > 29_000 and abs(facts.unattributed_us) < 0.1 * facts.call_us


def test_a_calls_time_is_split_at_the_graphs_and_their_programs():
    parts = split_call((0, 100), graphs=[(10, 40)], programs=[(15, 38), (60, 90)])
    assert parts == {report.BEFORE_GRAPHS: 10, report.WRAPPERS: 7, report.RUNTIME: 53, report.BETWEEN_GRAPHS: 30}


@pytest.mark.parametrize(
    ("host", "idle"),
    [(10, {report.GAPS: 40}), (50, {report.WRAPPERS: 20, report.RUNTIME: 20})],
    ids=["the host runs ahead", "the GPU waits"],
)
def test_on_a_gpu_the_host_counts_only_while_it_is_waited_for(host, idle):
    one_call = [("Memcpy DtoD", 10, 0), ("tvm_a", 30, 10), ("tvm_b", 30, 20), ("add", 10, 50)]
    events = [DeviceEvent(name, us, start + 100 * n) for n in range(PROFILED_RUNS) for name, us, start in one_call]
    typical = Reading(100, {report.WRAPPERS: host, report.RUNTIME: host}, {})
    expected = {report.COPIES: 10, report.EAGER_KERNELS: 10, report.OVERLAP: -20, **idle}
    assert gpu_overheads(typical, 60, events, {"tvm_a", "tvm_b"}) == pytest.approx(expected)


def test_a_training_step_shows_its_backward_pass_and_is_not_told_to_freeze(device):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh()).to(device), torch.randn(8, 16, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    facts = torch_tvm_backend.explain(step, x, options=OPTIONS, train=True)
    assert facts.graphs >= 2 and sum(op.summary.startswith("matmul") for op in facts.ops) == 2
    assert not any("freeze" in line for line in facts.advice)


def test_a_decoding_step_by_keywords_has_the_users_names_and_fits_a_pipe(device):
    model = Decoder(1, 32, 2, 1, 32, 16, cache_length=8).to(device).eval()
    token, position = torch.tensor([[3]], device=device), torch.tensor([5], device=device)
    facts = torch_tvm_backend.explain(model, position=position, token=token, options=OPTIONS)
    names = {name for op in facts.ops for name in op.modules}
    assert "layers.0.down" in names and names <= dict(model.named_modules()).keys()
    table = str(facts).partition("Advice")[0].partition("Left to PyTorch")[0]
    assert max(map(len, table.splitlines())) <= 120


@pytest.mark.parametrize(
    ("path", "modules", "name"),
    [
        ("G.__import_torch_dot_nn.model.encoder.0", {"encoder", "encoder.0"}, "encoder.0"),
        ("L.args[0].attention.query", {"layer.0.attention.query"}, "layer.0.attention.query"),
        ("G.__import_train.model.head", None, "model.head"),
    ],
)
def test_dynamos_paths_become_the_users_names(path, modules, name):
    assert users_name(path, modules) == name


def test_only_a_mapping_of_the_models_parameters_is_unpacked():
    named = {"input2": 2, "input1": 1}
    assert split_inputs(nn.Bilinear(1, 1, 1), [named], {}) == ((), named)
    assert split_inputs(lambda batch: batch, [named], {}) == ((named,), {})


def test_a_warm_up_takes_inputs_by_name(tmp_path):
    def function(x, scale):
        return (x * scale).sin()

    how = {"budget": 0.1, "options": {**OPTIONS, "cache_dir": tmp_path}, "progress": False}
    assert torch_tvm_backend.warmup(function, {"scale": torch.ones(8)}, x=torch.ones(8), **how).ops == 1
