"""Files for another machine. Arm's run under QEMU, and a GPU's in the emulator and on the fake driver.

The tests for Arm need what scripts/setup-arm installs, and are skipped without it, except in CI.
"""

import io
import os
import platform
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import emulator
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exported_models import ROOT, Tally, asserting, build_fake_driver, run_python, tally_inputs
from support import relative_error
from torch import nn
from torch.export import Dim

import torch_tvm_backend
from torch_tvm_backend.cache.records import Record, Trial
from torch_tvm_backend.cache.store import RecordStore
from torch_tvm_backend.dispatch import foreign
from torch_tvm_backend.dispatch.search import evolution
from torch_tvm_backend.errors import ExportError, ToolchainError
from torch_tvm_backend.executor.file_format import read_manifest
from torch_tvm_backend.exporting import samples, stages
from torch_tvm_backend.exporting.wide_products import WideProducts
from torch_tvm_backend.input_errors import InputError
from torch_tvm_backend.ir.target import Target
from torch_tvm_backend.kernels.gemm.cpu.dots import dot_of
from torch_tvm_backend.kernels.searched import schedules
from torch_tvm_backend.runtime.executable import Executable
from torch_tvm_backend.toolchain import destinations
from torch_tvm_backend.tools.cli import main

pytestmark = [
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are foreign to x86-64"),
    pytest.mark.filterwarnings("ignore:.*was not run"),
]
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is here")
OPTIONS = {"strict": True, "tune": "off"}

CHECK_WITHOUT_PYTORCH = """
sys.modules["torch"] = None
from torch_tvm_backend.tools.cli import main
main(["check", sys.argv[1]])
"""

ON_CARDS = """
import ctypes, os, torch_tvm_backend
for name in ("libcudart.so.13", "libcuda.so.1"):
    ctypes.CDLL(f"./{name}")
for card in sys.argv[1:]:
    os.environ["FAKE_CAPABILITY"], os.environ["FAKE_SHARED_BYTES"] = card.split(":")
    try:
        torch_tvm_backend.load("model.so", "cuda:1").check()
    except RuntimeError as error:
        print("error", error, flush=True)
"""


def export(model, inputs, folder, target, options=(), **how):
    return torch_tvm_backend.export(model, inputs, folder / "model.so", OPTIONS | dict(options), target=target, **how)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Deformable(nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets = nn.Conv2d(16, 18, 3, padding=1)
        self.conv = pytest.importorskip("torchvision.ops").DeformConv2d(16, 32, 3, padding=1)

    def forward(self, x):
        return self.conv(x, self.offsets(x)).relu()


class Mixed(nn.Module):
    """It has a product of weights alone, attention, and an op that needs a decomposition."""

    def __init__(self):
        super().__init__()
        self.low_rank, self.linear = nn.Parameter(torch.randn(2, 64, 8) / 8), nn.Linear(64, 64)

    def forward(self, x):
        y = (self.linear(x) + x @ (self.low_rank[0] @ self.low_rank[1].T))[None, None]
        return F.scaled_dot_product_attention(y, y, y)[0, 0].logsumexp(1)


def conv_block():
    model = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()).eval()
    model[1].running_var.uniform_(0.5, 2)
    return model


def test_targets_are_parsed_and_bad_ones_refused(tmp_path, monkeypatch):
    orin = destinations.parse_destination("sm_87:8+aarch64")
    assert orin.target == Target("cuda", "sm_87", "sm_87", 8, 166912) and orin.triple == "aarch64-linux-gnu"
    assert orin.has_ptx and not destinations.parse_destination("sm_90").has_ptx
    model, x = nn.ReLU(), torch.ones(4)
    for name in ("sm_70", "sm_87:0", "arm", "aarch64+sm_87", ""):
        with pytest.raises(InputError, match=r"there is no target .* x86-64-v3.* sm_75"):
            export(model, x, tmp_path, name)
    with pytest.raises(InputError, match="give a target"):
        export(model, x, tmp_path, None, keep_inputs=True)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("aarch64", "sm_87+aarch64"):
        with pytest.raises(ToolchainError, match="apt-get install gcc-aarch64-linux-gnu"):
            export(model, x, tmp_path, name)
    assert not list(tmp_path.iterdir())


