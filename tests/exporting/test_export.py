"""One exported file, used in every way."""

import copy
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from exported_models import Tally, build_cpp_example, run_python, tally_inputs
from torch.testing import assert_close

import torch_tvm_backend


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def exported(request, tmp_path_factory):
    device, path = request.param, tmp_path_factory.mktemp("exported") / "tally.so"
    model = Tally().eval().requires_grad_(False).to(device)
    examples = [tally_inputs(batch, device) for batch in (2, 5)]
    assert torch_tvm_backend.export(model, examples, path, {"strict": True, "tune": "off"}) == path
    return SimpleNamespace(path=path, device=device, original=model, eager=lambda: copy.deepcopy(model))


def test_export_leaves_one_file_and_the_model_as_it_was(exported):
    assert list(exported.path.parent.iterdir()) == [exported.path]
    assert exported.original.calls == 0 and (exported.original.total == 1).all()


def test_shapes_share_their_state_and_it_can_be_reset(exported):
    model = torch_tvm_backend.load(exported.path)
    for _ in range(2):
        eager = exported.eager()
        for batch in (2, 5, 5, 2, 2, 2, 2):
            inputs = tally_inputs(batch, exported.device)
            assert_close(model(**inputs), eager(**inputs), rtol=1e-4, atol=1e-4)
        model.reset()


def test_shapes_share_their_weights(exported):
    content = exported.path.read_bytes()
    assert content.count(exported.original.embedding.weight[:4].cpu().numpy().tobytes()) == 1


def test_each_load_has_its_own_state(exported):
    first, second = (torch_tvm_backend.load(exported.path) for _ in range(2))
    inputs = tally_inputs(2, exported.device)
    assert [int(model(**inputs)["state"][1]) for model in (first, first, second)] == [1, 2, 1]
    del first, second  # the next VM may get the same address
    assert int(torch_tvm_backend.load(exported.path)(**inputs)["state"][1]) == 1


def test_arrays_of_any_layout(exported):
    model, inputs = torch_tvm_backend.load(exported.path), tally_inputs(5, exported.device)
    want = exported.eager()(**inputs)["y"]
    ids, weights = inputs["ids"], inputs["weights"]
    unaligned = torch.cat([weights.new_zeros(1), weights.flatten()])[1:].view(5, 3)
    for _ in range(3):
        assert_close(model(ids.T.contiguous().T, unaligned.requires_grad_(), 1.0)["y"], want)
    read_only = np.frombuffer(weights.cpu().numpy().tobytes(), np.float32).reshape(5, 3)
    got = model(np.asfortranarray(ids.cpu().numpy()), read_only)["y"]
    assert isinstance(got, np.ndarray)
    assert_close(torch.from_numpy(got), want.cpu())


def test_threads_share_a_model(exported):
    model, eager = torch_tvm_backend.load(exported.path), exported.eager()
    inputs = [tally_inputs(2 + 3 * (n % 2), exported.device) for n in range(200)]

    def call(given):
        stream = torch.cuda.Stream() if exported.device == "cuda" else None
        with torch.cuda.stream(stream):
            result = model(**given)
            return result["y"].cpu(), int(result["state"][1])

    wanted = [eager(**given)["y"].cpu() for given in inputs]
    with ThreadPoolExecutor(4) as pool:
        results, counts = zip(*pool.map(call, inputs), strict=True)
    assert_close(list(results), wanted)
    assert sorted(counts) == list(range(1, 201))


def test_relays_way_of_calling(exported):
    model, inputs = torch_tvm_backend.load(exported.path), tally_inputs(2)
    with pytest.raises(RuntimeError, match="call run"):
        model.get_output(0)
    model.set_input("ids", inputs["ids"].numpy())
    with pytest.raises(ValueError, match=r"was given \(ids: int64\[2, 3\]\)"):
        model.run()
    model.set_input(1, inputs["weights"].to(exported.device))
    model.run()
    want = exported.eager().cpu()(**inputs)["y"]
    assert_close(torch.from_numpy(model.get_output(0).numpy()), want)
    assert_close(torch.from_dlpack(model.get_output(0)).cpu(), want)
    assert_close(np.asarray(model.get_output(0)), want.numpy())
    assert np.array(model.get_output(0), np.float64).dtype == np.float64
    timings = model.benchmark(repeat=3, number=2)
    assert len(timings.results) == 3 and 0 < timings.min <= timings.median <= timings.max
    with pytest.raises(ValueError, match="no input 'data'; its inputs are ids, weights"):
        model.set_input("data", inputs["ids"])
    with pytest.raises(IndexError, match="has 3"):
        model.get_output(3)


