"""Dropout on the GPU, with the very mask that eager would draw.

A pass that ran in PyTorch and its recomputation in our kernels, or the other way round, thus agree. The generator is
read and advanced by one call for each run of dropouts, and all else is loops, which a CUDA graph can hold.
"""

from __future__ import annotations

import bisect
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.philox import halves, philox, unsigned
from ..ir.size import Size, highest, lowest
from ..ir.steps import Call, Loop, Step, is_pure
from ..ir.view import FLOAT_TYPES, Role, Shape, View, allocate, allocate_strided, ceil_div, extent, round_up
from .builder import Builder
from .registry import lowers, require
from .sizes import size_of, strides_of

_BLOCK, _WORDS = 256, 4  # threads in one of eager's blocks, and random words from one counter
_SAMPLES = 64
_WIDEST_VECTOR = 32  # bytes, in any of PyTorch's kernels
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "mul": np.multiply, "div": np.floor_divide, "rem": np.remainder, "eq": np.equal, "lt": np.less},
    **{"and": np.bitwise_and, "xor": np.bitwise_xor, "shift_right": np.right_shift},
    "where": np.where,
    "cast": np.asarray,
}
_lock = threading.Lock()


@dataclass(frozen=True)
class Pattern:
    """The grid-stride loop of eager's kernel: in each iteration a thread takes a vector of `run` elements."""

    threads: int
    run: int
    advance: int  # what the op adds to the generator's offset


def draw(device: str, advance: int) -> torch.Tensor:
    """The generator's seed and offset, on the device. The offset is then advanced."""
    generator = torch.cuda.default_generators[torch.device(device).index]
    if torch.cuda.is_current_stream_capturing():  # its state is then out of reach, but each replay must differ
        return torch.randint(2**62, (2,), device=device)
    with _lock:
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + advance)
    state = torch.full((2,), E.const(seed, "int64").attr, device=device)
    state[1:].fill_(offset)
    return state


def _threshold(keep: float) -> int:
    """The first word that cuRAND turns into a float of at least `keep`."""
    step = np.float32(2**-32)
    return bisect.bisect_left(range(2**32), np.float32(keep), key=lambda word: np.float32(word) * step + step / 2)


