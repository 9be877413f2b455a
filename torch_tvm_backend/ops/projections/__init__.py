"""Products of a few rows with weights, fused with the loop before them and the loops after them.

This is the unit of a language model's decoding step: a norm, the projections of its result, and what combines their
columns. It stands for the ordinary steps that `unfused` gives.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ...ir import domain, int4
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.instances import sizes_in
from ...ir.size import highest, lowest
from ...ir.steps import Loop, Node, Step
from ...ir.target import Feature, Target
from ...ir.view import ALIGNMENT, FLOAT_TYPES, Opaque, Shape, View, allocate, dense_strides, dimensions
from ..contraction import Matmul

MAX_ROWS = 32
SUMS = tuple(Expr("accumulator", "float32", (), number) for number in range(2))  # one for each source of a branch
NARROW_WEIGHTS = ("int8", "float8_e4m3fn", "float8_e5m2")
UNIT = 8  # columns that are read together where a weight's columns do not lie apart
CHUNK_BYTES = 64  # of one column; the depth is a whole number of these


@dataclass(frozen=True, eq=False)
class Source(Node):
    """Some columns of a weight: at a point of its branch, `first` + the dot product of `strides` and the point."""

    weight: View  # (depth, columns), or with `scales` the words of ir/int4.py
    scales: View | None
    first: int = 0
    strides: Shape = (1,)

    @property
    def columns(self) -> int:
        return int4.matrix_shape(self.weight)[1] if self.scales else self.weight.shape[1]

    @property
    def layout(self) -> str:
        """ "by_column" is nn.Linear's, where each column is contiguous, and "by_depth" its transpose."""
        return "int4" if self.scales else "by_column" if self.weight.strides[0] == 1 else "by_depth"

    def is_streamable(self, dtype: str) -> bool:
        """Whether it can be copied in pieces of 16 bytes, and widened to `dtype` without rounding."""
        weight = self.weight
        if self.scales:
            aligned = not any(view.offset * view.itemsize % ALIGNMENT for view in (weight, self.scales))
            return aligned and dtype == self.scales.dtype == "bfloat16"
        if dtype not in FLOAT_TYPES or weight.shape[0] * weight.itemsize % CHUNK_BYTES:
            return False
        if self.layout == "by_column":
            return weight.dtype in (dtype, *NARROW_WEIGHTS) and weight.permute(1, 0).rows_are_aligned()
        return weight.dtype == dtype and weight.rows_are_aligned() and self.columns % UNIT == 0

    def fits(self, shape: Shape) -> bool:
        """Whether a branch of this shape takes its columns in whole units, where that is needed."""
        starts = (self.first, *self.strides[:-1], *(shape[-1:] if len(shape) > 1 else ()))
        return self.layout == "by_column" or (self.strides[-1] == 1 and not any(start % UNIT for start in starts))


