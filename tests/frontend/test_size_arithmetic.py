"""Floats that follow from sizes reach our kernels, and leave no op to PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from support import compile_and_run

from torch_tvm_backend import compiler


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.interpolate(x, scale_factor=2.0).relu(),
        lambda x: F.interpolate(x, size=(x.shape[2] + 5, 7), mode="bilinear", align_corners=True),
        lambda x: x.sum(2) * x.shape[2] ** -0.5,
    ],
    ids=["nearest", "bilinear", "root"],
)
def test_a_float_of_sizes(device, function):
    x = torch.randn(1, 4, 11, 13, device=device)
    torch._dynamo.mark_dynamic(x, [2, 3])
    run = compile_and_run(function, x, dynamic=None, tune="off")
    assert run.kernels and not run.fallbacks
    for height, width in [(9, 32), (32, 9), (17, 23)] * 3:
        x = torch.randn(1, 4, height, width, device=device)
        with torch.no_grad():
            torch.testing.assert_close(run.function(x), function(x), rtol=1e-4, atol=1e-4)


def test_a_resize_and_the_scalars_beside_it_are_one_launch(cuda_like):
    def paste(mask, box, like):
        corners = box[0].clamp(min=0), box[1].clamp(min=0), (box[2] + 1).clamp(max=9)
        return F.interpolate(mask, size=like.shape, mode="bilinear"), *corners

    device = cuda_like()
    mask, box, like = (each.to(device) for each in (torch.rand(1, 1, 30, 30), torch.arange(-2, 2), torch.ones(11, 13)))
    torch._dynamo.mark_dynamic(like, [0, 1])
    with compiler.observe() as seen:
        run = compile_and_run(paste, mask, box, like, dynamic=None, tune="off")
    assert [choice.winner.family for choice in seen[0].choices] == ["bundle"]
    for like in (torch.ones(size, device=device) for size in [(9, 32), (32, 9), (17, 23)]):
        with torch.no_grad():
            torch.testing.assert_close(run.function(mask, box, like), paste(mask, box, like))
