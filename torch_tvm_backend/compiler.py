"""The way through the compiler, for one ATen graph at fixed shapes."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import fx

from .checking.known_masks import find_band
from .checking.rounding import follow_eager
from .checking.verify import verified
from .compat import torch_internals
from .compat.torch_internals import no_autocast, no_torch_function
from .dispatch.choose import Choice, Dispatcher
from .dispatch.freezing import freeze
from .dispatch.linking import link
from .dispatch.sharing import share_mask_work
from .errors import CompileError, UncheckableError, warn_once
from .ir.graph import Graph
from .ir.target import Feature, Target
from .ir.validator import Validator
from .lowering import Settings, lower
from .options import Options
from .passes import check_graph, optimize
from .passes.memory.schedule import on_streams
from .passes.memory.weights import mark_static
from .runtime import watch
from .runtime.program import Program
from .toolchain.built import NotCached
from .toolchain.machine import target_for

log = logging.getLogger(__name__)
SHAPES_VARY = "tvm_shapes_vary"  # in a module's meta: other shapes of its graph may get programs too
_PRECISIONS = {"fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Compilation:
    program: Program
    choices: list[Choice]
    options: Options
    seconds: float
    graph: Graph  # of launches and calls; the program's plan has an instruction for each
    had_failures: bool = False  # whether PyTorch runs some ops because compiling them failed


_observers: list[list[Compilation]] = []


@contextlib.contextmanager
def observe() -> Iterator[list[Compilation]]:
    """Collects the compilations that happen meanwhile, in any thread."""
    seen: list[Compilation] = []
    _observers.append(seen)
    try:
        yield seen
    finally:
        _observers[:] = [other for other in _observers if other is not seen]


def is_observed() -> bool:
    return bool(_observers)


def _settings(device: torch.device, target: Target, options: Options) -> Settings:
    if not target.is_gpu:
        return Settings(device)
    conv_tf32, matmul_tf32 = torch_internals.tf32_switches()
    conv_tf32 = conv_tf32 if torch.backends.cudnn.enabled else matmul_tf32  # eager's convs then use cuBLAS
    int8, float8 = target.has(Feature.MMA_INT8), target.has(Feature.MMA_FLOAT8)
    float8 = float8 and options.precision == "fp8"
    precision = _PRECISIONS.get(options.precision)
    for_gpu_kernels = {"whole_norms": True, "column_sums": True, "raced_weight_gradients": True, "bundles": True}
    return Settings(device, precision, conv_tf32, matmul_tf32, int8, float8, **for_gpu_kernels)


def _dispatcher(device: torch.device, target: Target, options: Options, shapes_vary: bool) -> Dispatcher:
    """Records hold timings, taken with the vendor's library switched on. Other runs neither read nor write them."""
    effort, uses_records = options.tune, True
    if torch.are_deterministic_algorithms_enabled():
        effort, uses_records = "off", False
    elif not (torch.backends.cudnn if target.is_gpu else torch.backends.mkldnn).enabled:
        effort, uses_records = "quick" if effort == "full" else effort, False  # a search's workers save records
    how = {"effort": effort, "freeze": options.freeze, "strict": options.strict, "uses_records": uses_records}
    how |= {"cache_only": options.cache_only, "shares_weights": shapes_vary and options.freeze and not target.is_gpu}
    return Dispatcher(device, target, options.cache_dir, **how)  # type: ignore[arg-type]


def optimized(
    module: fx.GraphModule,
    device: torch.device,
    target: Target,
    options: Options,
    weights: Collection[int],
    excluded: Collection[str] = (),
) -> tuple[Graph, Validator]:
    graph = lower(module, _settings(device, target, options), weights, excluded)
    how = {"find_band": partial(find_band, device=device), "excluded": excluded}
    return graph, optimize(graph, target, freeze=options.freeze, **how)  # type: ignore[arg-type]


def _attempt(
    module: fx.GraphModule, device: torch.device, options: Options, weights: Collection[int], excluded: set[str]
) -> Compilation:
    start, target, on_gpu = time.perf_counter(), target_for(device), device.type == "cuda"
    graph, validator = optimized(module, device, target, options, weights, excluded)
    if on_gpu:
        follow_eager(graph, device)
    dispatcher = _dispatcher(device, target, options, SHAPES_VARY in module.meta)
    choices = share_mask_work(dispatcher.run(graph))
    check_graph(validator, replace(graph, steps=[choice.step for choice in choices]))  # with the fusions that won
    graph.steps = [step for choice in choices for step in choice.steps]
    if options.verify:
        graph.steps = [
            step for choice in choices for step in verified(choice.step, choice.steps, frozen=options.freeze)
        ]
    mark_static(graph)
    prepare, load = None, dispatcher.kernels.load
    if options.freeze:
        early, graph = freeze(graph, target, shapes_vary=SHAPES_VARY in module.meta)
        dispatcher.kernels.request([*early.steps, *graph.steps])
        prepare = link(early, load, device) if early.steps else None
    replays = on_gpu and options.cuda_graphs and not options.verify
    schedule = on_streams(graph.steps, frugal=graph.training) if replays else None
    main = link(graph, load, device, schedule, options.pipeline)
    watch_library = dispatcher.kernels.c_library(watch.SOURCE)
    program = Program(
        main,
        prepare,
        weights,
        watch_library,
        cuda_graphs=replays,
        keeps_arena=not graph.training,
        samples_weights=not target.is_gpu,
        strict=options.strict,
    )
    return Compilation(program, choices, options, time.perf_counter() - start, graph, bool(excluded))


@contextlib.contextmanager
def plain_pytorch() -> Iterator[None]:
    """Compiling happens inside the user's call, under their autocast, default device and grad mode."""
    with no_torch_function(), torch.inference_mode(False), torch.no_grad(), no_autocast():
        yield


def report_failure(error: Exception, options: Options) -> tuple[str, ...]:
    """Raise or warn, as the options say. Returns the nodes that are to blame, if they are known."""
    failure = error if isinstance(error, CompileError) else CompileError.about([], "a graph", repr(error))
    if isinstance(error, NotCached):
        failure = CompileError(
            f"torch-tvm-backend has cache_only=True, and its cache in {options.cache_dir} lacks {error}. "
            "Fill it with `torch-tvm warmup`, or run the model on such inputs once without that option."
        )
    if options.strict and not isinstance(failure, UncheckableError):
        raise failure from (error.__cause__ if failure is error else error)
    warn_once("compile", f"{failure}\n{failure.remedy}")
    return failure.nodes


def compile_module(
    module: fx.GraphModule, device: torch.device, options: Options, weights: Collection[int]
) -> Program | None:
    compilation = compile_graph_at(module, device, options, weights)
    return compilation.program if compilation else None


def compile_graph_at(
    module: fx.GraphModule, device: torch.device, options: Options, weights: Collection[int]
) -> Compilation | None:
    """None if the whole graph has to run in PyTorch. Each attempt leaves out what those before it failed on."""
    excluded: set[str] = set()
    while True:
        try:
            with plain_pytorch():
                compilation = _attempt(module, device, options, weights, excluded)
        except Exception as error:
            if oom := next((e for e in (error, error.__cause__) if isinstance(e, torch.OutOfMemoryError)), None):
                raise oom from None
            nodes = report_failure(error, options)
            if excluded.issuperset(nodes):
                return None
            excluded.update(nodes)
        else:
            log.info("compiled %d steps for %s in %.1f s", len(compilation.choices), device, compilation.seconds)
            for seen in _observers:
                seen.append(compilation)
            return compilation
