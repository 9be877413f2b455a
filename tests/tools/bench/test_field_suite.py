import copy

import pytest
import torch

from torch_tvm_backend.tools.bench.contenders import parse_contender
from torch_tvm_backend.tools.bench.race import Race
from torch_tvm_backend.tools.bench.results import Method
from torch_tvm_backend.tools.models import InputError, ModelRequest, field, load
from torch_tvm_backend.tools.models.decoder import Decoder
from torch_tvm_backend.tools.models.workloads import FIELD_WORKLOADS


@pytest.fixture
def small_decoder(monkeypatch):
    sizes = {"layers": 1, "width": 64, "heads": 4, "kv_heads": 2, "hidden": 64, "vocabulary": 32, "cache_length": 16}
    monkeypatch.setitem(
        field.NETWORKS, "llama_decode_b1", lambda: (Decoder(**sizes), (torch.tensor([[9]]), torch.tensor([7])))
    )


def test_every_network_has_a_workload():
    assert {workload.network for workload in FIELD_WORKLOADS.values()} == set(field.NETWORKS)


@pytest.mark.parametrize(
    ("network", "needs", "shape"),
    [
        ("llama_decode_b16", "torch", (16, 1, 128256)),
        ("unet3d", "torch", (1, 4, 128, 128, 128)),
        ("whisper_encoder", "transformers", (1, 1500, 768)),
        ("vit_large", "timm", (32, 1000)),
    ],
)
@torch.no_grad()
def test_a_network_takes_its_own_inputs(network, needs, shape):
    pytest.importorskip(needs)
    blueprint = field.build(network, torch.device("meta"))
    assert blueprint.module(*blueprint.make_inputs(blueprint.default_shapes)).shape == shape


def test_every_copy_of_a_decoder_has_a_static_cache(small_decoder):
    layer = copy.deepcopy(load("llama1b_decode_b1", device="cpu").module).layers[0]
    assert layer.keys.dtype == torch.bfloat16
    assert layer.keys._dynamo_static_input_type and layer.values._dynamo_static_input_type


@pytest.mark.parametrize("name", ["llama1b_decode_b1", "llama1b_decode_b1_int8"])
@torch.no_grad()
def test_a_decoder_is_checked_against_float64(small_decoder, device, name):
    if name.endswith("int8"):
        pytest.importorskip("torchao")
    race, contender = Race(), parse_contender("aot_eager")
    race.load(ModelRequest(name, dtype="float32", device=device), Method())
    assert race.compute_reference() == "float64"
    race.first_call(contender)
    found = race.check(contender)
    error = found.pop("error")
    assert found == {"within_bound": True}
    assert 1e-4 < error < 0.05 if name.endswith("int8") else error < 1e-5


def test_a_quantization_that_the_device_lacks_says_what_to_do(small_decoder, monkeypatch):
    def refuse(module, config):
        raise AssertionError("requires CUDA")

    monkeypatch.setattr(pytest.importorskip("torchao").quantization, "quantize_", refuse)
    with pytest.raises(InputError, match=r"requires CUDA.*--device"):
        load("llama1b_decode_b1_int4", device="cpu")
