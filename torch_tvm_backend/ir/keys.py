"""The text whose digest is an op's key in the tuning records.

Released records depend on every character of it, so its labels are spelled out here, and not taken from the steps'
fields. A new field goes into `later`, where it shows only when it is set: ops without it keep their keys.
"""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from ..ops.attention import Attention
from ..ops.contraction import Contraction, Conv, Matmul
from ..ops.sort import Sort
from . import expr as E
from .steps import Loop, Step
from .view import Buffer, Role, View

Terms = dict[str, Any]


def _with(released: Terms, **later: Any) -> Terms:
    return released | {label: value for label, value in later.items() if value}


def _contraction(step: Contraction) -> Terms:
    released = {"x": step.x, "weight": step.weight, "epilogue": step.epilogue, "tf32": step.tf32}
    return _with(released, fast_sums=step.fast_sums)


def _conv(step: Conv) -> Terms:
    geometry = {"stride": step.stride, "padding": step.padding, "dilation": step.dilation, "groups": step.groups}
    return _contraction(step) | geometry | {"transposed": step.transposed, "offsets": step.offsets, "mask": step.mask}


def _loop(step: Loop) -> Terms:
    return {"out": step.out, "value": step.value, "reduced": step.reduced}


def _sort(step: Sort) -> Terms:
    views = {"x": step.x, "values": step.values, "indices": step.indices}
    return views | {"descending": step.descending, "stable": step.stable}


def _attention(step: Attention) -> Terms:
    views = {"query": step.query, "key": step.key, "value": step.value, "mask": step.mask, "out": step.out}
    released = views | {"scale": step.scale, "causal": step.causal}
    return _with(released, band=step.band, boolean=step.boolean, masked_fill=step.masked_fill)


RECORDED: dict[type[Step], tuple[str, Any]] = {
    Loop: ("Loop", _loop),
    Matmul: ("Matmul", _contraction),
    Conv: ("Conv", _conv),
    Sort: ("Sort", _sort),
    Attention: ("Attention", _attention),
}


def _terms(step: Step) -> tuple[str, Terms]:
    if type(step) in RECORDED:
        kind, terms = RECORDED[type(step)]
        return kind, terms(step)
    # A template's own form of an op names only built kernels, and those do not outlive a change of the source.
    return type(step).__name__, {f.name: getattr(step, f.name) for f in fields(step) if f.name != "origins"}


def describe(item: Any, numbers: dict[Buffer, int]) -> str:
    if isinstance(item, View):
        kind = {Role.WEIGHT: "w", Role.STATE: "s"}.get(item.buffer.role, "b")
        return f"{kind}{numbers[item.buffer]}:{item.dtype}{list(item.shape)}{list(item.strides)}+{item.offset}"
    if isinstance(item, E.Expr):
        return E.describe(item, lambda attr: describe(attr, numbers))
    if isinstance(item, Step):
        kind, terms = _terms(item)
        return f"{kind}({', '.join(f'{label}={describe(value, numbers)}' for label, value in terms.items())})"
    if isinstance(item, tuple) and any(isinstance(part, View | Step | E.Expr) for part in item):
        return f"({', '.join(describe(part, numbers) for part in item)})"
    return repr(item)
