"""Convolutions and matmuls in the one form that the tensor-core templates run: an implicit matrix product."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...ir import domain
from ...ir import expr as E
from ...ir.dtypes import FP8_TYPES, MMAS, Mma
from ...ir.instances import sizes_in
from ...ir.size import Size, SizeDependent, highest, lowest
from ...ir.steps import Loop, Step, copy
from ...ir.target import Target
from ...ir.view import ALIGNMENT, HALF_TYPES, Opaque, Role, Shape, View, allocate, ceil_div, put, round_up
from ...ops.contraction import Contraction, Conv, Matmul
from ...ops.group.rotary import Section


@dataclass(frozen=True, eq=False)
class Gemm(Step):
    """Rows are output pixels, columns are output channels, and the sum runs over taps and input channels."""

    x: View  # (group, image, y, x, channel)
    weight: View  # (group, column, tap y, tap x, channel)
    gate: View | None = field(default=None, kw_only=True)  # a second weight, for the epilogue's `sums_of(1)`
    epilogue: Loop  # (group, image, y, x, column axes...)
    tf32: bool
    stride: Shape = (1, 1)
    padding: Shape = (0, 0)
    dilation: Shape = (1, 1)
    offsets: View | None = None  # (image, offset group, tap, y or x, output y, output x)
    mask: View | None = None  # (image, offset group, tap, output y, output x)
    sections: tuple[Section, ...] = ()  # if any, they take the epilogue's results, and store their own
    extra_outputs: tuple[Loop, ...] = ()  # further epilogues of the same sums
    tails: tuple[View, ...] = ()  # for 3xTF32, what TF32 drops of x and of the weight
    statistics: View | None = None  # (image, part, term, channel): sums over the results, for a norm
    pooling: Loop | None = None  # over (image, y, x, channel); it reads windows of the results
    pooled_only: bool = False  # nothing else reads the results, whose buffer stays unwritten

    def outputs(self) -> list[View | Opaque]:
        stores = filter(None, (*(self.sections or self.epilogues), self.pooling))
        return [*(out for store in stores for out in store.outputs()), *filter(None, [self.statistics])]

    @property
    def weights(self) -> tuple[View, ...]:
        return (self.weight, self.gate) if self.gate else (self.weight,)

    @property
    def epilogues(self) -> tuple[Loop, ...]:
        return self.epilogue, *self.extra_outputs

    @property
    def column_unit(self) -> int:
        """A warp's accumulators must have a multiple of so many columns: of each weight alike, and whole heads."""
        return self.sections[0].head_width if self.sections else 16 * len(self.weights)

    @property
    def is_pointwise(self) -> bool:
        is_plain = self.taps == self.stride == (1, 1) and not any(self.padding) and not self.offsets
        return is_plain and self.pixels == self.x.shape[1:4]

    @property
    def is_matrix_product(self) -> bool:
        """Whether its only axes are x and the column, and it stores them in place."""
        is_flat = self.x.shape[:3] == (1, 1, 1) and self.epilogue.out.rank == 5
        return is_flat and self.is_pointwise and not self.epilogue.place

    def input_pixel(self, output: Sequence[Any], tap: Sequence[Any]) -> list[Any]:
        """The (y, x) that a tap reads for an output's (y, x)."""
        axes = zip(output, self.stride, self.padding, tap, self.dilation, strict=True)
        return [at * stride - pad + number * gap for at, stride, pad, number, gap in axes]

    @property
    def mma(self) -> Mma:
        return MMAS[self.x.dtype, self.weight.dtype]

    @property
    def groups(self) -> int:
        return self.x.shape[0]

    @property
    def pixels(self) -> tuple[int, ...]:
        return self.epilogue.shape[1:4]

    @property
    def columns(self) -> int:
        return self.weight.shape[1]

    @property
    def taps(self) -> tuple[int, ...]:
        return self.weight.shape[2:4]

    @property
    def channel_bytes(self) -> int:
        return self.x.shape[4] * self.x.itemsize


def has_tensor_cores(dtype: str, target: Target) -> bool:
    return (dtype, dtype) in MMAS and target.has(MMAS[dtype, dtype].feature)


def has_mma_sync(step: Contraction, target: Target) -> bool:
    mma = MMAS.get((step.x.dtype, step.weight.dtype))
    return mma is not None and target.has(mma.feature)


def may_round(step: Contraction) -> bool:
    """Whether one tensor-core product for each pair of operands is as accurate as PyTorch promises."""
    return step.x.dtype in HALF_TYPES or step.tf32


def suits_wgmma(step: Contraction) -> bool:
    """Hopper sums float8 products in about 14 bits, which the caller must have allowed."""
    if (step.x.dtype, step.weight.dtype) not in MMAS:
        return False
    return step.fast_sums if step.x.dtype in FP8_TYPES else step.is_quantized or may_round(step)


