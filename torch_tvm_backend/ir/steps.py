"""The operations of a graph.

Until `passes.in_place` has run, no value is overwritten once it may have been read, so passes are free to move steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, Self

from . import expr as E
from .expr import Expr
from .view import Opaque, Shape, Value, View

Pair = tuple[int, int]
SCATTERS = frozenset({"store_at", "add_at"})


@dataclass(frozen=True)
class Origin:
    """Where a step came from in the user's program."""

    node: str  # its name in the ATen graph
    op: str
    module: str = ""
    source: str = ""
    step: int = field(default=-1, compare=False)  # its place in the lowered graph, for the validator


@dataclass(frozen=True, eq=False)
class Step:
    origins: tuple[Origin, ...] = field(default=(), kw_only=True)

    def outputs(self) -> list[View | Opaque]:
        raise NotImplementedError

    def operands(self) -> list[View | Opaque]:
        """Everything that the step mentions, outputs included."""
        return list(self._operands)

    @cached_property
    def _operands(self) -> tuple[View | Opaque, ...]:
        found: list[View | Opaque] = []
        _collect([getattr(self, f.name) for f in fields(self) if f.name != "origins"], found)
        return tuple(found)

    def inputs(self) -> list[View | Opaque]:
        found = self.operands()
        for output in self.outputs():
            found.remove(output)
        return found

    def reads(self) -> list[Value]:
        return list(self._reads)

    @cached_property
    def _reads(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(map(value_of, self.inputs())))

    def writes(self) -> list[Value]:
        return list(dict.fromkeys(map(value_of, self.outputs())))

    @property
    def output_loops(self) -> Sequence[Loop]:
        """The loops through which it writes its results, if it has any."""
        return ()

    @property
    def members(self) -> Sequence[Step]:
        """The steps that it runs in order: itself, unless it is a group."""
        return (self,)

    def map_views(self, change: Callable[[View], View]) -> Self:
        return _map_views(self, change)


@dataclass(frozen=True, eq=False)
class Loop(Step):
    """out[point] = value(point). A value that is the same all along the reduced axes is stored with stride 0.

    If the value is a `scatter`, `out` is only the part of the address that follows the point.
    """

    out: View
    value: Expr
    reduced: Shape = ()

    @property
    def shape(self) -> Shape:
        return self.out.shape

    @property
    def is_copy(self) -> bool:
        value = self.value
        return value.op == "load" and not value.args and value.attr.dtype == self.out.dtype and not self.reduced

    @property
    def place(self) -> Expr | None:
        """Where a scatter stores."""
        return self.value.args[1] if self.value.op in SCATTERS else None

    def outputs(self) -> list[View | Opaque]:
        return [self.place.attr if self.place else self.out]

    @property
    def output_loops(self) -> Sequence[Loop]:
        return (self,)


@dataclass(frozen=True, eq=False)
class Inherit(Step):
    """`out` starts as a copy of the whole buffer `base`, and the next step that writes it changes a part of it."""

    base: View
    out: View

    def outputs(self) -> list[View | Opaque]:
        return [self.out]


@dataclass(frozen=True, eq=False)
class Commit(Step):
    """Gives an input its new value. These come last, and each reads its source as it was before any of them."""

    source: View
    state: View

    def outputs(self) -> list[View | Opaque]:
        return [self.state]


@dataclass(frozen=True, eq=False)
class Call(Step):
    """A call into PyTorch. Views and opaque values may stand anywhere in the arguments.

    PyTorch allocates the results. They line up with the flattened return value; None marks an unused one.
    """

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    results: tuple[View | Opaque | None, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    fallback_reason: str = ""  # empty for a library kernel that was chosen on merit
    capturable: bool = True
    pure: bool = True
    any_strides: bool = False  # whether the arguments may be moved to other row strides

    def outputs(self) -> list[View | Opaque]:
        return [result for result in self.results if result is not None]


@dataclass(frozen=True, eq=False)
class Launch(Step):
    """One TVM kernel: `generate(op, config, target)` writes its code."""

    name: str
    generate: Callable[..., Any]
    op: Step
    config: dict[str, Any]

    def outputs(self) -> list[View | Opaque]:
        return self.op.outputs()


def value_of(operand: View | Opaque) -> Value:
    return operand.buffer if isinstance(operand, View) else operand


def copy(source: View, destination: View) -> Loop:
    return Loop(destination, E.load(source))


def scatter(value: Expr, place: Expr, *, accumulate: bool = False) -> Expr:
    """The root of a loop that stores its value at computed indices: in the element that the load `place` would read."""
    return Expr("add_at" if accumulate else "store_at", value.dtype, (value, place))


def _collect(item: Any, found: list[View | Opaque]) -> None:
    if isinstance(item, View | Opaque):
        found.append(item)
    elif isinstance(item, Expr):
        found.extend(node.attr for node in E.loads(item))
    elif isinstance(item, Step):
        found.extend(item._operands)
    elif isinstance(item, list | tuple | dict):
        for part in item.values() if isinstance(item, dict) else item:
            _collect(part, found)


def _map_views(item: Any, change: Callable[[View], View]) -> Any:
    if isinstance(item, View):
        return change(item)
    if isinstance(item, Expr):
        return E.rewrite(item, lambda n: Expr("load", n.dtype, n.args, change(n.attr)) if n.op == "load" else n)
    if isinstance(item, Step) and is_dataclass(item):
        parts = {f.name: _map_views(getattr(item, f.name), change) for f in fields(item) if f.name != "origins"}
        return replace(item, **parts)
    if isinstance(item, dict):
        return {key: _map_views(part, change) for key, part in item.items()}
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(_map_views(part, change) for part in item)
    return item
