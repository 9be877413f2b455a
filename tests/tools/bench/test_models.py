import sys

import pytest
import torch
from torch import nn

from torch_tvm_backend.tools.cli.arguments import ModelFlags
from torch_tvm_backend.tools.models import WORKLOADS, InputError, ModelRequest
from torch_tvm_backend.tools.models.loader import load_request
from torch_tvm_backend.tools.models.parsing import parse_dtype, parse_inputs, parse_options

# Small enough for one core. The workloads left out share their network with one that is here.
SMALL_SHAPES = {
    "unet_fp16_b1": "1x1x32x32",
    "googlenet_b1": None,
    "stem7x7": "1x3x32x32",
    "roi_head_b1000": "1x1024x7x7",
    "deform_3x64": "1x3x8x8",
    "deform_256_fp16": "1x256x8x8",
    "resnet50_fp16_b1": None,
    "mobilenet_v2_fp16_b1": None,
    "bert_fp16_b1": "1x8",
}


def parse_shapes(text):
    return tuple(each.largest for each in parse_inputs(text))


def load(spec, shape=None, dtype=None, device=None, batch=None):
    """As the command line does."""
    (request,) = ModelFlags(shape and [shape], batch and str(batch), dtype and str(dtype), device).requests([spec])
    return load_request(request)


@pytest.mark.parametrize("text", ["1x3x8", "1X3X8", "1,3,8", "(1, 3, 8)", "[1, 3, 8]", "1 3 8", " 1 x 3 x 8 "])
def test_shapes_as_people_type_them(text):
    assert parse_shapes(text) == ((1, 3, 8),)
    assert parse_shapes(f"{text}+(5,)") == ((1, 3, 8), (5,))


@pytest.mark.parametrize("text", ["", "1x", "1x0", "-1x3", "1.5", "1,,3", "1x3+", "Nx3"])
def test_what_is_not_a_shape(text):
    with pytest.raises(InputError, match="not a shape"):
        parse_shapes(text)


def test_dtypes_and_options_as_people_type_them():
    assert {parse_dtype(text) for text in ("fp16", "half", "Float16", "torch.float16")} == {"float16"}
    assert parse_options("a=True, b=off,c=2,d=0.5") == {"a": True, "b": "off", "c": 2, "d": 0.5}


@pytest.mark.parametrize("name", SMALL_SHAPES)
@torch.no_grad()
def test_a_workload_fits_float16_and_depends_on_its_input(name):
    pytest.importorskip("transformers" if name.startswith("bert") else "torchvision")
    model = load(name, SMALL_SHAPES[name], "fp32", "cpu")
    peaks = []
    for layer in model.module.modules():
        assert not layer.training
        if isinstance(layer, nn.Conv2d | nn.Linear | nn.BatchNorm2d):
            layer.register_forward_hook(lambda _layer, _inputs, output: peaks.append(output.abs().max()))
    reversed_inputs = [x.flatten().flip(0).view_as(x) for x in model.inputs]
    output, other = model.module(*model.inputs)[0], model.module(*reversed_inputs)[0]
    assert all(0.01 < peak < 1000 for peak in peaks)
    assert (output - other).norm() > 0.08 * output.norm()


def test_argsort_has_no_ties():
    (scores,) = load("argsort_56k", device="cpu").inputs
    assert scores.shape == WORKLOADS["argsort_56k"].shape
    assert scores.unique().numel() == scores.numel()


def test_loading_repeats_and_leaves_the_callers_generator_alone():
    pytest.importorskip("torchvision")
    first = load("deform_256_fp16", device="cpu", batch=1)
    torch.rand(1)
    state = torch.get_rng_state()
    second = load("deform_256_fp16", device="cpu", batch=1)
    assert torch.equal(state, torch.get_rng_state())
    assert [(x.shape, x.dtype) for x in first.inputs] == [((1, 256, 64, 64), torch.half), ((1, 18, 64, 64), torch.half)]
    torch.testing.assert_close(
        (first.inputs, first.module.weight), (second.inputs, second.module.weight), rtol=0, atol=0
    )


def test_timm_knows_its_input_size():
    pytest.importorskip("timm")
    model = load("timm:test_resnet", device="cpu", batch=2)
    assert model.module(*model.inputs).shape == (2, 1000)


def test_an_encoder_decoder_from_a_config_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2).save_pretrained(tmp_path)
    model = load(f"hf:{tmp_path}", device="cpu")
    assert model.module(*model.inputs).last_hidden_state.shape == (1, 128, 8)


