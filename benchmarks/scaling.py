"""How compile time grows with a model's depth, and what serving many sequence lengths costs. Caches start empty."""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from torch_tvm_backend.compiler import observe

_WIDTH = 128


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.project = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH)
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.project(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        return x + self.mlp(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


def _serve(model: Callable[..., Any], lengths: Iterable[int], device: str) -> float:
    start = time.perf_counter()
    for length in lengths:
        model(torch.randn(1, length, _WIDTH, device=device)).cpu()
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    with tempfile.TemporaryDirectory() as folder:

        def fresh(layers: int, name: str, dynamic: bool = False) -> tuple[nn.Module, Callable[..., Any]]:
            torch._dynamo.reset()
            model = nn.Sequential(*(Layer() for _ in range(layers))).to(device)
            options: Any = {"strict": True, "cache_dir": f"{folder}/{name}"}
            return model, torch.compile(model, backend="tvm", dynamic=dynamic, options=options)

        _serve(fresh(1, "imports")[1], [32], device)
        for layers in (10, 100):
            with observe() as seen:
                seconds = _serve(fresh(layers, str(layers))[1], [64], device)
            print(f"{layers} layers: first call {seconds:.1f} s, of which this backend {seen[0].seconds:.1f} s")

        model, compiled = fresh(10, "lengths", dynamic=True)
        cold = _serve(compiled, [8], device)
        ours, eager = (_serve(each, range(9, 208), device) for each in (compiled, model))
        print(f"200 lengths: first call {cold:.1f} s, the other 199 {ours:.1f} s (eager {eager:.1f} s)")


if __name__ == "__main__":
    main()
