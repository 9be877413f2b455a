"""Measures exported models. Each figure comes from a process of its own.

python benchmarks/deployment.py cpu [--threads N]   # beside eager, ONNX Runtime and AOTInductor
python benchmarks/deployment.py start [--device cuda]   # from a process's start to ResNet-50's first answer
python benchmarks/deployment.py gpu [WORKLOAD ...]   # from C++, beside torch.compile with freeze
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import torch_tvm_backend
from torch_tvm_backend.dispatch.turns import alone_on
from torch_tvm_backend.errors import ExportError
from torch_tvm_backend.tools import models
from torch_tvm_backend.tools.models.blueprint import tensors_in

ROOT = Path(__file__).parents[1]
TIMING = """
import sys, time, numpy as np
inputs = dict(np.load(sys.argv[2]))
{}
np.save(sys.argv[3], run())
times = []
for _ in range(100):
    start = time.perf_counter(); run(); times.append(time.perf_counter() - start)
print(np.median(times))
"""
WITH_TORCH = "import torch; torch.set_grad_enabled(False); tensors = list(map(torch.from_numpy, inputs.values()))\n"
RUNNERS = {
    "eager": WITH_TORCH + "model = torch.load(sys.argv[1], weights_only=False); run = lambda: model(*tensors)[0]",
    "exported": "import torch_tvm_backend; model = torch_tvm_backend.load(sys.argv[1])\n"
    "run = lambda: model(*inputs.values())[0]",
    "ONNX Runtime": "import os, onnxruntime as ort; options = ort.SessionOptions()\n"
    "options.intra_op_num_threads = int(os.environ['OMP_NUM_THREADS'])\n"
    "session = ort.InferenceSession(sys.argv[1], options)\n"
    "feed = dict(zip((each.name for each in session.get_inputs()), inputs.values()))\n"
    "run = lambda: session.run(None, feed)[0].reshape(-1)",
    "AOTInductor": WITH_TORCH + "import torch._inductor; model = torch._inductor.aoti_load_package(sys.argv[1])\n"
    "run = lambda: model(*tensors)[0]",
}
FIRST_ANSWER = """
import sys, numpy as np, torch_tvm_backend
torch_tvm_backend.load(sys.argv[1])(np.zeros((1, 3, 224, 224), sys.argv[2]))
print(flush=True)
"""
CUDA_START = """
import ctypes
driver = ctypes.CDLL("libcuda.so.1")
assert not driver.cuInit(0) and not driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
print(flush=True)
"""


def pretrained():
    import timm
    import transformers

    yield "ResNet-18", timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), (torch.randn(1, 3, 224, 224),)
    encoder = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", return_dict=False)
    ids = torch.randint(1000, 20000, (1, 128))
    yield "MiniLM, 128 tokens", encoder.eval(), (ids, torch.ones_like(ids))


def write_for(runner, model, inputs, stem):
    if runner == "eager":
        torch.save(model, f"{stem}.pt")
        return f"{stem}.pt"
    if runner == "exported":
        return torch_tvm_backend.export(model, inputs, f"{stem}.so", {"strict": True})
    if runner == "ONNX Runtime":
        torch.onnx.export(model, inputs, f"{stem}.onnx", verbose=False)
        return f"{stem}.onnx"
    import torch._inductor as inductor

    program, settings = torch.export.export(model, inputs), {"freezing": True}
    return inductor.aoti_compile_and_package(program, package_path=f"{stem}.pt2", inductor_configs=settings)


def on_cpu(folder, threads, runners):
    torch.set_num_threads(threads)
    environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "TVM_NUM_THREADS"), str(threads))
    for number, (name, model, inputs) in enumerate(pretrained()):
        np.savez(folder / "inputs.npz", *(tensor.numpy() for tensor in inputs))
        want = model(*inputs)[0].numpy().ravel()
        for runner in runners:
            if runner == "ONNX Runtime" and not all(map(importlib.util.find_spec, ("onnxruntime", "onnxscript"))):
                print(f"{name:20} {runner:14} needs onnxruntime and onnxscript")
                continue
            files = (
                write_for(runner, model, inputs, folder / f"model{number}"),
                folder / "inputs.npz",
                folder / "out.npy",
            )
            seconds = subprocess.check_output(
                [sys.executable, "-c", TIMING.format(RUNNERS[runner]), *files], env=environment
            )
            error = np.linalg.norm(np.load(files[2]).ravel() - want) / np.linalg.norm(want)
            print(f"{name:20} {runner:14} {float(seconds) * 1e3:7.2f} ms, off by {error:.1e}", flush=True)


def seconds_to_first_line(*arguments):
    def once():
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, "-c", *arguments], stdout=subprocess.PIPE) as process:
            assert process.stdout.readline(), "the process failed"
            return time.perf_counter() - start

    return np.median([once() for _ in range(3)])


def first_answer(folder, device):
    dtype = "float16" if device == "cuda" else "float32"
    model = models.load("resnet50_fp16_b1", dtype=dtype, device=device)
    path = torch_tvm_backend.export(model.module, model.inputs, folder / "resnet50.so", {"strict": True})
    print(f"ResNet-50's first answer: {seconds_to_first_line(FIRST_ANSWER, path, dtype):.2f} s")
    if device == "cuda":
        print(f"A process that only starts CUDA: {seconds_to_first_line(CUDA_START):.2f} s")


def build_example(folder):
    packages = Path(importlib.util.find_spec("tvm").origin).parents[1]
    libraries = ["tvm_ffi/lib/libtvm_ffi.so", "tvm/lib/libtvm_runtime.so", "tvm/lib/libtvm_runtime_cuda.so"]
    flags = ["-O1", "-std=c++17", f"-I{packages}/tvm_ffi/include", "-Wl,--no-as-needed,--allow-shlib-undefined"]
    source = ROOT / "examples/cpp/run_model.cc"
    subprocess.run(
        ["c++", *flags, source, *(packages / each for each in libraries), "-o", folder / "run_model"], check=True
    )
    search = [packages / "tvm/lib", packages / "tvm_ffi/lib", Path(torch.__file__).parents[1] / "nvidia/cu13/lib"]
    return os.environ | {"LD_LIBRARY_PATH": ":".join([*map(str, search), os.environ.get("LD_LIBRARY_PATH", "")])}


def milliseconds(run, runs):
    """As the C++ example times it."""
    times = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(runs):
            run()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3 / runs)
    return min(times)


def compare_on_gpu(folder, name, environment):
    model = models.load(name, device="cuda")
    path = torch_tvm_backend.export(model.module, model.inputs, folder / f"{name}.so", {"strict": True})
    print(f"{name} is exported, and matches eager", flush=True)
    files = [f"input{number}.bin" for number in range(len(tensors_in(model.inputs)))]
    for file, tensor in zip(files, tensors_in(model.inputs), strict=True):
        tensor.contiguous().view(-1).view(torch.uint8).cpu().numpy().tofile(folder / file)
    torch._dynamo.reset()
    compiled = torch.compile(model.module, backend="tvm", options={"freeze": True, "strict": True})
    loaded = torch_tvm_backend.load(path)
    calls = [lambda run=run, inputs=model.inputs: run(*inputs) for run in (loaded, compiled)]
    runs = max(3, int(30 / max(milliseconds(call, 3) for call in calls)))
    with alone_on(model.device):
        command = [folder / "run_model", path, "--time", str(runs), *files]
        native = float(subprocess.check_output(command, cwd=folder, env=environment).split()[0])
        python, peer = (milliseconds(call, runs) for call in calls)
    print(
        f"{name:22} {native:8.4f} {python:8.4f} {peer:8.4f}   C++ takes {native / peer:.2f} times as long",
        flush=True,
    )


def on_gpu(folder, workloads):
    environment = build_example(folder)
    print(f"{torch.cuda.get_device_name()}; milliseconds from C++, through load() and through torch.compile")
    for name in workloads:
        try:
            compare_on_gpu(folder, name, environment)
        except ExportError as error:
            print(f"{name}: {error}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["cpu", "start", "gpu"])
    parser.add_argument("workloads", nargs="*", default=list(models.WORKLOADS))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--runners", nargs="+", choices=list(RUNNERS), default=list(RUNNERS))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        if given.what == "cpu":
            on_cpu(Path(scratch), given.threads, given.runners)
        elif given.what == "start":
            first_answer(Path(scratch), given.device)
        else:
            on_gpu(Path(scratch), given.workloads)