@dataclass(frozen=True, eq=False)
class Branch(Node):
    """Loops that need the same one or two sums, `SUMS`, at each point.

    A loop's leading axes run over the rows, in order, and its trailing ones have the branch's shape.
    """

    shape: Shape
    sources: tuple[Source, ...]
    stores: tuple[Loop, ...]

    @property
    def columns(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Projections(Step):
    """`x` is an expression over (rows, depth), which may reduce along the depth, and is rounded to `dtype`.

    With `early_weights`, whatever wrote the weights is known to be finished when the step's kernel starts, even under
    programmatic dependent launch.
    """

    x: Expr
    dtype: str
    rows: int
    depth: int
    branches: tuple[Branch, ...]
    tf32: bool
    early_weights: bool = False

    def outputs(self) -> list[View | Opaque]:
        return [view for store in self.stores for view in store.outputs()]

    @property
    def stores(self) -> list[Loop]:
        return [store for branch in self.branches for store in branch.stores]

    def inner_loops(self) -> list[Loop]:
        """The prologue stores nothing, so any buffer will do for its output."""
        prologue = without_prologue(self)[0]
        return [replace(prologue, out=replace(prologue.out, buffer=self.stores[0].out.buffer)), *self.stores]

    def summary(self) -> str:
        weights = {source.weight: source for source in self.sources}.values()
        narrow = {"int4" if source.scales else source.weight.dtype for source in weights} - {self.dtype}
        columns = "+".join(str(source.columns) for source in weights)
        product = " ".join([self.dtype, f"{dimensions((self.rows, self.depth))} *", *narrow, f"{self.depth}x{columns}"])
        before, after = E.operations(self.x), E.operations(*(store.value for store in self.stores))
        return f"projections [{before}] {product} [{after}]".replace(" []", "")

    @property
    def sources(self) -> list[Source]:
        return [source for branch in self.branches for source in branch.sources]

    @property
    def columns(self) -> int:
        return sum(branch.columns * len(branch.sources) for branch in self.branches)

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.depth * self.columns

    @property
    def x_view(self) -> View | None:
        """`x` in memory, if there is no prologue."""
        return self.x.attr if self.x.op == "load" and not self.x.args and self.x.attr.dtype == self.dtype else None


def streams_weights(target: Target) -> bool:
    """Asynchronous copies and their barriers came with Ampere, as did mma.sync for bfloat16 and float32."""
    return target.has(Feature.CP_ASYNC)


def has_few_rows(matmul: Matmul) -> bool:
    batch, rows, _ = matmul.x.shape
    return batch == 1 and lowest(rows) >= 1 and highest(rows) <= MAX_ROWS


def lone_product(matmul: Matmul, x: View, source: Source) -> Projections | None:
    """`matmul`'s epilogue behind a product of these operands."""
    if not has_few_rows(matmul) or sizes_in(source) or not source.is_streamable(x.dtype):
        return None
    store = domain.permute(matmul.epilogue, 1, 2)
    store = replace(store, value=E.substitute(store.value, {E.ACCUMULATOR: SUMS[0]}))
    branch = Branch((source.columns,), (source,), (store,))
    return Projections(E.load(x), x.dtype, x.shape[0], x.shape[1], (branch,), matmul.tf32, origins=matmul.origins)


def from_matmul(matmul: Matmul) -> Projections | None:
    return lone_product(matmul, matmul.x.select(0, 0), Source(matmul.weight.select(0, 0), None))


def without_prologue(step: Projections) -> tuple[Loop, Projections]:
    out = allocate(step.dtype, (step.rows, step.depth))
    return Loop(out, step.x, (1,) if E.reductions(step.x) else ()), replace(step, x=E.load(out))


def _widened(source: Source, step: Projections, steps: list[Step]) -> View:
    if source.scales:
        loop, matrix = int4.unpacked(source.weight, source.scales)
        steps.append(loop)
        return matrix.narrow(0, 0, step.depth)
    if source.weight.dtype == step.dtype:
        return source.weight
    wide = allocate(step.dtype, source.weight.shape, source.weight.order())
    steps.append(Loop(wide, E.cast(E.load(source.weight), "float32")))
    return wide


def _as_epilogue(branch: Branch, step: Projections) -> Loop | None:
    """The branch's one store as a Matmul's epilogue, if it takes each column of one weight in order."""
    source, store = branch.sources[0], branch.stores[0]
    whole = branch.columns == source.columns and source.strides == dense_strides(branch.shape)
    if len(branch.sources) > 1 or len(branch.stores) > 1 or not whole or store.place:
        return None
    store = replace(store, value=E.substitute(store.value, {SUMS[0]: E.ACCUMULATOR}))
    return domain.reshape(store, (1, step.rows, source.columns))


def unfused(step: Projections, *, exact_sums: bool = False) -> list[Step]:
    """Loops and Matmuls that do the same. With `exact_sums`, the last loops are the stores, and read float32 sums."""
    steps: list[Step] = []
    if step.x_view is None:
        prologue, step = without_prologue(step)
        steps.append(prologue)
    x, products = step.x.attr.unsqueeze(0), {}

    def multiply(source: Source, epilogue: Loop) -> View:
        steps.append(Matmul(x, _widened(source, step, steps).unsqueeze(0), epilogue, step.tf32))
        return epilogue.out

    def sums(source: Source, branch: Branch, store: Loop) -> Expr:
        if source.weight not in products:
            out = allocate("float32" if exact_sums else step.dtype, (1, step.rows, source.columns))
            products[source.weight] = multiply(source, Loop(out, E.ACCUMULATOR)).buffer
        row_strides = (stride * source.columns for stride in dense_strides(store.shape[: -len(branch.shape)]))
        return E.load(View(products[source.weight], store.shape, (*row_strides, *source.strides), source.first))

    stores = []
    for branch in step.branches:
        if not exact_sums and (epilogue := _as_epilogue(branch, step)):
            multiply(branch.sources[0], epilogue)
            continue
        for store in branch.stores:
            loads = {leaf: sums(source, branch, store) for leaf, source in zip(SUMS, branch.sources, strict=False)}
            stores.append(replace(store, value=E.substitute(store.value, loads)))
    return steps + stores
