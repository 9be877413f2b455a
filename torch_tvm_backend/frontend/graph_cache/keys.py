"""The key of a saved graph: that of PyTorch's AOTAutograd cache, and what else our compiler would look at.

A graph has a key only if PyTorch's allow-list passes it, and all its functions are PyTorch's own.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ...cache.files import digest
from ...compat.autograd_cache import autograd_key
from ...compat.dynamo import static_input_type
from ...compat.torch_internals import any_autocast_enabled, attention_priorities, tf32_switches
from ...compiler import is_observed
from ...decompositions import REGISTERED
from ...options import Options
from ...toolchain.machine import host_platform, target_for, versions

_PACKAGES = ("torch", "_operator", "math", "builtins")
_PLAIN = (bool, int, float, complex, str, type(None), type(...), slice, torch.dtype, torch.device, torch.layout)
_ATTENTION_SWITCHES = ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")


@functools.cache
def _package_digest() -> str:
    files = (path for path in Path(__file__).parents[2].rglob("*") if path.suffix in (".py", ".c", ".cuh", ".jsonl"))
    shipped = (Path(__file__).parents[3] / "tuning_cache").glob("*.jsonl")  # in a checkout
    return digest(*(path.read_text() for path in sorted([*files, *shipped])))


def is_builtin(target: Any) -> bool:
    """PyTorch's allow-list also passes custom ops and extensions, which could change and keep their names."""
    if isinstance(target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return str(target).startswith(("aten.", "prims.", "_c10d_functional.")) or str(target) == "flex_attention"
    if code := getattr(target, "__code__", None):
        return Path(code.co_filename).is_relative_to(Path(torch.__file__).parent)
    return (getattr(target, "__module__", None) or "").partition(".")[0] in _PACKAGES


def _is_cacheable(node: fx.Node) -> bool:
    if node.op == "get_attr":
        inner = getattr(node.graph.owning_module, str(node.target), None)
        return isinstance(inner, fx.GraphModule) and all(map(_is_cacheable, inner.graph.nodes))
    if node.op == "call_module" or (node.op == "call_function" and not is_builtin(node.target)):
        return False
    known = (*_PLAIN, fx.Node, torch.memory_format)
    return all(isinstance(leaf, known) for leaf in tree_leaves((node.args, node.kwargs), lambda x: type(x) is slice))


def _input(node: fx.Node, given: Any) -> object:
    """The facts about an input that its fake tensor lacks."""
    is_inference = isinstance(given, torch.Tensor) and given.is_inference()
    return type(given), is_inference, static_input_type(node)


def _switches() -> list[object]:
    """What tracing and the compiler both read. All threads share it."""
    attention = [getattr(torch.backends.cuda, f"{name}_enabled")() for name in _ATTENTION_SWITCHES]
    attention += [attention_priorities(), torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()]
    libraries = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled, tf32_switches()
    shipped = os.environ.get("TORCH_TVM_SHIPPED_RECORDS")
    return [*attention, *libraries, torch.get_default_dtype(), shipped, torch.compiler.config.cache_key_tag]


def _thread_state() -> list[object]:
    """What only tracing reads. Autocast's dtype counts while it is off too, for a region that names none."""
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    modes = any_autocast_enabled(), torch.is_autocast_cache_enabled(), torch.is_inference_mode_enabled()
    return [*autocast, *modes, torch.get_default_device()]


def _device(device: torch.device) -> object:
    """The device's part of the key. CPU kernels serve any number of threads."""
    target = target_for(device)
    return (target if target.is_gpu else replace(target, name="", cores=0)), versions(target)


def machine_key(devices: Iterable[torch.device]) -> str:
    return digest(host_platform(), *sorted(str(_device(device)) for device in devices), _package_digest())


def devices_in(module: fx.GraphModule) -> set[torch.device]:
    examples = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    return {torch.device("cpu"), *(x.device for x in examples if isinstance(x, torch.Tensor))}


def main_device(module: fx.GraphModule) -> torch.device:
    return max(devices_in(module), key=lambda device: device.type == "cuda")


def takes_plain_inputs(example_inputs: Sequence[Any]) -> bool:
    tensors = (x for x in example_inputs if not isinstance(x, torch.SymInt))
    return all(type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided for x in tensors)


def is_wanted() -> bool:
    """Tools that observe the compiler need it to run."""
    return os.environ.get("TORCH_TVM_SAVED_GRAPHS") != "0" and not is_observed()


def may_save(options: Options) -> bool:
    unusual = options.verify or options.pipeline or torch.are_deterministic_algorithms_enabled()
    # Any graph may come to use a decomposition of PyTorch's own op, and no key covers a user's function.
    return not unusual and not any(map(is_builtin, REGISTERED))


def settings_key(options: Options, devices: Collection[torch.device]) -> str | None:
    """All of a key but the graph's part. None if no graph on these devices is saved."""
    if any(device.type not in ("cpu", "cuda") for device in devices) or len(devices) > 2 or torch.version.hip:
        return None
    settings = replace(options, cache_dir=Path(), strict=False, cache_only=False, background=True)
    return digest(settings, *_switches(), machine_key(devices))


def graph_key(module: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> str | None:
    """The key of Dynamo's graph for inference. With None, only its programs can be saved, under their ATen graphs."""
    if not may_save(options) or not takes_plain_inputs(example_inputs):
        return None
    if not all(map(_is_cacheable, module.graph.nodes)):
        return None
    if not (settings := settings_key(options, devices_in(module))) or not (graph_part := autograd_key(module)):
        return None
    inputs = map(_input, module.graph.find_nodes(op="placeholder"), example_inputs)
    subgraphs = (each.code for each in module.children() if isinstance(each, fx.GraphModule))
    return digest(graph_part, *subgraphs, *inputs, *_thread_state(), settings)
