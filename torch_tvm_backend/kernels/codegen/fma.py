"""The one rule about floating-point contraction: when a product may enter an addition unrounded, as an FMA.

Eager rounds every product, and programs count on it: `a * a - b * b` is 0 for equal inputs, and so is
`x * scale - peak` at the peak. So a product goes unrounded only in arithmetic that eager has no fixed rounding for:

- a term of a sum: of a reduction, a conv or a matmul;
- a conv's or matmul's sum times a scale, plus a shift that is made of weights alone;
- our own polynomial approximations.

Every other addition takes its operands as they are rounded, and LLVM and NVRTC get no say in it. The rule never looks
at what else uses a value, so an expression gives the same bits wherever a kernel works it out.

Fused 16-bit values stay in float32, and by this stage nothing tells them from float32 ones. So it is the lowering of
`sub` and `add` that rounds a 16-bit product which another tensor may cancel.
"""

from __future__ import annotations

from ...ir import expr as E
from ...ir.expr import Expr

_NEVER_A_PRODUCT = E.REDUCTIONS | {"const", "load", "accumulator", "add", "sub", "add_product"}


def add_product(product: Expr, addend: E.Operand) -> Expr:
    """An FMA, for the sums and polynomials that a kernel spells out itself."""
    assert product.op == "mul"
    return E.apply("add_product", product, addend)


def _is_made_of_weights(value: Expr) -> bool:
    leaves = [node for node in E.walk(value) if node.op == "load" or (node.op != "const" and not node.args)]
    return bool(leaves) and all(node.op == "load" and node.attr.buffer.static for node in leaves)


def fma_operands(node: Expr) -> tuple[Expr, Expr, Expr] | None:
    """The two factors and the addend, if the node is an addition that may take its product unrounded."""
    if node.op == "add_product":
        return node.args[0].args[0], node.args[0].args[1], node.args[1]
    if node.op == "add":
        for product, shift in (node.args, node.args[::-1]):
            if (
                product.op == "mul"
                and any(n.op == "accumulator" for n in E.walk(product))
                and _is_made_of_weights(shift)
            ):
                return product.args[0], product.args[1], shift
    return None


def is_rounded_addition(node: Expr) -> bool:
    return node.op in ("add", "sub") and node.dtype == "float32" and fma_operands(node) is None


def may_end_in_a_product(node: Expr) -> bool:
    """Compilers look through negations and selections, and into the math functions that they inline."""
    return node.op not in _NEVER_A_PRODUCT