def test_a_level_is_checked_without_pytorch_and_leaks_no_input(tmp_path):
    inputs, rows = tally_inputs(64), {0: Dim("rows", min=40, max=64)}
    path = export(Tally(), inputs, tmp_path, "x86-64-v2", dynamic_shapes={"ids": rows, "weights": rows})
    manifest = read_manifest(path)
    assert manifest["arch"] == "x86-64-v2" and manifest["ran_at_export"] and "avx" not in manifest["cpu_features"]
    assert "ymm" not in subprocess.check_output(["objdump", "-d", path], text=True)
    assert "matches eager on" in run_python(CHECK_WITHOUT_PYTORCH, path)
    assert not any(each[:2].numpy().tobytes() in path.read_bytes() for each in inputs.values())


@pytest.fixture
def stored(monkeypatch, unchecked):
    """The arguments of each `write_library`, which is not run."""
    calls = []
    monkeypatch.setattr(stages, "write_library", lambda path, *rest: (calls.append(rest), path.touch()))
    monkeypatch.setattr(stages, "read_manifest", lambda path: {})
    return calls


def test_samples_are_small_and_owe_nothing_to_the_example(stored, tmp_path):
    def samples_for(x, **how):
        export(Calling(torch.log), x, tmp_path, "sm_75", **how)
        return stored.pop()[4]

    private = torch.rand(512, 512)
    (sample,) = samples_for(private)
    assert [sample] == samples_for(private * 2) and len(sample.blocks[0]) + len(sample.answers[0].probes) < 2**16
    assert np.isfinite(np.frombuffer(sample.answers[0].probes)[1::2]).all()  # so it has tried positive inputs
    assert samples_for(private, keep_inputs=True)[0].blocks == [private.numpy().tobytes()]
    with pytest.raises(ExportError, match=r"refuses made-up ones.*keep_inputs"):
        export(Calling(lambda x: (torch._assert(x.min() > 5, ""), x + 1)[1]), private + 6, tmp_path, "sm_75")


@pytest.mark.parametrize("name", ["output_y", *(pytest.param(n, marks=pytest.mark.slow) for n in ("total", "calls"))])
def test_a_wrong_answer_fails_the_check(name, tmp_path, unchecked, monkeypatch, capsys):
    def spoiled(*args, real=samples.Sampler._answers):
        answers = real(*args)
        (wrong,) = (n for n, each in enumerate(answers) if each.name.replace(".", "_").endswith(name))
        probes = np.frombuffer(answers[wrong].probes, samples._PROBE).copy()
        probes["value"][-1] += 1
        answers[wrong] = replace(answers[wrong], probes=probes.tobytes())
        return answers

    monkeypatch.setattr(samples.Sampler, "_answers", spoiled)
    with pytest.raises(SystemExit, match="1"):
        main(["check", str(export(Tally(), tally_inputs(64), tmp_path, "x86-64-v2"))])
    assert "differs from eager" in capsys.readouterr().err


@pytest.mark.slow
def test_the_check_reads_every_dtype_and_needs_samples(tmp_path):
    dtypes = torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.int64, torch.bool

    def function(x):
        return [(x * 4).to(each) for each in dtypes], (x * 1e-6).half(), x / 0, (x - x) / 0

    path = export(Calling(function), torch.ones(256), tmp_path, "x86-64-v2")
    assert "3 sample calls: the error is 0," in torch_tvm_backend.load(path).check()
    with pytest.raises(ValueError, match="holds no sample inputs"):
        torch_tvm_backend.load(export(nn.ReLU(), torch.ones(4), tmp_path, None)).check()


