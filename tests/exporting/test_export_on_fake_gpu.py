"""What a GPU model asks of the driver. The emulator builds the file, and `fake_cuda.c` answers."""

import pickle

import pytest
import torch
from exported_models import Branches, build_fake_driver, run_python
from torch import nn
from torch.export import Dim

import torch_tvm_backend
from torch_tvm_backend import compiler
from torch_tvm_backend.exporting import stages, tables
from torch_tvm_backend.ir.size import Size
from torch_tvm_backend.kernels.codegen.compile import device_module
from torch_tvm_backend.runtime.formulas import formula, locator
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

SIZED_CALLS = """
import ctypes, numpy as np, torch_tvm_backend
for name in ("libcudart.so.13", "libcuda.so.1"):
    ctypes.CDLL(f"./{name}")
model = torch_tvm_backend.load("model.so", "cuda:1")
from torch_tvm_backend.executor.arrays import Buffer, buffer_for
x, y = (Buffer([2**12, 64], "float32", model._device) for _ in range(2))
def stage(name, *sizes):
    print("stage", name, flush=True)
    for rows in sizes:
        tensors = (buffer_for([rows, 64], "float32", model._device, each).tensor for each in (x, y))
        model._functions["main_into"](*tensors)
stage("new", 600)
stage("staged", 600)
stage("replayed", *[600] * 15)
stage("own", 600)
stage("again", 600)
stage("other", 2000)
stage("filling", 513, 513, 514, 514)
stage("turns", *[515, 600, 513, 514] * 40)
stage("waiting", *[516] * 16)
stage("earned", 516)
stage("sweep", *range(700, 2049))
stage("kept", 516)
stage("numpy")
assert [model(np.ones((rows, 64), np.float32)).shape for rows in (900, 513)] == [(900, 64), (513, 64)]
stage("end")
del model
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


@pytest.fixture
def built(cuda_like, unchecked, tmp_path, monkeypatch):
    """What an export goes on to build: its kernels' code and jobs by name, and its functions."""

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
    return codes, jobs, functions


def by_stage(printed):
    sections = f"stage load\n{printed}".split("stage ")[1:]
    log = {name: [line.split() for line in lines] for name, *lines in map(str.splitlines, sections)}

    def asked(stage, *kinds):
        lines = (line for line in log[stage] if line[0] in kinds)
        return [tuple(int(word) if word.lstrip("-").isdigit() else word for word in line[1:]) for line in lines]

    return log, asked


def test_launches_graphs_and_streams(built, tmp_path):
    codes, jobs, functions = built
    x = torch.ones(1, 64, 8, 8).half()
    torch_tvm_backend.export(Branches().half().eval(), x, tmp_path / "model.so", {"strict": True, "tune": "off"})
    (tmp_path / "cache/kernels").mkdir(parents=True)
    for name, job in jobs.items():
        job.write(tmp_path / f"cache/kernels/{name}.so")
    (tmp_path / "plan").write_bytes(pickle.dumps((functions[0].variants[0].plan, job.target)))
    log, asked = by_stage(run_python(CALLS, cwd=tmp_path) + run_python(IN_PROCESS, cwd=tmp_path / "cache"))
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


class Standardized(nn.Module):
    """Its temporaries grow with the rows, so their places in the arena move."""

    def forward(self, x):
        return x - x.mean(1, keepdim=True).flip(0) * x.amax(0)


def test_sizes_that_recur_get_graphs_within_a_budget(built, tmp_path, monkeypatch):
    (codes, _, functions), budget = built, 4  # in graphs
    monkeypatch.setattr(tables, "MAX_NODES", budget * (nodes := 3))
    options, rows = {"strict": True, "tune": "off"}, Dim("rows", min=513, max=2048)
    torch_tvm_backend.export(
        Standardized(), torch.ones(513, 64), tmp_path / "model.so", options, dynamic_shapes=[{0: rows}]
    )
    (variant,) = functions[0].variants
    plan, (log, asked) = variant.plan, by_stage(run_python(SIZED_CALLS, cwd=tmp_path))
    assert len(plan.instructions) == nodes and plan.varying_offsets()

    bases = {}
    for stage, rows in (("new", 600), ("other", 2000)):
        point = locator(plan)([rows])
        assert point[-1] <= variant.arena_bytes and not asked(stage, "build", "replay", "copy")
        for launch, (name, blocks, _, _, *arguments) in zip(plan.instructions, asked(stage, "launch"), strict=True):
            assert (name, blocks) == (launch.name, formula(codes[name].blocks)(point))
            addresses = [each for each in arguments if each > 2**20]
            for (slot, offset), address in zip(launch.operands, addresses, strict=True):
                base = address - (formula(offset)(point) if isinstance(offset, Size) else offset)
                assert bases.setdefault(slot, base) == base
    assert asked("own", "node") == asked("new", "launch")

    def counts(stage):
        return [len(asked(stage, kind)) for kind in ("launch", "build", "replay", "copy", "destroy")]

    assert counts("staged") == [0, 1, 1, 2, 0] and counts("replayed") == [0, 0, 15, 30, 0]
    assert counts("own") == [0, 1, 1, 0, 0] and counts("again") == [0, 0, 1, 0, 0]
    assert counts("filling") == [2 * nodes, 2, 2, 4, 0]
    # The budget is spent. A size that takes turns with the others displaces none, and one that outlasts them does.
    assert counts("turns") == [40 * nodes, 0, 120, 160, 0]
    assert counts("waiting") == [16 * nodes, 0, 0, 0, 0] and counts("earned") == [0, 1, 1, 2, 2]
    assert counts("sweep") == [1349 * nodes, 0, 0, 0, 0] and counts("kept")[0] == 0
    alive = set()
    for kind, number, *_ in (line for stage in log.values() for line in stage if line[0] in ("build", "destroy")):
        (alive.add if kind == "build" else alive.remove)(number)
        assert len(alive) <= budget
    assert not alive
