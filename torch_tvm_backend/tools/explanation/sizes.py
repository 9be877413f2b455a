"""Which range serves each size of a call, and which source line pinned one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from torch import fx

from ...compat.shape_env import env_of, guards_on, name_of, pinned_in_tracing
from ...frontend import specialize
from ...ir.size import Size, evaluate, highest, lowest
from ...ir.size import gcd as known_factor
from ...lowering import SIZES
from ...runtime.program import Program


@contextlib.contextmanager
def recording_modules() -> Iterator[dict[Program | None, fx.GraphModule]]:
    """The ATen graph of each program that is compiled meanwhile."""
    modules: dict[Program | None, fx.GraphModule] = {}
    original = specialize.compile_module

    def recorded(module: fx.GraphModule, *more: Any) -> Program | None:
        modules[program := original(module, *more)] = module
        return program

    with mock.patch.object(specialize, "compile_module", recorded):
        yield modules


def pinned_by_dynamo(env: Any) -> Iterator[str]:
    for each, value, where in pinned_in_tracing(env):
        yield f"{name_of(each, env)} is pinned to {value} by {where}"


def served_by(program: Program, module: fx.GraphModule, sizes: Sequence[int]) -> Iterator[str]:
    point = dict(zip(program.main.plan.symbols, sizes, strict=True))
    env = env_of(module)
    for each, size in module.meta.get(SIZES, {}).items():
        if isinstance(size, Size):
            step = known_factor(size - lowest(size))
            span = f"{lowest(size)}..{highest(size)}{f'/{step}' if step > 1 else ''}"
            yield f"{name_of(each, env)} = {evaluate(size, point)} is served by the range {span}"
        else:
            causes = guards_on(each, env) if abs(size) > 1 else []
            yield f"{name_of(each, env)} = {size} has a plan of its own" + "".join(f"; {cause}" for cause in causes[:2])
