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
from .view import Buffer, View

COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
REDUCTIONS = frozenset({"sum", "prod", "amax", "amin"})
LIBM = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "tanh", "sinh", "cosh", "sin", "cos"}
    | {"tan", "asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2", "pow", "fmod"}
)
ROUNDINGS = frozenset({"floor", "ceil", "trunc", "nearbyint"})
COSTLY = LIBM | {"sqrt", "rsqrt", "div"}

Scalar = bool | int | float


def _operator(op: str, *, reflected: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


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

    @property
    def plain_view(self) -> View | None:
        """What it reads, if it is a load with no computed indices."""
        return self.attr if self.op == "load" and not self.args else None

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", reflected=True)
    __truediv__ = _operator("div")
    __rtruediv__ = _operator("div", reflected=True)
    __lt__ = _operator("lt")
    __le__ = _operator("le")
    __gt__ = _operator("lt", reflected=True)
    __ge__ = _operator("le", reflected=True)
    __and__ = _operator("and")
    __or__ = _operator("or")

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __invert__(self) -> Expr:
        return apply("not", self)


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
    args = (const(fill, view.dtype), *indices) if indices else ()
    return Expr("load", compute_type(view.dtype), args, view.expand(view.shape))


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


def loads(root: Expr, buffer: Buffer | None = None) -> list[Expr]:
    return [node for node in walk(root) if node.op == "load" and (buffer is None or node.attr.buffer is buffer)]


def outermost_reductions(value: Expr) -> list[Expr]:
    return [node for node in walk(value, stop=lambda node: node.op in REDUCTIONS) if node.op in REDUCTIONS]


def reductions(roots: Expr | Iterable[Expr]) -> list[Expr]:
    return [node for node in walk(roots) if node.op in REDUCTIONS]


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
