"""Turns a request into a module and inputs on a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from torch_tvm_backend.input_errors import InputError, as_input_error
from torch_tvm_backend.model_files import from_torchscript
from torch_tvm_backend.tools.models import field, files, libraries
from torch_tvm_backend.tools.models.blueprint import Blueprint, Inputs, clone_inputs, tensors_in
from torch_tvm_backend.tools.models.decoder import mark_caches_static
from torch_tvm_backend.tools.models.networks import NETWORKS
from torch_tvm_backend.tools.models.parsing import InputSpec
from torch_tvm_backend.tools.models.specs import ModelRequest, split_spec
from torch_tvm_backend.tools.models.traffic import Traffic, axes_of_ranges
from torch_tvm_backend.tools.models.training import Training
from torch_tvm_backend.tools.models.workloads import ALL_WORKLOADS, FIELD_WORKLOADS, WORKLOADS

_LIBRARIES = {"torchvision": libraries.from_torchvision, "timm": libraries.from_timm, "hf": libraries.from_hugging_face}


@dataclass(frozen=True)
class Model:
    """Call it as `model.module(*model.inputs)`."""

    name: str
    module: nn.Module
    inputs: Inputs
    device: torch.device
    unquantized: Callable[[], nn.Module] | None = None
    """For a quantized model: builds the module as it was before."""
    traffic: Traffic | None = None
    """If sizes vary. `inputs` then has typical ones."""

    @property
    def shapes(self) -> list[list[int]]:
        return [list(tensor.shape) for tensor in tensors_in(self.inputs)]


def run_eagerly(model: Model) -> None:
    """Tells inputs that do not fit the model from a compiler's failure."""
    with as_input_error(f"it fails in eager on {model.shapes}", "check --shape and --dtype"), torch.no_grad():
        model.module(*clone_inputs(model.inputs))


def resolve_device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise InputError("PyTorch sees no CUDA GPU; use --device cpu, or check the driver and PyTorch's build")
    if device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    if device.index >= torch.cuda.device_count():
        raise InputError(f"there is no {device}; the last GPU is cuda:{torch.cuda.device_count() - 1}")
    return device


def load_request(request: ModelRequest) -> Model:
    model = _load_unquantized(request)
    if request.train:  # the dtype is autocast's, and the weights stay as they are built
        if request.dtype == "float64":
            raise InputError("autocast has no float64; with --train, give --dtype bf16, fp16 or fp32")
        dtype = getattr(torch, request.dtype or ("bfloat16" if model.device.type == "cuda" else "float32"))
        return replace(model, module=Training(model.module, model.device, None if dtype == torch.float32 else dtype))
    if (workload := FIELD_WORKLOADS.get(request.spec)) and workload.quantization:
        field.quantize(model.module, workload.quantization)
        model = replace(model, unquantized=lambda: _load_unquantized(request).module)
    mark_caches_static(model.module)
    return model


def _load_unquantized(request: ModelRequest) -> Model:
    source, name = split_spec(request.spec)
    device = resolve_device(request.device)
    # All but the field suite are drawn on the CPU, so that every device gets the same numbers.
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(0)
        blueprint = _build(source, name, device, request.pretrained)
        inputs = _make_inputs(blueprint, request)
    dtype_name = request.dtype or (ALL_WORKLOADS[name].dtype if source == "workload" else None)
    dtype = getattr(torch, dtype_name) if dtype_name and not request.train else None

    def place(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    inputs = _retyped(tree_map_only(torch.Tensor, place, inputs), request.inputs)
    traffic = (
        Traffic(inputs, axes_of_ranges(inputs, [each.axes for each in request.inputs])) if request.has_ranges else None
    )
    inputs = traffic[traffic.typical] if traffic else inputs
    module = blueprint.module.to(device, dtype)
    if isinstance(module, torch.jit.ScriptModule):
        with as_input_error(f"cannot use {request.spec}", "check --shape and --dtype"):
            module = from_torchscript(module, inputs)
    return Model(request.name, module, inputs, device, traffic=traffic)


def _retyped(inputs: Inputs, types: Sequence[InputSpec]) -> Inputs:
    """Integers are drawn anew, unless the input already has some and no limit is given."""
    remaining, generator = iter(types), torch.Generator().manual_seed(0)

    def retype(tensor: torch.Tensor) -> torch.Tensor:
        if (kind := next(remaining, None)) is None or kind.dtype is None:
            return tensor
        dtype = getattr(torch, kind.dtype)
        if dtype.is_floating_point or (kind.limit == 2 and not tensor.is_floating_point()):
            return tensor.to(dtype)
        return torch.randint(kind.limit, tensor.shape, generator=generator).to(tensor.device, dtype)

    return tree_map_only(torch.Tensor, retype, inputs)


def _build(source: str, name: str, device: torch.device, pretrained: bool) -> Blueprint:
    if source in _LIBRARIES:
        return _LIBRARIES[source](name, pretrained)
    if pretrained:
        raise InputError(f"{name} has no published weights; --pretrained is for torchvision:, timm: and hf: models")
    match source:
        case "workload" if name in FIELD_WORKLOADS:
            return field.build(FIELD_WORKLOADS[name].network, device)
        case "workload":
            workload = WORKLOADS[name]
            return replace(NETWORKS[workload.network](), default_shapes=(workload.shape,))
        case "factory":
            return files.from_factory(name)
        case _:
            return files.from_export(name, device)


def _make_inputs(blueprint: Blueprint, request: ModelRequest) -> Inputs:
    shapes = tuple(each.largest for each in request.inputs) or blueprint.default_shapes
    if not shapes:
        raise InputError(f"{request.spec} has no example inputs; give their shapes, such as --shape 1x3x224x224")
    if request.batch is not None:
        shapes = tuple((request.batch, *shape[1:]) if shape else shape for shape in shapes)
    return blueprint.make_inputs(shapes)
