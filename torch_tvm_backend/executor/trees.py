"""How a model's arguments and results nest their tensors, as JSON.

A tree is {"tensor": name}, {"constant": value}, {"tuple": trees}, {"list": trees}, {"dict": {key: tree}} or
{"namedtuple": {"name": name, "fields": {field: tree}}}.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

Tree = dict[str, Any]


def _fields(value: Any) -> tuple[str, ...]:
    """Of a named tuple, or of a struct sequence such as `torch.topk` returns."""
    return tuple(getattr(value, "_fields", None) or getattr(value, "__match_args__", ()))


def _named_tuple(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _named_tuple_type(name, fields)(*values)


@functools.cache
def _named_tuple_type(name: str, fields: tuple[str, ...]) -> Any:
    def reduce(self: Any) -> Any:  # pickle cannot import the class
        return _named_tuple, (name, fields, tuple(self))

    base = collections.namedtuple(name, fields, rename=True)  # type: ignore[misc]
    return type(name, (base,), {"__slots__": (), "__reduce__": reduce})


def tree_of(value: Any, name: str, is_tensor: Callable[[Any], bool]) -> tuple[Tree, dict[str, Any]]:
    """Also gives the tensors, each named after its place."""
    tensors: dict[str, Any] = {}

    def visit(item: Any, name: str) -> Tree:
        if is_tensor(item):
            while name in tensors:
                name += "_"
            tensors[name] = item
            return {"tensor": name}
        if isinstance(item, Mapping) and all(isinstance(key, str) for key in item):
            return {"dict": {key: visit(part, f"{name}.{key}") for key, part in item.items()}}
        if isinstance(item, list | tuple):
            parts = [visit(part, f"{name}.{number}") for number, part in enumerate(item)]
            if isinstance(item, tuple) and parts and len(fields := _fields(item)) == len(parts):
                return {"namedtuple": {"name": type(item).__name__, "fields": dict(zip(fields, parts, strict=True))}}
            return {"list" if isinstance(item, list) else "tuple": parts}
        if isinstance(item, int | float | str | None):
            return {"constant": item}
        raise TypeError(f"{name} is of type {type(item).__name__}, and not a tensor, constant, tuple, list or dict")

    return visit(value, name), tensors


def fill(tree: Tree, tensors: Mapping[str, Any]) -> Any:
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: fill(part, tensors) for key, part in content.items()}
    if kind == "constant":
        return content
    if kind == "namedtuple":
        fields = content["fields"]
        return _named_tuple(content["name"], tuple(fields), tuple(fill(part, tensors) for part in fields.values()))
    return (list if kind == "list" else tuple)(fill(part, tensors) for part in content)


def collect(tree: Tree, value: Any, tensors: dict[str, Any]) -> bool:
    """Puts the value's tensors under their names. False if it is nested otherwise, or has other constants."""
    ((kind, content),) = tree.items()
    if kind == "tensor":
        tensors[content] = value
        return True
    if kind == "constant":
        return isinstance(value, int | float | str | None) and value == content
    if kind == "dict":
        same = isinstance(value, Mapping) and value.keys() == content.keys()
        return same and all(collect(part, value[key], tensors) for key, part in content.items())
    if kind == "namedtuple":
        if _fields(value) not in ((), tuple(content["fields"])):
            return False
        content = list(content["fields"].values())
    same = isinstance(value, list | tuple) and len(value) == len(content)
    return same and all(collect(part, item, tensors) for part, item in zip(content, value, strict=True))
