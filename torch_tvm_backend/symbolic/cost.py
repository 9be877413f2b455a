"""Whether a nest makes a kernel that is worth having."""

from __future__ import annotations

from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.target import Target
from .nest import Nest, simplified

_MAX_NODES = 200  # in one fused expression
_MAX_OPERANDS = 24  # their strides must fit among a CUDA kernel's parameters
_FUNCTION_COST = 16  # in additions
_SPARE_WORK = {"cpu": 32, "cuda": 100}  # for each element: about what a round trip through memory would cost
_SLOW_ON_CPU = E.LIBM - {"exp", "tanh"}  # PyTorch's vector versions are several times faster than ours


def can_run(nest: Nest, target: Target) -> bool:
    """Single numbers, reductions to one and reductions down columns are better left to PyTorch."""
    simple = simplified(nest)
    if simple is None or not simple.shape:
        return False
    if not target.is_gpu and any(node.op in _SLOW_ON_CPU for node in _along_rows(simple)):
        return False
    if not simple.reduced:
        return True
    along_rows = len(simple.reduced) == 1 and any(node.attr.strides[-1] == 1 for node in simple.operands())
    many_results = simple.out[-1] == 1 or (simple.out[-1] == 0 and len(simple.shape) > 1)
    return along_rows and many_results


def _along_rows(nest: Nest) -> set[Expr]:
    """The nodes that are worked out for each element, and not once for a reduction's row."""
    varying: set[Expr] = set()
    for node in E.walk(nest.value):
        if node.op == "operand":
            moves = not nest.reduced or any(node.attr.strides[d] != 0 for d in nest.reduced)
        else:
            moves = node.op not in E.REDUCTIONS and not varying.isdisjoint(node.args)
        if moves:
            varying.add(node)
    return varying


def _repeated_work(nest: Nest) -> int:
    """Each reduction is a sweep over the row, which works its operands out again."""
    varying = _along_rows(nest)
    roots = [nest.value, *(node.args[0] for node in E.walk(nest.value) if node.op in E.REDUCTIONS)]
    swept = [node for root in roots for node in E.walk(root, stop=lambda n: n not in varying) if node in varying]

    def cost(node: Expr) -> int:
        return _FUNCTION_COST if node.op in E.COSTLY else 1

    return sum(map(cost, swept)) - sum(map(cost, varying))


def is_worth_running_alone(nest: Nest, target: Target) -> bool:
    """On the CPU a single op has no launch to save, and PyTorch's math functions are faster."""
    return target.is_gpu or not any(node.op in E.LIBM for node in E.walk(nest.value))


def is_worth_fusing(fused: Nest, target: Target) -> bool:
    small = len(E.walk(fused.value)) <= _MAX_NODES and len(fused.operands()) <= _MAX_OPERANDS
    return small and _repeated_work(fused) <= _SPARE_WORK[target.kind] and can_run(fused, target)
