"""Several named functions in one file, and state that is read and set."""

import copy
import gzip
import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
from exported_models import build_cpp_example, build_fake_driver, run_python
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import torch_tvm_backend
from torch_tvm_backend.errors import ExportError
from torch_tvm_backend.input_errors import InputError

OPTIONS = {"strict": True, "tune": "off"}


class Memory(nn.Module):
    """`write` and `read` take the same tensors. `rows` is not contiguous, and `read` writes no state."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(50, 3), requires_grad=False)
        self.register_buffer("rows", torch.randn(3, 2).T)
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def write(self, ids):
        self.rows += self.table[ids].sum(0)
        self.count += ids.shape[0]
        return self.count + 0

    def read(self, ids, scale=2.0):
        return self.rows[:, None] * self.table[ids] * scale


def export_memory(model, path, **how):
    ids = torch.arange(3, device=model.table.device)
    functions, inputs = {"write": model.write, "read": model.read}, {"write": ids, "read": [ids, ids[:1]]}
    ranges = {"write": {"ids": {0: Dim("n", min=2, max=4)}}}
    return torch_tvm_backend.export(functions, inputs, path, OPTIONS, dynamic_shapes=ranges, **how)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def exported(request, tmp_path_factory):
    model = Memory().to(request.param)
    return export_memory(model, tmp_path_factory.mktemp("functions") / "model.so"), model


def test_functions_share_weights_and_state(exported):
    path, eager = exported[0], copy.deepcopy(exported[1])
    model = torch_tvm_backend.load(path)
    for name, count in (("read", 3), ("write", 2), ("read", 1), ("write", 4), ("write", 3), ("read", 3)):
        ids = torch.randint(50, (count,), device=eager.table.device)
        assert_close(model[name](ids=ids), getattr(eager, name)(ids))
    model["read"].set_input(0, ids)
    model["read"].run()
    assert_close(torch.from_numpy(model["read"].get_output(0).numpy()), eager.read(ids).cpu())
    assert path.read_bytes().count(eager.table.cpu().numpy().tobytes()) == 1 and exported[1].count == 0
    assert model.manifest["format"] == 3
    assert [each["name"] for each in model.manifest["functions"]] == ["write", "read", "read_1"]
    with pytest.raises(TypeError, match=r"choose one .* model\['write'\], model\['read'\]"):
        model(ids)
    with pytest.raises(KeyError, match="no function 'read_1'; it has write, read"):
        model["read_1"]
    with pytest.raises(ValueError, match=r"ids must be int64\[2..4\], and is int64\[1\]"):
        model["write"](ids[:1])


def test_state_is_read_and_set(exported):
    model, eager = torch_tvm_backend.load(exported[0]), copy.deepcopy(exported[1])
    ids = torch.tensor([4, 9, 1], device=eager.table.device)
    model["write"](ids), eager.write(ids)
    saved, wanted = model.get_state(), copy.deepcopy(dict(eager.named_buffers()))
    model["write"](ids)
    assert_close({name: torch.from_dlpack(each) for name, each in saved.items()}, wanted)
    for swapped in (wanted["rows"].flip(0), np.asarray(saved["rows"])[::-1]):  # as a beam search does
        model.set_state({"rows": swapped})
        assert_close(model["read"](ids), eager.read(ids).flip(0))
        assert np.asarray(model.get_state("count")["count"]) == 6
    other = torch_tvm_backend.load(exported[0])
    other.set_state(saved)
    assert_close((other["read"](ids), other["write"](ids)), (eager.read(ids), eager.write(ids)))
    for bad in (np.zeros((3, 2), np.float32), np.zeros((2, 3))):
        with pytest.raises(ValueError, match=r"the state is \(rows: float32\[2, 3\]\), and was given"):
            model.set_state({"count": np.int64(0), "rows": bad})
    with pytest.raises(KeyError, match=r"no state 'table'; it has (rows, count|count, rows)"):
        model.get_state("table")
    assert model["write"](ids) == 9


def test_stock_tvm_calls_them(exported):
    device, eager = tvm.device(exported[1].table.device.type), copy.deepcopy(exported[1]).cpu()
    vm = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(exported[0])), device)
    ids, rows = (tvm.runtime.tensor(x, device) for x in (np.arange(3), eager.rows.normal_().contiguous().numpy()))
    vm["set_state"]("rows", rows)  # before any call
    assert vm["write"](ids).numpy() == eager.write(torch.arange(3))
    assert_close(vm["read"](ids).numpy(), eager.read(torch.arange(3)).numpy())
    vm["get_state_into"]("rows", rows)
    assert_close(rows.numpy(), eager.rows.numpy())
    for arguments, error, message in (
        (("a name of many bytes", rows), KeyError, "no state 'a name of many bytes'"),
        (("count", rows), ValueError, r"count must be int64\[\], and is float32\[2, 3\]"),
        ((0, rows), TypeError, "must be a string"),
        (("rows", 0), TypeError, "rows must be a tensor"),
    ):
        with pytest.raises(error, match=message):
            vm["set_state"](*arguments)


@pytest.mark.slow
def test_the_cpp_example_calls_them(exported, tmp_path):
    eager, ids = copy.deepcopy(exported[1]).cpu(), torch.tensor([4, 9, 1])
    program = build_cpp_example(tmp_path / "build", f"-DWITH_CUDA={exported[1].table.is_cuda}")
    ids.numpy().tofile(tmp_path / "ids")
    eager.rows.normal_().contiguous().numpy().tofile(tmp_path / "rows")
    words = "--set rows rows --call write ids:3 --call read ids --get rows after"
    subprocess.run([program, exported[0], *words.split()], cwd=tmp_path, check=True)
    eager.write(ids)
    for name, wanted in (("output0.bin", eager.read(ids)), ("after", eager.rows)):
        assert_close(np.fromfile(tmp_path / name, np.float32), wanted.flatten().numpy())
    for words, cause in (("ids", "no function main; it has write read read_1"), ("--get x y", "no state x")):
        failed = subprocess.run([program, exported[0], *words.split()], cwd=tmp_path, capture_output=True, text=True)
        assert failed.returncode == 1 and cause in failed.stderr


@pytest.mark.slow
def test_each_function_has_samples(tmp_path):
    path = export_memory(Memory(), tmp_path / "model.so", target="x86-64-v2")
    assert "matches eager on 3 sample calls" in torch_tvm_backend.load(path).check()


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is here")
@pytest.mark.filterwarnings("ignore:.*was not run")
def test_state_is_copied_through_a_gpus_driver(tmp_path):
    code = """
