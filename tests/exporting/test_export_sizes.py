"""Exported functions that take any size within ranges."""

import copy
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import tvm
from exported_models import Tally, tally_inputs
from support import relative_error
from torch import nn
from torch.export import Dim, ShapesCollection
from torch.testing import assert_close

import torch_tvm_backend
from torch_tvm_backend.dispatch.race import Race
from torch_tvm_backend.errors import ExportError
from torch_tvm_backend.exporting import compiling, grid, regions, tracing
from torch_tvm_backend.input_errors import InputError
from torch_tvm_backend.tools.cli import main

OPTIONS = {"strict": True, "tune": "off"}
BATCH = Dim("batch", max=8)
SLOW_OR_ON_A_GPU = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(model, inputs, folder, dynamic_shapes=None):
    path = torch_tvm_backend.export(model, inputs, folder / "model.so", OPTIONS, dynamic_shapes=dynamic_shapes)
    return torch_tvm_backend.load(path)


def ids_and_weights(batch, length, device="cpu"):
    return torch.randint(1000, (batch, length), device=device), torch.rand(batch, length, device=device)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def tally(request, tmp_path_factory):
    """Two traces, for a batch of 1 and for others, and a plan for each."""
    device, path = request.param, tmp_path_factory.mktemp("sizes") / "tally.so"
    model, axes = Tally().eval().requires_grad_(False).to(device), {0: BATCH, 1: Dim("length", min=3, max=7)}
    ranges = {"weights": axes, "ids": axes}
    torch_tvm_backend.export(model, tally_inputs(1, device), path, OPTIONS, dynamic_shapes=ranges)
    return SimpleNamespace(path=path, device=device, eager=lambda: copy.deepcopy(model))


def test_every_size_shares_the_state_and_the_weights(tally):
    model, eager = torch_tvm_backend.load(tally.path), tally.eager()
    sizes = 3 * list(itertools.product(range(1, 9), range(3, 8))) + 20 * [(5, 5)]
    for batch, length in random.Random(0).sample(sizes, len(sizes)):
        inputs = ids_and_weights(batch, length, tally.device)
        assert_close(model(*inputs), eager(*inputs), rtol=1e-3, atol=1e-3)
    model.reset()
    assert int(model(*inputs)["state"][1]) == 1
    assert tally.path.read_bytes().count(eager.embedding.weight[:4].cpu().numpy().tobytes()) == 1
    (function,) = model.manifest["functions"]
    assert model.manifest["format"] == 2 and function["outputs"][0]["shape"] == [None, None, 8]
    assert function["inputs"][1]["shape"][1] == {"size": 1, "min": 3, "max": 7, "step": 1}


def test_numpy_and_relays_way_of_calling(tally):
    model, eager = torch_tvm_backend.load(tally.path), tally.eager().cpu()
    for batch, length in ((4, 5), (1, 3), (8, 7), (2, 6)):
        ids, weights = ids_and_weights(batch, length)
        want = eager(ids, weights)["y"].numpy()
        assert_close(model(ids.numpy(), weights.numpy())["y"], want)
        model.run(ids=ids.numpy(), weights=weights.numpy())
        assert_close(model.get_output(0).numpy(), want)
    assert model.benchmark(repeat=1, number=1).min > 0
    with pytest.raises(ValueError, match="axis 0 of weights must be 3, since axis 0 of ids is 3, and is 2"):
        model.run(ids=np.zeros((3, 6), np.int64))


