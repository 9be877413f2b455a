"""State that an export keeps, state that it refuses, and faults that its check must see."""

import collections
import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_tvm_backend
from torch_tvm_backend.errors import ExportError
from torch_tvm_backend.exporting import compiling, grid, reference, regions, tracing
from torch_tvm_backend.exporting.variations import Variations

OPTIONS = {"strict": True, "tune": "off"}


class Holder(nn.Module):
    def __init__(self, step, kept=None):
        super().__init__()
        self.step, self.kept, self.weight = step, kept, nn.Parameter(torch.ones(3))
        self.register_buffer("buffer", torch.zeros(3))

    def forward(self, x):
        return self.step(self, x)


class Slotted:
    __slots__ = ("total",)

    def __init__(self, total):
        self.total = total


def in_a_tuple(model, x):
    model.kept = (model.kept[0] + x,)
    return model.kept[0]


def in_an_item(model, x):
    model.kept[0] = model.kept[0] + x
    return model.kept[0]


def in_an_attribute(model, x):
    model.kept = model.kept + x
    return model.kept


def in_an_object(model, x):
    model.kept.total = model.kept.total + x
    return model.kept.total


def in_a_history(model, x):
    model.kept.append(x)
    return x + model.kept[0]


def in_a_count(model, x):
    model.kept += 1
    return x * 2 if np.sum(model.kept) < 100 else x


def in_the_previous_input(model, x):
    previous, model.kept = model.kept, x
    return x * 2 if previous is None else x - previous


def in_the_first_input(model, x):
    model.kept = x if model.kept is None else model.kept
    return x * 2 - model.kept


def in_a_flag(model, x):
    is_first, model.kept = model.kept, False
    return x * (3 if is_first else 2)


def in_a_buffers_data(model, x):
    model.buffer.data = model.buffer + x
    return model.buffer * 2


def in_a_parameters_data(model, x):
    model.weight.data = model.weight + x
    return model.weight * 2


def described(item):
    parts = [item.total] if isinstance(item, Slotted | SimpleNamespace) else item
    return repr(parts)


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        (in_a_tuple, (torch.zeros(3),)),
        (in_an_item, [torch.zeros(3)]),
        (in_an_item, {0: torch.zeros(3)}),
        (in_an_attribute, torch.zeros(3)),
        (in_an_object, SimpleNamespace(total=torch.zeros(3))),
        (in_an_object, Slotted(torch.zeros(3))),
        (in_a_history, []),
        (in_a_history, collections.deque([torch.zeros(3)] * 8, maxlen=8)),
        (in_a_count, 0),
        (in_a_count, np.zeros(1)),
        (in_the_previous_input, None),
        (in_the_first_input, None),
        (in_a_flag, True),
        (in_a_buffers_data, None),
        (in_a_parameters_data, None),
    ],
    ids=lambda each: getattr(each, "__name__", type(each).__name__),
)
def test_state_that_cannot_be_kept_is_refused_and_left_as_it_was(step, kept, tmp_path):
    model, before = Holder(step, kept).eval(), described(kept)
    addresses = model.buffer.data_ptr(), model.weight.data_ptr()
    with pytest.raises(ExportError, match=r"(changes|left in) (kept|buffer|weight).*keep state in buffers"):
        torch_tvm_backend.export(model, torch.zeros(3), tmp_path / "model.so", OPTIONS)
    assert model.kept is kept and described(kept) == before
    assert (model.buffer.data_ptr(), model.weight.data_ptr()) == addresses
    assert not model.buffer.any() and (model.weight == 1).all()


def test_state_in_an_arguments_dict_is_refused(tmp_path):
    def step(_, cache):
        cache["total"] = cache["total"] + 1
        return cache["total"] * 2

    with pytest.raises(ExportError, match="changes a list or a dict among its arguments"):
        torch_tvm_backend.export(Holder(step), ({"total": torch.zeros(3)},), tmp_path / "model.so", OPTIONS)


