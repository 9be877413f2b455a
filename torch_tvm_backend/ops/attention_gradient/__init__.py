"""The backward pass of attention, which works out the probabilities anew from each query's log-sum-exp.

P = exp(scores - log_sums)      dP = dO V'      delta = sum(O dO) - d log_sums      dS = P (dP - delta)
dV = P' dO                      dK = (dS slope)' Q scale                            dQ = (dS slope) K scale

Dropout's factors multiply dP, and the P in dV.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import hint
from ...ir.steps import Loop, Node, Step
from ...ir.view import Opaque, View
from ..attention import Attention
from ..attention.blocks import Blocks


@dataclass(frozen=True, eq=False)
class BiasGradient(Node):
    """For the mask, or a tensor that the score reads: out[place] sums dS times `factor` over the scores of a place."""

    out: View  # flat, in float32
    place: Expr
    factor: Expr  # of ACCUMULATOR, the scaled product


@dataclass(frozen=True, eq=False)
class AttentionGradient(Step):
    """The gradients of heads that share their keys are summed. One that nothing needs is None."""

    forward: Attention  # whose `out` and `log_sums` it reads
    grad_out: View
    grad_query: View | None
    grad_key: View | None
    grad_value: View | None
    grad_log_sums: View | None = None
    slope: Expr | None = None  # the derivative of the forward pass's `score`, unless that is 1
    transposed_blocks: Blocks | None = None  # the same blocks, listed for each block of keys
    biases: tuple[BiasGradient, ...] = ()
    deterministic: bool = False  # whether each sum must be taken in a fixed order

    @property
    def gradients(self) -> dict[str, View]:
        named = {"query": self.grad_query, "key": self.grad_key, "value": self.grad_value}
        return {name: view for name, view in named.items() if view}

    def outputs(self) -> list[View | Opaque]:
        return [*self.gradients.values(), *(bias.out for bias in self.biases)]

    def inner_loops(self) -> Sequence[Loop]:
        values = [self.slope, *(value for bias in self.biases for value in (bias.place, bias.factor))]
        domain = View(self.grad_out.buffer, self.forward.scores, (0,) * 4)
        return [*self.forward.inner_loops(), *(Loop(domain, value) for value in values if value)]

    @property
    def log_sums(self) -> View:
        assert self.forward.log_sums is not None
        return self.forward.log_sums

    def of_products(self, value: Expr, products: Expr) -> Expr:
        """An expression of the scaled product, such as the slope, as one of the unscaled."""
        return E.substitute(value, {E.ACCUMULATOR: products * self.forward.scale})

    @property
    def flops(self) -> int:
        width, value_width = hint(self.forward.key.shape[3]), hint(self.forward.value.shape[3])
        return self.forward.flops * (3 * width + 2 * value_width) // (width + value_width)

    def summary(self) -> str:
        return f"gradient of {self.forward.summary()}"
