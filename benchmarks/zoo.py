"""Runs well-known models under strict=True, and prints each one's error, share of ops in TVM, compile time and speed.

python benchmarks/zoo.py                    pretrained models on the CPU, and torchvision's too if there is a GPU
python benchmarks/zoo.py minilm resnet18    only these
"""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tvm_backend.compiler import Compilation, observe
from torch_tvm_backend.dispatch.turns import alone_on
from torch_tvm_backend.tools.models.libraries import from_torchvision

_SENTENCE = "The quick brown fox jumps over the lazy dog, and then"
_CLASSIFIERS = (
    *("alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "efficientnet_v2_s", "googlenet", "inception_v3"),
    *("maxvit_t", "mnasnet1_0", "mobilenet_v2", "mobilenet_v3_large", "regnet_y_400mf", "resnet18", "resnext50_32x4d"),
    *("shufflenet_v2_x1_0", "squeezenet1_1", "swin_t", "swin_v2_t", "vgg11", "vit_b_16", "wide_resnet50_2"),
)
_DETECTORS = ("fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn", "retinanet_resnet50_fpn")


@dataclass
class Subject:
    module: Any
    inputs: Any
    call: Callable[[Any, Any], Any] = lambda module, inputs: module(inputs)


def _timm(name: str) -> Subject:
    import timm

    return Subject(timm.create_model(name, pretrained=True), torch.randn(1, 3, 224, 224))


def _transformer(kind: str, name: str, inputs: dict[str, Any] | None, *results: str) -> Subject:
    import transformers

    def call(module: Any, inputs: Any) -> Any:
        output = module(**inputs)
        return [output[result] for result in results]

    inputs = inputs or dict(transformers.AutoTokenizer.from_pretrained(name)(_SENTENCE, return_tensors="pt"))
    return Subject(getattr(transformers, kind).from_pretrained(name, dtype=torch.float32), inputs, call)


def _generator(name: str) -> Subject:
    def generate(module: Any, inputs: Any) -> Any:
        return module.generate(**inputs, max_new_tokens=12, do_sample=False, pad_token_id=module.config.eos_token_id)

    subject = _transformer("AutoModelForCausalLM", name, None)
    return Subject(subject.module, subject.inputs, generate)


def _image() -> dict[str, Any]:
    return {"pixel_values": torch.randn(1, 3, 224, 224)}


def _speech() -> dict[str, Any]:
    return {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": torch.tensor([[50258, 50259, 50359]])}


def _torchvision(name: str) -> Subject:
    blueprint = from_torchvision(name)
    for layer in blueprint.module.modules():  # some heads start at zero, which would hide every error
        if isinstance(layer, torch.nn.Linear) and not layer.weight.any():
            layer.reset_parameters()
    return Subject(blueprint.module, torch.randn(1, 3, *[299 if name == "inception_v3" else 224] * 2))


def _detector(name: str) -> Subject:
    """Random weights leave many boxes nearly tied, so only the scores of the best, in order, are compared."""
    from torchvision.models import get_model

    from torch_tvm_backend.tools.models.batch_norm import randomize_batch_norms

    threshold = {"score_thresh" if name.startswith("retinanet") else "box_score_thresh": 0.0}
    module = get_model(name, weights_backbone=None, min_size=224, max_size=224, **threshold)
    randomize_batch_norms(module.backbone, (3, 224, 224))
    return Subject(module, [torch.rand(3, 224, 224)], lambda module, images: module(images)[0]["scores"][:5])


PRETRAINED: dict[str, Callable[[], Subject]] = {
    "resnet50": lambda: _timm("resnet50.a1_in1k"),
    "vit": lambda: _transformer("AutoModelForImageClassification", "google/vit-base-patch16-224", _image(), "logits"),
    "minilm": lambda: _transformer("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", None, "last_hidden_state"),
    "distilgpt2": lambda: _generator("distilbert/distilgpt2"),
    "whisper": lambda: _transformer("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny", _speech(), "logits"),
    "detr": lambda: _transformer(
        "AutoModelForObjectDetection", "facebook/detr-resnet-50", _image(), "logits", "pred_boxes"
    ),
}
RANDOM: dict[str, Callable[[], Subject]] = {
    **{name: partial(_torchvision, name) for name in (*_CLASSIFIERS, "deeplabv3_resnet50")},
    **{name: partial(_detector, name) for name in _DETECTORS},
}


@dataclass(frozen=True)
class Result:
    error: float
    eager_error: float
    share_in_tvm: float
    compile_seconds: float
    speedup: float

    @property
    def is_correct(self) -> bool:
        return self.error <= 2 * self.eager_error + 1e-6


def _error(got: Any, want: Any) -> float:
    ours, exact = (torch.cat([leaf.double().flatten() for leaf in tree_leaves(each)]) for each in (got, want))
    return float((ours - exact).norm() / exact.norm()) if ours.shape == exact.shape else float("inf")


def _share_in_tvm(compilations: list[Compilation]) -> float:
    """Of the steps that run, those that are our kernels and not a library's or PyTorch's."""
    choices = [choice for compilation in compilations for choice in compilation.choices]
    return sum(bool(choice.winner and choice.winner.family != "library") for choice in choices) / len(choices)


def _seconds(run: Callable[[], Any], device: str) -> float:
    start = time.perf_counter()
    run()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def measure(name: str, device: str, tune: str = "quick", rounds: int = 9, freeze: bool = False) -> Result:
    torch.manual_seed(0)
    torch._dynamo.reset()
    subject = (PRETRAINED | RANDOM)[name]()
    eager, inputs = (
        subject.module.eval().to(device),
        tree_map_only(torch.Tensor, lambda t: t.to(device), subject.inputs),
    )
    wide = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, inputs)
    exact = subject.call(copy.deepcopy(eager).double(), wide)
    ours = copy.copy(eager)  # on the very weights that were loaded, which a deep copy would align
    ours.forward = torch.compile(ours.forward, backend="tvm", options={"strict": True, "tune": tune, "freeze": freeze})
    runs = [partial(subject.call, module, inputs) for module in (ours, eager)]
    with observe() as compilations:
        compile_seconds = _seconds(runs[0], device)
    errors = [max(_error(run(), exact) for _ in range(2)) for run in runs]  # later calls replay a CUDA graph
    with alone_on(torch.device(device)):
        times = [[_seconds(run, device) for run in runs] for _ in range(rounds)]
    speedup = statistics.median(theirs / mine for mine, theirs in times)
    return Result(errors[0], errors[1], _share_in_tvm(compilations), compile_seconds, speedup)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(PRETRAINED | RANDOM))
    parser.add_argument("--device", choices=("cpu", "cuda"), help="run every model there")
    parser.add_argument("--tune", choices=("quick", "off", "full"), default="quick")
    parser.add_argument("--freeze", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(PRETRAINED | RANDOM):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    has_gpu, failures = torch.cuda.is_available(), 0
    print(f"{'model':24} device {'error':>8} {'eager':>8} in TVM  compile  speed")
    for name in arguments.models or [*PRETRAINED, *(RANDOM if has_gpu else ())]:
        device = arguments.device or ("cuda" if has_gpu and name in RANDOM else "cpu")
        try:
            result = measure(name, device, arguments.tune, freeze=arguments.freeze)
        except Exception as error:
            failures += 1
            print(f"{name:24} {device:6} FAILED: {error!r}", flush=True)
            continue
        failures += not result.is_correct
        print(
            f"{name:24} {device:6} {result.error:8.1e} {result.eager_error:8.1e} {result.share_in_tvm:6.0%} "
            f"{result.compile_seconds:6.1f} s {result.speedup:5.2f}x" + ("" if result.is_correct else "  WRONG"),
            flush=True,
        )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
