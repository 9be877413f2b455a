"""Weight-only quantization: a product of few rows reads the narrow weight itself, and not its widened copy.

w = q * scale[column]; y = matmul(x, w)  ->  y = matmul(x, q) [sum * scale[column]]
w = q * scale; y = grouped_matmul(x, w)  ->  y = sum(x * q[group of the row]) * scale[group of the row]
                                         or  y = group(both)    for more rows
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...ir import domain, int4
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.size import highest
from ...ir.steps import Loop, Step, value_of
from ...ir.view import View
from ...ops.contraction import Matmul
from ...ops.group import Group
from ...ops.grouped_matmul import GroupedMatmul
from ...ops.grouped_matmul.forms import row_by_row
from ...ops.grouped_matmul.widened import Widened
from ...ops.projections import NARROW_WEIGHTS, Projections, Source, has_few_rows, lone_product
from ..memory.weights import widens
from ..simplify.dead_code import remove_dead_steps
from .branches import inlined
from .gathered_rows import has_checked_indices, through_gathers

_DOT_PRODUCT_ROWS = 8  # each row reads the weight again, and with more that costs more than widening it
_ROWS_PER_EXPERT = 4  # on average, for the same reason: a copy costs a read of 1 byte, a write of 2 and a read of 2


def _writer(uses: Uses, view: View) -> Loop | None:
    number = uses.sole_writer(view.buffer)
    step = None if number is None else uses.steps[number]
    return step if isinstance(step, Loop) and step.is_elementwise and step.out.covers_buffer else None


def _widening(uses: Uses, weight: View) -> Loop | None:
    loop = _writer(uses, weight)
    return loop if loop and widens(loop) and all(value.static for value in loop.reads()) else None


def _narrow_load(value: Expr) -> Expr | None:
    """Conversions of these types to any float are exact."""
    while value.op in ("cast", "round_to") and value.dtype == "float32" and value.attr not in NARROW_WEIGHTS:
        value = value.args[0]
    return value if value.op == "load" and value.attr.dtype in NARROW_WEIGHTS else None


def _scaled_loads(value: Expr, dtype: str) -> list[tuple[Expr, Expr]]:
    """Each way to see a weight of that type as a narrow load times a scale."""
    value = value.args[0] if value.op == "round_to" and value.attr == dtype else value
    orders = (value.args, value.args[::-1]) if value.op == "mul" else ()
    return [(load, scale) for factor, scale in orders if (load := _narrow_load(factor))]


def _with_scale_behind(matmul: Matmul, widening: Loop) -> Matmul | None:
    """A product with the 8-bit weight, which no family takes. A scale for each column moves to the epilogue."""
    if (value := domain.value_at(matmul.weight, domain.simplify(widening))) is None:
        return None
    if (load := _narrow_load(value)) and (weight := load.plain_view):
        return replace(matmul, weight=weight)
    for load, scale in _scaled_loads(value, matmul.weight.dtype):
        if (weight := load.plain_view) and 1 not in E.varying_axes(scale):
            by_row = domain.Mapping(matmul.epilogue.shape, ((0, 1), None, (2, 1)), (0, 0, 0))
            scaled = {E.ACCUMULATOR: E.ACCUMULATOR * domain.remap_value(scale, by_row)}
            epilogue = replace(matmul.epilogue, value=E.substitute(matmul.epilogue.value, scaled))
            return replace(matmul, weight=weight, epilogue=epilogue)
    return None


def _without_padding(uses: Uses, x: View) -> View:
    """The int4 op wants its rows padded with zeros, which would cost a launch and hide what x is made from."""
    pad = _writer(uses, x)
    if pad is None or pad.shape != x.shape or not x.has_strides(pad.out.strides) or pad.value.op != "load":
        return x
    source = pad.value.attr
    overwritten = not uses.may_move(min(uses.writers[x.buffer]), max(uses.readers[x.buffer]) + 1, as_copy=True)
    if source.dtype != x.dtype or overwritten:
        return x
    if not pad.value.args:
        return source
    if pad.value.args != (E.const(0, x.dtype), E.position(1, 2)) or source.strides[1] or source.shape[2] % 8:
        return x
    return source.select(1, 0) if source.shape[2] <= x.shape[1] else x


def as_projections(uses: Uses, matmul: Matmul) -> Projections | None:
    widening, x = _widening(uses, matmul.weight), matmul.x.select(0, 0)
    if widening is None or not has_few_rows(matmul):
        return None
    if packed := int4.packed_operands(widening, matmul.weight.select(0, 0)):
        return lone_product(matmul, _without_padding(uses, x), Source(*packed))
    narrow = _with_scale_behind(matmul, widening)
    return lone_product(narrow, x, Source(narrow.weight.select(0, 0), None)) if narrow else None


def as_dot_products(uses: Uses, matmul: Matmul) -> Loop | None:
    """A loop that widens each weight where it uses it, for any device and any scheme of scales."""
    widening = _widening(uses, matmul.weight)
    if widening is None or highest(matmul.x.shape[1]) > _DOT_PRODUCT_ROWS:
        return None
    matmul = _with_scale_behind(matmul, widening) or matmul
    loop = domain.dot_products(matmul.epilogue, matmul.x.unsqueeze(2), matmul.weight.permute(0, 2, 1).unsqueeze(1))
    loops = inlined(replace(loop, origins=widening.origins + matmul.origins), {widening.out.buffer: [widening]}, 0)
    return loops[0] if loops else None


def _with_scales_outside(loop: Loop, dtype: str) -> Loop:
    """sum(x * (q * scale)) is sum(x * q) * scale, where the scale is the same for all terms."""

    def rule(node: Expr) -> Expr:
        factors = node.args[0].args if node.op == "sum" and node.args[0].op == "mul" else ()
        for x, weight in (factors, factors[::-1]) if factors else ():
            for narrow, scale in _scaled_loads(weight, dtype):
                if E.varying_axes(scale).isdisjoint(loop.reduced):
                    return E.reduce("sum", x * E.cast(narrow, "float32")) * scale
        return node

    return replace(loop, value=E.rewrite(loop.value, rule))


def _reading_narrow_experts(uses: Uses, loop: Loop) -> Loop | None:
    """For a reduction that looks up whole matrices in dequantized pools, at most a few times each."""
    lookups = (node for node in E.loads(loop.value) if node.args and sum(map(bool, E.point_strides(node))) > 1)
    widenings = dict.fromkeys(filter(None, (_widening(uses, node.attr) for node in lookups)))
    for widening in widenings:
        pool, origins = widening.out.buffer, widening.origins + loop.origins
        is_few = highest(loop.out.numel) * len(E.loads(loop.value, pool)) <= _ROWS_PER_EXPERT * highest(pool.size)
        if not is_few or not (fused := through_gathers(loop, widening)):
            return None
        loop = _with_scales_outside(replace(fused, origins=origins), pool.dtype)
    return loop if widenings else None


def _with_widening(uses: Uses, number: int, step: GroupedMatmul) -> Group | None:
    widening, pool = _widening(uses, step.weight), step.weight.buffer
    readers = [operand for operand in step.inputs() if value_of(operand) is pool]
    if widening is None or readers != [*step.weights.values()] or not uses.is_private_to(pool, number):
        return None
    return Group.of(Widened(), (widening, step), step.outputs())


def widen_experts_where_used(graph: Graph, has_kernel: Callable[[Group], bool]) -> None:
    uses, group_numbers = Uses(graph), dict[int, list[Step]]()
    for number, step in enumerate(graph.steps):
        steps: list[Step] = []
        if isinstance(step, GroupedMatmul):
            loop = replace(row_by_row(step, steps), origins=step.origins)
        elif isinstance(step, Loop) and step.reduced and all(map(has_checked_indices, E.loads(step.value))):
            loop = step
        else:
            continue
        if narrow := _reading_narrow_experts(uses, loop):
            uses.put(number, narrow)
            group_numbers[number] = [replace(each, origins=step.origins) for each in steps]
        elif isinstance(step, GroupedMatmul) and (group := _with_widening(uses, number, step)) and has_kernel(group):
            uses.fuse([*uses.writers[step.weight.buffer]], number, group)
    uses.commit(group_numbers)
    if group_numbers:
        remove_dead_steps(graph)
