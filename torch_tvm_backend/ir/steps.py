"""The base of all steps, and the few kinds that the IR itself is made of. The other kinds are in `ops/`.

Until `passes/memory/in_place.py` has run, each element is written once, as in SSA form.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

from . import expr as E
from .expr import Expr
from .view import Opaque, Shape, Value, View, dimensions

Pair = tuple[int, int]
KEYED_IF_SET = {"key": "if set"}  # the metadata of a new field, so that ops without it keep their tuning records
SCATTERS = {f"{op or 'store'}_at": op for op in (None, "add", "max", "min")}  # how each combines with what is there


@dataclass(frozen=True)
class Origin:
    """Where a step came from in the user's program."""

    node: str  # its name in the ATen graph
    op: str
    module: str = ""
    source: str = ""
    step: int = field(default=-1, compare=False)  # its place in the lowered graph, for the validator


@dataclass(frozen=True, eq=False)
class Node:
    """A step or a part of one. Views may stand anywhere in its fields, also inside expressions and containers."""

    def _fields(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.name != "origins"}

    def key_terms(self) -> tuple[str, dict[str, Any]]:
        """Its name and fields in the key of a tuning record, so stored records depend on both."""
        unset = {each.name for each in fields(self) if each.metadata == KEYED_IF_SET and not getattr(self, each.name)}
        return type(self).__name__, {name: value for name, value in self._fields().items() if name not in unset}

    @cached_property
    def _operands(self) -> tuple[View | Opaque, ...]:
        found: list[View | Opaque] = []
        _collect(self.key_terms()[1], found)
        return tuple(found)

    def map_views(self, change: Callable[[View], View]) -> Self:
        def visit(item: Any) -> Any:
            if isinstance(item, Expr):
                return E.rewrite(item, lambda n: Expr("load", n.dtype, n.args, change(n.attr)) if n.op == "load" else n)
            if isinstance(item, Node):
                return item.map_views(change)
            return change(item) if isinstance(item, View) else item

        return replace(self, **map_nested(self._fields(), visit))


@dataclass(frozen=True, eq=False)
class Step(Node):
    origins: tuple[Origin, ...] = field(default=(), kw_only=True)

    def outputs(self) -> list[View | Opaque]:
        """Most kinds of step have one, in a field named `out`."""
        return [self.out]  # type: ignore[attr-defined]

    def operands(self) -> list[View | Opaque]:
        """Everything that the step mentions, outputs included."""
        return list(self._operands)

    def inputs(self) -> list[View | Opaque]:
        found = self.operands()
        for output in self.outputs():
            found.remove(output)
        return found

    def loaded(self) -> list[View | Opaque]:
        """The inputs whose values it uses. A scatter also has its destination as an input, since it keeps the rest."""
        found = self.inputs()
        for loop in self.inner_loops():
            if loop.place and loop.out in found:
                found.remove(loop.out)
        return found

    def reads(self) -> list[Value]:
        return list(self._reads)

    @cached_property
    def _reads(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(map(value_of, self.inputs())))

    def writes(self) -> list[Value]:
        return list(dict.fromkeys(map(value_of, self.outputs())))

    def inner_loops(self) -> Sequence[Loop]:
        """The expressions that it evaluates, such as an epilogue, each with its domain."""
        return ()

    @property
    def members(self) -> Sequence[Step]:
        """The steps that it runs in order: itself, unless it is a group."""
        return (self,)

    def summary(self) -> str:
        """One short line, for people."""
        views = views_in(self.inputs())
        name = getattr(self, "name", type(self).__name__)
        return " ".join([name, *(f"{view.dtype} {dimensions(view.shape)}" for view in views[:3])])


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
        source = self.value.plain_view
        return source is not None and source.dtype == self.out.dtype and not self.reduced

    @property
    def is_elementwise(self) -> bool:
        """Whether it is neither a reduction nor a scatter."""
        return not self.reduced and not self.place

    @property
    def place(self) -> Expr | None:
        """Where a scatter stores."""
        return self.value.args[1] if self.value.op in SCATTERS else None

    def outputs(self) -> list[View | Opaque]:
        return [self.place.attr if self.place else self.out]

    def inner_loops(self) -> Sequence[Loop]:
        return (self,)

    def summary(self) -> str:
        kind = "reduce" if self.reduced else "loop"
        return f"{kind} {self.out.dtype} {dimensions(self.shape)} [{E.operations(self.value) or 'copy'}]"


@dataclass(frozen=True, eq=False)
class Inherit(Step):
    """`out` starts as a copy of the whole buffer `base`, and the next step that writes it changes a part of it."""

    base: View
    out: View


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
class Collective(Call):
    """The start of a collective, or its wait. Every rank has to run each once, and in the program's order."""


@dataclass(frozen=True, eq=False)
class Wait(Collective):
    """It reads the operands of its start too, which are in use until then."""


@dataclass(frozen=True, eq=False)
class Launch(Step):
    """One TVM kernel: `generate(op, config, target)` writes its code."""

    name: str
    generate: Callable[..., Any]
    op: Step
    config: dict[str, Any]

    def outputs(self) -> list[View | Opaque]:
        return self.op.outputs()

    def summary(self) -> str:
        return self.op.summary()


def value_of(operand: View | Opaque) -> Value:
    return operand.buffer if isinstance(operand, View) else operand


def is_pure(step: Step) -> bool:
    return not isinstance(step, Call) or step.pure


def origins_of(steps: Iterable[Step]) -> tuple[Origin, ...]:
    return tuple(origin for step in steps for origin in step.origins)


def views_in(operands: Iterable[Any]) -> list[View]:
    return [operand for operand in operands if isinstance(operand, View)]


def copy(source: View, destination: View) -> Loop:
    return Loop(destination, E.load(source))


def scatter(value: Expr, place: Expr, combine: str | None = None) -> Expr:
    """The root of a loop that stores its value at computed indices: in the element that the load `place` would read."""
    return Expr(f"{combine or 'store'}_at", value.dtype, (value, place))


def _collect(item: Any, found: list[View | Opaque]) -> None:
    if isinstance(item, View | Opaque):
        found.append(item)
    elif isinstance(item, Expr):
        found.extend(node.attr for node in E.loads(item))
    elif isinstance(item, Node):
        found.extend(item._operands)
    elif isinstance(item, list | tuple | dict):
        for part in item.values() if isinstance(item, dict) else item:
            _collect(part, found)


def map_nested(item: Any, change: Callable[[Any], Any]) -> Any:
    """Changes all that is not a list, a tuple or a dict. Subclasses of those, such as FX's, become the plain ones."""
    if isinstance(item, dict):
        return {key: map_nested(part, change) for key, part in item.items()}
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(map_nested(part, change) for part in item)
    return change(item)
