"""Loops that read the sums of few-row products, brought into the form of `Branch`es.

While loops are inlined into one another, a product's sums are loads from a buffer that will never exist. Its rows
lie far apart, so that a stride tells a step between rows from a step between columns.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import hint, lowest, surely_le
from ...ir.steps import Loop
from ...ir.view import Buffer, Shape, View, dense_strides
from ...ops.projections import SUMS, Branch, Projections, Source

_PITCH = 2**40
_MAX_CUTS = 3  # how often a reader is cut, in turn, to follow the pieces of a concatenation
_MAX_NODES = 120  # in one store
_MAX_STORES = 6  # in one branch

Products = dict[Buffer, Source]
_Columns = tuple[int, int, Shape]  # a product's number, the first column, and the strides


def over_sums(step: Projections, products: Products) -> Loop:
    """The store of a lone product, which is added to `products`."""
    buffer, store = Buffer("float32", step.rows * _PITCH), step.stores[0]
    products[buffer] = step.sources[0]
    return replace(store, value=E.substitute(store.value, {SUMS[0]: E.load(View(buffer, store.shape, (_PITCH, 1)))}))


def _cut(read: View, pieces: Sequence[Loop]) -> tuple[int, int] | None:
    """An axis along which `read` enters another piece, and where."""
    for distance in sorted((piece.out.offset - read.offset for piece in pieces), key=hint):
        for axis, (size, stride) in enumerate(zip(read.shape, read.strides, strict=True)):
            if stride and distance % stride == 0 and surely_le(1, at := distance // stride) and surely_le(at + 1, size):
                return axis, at
    return None


def inlined(reader: Loop, writers: dict[Buffer, list[Loop]], cuts: int = _MAX_CUTS) -> list[Loop] | None:
    """Loops that together do what `reader` does, with its loads from the writers' buffers replaced by their values."""
    while read := next((node for node in E.loads(reader.value) if node.attr.buffer in writers), None):
        if read.args or any(piece.place for piece in writers[read.attr.buffer]):
            return None
        pieces = [domain.simplify(piece) for piece in writers[read.attr.buffer]]
        located = ((piece, domain.locate(read.attr, piece.out)) for piece in pieces)
        if found := next(((piece, at) for piece, at in located if at and min(map(lowest, at.origin)) >= 0), None):
            value = domain.remap_value(found[0].value, found[1])
            reader = replace(reader, value=E.substitute(reader.value, {read: value}))
        elif split := next(filter(None, (domain.find_split(read.attr, piece.out) for piece in pieces)), None):
            reader = domain.split(reader, split[0], reader.shape[split[0]] // split[1], split[1])
        elif cuts and (cut := _cut(read.attr, pieces)):
            axis, at = cut
            spans = ((0, at), (at, reader.shape[axis] - at))
            low, high = (inlined(domain.narrow(reader, axis, *span), writers, cuts - 1) for span in spans)
            return low + high if low and high else None
        else:
            return None
    return [reader] if len(E.walk(reader.value)) <= _MAX_NODES else None


def sums_in(loop: Loop, products: Products) -> list[Expr]:
    return [node for node in E.loads(loop.value) if node.attr.buffer in products]


def _rows_first(loop: Loop, products: Products, rows: int) -> tuple[Loop, int] | None:
    """The loop with its axes in a branch's order, and how many of them run over the rows."""
    reads = [node.attr for node in sums_in(loop, products)]
    indices = (node for node in E.walk(loop.value) if node.op == "checked")
    steers = any(node.attr.buffer in products for index in indices for node in E.loads(index))
    if not reads or steers or any(view.offset >= _PITCH for view in reads):
        return None
    axes = [axis for axis in reads[0].order() if loop.shape[axis] != 1]
    leading = [axis for axis in axes if reads[0].strides[axis] >= _PITCH]
    sizes, trailing = [loop.shape[axis] for axis in leading], axes[len(leading) :]
    in_order = [stride * _PITCH for stride in dense_strides(sizes)]
    for view in reads:
        if [view.strides[axis] for axis in leading] != in_order or any(view.strides[d] >= _PITCH for d in trailing):
            return None
    return (domain.permute(loop, *axes), len(leading)) if trailing and math.prod(sizes) == rows else None


def as_branches(loops: Sequence[Loop], products: Products, rows: int) -> tuple[list[Branch], set[Buffer]]:
    """The branches, and the products whose loops allow none: no column may be needed by two branches, or points."""
    buffers, refused = list(products), set[Buffer]()
    forms: list[tuple[Loop, Shape, dict[Expr, _Columns]]] = []
    for loop in loops:
        if ordered := _rows_first(loop, products, rows):
            loop, leading = ordered
            views = {node: node.attr for node in sums_in(loop, products)}
            taken = {node: (buffers.index(v.buffer), v.offset, v.strides[leading:]) for node, v in views.items()}
            forms.append((loop, loop.shape[leading:], taken))
        else:
            refused.update([node.attr.buffer for node in sums_in(loop, products)] or buffers)
    stores: dict[tuple[Shape, tuple[_Columns, ...]], list[Loop]] = {}
    for loop, shape, taken in sorted(forms, key=lambda form: -len(form[2])):
        needs = set(taken.values())
        key = next((key for key in stores if key[0] == shape and needs <= set(key[1])), (shape, tuple(sorted(needs))))
        leaves = dict(zip(key[1], SUMS, strict=False))
        value = E.substitute(loop.value, {node: leaves.get(columns, node) for node, columns in taken.items()})
        stores.setdefault(key, []).append(replace(loop, value=value, origins=()))
    branches, used = [], Counter[Buffer]()
    for (shape, columns), each in stores.items():
        sources = tuple(replace(products[buffers[n]], first=first, strides=strides) for n, first, strides in columns)
        branches.append(Branch(shape, sources, tuple(each)))
        for number, _, _ in columns:
            used[buffers[number]] += math.prod(shape)
        if len(sources) > len(SUMS) or len(each) > _MAX_STORES or not all(source.fits(shape) for source in sources):
            refused.update(buffers[number] for number, _, _ in columns)
    return branches, refused | {buffer for buffer, count in used.items() if count > products[buffer].columns}
