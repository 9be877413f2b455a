"""The ranges of sizes for which a dynamic graph gets its programs.

A call is a point, with a value for each of Dynamo's symbols, and a program serves a box, with a range for each. Ranges
are part of the tuning records' keys, so a box follows from fixed buckets and the guards, whichever call asks for it.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ..compat.shape_env import as_python, conditions, env_of, expression, python_function
from ..ir.size import Symbol, symbol
from ..lowering.nodes import is_strided
from ..lowering.sizes import Sizes

Point = tuple[int, ...]
Box = tuple[range | int, ...]  # an int is the number of an earlier symbol, whose value this one shares

_MANY_SYMBOLS = 4  # with more, buckets grow sixteen-fold, or their combinations would have no end
_LEAST_TIED = 4  # so many equal sizes are no coincidence: each layer's cache has a symbol of its own for its length
_FEW_SYMBOLS = 2  # so many may have buckets that only double
_WIDENING, _WIDE_TOPS = 16, (512, 2048)  # a wide range ends at so many times its bucket's top, within these
_PLAIN_INTEGERS = 2**20  # the top of the first bucket of an integer that sizes no tensor
_MAX_SCANNED = 2**10  # values of one symbol on which a guard is tried
_NARROW = 1.25  # a range whose ends are closer than this is pinned, and not halved
_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten._scaled_mm.default)
_COMPUTE_BOUND = ("conv", "mm", "attention", "sort", "topk", "nms")  # parts of the names of such ops
_MIB = 2**20
_LAUNCH_BOUND_BYTES = 4 * _MIB  # a GPU moves so many in about the time of a launch


class _Guard(NamedTuple):
    relation: str  # "order" for an inequality, "unequal" for `!=`, and "equal" for any other
    numbers: frozenset[int]  # of its symbols
    source: str

    def holds(self, point: Sequence[int]) -> bool:
        try:
            return bool(python_function(self.source)(*point))
        except (ArithmeticError, ValueError):
            return False


def _bucket(value: int, first_top: int, growth: int, bottom: int) -> range:
    """Kernels and layouts differ for a size of 0 or 1, so values below `bottom` stand alone."""
    if abs(value) < bottom:
        return range(value, value + 1)
    low, high = bottom, first_top
    while high < abs(value):
        low, high = high + 1, high * growth
    high = min(high, 2**63 - 1)
    return range(low, high + 1) if value > 0 else range(-high, 1 - low)


def _widened(bucket: range, fully: bool) -> range:
    top = _WIDE_TOPS[1] if fully else min(max(_WIDENING * bucket[-1], _WIDE_TOPS[0]), _WIDE_TOPS[1])
    return range(2, max(bucket[-1], top) + 1) if bucket[0] > 1 else bucket


def _with_a_lower_top(
    box: Sequence[range], point: Point, sizing: int, guards: Sequence[_Guard]
) -> tuple[int, range] | None:
    """Narrows a wide box. A limit that the model sets, as on its positions, is likely to be reached, and goes last."""

    def is_limited(n: int) -> bool:
        beyond = (*point[:n], _WIDE_TOPS[1] + 1, *point[n + 1 :])
        return not all(guard.holds(beyond) for guard in guards if guard.relation == "order" and guard.numbers == {n})

    headroom = {n: box[n][-1] / point[n] for n in range(sizing) if box[n][-1] >= 2 * point[n] and len(box[n]) > 1}
    if not headroom:
        return None
    n = max(headroom, key=lambda n: (headroom[n] >= 8 and not is_limited(n), headroom[n]))
    return n, box[n][: bisect.bisect_right(box[n], box[n][-1] // 2)]


def _spread(span: range) -> float:
    near, far = sorted((abs(span[0]), abs(span[-1])))
    return far / max(near, 1)


def _half(span: range, value: int) -> range:
    """The one that has the value. They meet at the geometric mean: 129..512 gives 129..256 and 257..512."""
    middle = math.isqrt((span[0] - span.step) * span[-1]) if span[0] > span.step else span[len(span) // 2 - 1]
    count = max(1, bisect.bisect_right(span, middle))
    return span[:count] if value in span[:count] else span[count:]


def _indices(span: range) -> tuple[int, int]:
    """The range of the IR's symbol. The size is a multiple of it, plus a remainder."""
    return span[0] // span.step, span[-1] // span.step


