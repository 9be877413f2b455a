"""Linear layers that leave in the graph what torchao's weight-only schemes leave there."""

import torch
import torch.nn.functional as F
from torch import nn


def tile_packed(nibbles):
    """What `_convert_weight_to_int4pack` makes of (columns, depth) on CUDA, which the CPU has no kernel for."""
    columns, depth = nibbles.shape
    # Depth is (tile, word, pair, lane in the quad, half of the word); lanes are (column in the tile, lane in the quad).
    parts = nibbles.long().view(columns // 8, 8, depth // 128, 4, 4, 4, 2).permute(0, 2, 1, 5, 3, 4, 6)
    shifts = (torch.arange(4)[:, None] * 4 + torch.arange(2) * 16).to(nibbles.device)
    return (parts << shifts).sum((-1, -2)).to(torch.int32).reshape(columns // 8, depth // 128, 32, 4)


class NarrowLinear(nn.Module):
    """`scheme` is "int8", "float8_e4m3fn", "float8_e5m2", "int8/<group>" or "int4/<group>"."""

    def __init__(self, linear, scheme):
        super().__init__()
        self.kind, _, group = scheme.partition("/")
        self.bias, weight = linear.bias, linear.weight.detach().float()
        self.group = int(group or weight.shape[1])
        self.padding = -weight.shape[1] % 256 if self.kind == "int4" else 0
        grouped = F.pad(weight, (0, self.padding)).unflatten(1, (-1, self.group))
        largest = {"int8": 127, "int4": 7}.get(self.kind, 448)
        scales = (grouped.abs().amax(2, keepdim=True).clamp(min=1e-4) / largest).to(linear.weight.dtype)
        codes = grouped / scales
        if self.kind == "int4":
            codes, offsets = codes.round().clamp(-8, 7), torch.randn_like(scales) * scales / 4
            self.register_buffer("codes", tile_packed(codes.flatten(1) + 8))
            self.register_buffer("scales", torch.cat([scales, offsets], 2).transpose(0, 1).contiguous())
        else:
            codes = codes.round().clamp(-127, 127) if self.kind == "int8" else codes.clamp(-448, 448)
            self.register_buffer("codes", codes.to(getattr(torch, self.kind)))
            self.register_buffer("scales", scales)
            codes, offsets = self.codes, 0
        self.exact = (codes.double() * scales + offsets).flatten(1)[:, : weight.shape[1]]

    def forward(self, x):
        if x.dtype == torch.float64:
            return F.linear(x, self.exact, self.bias)
        rows = x.reshape(-1, x.shape[-1])
        if self.kind == "int4":
            y = torch._weight_int4pack_mm(F.pad(rows, (0, self.padding)), self.codes, self.group, self.scales)
        elif self.kind == "int8" and self.scales.shape[1] == 1:
            y = rows @ self.codes.flatten(1).t().to(x.dtype) * self.scales.flatten()
        else:
            y = rows @ (self.codes.float() * self.scales).to(x.dtype).flatten(1).t()
        y = y.view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


def quantize(model, scheme):
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, NarrowLinear(child, scheme))
    return model
