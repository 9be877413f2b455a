"""PyTorch's OpInfo samples on our kernels.

By default a seeded slice runs. TORCH_TVM_CONFORMANCE=all runs every sample of every op in every dtype, and a number
runs that many samples of each; there is then a test for each op and dtype, which `-k` can select.
"""

import os
import random

import pytest
import torch
from aten_calls import DTYPES, calls_beyond_opinfo, record, relevant_infos
from judging import check_calls, interpreted
from support import slow_after

from torch_tvm_backend.lowering import RULES

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("without_tf32")]
_DEPTH = os.environ.get("TORCH_TVM_CONFORMANCE")
_SHARDS = 8
_BATCH = 100  # calls in one graph
_REACHED_ONLY_BY_MODELS = {
    "aten._efficientzerotensor.default",
    *(f"aten._embedding_bag{kind}.default" for kind in ("", "_forward_only")),
    "aten._fused_rms_norm.default",
    *(f"aten._scaled_dot_product_{kind}_attention.default" for kind in ("cudnn", "efficient", "flash")),
    # The backward passes of attention, by test_attention_gradients.py
    *(f"aten._scaled_dot_product_{kind}_attention_backward.default" for kind in ("cudnn", "efficient", "flash")),
    "aten._scaled_dot_product_flash_attention_for_cpu_backward.default",
    "higher_order.flex_attention_backward.default",
    *("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default"),  # by test_grouped_products.py
    *(f"torch_tvm.{name}.default" for name in ("attention", "attention_backward", "draw_seeds")),
    "aten._int_mm.default",
    "aten.native_dropout.default",
    "aten._scaled_mm.default",
    "higher_order.out_dtype.default",
    "higher_order.flex_attention.default",  # by test_random_programs.py
    *(f"quantized_decomposed.{de}quantize_per_{each}.default" for de in ("", "de") for each in ("tensor", "channel")),
    "aten._weight_int4pack_mm.default",
    "aten._weight_int8pack_mm.default",
    "aten.cudnn_batch_norm.default",
    "aten.cudnn_grid_sampler.default",
    *(f"torchvision.{name}.default" for name in ("deform_conv2d", "nms", "roi_align")),
}


def assert_conform(calls, device, **how):
    verdicts = [check_calls(calls[n : n + _BATCH], device, **how) for n in range(0, len(calls), _BATCH)]
    faults = [fault for faults, _ in verdicts for fault in faults]
    assert not faults, "\n".join(faults)
    return {name for _, ours in verdicts for name in ours}


def _slice(info, device):
    rng = random.Random(info.name + info.variant_test_name)
    dtypes = [dtype for dtype in DTYPES if dtype in info.supported_dtypes(device)]
    calls = [call for dtype in rng.sample(dtypes, min(2, len(dtypes))) for call in record(info, dtype, device, 2)]
    return rng.sample(calls, min(2, len(calls)))


def _distinct(calls):
    return list({repr(call): call for call in calls}.values())


def _cases():
    for device, marks in (("cpu", ()), ("cuda", pytest.mark.gpu)):
        for info in relevant_infos():
            for dtype in filter(info.supported_dtypes(device).__contains__, DTYPES):
                yield pytest.param(device, info, dtype, marks=marks, id=f"{device}-{info.full_name}-{dtype}")


if _DEPTH:

    @pytest.mark.parametrize(("device", "info", "dtype"), list(_cases()))
    def test_samples_on_our_kernels(device, info, dtype):
        calls = record(info, dtype, device, None if _DEPTH == "all" else int(_DEPTH))
        if not assert_conform(calls, device):
            pytest.skip(f"none of its {len(calls)} calls ran without PyTorch")

else:

    @pytest.mark.parametrize("shard", slow_after(_SHARDS // 2, range(_SHARDS)))
    def test_samples_on_our_kernels(device, shard):
        infos = relevant_infos()[shard::_SHARDS]
        assert assert_conform(_distinct(call for info in infos for call in _slice(info, device)), device)


@pytest.mark.parametrize("dtype", DTYPES if _DEPTH else [torch.bfloat16, torch.int16, torch.bool], ids=str)
def test_other_overloads_on_our_kernels(device, dtype):
    assert assert_conform(calls_beyond_opinfo(dtype, device), device)


def test_every_rule_is_reached_and_right():
    calls = [call for dtype in (torch.float32, torch.int32) for call in calls_beyond_opinfo(dtype, "cpu")]
    for info in relevant_infos():
        supported = (dtype for dtype in (torch.float32, torch.int32) if dtype in info.supported_dtypes("cpu"))
        calls += [call for dtype in list(supported)[:1] for call in record(info, dtype, "cpu", 12)]
    reached = assert_conform(_distinct(calls), "cpu", run=interpreted)
    assert set(RULES) - reached <= _REACHED_ONLY_BY_MODELS
    assert len(reached) >= 150
