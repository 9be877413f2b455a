"""Compiles one ATen graph into a program for this process, and decides what a failure costs."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import fx

from .compat.torch_internals import no_autocast, no_dispatch_modes, no_torch_function
from .dispatch.choose import Choice, Dispatcher
from .dispatch.freezing import freeze
from .dispatch.linking import link
from .dispatch.stand_ins import without_libraries
from .dispatch.trimming import giving_memory_back
from .errors import CompileError, NoKernelError, UncheckableError, warn_once
from .ir.graph import Graph
from .ir.target import Target
from .ir.validator import InvalidGraph
from .lowering import SIZES
from .lowering.collectives import communicates
from .options import Options
from .passes.memory.slabs import fit_for_slabs
from .runtime import weight_guard
from .runtime.executable import Executable
from .runtime.lockstep import collectives_of, with_collectives_captured
from .runtime.program import Program
from .stages import optimized, scheduled
from .toolchain.builds import KernelStore
from .toolchain.built import NotCached
from .toolchain.machine import target_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compilation:
    program: Program
    choices: list[Choice]
    options: Options
    seconds: float
    module: fx.GraphModule  # the ATen graph
    graph: Graph  # of launches and calls; the program's plan has an instruction for each
    had_failures: bool = False  # whether PyTorch runs some ops because compiling them failed
    training: bool = False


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


def _replays(device: torch.device, options: Options) -> bool:
    return device.type == "cuda" and options.cuda_graphs and not options.verify


def program_of(
    main: Executable,
    prepare: Executable | None,
    library_free: Executable | None,
    weights: Collection[int],
    kernels: KernelStore,
    options: Options,
    *,
    training: bool = False,
) -> Program:
    if options.capture_collectives and _replays(main.device, options) and not training and collectives_of(main.plan):
        main = Executable(with_collectives_captured(main.plan, weights), main.kernels, main.transform)
    guard, on_cpu = kernels.c_library(weight_guard.SOURCE), not target_for(main.device).is_gpu
    how = {"cuda_graphs": _replays(main.device, options), "samples_weights": on_cpu, "keeps_arena": not training}
    return Program(main, prepare, weights, guard, strict=options.strict, library_free=library_free, **how)


def _attempt(
    module: fx.GraphModule, device: torch.device, options: Options, weights: Collection[int], excluded: set[str]
) -> Compilation:
    start, target = time.perf_counter(), target_for(device)
    graph = optimized(module, device, target, options, weights, excluded)
    shapes_vary = SIZES in module.meta  # other ranges of its graph may get programs too
    dispatcher = _dispatcher(device, target, options, shapes_vary)
    concurrent = _replays(device, options) and not (options.capture_collectives and communicates(module))
    split = partial(freeze, target=target, shapes_vary=shapes_vary)
    done, load = scheduled(graph, dispatcher, options, split, concurrent=concurrent), dispatcher.kernels.load
    done.main.activations = {} if options.verify else fit_for_slabs(done.main)  # `verify` compares each with PyTorch's
    prepare = link(done.prepare, load, device) if done.prepare and done.prepare.steps else None
    main = link(done.main, load, device, done.schedule, options.pipeline)
    is_one_graph = options.cuda_graphs and all(call.capturable for call in main.plan.calls().values())
    library_free = None
    if is_one_graph and not options.verify and (own := without_libraries(done.main, done.choices)):
        dispatcher.kernels.request(own.steps)
        library_free = link(own, load, device, transform=options.pipeline)
    program = program_of(main, prepare, library_free, weights, dispatcher.kernels, options, training=graph.training)
    seconds = time.perf_counter() - start
    return Compilation(program, done.choices, options, seconds, module, done.main, bool(excluded), graph.training)


@contextlib.contextmanager
def plain_pytorch() -> Iterator[None]:
    """Compiling happens inside the user's call, under their autocast, default device, grad and dispatch modes."""
    with no_torch_function(), no_dispatch_modes(), torch.inference_mode(False), torch.no_grad(), no_autocast():
        yield


def report_failure(error: Exception, options: Options) -> tuple[str, ...]:
    """Raise or warn, as the options say. Returns the nodes that are to blame, if they are known."""
    if isinstance(error, NoKernelError) and error.nodes:
        return error.nodes
    failure = error if isinstance(error, CompileError) else CompileError.about([], "a graph", repr(error))
    if isinstance(error, InvalidGraph):
        failure = CompileError.about(error.origins, "a graph", str(error))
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
            with plain_pytorch(), giving_memory_back(device):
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
