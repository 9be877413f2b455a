"""Floats that follow from sizes reach our kernels, and leave no op to PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from support import compile_and_run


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
