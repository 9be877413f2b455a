"""Builds a TIRx function statement by statement. It is many times faster than parsing TVMScript."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tvm import ir, tirx

from ...ir.canonical import buffers_of
from ...ir.instances import symbols_of
from ...ir.size import Size, evaluate, highest, largest, lowest, smallest, surely_le
from ...ir.steps import Step
from ...ir.view import Buffer, View, ceil_div, round_up

Tir = Any  # a TIRx expression, or a Python int where one is known at compile time
T = TypeVar("T")
UNKNOWN_SIZE = 2**30  # arrays are addressed by hand, so a declared size only has to be plausible


_HOST_OPERATIONS = {"div": tirx.floordiv, "min": tirx.min, "max": tirx.max}
_building: ContextVar[Code] = ContextVar("building")
# So a Size may stand wherever TIRx takes an int. It becomes a variable of the kernel that is being built.
Size.__tvm_ffi_object__ = lambda size: _building.get().size(size)  # type: ignore[attr-defined]


def _also_with_tir(name: str) -> None:
    """TIRx's operators refuse an operand that they do not know, and Python then asks the Size."""
    own = getattr(Size, name)

    def method(size: Size, other: Any) -> Any:
        return getattr(_building.get().size(size), name)(other) if isinstance(other, ir.Expr) else own(size, other)

    setattr(Size, name, method)


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    _also_with_tir(f"__{_name}__")
    _also_with_tir(f"__r{_name}__")
for _name in ("lt", "le", "gt", "ge"):
    _also_with_tir(f"__{_name}__")


def pointer(dtype: str = "uint8") -> Tir:
    return ir.PointerType(ir.PrimType(dtype), "global")


def as_pointer(address: Tir) -> Tir:
    return tirx.reinterpret(pointer(), convert(address, "uint64"))


def type_of(value: Tir) -> str:
    return str(value.ty.dtype)


def is_static(value: Tir) -> bool:
    """Whether it is the same for all threads, and known before the launch."""
    return isinstance(value, int | Size)


def convert(value: Tir, dtype: str) -> Tir:
    if isinstance(value, int):
        return tirx.const(value, dtype)
    value = _building.get().size(value) if isinstance(value, Size) else value
    return value if type_of(value) == dtype else tirx.Cast(dtype, value)


def div(a: Tir, b: Tir) -> Tir:
    """a // b for a >= 0, without floor division's care for signs."""
    if is_static(a) and is_static(b):
        return a // b
    if isinstance(b, Size):
        return _building.get().divide(a, b)
    if not isinstance(b, int):
        return tirx.truncdiv(a, b)
    return a >> (b.bit_length() - 1) if b & (b - 1) == 0 and b > 1 else tirx.truncdiv(a, b)


def mod(a: Tir, b: int) -> Tir:
    if is_static(a) and is_static(b):
        return a % b
    if isinstance(b, int) and b == 1:
        return 0
    if isinstance(b, Size):
        return a - div(a, b) * b
    return a & (b - 1) if isinstance(b, int) and b & (b - 1) == 0 else tirx.truncmod(a, b)


def _reciprocal(divisor: Tir, low: int, high: int) -> tuple[Tir, Tir]:
    """A 32-bit m and an s, with a // divisor == a * m >> s for 0 <= a < 2^31 (Granlund and Montgomery, 1994).

    s is 31 + ceil(log2(divisor)), and m is 2^s / divisor, rounded up. The divisor is between `low` and `high`.
    """
    least, most = (max(end - 1, 0).bit_length() for end in (low, high))
    shift = sum((convert(divisor > 2**n, "int64") for n in range(least, most)), convert(31 + least, "int64"))
    multiplier = tirx.truncdiv((convert(1, "int64") << shift) - 1, tirx.max(divisor, 1)) + 1
    return convert(multiplier, "int32"), convert(shift, "int32")


def size_type(size: int | Size) -> str:
    return "int32" if highest(abs(size)) < 2**30 else "int64"


def minimum(a: Tir, b: Tir) -> Tir:
    return smallest(a, b) if is_static(a) and is_static(b) else tirx.min(a, b)


def maximum(a: Tir, b: Tir) -> Tir:
    return largest(a, b) if is_static(a) and is_static(b) else tirx.max(a, b)


def every(*conditions: Tir) -> Tir:
    """The conjunction, where Python's True stands for a condition known to hold."""
    result: Tir = True
    for condition in conditions:
        if condition is not True:
            result = condition if result is True else tirx.And(result, condition)
    return result


