"""What a GPU model asks of the driver. The emulator builds the file, and `fake_cuda.c` answers."""

import pickle
import re
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
import torch
import tvm
from exported_models import Branches, run_python

import torch_tvm_backend
from torch_tvm_backend import compiler
from torch_tvm_backend.exporting import stages
from torch_tvm_backend.kernels.codegen.compile import device_module
from torch_tvm_backend.toolchain.build_job import BuildJob
from torch_tvm_backend.toolchain.builds import KernelStore

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is here")

CALLS = """
import ctypes, os, threading, numpy as np, torch_tvm_backend
for name in ("libcudart.so.13", "libcuda.so.1"):
    ctypes.CDLL(f"./{name}")
model, x = torch_tvm_backend.load("model.so", "cuda:1"), np.ones((1, 64, 8, 8), np.float16)
import tvm_ffi
def stage(name):
    print("stage", name, flush=True)
with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 1), 7):
    # The VM keeps its last result, so the output takes turns between two addresses.
    for name in ("plain", "staged", "sighted", "other", "own", "again"):
        stage(name)
        model(x)
    stage("given")
    model.run(x=x)
    given = model._held.inputs["x"].tensor
    stage("result")
    result = model(type(model.get_output(0))(given))
stage("consumers")
for stream in (5, None, -1):
    result.__dlpack__(stream=stream)
np.asarray(result)
stage("thread")
called = threading.Event()  # the child frees this thread's tensors before any hook tells it of the fork
def hold(model):  # it also keeps the model until the child's modules are gone, and `__del__` can do nothing
    model(x), called.set(), threading.Event().wait()
threading.Thread(target=hold, args=(model,), daemon=True).start()
called.wait()
stage("child")
if not os.fork():
    for call in (lambda: model(x), model._vm["reset"], lambda: torch_tvm_backend.load("model.so")):
        try:
            call()
        except RuntimeError as error:
            print("refused", "fork" in str(error), flush=True)
    sys.exit()
assert not os.wait()[1]
stage("end")
del model, given, result
"""

# The same plan as `torch.compile` runs it. PyTorch needs the real libcudart, and must not see the fake driver.
IN_PROCESS = """
import ctypes, os, pathlib, pickle, torch
ctypes.CDLL("../alone/libcuda.so.1")
import tvm_ffi
from torch_tvm_backend import launcher
from torch_tvm_backend.compat import torch_internals
from torch_tvm_backend.runtime.capture import build
from torch_tvm_backend.runtime.executable import Executable
from torch_tvm_backend.toolchain.built import BuiltKernels
tvm_ffi.register_global_func("tvm_callback_cuda_compile", lambda source: bytearray(source.encode()), True)
plan, target = pickle.loads(pathlib.Path("../plan").read_bytes())
for store in [BuiltKernels(pathlib.Path.cwd(), target) for _ in range(2)]:
    main = Executable(plan, {each.name: store.named(each.name) for each in plan.instructions})
assert main.needs_no_capture
frame = main.new_frame([torch.empty(2**20) for _ in range(plan.arguments)], main.new_arena())
def launch(lanes):
    frame.branches = lanes
    main.run(0, frame)
def refuse(lanes):
    raise RuntimeError("refused")
try:
    launcher.build_graph(refuse, 0)
except RuntimeError as error:
    print("stage", "refused" in str(error) and "direct", flush=True)
with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 1), 7):
    launch(None)
print("stage built", flush=True)
torch_internals.raw_stream = lambda device: 7
references = sys.getrefcount(launch)
graph = build(launch, 1, len(plan.instructions))
assert int(graph._executable) == 1 and sys.getrefcount(launch) == references
os._exit(0)  # cuda.bindings cannot work with the fake driver
"""


