"""The smallest member of each of torchvision's families, and five of transformers', for the CPU and for a GPU."""

import pytest
import torch
import torchvision
from torch import nn
from torch.utils._pytree import tree_map_only

import torch_tvm_backend
from torch_tvm_backend.executor.file_format import read_manifest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*was not run")]

_CLASSIFIERS = (
    "alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 maxvit_t mnasnet0_5 "
    "mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5 "
    "squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32 wide_resnet50_2"
)
CLASSIFIERS = _CLASSIFIERS.split()
SEGMENTERS = ["deeplabv3_mobilenet_v3_large", "fcn_resnet50", "lraspp_mobilenet_v3_large"]
TRANSFORMERS = ["detr", "rt_detr", "upernet", "whisper", "t5"]
SIDES = {"inception_v3": 75, "maxvit_t": 224}
SETTINGS = {"googlenet": {"init_weights": False}, "inception_v3": {"init_weights": False}}
SETTINGS |= {"vit_b_32": {"image_size": 64}} | {name: {"weights_backbone": None} for name in SEGMENTERS}


def from_torchvision(name):
    """Fresh norms and zero heads would give results that are all zero, or nearly."""
    side = SIDES.get(name, 64)
    model = torchvision.models.get_model(name, num_classes=10, **SETTINGS.get(name, {}))
    for each in model.modules():
        if isinstance(each, nn.BatchNorm2d):
            each.momentum = 1
        elif isinstance(each, nn.Linear) and not each.weight.any():
            each.reset_parameters()
        elif type(each).__name__.endswith("Aux"):  # it runs in training only, and needs a larger image
            each.forward = lambda x: x
    with torch.no_grad():
        model(torch.randn(2 if side > 100 else 8, 3, side, side))
    return model, torch.randn(1, 3, side, side)


def from_transformers(name):
    hf = pytest.importorskip("transformers")
    layers = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    layers |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    stages = {"hidden_sizes": [16, 32, 48, 64], "depths": [1] * 4}
    image, ids = {"pixel_values": torch.randn(1, 3, 96, 96)}, torch.randint(100, (1, 7))
    text = {"decoder_input_ids": ids, "use_cache": False}
    if name == "detr":
        backbone = hf.ResNetConfig(embedding_size=16, out_indices=[4], **stages)
        return hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone, num_queries=10, **layers)), image
    if name == "rt_detr":
        backbone = hf.RTDetrResNetConfig(embedding_size=16, out_indices=[2, 3, 4], **stages)
        widths = {"encoder_in_channels": [32, 48, 64], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
        config = hf.RTDetrConfig(backbone_config=backbone, num_queries=10, initializer_range=0.1, **widths, **layers)
        return hf.RTDetrForObjectDetection(config), image
    if name == "upernet":
        backbone = hf.ConvNextConfig(out_indices=[1, 2, 3, 4], **stages)
        config = hf.UperNetConfig(backbone_config=backbone, hidden_size=32, auxiliary_in_channels=48)
        return hf.UperNetForSemanticSegmentation(config), image
    if name == "whisper":
        config = hf.WhisperConfig(max_source_positions=50, **layers)
        return hf.WhisperForConditionalGeneration(config), {"input_features": torch.randn(1, 80, 100), **text}
    config = hf.T5Config(vocab_size=100, d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2)
    return hf.T5ForConditionalGeneration(config), {"input_ids": torch.randint(100, (1, 12)), **text}


@pytest.mark.parametrize(
    ("device", "target"), [("cpu", None), ("cpu", "sm_80"), pytest.param("cuda", None, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", [*TRANSFORMERS, *SEGMENTERS, *CLASSIFIERS])
def test_the_family_exports(name, device, target, tmp_path, request):
    """Without a target, `export` itself holds the file to eager."""
    if (name, device) == ("rt_detr", "cuda"):  # with random weights its scores nearly tie, and TF32 reorders the top-k
        request.getfixturevalue("without_tf32")
    model, inputs = (from_transformers if name in TRANSFORMERS else from_torchvision)(name)
    model, inputs = model.eval().to(device), tree_map_only(torch.Tensor, lambda x: x.to(device), inputs)
    options = {"strict": True, "tune": "off"}
    path = torch_tvm_backend.export(model, inputs, tmp_path / "model.so", options, target=target)
    assert read_manifest(path)["device"] == ("cuda" if target else device)
    path.unlink()  # together they take several GB
