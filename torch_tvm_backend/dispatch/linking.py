"""A graph of chosen kernels, made ready to run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..ir.graph import Graph
from ..ir.steps import Launch
from ..passes.memory.schedule import Schedule
from ..plan.build import make_plan
from ..runtime.executable import Executable, Transform

KernelLoader = Callable[[Launch], tuple[str, Callable[..., Any]]]


def link(
    graph: Graph,
    load: KernelLoader,
    device: torch.device,
    schedule: Schedule | None = None,
    transform: Transform | None = None,
) -> Executable:
    """Without a schedule, the steps run in the graph's order."""
    schedule = schedule or Schedule(graph.steps)
    loaded = {step: load(step) for step in schedule.steps if isinstance(step, Launch)}
    plan = make_plan(graph, schedule, str(device), lambda launch: loaded[launch][0])
    return Executable(plan, dict(loaded.values()), transform)
