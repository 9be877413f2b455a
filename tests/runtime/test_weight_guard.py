"""Noticing that weights moved or changed, in C and in Python."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from torch_tvm_backend.options import default_cache_dir
from torch_tvm_backend.runtime import weight_guard
from torch_tvm_backend.toolchain.builds import kernel_store
from torch_tvm_backend.toolchain.machine import target_for


@pytest.fixture(params=["c", "python"])
def library(request):
    if request.param == "python":
        return None
    built = kernel_store(default_cache_dir(), target_for(torch.device("cpu"))).c_library(weight_guard.SOURCE)
    assert weight_guard._native(built), "this PyTorch's tensors are laid out in an unforeseen way"
    return built


def _swap_data(args):
    args[1].data = args[1].data.clone()


def _shift(args):
    args[1].data = args[1].data.as_strided((4,), (1,), 1)


def _replace(args):
    args[2] = args[2].clone()


@pytest.mark.parametrize(
    ("edit", "noticed"),
    [
        (_swap_data, True),
        (_shift, True),
        (_replace, True),
        (lambda args: args[1].untyped_storage().resize_(4096), True),
        (lambda args: args[2].add_(1), True),
        (lambda args: args[2][:2].zero_(), True),
        (lambda args: args[1].add_(1), False),  # its version is not followed
        (lambda args: args[0].add_(1), False),
        (lambda args: args.__setitem__(2, args[2].detach()), False),
    ],
)
@torch.no_grad()
def test_what_is_noticed(device, library, edit, noticed):
    with torch.inference_mode():
        counterless = torch.ones(3, device=device)
    args = [torch.ones(2), torch.nn.Parameter(torch.ones(8, device=device)[:4]), torch.ones(4, device=device), 7]
    args.append(counterless)
    watched = weight_guard.WeightGuard(args, [1, 2, 4], [2, 4], library)
    assert watched.holds(args) and watched.holds(tuple(args))
    edit(args)
    assert watched.holds(args) == watched.holds(tuple(args)) != noticed


def test_a_wrapper_is_told_by_its_identity_and_version(library):
    first, second = (TwoTensor(torch.zeros(4), torch.zeros(4)) for _ in range(2))
    holds = weight_guard.of_wrappers([1, first], [1], library)
    if library is None:
        assert holds is None
        return
    assert holds([2, first]) and not holds([1, second])
    first.add_(1)
    assert not holds([1, first])
