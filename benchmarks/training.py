"""Training steps (forward, backward and the optimizer) in eager and through this backend, as a markdown table."""

from __future__ import annotations

import argparse
import copy
import fnmatch
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.dispatch.turns import alone_on
from torch_tvm_backend.ir.steps import Call
from torch_tvm_backend.tools.bench.memory import MemoryMeter, release_unused_memory
from torch_tvm_backend.tools.bench.timing import time_calls, time_kernels

_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_LOSS_SCALE = 1024.0
_TOP_KERNELS = 25
_COLUMNS = (
    *("Case", "Eager, ms", "Ours, ms", "Speed-up", "Gradients against eager's"),
    *("Against float64, eager / ours", "Peak MB, eager / ours", "First step, s"),
)


@dataclass(frozen=True)
class Problem:
    model: nn.Module
    inputs: torch.Tensor
    labels: torch.Tensor
    optimizer: Callable[..., torch.optim.Optimizer]
    random: bool = False


class LanguageModel(nn.Module):
    def __init__(self, words: int, length: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(words, width), nn.Parameter(torch.randn(length, width))
        layer = partial(nn.TransformerEncoderLayer, activation="gelu", batch_first=True, norm_first=True)
        self.layers = nn.Sequential(*(layer(width, 8, 4 * width, dropout) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.layers(self.embed(tokens) + self.positions))).flatten(0, 1)


def resnet18(batch: int, small: bool) -> Problem:
    from torchvision import models

    batch, size = (batch // 8, 32) if small else (batch, 224)
    optimizer = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
    return Problem(models.resnet18(), torch.randn(batch, 3, size, size), torch.randint(1000, (batch,)), optimizer)


def transformer(dropout: float, small: bool) -> Problem:
    batch, length, words, width, layers = (4, 16, 64, 64, 2) if small else (32, 128, 4096, 512, 6)
    model, tokens = LanguageModel(words, length, width, layers, dropout), torch.randint(words, (batch, length))
    return Problem(model, tokens, tokens.roll(1).flatten(), partial(torch.optim.AdamW, lr=1e-4), dropout > 0)


_PROBLEMS = {
    "resnet18_b32": partial(resnet18, 32),
    "resnet18_b128": partial(resnet18, 128),
    "transformer": partial(transformer, 0.0),
    "transformer_dropout": partial(transformer, 0.1),
}
CASES = [f"{problem}_{precision}" for problem in _PROBLEMS for precision in _PRECISIONS]


class Trainer:
    """One contender, with its own weights and optimizer."""

    def __init__(
        self, problem: Problem, device: torch.device, autocast: torch.dtype | None, dtype: torch.dtype = torch.float32
    ) -> None:
        self.model = copy.deepcopy(problem.model).to(device, dtype)
        self.forward: Callable[..., torch.Tensor] = self.model
        self._inputs = problem.inputs.to(device, dtype if problem.inputs.is_floating_point() else None)
        self._labels, self._optimizer = (
            problem.labels.to(device),
            problem.optimizer(self.model.parameters(), fused=True),
        )
        self._autocast = partial(torch.autocast, device.type, autocast, enabled=autocast is not None)
        self._scaler = torch.amp.GradScaler(device.type, _LOSS_SCALE, enabled=autocast == torch.float16)

    def _backward(self) -> None:
        with self._autocast():
            loss = F.cross_entropy(self.forward(self._inputs), self._labels)
        self._scaler.scale(loss).backward()

    def gradients(self) -> torch.Tensor:
        torch.manual_seed(0)
        self._backward()
        joined = torch.cat([weight.grad.flatten() for weight in self.model.parameters() if weight.grad is not None])
        self._optimizer.zero_grad()
        return joined.cpu().double() / self._scaler.get_scale()

    def step(self) -> None:
        self._backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()


def _error(got: torch.Tensor, want: torch.Tensor) -> str:
    return f"{float((got - want).norm() / want.norm()):.1e}"


def _peak(trainer: Trainer, meter: MemoryMeter) -> str:
    for _ in range(3):
        trainer.step()
    peak = meter.peak_bytes(trainer.step)
    return "-" if peak is None else f"{peak / 1e6:.0f}"


def _profile(title: str, trainer: Trainer, device: torch.device) -> str:
    # One step at a time, or the host would wait for room in the GPU's queue.
    host = statistics.median(time_calls(trainer.step, 1, device)[1] for _ in range(9))
    kernels = time_kernels(trainer.step, device)
    lines = [f"{title}: host {host:.2f} ms, kernels {sum(kernels.values()) / 1e3:.2f} ms for each step"]
    return "\n".join(lines + [f"{us:10.1f} us  {name}" for name, us in list(kernels.items())[:_TOP_KERNELS]])


def measure(case: str, arguments: argparse.Namespace) -> list[str]:
    """The table's row. Profiles go to stderr."""
    name, _, precision = case.rpartition("_")
    device, autocast = torch.empty(0, device=arguments.device).device, _PRECISIONS[precision]
    torch._dynamo.reset()
    torch.manual_seed(0)
    problem = _PROBLEMS[name](arguments.small or device.type == "cpu")
    with alone_on(device):
        exact = None if problem.random else Trainer(problem, device, None, torch.float64).gradients()
        meter, eager = MemoryMeter(device), Trainer(problem, device, autocast)
        want, peaks = eager.gradients(), [_peak(eager, meter)]

    meter, ours, start = MemoryMeter(device), Trainer(problem, device, autocast), time.perf_counter()
    options: Any = {"strict": True, "tune": arguments.tune}
    ours.forward = torch.compile(ours.model, backend="tvm", options=options)
    with observe() as seen:
        got = ours.gradients()  # outside the lock, so that others may time while this builds
    seconds = time.perf_counter() - start

    with alone_on(device):
        peaks.append(_peak(ours, meter))
        rounds = [
            [time_calls(each.step, arguments.steps, device)[0] for each in (eager, ours)]
            for _ in range(arguments.rounds)
        ]
        if arguments.profile:
            for graph in (compilation.graph for compilation in seen):
                calls = sum(isinstance(step, Call) for step in graph.steps)
                print(f"{case}: a graph of {len(graph.steps) - calls} launches and {calls} calls", file=sys.stderr)
            for title, trainer in (("eager", eager), ("ours", ours)):
                print(_profile(f"{case}, {title}", trainer, device), file=sys.stderr)
    theirs, mine = map(statistics.median, zip(*rounds, strict=True))
    accuracy = "-" if exact is None else f"{_error(want, exact)} / {_error(got, exact)}"
    times = f"{theirs:.2f}", f"{mine:.2f}", f"{theirs / mine:.2f}"
    return [f"`{case}`", *times, _error(got, want), accuracy, " / ".join(peaks), f"{seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["*"], help=f"names or patterns; by default {', '.join(CASES)}")
    parser.add_argument("--tune", choices=["off", "quick", "full"], default="quick")
    parser.add_argument("--profile", action="store_true", help="also print host times and the longest kernels")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--small", action="store_true", help="the toy sizes that the CPU always gets")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=10, help="in each round")
    arguments = parser.parse_args()
    if unknown := [pattern for pattern in arguments.cases if not fnmatch.filter(CASES, pattern)]:
        parser.error(f"no case matches {', '.join(unknown)}")
    print(f"| {' | '.join(_COLUMNS)} |\n|---|{'--:|' * (len(_COLUMNS) - 1)}", flush=True)
    for case in dict.fromkeys(case for pattern in arguments.cases for case in fnmatch.filter(CASES, pattern)):
        print(f"| {' | '.join(measure(case, arguments))} |", flush=True)
        release_unused_memory(torch.device(arguments.device))


if __name__ == "__main__":
    main()
