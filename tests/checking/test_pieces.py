"""A large op is checked in pieces, which must give what the whole does."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_tvm_backend.checking.sample import Sample
from torch_tvm_backend.ir import expr as E
from torch_tvm_backend.ir.steps import Loop
from torch_tvm_backend.ir.view import allocate, channels_last
from torch_tvm_backend.ops import pieces
from torch_tvm_backend.ops.comparison import Mismatch
from torch_tvm_backend.ops.contraction import Conv, Matmul
from torch_tvm_backend.ops.contraction import pieces as contraction_pieces
from torch_tvm_backend.ops.loop import check as loop_check


def with_residual(shape):
    return Loop(allocate("float32", shape), E.ACCUMULATOR + E.load(allocate("float32", shape)))


def conv(images, taps, stride, padding, dilation, transposed=False):
    geometry = {"stride": (stride, 1), "padding": (padding, 0), "dilation": (dilation, 1)}
    x, weight = allocate("float32", (images, 2, 131, 3), channels_last(4)), allocate("float32", (2, 2, taps, 1))
    run = torch.conv_transpose2d if transposed else torch.conv2d
    shape = run(torch.empty(x.shape), torch.empty(weight.shape), **geometry).shape
    return Conv(x, weight, with_residual(shape), False, groups=1, transposed=transposed, **geometry)


def matmul(batch, rows, depth, columns):
    x, weight = allocate("float32", (batch, rows, depth)), allocate("float32", (batch, depth, columns))
    return Matmul(x, weight, with_residual((batch, rows, columns)), False)


def normalized_rows():
    x = E.load(allocate("float32", (9, 50)))
    return Loop(allocate("float32", (9, 50)), x - E.reduce("amax", x) + E.cast(E.position(0, 2), "float32"), (1,))


STEPS = {
    "conv": conv(1, 3, 1, 1, 1),
    "strided conv of a batch": conv(2, 4, 3, 5, 2),
    "transposed conv": conv(1, 4, 2, 1, 1, transposed=True),
    "dilated transposed conv": conv(1, 3, 3, 4, 2, transposed=True),
    "tall matmul": matmul(2, 50, 7, 3),
    "wide matmul": matmul(1, 2, 7, 50),
    "reduction": normalized_rows(),
}


@pytest.mark.parametrize("name", STEPS)
def test_pieces_give_the_whole_and_find_one_wrong_element(name, monkeypatch):
    step, device = STEPS[name], torch.device("cpu")
    (whole,) = Sample(step, device).expected
    monkeypatch.setattr(pieces, "PIECE", 100)
    cut = list((loop_check._cut if isinstance(step, Loop) else contraction_pieces.cut)(step))
    assert len(cut) > 1 and sum(piece.length for piece in cut) == whole.shape[cut[0].axis]
    sample = Sample(step, device)
    torch.testing.assert_close(sample.expected[0], whole, equal_nan=True)
    sample.check([whole])
    whole[(-1,) * whole.dim()] += 1
    with pytest.raises(Mismatch, match=r"^1 of"):
        sample.check([whole])


def test_a_check_makes_no_wide_copy_of_a_large_tensor(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 2000)
    x, out = (allocate("float16", (1, 4, 500, 10), channels_last(4)) for _ in range(2))
    step = Conv(x, allocate("float16", (4, 4, 3, 3)), Loop(out, E.ACCUMULATOR), False, (1, 1), (1, 1), (1, 1), 1)
    sizes = []

    class WideResults(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.itemsize > 2:
                sizes.append(result.numel())
            return result

    with WideResults():
        sample = Sample(step, torch.device("cpu"))
        with pytest.raises(Mismatch):
            sample.check([-sample.expected[0]])
    assert max(sizes) < x.numel / 5