@pytest.mark.parametrize(
    ("ids", "weights", "message"),
    [
        ((9, 3), (9, 3), r"ids must be int64\[1\.\.8, 3\.\.7\], and is int64\[9, 3\]"),
        ((2, 2), (2, 2), r"ids must be int64\[1\.\.8, 3\.\.7\], and is int64\[2, 2\]"),
        ((0, 3), (0, 3), r"and is int64\[0, 3\]"),
        ((2, 3), (2, 3, 1), r"weights must be float32\[1\.\.8, 3\.\.7\], and is float32\[2, 3, 1\]"),
        ((2, 3), (1, 3), "axis 0 of weights must be 2, since axis 0 of ids is 2, and is 1"),
        ((2, 3), (2, 4), "axis 1 of weights must be 3, since axis 1 of ids is 3, and is 4"),
    ],
)
def test_wrong_sizes_are_named_and_change_nothing(tally, ids, weights, message):
    inputs = torch.zeros(ids, dtype=torch.int64, device=tally.device), torch.zeros(weights, device=tally.device)
    model = torch_tvm_backend.load(tally.path)
    vm = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(tally.path)), tvm.device(tally.device))
    for function in (model, vm["main"], vm["main_shapes"]):
        with pytest.raises(ValueError, match=message):
            function(*inputs)
    assert int(model(**tally_inputs(2, tally.device))["state"][1]) == 1


def test_stock_tvm_runs_any_size(tally):
    device, eager = tvm.device(tally.device), tally.eager().cpu()
    vm = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(tally.path)), device)
    for batch, length in ((1, 7), (8, 3), (3, 4)):
        given = ids_and_weights(batch, length)
        inputs, want = [tvm.runtime.tensor(each.numpy(), device) for each in given], eager(*given)["y"].numpy()
        assert_close(vm["main"](*inputs)[0].numpy(), want)
        shapes = vm["main_shapes"](*inputs)
        outputs = [
            tvm.runtime.empty(*kind, device) for kind in zip(shapes, ("float32", "float32", "int64"), strict=True)
        ]
        vm["main_into"](*inputs, *outputs)
        assert_close(outputs[0].numpy(), want)
    with pytest.raises(ValueError, match=r"output\.y must be float32\[4, 3, 8\], and is float32\[3, 3, 8\]"):
        vm["main_into"](*inputs, tvm.runtime.empty((3, 3, 8), "float32", device), *outputs[1:])
    if tally.device == "cpu":
        given[0][-1, -1] = 1000
        with pytest.raises(IndexError, match="1000 is out of bounds"):
            vm["main"](*given)


def run_command(capsys, *words):
    with pytest.raises(SystemExit) as stopped:
        main(["export", *words, "-o", "model.so", "--device", "cpu", "--options", "tune=off,strict=true"])
    return stopped.value.code or 0, "".join(capsys.readouterr())


class Pairs(nn.Module):
    def forward(self, x, *, y):
        return x[1:].view(-1, 2).sum(1) * y


def test_a_dynamic_program_stays_dynamic(tmp_path, monkeypatch, capsys, unchecked):
    monkeypatch.chdir(tmp_path)
    pairs = Dim("pairs", min=3, max=6)
    ranges = {"x": [2 * pairs + 1], "y": [pairs]}
    program = torch.export.export(Pairs(), (torch.ones(9),), {"y": torch.ones(4)}, dynamic_shapes=ranges)
    torch.export.save(program, "model.pt2")
    model = exported("model.pt2", None, tmp_path)
    for count in range(3, 7):
        x, y = torch.randn(2 * count + 1), torch.randn(count)
        assert_close(model(x, y=y), Pairs()(x, y=y))
    with pytest.raises(ValueError, match=r"x must be float32\[7\.\.13/2\], and is float32\[8\]"):
        model(torch.ones(8), y=torch.ones(4))
    with pytest.raises(ValueError, match="axis 0 of y must be 4, since axis 0 of x is 9, and is 5"):
        model(torch.ones(9), y=torch.ones(5))
    assert "float32[7..13/2]" in run_command(capsys, "model.pt2")[1]


def test_a_program_without_a_maximum(tmp_path, monkeypatch, capsys, unchecked):
    monkeypatch.chdir(tmp_path)
    program = torch.export.export(nn.ReLU(), (x := torch.randn(5, 3),), dynamic_shapes=[{0: Dim("batch")}])
    with pytest.raises(ExportError, match=r"axis 0 of input.* is dynamic and has no maximum"):
        exported(program, None, tmp_path)
    assert exported(program, [x], tmp_path).manifest["format"] == 1
    torch.export.save(program, "model.pt2")
    assert run_command(capsys, "model.pt2")[0] == 1
    status, printed = run_command(capsys, "model.pt2", "--shape", "2..8/3x3")
    assert not status and "main(input: float32[2..8/3, 3])" in printed
    assert_close(torch_tvm_backend.load("model.so")(x), x.relu())