def build_fake_driver(folder):
    try:
        (header,) = (each.locate() for each in metadata.files("nvidia-cuda-runtime") if each.name == "cuda.h")
    except metadata.PackageNotFoundError:
        pytest.skip("needs cuda.h, from nvidia-cuda-runtime")
    tvms = Path(tvm.__file__).with_name("lib") / "libtvm_runtime_cuda.so"
    wanted = set(re.findall(r"\bcuda[A-Z]\w+", subprocess.check_output(["nm", "-Du", tvms], text=True)))
    stubs = (f"__attribute__((weak)) int {name}() {{ __builtin_trap(); }}" for name in wanted)
    (folder / "stubs.c").write_text("\n".join(stubs))
    (folder / "versions").write_text("libcudart.so.13 { cuda*; };")
    fake = [Path(__file__).with_name("fake_cuda.c"), f"-I{Path(header).parent}"]
    for name, sources in (
        ("libcudart.so.13", [*fake, "stubs.c", "-Wl,--version-script=versions"]),
        ("libcuda.so.1", ["-Wl,--no-as-needed", "libcudart.so.13"]),
        ("alone/libcuda.so.1", [*fake, "-DALWAYS_IN_CONTEXT"]),
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{Path(name).name}", "-o", name, *sources]
        subprocess.run(command, cwd=folder, check=True)


def test_launches_graphs_and_streams(cuda_like, unchecked, tmp_path, monkeypatch):
    def device_code(store, launch):
        job = store.job(launch)
        codes[job.name], jobs[job.name] = job.code(), job
        return device_module(codes[job.name], job.name, job.target)

    def clustered(job, real=BuildJob.code):
        code = real(job)
        code.cluster = 2 if code.tensor_maps else 1
        return code

    def write_library(path, given, *rest, real=stages.write_library):
        functions.extend(given)
        monkeypatch.setattr(BuildJob, "code", clustered)  # from here on no kernel runs, so any will do
        real(path, given, *rest)

    build_fake_driver(tmp_path)
    cuda_like("sm_90", cores=8)
    codes, jobs, functions = {}, {}, []
    monkeypatch.setattr(stages, "target_for", compiler.target_for)
    monkeypatch.setattr(stages, "write_library", write_library)
    monkeypatch.setattr(KernelStore, "device_code", device_code)
    x = torch.ones(1, 64, 8, 8).half()
    torch_tvm_backend.export(Branches().half().eval(), x, tmp_path / "model.so", {"strict": True, "tune": "off"})
    (tmp_path / "cache/kernels").mkdir(parents=True)
    for name, job in jobs.items():
        job.write(tmp_path / f"cache/kernels/{name}.so")
    (tmp_path / "plan").write_bytes(pickle.dumps((functions[0].variants[0].plan, job.target)))
    printed = run_python(CALLS, cwd=tmp_path) + run_python(IN_PROCESS, cwd=tmp_path / "cache")
    sections = f"stage load\n{printed}".split("stage ")[1:]
    log = {name: [line.split() for line in lines] for name, *lines in map(str.splitlines, sections)}

    def asked(stage, *kinds):
        lines = (line for line in log[stage] if line[0] in kinds)
        return [tuple(int(word) if word.lstrip("-").isdigit() else word for word in line[1:]) for line in lines]

    launches, lanes, edges = functions[0].variants[0].plan.instructions, {}, []
    for number, launch in enumerate(launches):
        edges += [(before, number, 1) for before in (*lanes.get(launch.stream, ()), *launch.waits)]
        lanes[launch.stream] = [number]
    used = [codes[launch.name] for launch in launches]
    assert len(lanes) > 1 and any(code.tensor_maps for code in used) and any(code.cluster > 1 for code in used)

    plain, bases = asked("plain", "launch"), {}
    for launch, code, (name, *numbers) in zip(launches, used, plain, strict=True):
        assert (name, *numbers[:3]) == (launch.name, code.blocks, code.threads, code.shared_bytes)
        addresses = dict(zip(code.memory, numbers[3:], strict=False))
        for (slot, offset), address in zip(launch.operands, addresses.values(), strict=True):
            assert bases.setdefault(slot, address - offset) == address - offset
        views = [each._view for each in code.tensor_maps]
        maps = [addresses[view.buffer] + view.offset * view.itemsize for view in views]
        assert numbers[3 + len(addresses) :] == maps
    assert asked("plain", "early") == [(7,)] * len(launches)
    assert {*asked("plain", "allow")} == {(code.shared_bytes,) for code in used if code.shared_bytes >= 48 * 1024}
    assert asked("own", "node") == plain and asked("own", "edge") == asked("staged", "edge") == edges
    assert asked("own", "cluster") == asked("plain", "cluster") == [(c.cluster,) for c in used if c.cluster > 1]
    assert asked("built", "node") == asked("direct", "launch") and asked("built", "edge") == edges
    assert [each[:4] for each in asked("direct", "launch")] == [each[:4] for each in plain]
    for kind in ("early", "cluster", "allow"):
        assert asked("direct", kind) == asked("plain", kind)
    assert log["again"] == [[each, "7"] for each in ("copy", "synchronize", "replay", "copy", "synchronize")]
    assert {*asked("given", "copy", "synchronize", "replay")} == {(7,)}

    ((stream, event),) = asked("result", "record")[-1:]
    assert stream == 7 and asked("consumers", "wait") == [(5, event), (1, event), (1, event)]
    assert log["child"] == [["refused", "True"]] * 3
    assert not any(asked(stage, "device") for stage in log)
