"""The kernel that notices changed weights and prepares them again, without the host.

Asking the host would mean waiting for the GPU in every call, and a CUDA graph's conditional node costs 5 to 7 µs on
Hopper. So one block looks after each group of weights. Its repair is rare, and may be slow.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from ...ir.canonical import buffers_of
from ...ir.target import Target
from ...ir.view import Buffer
from ...ops.refresh import ROW, Refresh
from ..codegen.code import GpuCode, Memory, Tir, convert, equal, pointer, select
from ..codegen.emitter import storage_type
from ..family import Config
from .gpu_bundle import run_loop


class _Code(GpuCode):
    def at(self, address: Tir, dtype: str) -> Memory:
        """Memory whose address is known only inside the current block of statements."""
        data = self.variable("placed", pointer())
        self._block.append(tirx.Bind(data, tirx.reinterpret(pointer(), convert(address, "uint64"))))
        outer, self.declarations, memory = self.declarations, self._block, Memory(self, data, "global")
        memory.typed(dtype)
        self.declarations = outer
        return memory

    @contextmanager
    def placing(self, addresses: dict[Buffer, Tir]) -> Iterator[None]:
        parameters = self.memory
        self.memory = {buffer: self.at(address, storage_type(buffer.dtype)) for buffer, address in addresses.items()}
        yield
        self.memory = parameters


def _redo_jobs(code: _Code, op: Refresh, table: Memory) -> None:
    form = op.form
    first, end = (code.let(convert(table.load("int64", form.starts + code.block + n), "int32")) for n in range(2))
    with code.loop(code.let(end - first)) as job:
        start = code.let(form.first_job + (first + job) * (1 + form.operands))
        recipe = code.let(convert(table.load("int64", start), "int32"))
        for number, loop in enumerate(op.recipes.loops):
            addresses = {buffer: table.load("int64", start + n) for n, buffer in enumerate(buffers_of(loop), 1)}
            with code.when(equal(recipe, number)), code.placing(addresses):
                run_loop(code, loop, code.thread, ROW, vectorized=False)
        code.call("sync_block")


def generate(op: Refresh, config: Config, target: Target) -> GpuCode:
    code = _Code(op, op.form.groups, ROW)
    code.index_type, table = "int64", code.memory[op.table.buffer]
    code.reserve_shared(4)
    code.shared.store("int32", 0, 0)
    code.call("sync_block")
    code.call("grid_dependency_wait")
    samples, rows, words_of_rows, first = [], table, table, code.block * op.form.rows
    if op.form.samples_apart:  # a table that was made inside the user's capture is all zeros, and stands in for them
        place, own = code.let(table.load("int64", code.block)), tirx.reinterpret("uint64", table.data)
        place = code.let(select(tirx.EQ(place, convert(0, "int64")), own, convert(place, "uint64")))
        rows, words_of_rows, first = code.at(place, "uint32x4"), code.at(place, "uint32"), 0
    for row in range(op.form.rows):
        entry = code.let((first + row) * ROW + code.thread)
        words = code.let(rows.load("uint32x4", entry))
        low, high, seen, mask = (code.let(tirx.Shuffle([words], [n])) for n in range(4))
        address = convert(high, "uint64") << tirx.const(32, "uint64") | convert(low, "uint64")
        unused, own = tirx.EQ(mask, convert(0, "uint32")), tirx.reinterpret("uint64", table.data)
        now = code.let(code.at(select(unused, own, address), "uint32").load("uint32", 0) & mask)
        samples.append((entry, now, seen))
    for _, now, seen in samples:
        with code.when(tirx.NE(now, seen)):
            code.shared.store("int32", 0, 1)
    code.call("sync_block")
    with code.when(equal(code.shared.load("int32", 0), 1)):
        if op.recipes.loops:
            _redo_jobs(code, op, table)
        for entry, now, _ in samples:
            words_of_rows.store("uint32", entry * 4 + 2, now)
    return code  # successors start only now, since some read their weights before they wait
