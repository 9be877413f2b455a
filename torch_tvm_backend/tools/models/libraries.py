"""Architectures from torchvision, timm and transformers, with random weights."""

import contextlib
import importlib
import inspect
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch

from torch_tvm_backend.input_errors import InputError, suggest, summarize
from torch_tvm_backend.tools.models.batch_norm import randomize_batch_norms
from torch_tvm_backend.tools.models.blueprint import Blueprint, Inputs, KeywordCall
from torch_tvm_backend.tools.models.parsing import Shape


def import_extra(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise InputError(f"this model needs {package}; run: pip install {package}") from error


@contextlib.contextmanager
def _fetching_weights(name: str, pretrained: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library's download has errors of its own
        if not pretrained:
            raise
        fix = "check its name and the network, or leave out --pretrained"
        raise InputError(f"cannot load the weights of {name} ({summarize(error)}); {fix}") from error


def _image_model(module: torch.nn.Module, sample: Shape, pretrained: bool) -> Blueprint:
    """Some untrained classifiers are all zeros, and then any kernel would give the right output."""
    if pretrained:
        return Blueprint(module.eval(), ((1, *sample),))
    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear) and not layer.weight.any():
            layer.reset_parameters()
    return Blueprint(randomize_batch_norms(module, sample), ((1, *sample),))


def from_torchvision(name: str, pretrained: bool = False) -> Blueprint:
    models = import_extra("torchvision").models
    if name not in models.list_models():
        fix = suggest(name, models.list_models(), "see torchvision.models.list_models()")
        raise InputError(f"torchvision has no model {name!r}; {fix}")
    builder = models.get_model_builder(name)
    arguments: dict[str, Any] = {"weights": "DEFAULT" if pretrained else None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        arguments["weights_backbone"] = None
    if name in ("googlenet", "inception_v3") and not pretrained:
        arguments |= {"aux_logits": False, "init_weights": False}
    sample: Shape = (3, 299, 299) if name == "inception_v3" else (3, 224, 224)
    if name in models.list_models(models.video):
        sample = (3, 16, 224, 224)
    with _fetching_weights(name, pretrained):
        module = builder(**arguments)
    return _image_model(module, sample, pretrained)


def from_timm(name: str, pretrained: bool = False) -> Blueprint:
    timm = import_extra("timm")
    if not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}; {suggest(name, timm.list_models(), 'see timm.list_models()')}")
    with _fetching_weights(name, pretrained):
        module = timm.create_model(name, pretrained=pretrained)
    sample = tuple(module.pretrained_cfg["input_size"])
    return _image_model(module, sample, pretrained)


def from_hugging_face(name: str, pretrained: bool = False) -> Blueprint:
    """`name` is a model type, which needs no download, or a folder or Hub repository, whose config is read."""
    transformers = import_extra("transformers")
    if name in transformers.CONFIG_MAPPING:
        config = transformers.AutoConfig.for_model(name)
    else:
        try:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            fix = suggest(name, transformers.CONFIG_MAPPING.keys(), "give a model type, a folder or a Hub repository")
            raise InputError(f"found no usable config for hf:{name} ({summarize(error)}); {fix}") from error
    config.use_cache = False
    if pretrained:
        with _fetching_weights(name, pretrained):
            module = transformers.AutoModel.from_pretrained(name, config=config, trust_remote_code=False).eval()
    else:
        module = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
    if module.main_input_name == "input_ids":
        return _text_model(module, config)
    if module.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        sample = (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
        return _image_model(module, sample, pretrained)
    return Blueprint(module)


def _text_model(module: torch.nn.Module, config: Any) -> Blueprint:
    def token_ids(shapes: Sequence[Shape]) -> Inputs:
        return tuple(torch.randint(config.vocab_size, shape) for shape in shapes)

    shape = (1, min(128, getattr(config, "max_position_embeddings", 128)))
    if getattr(config, "is_encoder_decoder", False):
        return Blueprint(KeywordCall(module, ["decoder_input_ids"]).eval(), (shape, shape), token_ids)
    return Blueprint(module, (shape,), token_ids)