def grid_for(model, inputs, dynamic_shapes):
    (example,) = tracing.examples_in(inputs, model)
    return grid.grid_of(model, example, grid.spelled_out(dynamic_shapes, inputs))


def test_the_forms_of_dynamic_shapes():
    class Nested(nn.Module):
        def forward(self, x, scale, *more, **named):
            return x * scale + more[0] + named["y"][0]

    x, z, y, batch = torch.ones(2, 3), torch.ones(3), torch.ones(2, 3), {0: (0, range(1, 9))}
    example = tracing.Example((x, 2.0, z), {"y": [y]})
    for spec in (
        {"x": {0: BATCH}, "y": [{0: BATCH}]},
        {"x": [BATCH, Dim.STATIC], "scale": None, "more": (None,), "named": {"y": [{-2: BATCH}]}},
        ({0: BATCH}, None, (None,), {"y": [(BATCH, 3)]}),
    ):
        assert list(grid_for(Nested(), example, spec).axes.values()) == [batch, {}, batch]
    collection = ShapesCollection()
    collection[x] = collection[y] = {0: BATCH}
    assert list(grid_for(Applying(torch.add), (x, y), collection).axes.values()) == [batch, batch]
    hints = (({0: Dim.DYNAMIC(max=8)}, {0: Dim.AUTO}),)
    assert list(grid_for(Applying(torch.add), (x, y), hints).axes.values()) == [{0: (0, range(2, 9))}] * 2


@pytest.mark.parametrize(
    ("function", "ranges", "error", "message"),
    [
        (torch.add, [{0: Dim("batch")}, None], InputError, "needs a Dim with a maximum"),
        (torch.add, (({0: Dim.AUTO}, {0: Dim.AUTO}),), ExportError, "has no maximum"),
        (torch.add, {"z": {0: BATCH}}, InputError, "must mirror the inputs"),
        (torch.add, [{0: Dim("batch", max=3)}, None], InputError, r"is 4 in the example, which is outside .* 1\.\.3"),
        (torch.add, [{0: BATCH, 1: BATCH}, None], InputError, "do not agree in the example"),
        (torch.add, [{0: BATCH}, {0: Dim("batch", max=9)}], InputError, "two Dims named 'batch'"),
        (torch.add, [[Dim("a", max=10**4), Dim("b", max=10**4)], None], InputError, "combinations of sizes"),
        (torch.add, [{0: BATCH}, None], ExportError, r"at input_0\[\d, 3\], torch.export cannot trace"),
        (
            lambda x, y: sum(x),
            [{0: Dim("n", max=99)}, None],
            ExportError,
            r"(?s)over 32 traces.*size\(\)\[0\] is made a constant",
        ),
        (
            lambda x, y: x.sin() if x.shape[0] < 7 else torch.rand_like(x),
            [{0: BATCH}, None],
            ExportError,
            r"(?s)need PyTorch.*That is at some sizes only, such as input_0\[7, 3\]",
        ),
        (lambda x, y: x * x.shape[0] ** 0.5, [{0: BATCH}, None], ExportError, "float that follows from a size"),
        (lambda x, y: x.squeeze() + 1, [{0: BATCH}, None], ExportError, r"at input_0\[1, 3\] it returns other"),
        (lambda x, y: (x + 1, len(y), x.shape[0]), [{0: Dim("n", min=2, max=8)}, None], ExportError, "beside tensors"),
    ],
)
def test_ranges_that_cannot_be_exported(function, ranges, error, message, tmp_path):
    with pytest.raises(error, match=message):
        exported(Applying(function), (torch.ones(4, 3), torch.ones(4, 3)), tmp_path, ranges)
    assert not list(tmp_path.iterdir())


