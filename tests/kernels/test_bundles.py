"""Small loops that share one launch."""

import pytest
import torch
from support import assert_as_accurate_as_eager, compile_and_run, slow_after

from torch_tvm_backend import passes
from torch_tvm_backend.passes.fusion import bundles


@pytest.mark.parametrize("shape", slow_after(1, [(189, 2), (576, 16), (37, 100), (21, 7), (1500, 3), (3, 900)]))
def test_reductions_whose_blocks_are_no_power_of_two(cuda_like, monkeypatch, shape):
    def function(x, y):
        return x.amax(1), x.softmax(1), y + 1

    monkeypatch.setattr(passes, "bundle_lone_loops", bundles.bundle_small_loops)
    device = cuda_like()
    args = torch.randn(shape, device=device), torch.randn(5, device=device)
    run = compile_and_run(function, *args, tune="off")
    assert run.kernels == {"bundle": 1}
    assert_as_accurate_as_eager(run.output, function, *args)
