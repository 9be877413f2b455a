"""Inference graphs that a later process loads from the cache, without AOTAutograd, lowering or dispatch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from ...cache.files import digest
from ...cache.records import record_key
from ...compat.aot_autograd import mark_dynamic
from ...compat.dynamo import TensorifyScalarRestartAnalysis, TensorifyState, backed_symbols, shape_env
from ...compiler import Compilation, compile_graph_at, program_of
from ...dispatch.background import switches_held
from ...options import Options
from ...runtime.executable import Executable
from ...toolchain.built import built_kernels
from ...toolchain.machine import target_for, toolchain
from ..graph_info import GraphInfo
from ..metadata import SavedInputs
from ..specialize import CompiledGraph, Runner, Specialization
from .archive import Archive, flattened, rebuilt
from .keys import main_device


@dataclass(frozen=True)
class Header:
    """What AOTAutograd found out about a graph. Each box of ranges has an entry of its own."""

    info: GraphInfo
    version_bumps: Sequence[int]  # the inputs whose version counters advance
    dynamic_axes: dict[int, set[int]]  # of the outputs, for the graph that takes them next
    guards: str | None = None  # on the symbolic sizes, as a Python expression
    nodes: list[tuple[Any, ...]] | None = None
    inputs: SavedInputs | None = None  # of a dynamic graph


def _archive(options: Options, device: torch.device) -> Archive:
    return Archive(options.cache_dir, built_kernels(options.cache_dir, target_for(device)))


@dataclass(frozen=True)
class _Restart:
    """In place of a header: AOTAutograd found floats that have to be constants, and had Dynamo trace again."""

    floats: frozenset[str]


def save_restart(key: str, dynamo_graph: fx.GraphModule, options: Options) -> None:
    restart = _Restart(frozenset(TensorifyState.force_specializations))
    archive = _archive(options, main_device(dynamo_graph))
    if archive.load(key) != restart:
        archive.save(key, restart, {}, [])


def unwrapped(
    graph: CompiledGraph, version_bumps: Sequence[int], dynamic_axes: dict[int, set[int]]
) -> Callable[..., Any]:
    """What AOTAutograd's runtime wrapper would do for this graph."""
    run = graph.call_unboxed

    def call(*args: Any) -> Sequence[Any]:
        if version_bumps:
            torch.autograd.graph.increment_version(list(map(args.__getitem__, version_bumps)))
        results = run(*args)
        for number, axes in dynamic_axes.items() if mark_dynamic else ():
            mark_dynamic(results[number], axes)
        return results

    return call if version_bumps or dynamic_axes else run


class SavedGraph(CompiledGraph):
    def __init__(self, key: str, header: Header, options: Options, module: fx.GraphModule | None = None) -> None:
        """`module` is None if the header was loaded from the cache."""
        device = header.info.device
        assert device is not None
        self.key, self.header, self.archive = key, header, _archive(options, device)
        self._traced, self.is_saved, self._may_be_saved = module, module is None, False
        self._start(header.info, options)

    @classmethod
    def load(cls, key: str, device: torch.device, options: Options) -> SavedGraph | None:
        archive = _archive(options, device)
        if (header := archive.load(key)) is None:
            return None
        if isinstance(header, _Restart):
            if header.floats <= TensorifyState.force_specializations:
                return None  # it would start again for ever
            for name in header.floats:
                TensorifyState.specialize(name)
            raise TensorifyScalarRestartAnalysis
        graph = cls(key, header, options)
        graph.archive = archive
        return graph

    def guards_hold(self, dynamo_graph: fx.GraphModule) -> bool:
        """If the saved guards hold, evaluating them on the symbols hands them to Dynamo, as tracing would have."""
        guards, symbols = self.header.guards, list(backed_symbols(dynamo_graph).values())
        values = ([x.node.hint for x in symbols], symbols)
        return not guards or all(shape_env().evaluate_guards_expression(guards, each) for each in values)

    def record_guards(self, dynamo_graph: fx.GraphModule, earlier: int) -> None:
        """Saves the shape guards. Those that tracing added, after Dynamo's `earlier`, must use known symbols only."""
        known, env = backed_symbols(dynamo_graph), shape_env()
        guards = [guard for guard in env.guards if guard.expr.free_symbols <= known.keys()]
        self._may_be_saved = all(guard.expr.free_symbols <= known.keys() for guard in env.guards[earlier:])
        if self._may_be_saved and known:
            self.header = replace(self.header, guards=env.produce_guards_expression([*known.values()], guards=guards))

    @functools.cached_property
    def _module(self) -> fx.GraphModule:  # type: ignore[override]
        return self._traced or rebuilt(self.header.nodes or [])

    def unwrapped(self) -> Callable[..., Sequence[Any]]:
        return unwrapped(self, self.header.version_bumps, self.header.dynamic_axes)

    @functools.cached_property
    def _with_metadata(self) -> fx.GraphModule:
        assert self.header.inputs is not None
        return self.header.inputs.passed_to(self._module)

    def _described(self, args: list[Any]) -> fx.GraphModule:
        return self._with_metadata if self._symbolic and not self._traced else super()._described(args)

    def _program(self, wanted: Specialization, args: list[Any]) -> Runner | None:
        program = self._loaded_or_compiled(wanted, args)
        if program and self._may_be_saved and not self.is_saved:
            inputs = SavedInputs.of(self._module) if self._symbolic else None
            header = replace(self.header, nodes=flattened(self._module), inputs=inputs)
            self.is_saved = self.archive.save(self.key, header, {}, [])
        return program

    def _entry(self, wanted: Specialization) -> str:
        return digest(self.key, wanted.key, wanted.box, self._options.freeze, sorted(self._weights))

    def _has_saved_plan(self, wanted: Specialization) -> bool:
        return self.archive.has(self._entry(wanted))

    def _loaded_or_compiled(self, wanted: Specialization, args: list[Any]) -> Runner | None:
        device, options, entry = self._device, self._options, self._entry(wanted)
        assert device is not None
        if parts := self.archive.load(entry):
            main, prepare, library_free = (part and Executable(*part) for part in parts)
            return program_of(main, prepare, library_free, self._weights, self.archive.kernels, options)
        module = self._specialized(wanted, args)
        compilation = module and compile_graph_at(module, device, options, self._weights)
        if compilation and not compilation.had_failures and switches_held():
            self._save(entry, compilation)
        return compilation.program if compilation else None

    def _save(self, entry: str, compilation: Compilation) -> None:
        program = compilation.program
        parts = [
            each and (each.plan, dict(each.kernels)) for each in (program.main, program.prepare, program.library_free)
        ]
        kernels = {name: function for part in parts if part for name, function in part[1].items()}
        tasks = {choice.task for choice in compilation.choices if choice.task}
        keys = sorted({record_key(task.op, task.target.name, toolchain(task.target)) for task in tasks})
        self.archive.save(entry, parts, kernels, [f"records/{key}.json" for key in keys])