def test_untraced_state_on_a_path_that_the_example_does_not_take(tmp_path):
    class Summing(nn.Module):
        total = 0

        def forward(self, x):
            if x.shape[0] > 6:
                self.total = self.total + 1
            return x * self.total

    with pytest.raises(ExportError, match="each call changes total"):
        exported(Summing(), torch.ones(3), tmp_path, [{0: Dim("rows", min=2, max=8)}])


def branching(x):
    rows, columns = x.shape
    if rows == columns:
        return x + 1
    return x * 2 if rows * columns > 30 else x * 3 if columns % 3 else x[:1] - 1


BRANCHING_RANGES = [[Dim("rows", min=2, max=8), Dim("columns", min=2, max=10)]]


def test_each_size_goes_to_a_trace_that_took_its_branch():
    model = Applying(branching)
    sizes = grid_for(model, torch.ones(2, 3), (BRANCHING_RANGES,))
    found, table = regions.divide(sizes, lambda: None)
    assert len(found) <= 8
    for point in np.ndindex(sizes.shape):
        (x,) = sizes.example_at(point).args
        assert_close(found[table[point]].traced.module(x)[0], branching(x))
    assert all(table[point] == number for number, region in enumerate(found) for point in region.points)


@pytest.mark.slow
def test_a_model_that_branches_on_its_sizes(tmp_path):
    model = exported(Applying(branching), torch.ones(2, 3), tmp_path, (BRANCHING_RANGES,))
    for shape in itertools.product(range(2, 9), range(2, 11)):
        assert_close(model(x := torch.randn(shape)), branching(x))


@pytest.mark.parametrize(
    "rows", [pytest.param(9, marks=pytest.mark.slow), 19, pytest.param(30, marks=pytest.mark.slow)]
)
def test_the_check_tries_both_ends_and_a_ragged_size(rows, tmp_path):
    def differs_in_eager(x):
        return x + (2 if not torch.compiler.is_compiling() and len(x) == rows else 1)

    with pytest.raises(ExportError, match=rf"differs from eager: output of main is off by .*, at input_0\[{rows}\]"):
        exported(Applying(differs_in_eager), torch.ones(10), tmp_path, [{0: Dim("rows", min=9, max=30)}])


class Cached(nn.Module):
    """Attention over a KV cache, for prompts and for single tokens."""

    def __init__(self):
        super().__init__()
        self.embedding, self.qkv = nn.Embedding(50, 64), nn.Linear(64, 192)
        self.register_buffer("cache", torch.zeros(2, 1, 2, 48, 32))

    def forward(self, ids, positions):
        qkv = self.qkv(self.embedding(ids)).view(1, -1, 3, 2, 32).permute(2, 0, 3, 1, 4)
        self.cache.index_copy_(3, positions, qkv[1:])
        mask = torch.arange(48, device=ids.device) <= positions[:, None]
        return nn.functional.scaled_dot_product_attention(qkv[0], self.cache[0], self.cache[1], mask)


@pytest.mark.parametrize("device", SLOW_OR_ON_A_GPU)
def test_one_function_fills_a_kv_cache_and_decodes(device, tmp_path):
    dtype, length = torch.float16 if device == "cuda" else torch.float32, Dim("length", max=12)
    eager = Cached().to(device, dtype).requires_grad_(False)
    ids, positions = torch.randint(50, (1, 48), device=device), torch.arange(48, device=device)
    model = exported(eager, (ids[:, :3], positions[:3]), tmp_path, ({1: length}, {0: length}))
    for start, end in itertools.pairwise([0, 12, 17, *range(18, 40), 48]):
        inputs = ids[:, start:end], positions[start:end]
        assert_close(model(*inputs), eager(*inputs), **({"atol": 5e-3, "rtol": 5e-3} if device == "cuda" else {}))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm, self.out = nn.Linear(128, 384), nn.LayerNorm(128), nn.Linear(128, 128)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        return self.norm(x + self.out(attended.transpose(1, 2).flatten(2)))


