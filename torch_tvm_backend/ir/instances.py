"""A step whose sizes vary, at one point of its range."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from . import expr as E
from .size import Point, Size, Symbol, evaluate, hint
from .steps import Origin, Step, map_nested
from .view import Buffer, Opaque

T = TypeVar("T")
_symbols: weakref.WeakKeyDictionary[Step, tuple[Symbol, ...]] = weakref.WeakKeyDictionary()
_field_names: dict[type, tuple[str, ...]] = {}


def _sized_fields(item: Any) -> tuple[str, ...]:
    """Those that may hold a size."""
    if (kind := type(item)) not in _field_names:
        is_leaf = isinstance(item, Opaque | Origin | Symbol) or not is_dataclass(kind)
        _field_names[kind] = () if is_leaf else tuple(each.name for each in fields(item) if each.init)
    return _field_names[kind]


def map_sizes(item: T, change: Callable[[Size], Any], buffers: dict[Buffer, Buffer] | None = None) -> T:
    """For steps, expressions, views, plans and containers of them. `buffers` gets the stand-in for each buffer."""
    stand_ins = {} if buffers is None else buffers

    def in_node(node: E.Expr) -> E.Expr:
        attr = map_nested(node.attr, visit)
        if node.op == "load":
            return E.load(attr, node.args[1:], node.args[0].attr if node.args else 0)
        return E.const(attr, node.dtype) if node.op == "const" else E.Expr(node.op, node.dtype, node.args, attr)

    def visit(part: Any) -> Any:
        if isinstance(part, Size):
            return change(part)
        if isinstance(part, Buffer):
            return stand_ins.get(part) or stand_ins.setdefault(part, replace(part, size=visit(part.size)))
        if isinstance(part, E.Expr):
            return E.rewrite(part, in_node)
        given = {name: getattr(part, name) for name in _sized_fields(part)}
        return replace(part, **map_nested(given, visit)) if given else part

    return map_nested(item, visit)


def at(item: T, point: Point, buffers: dict[Buffer, Buffer] | None = None) -> T:
    return map_sizes(item, lambda size: evaluate(size, point), buffers)


def typical(step: T) -> T:
    """For a heuristic. It has buffers of its own, unless no size varies."""
    return step if isinstance(step, Step) and not symbols_of(step) else map_sizes(step, hint)


def sizes_in(item: Any) -> list[Size]:
    """Those that `map_sizes` would change. This copies nothing, since every candidate's steps are asked."""
    found: dict[Size, None] = {}
    pending = [item]
    while pending:
        part = pending.pop()
        if type(part) is int:
            continue
        if isinstance(part, Size):
            found[part] = None
        elif isinstance(part, list | tuple | dict):
            pending += reversed(part.values() if isinstance(part, dict) else part)
        elif isinstance(part, E.Expr):
            pending += (node.attr for node in reversed(E.walk(part)) if node.attr is not None)
        else:
            pending += (getattr(part, name) for name in reversed(_sized_fields(part)))
    return list(found)


def symbols_of(step: Step) -> tuple[Symbol, ...]:
    """In the order in which its kernel takes their values."""
    if step not in _symbols:
        _symbols[step] = tuple(sorted({each for size in sizes_in(step) for each in size.symbols}))
    return _symbols[step]