def test_a_factorys_examples_keep_their_values_at_other_shapes(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\ndef build(): return torch.nn.Embedding(3, 2), torch.tensor([[1, 2]])"
    )
    model = load(f"{tmp_path}/net.py:build", dtype=torch.bfloat16, device="cpu", batch=50)
    assert model.inputs[0].unique().tolist() == [1, 2]
    output = model.module(*model.inputs)
    assert (output.shape, output.dtype) == ((50, 2, 2), torch.bfloat16)


def test_an_export_with_a_keyword_input(tmp_path):
    module, x, y = nn.Bilinear(3, 3, 2), torch.randn(2, 3), torch.randn(2, 3)
    torch.export.save(torch.export.export(module, (x,), {"input2": y}), tmp_path / "net.pt2")
    model = load(str(tmp_path / "net.pt2"), device="cpu")
    torch.testing.assert_close(model.module(*model.inputs), module(x, y))


@pytest.mark.parametrize(
    ("spec", "source", "message"),
    [
        ("net.py:biuld", "def build(): pass", "did you mean build"),
        ("net.py:build", "def build(): return 3", "returned int"),
        ("net.py:build", "def build(): return 1 / 0", "ZeroDivisionError"),
        ("net.py:build", "from torch.nn import ReLU as build", "--shape"),
        ("net.pt2", "text", "not an exported program"),
    ],
)
def test_a_bad_file_says_what_to_do(tmp_path, spec, source, message):
    (tmp_path / spec.partition(":")[0]).write_text(source)
    with pytest.raises(InputError, match=message):
        load(f"{tmp_path}/{spec}", device="cpu")


def test_a_missing_extra_or_gpu_says_what_to_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="pip install"):
        load("timm:resnet18")
    with pytest.raises(InputError, match="--device cpu"):
        load("stem7x7", device="cuda")


@pytest.mark.parametrize("spec", ["{name}/nets/small.py:build", "{name}.nets.small:build"])
def test_a_factory_in_a_package_with_relative_imports_and_keyword_inputs(tmp_path, monkeypatch, spec):
    name = "by_path" if "/" in spec else "by_name"
    (tmp_path / name / "nets").mkdir(parents=True)
    (tmp_path / name / "__init__.py").write_text("WIDTH = 3")
    (tmp_path / name / "nets/__init__.py").touch()
    (tmp_path / name / "nets/small.py").write_text(
        "import torch\nfrom .. import WIDTH\n"
        "def build(): return torch.nn.Bilinear(WIDTH, 5, 2), {'input2': torch.ones(1, 5), 'input1': torch.ones(1, 3)}"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    model = load(spec.format(name=name), device="cpu", batch=4)
    assert model.module(*model.inputs).shape == (4, 2)


def test_each_input_may_have_a_dtype(tmp_path):
    (tmp_path / "net.py").write_text("from torch.nn import Identity as build")
    text = "99:int64:7+99:bool+2:float32+2"
    (request,) = ModelFlags([text], None, "fp16", "cpu").requests([f"{tmp_path}/net.py:build"])
    ids, mask, wide, narrow = load_request(request).inputs
    assert [x.dtype for x in (ids, mask, wide, narrow)] == [torch.int64, torch.bool, torch.float32, torch.float16]
    assert ids.unique().tolist() == list(range(7)) and 0 < mask.sum() < 99 and text in request.name


@pytest.mark.parametrize(
    ("text", "message"), [("2:int7", "unknown dtype"), ("2:", "unknown"), ("2:int8:300", "to 128")]
)
def test_a_bad_input_dtype_says_what_to_do(text, message):
    with pytest.raises(InputError, match=message):
        parse_inputs(text)


def test_pretrained_weights_are_loaded_as_they_are(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    config.save_pretrained(tmp_path)
    request = ModelRequest(f"hf:{tmp_path}", device="cpu", pretrained=True)
    with pytest.raises(InputError, match="cannot load the weights"):
        load_request(request)
    torch.manual_seed(5)
    (saved := transformers.BertForSequenceClassification(config).eval()).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcd"]))
    model = load_request(ModelRequest(request.spec, parse_inputs("2x8"), device="cpu", pretrained=True))
    assert model.module.names == ("input_ids", "attention_mask", "token_type_ids") and model.shapes == [[2, 8]] * 3
    assert model.inputs[1].any() and not model.inputs[1].all()
    torch.testing.assert_close(model.module(*model.inputs).logits, saved(*model.inputs).logits)
    config.architectures = ["BertForSomethingNew"]
    config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="is a BertForSomethingNew, which transformers"):
        load_request(request)
    with pytest.raises(InputError, match="no published weights"):
        load_request(ModelRequest("stem7x7", device="cpu", pretrained=True))
