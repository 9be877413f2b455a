"""Which ranges a dynamic graph is compiled for, and when."""

import pytest
import torch
import torch.nn.functional as F
from support import compile_and_run
from torch import nn
from torch.testing import assert_close

from torch_tvm_backend import compiler
from torch_tvm_backend.compiler import observe
from torch_tvm_backend.frontend import specialize
from torch_tvm_backend.lowering import SIZES

OFF = {"strict": True, "tune": "off"}


def ranges_of(compilations):
    return [[(each.low, each.high) for each in c.program.main.plan.symbols] for c in compilations]


@pytest.fixture
def boxes(monkeypatch):
    """A function from calls to the sizes, as text, that each compilation is asked for. Nothing is compiled."""
    asked = []
    monkeypatch.setattr(specialize, "compile_module", lambda module, *_: asked.append(module.meta[SIZES]))

    def after(function, *calls, device="cpu"):
        torch._dynamo.reset(), asked.clear()
        compiled = torch.compile(function, backend="tvm", dynamic=True)
        with torch.no_grad():
            for call in calls:
                compiled(
                    *(torch.zeros(()).expand(each).contiguous() if isinstance(each, tuple) else each for each in call)
                )
        return [" ".join(map(str, sizes.values())) for sizes in asked]

    return after


def uses_sizes(x):
    batch, length, _ = x.shape
    return x.reshape(batch * length, 4).sum(0) / length + torch.arange(length, device=x.device)[-1], length + 1


@pytest.mark.parametrize("how", ["dynamic", "marked", "automatic"])
def test_each_box_is_compiled_once(device, how):
    def check(batch, length):
        x = torch.randn(batch, length, 4, device=device)
        if how == "marked":
            torch._dynamo.mark_dynamic(x, (0, 1))
        assert_close(compiled(x), uses_sizes(x))

    compiled = torch.compile(uses_sizes, backend="tvm", dynamic=how == "dynamic" or None, options=OFF)
    check(2, 3), check(3, 5)
    with observe() as seen:
        for length in range(2, 40):
            check(5, length)
    assert ranges_of(seen) == [[(2, 8), (9, 32)], [(2, 8), (33, 128)]]
    assert all(choice.winner for each in seen for choice in each.choices)


def test_guards_cut_a_bucket_alike_whichever_call_comes_first(boxes):
    def bounded(x):
        return x + 1 if 40 <= len(x) < 100 else x

    assert boxes(bounded, [(41,)], [(99,)]) == boxes(bounded, [(99,)], [(40,)]) == ["s0<40..99>"]


def test_skip_connections_make_a_size_a_multiple(boxes):
    def unet(x, depth=4):
        return x + F.interpolate(unet(F.max_pool2d(x, (2, 1)), depth - 1), scale_factor=(2, 1)) if depth else x

    for first in (144, 512):
        assert boxes(lambda x: unet(x[None, None, :, None]), [(first,)], [(256,)], [(128,)]) == [
            "16*s0<9..32>",
            "16*s0<3..8>",
        ]
    assert boxes(lambda x: x[1:].view(-1, 3) * 2, [(13,)], [(31,)]) == ["3*s0<3..10>+1"]


def test_an_integer_that_sizes_nothing_has_a_wide_range(boxes):
    calls = [[(), n] for n in (5, 70_000, 1, 0, -1, -900, 2**40)]
    wide = ["s0<1..1048576>", "0", "s0<-1048576..-1>", "s0<1073741825..1099511627776>"]
    assert [each for each in boxes(lambda x, n: x + n, *calls) if each] == [wide[0], *wide[1:]]


def test_a_position_moves_through_a_cache_whose_length_is_pinned(boxes):
    assert boxes(lambda x, n: x[n] + 1, *([(100,), n] for n in (2, 50, 99))) == ["100 s0<1..99>"]


def test_sizes_that_a_guard_orders_get_valid_corners(boxes):
    def rest(x, y):
        return x + y.sum() if len(x) < len(y) else y

    assert boxes(rest, [(40,), (100,)], [(64,), (128,)]) == ["s0<33..64> s1<65..128>"]


def test_large_tensors_get_narrower_ranges(boxes):
    def outer(x):
        return x.to("meta")[:, None] * torch.ones(2**18, device="meta")

    assert boxes(outer, [(100,)], [(600,)], [(2000,)]) == [
        "s0<33..128>",
        "s0<513..1024>",
        "s0<1025..2048>",
    ]


