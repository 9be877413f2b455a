"""Expressions on the GPU: neighbouring elements of a tile share one access of up to 16 bytes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tvm import tirx

from ...ir import expr as E
from ...ir.domain import always_within
from ...ir.dtypes import FP8_TYPES
from ...ir.expr import Expr
from ...ir.size import Size, gcd, hint
from ...ir.view import ALIGNMENT, HALF_TYPES, View
from .code import GpuCode, Tir, convert, div, every, extern, lane, pack, type_of, vector_type, within
from .emitter import Emitter, Tile, constant, dot, storage_type

_FUNCTIONS = {"max": "max_or_nan", "min": "min_or_nan", "abs": "fabsf", "fast_exp": "__expf", "fast_div": "__fdividef"}
_FUNCTIONS |= {"rounded_add": "__fadd_rn", "rounded_sub": "__fsub_rn"}


def access_type(view: View, width: int) -> str:
    """The type in which `width` neighbouring elements travel."""
    size = width * view.itemsize
    if width == 1:
        return storage_type(view.dtype)
    return vector_type("int64", width) if view.itemsize == 8 else vector_type("uint32", size // 4)


def access_width(view: View, granule: int, offset: int, footprint: set[int]) -> int:
    """The most elements around `offset` that are aligned together and are all wanted."""
    width = gcd(ALIGNMENT // view.itemsize, granule)
    while width * view.itemsize >= 4 and width > 1:
        start = offset - offset % width
        if not isinstance(offset - start, Size) and all(start + n in footprint for n in range(width)):
            return width
        width //= 2
    return 1


def _is_float(value: Tir) -> bool:
    return type_of(value) == "float32"


class GpuEmitter(Emitter):
    """A tile's position must be a multiple of its shape: that is what proves an access aligned.

    A float that is stored as an 8-bit integer is rounded to the nearest and saturates, which is one instruction.
    """

    code: GpuCode
    wrapping_types = ("uint32", "uint64")

    def low_bits(self, value: Tir, dtype: str) -> Tir:
        """ptxas takes a 16-bit negation or absolute value of -32768 for 32768, so NVRTC must not narrow to those."""
        return tirx.Cast(dtype, extern("uint32", "opaque", value) if dtype in ("int8", "int16") else value)

    def float_function(self, op: str, *args: Tir) -> Tir:
        return extern("float32", _FUNCTIONS.get(op, f"{op}f"), *args)

    def checked(self, index: Tir, size: int) -> Tir:
        self.code.call("assert_index", within(index, size))
        return index

    def to_storage(self, value: Tir, dtype: str) -> Tir:
        if dtype in ("int8", "uint8") and _is_float(value):
            return convert(extern("uint32", f"saturate_to_{dtype}", *[value] * 4), dtype)
        if dtype in FP8_TYPES:
            return convert(extern("uint32", f"pair_{dtype}", value, value), "uint8")
        return extern("uint16", f"to_{dtype}", value) if dtype in HALF_TYPES else convert(value, storage_type(dtype))

    def from_storage(self, value: Tir, dtype: str) -> Tir:
        if dtype in FP8_TYPES:
            return self.from_storage(extern("uint32", f"halves_{dtype}", value), "float16")
        return extern("float32", f"low_{dtype}", value) if dtype in HALF_TYPES else convert(value, dtype)

    def warp_reduce(self, reduction: Expr, value: Tir, lanes: int) -> Tir:
        """Over each run of so many lanes, or the whole warp, by a butterfly. All of them get the result."""
        for distance in (n for n in (1, 2, 4, 8, 16) if n < lanes):
            value = self.combine(reduction, value, self.code.shuffle_xor(value, distance))
        return value

    def unpack(self, raw: Tir, view: View, width: int, number: int) -> Tir:
        """Element `number` of an access."""
        if width == 1:
            return self.from_storage(raw, view.dtype)
        if view.itemsize == 8:
            return lane(raw, number)
        word, part = divmod(number, 4 // view.itemsize)
        bits = lane(raw, word)
        if view.dtype in HALF_TYPES:
            return extern("float32", f"{('low', 'high')[part]}_{view.dtype}", bits)
        if view.dtype in FP8_TYPES:
            pair = bits >> constant(16, "uint32") if part > 1 else bits
            halves = self.bind(("halves", id(raw), number // 2), lambda: extern("uint32", f"halves_{view.dtype}", pair))
            return extern("float32", f"{('low', 'high')[part % 2]}_float16", halves)
        if view.dtype == "float32":
            return extern("float32", "__uint_as_float", bits)
        shifted = bits >> constant(part * view.itemsize * 8, "uint32") if part else bits
        return self.from_storage(convert(shifted, storage_type(view.dtype)), view.dtype)

    def pack(self, values: Sequence[Tir], view: View) -> Tir:
        """Neighbouring elements as one access."""
        if len(values) == 1:
            return self.to_storage(values[0], view.dtype)
        if view.itemsize == 8:
            return pack(values)
        count = 4 // view.itemsize
        return pack([self._word(values[start : start + count], view) for start in range(0, len(values), count)])

    def _word(self, values: Sequence[Tir], view: View) -> Tir:
        if view.dtype in HALF_TYPES:
            return extern("uint32", f"pair_{view.dtype}", *values)
        if view.dtype == "float32":
            return extern("uint32", "__float_as_uint", values[0])
        if view.dtype in FP8_TYPES:
            low, high = (extern("uint32", f"pair_{view.dtype}", *pair) for pair in (values[:2], values[2:]))
            return low | high << constant(16, "uint32")
        if view.dtype in ("int8", "uint8"):
            return extern("uint32", f"saturate_to_{view.dtype}" if _is_float(values[0]) else "pack_bytes", *values)
        bits = view.itemsize * 8
        word = convert(convert(values[0], f"uint{bits}"), "uint32")
        for part, value in enumerate(values[1:], 1):
            word = word | convert(convert(value, f"uint{bits}"), "uint32") << constant(part * bits, "uint32")
        return word

    def _layout(self, view: View, tile: Tile) -> tuple[Tir, int, list[int]]:
        """The variable part of the address, a number that divides it, and each point's constant part."""
        rank = len(tile.shape)
        base, fixed = self.affine(view.strides[:rank], tile, self.code.index_type)
        moving = (
            t * n for p, t, n in zip(tile.position, view.strides, tile.shape, strict=False) if not isinstance(p, int)
        )
        granule = gcd(ALIGNMENT, *moving, *view.strides[rank:])
        return base, granule, [view.offset + fixed + dot(view.strides, delta) for delta in tile.deltas]

    def _accesses(self, node: Expr, tile: Tile, indices: list[list[Tir]]) -> list[tuple[Tir, int, int]]:
        """For each point: the access that holds its element, the access's width and the element's place in it."""
        view = node.attr
        base, granule, offsets = self._layout(view, tile)
        chosen = [tuple(values[point] for values in indices) for point in range(len(offsets))]
        footprints: dict[tuple[int, ...], set[int]] = {}
        for offset, at in zip(offsets, chosen, strict=True):
            footprints.setdefault(tuple(map(id, at)), set()).add(offset)
        result = []
        for offset, at in zip(offsets, chosen, strict=True):
            identities = tuple(map(id, at))
            width = access_width(view, granule, offset, footprints[identities])
            if width == 1 < len(footprints[identities]) and not at and isinstance(offset, int):
                # Every other element, say: a vector that another load has fetched may hold it.
                keys = {n: ("load", view.buffer, id(base), offset - offset % n, n, (), ()) for n in (8, 4, 2)}
                width = next((n for n, key in keys.items() if self.code.knows(key)), 1)
            start = offset - offset % width
            gathers = (node.args[0], view.shape[len(tile.shape) :], view.strides[len(tile.shape) :]) if at else ()
            key = ("load", view.buffer, id(base), start, width, identities, gathers)
            result.append((self.bind(key, partial(self._read, node, base, start, width, at)), width, offset - start))
        return result

    def _read(self, node: Expr, base: Tir, start: int, width: int, indices: Sequence[Tir]) -> Tir:
        view = node.attr
        rank = view.rank - len(indices)
        position, conditions = div(base, width) + start // width, []
        gathered = zip(node.args[1:], indices, view.shape[rank:], view.strides[rank:], strict=True)
        for expr, index, size, stride in gathered:
            position = position + convert(index, self.code.index_type) * (stride // width)
            conditions.append(always_within(expr, view.shape[:rank], size) or within(index, size))
        value = self.code.memory[view.buffer].load(access_type(view, width), position)
        inside = every(*conditions)
        if inside is True:
            return value
        fill = constant(node.args[0].attr, node.dtype)
        return tirx.if_then_else(inside, value, self.pack([fill] * width, view))

    def load(self, node: Expr, tile: Tile, indices: list[list[Tir]]) -> list[Tir]:
        return [
            self.bind(("element", id(raw), number), partial(self.unpack, raw, node.attr, width, number))
            for raw, width, number in self._accesses(node, tile, indices)
        ]

    def start_loads(self, root: Expr, tile: Tile) -> None:
        """Issue the expression's loads now, so that their latency passes before `values` needs them. Those whose
        indices come from memory have to wait."""
        for node in E.loads(root):
            if len(E.loads(node)) == 1:
                self.start_load(node, tile)

    def start_load(self, node: Expr, tile: Tile) -> None:
        """The same for one load, which may have indices."""
        self._accesses(node, tile, [self.values(index, tile) for index in node.args[1:]])

    def address(self, view: View, tile: Tile) -> Tir:
        base, _, offsets = self._layout(view, tile)
        return self.code.memory[view.buffer].address(storage_type(view.dtype), base + offsets[0])

    def store_shifted(self, view: View, tile: Tile, values: list[Tir], shift: Tir, combine: str | None) -> None:
        base, granule, offsets = self._layout(view, tile)
        base, memory = base + shift, self.code.memory[view.buffer]
        points = [(offset, value) for offset, value in zip(offsets, values, strict=True) if value is not None]
        pending = dict(points)
        footprint = set(pending)
        widths = {offset: access_width(view, granule, offset, footprint) for offset in footprint}
        # Only sums of float32 have atomics for vectors, and points that share an element each need their own.
        in_fours = (combine, view.dtype, len(pending)) == ("add", "float32", len(points)) and {*widths.values()} == {4}
        if combine and not in_fours:
            for offset, value in points:
                address = memory.address(storage_type(view.dtype), base + offset)
                self.code.call(f"atomic_{combine}_{view.dtype}", address, value)
            return
        for offset in sorted(footprint, key=hint):
            if offset in pending:
                width = widths[offset]
                run = [pending.pop(offset + n) for n in range(width)]
                if combine:
                    self.code.call("atomic_add_four", memory.address("float32", base + offset), *run)
                else:
                    memory.store(access_type(view, width), div(base, width) + offset // width, self.pack(run, view))
