"""Measures starts and stalls under torch.compile. Each figure comes from a process of its own.

python benchmarks/serving.py starts     the first call on empty and on warm caches, beside Inductor's
python benchmarks/serving.py requests   600 requests of varying length to MiniLM, from an empty cache
"""

import argparse
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

import torch

CACHES = ("TORCH_TVM_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
LENGTHS, REQUESTS = range(8, 128, 3), 600


def minilm(device):
    import transformers

    return transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval().to(device)


def tokens(length, device):
    ids = torch.randint(1000, 20000, (1, length), device=device)
    return ids, torch.ones_like(ids)


def seconds(function, inputs, device):
    start = time.perf_counter()
    with torch.no_grad():
        function(*inputs)
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def first_call(name, backend, device):
    from torchvision.models import resnet50

    is_text = name == "MiniLM, dynamic"
    model = minilm(device) if is_text else resnet50().eval().to(device)
    inputs = tokens(32, device) if is_text else (torch.randn(1, 3, 224, 224, device=device),)
    return seconds(torch.compile(model, backend=backend, dynamic=is_text), inputs, device)


def requests(device):
    compiled, rng = (
        torch.compile(minilm(device), backend="tvm", dynamic=True, options={"strict": True}),
        random.Random(0),
    )
    times = defaultdict(list)
    for number in range(REQUESTS):
        length = rng.choice(LENGTHS)
        taken = seconds(compiled, tokens(length, device), device)
        if number >= 2:
            times[length].append(taken)
    ratios = sorted(each / statistics.median(same) for same in times.values() for each in same)
    typical = statistics.median(each for same in times.values() for each in same) * 1e3
    return (
        f"median {typical:.1f} ms; over its length's median: 99th percentile {ratios[-6]:.1f}, worst {ratios[-1]:.1f}"
    )


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def on_empty_caches(function, *args, times=1):
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update({name: f"{folder}/{name}" for name in CACHES})
        return [in_new_process(function, *args) for _ in range(times)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["starts", "requests"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    given = parser.parse_args()
    if given.what == "requests":
        return print(*on_empty_caches(requests, given.device))
    for name in ("ResNet-50", "MiniLM, dynamic"):
        for backend in ("tvm", "inductor"):
            cold, *warm = on_empty_caches(first_call, name, backend, given.device, times=4)
            print(f"{name:16} {backend:9} cold {cold:5.1f} s, warm {statistics.median(warm):4.1f} s", flush=True)


if __name__ == "__main__":
    main()
