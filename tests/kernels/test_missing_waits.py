"""The emulator sees a missing wait: each in turn is deleted from a template's CUDA, and the launch must go wrong.

The shapes take each pipeline around its stages more than once.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from emulator.mutation import delete_waits
from support import compile_and_run, only_family
from torch import nn

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests the emulator")

WGMMA = {"grid_dependency_sync", "mbarrier_wait", "wgmma_fence", "wgmma_commit", "wgmma_wait"}
CP_ASYNC = {"grid_dependency_sync", "cp_async_commit", "cp_async_wait", "sync_block"}


def halves(*shapes):
    return [torch.randn(shape).half() for shape in shapes]


@pytest.fixture
def check(cuda_like, monkeypatch):
    def check(family, config, function, args, helpers, *, spare=(), cores=1, wanted=None):
        """The kernel calls at least `helpers`. Only one call of each in `spare` may go without a symptom."""
        cuda_like(cores=cores)
        symptoms = delete_waits(monkeypatch, wanted or (lambda launch: config.items() <= launch.config.items()))
        with only_family(family, lambda configs: [configs[0] | config]):
            run = compile_and_run(function, *args, tune="off")
        assert run.kernels[family] >= 1
        assert helpers <= {helper for helper, each in symptoms.items() if any(each)}
        assert not {helper: each for helper, each in symptoms.items() if each.count(None) > (helper in spare)}

    return check


def test_large_matmul(check):
    config = {"groups": 2, "slices": 1, "teams": 1, "columns": 128, "multicast": "weight"}
    helpers = WGMMA | {"sync_cluster", "sync_team", "cp_async_wait"}
    check("hopper_large", config, F.linear, halves((256, 256), (256, 256), (256,)), helpers, cores=2)


def test_hopper_conv(check):
    args = [each.contiguous(memory_format=torch.channels_last) for each in halves((1, 64, 16, 16), (16, 64, 3, 3))]
    config = {"groups": 2, "slices": 1, "teams": 1, "halo": False, "split": 1}
    check("hopper", config, lambda x, weight: F.conv2d(x, weight, padding=1), args, WGMMA)


def test_hopper_split_k(check):
    config, helpers = {"groups": 1, "slices": 1, "teams": 1, "split": 2}, WGMMA | {"sync_cluster", "sync_threads"}
    check("hopper", config, F.linear, halves((128, 128), (16, 128)), helpers, cores=64)


def test_hopper_attention(check):
    config = {"groups": 2, "keys": 16, "overlap": True}
    args = halves((1, 3, 128, 16), (1, 3, 96, 16), (1, 3, 96, 16))
    # The wait for a stage of keys implies that for the queries', two products share a fence, and the last turn is idle.
    spare = {"mbarrier_wait", "wgmma_fence", "pingpong_wait"}
    check("hopper_attention", config, F.scaled_dot_product_attention, args, WGMMA, spare=spare)


@pytest.mark.slow
def test_hopper_attention_gradient(cuda_like, monkeypatch):
    cuda_like(cores=1)
    symptoms = delete_waits(monkeypatch, lambda launch: launch.name == "hopper_attention_gradient")
    operands = [each.requires_grad_() for each in halves((1, 1, 320, 16), (1, 1, 192, 16), (1, 1, 192, 16))]
    config = {"columns": [64], "groups": 1, "bulk": True}
    with only_family("hopper_attention_gradient", lambda configs: [configs[0] | config], beside=["hopper_attention"]):
        compile_and_run(F.scaled_dot_product_attention, *operands, grad=True, tune="off").output.sum().backward()
    # Products in flight share fences and waits, and a stage's first acquisition cannot block.
    assert WGMMA | {"bulk_wait"} <= {helper for helper, each in symptoms.items() if any(each)}
    assert all(symptoms["bulk_wait"]) and sum(map(bool, symptoms["mbarrier_wait"])) >= 10


@pytest.mark.parametrize("cluster", [1, 2])
def test_split_attention(check, cluster):
    attend = partial(F.scaled_dot_product_attention, enable_gqa=True)
    args = halves((1, 2, 1, 16), (1, 1, 600, 16), (1, 1, 600, 16))
    helpers = {"grid_dependency_wait"} | ({"cluster_wait", "mbarrier_wait"} if cluster > 1 else {"sync_block"})
    # In the emulator's order, the cluster's barrier does the block's work too.
    check("split_attention", {"cluster": cluster}, attend, args, helpers, spare={"sync_block"}, cores=8)


@pytest.mark.parametrize(
    ("copy", "early", "helpers"),
    [("bulk", True, {"grid_dependency_wait"}), ("async", False, {"grid_dependency_sync", "cp_async_wait_all"})],
)
def test_streaming(check, copy, early, helpers):
    """The second product may read its weights early. The first may not, and its consumers wait twice."""
    model = nn.Sequential(nn.RMSNorm(256), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)).half()

    def wanted(launch):
        return getattr(launch.op, "early_weights", None) == early

    config, helpers = {"copy": copy, "shared_kb": 40}, helpers | {"mbarrier_wait", "sync_threads"}
    check("streaming", config, model, halves((2, 256)), helpers, spare={"grid_dependency_wait"}, cores=2, wanted=wanted)


@pytest.mark.parametrize("family", ["mma", "ampere"])
def test_cp_async_matmul(check, family):
    check(family, {}, F.linear, halves((64, 512), (32, 512)), CP_ASYNC)


def test_cp_async_attention(check):
    args = halves((1, 2, 64, 16), (1, 2, 320, 16), (1, 2, 320, 16))
    # In rows so short, each warp copies its own queries.
    check("attention", {}, F.scaled_dot_product_attention, args, CP_ASYNC, spare={"sync_block"})


def _gathered_rows_in_groups(x, ids, weight, ends):
    return torch._grouped_mm(x[ids], weight, ends)


def _grouped_operands(columns):
    x, weight = (each.bfloat16() for each in halves((9, 704), (2, columns, 704)))
    return x, torch.randint(9, (100,)), weight.mT, torch.tensor([30, 100], dtype=torch.int32)


@pytest.mark.slow
def test_hopper_grouped_with_a_gather(check):
    config = {"groups": 2, "slices": 1, "teams": 1, "columns": 64, "gather": True}
    check("hopper_grouped", config, _gathered_rows_in_groups, _grouped_operands(64), WGMMA | {"cp_async_wait_all"})


@pytest.mark.slow
def test_hopper_grouped_gradient(check):
    config = {"groups": 2, "slices": 1, "teams": 1, "columns": 128, "multicast": "weight"}
    args = *(each.bfloat16() for each in halves((640, 256), (640, 128))), torch.tensor([300, 640], dtype=torch.int32)
    helpers = WGMMA | {"sync_cluster"}
    check("hopper_grouped_gradient", config, lambda x, y, ends: torch._grouped_mm(x.T, y, ends), args, helpers, cores=2)


@pytest.mark.slow
def test_cp_async_grouped(check):
    config = {"tile": [64, 64, 32, 32], "vectors": 8, "stages": 3}
    check("ampere_grouped", config, _gathered_rows_in_groups, _grouped_operands(320), CP_ASYNC)


@pytest.mark.slow
def test_hopper_grouped_widening(check):
    model, (x, ids, weight, ends) = nn.Module(), _grouped_operands(128)
    model.register_buffer("weight", (weight.mT * 20).to(torch.int8))
    model.forward = lambda x, ids, ends: _gathered_rows_in_groups(x, ids, (model.weight.bfloat16() / 64).mT, ends)
    config = {"groups": 2, "teams": 1, "columns": 128}
    check("hopper_grouped_widening", config, model, (x, ids, ends), WGMMA | {"cp_async_wait_all"})
