"""A norm in stages whose last pass is inlined into its reader, so that the normalized tensor is never stored."""

from __future__ import annotations

from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.size import hint
from ...ir.steps import Loop, Step
from ...ir.target import Target
from ...ops.group import Group, pattern_of
from ...ops.group.readers import NormReader
from ..family import Config, Family, configs_of
from . import gpu_loop, gpu_reduce, staged

_LEAST_BYTES = 2**16  # of the norm's result, for each multiprocessor; a smaller one is read again from L2 in no time
_MAX_NODES = 400
_READERS = {f.name: f for f in (staged.FAMILY, *map(staged.unless_too_long, (gpu_loop.FAMILY, gpu_reduce.FAMILY)))}


def _with_strides(node: E.Expr) -> E.Expr:
    """Pooling gathers its taps, and only a plain load can be inlined."""
    return domain.strided_load(node.attr, node.args[1:], node.args[0].attr) if node.op == "load" and node.args else node


def _stages(pair: Group, parts: int, target: Target) -> tuple[list[Step], Loop | None]:
    """The steps for the statistics, and the reader that normalizes as it loads."""
    norm, reader = pair.parts
    assert isinstance(norm, Loop) and isinstance(reader, Loop)
    *statistics, points = staged.expand(norm, {"parts": parts}, target)
    reader = replace(reader, value=E.rewrite(reader.value, _with_strides))
    gathers = any(read.args for read in E.loads(reader.value, norm.out.buffer))
    fused = domain.inlined(reader, points) if isinstance(points, Loop) and not gathers else None
    return statistics, fused if fused and len(E.walk(fused.value)) <= _MAX_NODES else None


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, Group) or not pattern_of(step, NormReader) or not isinstance(norm := step.parts[0], Loop):
        return []
    if hint(norm.out.numel) * norm.out.itemsize < _LEAST_BYTES * target.cores:
        return []
    offered: list[Config] = []
    for cut in staged.configs(norm, target):
        if reader := _stages(step, cut["parts"], target)[1]:
            families = sorted(_READERS.values(), key=lambda family: family.priority(reader, target))
            offered += (cut | {"family": f.name, "reader": c} for f in families for c in configs_of(f, reader, target))
    return offered


def expand(pair: Group, config: Config, target: Target) -> list[Step]:
    statistics, reader = _stages(pair, config["parts"], target)
    return [*statistics, *_READERS[config["family"]].expand(reader, config["reader"], target)]


FAMILY = Family("norm_reader", configs, expand, quick=3, tentative=True)