def select(condition: Tir, yes: Tir, no: Tir) -> Tir:
    if condition is True:
        return yes
    dtype = next((type_of(v) for v in (yes, no) if not is_static(v)), "int32")
    return tirx.Select(condition, convert(yes, dtype), convert(no, dtype))


def equal(a: Tir, b: Tir) -> Tir:
    return tirx.EQ(convert(a, "int32"), convert(b, "int32"))


def within(value: Tir, size: int) -> Tir:
    """0 <= value < size, as one unsigned comparison."""
    if is_static(value) and surely_le(0, value) and surely_le(value + 1, size):
        return True
    if isinstance(value, int) and isinstance(size, int):
        return tirx.const(False, "bool")
    value = convert(value, "int64") if is_static(value) else value
    unsigned = "uint64" if type_of(value) == "int64" else "uint32"
    return tirx.Cast(unsigned, value) < convert(size, unsigned)


def lane(vector: Tir, number: int) -> Tir:
    return tirx.Shuffle([vector], [number]) if "x" in type_of(vector) else vector


def pack(values: Sequence[Tir]) -> Tir:
    return tirx.Shuffle(list(values), list(range(len(values)))) if len(values) > 1 else values[0]


def vector_type(dtype: str, lanes: int) -> str:
    return f"{dtype}x{lanes}" if lanes > 1 else dtype


def extern(dtype: str, name: str, *args: Tir) -> Tir:
    return tirx.call_extern(dtype, name, *args)


def address_parameters(op: Step) -> dict[Buffer, tuple[Tir, Tir]]:
    """A base address and a byte offset for each buffer."""
    return {b: (tirx.Var(f"base{n}", "int64"), tirx.Var(f"offset{n}", "int64")) for n, b in enumerate(buffers_of(op))}


class Memory:
    """Untyped memory, indexed in units of whichever type is asked for."""

    def __init__(self, code: Code, data: Tir, scope: str) -> None:
        self._code, self.data, self._scope = code, data, scope
        self._typed: dict[str, Tir] = {}

    def typed(self, dtype: str) -> Tir:
        if dtype not in self._typed:
            array = tirx.decl_buffer((UNKNOWN_SIZE,), dtype, "data", scope=self._scope, data_alignment=1, layout=None)
            self._code.declarations.append(tirx.DeclBuffer(array, data=self.data))
            self._typed[dtype] = array
        return self._typed[dtype]

    def load(self, dtype: str, position: Tir) -> Tir:
        return self.typed(dtype)[position]

    def address(self, dtype: str, position: Tir) -> Tir:
        return tirx.address_of(self.load(dtype, position))

    def store(self, dtype: str, position: Tir, value: Tir) -> None:
        self._code.store(self.typed(dtype), position, value)


