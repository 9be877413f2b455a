"""Measures exported models.

python benchmarks/deployment.py cpu [--threads N]   # beside eager, ONNX Runtime and AOTInductor
python benchmarks/deployment.py peers [--threads N] [--keep FOLDER]   # MiniLM's traffic and ResNet-50, in one process
python benchmarks/deployment.py start [--device cuda]   # from a process's start to ResNet-50's first answer
python benchmarks/deployment.py gpu [WORKLOAD ...]   # from C++, beside torch.compile with freeze
"""

import argparse
import copy
import importlib.util
import math
import os
import random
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


class Encoder(torch.nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        self.model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def forward(self, ids, mask):
        return self.model(ids, attention_mask=mask).last_hidden_state


def text_requests():
    """Batches of 1 to 32 and lengths of 8 to 512, both log-uniform, with at most 2,048 tokens in a request."""
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)

    def between(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def request(batch, length):
        used = torch.randint(length // 2, length + 1, (batch, 1), generator=generator)
        return torch.randint(1000, 20000, (batch, length), generator=generator), (torch.arange(length) < used).long()

    sizes = [(between(1, 32), between(8, 512)) for _ in range(100)]
    return [request(batch, length) for batch, length in sizes if batch * length <= 2048][:24]


def peer_files(folder):
    """For each case: the float32 model, its requests, our file and the peers'. Files in `folder` are used again."""
    import timm
    from onnxruntime.quantization import quantize_dynamic
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    def made(name, write):
        if not (folder / name).exists():
            write(folder / name)
        return folder / name

    def both(name, model, example, ranges=None):
        how = {"dynamic_shapes": ranges}
        ours = made(f"{name}.so", lambda path: torch_tvm_backend.export(model, example, path, {"strict": True}, **how))
        return ours, made(f"{name}.onnx", lambda path: torch.onnx.export(model, example, path, verbose=False, **how))

    def in_int8(path):
        aten = torch.library.Library("aten", "IMPL")  # export checks against eager, whose product may be a scalar loop
        aten.impl("_int_mm", lambda x, weight: (x.double() @ weight.double()).int(), "CPU")
        quantize_(model := copy.deepcopy(encoder), Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
        torch_tvm_backend.export(model, example, path, {"strict": True}, dynamic_shapes=ranges)

    def onnx_in_int8(path):
        import onnx

        graph = onnx.load(theirs)
        del graph.graph.value_info[:]  # the quantizer's own inference of shapes disagrees with the exporter's
        quantize_dynamic(graph, path, op_types_to_quantize=["MatMul"], per_channel=True)

    encoder, requests = Encoder().eval(), text_requests()
    example = torch.randint(1000, 20000, (4, 64)), torch.ones(4, 64, dtype=torch.int64)
    ranges = [{0: torch.export.Dim("batch", min=1, max=32), 1: torch.export.Dim("length", min=2, max=512)}] * 2
    resnet, images = timm.create_model("resnet50.a1_in1k", pretrained=True).eval(), [(torch.randn(1, 3, 224, 224),)] * 8
    yield "ResNet-50, float32", resnet, images, *both("resnet50", resnet, images[0])
    ours, theirs = both("minilm", encoder, example, ranges)
    yield "MiniLM, float32", encoder, requests, ours, theirs
    yield "MiniLM, int8", encoder, requests, made("minilm8.so", in_int8), made("minilm8.onnx", onnx_in_int8)


def peer_runners(ours, theirs, threads):
    import onnxruntime
    import openvino

    options, exported = onnxruntime.SessionOptions(), torch_tvm_backend.load(ours)
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(theirs, options)
    names = [each.name for each in session.get_inputs()]
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(theirs, "CPU", settings).create_infer_request()
    return {
        "exported": lambda arrays: exported(*arrays),
        "ONNX Runtime": lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0],
        "OpenVINO": lambda arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0],
    }


def compiled_runner(model):
    compiled = torch.compile(model, backend="tvm", options={"freeze": True, "strict": True, "background": False})

    def run(arrays):
        tensors = [torch.from_numpy(array) for array in arrays]
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, (0, 1))
        return compiled(*tensors).numpy()

    return run


def beside_peers(folder, threads, rounds):
    """In interleaved rounds. One thread is timed by the process's CPU time, which other work disturbs less."""
    torch.set_num_threads(threads)
    os.environ["TVM_NUM_THREADS"], clock = str(threads), time.process_time if threads == 1 else time.perf_counter
    print(f"{threads} threads, {clock.__name__}; ms for a request: median of {rounds} rounds (least, most)")
    for name, model, requests, *files in peer_files(folder):
        runners, arrays = peer_runners(*files, threads), [[x.numpy() for x in each] for each in requests]
        if name == "MiniLM, float32":
            runners["torch.compile"] = compiled_runner(model)
        times, want = {runner: [] for runner in runners}, model(*requests[0]).numpy()
        for _ in range(rounds + 1):
            for runner, run in runners.items():
                time.sleep(0.2)  # for the last runner's threads to stop spinning
                start = clock()
                for each in arrays:
                    run(each)
                times[runner].append((clock() - start) * 1e3 / len(arrays))
        for runner, (_, *each) in times.items():
            error = np.linalg.norm(runners[runner](arrays[0]) - want) / np.linalg.norm(want)
            ratio = np.median(np.divide(each, times["exported"][1:]))
            spread = f"{np.median(each):7.2f} ({min(each):.2f}, {max(each):.2f})"
            print(f"{name:19} {runner:13} {spread}, {ratio:.2f} times the export's, off by {error:.1e}", flush=True)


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
    parser.add_argument("what", choices=["cpu", "peers", "start", "gpu"])
    parser.add_argument("workloads", nargs="*", default=list(models.WORKLOADS))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--runners", nargs="+", choices=list(RUNNERS), default=list(RUNNERS))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--keep", type=Path, help="a folder for the files of `peers`, which a later run uses again")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        if given.what == "cpu":
            on_cpu(Path(scratch), given.threads, given.runners)
        elif given.what == "peers":
            (folder := given.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
            beside_peers(folder, given.threads, given.rounds)
        elif given.what == "start":
            first_answer(Path(scratch), given.device)
        else:
            on_gpu(Path(scratch), given.workloads)