@pytest.mark.parametrize("device", SLOW_OR_ON_A_GPU)
def test_an_encoder_with_padding_at_new_and_recurring_sizes(device, tmp_path):
    def inputs(batch, length):
        lengths = torch.randint(1, length + 1, (batch, 1), device=device)
        return torch.randn(batch, length, 128, device=device, dtype=dtype), torch.arange(
            length, device=device
        ) < lengths

    dtype, axes = (
        torch.float16 if device == "cuda" else torch.float32,
        [Dim("batch", min=2, max=4), Dim("length", min=17, max=32)],
    )
    eager = Encoder().to(device, dtype).requires_grad_(False)
    model = exported(eager, inputs(2, 20), tmp_path, [dict(enumerate(axes))] * 2)
    for sizes in [*itertools.product(range(2, 5), range(17, 33))] * 3:
        given = inputs(*sizes)
        assert relative_error(model(*given), eager(*given)) < (3e-3 if device == "cuda" else 1e-5)
    if device == "cuda":
        for _ in range(24):
            model(*given)
        with torch.profiler.profile() as profile:
            model(*given)
            torch.cuda.synchronize()
        names = [event.name for event in profile.events()]
        assert any("tvm_" in name for name in names)
        assert not any("LaunchKernel" in name or "Memcpy" in name for name in names), names
        assert relative_error(model(given[0].normal_(), given[1]), eager(*given)) < 3e-3


@pytest.mark.slow
def test_a_conv_net_at_any_height_and_width(tmp_path):
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2), nn.Conv2d(8, 4, 3)
    eager, sides = (
        nn.Sequential(*layers).requires_grad_(False),
        {2: Dim("h", min=9, max=40), 3: 4 * Dim("w", min=3, max=8)},
    )
    model = exported(eager, torch.randn(1, 3, 16, 16), tmp_path, [sides])
    for height, width in itertools.product(range(9, 41), range(12, 33, 4)):
        assert_close(model(x := torch.randn(1, 3, height, width)), eager(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [
        {"scale_factor": 1.5},
        {"size": (40, 9)},
        {"scale_factor": 2.0, "mode": "bilinear"},
        {"scale_factor": 2.0, "mode": "bilinear", "align_corners": True},
        {"size": (13, 9), "mode": "bilinear", "align_corners": True},
    ],
    ids=str,
)
def test_resizing(how, tmp_path):
    eager = nn.Upsample(**how)
    model = exported(eager, torch.randn(1, 2, 16, 6), tmp_path, [{2: Dim("height", min=9, max=32)}])
    for height in range(9, 33):
        assert_close(model(x := torch.randn(1, 2, height, 6)), eager(x))


@pytest.mark.slow
def test_it_takes_the_tuning_records_of_torch_compile(tmp_path, monkeypatch, unchecked):
    def compile(self, graph, traced, real=compiling.Compiler.compile):
        kernels.extend((done := real(self, graph, traced)).kernels)
        return done

    eager, x, kernels = nn.Sequential(nn.Linear(512, 1024), nn.GELU()).requires_grad_(False), torch.randn(20, 512), []
    torch._dynamo.maybe_mark_dynamic(x, 0)
    with torch.no_grad():
        torch.compile(eager, backend="tvm", options={"strict": True, "freeze": True})(x)
    monkeypatch.setattr(compiling.Compiler, "compile", compile)
    monkeypatch.setattr(
        Race,
        "run",
        lambda self, step, candidates, timed, real=Race.run: (
            pytest.fail("it raced") if timed else real(self, step, candidates, timed=timed)
        ),
    )
    ranges = [{0: Dim("rows", min=12, max=25)}]
    path = torch_tvm_backend.export(eager, x, tmp_path / "model.so", {"strict": True}, dynamic_shapes=ranges)
    assert_close(torch_tvm_backend.load(path)(x), eager(x), rtol=1e-4, atol=1e-4)
    assert any("cpu_gemm" in name for name in kernels)
