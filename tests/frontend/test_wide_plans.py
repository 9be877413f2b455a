"""A graph's first plan spans many ranges, and serves each until that has its own."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from test_background import calls_of_programs, function, held_back, saving  # noqa: F401
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from torch_tvm_backend import compiler
from torch_tvm_backend.frontend import specialize
from torch_tvm_backend.frontend.ranges import Ranges


@pytest.fixture(autouse=True)
def _wide(monkeypatch, _new_ranges_compile_at_once):
    monkeypatch.setattr(specialize, "_WIDE_ON", ("cpu", "cuda"))
    with torch.no_grad():
        yield


@pytest.fixture
def serve(device):
    """Starts a server, which checks a request of so many rows and gives the range of the plan that served it."""
    weight = torch.randn(8, 4, device=device)

    def start(function=function, **options):
        torch._dynamo.reset()
        run = torch.compile(function, backend="tvm", options={"strict": True, "tune": "off", **options})

        def request(rows):
            x = torch.randn(rows, 8, device=device)
            torch._dynamo.maybe_mark_dynamic(x, 0)
            with calls_of_programs() as calls:
                assert_close(run(x, weight), function(x, weight))
            plans = (call.args[0].main.plan for call in calls.call_args_list)
            return next(((each.low, each.high) for plan in plans for each in plan.symbols), None)

        return request

    return start


def test_it_serves_each_range_until_that_has_a_plan(serve, in_background):
    request = serve()
    with held_back(in_background):
        assert [request(rows) for rows in (3, 12, 512, 3, 12, 3, 513)] == [(2, 512)] * 6 + [None]
    assert request(3) == (2, 8) and request(12)[0] == 9 and request(513)[0] == 513


def scaled(x, weight):
    return x[:, None, :, None].expand(-1, 128, -1, -1) * weight


@pytest.mark.usefixtures("saving")
def test_it_keeps_the_calls_that_are_bound_by_their_launches(serve, in_background):
    request = serve(scaled)
    assert [request(rows) for rows in (3, 100)] == [(2, 2048)] * 2 and not in_background.jobs
    request(400)
    in_background.wait()
    assert request(400) == (129, 512) and request(101) == (2, 2048)
    assert serve(scaled, cache_only=True)(3) == (2, 2048)


@pytest.mark.parametrize("option", [{"background": False}, {"cache_only": True}], ids=str)
def test_none_is_compiled_where_requests_wait(serve, option):
    assert serve(background=False)(3) == (2, 8)
    with compiler.observe() as seen:
        assert serve(**option)(3) == (2, 8)
    assert len(seen) == 1


def test_it_serves_the_ranges_beyond_the_limit_on_plans(serve, monkeypatch):
    monkeypatch.setattr(specialize, "_MAX_PROGRAMS", 1)
    request = serve()
    assert [request(rows) for rows in (3, 12, 600)] == [(2, 8), (2, 512), None]


def test_it_is_done_without_if_its_top_does_not_fit_in_memory(serve, in_background, monkeypatch):
    attempts = mock.Mock(wraps=compiler._attempt, side_effect=[torch.OutOfMemoryError(), mock.DEFAULT])
    monkeypatch.setattr(compiler, "_attempt", attempts)
    assert serve()(3) == (2, 8) and attempts.call_count == 2


@pytest.mark.parametrize("device", ["cpu"])  # on a GPU, Dynamo itself guards the switch of a matmul
def test_it_serves_no_call_under_other_switches(serve, in_background):
    request = serve()
    with held_back(in_background):
        assert request(3) == (2, 512)
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            assert request(3) is None


@pytest.mark.usefixtures("saving")
@pytest.mark.parametrize(("in_the_background", "stand_in"), [(True, (2, 512)), (False, None)])
def test_a_warm_start_loads_it_but_does_not_compile_it(serve, in_background, monkeypatch, in_the_background, stand_in):
    serve(background=in_the_background)(3)
    in_background.wait()
    request = serve()
    with held_back(in_background), mock.patch.object(compiler, "_attempt", side_effect=AssertionError):
        assert (request(3), request(12)) == ((2, 8), stand_in)
        in_background.jobs.pop()


def wide_box(point, longest=None):
    def widen(x):
        assert longest is None or x.shape[1] <= longest
        return F.pad(x, (0, 1535)).topk(1).values

    return Ranges.of(make_fx(widen, tracing_mode="symbolic")(torch.empty(*point, 1))).box_for(point, wide=True)


def test_its_top_gives_way_to_memory_and_its_bottom_stays():
    assert wide_box((5, 77)) == (range(2, 65), range(2, 513))


def test_a_limit_that_the_model_sets_gives_way_last():
    assert wide_box((8, 16), longest=512) == (range(2, 65), range(2, 513))
    assert wide_box((8, 16)) == (range(2, 129), range(2, 257))
