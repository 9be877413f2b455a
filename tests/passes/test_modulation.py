"""A gate for each sequence, in the epilogue of a product over all sequences' rows."""

import pytest
import torch
from support import assert_as_accurate_as_eager, compile_and_run, only_family, slow
from torch import nn


class Gated(nn.Linear):
    def forward(self, x, gates):
        return x + gates[:, None, 64:] * super().forward(x)


@pytest.mark.parametrize("family", ["hopper", slow("hopper_large"), slow("mma"), slow("library")])
def test_a_gated_residual_is_the_products_epilogue(cuda_like, family):
    device = cuda_like(cores=2)
    model = Gated(64, 64).to(device, torch.float16)
    x, gates = (torch.randn(shape).to(device, torch.float16) for shape in ((5, 211, 64), (5, 128)))
    with only_family(family):
        run = compile_and_run(model, x, gates, tune="off")
    assert run.kernels == {family: 1}
    assert_as_accurate_as_eager(run.output, model, x, gates)
