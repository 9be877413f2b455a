"""Times ResNet-50 at batch 64 on a GPU: quantized by PT2E around every layer, and in float16."""

import sys
from functools import partial
from pathlib import Path
from statistics import median

import torch

from torch_tvm_backend.dispatch.turns import alone_on
from torch_tvm_backend.tools import models
from torch_tvm_backend.tools.bench.timing import time_calls

sys.path.append(str(Path(__file__).parents[1] / "tests/quantized"))
from static_quantization import converted


@torch.no_grad()
def main():
    half, full = (models.load("resnet50_fp16_b64", dtype=dtype) for dtype in ("float16", "float32"))
    want, calls = full.module(*full.inputs), {}
    contenders = {"float16": (half.module, half.inputs), "int8": (converted(full.module, *full.inputs), full.inputs)}
    for name, (model, inputs) in contenders.items():
        calls[name] = partial(torch.compile(model, backend="tvm", options={"strict": True, "freeze": True}), *inputs)
        ours, eager = (float((got - want).norm() / want.norm()) for got in (calls[name](), model(*inputs)))
        print(f"{name}: off by {ours:.2g} from float32, and eager by {eager:.2g}")
    with alone_on(full.device):
        rounds = [[time_calls(call, 20, full.device)[0] for call in calls.values()] for _ in range(8)][1:]
    times = (f"{name} {median(each):.3f} ms" for name, each in zip(calls, zip(*rounds, strict=True), strict=True))
    print(f"{torch.cuda.get_device_name()}: {', '.join(times)}")


if __name__ == "__main__":
    main()
