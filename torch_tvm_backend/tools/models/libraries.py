"""Architectures from torchvision, timm and transformers, with random or published weights."""

import contextlib
import importlib
import inspect
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from torch_tvm_backend.input_errors import InputError, as_input_error, suggest, summarize
from torch_tvm_backend.tools.models.batch_norm import randomize_batch_norms
from torch_tvm_backend.tools.models.blueprint import Blueprint, Inputs, KeywordCall
from torch_tvm_backend.tools.models.parsing import Shape


def import_extra(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise InputError(f"this model needs {package}; run: pip install {package}") from error


def _fetching_weights(name: str, pretrained: bool) -> contextlib.AbstractContextManager[None]:
    """Each library's download has errors of its own."""
    fix = "check its name and the network, or leave out --pretrained"
    return as_input_error(f"cannot load the weights of {name}", fix, Exception if pretrained else ())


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
        fix = suggest(name, transformers.CONFIG_MAPPING.keys(), "give a model type, a folder or a Hub repository")
        with as_input_error(f"found no usable config for hf:{name}", fix, (OSError, ValueError)):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config.use_cache = False
    if pretrained:
        architecture = _architecture(name, config, transformers)
        with _fetching_weights(name, pretrained):
            module = architecture.from_pretrained(name, config=config, trust_remote_code=False).eval()
    else:
        module = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
    if module.main_input_name == "input_ids":
        return _text_model(module, config, _tokenizers_inputs(name, module, transformers) if pretrained else [])
    if module.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        sample = (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
        return _image_model(module, sample, pretrained)
    return Blueprint(module)


def _architecture(name: str, config: Any, transformers: ModuleType) -> Any:
    """The class that saved the checkpoint. `AutoModel` would drop its head."""
    saved = (config.architectures or ["AutoModel"])[0]
    if not hasattr(getattr(transformers, saved, None), "from_pretrained"):
        fix = "upgrade transformers, or build the model in a file.py:factory"
        raise InputError(f"hf:{name} is a {saved}, which transformers {transformers.__version__} lacks; {fix}")
    return getattr(transformers, saved)


def _tokenizers_inputs(name: str, module: torch.nn.Module, transformers: ModuleType) -> list[str]:
    """Those beside the ids that the model takes, in the order of its parameters."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        names = tokenizer.model_input_names
    except Exception as error:  # each kind of tokenizer has errors of its own
        warnings.warn(
            f"hf:{name} has no usable tokenizer ({summarize(error)}); its inputs are ids and a mask", stacklevel=1
        )
        names = ["attention_mask"]
    return [each for each in inspect.signature(module.forward).parameters if each in names and each != "input_ids"]


def _text_model(module: torch.nn.Module, config: Any, others: Sequence[str]) -> Blueprint:
    """`others` name further inputs, which take the shape of the ids."""
    ids = ["input_ids", "decoder_input_ids"][: 2 if getattr(config, "is_encoder_decoder", False) else 1]
    names, text = [ids[0], *others, *ids[1:]], config.get_text_config()

    def draw(name: str, shape: Shape) -> torch.Tensor:
        if name == "attention_mask":  # it ends in padding, so that a comparison with eager covers that
            return (torch.arange(shape[-1]) < shape[-1] - shape[-1] // 4).long().expand(shape).contiguous()
        return torch.randint(text.vocab_size, shape) if name in ids else torch.zeros(shape, dtype=torch.int64)

    def make_inputs(shapes: Sequence[Shape]) -> Inputs:
        if not others:
            return tuple(draw(ids[0], shape) for shape in shapes)
        if len(shapes) not in (len(ids), len(names)):
            raise InputError(f"give one shape for each of {', '.join(ids)}, joined by +")
        given = dict(zip(ids if len(shapes) == len(ids) else names, shapes, strict=True))
        return tuple(draw(name, given.get(name, shapes[0])) for name in names)

    shapes = ((1, min(128, getattr(text, "max_position_embeddings", 128))),) * len(ids)
    keywords = names if others else ids[1:]
    return Blueprint(KeywordCall(module, keywords).eval() if keywords else module, shapes, make_inputs)
