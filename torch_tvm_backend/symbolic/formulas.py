"""One op as a nest, from its ordinary lowering rule.

Rules work on fixed sizes. So each is run twice, with different stand-ins for the sizes that vary, and is used only if
both runs give the same nest: then no such size is left in the formula.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import CompileError
from ..ir import domain
from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.steps import Loop
from ..ir.view import FLOAT_TYPES, Buffer, Shape, View, allocate
from ..kernels.symbolic.any_size import ROW_LENGTH
from ..lowering import RULES, Settings, gradients, movement, norms, pointwise, reductions
from ..lowering.builder import Builder, dtype_name
from ..lowering.nodes import origin_of
from ..lowering.registry import Declined, require
from .layouts import Layout, Layouts, operation_of
from .nest import Access, Nest
from .sizes import Size, Sizes, assuming_elements, expression, product

# The rules elsewhere choose among formulas by their sizes, which two runs need not show.
_MODULES = {module.__name__ for module in (pointwise, reductions, norms, gradients)}
_RULES = (movement.convert, movement.overwrite, movement.full)
_CUTTING_AN_AXIS = (pointwise.glu, norms.group_norm)  # a stand-in for its size would not divide
_FIRST_STAND_INS = (3, 11)
_NUMBER_TYPES = {torch.SymInt: "int64", torch.SymFloat: "float32", torch.SymBool: "bool"}


def _size(number: int | torch.SymInt) -> Size:
    return assuming_elements(expression(number))[0]


def _is_made_by(node: fx.Node, *ops: str) -> bool:
    """Perhaps with a negation after it."""
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", None)
    return name in ops or (name == "neg" and _is_made_by(node.all_input_nodes[0], *ops))


class _Trial:
    """One run of a rule."""

    def __init__(self, node: fx.Node, layouts: Layouts, first: int) -> None:
        self._node, self._layouts, self._b = node, layouts, Builder(Settings(layouts.device))
        self._op, self._number = operation_of(node)
        metas = tree_leaves([each.meta.get("val") for each in (self._op, *self._op.all_input_nodes)])
        self._tensors = [meta for meta in metas if isinstance(meta, torch.Tensor)]
        sizes = dict.fromkeys(_size(n) for meta in self._tensors for n in meta.shape)
        spare = (n for n in itertools.count(first) if n not in sizes)
        self._stand_ins = {size: size if isinstance(size, int) else next(spare) for size in sizes}
        self._sizes = {stand_in: size for size, stand_in in self._stand_ins.items()}
        self._operands: dict[Buffer, tuple[View, Layout]] = {}
        self._passes_numbers = False

    def _shape(self, meta: torch.Tensor) -> Shape:
        return tuple(self._stand_ins[_size(n)] for n in meta.shape)

    def _operand(self, source: fx.Node) -> View:
        meta, result = source.meta["val"], dtype_name(self._node.meta["val"].dtype)
        if isinstance(meta, torch.Tensor):
            require(source in self._layouts, "an operand that kernels cannot address")
            require(meta.dtype != torch.float64 or result == "float32", "arithmetic in float64")
            view = allocate(dtype_name(meta.dtype).replace("float64", "float32"), self._shape(meta))
            layout = self._layouts[source]
            if _is_made_by(layout.owner, "mul", "div", "pow"):
                self._b.products.add(view.buffer)
            if _is_made_by(layout.owner, "neg") or any(_is_made_by(n, "neg") for n in layout.owner.all_input_nodes):
                self._b.negations.add(view.buffer)
        else:  # as a 0-d tensor, which is promoted like a number only beside a larger one, and has no range check
            wide = (*FLOAT_TYPES, "int64", "bool")
            require(all(m.dim() and dtype_name(m.dtype) in wide for m in self._tensors), "a number that may not fit")
            require(type(meta) in _NUMBER_TYPES, "an operand that is no number")
            view, layout = allocate(_NUMBER_TYPES[type(meta)], ()), Layout(source, (), ())
            self._passes_numbers = True
        self._operands[view.buffer] = view, layout
        return view

    def _listed_size(self, source: fx.Node) -> int:
        meta = source.meta["val"]
        require(isinstance(meta, int | torch.SymInt) and _size(meta) in self._stand_ins, "a number that is no size")
        return self._stand_ins[_size(meta)]

    def _argument(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [self._listed_size(n) if isinstance(n, fx.Node) else n for n in given]
        return self._operand(given) if isinstance(given, fx.Node) else given

    def _whole_formula(self, loop: Loop, loops: dict[Buffer, Loop]) -> Expr:
        """With the rule's own temporaries worked out in place."""

        def rule(node: Expr) -> Expr:
            if node.op != "load" or (producer := loops.get(node.attr.buffer)) is None:
                return node
            mapping = domain.locate(node.attr, producer.out)
            require(mapping and not producer.reduced and not node.args, "several loops")
            return domain.remap_value(self._whole_formula(producer, loops), mapping)  # type: ignore[arg-type]

        return E.rewrite(loop.value, rule)

    def nest(self) -> Nest:
        b, op = self._b, self._op
        b.target = op.target
        b.meta = tree_map_only(
            torch.Tensor, lambda m: torch.empty(self._shape(m), dtype=m.dtype, device="meta"), op.meta["val"]
        )
        kwargs = {name: self._argument(given) for name, given in op.kwargs.items()}
        args = [self._argument(given) for given in op.args]
        try:
            results = RULES[str(op.target)](b, *args, **kwargs)
        except TypeError:
            require(not self._passes_numbers, "a number that varies, where the rule needs its value")
            raise
        result = results if self._number is None else results[self._number]
        require(result is not None, "a secondary result")
        loops = {step.out.buffer: step for step in b.steps if isinstance(step, Loop)}
        require(len(loops) == len(b.steps) and result.shape == self._shape(self._node.meta["val"]), "not a plain loop")
        require(result.buffer in loops, "a view of an operand")
        loop = loops[result.buffer]
        axes = [d for d, size in enumerate(loop.shape) if size > 1]
        require(all(loop.shape[d] in self._sizes for d in axes), "axes that are split or merged")
        shape = tuple(self._sizes[loop.shape[d]] for d in axes)
        reduced = tuple(n for n, d in enumerate(axes) if d in loop.reduced)
        require(reduced or not loop.reduced, "a reduction of single elements")
        length = product(*(shape[d] for d in reduced))
        counted = product(*(loop.shape[d] for d in loop.reduced))

        def strides(access: View, whole: View, layout: Layout) -> Sizes:
            require(access.offset == 0, "a part of an operand")
            real = dict(zip(zip(whole.shape, whole.strides, strict=True), layout.strides, strict=True))
            known = ((access.shape[d], access.strides[d]) in real for d in axes if access.strides[d])
            require(all(known), "an operand whose axes are split or merged")
            return tuple(real[access.shape[d], access.strides[d]] if access.strides[d] else 0 for d in axes)

        def rule(node: Expr) -> Expr:
            require(node.op not in ("index", "checked") and not (node.op == "load" and node.args), "a lookup")
            if node.op == "load":
                whole, layout = self._operands[node.attr.buffer]
                access = Access(layout.owner, strides(node.attr, whole, layout), layout.offset)
                return Expr("operand", node.dtype, (), access)
            if node.op == "div" and [arg.op for arg in node.args] == ["sum", "const"] and not isinstance(length, int):
                correction = counted - node.args[1].attr  # a mean, or a variance
                return node.args[0] / (E.apply("max", ROW_LENGTH - correction, 0) if correction else ROW_LENGTH)
            return node

        value = E.rewrite(self._whole_formula(loop, loops), rule)
        return Nest(shape, strides(loop.out, result, self._layouts[self._node]), value, reduced)


def nest_of(node: fx.Node, layouts: Layouts) -> Nest | None:
    op, number = operation_of(node)
    rule = RULES.get(str(op.target))
    if node not in layouts or not (rule in _RULES or _module(rule) in _MODULES) or rule in _CUTTING_AN_AXIS:
        return None
    if node.meta["val"].dtype == torch.float64 or (number is not None and sum(bool(u.users) for u in op.users) > 1):
        return None  # PyTorch's kernel gives several results in one pass
    try:
        first, second = (_Trial(node, layouts, start).nest() for start in _FIRST_STAND_INS)
    except Declined:
        return None
    except Exception as error:
        raise CompileError.about([origin_of(op)], "symbolic shapes", f"lowering failed with {error!r}") from error
    return first if first == second else None


def _module(rule: Any) -> str | None:
    return getattr(getattr(rule, "func", rule), "__module__", None)
