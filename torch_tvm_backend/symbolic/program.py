"""Builds and checks the kernels of a symbolic graph, once, and gives the function that serves all its shapes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from .. import compiler
from ..compat.torch_internals import is_out_of_memory
from ..errors import CompileError
from ..ir.steps import Launch
from ..lowering import fallback
from ..options import Options
from ..toolchain.builds import kernel_store
from ..toolchain.built import NotCached, built_kernels
from .checking import check, verifying
from .host import on_current_stream
from .layouts import Layouts
from .plan import Plan
from .source import Source, define

_ATTEMPTS = 4  # each leaves to PyTorch the ops that the one before failed on
_observers: list[list[Launch]] = []


@contextlib.contextmanager
def observe() -> Iterator[list[Launch]]:
    """Collects the symbolic kernels that run meanwhile, in any thread."""
    seen: list[Launch] = []
    _observers.append(seen)
    try:
        yield seen
    finally:
        _observers[:] = [other for other in _observers if other is not seen]


class SymbolicProgram:
    def __init__(
        self, module: fx.GraphModule, device: torch.device, options: Options, plan: Plan, had_failures: bool
    ) -> None:
        store = (built_kernels if options.cache_only else kernel_store)(options.cache_dir, plan.target)
        launches = {node: kernel.launch(plan.target) for node, kernel in sorted(plan.kernels.items())}
        store.request(launches.values())
        functions, self.had_failures = {}, had_failures
        self.kernels: dict[str, Any] = {}
        for node, launch in launches.items():
            try:
                name, function = store.load(launch)
                if name not in self.kernels:
                    check(launch, on_current_stream(function, device), device)
                    self.kernels[name] = function
            except NotCached:
                raise
            except Exception as error:  # TVM raises many kinds
                if is_out_of_memory(error):
                    raise torch.OutOfMemoryError(str(error)) from None
                cause = f"its {launch.name} kernel {launch.config} failed: {str(error).strip()[:300]}"
                raise CompileError.about(launch.origins, "symbolic shapes", cause) from error
            functions[node] = verifying(launch, function) if options.verify else function
        self.source = Source(module, plan, functions, pass_tensors=options.verify)
        self._launches = list(launches.values())
        self._run = on_current_stream(define(self.source.text, self.source.constants, device), device)

    def __call__(self, args: list[Any]) -> Sequence[Any] | None:
        """None for arguments that it leaves to PyTorch."""
        results = self._run(args)
        for seen in _observers:
            seen.extend(self._launches if results is not None else ())
        return results


def compile_symbolic(
    module: fx.GraphModule, device: torch.device, options: Options, guarded: bool
) -> SymbolicProgram | None:
    """None if the whole graph has to run in PyTorch. Only `guarded` arguments surely are as the graph describes."""
    excluded: set[str] = set()
    for _ in range(_ATTEMPTS):
        try:
            with compiler.plain_pytorch():
                for node in module.graph.nodes:
                    fallback.correct_statistics_types(node)
                plan = Plan(Layouts(module.graph, device, guarded), compiler.target_for(device), excluded)
                return SymbolicProgram(module, device, options, plan, bool(excluded))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            nodes = compiler.report_failure(error, options)
            if not nodes:
                return None
            excluded.update(nodes)
    return None
