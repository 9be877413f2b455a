"""How compile time grows with a model's depth, and what serving many sequence lengths costs. Caches start empty."""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from torch_tvm_backend.compiler import observe

_WIDTH = 128
_LENGTHS = range(8, 208)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.project = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH)
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.project(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        return x + self.mlp(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Fusable(nn.Module):
    """An RMS norm, a gate and a masked softmax: no library op."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.rand(_WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normal = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain
        return x + (F.silu(normal) * x).masked_fill(x < -2, -1e4).softmax(-1)


def _stack(layer: type[nn.Module], count: int, device: str) -> nn.Module:
    return nn.Sequential(*(layer() for _ in range(count))).to(device)


@contextlib.contextmanager
def _compiled(model: nn.Module, dynamic: bool | None) -> Iterator[Callable[..., Any]]:
    torch._dynamo.reset()
    with tempfile.TemporaryDirectory() as folder:
        options: Any = {"strict": True, "cache_dir": folder}
        yield torch.compile(model, backend="tvm", dynamic=dynamic, options=options)


def _serve(model: Callable[..., Any], lengths: Iterable[int], device: str, batch: int = 1) -> list[float]:
    """The seconds that each call takes."""
    wait, seconds = torch.get_device_module(device).synchronize, []
    for length in lengths:
        x = torch.randn(batch, length, _WIDTH, device=device)
        wait()
        start = time.perf_counter()
        model(x)
        wait()
        seconds.append(time.perf_counter() - start)
    return seconds


def _memory(device: str) -> str:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    on_gpu = f" + {torch.cuda.memory_reserved() / 2**20:.0f} on the GPU" if device == "cuda" else ""
    return f"{resident / 2**20:.0f}{on_gpu}"


def depth(device: str) -> None:
    for layers in (10, 100):
        with _compiled(_stack(Layer, layers, device), False) as compiled, observe() as seen:
            (seconds,) = _serve(compiled, [64], device)
        print(f"{layers} layers: first call {seconds:.1f} s, of which this backend {seen[0].seconds:.1f} s")


def lengths(device: str) -> None:
    model = _stack(Layer, 10, device)
    eager = sum(_serve(model, _LENGTHS, device))
    with _compiled(model, False) as compiled:
        (cold,) = _serve(compiled, _LENGTHS[:1], device)
    print(f"200 lengths: eager {eager:.2f} s, one cold compile at a fixed shape {cold:.1f} s")
    for dynamic in (True, None):
        with _compiled(model, dynamic) as compiled, observe() as seen:
            seconds, memory = _serve(compiled, _LENGTHS, device), [_memory(device)]
            for _ in range(2):
                _serve(compiled, _LENGTHS, device)
                memory.append(_memory(device))
        total, ours = sum(seconds), sum(each.seconds for each in seen)
        print(
            f"  dynamic={dynamic}: {total:.1f} s = eager + {(total - eager) / cold:.1f} such compiles. "
            f"First call {seconds[0]:.1f} s, second {seconds[1]:.2f} s, the rest {sum(seconds[2:]):.2f} s; "
            f"{ours:.1f} s went into {len(seen)} programs. MB after each of 3 rounds: {', '.join(memory)}"
        )


def _in_turn(model: nn.Module, length: int, batch: int, calls: int, device: str) -> tuple[float, float]:
    """The median seconds of a call that is compiled for the length's range, and of one for that length alone."""
    with _compiled(model, False) as fixed:
        ranged = torch.compile(lambda x: model(x), backend="tvm", dynamic=False, options={"strict": True})
        torch._dynamo.mark_dynamic(first := torch.randn(batch, length, _WIDTH, device=device), 1)
        ranged(first)
        pairs = [[_serve(each, [length], device, batch)[0] for each in (ranged, fixed)] for _ in range(calls)]
    dynamic_s, fixed_s = map(statistics.median, zip(*pairs, strict=True))
    return dynamic_s, fixed_s


def ranges(device: str) -> None:
    for layer in (Layer, Fusable):
        for length in (40, 128):
            ranged, fixed = _in_turn(_stack(layer, 10, device), length, 512 if device == "cuda" else 4, 40, device)
            print(f"10 x {layer.__name__}, length {length}: {ranged * 1e3:.3f} ms, and {fixed * 1e3:.3f} ms if fixed")


def host(device: str) -> None:
    ranged, fixed = _in_turn(nn.ReLU(), 2, 1, 2000, device)
    print(f"One small op: {ranged * 1e6:.0f} µs, and {fixed * 1e6:.0f} µs if fixed, with Dynamo's guards")


@torch.no_grad()
def main() -> None:
    parts = {part.__name__: part for part in (depth, lengths, ranges, host)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    with _compiled(_stack(Layer, 1, arguments.device), True) as compiled:  # imports, and the libraries' start
        _serve(compiled, [32, 33], arguments.device)
    for name in arguments.only:
        parts[name](arguments.device)


if __name__ == "__main__":
    main()
