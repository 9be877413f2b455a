"""Dispatch for an exported module, which cannot call PyTorch."""

from __future__ import annotations

from dataclasses import replace

from ..cache.files import digest
from ..ir.graph import Graph
from ..ir.steps import Call, Step
from ..passes.memory.weights import is_weight_step
from .candidates import FAMILIES, offered
from .choose import Dispatcher, _Progress
from .task import Findings, Task


def _without_calls(task: Task) -> Task:
    def only_launches(name: str, config: dict[str, object]) -> bool:
        return not any(isinstance(part, Call) for part in FAMILIES[name].expand(task.step, config, task.target))

    kept = {name: [config for config in each if only_launches(name, config)] for name, each in task.configs.items()}
    return replace(task, configs={name: each for name, each in kept.items() if each})


class StandaloneDispatcher(Dispatcher):
    """A race without the libraries is no guide for `torch.compile`, so its record is kept under another key.

    An ordinary record is read too, and serves if one of our own kernels ran in its race.
    """

    _ordinary_ops: dict[str, str]
    needing_pytorch: list[Step]

    def tasks(self, graph: Graph) -> dict[Step, Task]:
        """A step that only a library can run keeps its candidates: it may be work on weights, done while exporting."""
        by_step, narrowed = super().tasks(graph), {}
        self._ordinary_ops, self.needing_pytorch = {}, []
        for task in dict.fromkeys(by_step.values()):
            own = _without_calls(task)
            if not own.configs and not all(is_weight_step(step) for step in by_step if by_step[step] is task):
                own = _without_calls(replace(task, configs=offered(task.step, task.target, last_resort=True)))
            if own.configs and own.configs != task.configs:
                narrowed[task] = replace(own, op=digest(task.op, "standalone"))
                self._ordinary_ops[narrowed[task].op] = task.op
            elif not own.configs:
                self.needing_pytorch += [step for step, each in by_step.items() if each is task]
        return {step: narrowed.get(task, task) for step, task in by_step.items()}

    def _look_up(self, task: Task) -> _Progress:
        progress = super()._look_up(task)
        if progress.reason == "record" or task.op not in self._ordinary_ops:
            return progress
        ordinary = super()._look_up(replace(task, op=self._ordinary_ops[task.op]))
        if ordinary.reason != "record":
            return progress
        own = tuple(trial for trial in ordinary.findings.trials if task.offers(trial))
        return replace(ordinary, findings=Findings(own, ordinary.findings.effort, progress.findings.saved))