def test_a_guard_on_a_product_matters_only_if_a_view_needs_it(boxes):
    assert boxes(lambda x: x + 1 if x.numel() > 300 else x, [(20, 30)]) == ["s0<9..32> s1<9..32>"]
    table = nn.Parameter(torch.zeros(512))
    assert boxes(lambda x: x.flatten() + table[: x.numel()], [(10, 30)]) == ["s0<9..16> s1<9..32>"]


@torch.no_grad()
def test_the_equal_lengths_of_many_caches_are_one_size(device):
    def grow(caches):
        return [torch.cat([each, each[:1] + 1]) for each in caches]

    compiled = torch.compile(grow, backend="tvm", options=OFF)
    with observe() as seen:
        for lengths in ([9] * 5, [32] * 5, [9, 9, 9, 9, 20], [12] * 5):
            caches = [torch.randn(length, device=device) for length in lengths]
            for each in caches:
                torch._dynamo.mark_dynamic(each, 0)
            assert_close(compiled(caches), grow(caches))
    assert ranges_of(seen) == [[(9, 32)], [(9, 32)] * 2]


def test_many_symbols_get_wider_ranges(boxes):
    calls = ([(2 + n, 9 + n, 20), (4 + 3 * n, 13 + n)] for n in (0, 5, 9))
    assert len(boxes(lambda x, y: x.sum() + y.sum(), *calls)) == 1


def test_the_number_of_programs_is_bounded(monkeypatch):
    monkeypatch.setattr(specialize, "_MAX_PROGRAMS", 2)
    compiled = torch.compile(lambda x: x * 2, backend="tvm", dynamic=True, options=OFF)
    with observe() as seen:
        for length in [3, 30, 300, 3000, 4] * 2:
            assert_close(compiled(torch.ones(length)), torch.full((length,), 2.0))
    assert ranges_of(seen) == [[(2, 8)], [(9, 32)]]


@torch.no_grad()
def test_a_dynamic_graph_skips_aotautograds_wrapper(monkeypatch):
    compiled = compile_and_run(lambda x, n: x * n, torch.ones(3), 4, dynamic=True, tune="off").function
    compiled(torch.ones(5), 6)
    monkeypatch.setattr(specialize.CompiledGraph, "__call__", None)
    assert_close(compiled(torch.ones(5), 6), torch.full((5,), 6.0))


def test_strides_and_offsets_vary_too(device):
    def program(x):
        return x * 2 + x.storage_offset()

    memory = torch.randn(400, device=device)
    compiled = compile_and_run(program, memory.as_strided((5, 6), (9, 1), 2), dynamic=True).function
    with torch.no_grad():
        for pitch, offset in ((9, 3), (11, 3), (11, 8), (9, 2)):
            x = memory.as_strided((5, 6), (pitch, 1), offset)
            assert_close(compiled(x), program(x))


@pytest.mark.parametrize(
    "hook", [lambda x: x, lambda x: x.mT.contiguous().mT if x.dim() > 1 else x], ids=["as_is", "turned"]
)
def test_gradients_at_changing_shapes(device, hook):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 1)).to(device)
    compiled = torch.compile(model, backend="tvm", dynamic=True, options=OFF)
    with observe() as seen, torch.autograd.graph.saved_tensors_hooks(lambda x: hook(x), lambda x: x):
        for batch in (3, 5, 4, 11, 3, 16):
            x = torch.randn(batch, 8, device=device, requires_grad=True)
            assert_close(*(torch.autograd.grad(f(x).sum(), [x, *model.parameters()]) for f in (compiled, model)))
    assert ranges_of(seen) == [[(2, 8)]] * 2 + [[(9, 16 if device == "cuda" else 32)]] * 2


def test_metadata_that_is_worked_out_anew_stays_symbolic(monkeypatch):
    monkeypatch.setattr(specialize, "metadata_matches", lambda *_: False)
    run = compile_and_run(uses_sizes, torch.randn(3, 5, 4), dynamic=True, tune="off")
    monkeypatch.setattr(compiler, "_attempt", None)
    with torch.no_grad():
        assert_close(run.function(x := torch.randn(8, 7, 4)), uses_sizes(x))
    assert not run.fallbacks
