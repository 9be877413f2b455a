"""With `freeze`, a change of the weights shows in the next call, whether or not a version counter tells of it."""

import copy
import itertools
import warnings
from unittest import mock

import pytest
import torch
from support import compile_and_run
from torch import nn
from torch.testing import assert_close

import torch_tvm_backend
from torch_tvm_backend import compiler
from torch_tvm_backend.errors import FallbackWarning, VerificationError
from torch_tvm_backend.runtime.fingerprints import samples_of

pytestmark = pytest.mark.usefixtures("without_tf32")


class UnitRows(nn.Module):
    def forward(self, weight):
        return weight / weight.square().sum((1, 2, 3), keepdim=True).sqrt()


def network(device):
    """The first weight passes through a reduction, and the last through a call into PyTorch."""
    blocks = ((nn.Conv2d(channels, 16, 3), nn.BatchNorm2d(16), nn.ReLU()) for channels in (8, 16, 16, 16))
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    nn.utils.parametrize.register_parametrization(model[0], "weight", UnitRows())
    nn.utils.parametrizations.weight_norm(model[9])
    return model.to(device).eval(), torch.randn(2, 8, 10, 10, device=device)


def fused_optimizer_step(model, x):
    with torch.enable_grad():
        model(x).square().mean().backward()
    torch.optim.AdamW(model.parameters(), 0.05, fused=True).step()


def recalibrate(model, x):
    model.train()(x * 3 + 2)
    model.eval()


def merge_an_adapter(model, x):
    model[3].weight.data += (torch.randn(16, 2) @ torch.randn(2, 144)).view(16, 16, 3, 3).to(x.device) / 10


def change_most_filters(model, x):
    model[3].weight.data[7:] *= -1


@torch.no_grad()
def assert_changes_show(device):
    model, x = network(device)
    run = compile_and_run(model, x, freeze=True, tune="off")
    for change in (fused_optimizer_step, recalibrate, merge_an_adapter, change_most_filters):
        for _ in range(3):
            assert_close(run.function(x), model(x), rtol=1e-4, atol=1e-4)
        change(model, x)
    assert_close(run.function(x), model(x), rtol=1e-4, atol=1e-4)
    program = run.compilations[0].program
    assert program.prepare and len(program.replays) == (device == "cuda")
    return program


def test_changes_that_no_counter_shows():
    assert_changes_show("cpu")


def test_a_gpu_repairs_its_weights_without_the_host(cuda_like):
    program = assert_changes_show(cuda_like())
    assert program.main.plan.instructions[0].name.startswith("tvm_refresh")


@torch.no_grad()
def test_shapes_share_their_weights_on_a_gpu_and_follow_each_others_repairs(cuda_like):
    model, x = network(cuda_like())
    twin, batches = copy.deepcopy(model), (x, torch.cat([x + n for n in range(5)]))
    compiled = torch.compile(
        lambda model, x: model(x), backend="tvm", options={"strict": True, "freeze": True, "tune": "off"}
    )

    def agrees(model, x):
        torch._dynamo.mark_dynamic(x, 0, min=2, max=10)  # the emulator is slow at the top of a whole range
        assert_close(compiled(model, x), model(x), rtol=1e-4, atol=1e-4)

    with compiler.observe() as seen:
        for batch in batches * 3:
            agrees(model, batch)
    first, second = ({id(each) for each in next(iter(c.program._bindings.values())).prepared} for c in seen)
    assert len(first & second) >= 6
    agrees(twin, x)
    for batch in batches:  # the second shape never sees the weights other than they were at first
        model[3].weight.data.neg_()
        agrees(model, batch)
        agrees(twin, batch)
    edit_one_value(model)
    torch_tvm_backend.refresh_weights()
    agrees(model, x)


def built_in_inference_mode(device):
    with torch.inference_mode():
        return network(device)


def converted_in_inference_mode(device):
    """Its parameters keep their version counters, which no longer advance."""
    model, x = network(device)
    with torch.inference_mode():
        return model.double().float(), x


def converted_outside_it(device):
    """Its parameters are ordinary tensors again, but for their counters."""
    model, x = built_in_inference_mode(device)
    return model.double().float(), x


def with_one_such_weight(device):
    model, x = network(device)
    with torch.inference_mode():
        model[3].weight = nn.Parameter(model[3].weight.clone())
    return model, x