def _is_kept(pattern: Pattern, seed: Expr, offset: Expr, place: Sequence[Expr], keep: float) -> Expr:
    """An element's `place` is the index of its vector, of its Philox call in that vector, and of its word there."""
    run, block, word = place
    iteration = E.apply("div", run, pattern.threads) * (pattern.run // _WORDS) + block
    counter = halves(E.apply("shift_right", offset, 2) + E.cast(iteration, "int64"))
    *others, chosen = philox([*counter, E.apply("rem", run, pattern.threads), E.const(0, "int32")], halves(seed))
    for number, other in enumerate(others):
        chosen = E.where(E.apply("eq", word, number), other, chosen)
    return unsigned(chosen) < _threshold(keep)


def evaluate(root: Expr, places: ArrayLike) -> np.ndarray:
    """An integer expression over one axis, in NumPy."""
    values: dict[Expr, np.ndarray] = {}
    for node in E.walk(root):
        leaf = np.asarray(places) if node.op == "index" else np.array([node.attr]) if node.op == "const" else None
        value = _IN_NUMPY[node.op](*map(values.get, node.args)) if leaf is None else leaf
        values[node] = value.astype(node.dtype)
    return values[root]


@functools.cache
def eager_pattern(device: torch.device, dtype: str, count: int) -> Pattern | None:
    """Found by trying eager's kernel, since its vectors differ between releases. None if no known pattern fits."""
    if device.type != "cuda":
        return None
    generator, card = torch.Generator(device).manual_seed(1), torch.cuda.get_device_properties(device)
    mask = torch._fused_dropout(torch.empty(count, dtype=getattr(torch, dtype), device=device), 0.5, generator)[1]
    places = np.linspace(0, count - 1, _SAMPLES).astype(np.int64)
    drawn = mask[torch.from_numpy(places).to(device)].bool().cpu().numpy()
    blocks = min(card.multi_processor_count * (card.max_threads_per_multi_processor // _BLOCK), ceil_div(count, _BLOCK))
    at, seed, offset = E.index([1]), E.const(1, "int64"), E.const(0, "int64")
    for run in (n for n in (2 * _WORDS, _WORDS) if count % n == 0):
        pattern = Pattern(blocks * _BLOCK, run, generator.get_offset())
        place = E.apply("div", at, run), E.apply("div", E.apply("rem", at, run), _WORDS), E.apply("rem", at, _WORDS)
        if (evaluate(_is_kept(pattern, seed, offset, place, 0.5), places) == drawn).all():
            return pattern
    return None


def _generator_state(b: Builder, advance: int) -> tuple[View, int]:
    """A seed and an offset, and how far beyond that offset this op starts.

    The call stands right behind the last op with effects, so that it splits no CUDA graph that is not split anyway.
    """
    last = next((n for n in reversed(range(len(b.steps))) if not is_pure(b.steps[n])), -1)
    earlier: Step | None = b.steps[last] if last >= 0 else None
    if isinstance(earlier, Call) and earlier.function is draw and isinstance(state := earlier.results[0], View):
        device, before = earlier.args
        b.steps[last] = replace(earlier, args=(device, before + advance))
        return state, before
    state, arguments = allocate("int64", (2,)), (str(b.settings.device), advance)
    call = Call("generator_state", draw, arguments, (state,), capturable=False, pure=False, origins=(b.origin,))
    b.steps.insert(last + 1, call)
    return state, 0


def _pattern_for(device: torch.device, x: View) -> Pattern | None:
    """Where the size varies, the grid of the largest serves all: a smaller grid has a thread for each element."""
    if highest(x.numel) >= 2**31:
        return None
    if not isinstance(x.numel, Size):
        return eager_pattern(device, x.dtype, x.numel) if x.numel >= _SAMPLES else None
    counts = [round_up(max(end(x.numel), _SAMPLES), 2 * _WORDS) for end in (lowest, highest)]
    least, most = (eager_pattern(device, x.dtype, count) for count in counts)
    if not most or x.numel % most.run != 0:  # eager's vectors would differ from size to size
        return None
    *tried, advance = (ceil_div(count, most.threads * _WORDS) * _WORDS for count in (*counts, x.numel))
    is_as_tried = least and least.run == most.run and tried == [least.advance, most.advance]
    return replace(most, advance=advance) if is_as_tried else None


def _loaded(b: Builder, size: int, shape: Shape) -> Expr:
    """With its coefficients in memory, so that dropouts of one size share their kernel."""
    terms = []
    for monomial, factor in (size.terms if isinstance(size, Size) else {(): size}).items():
        term = E.load(b.constant(factor, "int64").expand(shape))
        terms.append(term * E.const(Size({monomial: 1}), "int64") if monomial else term)
    return sum(terms[1:], terms[0])


def seed_and_offset(b: Builder, advance: int, shape: Shape) -> tuple[Expr, Expr]:
    """The generator's, for a loop of this shape, in an op that adds `advance` to the offset."""
    state, ahead = _generator_state(b, advance)
    seed, offset = (E.load(state.select(0, n).expand(shape)) for n in range(2))
    return seed, offset + _loaded(b, ahead, shape)


def _generate_mask(b: Builder, pattern: Pattern, p: float, mask: View) -> None:
    shape = (mask.numel // pattern.run, pattern.run // _WORDS, _WORDS)
    place = [E.position(axis, 3) for axis in range(3)]
    kept = _is_kept(pattern, *seed_and_offset(b, pattern.advance, shape), place, 1 - p)
    b.emit(Loop(View(mask.buffer, shape, (pattern.run, _WORDS, 1)), kept))


def eager_mask(
    device: str, dtype: str, shape: Sequence[int], strides: Sequence[int], offset: int, p: float
) -> torch.Tensor:
    """What eager draws for an operand of this layout, whatever its values."""
    memory = torch.empty(offset + extent(shape, strides), dtype=getattr(torch, dtype), device=device)
    return torch.native_dropout(memory.as_strided(shape, strides, offset), p, True)[1]


@lowers("native_dropout")
def dropout(b: Builder, x: View, p: float, train: bool | None) -> tuple[View, View]:
    """Eager's mask depends on its kernel's vector width, and so on the operand's layout and alignment in eager."""
    require(train is not False and 0 < p < 1 and x.dtype in FLOAT_TYPES, "nothing to draw")
    require(x.buffer.role is Role.TEMPORARY, "the mask depends on the alignment of the caller's tensor")
    given, mask = b.operands[0], allocate_strided("bool", b.shape, strides_of(b.meta[1]))
    offset = size_of(given.storage_offset()) % (_WIDEST_VECTOR // x.itemsize)
    if mask.has_strides(strides_of(given)) and not offset:  # dense and aligned
        pattern = _pattern_for(b.settings.device, x)
        require(pattern, "only PyTorch's own kernel draws the same mask")
        assert pattern is not None
        _generate_mask(b, pattern, p, mask)
    else:
        arguments = str(b.settings.device), x.dtype, x.shape, strides_of(given), offset, p
        b.emit(Call("dropout_mask", eager_mask, arguments, (mask,), capturable=False, pure=False))
    return b.compute(b.read(x) * b.read(mask, "float32") * float(np.float32(1 / float(np.float32(1 - p)))), x), mask