def test_wrong_arguments(exported):
    model, inputs = torch_tvm_backend.load(exported.path), tally_inputs(2, exported.device)
    ids, weights = inputs["ids"], inputs["weights"]
    with pytest.raises(
        ValueError, match=r"takes \(ids: int64\[2, 3\].* or \(ids: int64\[5, 3\].*given \(ids: int64\[1, 3\]"
    ):
        model(ids[:1], weights)
    with pytest.raises(ValueError, match=r"given .*weights: float64\[2, 3\]"):
        model(ids, weights.double())
    for call in (lambda: model(ids), lambda: model(ids, weights, 3.0), lambda: model(ids, weights, ids=ids)):
        with pytest.raises(TypeError, match=r"takes .*ids: int64"):
            call()
    with pytest.raises(TypeError, match="ids must be an array"):
        model(ids.tolist(), weights)
    if exported.device == "cuda":
        with pytest.raises(ValueError, match="weights must be on cuda:0"):
            model(ids, weights.cpu())
    else:
        for index in (1000, -1):
            with pytest.raises(IndexError, match=f"{index} is out of bounds for size 1000"):
                model(ids.index_put((torch.tensor(1), torch.tensor(2)), torch.tensor(index)), weights)
    with pytest.raises(ValueError, match=f"exported for {exported.device}"):
        torch_tvm_backend.load(exported.path, "cuda" if exported.device == "cpu" else "cpu")
    assert int(model(ids, weights)["state"][1]) == 1


def test_damaged_files(exported, tmp_path):
    content, path = exported.path.read_bytes(), tmp_path / "damaged.so"
    for length in (0, 5, 5000, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            torch_tvm_backend.load(path)
    path.write_bytes(content[:5000] + bytes([content[5000] ^ 1]) + content[5001:])
    with pytest.raises(ValueError, match="checksum"):
        torch_tvm_backend.load(path)
    row = exported.original.embedding.weight[500].cpu().numpy().tobytes()
    for damage in (bytes(len(row)), row[4:8] + row[:4] + row[8:], bytes([row[0] ^ 1]) + row[1:]):
        path.write_bytes(content.replace(row, damage))
        with pytest.raises(ValueError, match=r"damaged.so is damaged: its weights' checksum"):
            torch_tvm_backend.load(path)
    path.write_bytes(b'"constant": 3.0'.join(content.rsplit(b'"constant": 1.0', 1)))
    with pytest.raises(ValueError, match="damaged: its manifest"):
        torch_tvm_backend.load(path)
    path.write_bytes(b'"format": 4'.join(content.rsplit(b'"format": 1', 1)))
    with pytest.raises(ValueError, match="has format 4, and this release reads up to 3"):
        torch_tvm_backend.load(path)


def test_load_imports_neither_pytorch_nor_the_compiler(exported):
    code = """
import numpy as np, torch_tvm_backend
result = torch_tvm_backend.load(sys.argv[1])(np.zeros((2, 3), np.int64), np.ones((2, 3), np.float32))
libraries = open("/proc/self/maps").read()
print(result["y"].shape, "torch" in sys.modules, "tvm" in sys.modules, "libtvm_compiler" in libraries)
"""
    assert run_python(code, exported.path) == "(3, 2, 8) False False False\n"


def test_the_cpus_threads_follow_the_environment_and_leave_the_caller_unpinned(exported):
    if exported.device == "cuda" or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs a CPU model, and two cores")
    code = """
import os, numpy as np, torch_tvm_backend
cores, threads = os.sched_getaffinity(0), lambda: set(os.listdir("/proc/self/task"))
for os.environ["TVM_NUM_THREADS"] in ("1", "2"):
    model, before = torch_tvm_backend.load(sys.argv[1]), threads()
    model(np.zeros((2, 3), np.int64), np.ones((2, 3), np.float32))
    print(len(threads() - before), all(os.sched_getaffinity(int(each)) == cores for each in threads()))
"""
    assert run_python(code, exported.path) == "0 True\n1 True\n"


def test_a_child_that_is_forked_after_a_call(exported):
    code = """
import os, signal, threading, numpy as np, torch_tvm_backend
os.environ["TVM_NUM_THREADS"] = "2"
model, inputs = torch_tvm_backend.load(sys.argv[1]), (np.zeros((2, 3), np.int64), np.ones((2, 3), np.float32))
want = model(*inputs)["y"]
def serve():
    while not stopping:
        model(*inputs)
stopping, busy = False, threading.Thread(target=serve, daemon=True)
busy.start()
for _ in range(3):
    if not os.fork():
        signal.alarm(30)
        try:
            print((model(*inputs)["y"] == want).all())
        except RuntimeError as error:
            print(error)
        sys.exit()  # with the destructors, which os._exit would skip
    assert not (status := os.wait()[1]), status
stopping = True
busy.join()
"""
    answers = run_python(code, exported.path).splitlines()
    assert [line.partition(":")[0] for line in answers] == 3 * [
        "True" if exported.device == "cpu" else "CUDA does not survive fork"
    ]


def test_stock_tvm_runs_it(exported, tmp_path):
    import tvm

    device, inputs = tvm.device(exported.device), tally_inputs(2)
    ids, weights = (tvm.runtime.tensor(inputs[name].numpy(), device) for name in ("ids", "weights"))
    vm = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(exported.path)), device)
    want = exported.eager().cpu()(**inputs)["y"]
    assert_close(torch.from_numpy(vm["main"](ids, weights)[0].numpy()), want)
    assert json.loads(vm["manifest"]()) == torch_tvm_backend.load(exported.path).manifest
    with pytest.raises(ValueError, match=r"ids must be int64\[5, 3\], and is int64\[2, 3\]"):
        vm["main_1"](ids, weights)
    with pytest.raises(ValueError, match=r"weights must be float32\[2, 3\], and is int64\[2, 3\]"):
        vm["main"](ids, ids)
    with pytest.raises(ValueError, match="weights must be contiguous"):
        vm["main"](ids, torch.zeros(3, 2, device=exported.device).T)
    with pytest.raises(TypeError, match="ids must be a tensor"):
        vm["main"](1, weights)
    (tmp_path / "cut.so").write_bytes(exported.path.read_bytes()[:-20_000])
    with pytest.raises(RuntimeError, match="truncated"):
        tvm.relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "cut.so")), device)["main"](ids, weights)


@pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("c++")), reason="needs CMake and a C++ compiler")
def test_the_cpp_example(exported, tmp_path):
    program = build_cpp_example(tmp_path / "build", f"-DWITH_CUDA={exported.device == 'cuda'}")
    inputs = tally_inputs(2)
    for name, tensor in inputs.items():
        tensor.numpy().tofile(tmp_path / name)
    printed = subprocess.check_output(
        [program, exported.path, "--time", "3", "ids", "weights"], cwd=tmp_path, text=True
    )
    assert float(printed.removesuffix(" ms\n")) > 0
    got = torch.from_numpy(np.fromfile(tmp_path / "output0.bin", np.float32)).view(3, 2, 8)
    assert_close(got, exported.eager().cpu()(**inputs)["y"])
    linked = subprocess.check_output(["ldd", program], text=True)
    assert "libtvm_runtime" in linked and not any(
        name in linked for name in ("libtorch", "libpython", "libtvm_compiler")
    )
    (tmp_path / "cut.so").write_bytes(exported.path.read_bytes()[:5000])
    failed = subprocess.run([program, "cut.so", "ids", "weights"], cwd=tmp_path, capture_output=True, text=True)
    assert failed.returncode == 1 and "truncated" in failed.stderr

    sizes = [{0: torch.export.Dim("batch", min=2, max=8)}]
    x = torch.randn(7, 2, device=exported.device)
    torch_tvm_backend.export(torch.nn.ReLU(), x[:3], tmp_path / "sized.so", {"tune": "off"}, dynamic_shapes=sizes)
    x.cpu().numpy().tofile(tmp_path / "x")
    printed = subprocess.check_output([program, "sized.so", "--time", "2", "x:7x2"], cwd=tmp_path, text=True)
    assert printed.startswith("output0.bin:7x2\n")
    assert np.fromfile(tmp_path / "output0.bin", np.float32).tolist() == x.relu().flatten().tolist()
    for given, cause in (("x", "give x:SHAPE"), ("x:6x2", "hold 48 bytes"), ("x:14x1", "must be float32[2..8, 2]")):
        failed = subprocess.run([program, "sized.so", given], cwd=tmp_path, capture_output=True, text=True)
        assert failed.returncode == 1 and cause in failed.stderr
