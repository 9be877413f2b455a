"""The text whose digest is an op's key in the tuning records. Released records depend on every character of it."""

from __future__ import annotations

from typing import Any

from . import expr as E
from .steps import Node
from .view import Buffer, Role, View


def describe(item: Any, numbers: dict[Buffer, int]) -> str:
    if isinstance(item, View):
        kind = {Role.WEIGHT: "w", Role.STATE: "s"}.get(item.buffer.role, "b")
        return f"{kind}{numbers[item.buffer]}:{item.dtype}{list(item.shape)}{list(item.strides)}+{item.offset}"
    if isinstance(item, E.Expr):
        return E.describe(item, lambda attr: describe(attr, numbers))
    if isinstance(item, Node):
        kind, terms = item.key_terms()
        return f"{kind}({', '.join(f'{label}={describe(value, numbers)}' for label, value in terms.items())})"
    if isinstance(item, tuple) and any(isinstance(part, View | Node | E.Expr) for part in item):
        return f"({', '.join(describe(part, numbers) for part in item)})"
    return repr(item)
