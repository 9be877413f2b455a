"""Times mma.sync alone, within sm_86's shared memory: a float16 product of 4096 cubed beside Triton's, and the UNet.

The libraries stay out of the race, because on Hopper they would use wgmma.
"""

import os
import tempfile
from functools import partial
from statistics import median

os.environ |= {"TORCH_TVM_CUDA_ARCH": "sm_86", "DISABLE_MMA_V3": "1"}

import torch
import triton
import triton.language as tl

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.dispatch.candidates import FAMILIES
from torch_tvm_backend.dispatch.turns import alone_on
from torch_tvm_backend.tools import models
from torch_tvm_backend.tools.bench.timing import time_calls

SIZE, BAND = 4096, 8
# (rows, columns, depth, stages, warps)
TILINGS = [(128, 128, 32, 4, 4), (128, 128, 64, 3, 4), (128, 256, 32, 4, 8), (256, 128, 32, 4, 8), (128, 256, 64, 3, 8)]


@triton.jit
def product(x, w, out, size: tl.constexpr, band: tl.constexpr, m: tl.constexpr, n: tl.constexpr, k: tl.constexpr):
    tile, in_band = tl.program_id(0), band * (size // n)
    rows = (tile // in_band * band + tile % band) * m + tl.arange(0, m)
    columns, depth = tile % in_band // band * n + tl.arange(0, n), tl.arange(0, k)
    sums = tl.zeros((m, n), tl.float32)
    for start in range(0, size, k):
        left = tl.load(x + rows[:, None] * size + start + depth[None, :])
        sums = tl.dot(left, tl.load(w + columns[None, :] * size + start + depth[:, None]), sums)
    tl.store(out + rows[:, None] * size + columns[None, :], sums.to(tl.float16))


def report(name, us):
    print(f"{2 * SIZE**3 / us / 1e6:4.0f} TFLOP/s  {name}")


def time_the_product():
    x, weight = torch.randn(2, SIZE, SIZE, dtype=torch.float16, device="cuda")
    out, want = torch.empty_like(x), x @ weight.T
    with observe() as compilations:
        torch.compile(torch.nn.functional.linear, backend="tvm", options={"strict": True})(x, weight)
    for trial in compilations[0].choices[0].trials:
        report(trial.label, trial.us)
    for m, n, k, stages, warps in TILINGS:

        def run(m=m, n=n, k=k, stages=stages, warps=warps):
            product[(SIZE**2 // (m * n),)](x, weight, out, SIZE, BAND, m, n, k, num_stages=stages, num_warps=warps)

        run()
        torch.testing.assert_close(out, want, rtol=1e-2, atol=0.5)
        with alone_on(x.device):
            report(f"Triton {m}x{n}x{k}, {stages} stages", triton.testing.do_bench(run, rep=5, warmup=1) * 1e3)


def time_the_unet():
    unet = models.load("unet_fp16_b1")
    call = partial(torch.compile(unet.module, backend="tvm", options={"strict": True, "freeze": True}), *unet.inputs)
    torch.testing.assert_close(call(), unet.module(*unet.inputs), rtol=2e-2, atol=2e-2)
    with alone_on(unet.device):
        print(f"{median(time_calls(call, 20, unet.device)[0] for _ in range(7)):.3f} ms  unet_fp16_b1")


if __name__ == "__main__":
    del FAMILIES["library"]
    print(torch.cuda.get_device_name())
    with torch.no_grad(), tempfile.TemporaryDirectory() as os.environ["TORCH_TVM_CACHE_DIR"]:
        time_the_product()
        time_the_unet()
