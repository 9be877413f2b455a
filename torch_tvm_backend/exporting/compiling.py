"""A traced graph as kernel launches alone, with its weights prepared."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..dispatch.foreign import ForeignDispatcher
from ..dispatch.linking import link
from ..dispatch.standalone import StandaloneDispatcher
from ..frontend.zero_points import mark_zero_points
from ..ir.graph import Graph
from ..ir.steps import Call, Launch, copy, value_of
from ..ir.view import Role, View, allocate
from ..lowering.builder import dtype_name
from ..lowering.indexing import INDEX_CHECK
from ..lowering.nodes import SIZES, is_empty
from ..lowering.sizes import shape_of, with_sizes
from ..options import Options
from ..passes.memory.weights import is_weight_step, mark_static, split_off_weights
from ..plan.build import make_plan
from ..plan.plan import Plan
from ..stages import optimized, scheduled
from ..toolchain.build_job import BuildJob
from ..toolchain.destinations import Destination
from .refusals import refusal
from .tracing import Traced


@dataclass(frozen=True)
class Compiled:
    plan: Plan
    prepared: list[Any]  # the plan's arguments after the graph's own
    kernels: dict[str, BuildJob]


def _give_outputs_own_buffers(graph: Graph) -> None:
    """The caller provides the memory for each."""
    taken = {*graph.input_values(), *graph.constants}
    for number, out in enumerate(graph.outputs):
        if isinstance(out, View) and (out.buffer in taken or out.numel != out.buffer.size or not out.covers_buffer):
            graph.outputs[number] = own = allocate(out.dtype, out.shape)
            own.buffer.role = Role.OUTPUT
            graph.steps.append(copy(out, own))
        taken.add(value_of(graph.outputs[number]))


def _leave_empty_outputs(graph: Graph, traced: Traced) -> None:
    """Lowering has PyTorch make them. Here the caller does, and nothing writes them."""
    results: Any = traced.module.graph.output_node().args[0]
    for number, meta in enumerate(node.meta["val"] for node in results):
        if is_empty(meta):
            graph.steps = [step for step in graph.steps if graph.outputs[number] not in step.writes()]
            with with_sizes(traced.module.meta.get(SIZES, {})):
                graph.outputs[number] = own = allocate(dtype_name(meta.dtype), shape_of(meta))
            own.buffer.role = Role.OUTPUT


class Compiler:
    """For the graphs of one model. `state` names the buffers that any of them writes."""

    def __init__(self, device: torch.device, to: Destination, options: Options, state: Collection[str]) -> None:
        self._device, self._target, self._options, self._state = device, to.target, replace(options, freeze=True), state
        # A search's workers know only the device as it is, and not held to a lower level.
        effort = "quick" if to.is_named and options.tune == "full" else options.tune
        self.dispatcher = (
            StandaloneDispatcher(
                device, to.target, options.cache_dir, effort=effort, freeze=True, strict=options.strict
            )
            if to.runs_here
            else ForeignDispatcher(to.target, options.cache_dir, strict=options.strict)
        )

    def lower(self, traced: Traced) -> Graph:
        weights = [n for n, each in enumerate(traced.arguments) if not each.is_input and each.name not in self._state]
        mark_zero_points(
            traced.module, [each.value if n in weights else None for n, each in enumerate(traced.arguments)]
        )
        graph = optimized(traced.module, self._device, self._target, self._options, weights, standalone=True)
        if self._target.is_gpu:  # there the kernels check indices and assertions
            graph.steps = [step for step in graph.steps if not (isinstance(step, Call) and step.name == INDEX_CHECK)]
        _give_outputs_own_buffers(graph)
        _leave_empty_outputs(graph, traced)
        mark_static(graph)
        return graph

    def refuse_calls(self, graphs: Sequence[Graph], hint: str = "") -> None:
        obstacles = []
        for graph in graphs:
            self.dispatcher.tasks(graph)
            for step in graph.steps:
                is_call = isinstance(step, Call) and step.name != INDEX_CHECK
                if (is_call or step in self.dispatcher.needing_pytorch) and not is_weight_step(step):
                    obstacles.append(step)
        if obstacles:
            raise refusal(obstacles, hint)

    def compile(self, graph: Graph, traced: Traced) -> Compiled:
        kernels, options = self.dispatcher.kernels, replace(self._options, verify=False)
        concurrent = self._target.is_gpu and options.cuda_graphs
        done = scheduled(graph, self.dispatcher, options, split_off_weights, concurrent=concurrent)
        assert done.prepare is not None
        arguments, device = [each.value for each in traced.arguments], str(self._device)
        if isinstance(self.dispatcher, ForeignDispatcher):
            prepared, device = self.dispatcher.prepare(done.prepare, arguments), self._target.kind
        else:
            prepared = link(done.prepare, kernels.load, self._device)(arguments)
        jobs = {step: kernels.job(step) for step in done.main.steps if isinstance(step, Launch)}
        plan = make_plan(done.main, done.schedule, device, lambda launch: jobs[launch].name)
        return Compiled(plan, prepared, {job.name: job for job in jobs.values()})
