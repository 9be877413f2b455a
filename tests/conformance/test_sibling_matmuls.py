"""Products of one input become one wide product."""

import pytest
import torch
from emulator import small_gpu
from judging import interpret
from torch.fx.experimental.proxy_tensor import make_fx

from torch_tvm_backend.lowering import Settings, lower
from torch_tvm_backend.ops.contraction import Matmul
from torch_tvm_backend.stages import run_passes

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "bias_shapes", [(None, None, None), (None, (32,), (32,)), ((32,), None, ())], ids=["none", "some", "scalar"]
)
def test_siblings_merge_whichever_of_them_have_a_bias(bias_shapes):
    def projections(x, weights, biases):
        q, k, v = (x @ w if b is None else torch.addmm(b, x, w) for w, b in zip(weights, biases, strict=True))
        return [(q.amax(1) + k.amin(1)) * v.sum(1), q.sum(0), k.sum(0), v.sum(0)]

    def flat(x, *given):
        biases = iter(given[3:])
        return projections(x, given[:3], [None if shape is None else next(biases) for shape in bias_shapes])

    shapes = [(64, 16), *[(16, 32)] * 3, *(shape for shape in bias_shapes if shape is not None)]
    inputs = [torch.randint(-3, 4, shape).float() for shape in shapes]  # all sums are exact
    graph = lower(make_fx(flat, tracing_mode="fake")(*inputs), Settings(CPU), range(1, len(inputs)))
    run_passes(graph, CPU, small_gpu(), freeze=True)
    assert [step.columns for step in graph.steps if isinstance(step, Matmul)] == [96]
    torch.testing.assert_close(interpret(graph, inputs, CPU)[0], flat(*inputs), rtol=0, atol=0)
