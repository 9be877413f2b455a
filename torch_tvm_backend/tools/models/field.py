"""The networks behind the field suite: models that people deploy today, with random weights."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_tvm_backend.input_errors import as_input_error
from torch_tvm_backend.tools.models.blueprint import Blueprint, with_examples
from torch_tvm_backend.tools.models.decoder import Decoder
from torch_tvm_backend.tools.models.libraries import import_extra
from torch_tvm_backend.tools.models.networks import UNet

Example = tuple[nn.Module, tuple[Tensor, ...]]


class OneOutput(nn.Module):
    """Calls a library's model through `call`, which returns one tensor."""

    def __init__(self, model: nn.Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.call(self.model, *inputs)


def _tokens(*shape: int) -> Tensor:
    return torch.randint(1000, shape)


def _llama_decode(batch: int) -> Example:
    return Decoder(batch=batch), (_tokens(batch, 1), torch.tensor([511]))


def _llama_prefill() -> Example:
    transformers = import_extra("transformers")
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config)
    return OneOutput(model, lambda m, ids: m(ids, use_cache=False, logits_to_keep=1).logits), (_tokens(1, 2048),)


def _padded_bert(batch: int = 32, length: int = 384) -> Example:
    transformers = import_extra("transformers")
    model = transformers.BertModel(transformers.BertConfig())
    padding = (torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))).long()
    inputs = _tokens(batch, length), padding
    return OneOutput(model, lambda m, ids, mask: m(ids, attention_mask=mask).last_hidden_state), inputs


def _vit_large() -> Example:
    return import_extra("timm").create_model("vit_large_patch16_224"), (torch.randn(32, 3, 224, 224),)


def _whisper_encoder() -> Example:
    transformers = import_extra("transformers")
    config = transformers.WhisperConfig(
        d_model=768, encoder_layers=12, encoder_attention_heads=12, encoder_ffn_dim=3072, decoder_attention_heads=12
    )
    encoder = transformers.WhisperModel(config).encoder
    return OneOutput(encoder, lambda m, x: m(x).last_hidden_state), (torch.randn(1, 80, 3000),)


def _stable_diffusion_unet() -> Example:
    model = import_extra("diffusers").UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    inputs = torch.randn(2, 4, 64, 64), torch.tensor([500]), torch.randn(2, 77, 768)
    return OneOutput(model, lambda m, x, time, text: m(x, time, text, return_dict=False)[0]), inputs


def _stable_diffusion_vae_decoder() -> Example:
    model = import_extra("diffusers").AutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
    )
    return model.decoder, (torch.randn(1, 4, 64, 64),)


def _efficientnet() -> Example:
    model = import_extra("timm").create_model("efficientnetv2_s")
    for layer in model.modules():  # with timm's initialization the activations overflow float16
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return model, (torch.randn(32, 3, 384, 384),)


def _detector(name: str) -> Example:
    model = import_extra("torchvision").models.get_model(name, weights=None, weights_backbone=None)
    classifier = model.roi_heads.box_predictor.cls_score  # as after training, a few classes pass the score threshold
    classifier.weight.data /= 20
    classifier.bias.data[1:4] += 3
    return OneOutput(model, lambda m, image: m([image])[0]["scores"][:5]), (torch.rand(3, 800, 1200),)


NETWORKS: dict[str, Callable[[], Example]] = {
    "llama_decode_b1": partial(_llama_decode, 1),
    "llama_decode_b16": partial(_llama_decode, 16),
    "llama_prefill": _llama_prefill,
    "padded_bert": _padded_bert,
    "vit_large": _vit_large,
    "whisper_encoder": _whisper_encoder,
    "sd_unet": _stable_diffusion_unet,
    "sd_vae_decoder": _stable_diffusion_vae_decoder,
    "unet3d": lambda: (UNet((32, 64, 128, 256), classes=4, dims=3), (torch.randn(1, 1, 128, 128, 128),)),
    "efficientnet": _efficientnet,
    "faster_rcnn": partial(_detector, "fasterrcnn_resnet50_fpn"),
    "mask_rcnn": partial(_detector, "maskrcnn_resnet50_fpn"),
}

# Each takes the module `torchao.quantization`.
_QUANTIZATIONS: dict[str, Callable[[Any], Any]] = {
    "int8_weights": lambda q: q.Int8WeightOnlyConfig(),
    "int4_weights": lambda q: q.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d"),
    "fp8_dynamic": lambda q: q.Float8DynamicActivationFloat8WeightConfig(granularity=q.PerRow()),
    "int8_dynamic": lambda q: q.Int8DynamicActivationInt8WeightConfig(),
}


@torch.no_grad()
def build(network: str, device: torch.device) -> Blueprint:
    """The weights are drawn on `device`, because a CPU takes many seconds over a billion of them."""
    with device:
        module, inputs = NETWORKS[network]()
    for layer in module.modules():  # default statistics would hide a wrong batch-norm fold
        if isinstance(layer, nn.BatchNorm2d) and layer.running_mean is not None and layer.running_var is not None:
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.8, 1.2)
            layer.weight.uniform_(0.8, 1.2)
            layer.bias.normal_(0, 0.1)
    return with_examples(module.eval(), inputs)


def quantize(module: nn.Module, scheme: str) -> None:
    quantization = import_extra("torchao").quantization
    # By default torchao changes Inductor's global settings and the precision of float32 products.
    config = dataclasses.replace(_QUANTIZATIONS[scheme](quantization), set_inductor_config=False)
    with as_input_error(
        "torchao cannot quantize this model", "check --device and --dtype", (AssertionError, RuntimeError)
    ):
        quantization.quantize_(module, config)
