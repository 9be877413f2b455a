"""The networks behind the workloads."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import nn

from torch_tvm_backend.tools.models.batch_norm import randomize_batch_norms
from torch_tvm_backend.tools.models.blueprint import Blueprint, Inputs, normal_inputs
from torch_tvm_backend.tools.models.libraries import from_hugging_face, from_torchvision, import_extra
from torch_tvm_backend.tools.models.parsing import Shape


def _double_conv(channels_in: int, channels_out: int, dims: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (channels_in, channels_out):
        if dims == 2:
            layers += [nn.Conv2d(channels, channels_out, 3, padding=1, bias=False), nn.BatchNorm2d(channels_out)]
        else:
            layers += [nn.Conv3d(channels, channels_out, 3, padding=1), nn.InstanceNorm3d(channels_out, affine=True)]
        layers.append(nn.ReLU(inplace=True) if dims == 2 else nn.LeakyReLU())
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """In two dimensions it has batch norms and ReLUs. In three it has instance norms and leaky ReLUs."""

    def __init__(self, widths: Sequence[int] = (64, 128, 256, 512, 1024), classes: int = 2, dims: int = 2) -> None:
        super().__init__()
        conv, transposed, pool = (getattr(nn, f"{name}{dims}d") for name in ("Conv", "ConvTranspose", "MaxPool"))
        steps = list(pairwise(widths))
        self.stem = _double_conv(1, widths[0], dims)
        self.down = nn.ModuleList(nn.Sequential(pool(2), _double_conv(narrow, wide, dims)) for narrow, wide in steps)
        self.up = nn.ModuleList(transposed(wide, narrow, 2, stride=2) for narrow, wide in reversed(steps))
        self.merge = nn.ModuleList(_double_conv(2 * narrow, narrow, dims) for narrow, _ in reversed(steps))
        self.head = conv(widths[0], classes, 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x = self.stem(image)
        skips = []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], dim=1))
        return self.head(x)


class DescendingArgsort(nn.Module):
    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        return torch.argsort(scores, dim=-1, descending=True)


def _roi_head() -> Blueprint:
    bottleneck = import_extra("torchvision").models.resnet.Bottleneck
    widen = nn.Sequential(nn.Conv2d(1024, 2048, 1, bias=False), nn.BatchNorm2d(2048))
    head = nn.Sequential(
        bottleneck(1024, 512, downsample=widen),
        bottleneck(2048, 512),
        bottleneck(2048, 512),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(2048, 81),
    )
    return Blueprint(randomize_batch_norms(head, (1024, 7, 7)))


def _distinct_scores(shapes: Sequence[Shape]) -> Inputs:
    """Without ties, there is only one right order."""
    return tuple((torch.randperm(math.prod(shape)) / math.prod(shape)).reshape(shape) for shape in shapes)


def _deformable_conv(channels_in: int, channels_out: int) -> Blueprint:
    conv = import_extra("torchvision").ops.DeformConv2d(channels_in, channels_out, 3, padding=1)
    return Blueprint(conv.eval(), make_inputs=_image_and_offsets)


def _image_and_offsets(shapes: Sequence[Shape]) -> Inputs:
    image = shapes[0]
    return normal_inputs(shapes if len(shapes) > 1 else (image, (image[0], 2 * 3 * 3, *image[2:])))


NETWORKS: dict[str, Callable[[], Blueprint]] = {
    "unet": lambda: Blueprint(randomize_batch_norms(UNet(), (1, 64, 64))),
    "googlenet": partial(from_torchvision, "googlenet"),
    "stem": lambda: Blueprint(nn.Sequential(nn.Conv2d(3, 64, 7, stride=2, padding=3), nn.ReLU()).eval()),
    "roi_head": _roi_head,
    "argsort": lambda: Blueprint(DescendingArgsort().eval(), make_inputs=_distinct_scores),
    "deform_3_to_64": partial(_deformable_conv, 3, 64),
    "deform_256_to_256": partial(_deformable_conv, 256, 256),
    "resnet50": partial(from_torchvision, "resnet50"),
    "mobilenet_v2": partial(from_torchvision, "mobilenet_v2"),
    "bert": partial(from_hugging_face, "bert"),
}
