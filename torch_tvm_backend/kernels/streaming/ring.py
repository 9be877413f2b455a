"""Slots of shared memory that one group of warps fills and another empties, each with a pair of mbarriers."""

from __future__ import annotations

from ..codegen.code import GpuCode, Tir, div, equal, mod


class Ring:
    """Its users count the slots that have passed through it: a `turn` keeps growing."""

    def __init__(self, code: GpuCode, slots: int, slot_bytes: int, *, fills: int, readers: int) -> None:
        self._code, self._slots, self._slot_bytes = code, slots, slot_bytes
        self._start = code.reserve_shared(slots * slot_bytes, 128)
        self._barriers = code.let(code.shared_address() + code.reserve_shared(16 * slots))
        with code.when(code.thread < slots):
            code.call("init_barrier", self.filled(code.thread), fills)
            code.call("init_barrier", self._emptied(code.thread), readers)

    def filled(self, turn: Tir) -> Tir:
        return self._barriers + mod(turn, self._slots) * 16

    def _emptied(self, turn: Tir) -> Tir:
        return self.filled(turn) + 8

    def _offset(self, turn: Tir) -> Tir:
        return self._code.let(self._start + mod(turn, self._slots) * self._slot_bytes)

    def await_empty(self, turn: Tir) -> Tir:
        """Returns the slot's byte offset. A new barrier counts as having just completed an odd phase."""
        self._code.call("await_phase", self._emptied(turn), mod(div(turn, self._slots) + 1, 2))
        return self._offset(turn)

    def await_filled(self, turn: Tir) -> Tir:
        self._code.call("await_phase", self.filled(turn), mod(div(turn, self._slots), 2))
        return self._offset(turn)

    def warp_has_filled(self, turn: Tir) -> None:
        self._arrive_as_warp(self.filled(turn))

    def warp_has_read(self, turn: Tir) -> None:
        self._arrive_as_warp(self._emptied(turn))

    def _arrive_as_warp(self, barrier: Tir) -> None:
        self._code.call("sync_warp")
        with self._code.when(equal(mod(self._code.thread, 32), 0)):
            self._code.call("arrive", barrier)