class Code:
    """One kernel under construction. Its parameters are the buffers of `op`, in order, and then its sizes' symbols."""

    def __init__(self, op: Step) -> None:
        buffers = buffers_of(op)
        self.declarations: list[Tir] = []
        self.memory = {b: Memory(self, tirx.Var(f"p{n}", pointer()), "global") for n, b in enumerate(buffers)}
        self.addresses = address_parameters(op)
        self.symbols = {each: tirx.Var(f"s{each.number}", "int64") for each in symbols_of(op)}
        self.sizes: dict[Size, Tir] = {}  # the host works them out from the symbols
        self.reciprocals: dict[Size, tuple[Tir, Tir]] = {}  # and a multiplier and a shift for each divisor
        self._in_host_code = False
        _building.set(self)
        most = max(map(highest, [*(b.size for b in buffers), *(getattr(view, "numel", 0) for view in op.outputs())]))
        self.index_type = "int64" if most >= 2**30 else "int32"
        self._block: list[Tir] = []
        self._known: ChainMap[Hashable, Any] = ChainMap()
        self._names = 0

    def variable(self, name: str, dtype: Any) -> Tir:
        self._names += 1
        return tirx.Var(f"{name}{self._names}", dtype)

    def size(self, size: Size) -> Tir:
        if self._in_host_code:
            return self.on_host(size)
        if size not in self.sizes:
            self.sizes[size] = self.variable("size", size_type(size))
        return self.sizes[size]

    def on_host(self, size: Size) -> Tir:
        return convert(evaluate(size, self.symbols, _HOST_OPERATIONS), size_type(size))

    def divide(self, value: Tir, size: Size) -> Tir:
        """By a multiplication and a shift, as a compiler does it for a constant."""
        if self._in_host_code or {type_of(value), size_type(size)} != {"int32"}:
            return tirx.truncdiv(value, size)
        if size not in self.reciprocals:
            self.reciprocals[size] = self.variable("multiplier", "int32"), self.variable("shift", "int32")
        a, multiplier, shift = (convert(convert(x, "uint32"), "uint64") for x in (value, *self.reciprocals[size]))
        return convert(a * multiplier >> shift, "int32")

    def start_host_code(self) -> list[Tir]:
        """The statements that work out the kernel's sizes. From now on, a size is spelled out where it is used."""
        self._in_host_code = True
        _building.set(self)
        statements = [tirx.Bind(variable, self.on_host(size)) for size, variable in self.sizes.items()]
        for size, variables in self.reciprocals.items():
            statements += map(tirx.Bind, variables, _reciprocal(self.on_host(size), lowest(size), highest(size)))
        return statements

    def let(self, value: Tir, name: str = "v") -> Tir:
        if isinstance(value, int | Size | tirx.Var):
            return value
        if isinstance(value, tirx.IntImm) and type_of(value) == "int32":
            return int(value)
        if type_of(value).startswith("boolx"):  # TVM's analyzer fails on a variable that holds a vector of truths
            cell = self.registers(type_of(value).replace("bool", "int32"), 1)
            self.store(cell, 0, tirx.Cast(str(cell.dtype), value))
            return tirx.Cast(type_of(value), self.let(cell[0]))
        variable = self.variable(name, value.ty)
        self._block.append(tirx.Bind(variable, value))
        return variable

    def hold(self, value: Tir) -> Tir:
        """A computed value, kept out of sight of TVM's analyzer, which expands chains of lets exponentially."""
        if type_of(value).startswith("bool"):
            return self.let(value)
        cell = self.registers(type_of(value), 1)
        self.store(cell, 0, value)
        return self.let(cell[0])

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What `make` gave for this key earlier in an enclosing block, else its result now."""
        for scope in self._known.maps:
            if key in scope:
                return scope[key]
        result = self._known[key] = make()
        return result

    def knows(self, key: Hashable) -> bool:
        """Whether `once` already has a result for it."""
        return key in self._known

    def unravel(self, flat: Tir, shape: Sequence[int]) -> list[Tir]:
        """Row-major coordinates. The first is not reduced modulo its size."""
        coordinates: list[Tir] = []
        first = next((axis for axis, size in enumerate(shape) if size != 1), len(shape))
        for axis in reversed(range(len(shape))):
            if shape[axis] == 1:
                coordinates.append(0)
            elif axis == first:
                coordinates.append(self.let(flat, "i"))
            elif isinstance(shape[axis], Size):
                inner = self.let(flat, "i")
                flat = self.let(div(inner, shape[axis]), "i")
                coordinates.append(self.let(inner - flat * shape[axis], "i"))
            else:
                flat = self.let(flat, "i")
                coordinates.append(self.let(mod(flat, shape[axis]), "i"))
                flat = div(flat, shape[axis])
        return coordinates[::-1]

    def registers(self, dtype: str, count: int, name: str = "r") -> Tir:
        self._names += 1
        array = tirx.decl_buffer((count,), dtype, f"{name}{self._names}", scope="local", layout=None)
        self._block.append(tirx.AllocBuffer(array, {"disable_lower_builtin": tirx.const(1, "int32")}))  # on the stack
        return array

    def filled(self, count: int, value: Tir = 0, dtype: str = "float32") -> Tir:
        """Registers that all start with one value."""
        array = self.registers(dtype, count)
        with self.loop(count, "unrolled") as n:
            self.store(array, n, value)
        return array

    def position(self, view: View, coordinates: Sequence[Tir]) -> Tir:
        """Of an element in its buffer."""
        terms = zip(coordinates, view.strides, strict=False)
        return sum(convert(at, self.index_type) * stride for at, stride in terms) + view.offset

    def store(self, array: Tir, position: Tir, value: Tir) -> None:
        position = convert(position, "int32") if is_static(position) else position
        value = convert(value, str(array.dtype)) if isinstance(value, Size) else value
        value = tirx.const(value, str(array.dtype)) if isinstance(value, int | float) else value
        self._block.append(tirx.BufferStore(array, value, [position]))

    def call(self, name: str, *args: Tir) -> None:
        self._block.append(tirx.Evaluate(extern("int32", name, *args)))

    def prefetch(self, address: Tir) -> None:
        """On the CPU, for reading, into the second-level cache. The address need not be valid."""
        self._block.append(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 2, 1)))

    def call_for_four(self, dtype: str, name: str, *args: Tir) -> list[Tir]:
        """Results come back through a pointer, because TVM makes one call for each lane of a vector result."""
        results = self.registers(dtype, 4)
        self.call(name, tirx.address_of(results[0]), *args)
        return [self.let(results[n]) for n in range(4)]

    @contextmanager
    def _nested(self, wrap: Callable[[Tir], Tir]) -> Iterator[None]:
        outer, self._block, self._known = self._block, [], self._known.new_child()
        yield
        body, self._block, self._known = sequence(self._block), outer, self._known.parents
        outer.append(wrap(body))

    @contextmanager
    def loop(self, count: Tir, kind: str = "serial", dtype: str = "int32") -> Iterator[Tir]:
        """kind is "serial", "unrolled" or "parallel"."""
        if isinstance(count, int) and count == 1:
            yield 0
            return
        kind = "serial" if kind == "unrolled" and not isinstance(self, GpuCode) else kind  # TVM would only warn
        counter, how = self.variable("k", dtype), tirx.ForKind[kind.upper()]
        with self._nested(lambda body: tirx.For(counter, convert(0, dtype), convert(count, dtype), how, body)):
            yield counter

    @contextmanager
    def as_long_as(self, condition: Tir) -> Iterator[None]:
        with self._nested(lambda body: tirx.While(condition, body)):
            yield

    @contextmanager
    def strided(self, count: int, first: Tir, stride: int) -> Iterator[Tir]:
        """first, first + stride, ... below `count`: one thread's share, where `stride` threads deal them out."""
        with self.loop(ceil_div(count, stride), dtype=size_type(count)) as turn:
            number = self.let(turn * stride + first)
            with self.when(number < count):
                yield number

    @contextmanager
    def when(self, condition: Tir) -> Iterator[None]:
        if condition is True:
            yield
            return
        with self._nested(lambda body: tirx.IfThenElse(condition, body, None)):
            yield

    @contextmanager
    def outlined(self) -> Iterator[None]:
        """A CPU function with all the registers to itself. TVM builds a valid one only inside a parallel loop."""
        self._names += 1
        name = ir.StringImm(f"part{self._names}")
        with self._nested(lambda body: tirx.AttrStmt(0, "compute_scope", name, body)):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        branch = self._block.pop()
        with self._nested(lambda body: tirx.IfThenElse(branch.condition, branch.then_case, body)):
            yield

    def either(self, condition: Tir, yes: T, no: T) -> Iterator[T]:
        """Gives `yes` inside the branch where the condition holds, and `no` inside the other."""
        if isinstance(condition, bool):
            yield yes if condition else no
            return
        with self.when(condition):
            yield yes
        with self.otherwise():
            yield no

    def body(self) -> Tir:
        return sequence(self.declarations + self._block)


