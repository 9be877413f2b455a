"""The compiler's stages, which `torch.compile` and export both go through: `optimized`, then `scheduled`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import fx

from .cache.records import UNFUSED
from .checking.known_masks import find_band
from .checking.rounding import follow_eager
from .checking.verify import verified
from .compat import torch_internals
from .dispatch.candidates import has_fused_kernel, offered
from .dispatch.choose import Choice, Dispatcher
from .dispatch.sharing import share_preparations
from .ir.graph import Graph
from .ir.target import Feature, Target
from .lowering import SIZES, Settings, lower
from .lowering.raced import race_decompositions
from .lowering.standalone import lower_standalone
from .options import Options
from .passes import optimize
from .passes.memory.schedule import Schedule, on_streams
from .passes.memory.weights import mark_static

_PRECISIONS = {"fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Scheduled:
    """Graphs of launches and calls."""

    choices: list[Choice]
    prepare: Graph | None  # with `freeze`, the work on weights, whose results are the main graph's further inputs
    main: Graph
    schedule: Schedule


def _settings(device: torch.device, target: Target, options: Options) -> Settings:
    if not target.is_gpu:
        return Settings(device, int8_products=True)
    conv_tf32, matmul_tf32 = torch_internals.tf32_switches()
    conv_tf32 = conv_tf32 if torch.backends.cudnn.enabled else matmul_tf32  # eager's convs then use cuBLAS
    int8, float8 = target.has(Feature.MMA_INT8), target.has(Feature.MMA_FLOAT8)
    float8 = float8 and options.precision == "fp8"
    precision = _PRECISIONS.get(options.precision)
    for_gpu_kernels = {"whole_norms": True, "column_sums": True, "raced_weight_gradients": True, "bundles": True}
    for_gpu_kernels |= {"planar_inputs": True, "trains_attention": target.has(Feature.WGMMA)}
    return Settings(device, precision, conv_tf32, matmul_tf32, int8, float8, **for_gpu_kernels)


def run_passes(
    graph: Graph,
    device: torch.device,
    target: Target,
    *,
    freeze: bool,
    excluded: Collection[str] = (),
    float8: bool = False,
) -> None:
    has_kernel, band_finder = partial(has_fused_kernel, target=target), partial(find_band, device=device)
    optimize(
        graph, target, freeze=freeze, has_kernel=has_kernel, find_band=band_finder, excluded=excluded, float8=float8
    )


def optimized(
    module: fx.GraphModule,
    device: torch.device,
    target: Target,
    options: Options,
    weights: Collection[int],
    excluded: Collection[str] = (),
    standalone: bool = False,
) -> Graph:
    """The fused ops. `excluded` names ATen nodes that PyTorch runs, and passes that are skipped."""
    settings = replace(_settings(device, target, options), exports_for_gpu=standalone and target.is_gpu)
    graph = (lower_standalone if standalone else lower)(module, settings, weights, excluded)

    def fuse(each: Graph) -> None:
        run_passes(each, device, target, freeze=options.freeze, excluded=excluded, float8=options.precision == "fp8")
        if device.type == "cuda":
            follow_eager(each, device)

    fuse(graph)
    if not standalone and SIZES not in module.meta and options.tune != "off":
        race_decompositions(graph, module, settings, fuse, lambda group: UNFUSED in offered(group, target))
    return graph


def scheduled(
    graph: Graph,
    dispatcher: Dispatcher,
    options: Options,
    split: Callable[[Graph], tuple[Graph, Graph]],
    *,
    concurrent: bool,
) -> Scheduled:
    """A kernel for each fused op, and their order. With `freeze`, `split` takes out the work on weights."""
    choices = share_preparations(dispatcher.run(graph))
    graph.validate(replace(graph, steps=[choice.step for choice in choices]))  # with the tentative groups that won
    checked = partial(verified, frozen=options.freeze) if options.verify else lambda _, steps: steps
    graph.steps = [step for choice in choices for step in checked(choice.step, choice.steps)]
    mark_static(graph)
    prepare, main = split(graph) if options.freeze else (None, graph)
    dispatcher.kernels.request([*(prepare.steps if prepare else ()), *main.steps])
    schedule = on_streams(main.steps, limits_memory=graph.training) if concurrent else Schedule(main.steps)
    return Scheduled(choices, prepare, main, schedule)