@pytest.mark.slow
def test_a_level_that_this_cpu_lacks_is_checked_in_a_build_for_this_one(tmp_path, monkeypatch):
    here, checked = replace(destinations.target_for(torch.device("cpu")), vector_bytes=16), []
    monkeypatch.setattr(destinations, "target_for", lambda device: here)
    monkeypatch.setattr(
        stages.checking,
        "check",
        lambda path, *rest, real=stages.checking.check: (checked.append(read_manifest(path)), real(path, *rest)),
    )
    with pytest.warns(UserWarning, match="was not run.*A build of it for this CPU matches eager.*torch-tvm check"):
        path = export(conv_block(), torch.randn(1, 16, 8, 8), tmp_path, "x86-64-v4")
    assert [each["arch"] for each in (*checked, read_manifest(path))] == ["x86-64-v2", "x86-64-v4"]
    assert "zmm" in subprocess.check_output(["objdump", "-d", path], text=True)


def test_16_bit_products_are_summed_in_float32():
    class Convs(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.extend([args[0].dtype] if func is torch.conv2d else [])
            return func(*args, **(kwargs or {}))

    x, conv, seen = torch.randn(1, 16, 8, 8).half(), nn.Conv2d(16, 16, 3).half(), []
    wanted = F.conv2d(x.float(), conv.weight.float(), conv.bias.float()).half()
    with Convs(), WideProducts():
        assert torch.equal(conv(x), wanted) and seen == [torch.float32]
    with WideProducts(), pytest.raises(RuntimeError, match="type"):
        conv(x.bfloat16())


def run_emulated(written, x, monkeypatch):
    """What the file's plan and weights give, with its kernels in the emulator."""
    (function,), jobs, store, storage, *_, to = written
    emulator.emulate(monkeypatch, to.target)
    place = tuple((x.shape[0] - axis.sizes[0]) for axis in function.inputs[0].shape[:1] if function.varies)
    variant = function.variants[function.table[place]]
    kernels = {
        each.name: emulator._emulated_module(store, jobs[each.name])["main"] for each in variant.plan.instructions
    }
    storage.write(file := io.BytesIO())
    weights = torch.frombuffer(bytearray(file.getvalue()[len(storage.header()) :] + b"0"), dtype=torch.uint8).clone()
    out = x.new_full([each or len(x) for each in function.outputs[0].shape], torch.nan)
    Executable(replace(variant.plan, device="cpu"), kernels).at([len(x)])([x, out, weights, torch.empty(1)])
    return out, {jobs[name].launch.name for name in kernels}


@without_gpu
@pytest.mark.parametrize(
    ("target", "make", "dtype", "kernel"),
    [
        ("sm_75", conv_block, torch.float16, "mma"),
        pytest.param("sm_75", conv_block, torch.float32, "", marks=pytest.mark.slow),
        pytest.param("sm_87", Deformable, torch.float16, "", marks=pytest.mark.slow),
        pytest.param("sm_87", Deformable, torch.float32, "", marks=pytest.mark.slow),
        pytest.param("sm_90:4", conv_block, torch.float16, "hopper", marks=pytest.mark.slow),
        pytest.param("sm_86", Mixed, torch.float16, "attention", marks=pytest.mark.slow),
    ],
)
def test_a_gpus_plan_and_weights_are_right(target, make, dtype, kernel, stored, tmp_path, monkeypatch):
    model, varies = make().to(dtype).eval(), make is Mixed
    x = torch.randn((50, 64) if varies else (1, 16, 8, 8), dtype=dtype)
    export(model, x, tmp_path, target, dynamic_shapes=[{0: Dim("rows", min=40, max=64)}] if varies else None)
    got, kernels = run_emulated(stored[0], x[:45], monkeypatch)
    assert relative_error(got, model(x[:45]).detach()) < 3e-3 and any(kernel in name for name in kernels)


@without_gpu
@pytest.mark.slow
@pytest.mark.parametrize("function", [lambda x: asserting(x) + 1, lambda x: 100 // (x.long() + 1)])
def test_a_gpu_file_keeps_its_assertions(function, stored, tmp_path):
    export(Calling(function), torch.arange(16.0), tmp_path, "sm_75")
    assert any("assert_index(" in emulator.cuda_source(job)[1] for job in stored[0][1].values())


def test_kernels_come_from_that_devices_records(stored, tmp_path, monkeypatch):
    def look_up(self, task, real=foreign.ForeignDispatcher._look_up):
        tasks.append(task)
        return real(self, task)

    def chosen():
        export(model, torch.ones(64, 64).half(), tmp_path, "sm_75", {"cache_dir": tmp_path / "cache"})
        return [job.launch.config for job in stored.pop()[1].values()]

    tasks, model, store = [], nn.Linear(64, 64).half(), RecordStore(tmp_path / "cache")
    monkeypatch.setattr(foreign.ForeignDispatcher, "_look_up", look_up)
    likeliest, (task,) = chosen(), tasks
    first, *_, last = task.configs["mma"]
    assert likeliest == [first] and not (tmp_path / "cache/records").exists()
    trials = Trial("mma", first, 2.0), Trial("mma", last, 1.0)
    store.write(Record(task.op, "", "another card", "sm_86", "another toolchain", "quick", trials))
    assert chosen() == [first]
    store.write(Record(task.op, "", "RTX 2070", "sm_75", "another toolchain", "quick", trials))
    assert chosen() == [last]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_75", "sm_87+aarch64", "aarch64"])
def test_a_searched_schedule_is_built_for_the_target(target, tmp_path, monkeypatch):
    def look_up(self, task, real=foreign.ForeignDispatcher._look_up):
        trial = Trial(schedules.NAME, evolution.propose(task.step, task.target, [], 1)[0], 1.0)
        self._imported[task.op] = [task.record([trial], "full")]
        return real(self, task)

    if "aarch64" in target and not shutil.which("aarch64-linux-gnu-gcc"):
        pytest.skip("needs a cross-compiler")
    monkeypatch.setattr(foreign.ForeignDispatcher, "_look_up", look_up)
    content = export(nn.SiLU(), torch.ones(64, 64), tmp_path, target).read_bytes()
    assert f"tvm_{schedules.NAME}_".encode() in content and (b".target sm_" in content) == target.startswith("sm_")


@pytest.mark.parametrize(
    ("arch", "toolchain", "target"),
    [("znver3", "", "x86-64-v3"), ("skylake-avx512", "", "x86-64-v4"), ("cortex-a78", "tvm, aarch64", "aarch64")],
)
def test_a_cpus_record_serves_its_own_level(arch, toolchain, target):
    record = Record("", "", "", arch, toolchain, "quick", ())
    names = "x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64"
    assert [name for name in names if foreign._is_from(record, Target("cpu", name, name, 8))] == [target]


@without_gpu
def test_its_own_card_loads_cubins_and_a_newer_one_ptx(tmp_path):
    build_fake_driver(tmp_path)
    with pytest.warns(UserWarning, match="was not run.*None of its kernels has run"):
        export(nn.Linear(64, 64).half(), torch.ones(64, 64).half(), tmp_path, "sm_80")
    printed = run_python(ON_CARDS, "80:0", "90:232448", "75:65536", "86:1", cwd=tmp_path)
    own, newer, older, smaller = printed.split("error ")[1:]
    assert printed.startswith("image cubin") and "image ptx" in own and "image" not in newer + older + smaller
    assert all("differs from eager" in each for each in (own, newer))  # this driver runs no kernel
    assert "exported for sm_80, and this card is an fake (sm_75)" in older and "bytes of shared memory" in smaller


@pytest.mark.gpu
def test_a_real_card_runs_a_file_for_turing(tmp_path):
    rows = {0: Dim("rows", min=40, max=64)}
    path = export(Mixed().half(), torch.randn(50, 64).half(), tmp_path, "sm_75", dynamic_shapes=[rows])
    assert "matches eager on" in run_python(CHECK_WITHOUT_PYTORCH, path)


@pytest.mark.gpu
def test_kernels_build_in_the_pool_beside_a_driver_that_sees_no_gpu(tmp_path, monkeypatch):
    script = """
import sys, torch, torch_tvm_backend
from torch_tvm_backend.exporting import library
library._BUILT_HERE = 0
assert not torch.cuda.is_available()
torch_tvm_backend.export(torch.nn.Linear(64, 64).half(), torch.randn(50, 64).half(), sys.argv[1], target="sm_75")
"""
    with monkeypatch.context() as hidden:
        hidden.setenv("CUDA_VISIBLE_DEVICES", "")
        run_python(script, path := tmp_path / "model.so")
    assert "matches eager on" in run_python(CHECK_WITHOUT_PYTORCH, path)


@pytest.fixture(scope="module")
def check_on_arm(tmp_path_factory):
    packages = Path(os.environ.get("TORCH_TVM_AARCH64_PACKAGES", ROOT / ".venv/aarch64"))
    libraries = packages / "tvm_ffi/lib/libtvm_ffi.so", packages / "tvm/lib/libtvm_runtime.so"
    if not all((*map(shutil.which, ("aarch64-linux-gnu-g++", "qemu-aarch64")), *map(Path.exists, libraries))):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs what scripts/setup-arm installs")
    folder = tmp_path_factory.mktemp("arm")
    flags = f"-DTVM_PACKAGES={packages}", "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++"
    subprocess.run(["cmake", "-S", ROOT / "examples/cpp", "-B", folder, *flags], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)

    def check(path, cpu="cortex-a53"):
        command = ["qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu", folder / "run_model", path, "--check"]
        return subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout

    return check


@pytest.mark.parametrize("name", ["resnet18", "deformable", pytest.param("sizes", marks=pytest.mark.slow)])
def test_arm_runs_products_on_neon(name, check_on_arm, tmp_path, monkeypatch):
    if name != "sizes":  # the file itself is run, so CI can do without a second build for this CPU
        monkeypatch.setattr(destinations.Destination, "stand_in", lambda self: None)
    model, shape, ranges = {
        "resnet18": lambda: (pytest.importorskip("torchvision.models").resnet18(), (1, 3, 64, 64), None),
        "deformable": lambda: (Deformable(), (1, 16, 12, 12), None),
        "sizes": lambda: (Mixed(), (20, 64), [{0: Dim("rows", min=2, max=64)}]),
    }[name]()
    path = export(model.eval(), torch.randn(shape), tmp_path, "aarch64", dynamic_shapes=ranges)
    assert "matches eager" in check_on_arm(path)
    code = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", path], text=True).splitlines()
    vector, scalar = (sum(all(x in line for x in words) for line in code) for words in (("fmla", ".4s"), ("fmadd",)))
    assert vector > max(scalar, 20) and b"tvm_cpu_gemm" in path.read_bytes().replace(b"small_", b"")


class IntegerProducts(nn.Module):
    """Of a signed and an unsigned x. Its results are floats, so that `check` reports their error."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randint(-128, 128, (70, 40), dtype=torch.int8))

    def forward(self, x):
        pytest.importorskip("torch.ao.quantization.fx._decomposed")
        ops, signed = torch.ops.quantized_decomposed, (x * 200).clamp(-128, 127).to(torch.int8)
        unsigned = ops.dequantize_per_tensor((signed.int() + 128).to(torch.uint8), 1.0, 0, 0, 255, torch.uint8)
        weight = ops.dequantize_per_tensor(self.weight, 1.0, 0, -128, 127, torch.int8)
        return torch._int_mm(signed, self.weight).float(), unsigned @ weight


@pytest.mark.slow
@pytest.mark.parametrize(("target", "instruction"), [("aarch64", "smlal"), ("aarch64+dotprod", "sdot")])
def test_arm_multiplies_integers_exactly(target, instruction, check_on_arm, tmp_path):
    path = export(IntegerProducts(), torch.randn(29, 70), tmp_path, target)
    assert subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", path], text=True).count(instruction) > 20
    assert "the error is 0," in check_on_arm(path, "cortex-a76")
    assert ("lacks dotprod" if instruction == "sdot" else "the error is 0,") in check_on_arm(path)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "register"), [("x86-64-v2", "xmm"), ("x86-64-v4", "zmm")])
def test_each_level_multiplies_pairs_in_its_own_vectors(target, register, tmp_path):
    code = subprocess.check_output(["objdump", "-d", export(IntegerProducts(), torch.randn(29, 70), tmp_path, target)])
    assert sum("pmaddwd" in line and register in line for line in code.decode().splitlines()) > 10


@pytest.mark.parametrize("target", ["x86-64-v3+vnni", pytest.param("x86-64-v4+vnni", marks=pytest.mark.slow)])
def test_only_a_file_that_asks_for_vnni_has_it(target, tmp_path, monkeypatch):
    """On a CPU without it, export checks the same layouts in plain arithmetic."""
    path = export(IntegerProducts(), torch.randn(29, 70), tmp_path, target)
    assert "vpdpbusd" in subprocess.check_output(["objdump", "-d", path], text=True)
    assert read_manifest(path)["cpu_features"][-1] == ("avxvnni" if "v3" in target else "avx512vnni")
    here = Target("cpu", "", "znver5", 2, vector_bytes=64, features=("+avx512vnni", "+avxvnni"))
    monkeypatch.setattr(destinations, "target_for", lambda device: here)
    plain = destinations.Destination(here), destinations.parse_destination(target.removesuffix("+vnni"))
    assert [dot_of(to.target).depth for to in (*plain, destinations.parse_destination(target))] == [2, 2, 4]


@pytest.mark.slow
def test_the_command_exports_for_a_jetson(tmp_path, capsys):
    if not shutil.which("aarch64-linux-gnu-gcc"):
        pytest.skip("needs a cross-compiler")
    torch.export.save(torch.export.export(conv_block(), (torch.ones(1, 16, 8, 8),)), tmp_path / "model.pt2")
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(tmp_path / "model.pt2"), "--target", "sm_87+aarch64", "-o", str(tmp_path / "orin.so")])
    assert "orin.so was not run" in capsys.readouterr().out
    content, manifest = (tmp_path / "orin.so").read_bytes(), read_manifest(tmp_path / "orin.so")
    assert (manifest["machine"], manifest["arch"], content[18]) == ("aarch64", "sm_87", 183)  # ELF's EM_AARCH64
    assert b".target sm_87" in content


def nucleus(scores):
    scores = scores.masked_fill(scores < scores.topk(50).values[:, -1:], -torch.inf)
    ordered, order = scores.sort()
    dropped = ordered.softmax(-1).cumsum(-1) <= 0.1
    return scores.masked_fill(dropped.scatter(1, order, dropped), -torch.inf).softmax(-1)


def routed(scores):
    order = scores[:, :40].softmax(-1).topk(4).indices.flatten().argsort(stable=True)
    return order.argsort().view(-1, 4) + (scores[:, :4] * 99).long().sort().values.float()


@without_gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "length", "wanted"),
    [(nucleus, 70001, {"select", "radix_count", "radix_sort"}), (routed, 50, {"top_rows", "radix_sort"})],
)
def test_sampling_and_routing_export_for_any_batch(function, length, wanted, stored, tmp_path, monkeypatch):
    x = torch.randn(3, length)
    export(Calling(function), x, tmp_path, "sm_90:16", dynamic_shapes=[{0: Dim("rows", min=2, max=3)}])
    got, kernels = run_emulated(stored[0], x[:2], monkeypatch)
    assert wanted <= kernels
    torch.testing.assert_close(got, function(x[:2]))