import ctypes, numpy as np, torch_tvm_backend
for name in ("libcudart.so.13", "libcuda.so.1"):
    ctypes.CDLL(f"./{name}")
model, other = (torch_tvm_backend.load("model.so", "cuda:1") for _ in range(2))
model.set_state({"rows": np.arange(6, dtype=np.float32).reshape(2, 3), "count": np.int64(7)})
other.set_state(model.get_state())
print("state", *(each.numpy().tolist() for each in other.get_state("rows", "count").values()), flush=True)
"""
    build_fake_driver(tmp_path)
    export_memory(Memory(), tmp_path / "model.so", target="sm_80")
    lines = run_python(code, cwd=tmp_path).splitlines()
    assert "state [[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]] 7" in lines
    assert not any(line.startswith("device") for line in lines)  # the caller's current one


def test_bad_names_and_arguments(tmp_path):
    model, ids = Memory(), torch.arange(3)

    def export(names, inputs=None, **how):
        inputs = dict.fromkeys(names, ids) if inputs is None else inputs
        torch_tvm_backend.export(dict.fromkeys(names, model.read), inputs, tmp_path / "model.so", OPTIONS, **how)

    for names in (["a b"], ["_a"], [3], ["reset"], ["set_input"], ["a", "a_into"]):
        with pytest.raises(InputError, match="cannot name a function"):
            export(names)
    for names, inputs, how, message in (
        ([], None, {}, "empty dict"),
        (["a", "a_1"], {"a": [ids, ids[:1]], "a_1": ids}, {}, "'a_1' cannot name a function"),
        (["a"], ids, {}, "an entry for each function: a"),
        (["a", "b"], {"a": ids}, {}, "an entry for each function: a, b"),
        (["a"], None, {"dynamic_shapes": {"ids": {0: Dim("n", max=4)}}}, "keys are among the functions"),
    ):
        with pytest.raises(InputError, match=message):
            export(names, inputs, **how)
    with pytest.raises(TypeError, match="must be a module"):
        torch_tvm_backend.export({"a": lambda x: x + 1}, {"a": ids}, tmp_path / "model.so")
    assert not list(tmp_path.iterdir())


def test_state_that_one_function_assigns_for_another_is_refused(tmp_path):
    class Assigning(nn.Module):
        kept = torch.ones(3)

        def encode(self, x):
            self.kept = x * 2
            return x + 1

        def decode(self, x):
            return x * self.kept

    model, x = Assigning(), torch.randn(3)
    for names in (["encode", "decode"], ["decode", "encode"]):
        functions = {name: getattr(model, name) for name in names}
        with pytest.raises(ExportError, match=r"kept; keep state in buffers"):
            torch_tvm_backend.export(functions, dict.fromkeys(names, x), tmp_path / "model.so", OPTIONS)


@pytest.mark.slow
def test_modules_share_the_tensors_that_they_have_in_common(tmp_path):
    class Adding(nn.Module):
        def __init__(self, shared, own):
            super().__init__()
            self.register_buffer("shared", shared)
            self.own = lambda: own  # so that tracing finds no name for it

        def forward(self, x):
            return self.shared.add_(x) * self.own()

    shared, x = torch.zeros(3), torch.ones(3)
    functions = {"forward": Adding(shared, x * 2), "other": Adding(shared, x * 10)}
    path = torch_tvm_backend.export(functions, dict.fromkeys(functions, x), tmp_path / "model.so", OPTIONS)
    model = torch_tvm_backend.load(path)
    assert [model[name](x)[0] for name in ("forward", "other", "forward")] == [2, 20, 6]
    assert list(model.get_state()) == ["forward_.shared"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the file is for x86-64")
def test_an_old_file_has_no_access_to_state(tmp_path):
    path = tmp_path / "model.so"
    path.write_bytes(gzip.decompress(Path(__file__).with_name("release_0.1.0.so.gz").read_bytes()))
    with pytest.raises(ValueError, match="export the model again"):
        torch_tvm_backend.load(path).get_state()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:While compiling")
def test_t5_through_transformers_wrappers(tmp_path):
    hf, wrappers = pytest.importorskip("transformers"), pytest.importorskip("transformers.integrations.executorch")
    sizes = {"vocab_size": 100, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    t5 = hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **sizes)).eval()
    programs = wrappers.Seq2SeqLMExportableModule(t5, max_hidden_seq_length=16, max_cache_length=16).export()
    functions, path = {"encode": programs.exported_encoder, "decode": programs.exported_decoder}, tmp_path / "model.so"
    model = torch_tvm_backend.load(torch_tvm_backend.export(functions, dict.fromkeys(functions), path, OPTIONS))
    encode, decode = (each.module() for each in functions.values())
    for length in (13, 4):
        ids = torch.randint(100, (1, length))
        assert_close(hidden := model["encode"](ids), encode(ids), atol=1e-4, rtol=1e-4)
        for position, token in enumerate(torch.randint(100, (3, 1, 1))):
            step = token, hidden, torch.tensor([position])
            assert_close(model["decode"](*step), decode(*step), atol=1e-4, rtol=1e-4)
    # Unlike its program, the module keeps the first call's cross-attention for all later ones.
    decoder = wrappers.Seq2SeqLMDecoderExportableModuleWithStaticCache(t5, 16, 1).eval()
    with pytest.raises(ExportError, match=r"left in cache.is_updated.0, cache.cross_attention_cache"):
        torch_tvm_backend.export(decoder, step, path, OPTIONS)
