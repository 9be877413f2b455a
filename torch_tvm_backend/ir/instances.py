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
        if not is_dataclass(part) or isinstance(part, type | Opaque | Origin | Symbol):
            return part
        given = {each.name: getattr(part, each.name) for each in fields(part) if each.init}
        return replace(part, **map_nested(given, visit))

    return map_nested(item, visit)


def at(item: T, point: Point, buffers: dict[Buffer, Buffer] | None = None) -> T:
    return map_sizes(item, lambda size: evaluate(size, point), buffers)


def typical(step: T) -> T:
    """For a heuristic. It has buffers of its own, unless no size varies."""
    return step if isinstance(step, Step) and not symbols_of(step) else map_sizes(step, hint)


def sizes_in(item: Any) -> list[Size]:
    found: dict[Size, Size] = {}
    map_sizes(item, lambda size: found.setdefault(size, size))
    return list(found)


def symbols_of(step: Step) -> tuple[Symbol, ...]:
    """In the order in which its kernel takes their values."""
    if step not in _symbols:
        _symbols[step] = tuple(sorted({each for size in sizes_in(step) for each in size.symbols}))
    return _symbols[step]
