"""The Hopper attention kernel with both products in float8.

The scales of a query and of its head's keys join the factor before the exponential, and that of the values comes last.
"""

from __future__ import annotations

from tvm import tirx

from ...ir.float8 import FLOAT8, SMALLEST_SCALE
from ...ir.steps import Step
from ...ir.target import Feature, Target
from ...ir.view import View
from ...ops.float8_attention import Float8Attention
from ..codegen.code import GpuCode, Tir, div, extern
from ..codegen.emitter import constant
from ..cuda.warp_specialized import Consumer
from ..cuda.wgmma import fence_operand, wgmma_group
from ..family import Config, Family, launches
from .hopper_attention import AttentionMainLoop, QueryTile, attention_kernel
from .masking import MaskedAttention
from .softmax import LOG2_E, Softmax, row_registers

_HEADROOM = 8  # probabilities go up to 2^8, so that small ones stay within float8's range


class _MainLoop(AttentionMainLoop):
    """In float8, wgmma keeps only about 14 bits of its sums, which would drop the later terms of a long row. So each
    tile's product with the values starts from zero, and is added to the sums by the multiplication that rescales them.
    """

    step: Float8Attention

    def _scale(self, scales: View, *place: Tir) -> Tir:
        return self.code.let(self.code.memory[scales.buffer].load("float32", self.code.position(scales, place)))

    def _key_head(self, work: QueryTile) -> tuple[Tir, Tir]:
        return work.corner[0], div(work.corner[1], self.op.query.shape[1] // self.op.key.shape[1])

    def start_softmax(self, work: QueryTile, first_row: Tir) -> Softmax:
        code, softmax = self.code, super().start_softmax(work, first_row)
        shared = self._scale(self.step.key_scales, *self._key_head(work)) * constant(self.op.scale * LOG2_E, "float32")
        rows = (self._scale(self.step.query_scales, *work.corner[:2], work.visible.query(row)) for row in softmax.rows)
        least = constant(SMALLEST_SCALE, "float32")  # a factor of 0 would turn a hidden score into NaN
        softmax.factors = [code.let(extern("float32", "max_or_nan", row * shared, least)) for row in rows]
        softmax.headroom = _HEADROOM
        self._softmax, self._product = softmax, code.registers("float32", self.tiling.width // 2)
        return softmax

    def round_probabilities(self, scores: Tir, probs: Tir) -> None:
        """A word has a row's two scores in each of two blocks of 8 keys."""
        for n in range(self.tiling.keys // 8):
            first = n // 2 * 8 + n % 2 * 2
            self.code.store(probs, n, extern("uint32", "four_e4m3", *(scores[first + at] for at in (0, 1, 4, 5))))

    def start_sums(self, step: Tir, probs: Tir, sums: Tir) -> None:
        code, into = self.code, tirx.address_of(self._product[0])
        self._rescales = self._softmax.rescales()  # the next tile's softmax may run before this product ends
        values = self.values.descriptors(step, [(0, key) for key in range(0, self.tiling.keys, 32)])
        fence_operand(code, probs)
        with wgmma_group(code):
            for depth, operand in enumerate(values):
                form = "register" if depth else "starting_register"
                code.call(
                    f"{form}_wgmma_{FLOAT8}_{self.tiling.width}", into, tirx.address_of(probs[depth * 4]), operand
                )

    def finish_sums(self, step: Tir, sums: Tir) -> None:
        super().finish_sums(step, self._product)
        for half, rescale in enumerate(self._rescales):
            for n in row_registers(half, self.tiling.width):
                self.code.store(sums, n, sums[n] * rescale + self._product[n])

    def rescale(self, softmax: Softmax, sums: Tir) -> None:
        """That waits for `finish_sums`."""

    def run(self, work: QueryTile, consumer: Consumer) -> Tir:
        sums, scale = super().run(work, consumer), self._scale(self.step.value_scales, *self._key_head(work))
        for n in range(self.tiling.width // 2):
            self.code.store(sums, n, sums[n] * scale)
        return sums


def generate(step: Float8Attention, config: Config, target: Target) -> GpuCode:
    return attention_kernel(step, MaskedAttention(step.attention, None), config, target, _MainLoop)


def configs(step: Step, target: Target) -> list[Config]:
    if not target.has(Feature.WGMMA) or not isinstance(step, Float8Attention):
        return []
    # 128 keys are one swizzled row of the transposed values. More keys or more warpgroups would spill registers.
    tilings = [{"groups": 2, "keys": 128, "overlap": overlap} for overlap in (True, False)]
    return tilings if step.attention.out.rows_are_aligned() else []


FAMILY = Family("float8_attention", configs, launches("float8_attention", generate, lambda step, _: [step]), quick=2)
