"""Scalar expressions, evaluated at each point of a loop's domain.

They depend on the point only through `index` and `load` leaves, both of which are affine in it.
Values are never 16-bit or 8-bit floats: a load widens to float32 and a store rounds.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from .dtypes import NARROW_FLOATS
from .size import Size, surely_le
from .view import View

COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
REDUCTIONS = frozenset({"sum", "prod", "amax", "amin"})
LIBM = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "tanh", "sinh", "cosh", "sin", "cos"}
    | {"tan", "asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2", "pow", "fmod"}
)
ROUNDINGS = frozenset({"floor", "ceil", "trunc", "nearbyint"})
COSTLY = LIBM | {"sqrt", "rsqrt", "div"}

Scalar = bool | int | float


class Expr:
    """An immutable node. Equal expressions are the same object, so a graph is shared and compared cheaply."""

    __slots__ = ("__weakref__", "args", "attr", "dtype", "op")
    op: str
    dtype: str
    args: tuple[Expr, ...]
    attr: Any
    _interned: ClassVar[weakref.WeakValueDictionary[Any, Expr]] = weakref.WeakValueDictionary()
    _lock = threading.Lock()

    def __new__(cls, op: str, dtype: str, args: Sequence[Expr] = (), attr: Any = None) -> Expr:
        key = (op, dtype, tuple(args), repr(attr) if op == "const" else attr)  # repr tells -0.0 from 0.0
        with cls._lock:
            node = cls._interned.get(key)
            if node is None:
                node = cls._interned[key] = super().__new__(cls)
                node.op, node.dtype, node.args, node.attr = op, dtype, tuple(args), attr
        return node

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, self.dtype, self.args, self.attr)

    def __repr__(self) -> str:
        return describe(self)

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __lt__(self, other: Operand) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply("le", other, self)

    def __and__(self, other: Operand) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply("or", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Expr | Scalar
ACCUMULATOR = Expr("accumulator", "float32")  # a conv's or matmul's sum, inside its epilogue
INTEGER_ACCUMULATOR = Expr("accumulator", "int32")  # the same, where its operands are integers


def compute_type(dtype: str) -> str:
    return "float32" if dtype in NARROW_FLOATS else dtype


def integer_range(dtype: str) -> tuple[int, int]:
    bits = int(dtype.removeprefix("u").removeprefix("int"))
    return (0, 2**bits - 1) if dtype.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def const(value: Scalar, dtype: str) -> Expr:
    dtype = compute_type(dtype)
    if isinstance(value, Size):  # a kernel's parameter
        own = "int32" if surely_le(abs(value), 2**31 - 1) else "int64"
        return Expr("const", dtype, (), value) if dtype in (own, "int64") else cast(const(value, own), dtype)
    if dtype == "bool":
        return Expr("const", dtype, (), bool(value))
    if dtype == "float32":
        return Expr("const", dtype, (), float(value))
    low, high = integer_range(dtype)
    return Expr("const", dtype, (), (int(value) - low) % (high - low + 1) + low)


def ratio(a: int, b: int) -> Operand:
    return const(a, "float32") / b if isinstance(a, Size) or isinstance(b, Size) else a / b


def index(strides: Sequence[int], offset: int = 0, dtype: str = "int32") -> Expr:
    """offset + the dot product of strides and the point."""
    return Expr("index", dtype, (), (tuple(strides), offset))


def position(axis: int, rank: int, step: int = 1, offset: int = 0, dtype: str = "int32") -> Expr:
    return index([step * (d == axis) for d in range(rank)], offset, dtype)


def load(view: View, indices: Sequence[Expr] = (), fill: Scalar = 0) -> Expr:
    """The view's leading axes follow the point; its trailing ones take `indices`. Outside the view it is `fill`."""
    strides = tuple(stride if size != 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True))
    args = (const(fill, view.dtype), *indices) if indices else ()
    return Expr("load", compute_type(view.dtype), args, View(view.buffer, view.shape, strides, view.offset))


def gather(view: View, domain: Sequence[int], indices: dict[int, Expr], fill: Scalar = 0) -> Expr:
    """Load from a view of the domain's rank, with the given axes indexed by expressions."""
    strides = tuple(0 if d in indices or view.shape[d] == 1 else t for d, t in enumerate(view.strides))
    shape = (*domain, *(view.shape[d] for d in indices))
    window = View(view.buffer, shape, strides + tuple(view.strides[d] for d in indices), view.offset)
    return load(window, list(indices.values()), fill)


