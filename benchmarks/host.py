"""Prints what a call costs the host, over a backend that does nothing.

python benchmarks/host.py                     the twelve workloads
python benchmarks/host.py stem7x7 timm:NAME   only these

Models compile side by side, and are timed alone. It needs a GPU, on which a call returns before its work is done.
"""

from __future__ import annotations

import copy
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

from torch_tvm_backend import models
from torch_tvm_backend.backend import compile_graph
from torch_tvm_backend.bench.compiling import compile_module, prepare_dynamo
from torch_tvm_backend.bench.contenders import Contender
from torch_tvm_backend.bench.timing import time_calls
from torch_tvm_backend.compiler import observe
from torch_tvm_backend.tuning.turns import alone_on

_ROUNDS, _CALLS = 41, 20
_inside = [0.0]  # seconds spent in our callable


@torch._dynamo.register_backend
def nothing(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    results = module(*inputs)
    return lambda *_: results


@torch._dynamo.register_backend
def clocked(module: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
    ours = compile_graph(module, inputs, options=options)

    def run(*args: Any) -> Any:
        start = time.perf_counter()
        results = ours(*args)
        _inside[0] += time.perf_counter() - start
        return results

    return run


def _prepare(name: str, device: torch.device) -> list[Any]:
    model, calls = models.load(name), []
    ours = [Contender("", backend, {"strict": True, "freeze": True}) for backend in ("tvm", "clocked", "tvm")]
    prepare_dynamo(4)
    for contender in (Contender("", "nothing"), *ours):
        calls.append(partial(compile_module(copy.deepcopy(model.module), contender), *model.inputs))
        with observe() as seen:
            calls[-1]()
        with alone_on(device):
            time_calls(calls[-1], 5, device)
    for replay in (replay for each in seen for replay in each.program.replays):
        replay.pinned = None  # the last stands for a caller whose addresses never recur
    return calls


def _round(calls: list[Any], device: torch.device) -> list[float]:
    _inside[0] = 0.0
    (_, dynamo), (whole, usual), _, (_, unpinned) = (time_calls(call, _CALLS, device) for call in calls)
    return [whole, dynamo, usual - dynamo, _inside[0] * 1e3 / (_CALLS + 1), unpinned - dynamo]


@torch.no_grad()
def _measure(name: str, everyone: Any, turn: Any) -> str:
    try:
        calls = _prepare(name, device := torch.device("cuda"))
    finally:
        everyone.wait()
    with turn:
        rounds = [_round(calls, device) for _ in range(_ROUNDS)]
    return (
        " | ".join([f"| `{name}`", *(f"{statistics.median(ms) * 1e3:.0f}" for ms in zip(*rounds, strict=True))]) + " |"
    )


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("error: this benchmark needs a CUDA GPU")
    names, context = sys.argv[1:] or list(models.WORKLOADS), multiprocessing.get_context("spawn")
    print("| Workload | Whole call, µs | Dynamo | Ours, on top | Of it, in our callable | Addresses never recur |")
    print("|---|--:|--:|--:|--:|--:|")
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        for row in pool.map(partial(_measure, everyone=manager.Barrier(len(names)), turn=manager.Lock()), names):
            print(row, flush=True)


if __name__ == "__main__":
    main()
