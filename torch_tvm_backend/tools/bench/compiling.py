"""Turns a contender and a module into something to call."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._inductor.config
from torch import nn

from torch_tvm_backend.compat.peers import benchmarker, stock_tvm_backend
from torch_tvm_backend.dispatch.turns import alone_on
from torch_tvm_backend.input_errors import InputError, suggest
from torch_tvm_backend.tools.bench.contenders import AHEAD_OF_TIME, EAGER, STOCK_TVM, Contender


def check_contender(contender: Contender) -> None:
    if contender.backend in AHEAD_OF_TIME:
        return
    installed = [*torch.compiler.list_backends(exclude_tags=()), STOCK_TVM, *AHEAD_OF_TIME]
    if contender.backend not in installed:
        fix = suggest(contender.backend, installed, "see --help, or torch.compiler.list_backends()")
        raise InputError(f"no backend is named {contender.backend!r}; {fix}")
    if contender.is_ours and torch._dynamo.lookup_backend(contender.backend) is stock_tvm_backend:
        raise InputError("the name tvm leads to PyTorch's own backend here; use --contender torch_tvm")
    if contender.backend == "inductor":
        known = torch._inductor.list_options()
        for option in contender.options.keys() - set(known):
            fix = suggest(option, known, "see torch._inductor.list_options()")
            raise InputError(f"Inductor has no option {option!r}; {fix}")


def compile_module(module: nn.Module, contender: Contender) -> Callable[..., Any]:
    if contender.backend == EAGER:
        return module
    options: dict[str, Any] | None = dict(contender.options) or None
    backend: Any = stock_tvm_backend if contender.backend == STOCK_TVM else contender.backend
    return torch.compile(_with_own_frame(module), backend=backend, options=options, dynamic=False)


def _time_alone(
    timer: Callable[..., Any], device: torch.device, _callable: Callable[[], Any], *args: Any, **how: Any
) -> Any:
    """Models compile side by side, and Inductor's autotuning must have the card to itself as ours does."""
    _callable()  # a first run may spend seconds compiling, which nobody else should wait for
    with alone_on(device):
        return timer(_callable, *args, **how)


@contextlib.contextmanager
def tracing_settings(contender: Contender, device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if contender.freeze_while_tracing:
            stack.enter_context(torch._inductor.config.patch(freezing=True))
        if contender.backend == "inductor" and device.type == "cuda":
            alone = partial(_time_alone, benchmarker.benchmark_gpu, device)
            stack.enter_context(mock.patch.object(benchmarker, "benchmark_gpu", alone))
        yield


def _with_own_frame(module: nn.Module) -> nn.Module:
    """Dynamo caches per code object. Sharing one, each contender would also check the others' guards."""

    class Entry(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, *inputs: Any) -> Any:
            return self.model(*inputs)

    # Code objects compare by value, so the copy needs a name of its own.
    Entry.forward.__code__ = Entry.forward.__code__.replace(co_name=f"forward_{id(module)}")
    return Entry()