def _checked_points(box: Sequence[range]) -> list[Point]:
    """Where kernels are checked and timed: the lowest point, a typical one and the highest."""
    typical = (Symbol(0, *_indices(span)).example * span.step + span[0] % span.step for span in box)
    return [tuple(span[0] for span in box), tuple(typical), tuple(span[-1] for span in box)]


def _cut(span: range, point: Point, number: int, guards: Sequence[_Guard]) -> range:
    """The part of one symbol's range, around the point, that guards on that symbol alone allow."""

    def test(*relations: str) -> Callable[[int], bool]:
        chosen = [guard for guard in guards if guard.relation in relations]
        return lambda n: all(guard.holds((*point[:number], n, *point[number + 1 :])) for guard in chosen)

    value, in_order, is_equal, is_valid = point[number], test("order"), test("equal"), test("equal", "unequal")
    below, above = span[: span.index(value)][::-1], span[span.index(value) + 1 :]
    below, above = (side[: bisect.bisect_left(side, True, key=lambda n: not in_order(n))] for side in (below, above))
    # The congruence class: skip connections, for one, make a height a multiple of 16.
    for step in range(1, _MAX_SCANNED + 1):
        sides = [side[step - 1 :: step] for side in (below, above)]
        if all(is_equal(n) for side in sides for n in side[:_MAX_SCANNED]):
            low, high = (next(filter(is_valid, side[::-1][:_MAX_SCANNED]), value) for side in sides)
            return range(low, high + 1, span.step * step if low < high else 1)
    return range(value, value + 1)


