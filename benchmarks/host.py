"""Prints what a call costs the host, over a backend that does nothing.

python benchmarks/host.py                     the twelve workloads
python benchmarks/host.py stem7x7 timm:NAME   only these

Models compile side by side, and are timed alone. It needs a GPU, on which a call returns before its work is done.
"""

from __future__ import annotations

import multiprocessing
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

from torch_tvm_backend.dispatch.turns import alone_on
from torch_tvm_backend.frontend.backend import compile_graph
from torch_tvm_backend.tools import models
from torch_tvm_backend.tools.bench.compiling import compile_module
from torch_tvm_backend.tools.bench.contenders import Contender
from torch_tvm_backend.tools.bench.timing import time_calls

_ROUNDS, _CALLS = 41, 20
_answers: dict[str, Any] = {}


@torch._dynamo.register_backend
def switchable(module: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
    """Both answer behind one set of guards, whose time differs by tens of microseconds between copies of a model."""
    assert not _answers, "the model has a graph break"
    results = module(*inputs)
    _answers["nothing"] = lambda *_: results
    _answers["chosen"] = _answers["ours"] = compile_graph(module, inputs, options=options)
    return lambda *args: _answers["chosen"](*args)


def _prepare(name: str, device: torch.device) -> Callable[[], object]:
    model, contender = models.load(name), Contender("", "switchable", {"strict": True, "freeze": True})
    call = partial(compile_module(model.module, contender), *model.inputs)
    call()
    with alone_on(device):
        time_calls(call, 5, device)
    return call


def _round(call: Callable[[], object], device: torch.device) -> list[float]:
    _answers["chosen"] = _answers["nothing"]
    _, dynamo = time_calls(call, _CALLS, device)
    _answers["chosen"] = _answers["ours"]
    whole, usual = time_calls(call, _CALLS, device)
    return [whole, dynamo, usual - dynamo]


@torch.no_grad()
def _measure(name: str, everyone: Any, turn: Any) -> str:
    try:
        call = _prepare(name, device := torch.device("cuda"))
    finally:
        everyone.wait()
    with turn:
        rounds = [_round(call, device) for _ in range(_ROUNDS)]
    return (
        " | ".join([f"| `{name}`", *(f"{statistics.median(ms) * 1e3:.0f}" for ms in zip(*rounds, strict=True))]) + " |"
    )


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("error: this benchmark needs a CUDA GPU")
    names, context = sys.argv[1:] or list(models.WORKLOADS), multiprocessing.get_context("spawn")
    print("| Workload | Whole call, µs | Dynamo | Ours, on top |")
    print("|---|--:|--:|--:|")
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        for row in pool.map(partial(_measure, everyone=manager.Barrier(len(names)), turn=manager.Lock()), names):
            print(row, flush=True)


if __name__ == "__main__":
    main()
