"""A nest as a kernel to build, and the arguments of its launch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import fx

from ..ir import expr as E
from ..ir.canonical import buffers_of
from ..ir.expr import Expr
from ..ir.steps import Launch, Loop
from ..ir.target import Target
from ..ir.view import Buffer, View, allocate
from ..kernels.symbolic import symbolic_cpu, symbolic_gpu
from ..kernels.symbolic.any_size import scalar
from ..lowering.builder import dtype_name
from ..lowering.nodes import origin_of
from .layouts import is_host_scalar, operation_of
from .nest import Access, Nest, simplified
from .sizes import Sizes


def _formula_view(dtype: str) -> View:
    return allocate(dtype, (2,))


def _tensor_type(node: fx.Node) -> str:
    return dtype_name(node.meta["val"].dtype)


class Kernel:
    """`members` are the graph's nodes that it stands for, and the last of them is its result."""

    def __init__(self, nest: Nest, members: Sequence[fx.Node]) -> None:
        simple = simplified(nest)
        assert simple is not None
        self.shape = simple.shape
        self.origins = tuple(origin_of(operation_of(node)[0]) for node in members)
        self.scalars: list[tuple[fx.Node, str]] = []
        out = _formula_view(_tensor_type(members[-1]))
        self._accesses: dict[Buffer, Access] = {out.buffer: Access(members[-1], simple.out)}
        value = E.substitute(simple.value, {node: self._leaf(node) for node in simple.operands()})
        self.loop = Loop(out, value, (0,) if simple.reduced else ())
        self.accesses = [self._accesses[buffer] for buffer in buffers_of(self.loop)]

    def _leaf(self, operand: Expr) -> Expr:
        source = operand.attr.source
        if isinstance(source.meta["val"], torch.Tensor) and not is_host_scalar(source.meta["val"]):
            view = _formula_view(_tensor_type(source))
            self._accesses[view.buffer] = operand.attr
            return E.load(view)
        dtype = "float32" if operand.dtype == "float32" else "int64"
        self.scalars.append((source, dtype))
        return E.cast(scalar(len(self.scalars) - 1, dtype), operand.dtype)

    @property
    def varying(self) -> Sizes:
        """The sizes and strides that a launch passes."""
        numbers = (*self.shape, *(stride for access in self.accesses for stride in access.strides))
        return tuple(n for n in numbers if not isinstance(n, int))

    def launch(self, target: Target) -> Launch:
        def fixed(sizes: Sizes) -> list[int | None]:
            return [n if isinstance(n, int) else None for n in sizes]

        config = {"sizes": fixed(self.shape), "strides": [fixed(access.strides) for access in self.accesses]}
        generate = symbolic_gpu.generate if target.is_gpu else symbolic_cpu.generate
        name = "symbolic_rows" if self.loop.reduced else "symbolic_loop"
        return Launch(name, generate, self.loop, config, origins=self.origins)