class GpuCode(Code):
    def __init__(self, op: Step, blocks: Tir, threads: int, *, cluster: int = 1, min_blocks: int = 0) -> None:
        super().__init__(op)
        self.blocks, self.threads, self.cluster, self.min_blocks = blocks, threads, cluster, min_blocks
        self.block, self.thread = tirx.Var("block", "int32"), tirx.Var("thread", "int32")
        self.warp, self.lane = div(self.thread, 32), mod(self.thread, 32)
        self.cluster_rank = self.let(mod(self.block, cluster), "rank")
        self.tensor_maps: list[Any] = []  # of cuda/tma.py; each is a further parameter
        self.shared_bytes = 0
        pool = tirx.decl_buffer((0,), "uint8", "shared", scope="shared.dyn", data_alignment=1024, layout=None)
        self.declarations.append(tirx.AllocBuffer(pool))
        self.shared = Memory(self, pool.data, "shared.dyn")

    def hold(self, value: Tir) -> Tir:
        return self.let(value)  # no analyzer sees device code

    def size_parameters(self) -> list[Tir]:
        """The device function's last parameters, which the host works out."""
        return [*self.sizes.values(), *(variable for pair in self.reciprocals.values() for variable in pair)]

    def shuffle_xor(self, value: Tir, distance: int) -> Tir:
        """The value in the lane whose number differs from this one's by these bits."""
        return self.let(extern(type_of(value), "shuffle_xor", value, distance))

    def reserve_shared(self, size: int, alignment: int = 16) -> int:
        """The byte offset of a new region of shared memory."""
        start = round_up(self.shared_bytes, alignment)
        self.shared_bytes = start + size
        return start

    def shared_address(self) -> Tir:
        """Where shared memory starts, as PTX instructions address it."""
        return self.let(extern("int32", "shared_address", self.shared.address("uint8", 0)), "shared_base")

    def grid_dependency_sync(self) -> None:
        """Every kernel may start before the previous one ends, so this must precede any use of global memory."""
        self.call("grid_dependency_sync")


def sequence(statements: list[Tir]) -> Tir:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(0)
