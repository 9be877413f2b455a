"""The runtime on a GPU: captures, streams, and weights that change under a graph."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import assert_as_accurate_as_eager, compile_and_run, in_float64, only_family, relative_error
from torch import nn

from torch_tvm_backend.lowering import fallback
from torch_tvm_backend.ops.attention import Attention
from torch_tvm_backend.runtime import replay

pytestmark = pytest.mark.gpu


class Branchy(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(8, 32, 3, padding=1)
        self.branches = nn.ModuleList(nn.Conv2d(32, 32, k, padding=k // 2) for k in (1, 3, 5))
        self.head = nn.Linear(128, 16)

    def forward(self, x):
        x = self.stem(x).relu()
        y = torch.cat([x, *(branch(x).relu() for branch in self.branches)], 1)
        return self.head(F.max_pool2d(y, 2).mean((2, 3)).logcumsumexp(1)), x


def image():
    return torch.randn(2, 8, 16, 16, device="cuda", dtype=torch.float16)


@pytest.fixture(params=[False, True], ids=["live", "frozen"])
def replaying(request):
    model = Branchy().cuda().half().eval()
    with only_family("mma"):
        run = compile_and_run(model, image(), freeze=request.param, tune="off")
    with torch.no_grad():
        run.function(image())
        program = run.compilations[0].program
        assert program.replays and len({each.stream for each in program.main.plan.instructions}) >= 3
        yield model, run.function, request.param


def test_earlier_results_survive_later_calls(replaying):
    model, function, _ = replaying
    inputs = [image() for _ in range(4)]
    for x, result in zip(inputs, [function(x) for x in inputs], strict=True):
        assert_as_accurate_as_eager(result, model, x)


@pytest.mark.parametrize("library_last", [False, True])
@torch.no_grad()
def test_recurring_addresses_get_graphs_of_their_own(monkeypatch, library_last):
    monkeypatch.setattr(replay, "FIXED_SIZE", replay.FIXED_SIZE._replace(graphs=3, uses_to_replace=5, uses_to_evict=5))
    model = Branchy().cuda().half().eval()

    def program(x, row):
        scores, features = model(x)
        return (scores + row).logcumsumexp(0) if library_last else scores + row, features, x[1]

    rows = [torch.randn(16, device="cuda").half().expand(2, 16) for _ in range(5)]
    run, x = compile_and_run(program, image(), rows[0], tune="off"), image()
    for row in [*rows] * 8:
        x.copy_(image())
        assert relative_error(run.function(x, row), program(x, row)) < 2e-3
    assert len(run.compilations[0].program.replays[0].graphs) == 3


def test_changed_weights_are_seen(replaying):
    model, function, frozen = replaying
    weight, x = model.branches[1].weight, image()
    edits = [lambda: weight.mul_(-2), lambda: setattr(weight, "data", weight.data + 0.1)]
    for edit in edits if frozen else [*edits, lambda: weight.data.neg_()]:
        edit()
        for _ in range(3):
            assert_as_accurate_as_eager(function(x), model, x)


def test_unaligned_input(replaying):
    model, function, _ = replaying
    x = torch.randn(2 * 8 * 16 * 16 + 1, device="cuda", dtype=torch.float16)[1:].view(2, 8, 16, 16)
    assert_as_accurate_as_eager(function(x), model, x)


def test_threads_on_their_own_streams(replaying):
    model, function, _ = replaying
    inputs = [image() for _ in range(4)]
    torch.cuda.synchronize()

    def serve(x):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            results = [function(x) for _ in range(50)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(inputs, list(pool.map(serve, inputs)), strict=True):
            assert max(relative_error(result, model(x)) for result in results) < 2e-3


def test_inside_the_users_capture(replaying):
    model, function, _ = replaying
    x, graph = image(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(x)
    x.copy_(image())
    graph.replay()
    assert_as_accurate_as_eager(result, model, x)


def test_memory_is_flat_and_returned():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    before = torch.cuda.memory_allocated()
    model, x = Branchy().cuda().half().eval(), image()
    function = compile_and_run(model, x, freeze=True, tune="off").function
    with torch.no_grad():
        levels = []
        for _ in range(2):
            for _ in range(5000):
                function(x)
            levels.append(torch.cuda.memory_allocated())
    assert levels[0] == levels[1] > before
    del model, function, x
    torch._dynamo.reset()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    assert torch.cuda.memory_allocated() <= before


@torch.library.custom_op("torch_tvm_test::on_default_stream", mutates_args=())
def on_default_stream(x: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(x)
    with torch.cuda.stream(torch.cuda.default_stream()):
        return torch.mul(x, 2, out=result)


on_default_stream.register_fake(torch.empty_like)


def escaping(x):
    return on_default_stream(x.sin().logcumsumexp(0)).cos().logcumsumexp(0)


def test_a_custom_op_stays_outside_the_graph():
    run = compile_and_run(escaping, torch.randn(64, device="cuda"))
    for _ in range(3):
        x = torch.randn(64, device="cuda")
        torch.testing.assert_close(run.function(x), escaping(x))


def graphs_and_gaps(run):
    """For each section of the plan, whether it has been replayed as a CUDA graph."""
    (replayed,) = run.compilations[0].program.replays
    return [bool(section and section.graphs) for section in replayed.sizes[()].sections]


@torch.no_grad()
def test_a_call_whose_kernel_escapes_the_capture_is_found_out(monkeypatch):
    monkeypatch.setattr(fallback, "is_pure", lambda node: True)
    run = compile_and_run(escaping, torch.zeros(64, device="cuda"))
    for _ in range(3):
        x = torch.randn(64, device="cuda")
        torch.testing.assert_close(run.function(x), escaping(x))
    assert graphs_and_gaps(run) == [True, False, True]


def many_steps(x):
    for _ in range(6):
        x = x.softmax(-1).t().contiguous() * 3
    return x


@torch.no_grad()
def test_a_call_that_waits_for_the_gpu_splits_the_graph():
    def program(x, ids):
        y = many_steps(x)
        return many_steps(y + torch.isin(y.long(), ids))

    ids = torch.randint(64, (2000,), device="cuda")
    run = compile_and_run(program, torch.randn(64, 64, device="cuda"), ids, tune="off")
    for _ in range(5):
        x = torch.randn(64, 64, device="cuda")  # which raised after a failed capture by PyTorch's own means
        torch.testing.assert_close(run.function(x, ids), program(x, ids))
    assert graphs_and_gaps(run) == [True, False, True]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
@torch.no_grad()
def test_operands_that_only_pytorch_handles_keep_the_graph(dtype):
    def program(x, scale):
        return many_steps(x / (scale.abs() + 1).float()), scale * 2

    calls = [(torch.randn(16, 16, device="cuda"), torch.randn(16, 1, dtype=dtype, device="cuda")) for _ in range(6)]
    run = compile_and_run(program, *calls[0], tune="off")
    torch.testing.assert_close([run.function(*args) for args in calls], [program(*args) for args in calls])
    assert graphs_and_gaps(run) == [True]


@torch.no_grad()
def test_as_strided_counts_from_the_start_of_the_callers_storage():
    def program(x):
        return many_steps(x.as_strided((8, 8), (8, 1), 16).logcumsumexp(1))

    inputs = [torch.randn(96, device="cuda")[8:72] for _ in range(6)]
    run = compile_and_run(program, inputs[0], tune="off")
    torch.testing.assert_close(list(map(run.function, inputs)), list(map(program, inputs)))
    assert graphs_and_gaps(run) == [False, True]


@torch.no_grad()
def test_many_outputs_at_addresses_that_never_recur():
    def program(x):
        return [x := x.softmax(-1).t().contiguous() * 3 for _ in range(40)]

    inputs = [torch.randn(16, 16, device="cuda") for _ in range(8)]
    run = compile_and_run(program, inputs[0], tune="off")
    torch.testing.assert_close(list(map(run.function, inputs)), list(map(program, inputs)))
    (section,) = run.compilations[0].program.replays[0].sizes[()].sections
    assert section.staging.stand_ins and len(section.graphs) == 3


@torch.no_grad()
def test_state_that_moves_is_never_staged():
    def program(cache, at, x):
        cache.index_copy_(0, at, many_steps(x)[:1])
        return cache.sum(0)

    ours, theirs = ([torch.zeros(8, 16, device="cuda") for _ in range(3)] for _ in range(2))
    at, results = torch.arange(8, device="cuda")[:, None], []
    run = compile_and_run(program, torch.zeros_like(ours[0]), at[0], torch.randn(16, 16, device="cuda"), tune="off")
    for n in range(24):
        x = torch.randn(16, 16, device="cuda")
        results.append((x, run.function(ours[n % 3], at[n % 8], x)))
        torch.testing.assert_close(results[-1][1], program(theirs[n % 3], at[n % 8], x))
    torch.testing.assert_close(ours, theirs)
    assert graphs_and_gaps(run) == [True]


def test_a_data_dependent_shape_stays_outside_the_graph():
    import torchvision

    def detect(boxes, logits):
        scores = (logits @ logits.T).softmax(-1).logcumsumexp(0).amax(0).sqrt()
        return boxes[torchvision.ops.nms(boxes, scores, 0.3)] * 2

    def inputs():
        corners = torch.rand(40, 2, device="cuda") * 10
        return torch.cat([corners, corners + 3], 1), torch.randn(40, 8, device="cuda") * 0.3

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), torch.no_grad():
        run = compile_and_run(detect, *inputs())
        for _ in range(3):
            args = inputs()
            torch.testing.assert_close(run.function(*args), detect(*args))
    assert run.compilations[0].program.replays and run.kernels["nms"] == 1


@torch.no_grad()
def test_roi_align_is_replayed_with_new_boxes():
    import torchvision

    conv, head = nn.Conv2d(8, 16, 3, padding=1).cuda().half(), nn.Linear(16 * 9, 4).cuda().half()

    def pooled(x, boxes):
        regions = torchvision.ops.roi_align(conv(x).relu().float(), boxes, 3, aligned=True)
        return head(regions.half().flatten(1)).softmax(-1)

    def boxes():
        corners = torch.rand(10, 2, device="cuda") * 10
        return torch.cat([torch.randint(2, (10, 1), device="cuda"), corners, corners + 5], 1)

    run = compile_and_run(pooled, image(), boxes(), tune="off")
    for _ in range(6):
        args = image(), boxes()
        assert relative_error(run.function(*args), pooled(*args)) < 2e-3
    assert run.compilations[0].program.replays and run.kernels["roi_align"] == 1 and not run.fallbacks


def test_attention_with_a_broadcast_mask_stays_fused():
    def attend(q, rows):
        mask = rows.view(1, 1, 32, 1).expand(1, 1, 32, 32)
        return F.scaled_dot_product_attention(q, q, q, attn_mask=mask).view(-1, 64)

    args = torch.randn(1, 32, 4, 64, device="cuda").half().transpose(1, 2), torch.ones(32, device="cuda").bool()
    run = compile_and_run(attend, *args)
    assert not run.fallbacks and sum(isinstance(choice.step, Attention) for choice in run.choices) == 1
    torch.testing.assert_close(run.output, attend(*args), rtol=2e-3, atol=2e-3)


def test_without_the_caching_allocator_no_kernel_is_blamed():
    script = """
