"""What the passes make of a model for a Hopper GPU, with nothing built or run."""

from unittest import mock

import pytest
import torch
from emulator import small_gpu

from torch_tvm_backend import compiler


class _Stop(BaseException):
    """Not an Exception, which the compiler would report as its own failure."""


def _stop(dispatcher, graph):
    raise _Stop(graph.steps)


def fused_steps(function, *args, **kwargs):
    with (
        mock.patch.object(compiler, "target_for", lambda device: small_gpu()),
        mock.patch.object(compiler.Dispatcher, "run", _stop),
        torch.no_grad(),
        pytest.raises(_Stop) as stopped,
    ):
        torch.compile(function, backend="tvm", options={"strict": True, "freeze": True})(*args, **kwargs)
    return stopped.value.args[0]