def _unify(operands: Sequence[Operand]) -> list[Expr]:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    args = [operand if isinstance(operand, Expr) else const(operand, dtype) for operand in operands]
    if any(arg.dtype != dtype for arg in args):
        raise TypeError(f"operands of mixed types: {[arg.dtype for arg in args]}")
    return args


def apply(op: str, *operands: Operand) -> Expr:
    args = _unify(operands)
    if args[0].dtype == "bool":
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
        if op in ("lt", "le"):
            args = [cast(arg, "int32") for arg in args]
    return Expr(op, "bool" if op in COMPARISONS else args[0].dtype, args)


def where(condition: Expr, yes: Operand, no: Operand) -> Expr:
    args = _unify((yes, no))
    return Expr("where", args[0].dtype, (condition, *args))


def clamp(value: Expr, low: Operand, high: Operand) -> Expr:
    return apply("min", apply("max", value, low), high)


def cast(value: Expr, dtype: str) -> Expr:
    """Convert as PyTorch does. The result of a cast to a narrow float is the rounded value, held in float32."""
    if dtype in NARROW_FLOATS:
        if value.op == "load" and value.attr.dtype == dtype:
            return value
        return Expr("round_to", "float32", (cast(value, "float32"),), dtype)
    if value.dtype == dtype:
        return value
    if dtype == "bool":
        return apply("ne", value, 0)
    if value.dtype == "float32" and dtype not in ("int32", "int64"):
        value = cast(value, "int64")  # narrow integers wrap around, where hardware would saturate
    return Expr("cast", dtype, (value,))


def checked(value: Expr, size: int) -> Expr:
    """An index that must lie in [0, size). On a GPU one that does not is a device-side assertion."""
    return Expr("checked", value.dtype, (value,), size)


def reduce(op: str, value: Expr) -> Expr:
    """Combine the values along the loop's reduced axes."""
    return Expr(op, value.dtype, (value,))


def walk(roots: Expr | Iterable[Expr], stop: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Each node once, arguments first. The arguments of a node that meets `stop` are not entered."""
    seen: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed([roots] if isinstance(roots, Expr) else list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            seen[node] = None
        elif node not in seen:
            stack.append((node, True))
            if stop is None or not stop(node):
                stack.extend((arg, False) for arg in reversed(node.args))
    return list(seen)


def rewrite(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to every node, from the leaves up."""
    done: dict[Expr, Expr] = {}
    for node in walk(root):
        args = tuple(done[arg] for arg in node.args)
        done[node] = rule(node if args == node.args else Expr(node.op, node.dtype, args, node.attr))
    return done[root]


def substitute(root: Expr, replacements: dict[Expr, Expr]) -> Expr:
    return rewrite(root, lambda node: replacements.get(node, node))


def loads(root: Expr) -> list[Expr]:
    return [node for node in walk(root) if node.op == "load"]


def point_strides(leaf: Expr) -> tuple[int, ...]:
    """How an `index` or a `load` moves with the point."""
    if leaf.op == "index":
        return leaf.attr[0]
    return leaf.attr.strides[: leaf.attr.rank - len(leaf.args[1:])]


def varying_axes(roots: Expr | Iterable[Expr]) -> set[int]:
    leaves = (node for node in walk(roots) if node.op in ("index", "load"))
    return {axis for leaf in leaves for axis, stride in enumerate(point_strides(leaf)) if stride}


def operations(*roots: Expr) -> str:
    """The names of their arithmetic, for people."""
    plumbing = ("const", "index", "load", "accumulator", "cast", "round_to", "checked")
    return ",".join(dict.fromkeys(node.op for node in walk(roots) if node.op not in plumbing))


def describe(root: Expr, show: Callable[[Any], str] = repr) -> str:
    nodes = {node: number for number, node in enumerate(walk(root))}
    return "; ".join(
        f"{node.op}.{node.dtype}({','.join(str(nodes[arg]) for arg in node.args)})"
        + ("" if node.attr is None else show(node.attr))
        for node in nodes
    )