@pytest.mark.parametrize(
    "build", [built_in_inference_mode, converted_in_inference_mode, converted_outside_it, with_one_such_weight]
)
def test_weights_without_a_version_counter(device, build):
    """An ordinary model goes first, so that its program could be taken for theirs."""
    (ordinary, _), (model, x) = network(device), build(device)
    options = {"strict": True, "freeze": True, "tune": "off"}
    run = torch.compile(lambda model, x: model[:6](x), backend="tvm", options=options)
    change = torch.zeros_like(ordinary[3].weight)
    change.view(-1)[unsampled(change)] = 5
    with torch.inference_mode(), compiler.observe() as seen, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not freeze", FallbackWarning)
        run(ordinary, x)
        for _ in range(3):
            copies = {name: weight.clone() for name, weight in model[:6].named_parameters()}  # cuDNN wants counters
            want = torch.func.functional_call(model[:6], copies, x)
            assert_close(run(model, x), want, rtol=1e-4, atol=1e-4)
            model[3].weight.add_(change)
    assert seen[0].program.prepare and (seen[-1].program.prepare or build is not with_one_such_weight)


class Bank(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1000, 32)

    def forward(self, x):
        return x @ nn.functional.normalize(self.table.weight).t()


def train_three_rows(bank, step):
    with torch.enable_grad():
        bank.table.weight[[5, 77, 300]].sum().backward()
    step()


@pytest.mark.parametrize("on_gpu", [False, True])
@torch.no_grad()
def test_a_fused_optimizers_step_on_a_few_rows(cuda_like, on_gpu):
    device = cuda_like() if on_gpu else "cpu"
    bank, other, x = Bank().to(device), Bank().to(device), torch.randn(4, 32, device=device)
    run = compile_and_run(bank, x, freeze=True, tune="off")
    for _ in range(2):
        train_three_rows(bank, torch.optim.Adam(bank.parameters(), 0.5, fused=True).step)
        for _ in range(3):
            assert_close(run.function(x), bank(x), rtol=1e-4, atol=1e-4)
    run.compilations[0].program.prepare = mock.Mock(side_effect=AssertionError("weights were prepared again"))
    for step in (torch.optim.Adam(other.parameters(), fused=True).step, torch.optim.SGD(other.parameters()).step):
        train_three_rows(other, torch.compile(step, backend="eager"))
        assert_close(run.function(x), bank(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64], ids=str)
@torch.no_grad()
def test_both_halves_of_a_wide_element_are_sampled(cuda_like, on_gpu, dtype):
    def function(x, first, second):
        return x * ((first + second).view(8, 8).amax(0).float() / 2**30)

    device = cuda_like() if on_gpu else "cpu"
    x, weights = (
        torch.randn(300, 8, device=device),
        [torch.full((64,), 2**20, dtype=dtype, device=device) for _ in "ab"],
    )
    weights = [nn.Parameter(each, requires_grad=False) for each in weights]
    run = compile_and_run(function, x, *weights, freeze=True, tune="off")
    assert run.compilations[0].program.prepare or (on_gpu and dtype == torch.float64)
    for weight, half in itertools.product(weights, (0, 1)):
        weight.data.view(torch.int32)[half::2] += 2**20 if half else 2**30
        assert_close(run.function(x, *weights), function(x, *weights), rtol=2e-7, atol=0)


def unsampled(weight):
    sampled = {(int(address) - weight.data_ptr()) // 4 for address in samples_of(weight)[0]}
    return min(set(range(100)) - sampled)


def edit_one_value(model):
    model[3].weight.data.view(-1)[unsampled(model[3].weight)] = 50


@torch.no_grad()
def test_a_sparse_edit_shows_after_a_refresh(device):
    model, x = network(device)
    function = compile_and_run(model, x, freeze=True, tune="off").function
    before = [function(x) for _ in range(3)][-1]
    edit_one_value(model)
    torch_tvm_backend.refresh_weights()
    assert_close(function(x), model(x), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(before, model(x), rtol=1e-2, atol=1e-2)


@torch.no_grad()
def test_verify_catches_a_stale_weight(device):
    model, x = network(device)
    function = compile_and_run(model, x, freeze=True, tune="off", verify=True).function
    edit_one_value(model)
    with pytest.raises(VerificationError, match="refresh_weights"):
        function(x)


@pytest.mark.parametrize("shape", [(), (5,), (16, 16), (4096, 64), (3, 1, 7, 7)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32], ids=str)
def test_samples_spread_over_rows_and_columns(shape, dtype):
    tensor = torch.zeros(shape, dtype=dtype)
    addresses, masks = samples_of(tensor)
    starts = [
        int(address) + ((int(mask) & -int(mask)).bit_length() - 1) // 8
        for address, mask in zip(addresses, masks, strict=True)
    ]
    positions = torch.tensor(sorted({(start - tensor.data_ptr()) // tensor.element_size() for start in starts}))
    assert len(positions) >= min(tensor.numel(), 15) and positions[0] >= 0 and positions[-1] < tensor.numel()
    for size, coordinates in zip(shape, torch.unravel_index(positions, shape), strict=True):
        assert size == 1 or coordinates.min() < size / 2 <= coordinates.max()