def check_sizes(filters: object, *tensors: View) -> None:
    """The templates need filters whose sizes are fixed, and TMA needs tensors that are never empty."""
    if sizes_in(filters) or any(isinstance(n, Size) and lowest(n) < 1 for view in tensors for n in view.shape):
        raise SizeDependent("the size of a filter, or whether a tensor is empty")


def check_conv_sizes(conv: Conv) -> None:
    check_sizes((conv.weight.shape, conv.stride, conv.padding, conv.dilation, conv.groups), conv.x, conv.epilogue.out)


def scratch_for(source: View, shape: Shape, order: Sequence[int] | None = None, dtype: str = "") -> View:
    """For a rearranged form of `source`. A whole weight's is a weight too, which `freeze` prepares once."""
    out = allocate(dtype or source.dtype, shape, order)
    out.buffer.role = Role.WEIGHT if source.buffer.static and not sizes_in(source) else Role.TEMPORARY
    return out


def copied(source: View, steps: list[Step], order: Sequence[int] | None = None, shape: Shape = ()) -> View:
    """A dense copy in that memory order. A `shape` with a longer last axis pads it with zeros."""
    out, last = scratch_for(source, shape or source.shape, order), source.rank - 1
    padded = {last: E.position(last, source.rank)}
    steps.append(copy(source, out) if source.shape == out.shape else Loop(out, E.gather(source, out.shape, padded)))
    return out


def copied_as(source: View, shape: Shape, steps: list[Step]) -> View:
    """A dense copy, with other leading axes. Its last axis is padded with zeros to that of `shape`."""
    reshaped = copied(source, steps, shape=put(source.shape, source.rank - 1, shape[-1])).reshape(shape)
    assert reshaped is not None
    return reshaped


