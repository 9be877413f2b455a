"""Whole networks, at small input sizes."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_as_accurate_as_eager, compile_and_run, slow
from torch import nn

from torch_tvm_backend.ops.attention import Attention
from torch_tvm_backend.ops.contraction import Contraction
from torch_tvm_backend.tools.models.batch_norm import randomize_batch_norms
from torch_tvm_backend.tools.models.networks import UNet


def assert_all_in_tvm(run, but=()):
    """Only convs, matmuls and attention may go to a library, and only the named ops to PyTorch."""
    assert all(any(name in fallback for name in but) for fallback in run.fallbacks), set(run.fallbacks)
    library = [choice.step for choice in run.choices if choice.winner and choice.winner.family == "library"]
    assert all(isinstance(step, Contraction | Attention) for step in library) and run.kernels.total() > len(library)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("resnet18", {}), slow("googlenet", {"aux_logits": False, "init_weights": False}), ("mobilenet_v3_small", {})],
)
def test_torchvision(device, name, arguments):
    model = pytest.importorskip("torchvision").models.get_model(name, **arguments)
    model, x = randomize_batch_norms(model, (3, 64, 64)).to(device), torch.randn(1, 3, 64, 64, device=device)
    run = compile_and_run(model, x, tune="off", freeze=name == "resnet18")
    assert_as_accurate_as_eager(run.output, model, x)
    assert_all_in_tvm(run)


def test_unet(device):
    model = randomize_batch_norms(UNet((8, 16, 32)), (1, 32, 32)).to(device)
    x = torch.randn(1, 1, 32, 32, device=device)
    run = compile_and_run(model, x)
    assert_as_accurate_as_eager(run.output, model, x)
    assert_all_in_tvm(run)


@pytest.mark.parametrize("padded", [False, True])
def test_bert(device, padded):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128, "vocab_size": 99}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **sizes)).to(device).eval()
    model.config.return_dict = False
    tokens = torch.randint(99, (2, 16), device=device)
    args = (tokens, (torch.arange(16) < torch.tensor([[16], [9]])).long().to(device)) if padded else (tokens,)
    run = compile_and_run(model, *args, tune="off")
    assert_as_accurate_as_eager(run.output, model, *args)
    assert len(run.compilations) == 1
    assert_all_in_tvm(run)


@pytest.mark.parametrize(
    "how",
    [
        {"scale_factor": 2},
        {"size": (11, 20), "mode": "nearest-exact"},
        {"scale_factor": 2, "mode": "bilinear"},
        {"size": (13, 5), "mode": "bilinear", "align_corners": True},
        {"scale_factor": 1.5, "mode": "bicubic"},
    ],
    ids=str,
)
def test_upsampling(device, how):
    def upsample(x):
        return F.interpolate(x, **how).relu()

    x = torch.randn(1, 16, 7, 9, device=device)
    run = compile_and_run(upsample, x)
    torch.testing.assert_close(run.output, upsample(x))
    assert_all_in_tvm(run)


def test_rms_norm(device):
    model, x = nn.RMSNorm(40, eps=1e-6).to(device), torch.randn(3, 40, device=device)
    run = compile_and_run(model, x)
    assert_as_accurate_as_eager(run.output, model, x)
    assert_all_in_tvm(run)
