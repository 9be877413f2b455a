"""Non-maximum suppression on the GPU.

One kernel sets a bit for each pair of boxes that overlap. A single block then settles the boxes 32 at a time: a warp
for each box looks for an earlier one that is kept, and one thread settles the 32 among themselves.
"""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from ...ir import expr as E
from ...ir.size import highest
from ...ir.steps import Launch, Step
from ...ir.target import Target
from ...ir.view import Opaque, View, allocate, ceil_div
from ...ops.detection import Suppression
from ..codegen.code import GpuCode, Tir, convert, div, equal, extern, mod, select
from ..codegen.emitter import Tile, constant
from ..codegen.gpu_emitter import GpuEmitter
from ..family import Config, Family

_WORD = 32  # boxes
_BLOCK = 128


@dataclass(frozen=True, eq=False)
class Overlaps(Step):
    boxes: View
    bits: View  # (box, word of earlier boxes); the words after a box's own are not written
    threshold: float

    def outputs(self) -> list[View | Opaque]:
        return [self.bits]


@dataclass(frozen=True, eq=False)
class Selection(Step):
    bits: View
    kept: View

    def outputs(self) -> list[View | Opaque]:
        return [self.kept]


def _overlap(code: GpuCode, earlier: list[Tir], later: list[Tir], threshold: float) -> Tir:
    """Rounded step by step as torchvision's CUDA kernel is, so that an IoU at the threshold falls the same way."""

    def call(name: str, *args: Tir) -> Tir:
        return code.let(extern("float32", name, *args))

    def sides(box: list[Tir]) -> list[Tir]:
        return [call("__fsub_rn", box[2 + axis], box[axis]) for axis in range(2)]

    shared = [call("fmaxf" if n < 2 else "fminf", a, b) for n, (a, b) in enumerate(zip(earlier, later, strict=True))]
    intersection = code.let(tirx.Mul(*(call("fmaxf", side, constant(0, "float32")) for side in sides(shared))))
    union = call("__fsub_rn", call("fmaf", *sides(later), tirx.Mul(*sides(earlier))), intersection)
    return tirx.LT(constant(threshold, "float32"), tirx.Div(intersection, union))


def generate_overlaps(step: Overlaps, config: Config, target: Target) -> GpuCode:
    count, words = step.bits.shape
    code = GpuCode(step, ceil_div(count, _BLOCK) * words, _BLOCK)
    emitter, (group, word) = GpuEmitter(code), code.unravel(code.block, (ceil_div(count, _BLOCK), words))
    box = code.let(group * _BLOCK + code.thread, "box")

    def corners(number: Tir) -> list[Tir]:
        return emitter.values(E.load(step.boxes), Tile([code.let(number), 0], (1, 4)))

    code.grid_dependency_sync()
    with code.when(tirx.And(box < count, box >= word * _WORD)):
        mine, bits = corners(box), code.filled(1, 0, "int32")
        with code.loop(code.let(tirx.min(box - word * _WORD, _WORD))) as bit:
            overlaps = _overlap(code, corners(word * _WORD + bit), mine, step.threshold)
            code.store(bits, 0, bits[0] | convert(overlaps, "int32") << bit)
        emitter.write(step.bits, bits[0], box, word)
    return code


def generate_selection(step: Selection, config: Config, target: Target) -> GpuCode:
    (count, words), code = step.bits.shape, GpuCode(step, 1, _WORD * 32)
    kept, overlapping = (code.reserve_shared(4 * size) // 4 for size in (highest(words), _WORD))
    warp, lane, emitter = code.let(code.warp, "warp"), code.let(code.lane), GpuEmitter(code)
    code.grid_dependency_sync()
    with code.loop(words) as turn:
        box, hit = code.let(tirx.min(turn * _WORD + warp, count - 1)), code.filled(1, 0, "int32")
        among_these = emitter.read(step.bits, box, turn)
        with code.loop(code.let(div(turn + 31 - lane, 32))) as stride:
            word = code.let(stride * 32 + lane)
            code.store(hit, 0, hit[0] | emitter.read(step.bits, box, word) & code.shared.load("int32", kept + word))
        for distance in (16, 8, 4, 2, 1):
            code.store(hit, 0, hit[0] | code.shuffle_xor(hit[0], distance))
        with code.when(equal(lane, 0)):  # a box that is already dropped overlaps all, itself too, and so cannot stay
            code.shared.store("int32", overlapping + warp, select(equal(hit[0], 0), among_these, -1))
        code.call("sync_block")
        with code.when(equal(code.thread, 0)):
            survivors = convert(-1, "int32")
            for bit in range(_WORD):  # those not yet settled count as kept, which only a dropped box overlaps
                stays = equal(code.shared.load("int32", overlapping + bit) & survivors, 0)
                survivors = code.let(select(stays, survivors, survivors ^ E.const(1 << bit, "int32").attr))
            code.shared.store("int32", kept + turn, survivors)
        code.call("sync_block")
    with code.strided(count, code.thread, code.threads) as box:
        flag = code.shared.load("int32", kept + div(box, _WORD)) >> mod(box, _WORD) & 1
        emitter.write(step.kept, flag, box)
    return code


def configs(step: Step, target: Target) -> list[Config]:
    return [{}] if isinstance(step, Suppression) and target.is_gpu else []


def expand(step: Suppression, config: Config, target: Target) -> list[Step]:
    count = step.boxes.shape[0]
    bits = allocate("int32", (count, ceil_div(count, _WORD)))
    return [
        Launch("nms_overlaps", generate_overlaps, Overlaps(step.boxes, bits, step.threshold), config),
        Launch("nms_sweep", generate_selection, Selection(bits, step.kept), config),
    ]


FAMILY = Family("nms", configs, expand, quick=1)
