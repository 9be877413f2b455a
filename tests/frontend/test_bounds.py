"""Integers that leave a tensor, and operands that do not fit, raise as in eager. Fake tensors let them pass."""

import pytest
import torch
from torch.testing import assert_close

import torch_tvm_backend
from torch_tvm_backend.compiler import observe
from torch_tvm_backend.errors import ExportError

OPTIONS = {"strict": True, "tune": "off"}


def written(x, n):
    y = x * 1
    y.select(1, n).add_(1)
    return y


FUNCTIONS = {
    "select": lambda x, n: x.select(1, n) + 1,
    "from the end": lambda x, n: x[:, -1 - n] + 1,
    "written": written,
    "select_scatter": lambda x, n: x.select_scatter(x[:, 0] * 2, 1, n),
    "slice_scatter": lambda x, n: x.slice_scatter(x[:, :1] * 2, 1, n, n + 1),
}


@pytest.mark.parametrize("how", ["fixed", "symbolic", "training"])
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_the_last_index_is_compiled_and_the_next_one_raises(device, function, how):
    x = torch.randn(9, 6, device=device, requires_grad=how == "training")
    compiled = torch.compile(function, backend="tvm", dynamic=how == "symbolic", options=OPTIONS)
    with observe() as seen:
        assert_close(compiled(x, 5), function(x, 5))
    assert seen and not any(choice.fallback for each in seen for choice in each.choices)
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)|size equal to the slice"):
        compiled(x, 6)
    assert_close(compiled(x, 5), function(x, 5))


def test_a_source_of_another_shape_is_not_broadcast(device):
    compiled = torch.compile(lambda x: x.select_scatter(x[:1, 0], 1, 2), backend="tvm", options=OPTIONS)
    with pytest.raises(RuntimeError, match="size equal to the slice"):
        compiled(torch.randn(9, 6, device=device))


SOURCES = {
    "index_add": lambda x, at, source: x.index_add(0, at, source),
    "index_copy": lambda x, at, source: x.index_copy(0, at, source),
    "index_put": lambda x, at, source: x.index_put((at,), source),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", SOURCES.values(), ids=SOURCES)
def test_a_source_must_fit_its_indices(device, function, dynamic):
    x, at = torch.randn(9, 6, device=device), torch.arange(4, device=device)
    compiled = torch.compile(function, backend="tvm", dynamic=dynamic, options=OPTIONS)
    with observe() as seen:
        assert_close(compiled(x, at, source := torch.randn(4, 6, device=device)), function(x, at, source))
    assert seen and not any(choice.fallback for each in seen for choice in each.choices)
    for shape in ((3, 6), (4, 5)):
        with pytest.raises((IndexError, RuntimeError), match=r"(?i)shape|size|indices"):
            compiled(x, at, torch.randn(shape, device=device))


def test_each_row_of_a_quantized_weight_needs_a_scale():
    compiled = torch.compile(lambda *args: torch._weight_int8pack_mm(*args), backend="tvm", options=OPTIONS)
    with pytest.raises(RuntimeError, match=r"(?i)scales"):
        compiled(torch.randn(2, 16), torch.ones(6, 16, dtype=torch.int8), torch.ones(4))


@pytest.mark.parametrize("name", ["select", "select_scatter"])
def test_an_export_refuses_a_range_whose_smallest_sizes_lack_the_index(name, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return FUNCTIONS[name](x, 4)

    def export(least):
        ranges = [{1: torch.export.Dim("n", min=least, max=8)}]
        return torch_tvm_backend.export(Model(), torch.randn(9, 6), tmp_path / "m.so", OPTIONS, dynamic_shapes=ranges)

    x = torch.randn(9, 5)
    assert_close(torch_tvm_backend.load(export(5))(x), Model()(x))
    with pytest.raises(ExportError, match=r"out of (range|bounds)"):
        export(4)


@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def test_sizes_and_places_that_depend_on_data_are_left_to_pytorch():
    def function(x, end, rows, columns):
        y = x * 2
        y[: end.item()] = 1
        y[rows.nonzero()[:, 0], columns.nonzero()[:, 0]] = 3
        return y + y.select(0, end.item())

    x, mask = torch.randn(6, 6), torch.arange(6) % 2 == 0
    compiled = torch.compile(function, backend="tvm", fullgraph=True, options=OPTIONS)
    for args in ((x, torch.tensor(2), mask, ~mask), (x, torch.tensor(5), mask, torch.arange(6) == 1)):
        assert_close(compiled(*args), function(*args))
    with pytest.raises((IndexError, RuntimeError), match=r"out of range|Runtime assertion"):
        compiled(x, torch.tensor(6), mask, mask)
