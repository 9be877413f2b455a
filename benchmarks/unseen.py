"""Models with no shipped records, in float16, as in `torch-tvm bench benchmarks/unseen.py:dit`."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from torch_tvm_backend.tools.models.batch_norm import randomize_batch_norms
from torch_tvm_backend.tools.models.field import OneOutput

Example = tuple[nn.Module, tuple[Tensor, ...]]


def _in_half(model: nn.Module, *inputs: Tensor) -> Example:
    return model.half(), tuple(x.half() if x.is_floating_point() else x for x in inputs)


def dit() -> Example:
    """DiT-B/2, a diffusion transformer, on the latents of eight images of 256 x 256."""
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_attention_heads=12, attention_head_dim=64, num_layers=12)
    wrapped = OneOutput(model, lambda m, x, time, label: m(x, time, label, return_dict=False)[0])
    return _in_half(wrapped, torch.randn(8, 4, 32, 32), torch.full((8,), 500), torch.arange(8))


def r3d_18() -> Example:
    """A video net, on eight clips of 16 frames."""
    from torchvision.models.video import r3d_18

    return _in_half(randomize_batch_norms(r3d_18(), (3, 4, 56, 56)), torch.randn(8, 3, 16, 112, 112))


def deeplab_v3() -> Example:
    """A segmenter, on two images of 520 x 520."""
    from torchvision.models.segmentation import deeplabv3_resnet50

    model = OneOutput(deeplabv3_resnet50(weights_backbone=None), lambda m, x: m(x)["out"])
    return _in_half(randomize_batch_norms(model, (3, 128, 128)), torch.randn(2, 3, 520, 520))


def swin_t() -> Example:
    from torchvision.models import swin_t

    return _in_half(swin_t(), torch.randn(32, 3, 224, 224))


def wav2vec2() -> Example:
    """A speech encoder, on four recordings of ten seconds."""
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    model = Wav2Vec2Model(Wav2Vec2Config())
    nn.utils.parametrize.remove_parametrizations(model.encoder.pos_conv_embed.conv, "weight")
    return _in_half(OneOutput(model, lambda m, x: m(x).last_hidden_state), torch.randn(4, 160000))


def _conv(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class _CrossStage(nn.Module):
    def __init__(self, inputs: int, outputs: int, depth: int = 1, shortcut: bool = False) -> None:
        super().__init__()
        half, self.shortcut = outputs // 2, shortcut
        self.first, self.last = _conv(inputs, outputs), _conv((2 + depth) * half, outputs)
        self.blocks = nn.ModuleList(nn.Sequential(_conv(half, half, 3), _conv(half, half, 3)) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.shortcut else block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class _PooledPyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = _conv(width, width // 2), _conv(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(nn.functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


class _Head(nn.Module):
    """Each cell's box, in pixels, and its classes' scores."""

    def __init__(self, width: int, stride: int, classes: int = 80, bins: int = 16) -> None:
        super().__init__()
        self.stride, self.bins = stride, bins
        self.box = nn.Sequential(_conv(width, 64, 3), _conv(64, 64, 3), nn.Conv2d(64, 4 * bins, 1))
        self.scores = nn.Sequential(_conv(width, 128, 3), _conv(128, 128, 3), nn.Conv2d(128, classes, 1))

    def forward(self, x: Tensor) -> Tensor:
        def count(size: int) -> Tensor:
            return torch.arange(size, device=x.device, dtype=x.dtype)

        odds = self.box(x).flatten(2).unflatten(1, (4, self.bins)).softmax(2)
        before, after = (odds * count(self.bins)[:, None]).sum(2).chunk(2, 1)
        cells = torch.stack(torch.meshgrid(count(x.shape[3]), count(x.shape[2]), indexing="xy")).flatten(1) + 0.5
        boxes = torch.cat([cells - before, cells + after], 1) * self.stride
        return torch.cat([boxes, self.scores(x).flatten(2).sigmoid()], 1)


class Yolo(nn.Module):
    """A one-stage detector with the layers of YOLOv8s, up to its decoded boxes."""

    def __init__(self) -> None:
        super().__init__()

        def stage(width: int, depth: int) -> nn.Module:
            return nn.Sequential(_conv(width // 2, width, 3, 2), _CrossStage(width, width, depth, shortcut=True))

        self.to_8 = nn.Sequential(_conv(3, 32, 3, 2), stage(64, 1), stage(128, 2))
        self.to_16, self.to_32 = stage(256, 2), nn.Sequential(stage(512, 1), _PooledPyramid(512))
        self.up_16, self.up_8 = _CrossStage(768, 256), _CrossStage(384, 128)
        self.shrink_8, self.shrink_16 = _conv(128, 128, 3, 2), _conv(256, 256, 3, 2)
        self.down_16, self.down_32 = _CrossStage(384, 256), _CrossStage(768, 512)
        self.heads = nn.ModuleList(_Head(16 * stride, stride) for stride in (8, 16, 32))

    def forward(self, x: Tensor) -> Tensor:
        def doubled(level: Tensor) -> Tensor:
            return nn.functional.interpolate(level, scale_factor=2.0)

        at_8 = self.to_8(x)
        at_16 = self.to_16(at_8)
        at_32 = self.to_32(at_16)
        at_16 = self.up_16(torch.cat([doubled(at_32), at_16], 1))
        at_8 = self.up_8(torch.cat([doubled(at_16), at_8], 1))
        at_16 = self.down_16(torch.cat([self.shrink_8(at_8), at_16], 1))
        at_32 = self.down_32(torch.cat([self.shrink_16(at_16), at_32], 1))
        return torch.cat([head(level) for head, level in zip(self.heads, (at_8, at_16, at_32), strict=True)], 2)


def yolo() -> Example:
    return _in_half(randomize_batch_norms(Yolo(), (3, 128, 128)), torch.randn(8, 3, 640, 640))