def aligned(view: View, steps: list[Step], order: Sequence[int] | None = None) -> View:
    channels = round_up(view.shape[-1], ALIGNMENT // view.itemsize)
    if channels == view.shape[-1] and view.rows_are_aligned() and view.distinct == view.numel:
        return view
    return copied(view, steps, order, put(view.shape, view.rank - 1, channels))


def flattened(gemm: Gemm) -> Gemm:
    """A pointwise product has no use for image geometry, and one long row of pixels wastes no part of a tile."""
    if not gemm.is_pointwise:
        return gemm
    lead = (gemm.groups, 1, 1, math.prod(gemm.pixels))
    x = gemm.x.reshape((*lead, gemm.x.shape[4]))
    epilogue = domain.reshape(gemm.epilogue, lead + gemm.epilogue.shape[4:])
    return replace(gemm, x=x, epilogue=epilogue) if x and epilogue else gemm


def from_matmul(matmul: Matmul) -> Gemm:
    check_sizes((), matmul.x, matmul.weight)
    batch, rows, columns = matmul.epilogue.shape
    epilogue = domain.reshape(matmul.epilogue, (batch, 1, 1, rows, columns))
    assert epilogue is not None
    weight = matmul.weight.permute(0, 2, 1).unsqueeze(2).unsqueeze(2)
    return Gemm(matmul.x.unsqueeze(1).unsqueeze(1), weight, epilogue, matmul.tf32)


def from_conv(conv: Conv) -> Gemm:
    """The conv on its operands as they lie. The taps of a transposed one are not yet rearranged."""
    check_conv_sizes(conv)
    groups = conv.groups
    x = conv.x.split(1, groups, conv.x.shape[1] // groups).permute(1, 0, 3, 4, 2)
    weight = conv.weight.split(0, groups, conv.weight.shape[0] // groups)
    weight = weight.permute(0, 2, 3, 4, 1) if conv.transposed else weight.permute(0, 1, 3, 4, 2)
    epilogue = domain.permute(domain.split(conv.epilogue, 1, groups, weight.shape[1]), 1, 0, 3, 4, 2)
    taps = math.prod(weight.shape[2:4])
    offsets = conv.offsets and conv.offsets.split(1, conv.offsets.shape[1] // (2 * taps), taps, 2)
    mask = conv.mask and conv.mask.split(1, conv.mask.shape[1] // taps, taps)
    return Gemm(x, weight, epilogue, conv.tf32, conv.stride, conv.padding, conv.dilation, offsets, mask)


def owns_blocks(conv: Conv) -> bool:
    """Whether each input pixel of a transposed conv owns a block of the output."""
    blocks = tuple(map(operator.mul, conv.x.shape[2:], conv.stride))
    is_plain = conv.weight.shape[2:] == conv.stride and not any(conv.padding) and max(conv.dilation) == 1
    return is_plain and conv.epilogue.shape[2:] == blocks


def taps_as_columns(x: View, weight: View, epilogue: Loop, steps: list[Step]) -> tuple[View, Loop]:
    """Where `owns_blocks` holds, the taps are simply more columns. `weight` is (group, taps..., column, channel)."""
    taps = weight.shape[1:-2]
    first, columns = 4 - len(taps), math.prod(weight.shape[1:-1])
    if math.prod(taps) > 1:
        for axis in reversed(range(first, 4)):
            epilogue = domain.split(epilogue, axis, x.shape[axis], taps[axis - first])
        axes = range(epilogue.out.rank)
        epilogue = domain.permute(epilogue, *axes[:first], *axes[first:-1:2], *axes[first + 1 :: 2], axes[-1])
    return copied_as(weight, (weight.shape[0], columns, 1, 1, x.shape[4]), steps), epilogue


def has_phases(conv: Conv) -> bool:
    """Whether a transposed conv's taps reach every output, with no gaps between them."""
    return max(conv.dilation) == 1 and all(map(operator.ge, conv.weight.shape[2:], conv.stride))


def phases_of(conv: Conv, weight: View, epilogue: Loop) -> Iterator[tuple[View, Loop, Shape]]:
    """Outputs of a transposed conv that agree modulo the stride share their taps, and form a conv that steps back.

    Gives each one's weight, epilogue and padding. In both, the spatial axes end with the fourth.
    """
    first = 4 - len(conv.stride)
    for phase in itertools.product(*map(range, map(min, conv.stride, epilogue.shape[first:4]))):
        taps, part, padding = weight, epilogue, []
        for axis, (start, stride, pad) in enumerate(zip(phase, conv.stride, conv.padding, strict=True), first):
            lead, first_tap = divmod(start + pad, stride)
            taps = taps.narrow(axis, first_tap, len(range(first_tap, weight.shape[axis], stride)), stride)
            part = domain.narrow(part, axis, start, ceil_div(part.shape[axis] - start, stride), stride)
            padding.append(-lead)
        yield taps, part, tuple(padding)


def is_thin(step: Contraction) -> bool:
    """Whether it is a conv of too few input channels to fill a vector."""
    return isinstance(step, Conv) and highest(step.x.shape[1]) <= 4 and step.offsets is None


def _patches(gemm: Gemm, steps: list[Step]) -> Gemm | None:
    """Windows that tile the image, as in a patch embedding, become the rows of a matrix by a mere permutation."""
    (taps_y, taps_x), (_, height, width) = gemm.taps, gemm.pixels
    if gemm.taps != gemm.stride or any(gemm.padding) or gemm.dilation != (1, 1) or gemm.groups > 1:
        return None
    used = gemm.x.narrow(2, 0, height * taps_y).narrow(3, 0, width * taps_x)
    windows = used.split(3, width, taps_x).split(2, height, taps_y).permute(0, 1, 2, 4, 6, 3, 5)
    filters = gemm.weight.permute(0, 1, 4, 2, 3).unsqueeze(2).unsqueeze(2)

    def as_rows(view: View) -> View:
        shape = (*view.shape[:4], math.prod(view.shape[4:]))
        rows = view.reshape(shape) or copied(view, steps).reshape(shape)
        assert rows is not None
        return rows

    return Gemm(as_rows(windows), as_rows(filters), gemm.epilogue, gemm.tf32)


def _has_gemm_form(conv: Conv, gemm: Gemm) -> bool:
    if conv.groups > 1 and gemm.channel_bytes % ALIGNMENT:
        return False
    return not conv.transposed or has_phases(conv)


def as_gemms(step: Contraction, steps: list[Step], *, by_phase: bool = False) -> list[Gemm]:
    """Products whose operands have aligned, contiguous channels. The copies that make them so are added to `steps`.

    There are none for a step that has no such form. Only a deformable conv can have less than a vector of channels.
    `by_phase` keeps a transposed conv to one axis of columns.
    """
    if isinstance(step, Matmul):
        gemm = from_matmul(step)
        return [flattened(replace(gemm, x=aligned(gemm.x, steps), weight=aligned(gemm.weight, steps)))]
    assert isinstance(step, Conv)
    if step.is_3d or not _has_gemm_form(step, gemm := from_conv(step)):
        return []
    if step.offsets and gemm.channel_bytes < ALIGNMENT:
        return [gemm]  # so few channels are read one by one, which costs less than launching copies
    if is_thin(step) and not step.transposed:
        if (patches := _patches(gemm, steps)) is None:
            return []
        gemm = patches
    gemm = replace(gemm, x=aligned(gemm.x, steps, (1, 2, 3, 0, 4)))
    if not step.transposed:
        return [flattened(replace(gemm, weight=aligned(gemm.weight, steps)))]
    if by_phase or not owns_blocks(step):
        phases = phases_of(step, aligned(gemm.weight, steps), gemm.epilogue)
        return [flattened(Gemm(gemm.x, weight, part, gemm.tf32, (1, 1), pad, (-1, -1))) for weight, part, pad in phases]
    weight, epilogue = taps_as_columns(gemm.x, gemm.weight.permute(0, 2, 3, 1, 4), gemm.epilogue, steps)
    return [flattened(Gemm(gemm.x, weight, epilogue, gemm.tf32))]