def _wastes_memory(least: int, most: int) -> bool:
    """By the bytes of the largest tensor at both ends. The arena, and the checks, take what the top needs."""
    return most - least > max(256 * _MIB, min(3 * least, 1024 * _MIB), least // 4)


def _arguments_that_tell(metas: Sequence[Any]) -> Iterator[tuple[Any, str]]:
    """The inputs' sizes, each with the Python expression that reads it from a call, the cheapest first."""
    yield from ((meta, f"args[{n}]") for n, meta in enumerate(metas) if isinstance(meta, torch.SymInt))
    tensors = [(n, meta) for n, meta in enumerate(metas) if is_strided(meta)]
    yield from ((size, f"args[{n}].shape[{d}]") for n, meta in tensors for d, size in enumerate(meta.shape))
    yield from ((size, f"args[{n}].stride({d})") for n, meta in tensors for d, size in enumerate(meta.stride()))
    yield from ((meta.storage_offset(), f"args[{n}].storage_offset()") for n, meta in tensors)


def _distinct(sizes: Iterable[Any]) -> set[Any]:
    return {expression(size) for size in sizes if isinstance(size, torch.SymInt)}


def _lambda(symbols: Sequence[sympy.Symbol], body: str) -> str:
    return f"lambda {', '.join(map(str, symbols))}: {body}"


def _bounds_a_product(condition: Any) -> bool:
    """Libraries pick their algorithms by such guards, and following them would cut a box into slivers."""
    is_order = getattr(condition, "rel_op", "==") not in ("==", "!=")
    return is_order and any(len(product.free_symbols) > 1 for product in condition.atoms(sympy.Mul))


def _within_storage(tensors: Iterable[torch.Tensor]) -> Iterator[Any]:
    """What of those guards matters to a kernel: no view reaches beyond its memory."""
    numbers = ((x.itemsize, x.untyped_storage().nbytes(), x.storage_offset(), *x.shape, *x.stride()) for x in tensors)
    for itemsize, nbytes, offset, *axes in dict.fromkeys(tuple(map(expression, each)) for each in numbers):
        last = offset + sum((size - 1) * stride for size, stride in zip(axes, axes[len(axes) // 2 :], strict=False))
        yield sympy.Le((last + 1) * itemsize, nbytes, evaluate=False)


@dataclass(frozen=True)
class Ranges:
    """Plain data, which is saved with a graph."""

    symbols: tuple[sympy.Symbol, ...] = ()  # those that a call shows. Tensors with others are left to PyTorch.
    sizing: int = 0  # so many come first, and are part of some tensor's size
    reader: str = "lambda args: ()"
    guards: tuple[_Guard, ...] = ()
    largest: str = "lambda: 0"  # the bytes of the largest tensor that varies
    in_matmuls: frozenset[sympy.Symbol] = frozenset()  # on a GPU; the best tiles change quickly with these
    is_memory_bound: bool = False  # whether each op's work is in proportion to its tensors

    @classmethod
    def of(cls, module: fx.GraphModule) -> Ranges:
        places: dict[sympy.Symbol, str] = {}
        for size, place in _arguments_that_tell([n.meta.get("val") for n in module.graph.find_nodes(op="placeholder")]):
            if isinstance(size, torch.SymInt) and expression(size).is_Symbol:
                places.setdefault(expression(size), place)
        if not places:
            return cls()
        tensors = [
            meta for node in module.graph.nodes for meta in tree_leaves(node.meta.get("val")) if is_strided(meta)
        ]
        in_layouts = _distinct(size for meta in tensors for size in (*meta.shape, *meta.stride()))
        sizing = places.keys() & set().union(*(size.free_symbols for size in in_layouts))
        symbols = tuple(sorted(places, key=lambda each: each not in sizing))
        guards, known = [], list(dict.fromkeys(conditions(env_of(module))))
        kept = [each for each in known if not _bounds_a_product(each)]
        for each in (*kept, *(_within_storage(tensors) if len(kept) < len(known) else ())):
            if each.free_symbols and each.free_symbols <= places.keys():
                relation = {"==": "equal", "!=": "unequal"}.get(getattr(each, "rel_op", "=="), "order")
                numbers = frozenset(map(symbols.index, each.free_symbols))
                guards.append(_Guard(relation, numbers, _lambda(symbols, as_python(each))))
        in_bytes = (
            n for n in _distinct(meta.untyped_storage().nbytes() for meta in tensors) if n.free_symbols <= sizing
        )
        largest = _lambda(symbols, f"max([0, {', '.join(map(as_python, in_bytes))}])")
        reader = f"lambda args: ({''.join(f'{places[each]}, ' for each in symbols)})"
        matmuls = (node.meta.get("val") for node in module.graph.nodes if node.target in _MATMULS)
        rows = _distinct(size for meta in matmuls if is_strided(meta) and meta.is_cuda for size in meta.shape)
        in_matmuls = frozenset().union(*(size.free_symbols for size in rows))
        names = {str(node.target) for node in module.graph.nodes if node.op == "call_function"}
        is_memory_bound = not any(part in name for name in names for part in _COMPUTE_BOUND)
        return cls(symbols, len(sizing), reader, tuple(guards), largest, in_matmuls, is_memory_bound)

    def is_launch_bound(self, point: Point) -> bool:
        """Whether a GPU runs this call's kernels faster than they are launched, however they are tuned."""
        return self.is_memory_bound and python_function(self.largest)(*point) <= _LAUNCH_BOUND_BYTES

    def function_for(self, sizes: Iterable[Any]) -> Callable[..., tuple[int, ...]] | None:
        """From a point's values to those of fake sizes. None if a call does not show them all."""
        exprs = list(map(expression, sizes))
        if not all(each.free_symbols <= set(self.symbols) for each in exprs):
            return None
        return python_function(_lambda(self.symbols, f"({''.join(f'{as_python(each)}, ' for each in exprs)})"))

    def box_for(self, point: Point, *, wide: bool = False) -> Box:
        """Its checked points are valid calls, but for guards that only tell two sizes apart.

        A wide box spans many buckets. Its kernels are slower, and serve until a bucket has its own.
        """
        sized = point[: self.sizing]
        leaders = [sized.index(n) if sized.count(n) >= _LEAST_TIED else number for number, n in enumerate(sized)]
        leaders += range(self.sizing, len(point))
        free = sorted(set(leaders))
        spans = iter(self._tied(leaders, free)._spans_for(tuple(point[n] for n in free), wide))
        return tuple(next(spans) if leader == number else leader for number, leader in enumerate(leaders))

    def _tied(self, leaders: Sequence[int], free: Sequence[int]) -> Ranges:
        """In terms of the `free` symbols alone. Each other has the value of its leader."""
        symbols, given = tuple(self.symbols[n] for n in free), ", ".join(str(self.symbols[n]) for n in leaders)

        def tied(source: str) -> str:
            return _lambda(symbols, f"({source})({given})") if len(free) < len(leaders) else source

        guards = tuple(
            _Guard(relation, frozenset(free.index(leaders[n]) for n in numbers), tied(source))
            for relation, numbers, source in self.guards
        )
        sizing = sum(n < self.sizing for n in free)
        return replace(self, symbols=symbols, sizing=sizing, guards=guards, largest=tied(self.largest))

    def _spans_for(self, point: Point, wide: bool) -> list[range]:
        first_top, growth = (32, 16) if self.sizing > _MANY_SYMBOLS else (8, 4)
        narrow = self.in_matmuls if len(self.in_matmuls) <= _FEW_SYMBOLS else ()
        sized = zip(self.symbols[: self.sizing], point, strict=False)
        box = [_bucket(value, first_top, 2 if each in narrow else growth, 2) for each, value in sized]
        box = [_widened(span, fully=self.is_memory_bound) for span in box] if wide else box
        box += [_bucket(value, _PLAIN_INTEGERS, 2**10, 1) for value in point[self.sizing :]]
        guards = [guard for guard in self.guards if guard.holds(point)]  # any other is an assertion that will fail
        while True:
            varying = {n for n, span in enumerate(box) if len(span) > 1}
            for n in varying:
                box[n] = _cut(box[n], point, n, [guard for guard in guards if guard.numbers & varying == {n}])
            if any(len(box[n]) == 1 for n in varying):
                continue
            if not (narrower := self._narrower(box, point, guards, wide)):
                return box
            box[narrower[0]] = narrower[1]

    def _narrower(
        self, box: Sequence[range], point: Point, guards: Sequence[_Guard], wide: bool
    ) -> tuple[int, range] | None:
        """One symbol and a part of its range, if the box has invalid points or its top is too large."""
        points, varying = _checked_points(box), [n for n, span in enumerate(box) if len(span) > 1]

        def widest(numbers: Iterable[int]) -> int:
            return max(numbers, key=lambda n: (n < self.sizing, _spread(box[n])))

        for guard in guards:
            if guard.relation != "unequal" and not all(map(guard.holds, points)):
                n = widest(n for n in varying if n in guard.numbers)
                # A position below a cache's length moves through its range, so there the length is pinned.
                may_halve = guard.relation == "order" and max(guard.numbers) < self.sizing and _spread(box[n]) > _NARROW
                return n, _half(box[n], point[n]) if may_halve else range(point[n], point[n] + 1)
        ends = sorted(python_function(self.largest)(*each) for each in (points[0], points[-1]))
        if not _wastes_memory(*ends):
            return None
        if wide and (lowered := _with_a_lower_top(box, point, self.sizing, guards)):
            return lowered
        return (n := widest(varying)), _half(box[n], point[n])

    def sizes_in(self, box: Box) -> Sizes:
        """For lowering. The IR numbers only the symbols that vary."""
        numbers, sizes = iter(range(len(box))), list[int]()
        for span in box:
            if isinstance(span, int) or len(span) == 1:
                sizes.append(sizes[span] if isinstance(span, int) else span[0])
            else:
                sizes.append(span.step * symbol(next(numbers), *_indices(span)) + span[0] % span.step)
        return dict(zip(self.symbols, sizes, strict=True))


def contains(box: Box, point: Point) -> bool:
    return all(n == point[span] if isinstance(span, int) else n in span for n, span in zip(point, box, strict=True))


def pins_a_size(box: Box) -> bool:
    return any(isinstance(span, range) and len(span) == 1 and abs(span[0]) > 1 for span in box)


def values_in(box: Box, point: Point) -> tuple[int, ...]:
    """Those of the IR's symbols, which a program takes."""
    pairs = zip(point, box, strict=True)
    return tuple(value // span.step for value, span in pairs if isinstance(span, range) and len(span) > 1)
