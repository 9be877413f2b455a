"""Weight-only quantization: a product of few rows reads the narrow weight itself, and not its widened copy.

w = q * scale[column]; y = matmul(x, w)  ->  y = matmul(x, q) [sum * scale[column]]
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import domain, int4
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.hazards import Uses
from ...ir.size import highest
from ...ir.steps import Loop
from ...ir.view import View
from ...ops.contraction import Matmul
from ...ops.projections import NARROW_WEIGHTS, Projections, Source, has_few_rows, lone_product
from ..memory.weights import widens
from .branches import inlined

_DOT_PRODUCT_ROWS = 8  # each row reads the weight again, and with more that costs more than widening it


def _writer(uses: Uses, view: View) -> Loop | None:
    number = uses.sole_writer(view.buffer)
    step = None if number is None else uses.steps[number]
    return step if isinstance(step, Loop) and step.is_elementwise and step.out.covers_buffer else None


def _widening(uses: Uses, matmul: Matmul) -> Loop | None:
    loop = _writer(uses, matmul.weight)
    return loop if loop and widens(loop) and all(value.static for value in loop.reads()) else None


def _narrow_load(value: Expr) -> View | None:
    """Conversions of these types to any float are exact."""
    while value.op in ("cast", "round_to") and value.dtype == "float32" and value.attr not in NARROW_WEIGHTS:
        value = value.args[0]
    return value.attr if value.op == "load" and not value.args and value.attr.dtype in NARROW_WEIGHTS else None


def _with_scale_behind(matmul: Matmul, widening: Loop) -> Matmul | None:
    """A product with the 8-bit weight, which no family takes. A scale for each column moves to the epilogue."""
    if (value := domain.value_at(matmul.weight, domain.simplify(widening))) is None:
        return None
    if weight := _narrow_load(value):
        return replace(matmul, weight=weight)
    value = value.args[0] if value.op == "round_to" and value.attr == matmul.weight.dtype else value
    for factor, scale in (value.args, value.args[::-1]) if value.op == "mul" else ():
        if (weight := _narrow_load(factor)) and 1 not in E.varying_axes(scale):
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
    widening, x = _widening(uses, matmul), matmul.x.select(0, 0)
    if widening is None or not has_few_rows(matmul):
        return None
    if packed := int4.packed_operands(widening, matmul.weight.select(0, 0)):
        return lone_product(matmul, _without_padding(uses, x), Source(*packed))
    narrow = _with_scale_behind(matmul, widening)
    return lone_product(narrow, x, Source(narrow.weight.select(0, 0), None)) if narrow else None


def as_dot_products(uses: Uses, matmul: Matmul) -> Loop | None:
    """A loop that widens each weight where it uses it, for any device and any scheme of scales."""
    widening = _widening(uses, matmul)
    if widening is None or highest(matmul.x.shape[1]) > _DOT_PRODUCT_ROWS:
        return None
    matmul = _with_scale_behind(matmul, widening) or matmul
    loop = domain.dot_products(matmul.epilogue, matmul.x.unsqueeze(2), matmul.weight.permute(0, 2, 1).unsqueeze(1))
    loops = inlined(replace(loop, origins=widening.origins + matmul.origins), {widening.out.buffer: [widening]}, 0)
    return loops[0] if loops else None
