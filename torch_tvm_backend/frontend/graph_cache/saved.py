"""Inference graphs that a later process loads from the cache, without AOTAutograd, lowering or dispatch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from ...cache.files import digest
from ...compat.aot_autograd import mark_dynamic
from ...compat.dynamo import TensorifyScalarRestartAnalysis, TensorifyState, backed_symbols, shape_env
from ...compat.torch_internals import no_autocast
from ...options import Options
from ..graph_info import GraphInfo
from ..metadata import SavedInputs
from ..specialize import CompiledGraph, Runner, Specialization
from .archive import archive_for, flattened, rebuilt
from .keys import main_device
from .programs import load_program


@dataclass(frozen=True)
class Header:
    """What AOTAutograd found out about a graph. Each box of ranges has an entry of its own."""

    info: GraphInfo
    version_bumps: Sequence[int]  # the inputs whose version counters advance
    dynamic_axes: dict[int, set[int]]  # of the outputs, for the graph that takes them next
    under_autocast: bool
    guards: str | None = None  # on the symbolic sizes, as a Python expression
    nodes: list[tuple[Any, ...]] | None = None
    inputs: SavedInputs | None = None  # of a dynamic graph


@dataclass(frozen=True)
class _Restart:
    """In place of a header: AOTAutograd found floats that have to be constants, and had Dynamo trace again."""

    floats: frozenset[str]


def save_restart(key: str, dynamo_graph: fx.GraphModule, options: Options) -> None:
    restart = _Restart(frozenset(TensorifyState.force_specializations))
    archive = archive_for(options, main_device(dynamo_graph))
    if archive.load(key) != restart:
        archive.save(key, restart, {}, [])


def unwrapped(
    graph: CompiledGraph, version_bumps: Sequence[int], dynamic_axes: dict[int, set[int]], under_autocast: bool
) -> Callable[..., Any]:
    """What AOTAutograd's runtime wrapper would do for this graph."""

    def without_autocast(*args: Any) -> Sequence[Any]:
        with no_autocast():  # the casts are in the graph already
            return graph.call_unboxed(*args)

    run = without_autocast if under_autocast else graph.call_unboxed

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
        self.key, self.header, self.archive = key, header, archive_for(options, device)
        self._traced, self.is_saved, self._may_be_saved = module, module is None, False
        self._start(header.info, options)

    @classmethod
    def load(cls, key: str, device: torch.device, options: Options) -> SavedGraph | None:
        archive = archive_for(options, device)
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
        return unwrapped(self, self.header.version_bumps, self.header.dynamic_axes, self.header.under_autocast)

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

    def _has_saved_plan(self, wanted: Specialization, args: list[Any]) -> bool:
        return self.archive.has(self._entry(wanted))

    def _loaded_or_compiled(self, wanted: Specialization, args: list[Any]) -> Runner | None:
        entry = self._entry(wanted)
        if program := load_program(self.archive, entry, self._weights, self._options):
            return program
        module = self._specialized(wanted, args)
        return self._compiled_and_saved(module, self.archive, entry) if module else None