import torch, torch_tvm_backend
from support import compile_and_run
function, x = lambda x: (x.mean((1, 2)) @ x[0, 0].T).logcumsumexp(1), torch.randn(1, 64, 64, 16, device="cuda")
run = compile_and_run(function, x)
trials = [trial for choice in run.choices for trial in choice.trials]
assert any(trial.us for trial in trials) and not any(trial.error for trial in trials), trials
with torch.no_grad():
    for _ in range(3):
        torch.testing.assert_close(run.function(x), function(x))
program = run.compilations[0].program
assert program.replays and not any(call.capturable for call in program.main.plan.calls().values())
"""
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (1, 0, 1)])
@torch.no_grad()
def test_a_graph_returns_its_results_in_order(order):
    model = Branchy().cuda().half().eval()

    def program(x):
        results = model(x)
        return [results[n] * 2 for n in order]

    run, x = compile_and_run(program, image(), tune="off"), image()
    for _ in range(6):
        x.copy_(image())
        torch.testing.assert_close(run.function(x), program(x), rtol=1e-2, atol=1e-2)
    assert run.compilations[0].program.replays[0].graphs


def test_a_new_thread_on_the_default_stream(replaying):
    model, function, _ = replaying
    x = image()
    for _ in range(4):
        function(x)
    with ThreadPoolExecutor(1) as pool:
        assert_as_accurate_as_eager(pool.submit(torch.no_grad()(function), x).result(), model, x)


@torch.no_grad()
def test_a_change_of_the_tf32_switch_is_followed():
    model = nn.Sequential(*(nn.Conv2d(64, 64, 3) for _ in range(6))).cuda()
    x = torch.randn(4, 64, 40, 40, device="cuda")
    function, errors = compile_and_run(model, x, tune="off").function, []
    for allowed in (True, False, True):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            errors.append(max(relative_error(function(x), in_float64(model, x)) for _ in range(5)))
    assert errors[1] < 5e-6 and errors[0] == errors[2] > 5 * errors[1]


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_few_launches_are_replayed_as_a_whole(freeze):
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU()).cuda().half()
    with only_family("mma"):
        run = compile_and_run(model, image(), tune="off", freeze=freeze)
    x, program = image(), run.compilations[0].program
    for _ in range(2):
        for _ in range(8):
            x.copy_(image())
            assert relative_error(run.function(x), model(x)) < 2e-3
        assert len(program.main.plan.instructions) <= 4 and program.replays
        model[0].weight.neg_()


@torch.no_grad()
def test_many_small_modules_of_one_class_stop_being_replayed():
    layers, x = [nn.LayerNorm(64).cuda() for _ in range(20)], torch.randn(4, 64, device="cuda")
    for layer in layers:
        layer.weight.normal_()
    run = compile_and_run(lambda layer, x: layer(x), layers[0], x, tune="off")
    for layer in layers * 4:
        torch.testing.assert_close(run.function(layer, x), layer(x))
    program = run.compilations[0].program
    assert program.main.sections[0].capturable and not program.replays


@torch.no_grad()
def test_a_tiny_graph_on_many_addresses_is_launched_plainly_and_copies_no_scalar():
    table = torch.randn(100, device="cuda")
    run = compile_and_run(lambda a, b: a - b + 1, table[0], table[1], tune="off")
    for _ in range(4):
        assert torch.equal(torch.stack([run.function(a, table[1]) for a in table]), table - table[1] + 1)
    assert not run.compilations[0].program.replays
    with mock.patch.object(torch.Tensor, "clone", side_effect=AssertionError):
        assert run.function(table[3], table[1]) == table[3] - table[1] + 1


@torch.no_grad()
def test_a_result_that_two_graphs_write():
    def program(x, weight):
        pieces = [x]
        for _ in range(6):
            pieces.append((pieces[-1] @ weight).tanh())
        late = pieces[-1].clone().normal_(1, 0)  # drawing random numbers stays outside the graph
        return torch.cat([*pieces[1:], late.sin()], 1)

    x, weight = torch.randn(2, 16, 16, device="cuda") / 4
    run = compile_and_run(program, x, weight, tune="off")
    for _ in range(4):
        torch.testing.assert_close(run.function(x, weight), program(x, weight), rtol=1e-4, atol=1e-4)
    assert graphs_and_gaps(run) == [True, False, True]
