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
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

from torch_tvm_backend import models
from torch_tvm_backend.bench.compiling import compile_module, prepare_dynamo
from torch_tvm_backend.bench.contenders import Contender
from torch_tvm_backend.bench.timing import time_calls
from torch_tvm_backend.compiler import observe
from torch_tvm_backend.tuning.turns import alone_on

_ROUNDS, _CALLS = 15, 20


@torch._dynamo.register_backend
def nothing(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    results = module(*inputs)
    return lambda *_: results


@torch.no_grad()
def _prepare(name: str) -> list[Any]:
    model, calls = models.load(name), []
    contenders = [
        Contender("", "nothing"),
        *(Contender("", "tvm", {"strict": True, "freeze": f}) for f in (True, False)),
    ]
    prepare_dynamo(4)
    for contender in (*contenders, contenders[1]):
        calls.append(partial(compile_module(copy.deepcopy(model.module), contender), *model.inputs))
        with observe() as seen:
            calls[-1]()
        with alone_on(torch.device("cuda")):
            time_calls(calls[-1], 5, torch.device("cuda"))
    for replay in (replay for each in seen for replay in each.program.replays):
        replay.pinned = None  # the last stands for a caller whose addresses never recur
    return calls


@torch.no_grad()
def _measure(name: str, everyone: Any) -> str:
    try:
        calls = _prepare(name)
    finally:
        everyone.wait()
    with alone_on(device := torch.device("cuda")):
        rounds = [[time_calls(call, _CALLS, device) for call in calls] for _ in range(_ROUNDS)]
    everyone.wait()
    dynamo, *ours = (statistics.median(host for _, host in each) * 1e3 for each in zip(*rounds, strict=True))
    whole = statistics.median(times[1][0] for times in rounds) * 1e3
    return f"| `{name}` | {whole:.0f} | {dynamo:.0f} | " + " | ".join(f"{us - dynamo:.0f}" for us in ours) + " |"


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("error: this benchmark needs a CUDA GPU")
    names, context = sys.argv[1:] or list(models.WORKLOADS), multiprocessing.get_context("spawn")
    print("| Workload | Whole call, µs | Dynamo | Ours with `freeze` | Default options | Addresses never recur |")
    print("|---|--:|--:|--:|--:|--:|")
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        for row in pool.map(partial(_measure, everyone=manager.Barrier(len(names))), names):
            print(row, flush=True)


if __name__ == "__main__":
    main()