def test_what_a_model_may_keep(tmp_path):
    def step(model, x):
        model.kept.setdefault("table", torch.arange(3.0))
        model.buffer = model.buffer + x * model.kept["table"]
        model.kept["total"].add_(x)
        model.last_result = model.buffer + model.kept["total"]
        return model.last_result

    model = Holder(step, {"total": torch.ones(3)}).eval()
    twin, buffer = copy.deepcopy(model), model.buffer
    loaded = torch_tvm_backend.load(torch_tvm_backend.export(model, torch.ones(3), tmp_path / "model.so", OPTIONS))
    assert model.buffer is buffer and not buffer.any() and not hasattr(model, "last_result")
    assert_close(model.kept, {"total": torch.ones(3)})
    for x in torch.randn(3, 3):
        assert_close(loaded(x), twin(x))


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(2**14, 4, dtype=torch.bfloat16))
        self.register_buffer("bias", torch.zeros(4))

    def forward(self, x, position, total):
        self.rows.index_copy_(0, position, (x * 2).bfloat16())
        total += x * 3
        y = x * 5 + self.bias * 7
        self.bias.mul_(0.5)
        return y


@pytest.mark.parametrize(
    ("factor", "where"), [(2, "the state rows"), (3, "the input total"), (5, "output"), (7, "output")]
)
def test_the_check_sees_faults_that_the_example_hides(factor, where, tmp_path, monkeypatch):
    """The example and the state are zeros, so that a wrong factor changes nothing there."""

    def lower_wrongly(self, traced, lower=compiling.Compiler.lower):
        (node,) = (n for n in traced.module.graph.nodes if "mul" in str(n.target) and n.args[1] == factor)
        node.update_arg(1, -factor)
        return lower(self, traced)

    monkeypatch.setattr(compiling.Compiler, "lower", lower_wrongly)
    example = torch.zeros(1, 4), torch.tensor([9]), torch.zeros(1, 4)
    with pytest.raises(ExportError, match=f"differs from eager: {where} .* on other inputs and state"):
        torch_tvm_backend.export(Cache().eval(), example, tmp_path / "model.so", OPTIONS)


def test_an_input_whose_size_gives_indices_is_varied():
    model = Holder(lambda model, x: x * model.weight[torch.arange(x.shape[0]) % 3]).requires_grad_(False)
    (example,) = tracing.examples_in(torch.ones(5), model)
    (region, *_), _ = regions.divide(grid.grid_of(model, example, [{0: torch.export.Dim("n", min=5, max=8)}]), list)
    assert not Variations([region.traced]).keeps("x")


def test_the_float64_reference_keeps_a_buffer_that_another_object_holds():
    model = Holder(lambda model, x: model.kept[0].index_copy_(0, torch.arange(3), x) + model.buffer)
    model.kept = [model.buffer]
    (wide,) = reference._in_float64([model])
    assert wide(torch.ones(3).double()).tolist() == [2, 2, 2] and model.buffer.dtype == torch.float32


def test_the_check_varies_all_but_what_indices_come_from():
    class Indexing(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(50, 4)
            self.register_buffer("at", torch.zeros(8, dtype=torch.int64))

        def forward(self, ids, rows, where, advance, scores, mask):
            x = self.embedding(ids.view(8))
            x = x[rows] + x[where.long()] + x[self.at] + x[scores.argmax(0)]
            self.at += advance
            return x * mask[:, None]

    order = torch.arange(8)
    given = dict.fromkeys(["ids", "rows", "advance", "mask"], order) | {
        "where": order * 1.0,
        "scores": torch.rand(8, 8),
    }
    model = Indexing().requires_grad_(False)
    variations = Variations([tracing.trace(model, *tracing.examples_in(given, model))])
    varied = {name: variations.input(name, tensor) for name, tensor in given.items()}
    assert {name for name in given if not torch.equal(varied[name], given[name])} == {"ids", "scores", "mask"}
    assert 8 <= varied["ids"].max() < 50 and not variations.state("at", model.at).any()
