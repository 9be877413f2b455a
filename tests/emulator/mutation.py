"""Mutation testing: a launch is repeated with some of its kernel's waits deleted, to see whether that shows."""

import ctypes
import itertools
import re
from collections import defaultdict

from . import Fault, Kernel

_HELPERS = r"\w+_wait(?:_all)?|\w+_commit|sync_(?!warp)\w+|grid_dependency_sync|wgmma_fence"
_WAIT = re.compile(rf"^ *({_HELPERS})(?:<\d+>)?\(.*\);$", re.MULTILINE)
_launch = Kernel.__call__


class Mutants:
    """Of one launch that is about to run. One build serves them all, since each wait stands behind a switch."""

    def __init__(self, kernel, args):
        self.waits, numbers = defaultdict(list), itertools.count()  # for each helper, the numbers of its calls

        def switched(call):
            self.waits[call[1]].append(number := next(numbers))
            return f"if (!deleted[{number}]) {call[0]}"

        self._kernel, self._args = Kernel(kernel.job, kernel.code, _WAIT.sub(switched, kernel.source)), args
        self._deleted = (ctypes.c_bool * next(numbers)).in_dll(self._kernel.library, "deleted")
        self._outputs = kernel.spans(kernel.job.launch.op.writes(), args)
        self._before = self._read_outputs()
        self._right = self._run_without(None)

    def _read_outputs(self):
        return [ctypes.string_at(*span) for span in self._outputs]

    def _run_without(self, call):
        self._deleted[:] = [number == call for number in range(len(self._deleted))]
        try:
            _launch(self._kernel, *self._args)
            return self._read_outputs()
        finally:
            for (address, size), content in zip(self._outputs, self._before, strict=True):
                ctypes.memmove(address, content, size)

    def symptom(self, call):
        """What goes wrong without this call, if anything."""
        try:
            return None if self._run_without(call) == self._right else "a wrong result"
        except Fault as fault:
            return str(fault).partition(": ")[2]


def delete_waits(monkeypatch, wanted):
    """Mutates the first launch for which `wanted` holds. The result then has, for each helper that waits, the symptom
    of deleting each of its calls in turn."""
    symptoms = {}

    def launch(kernel, *args):
        if not symptoms and wanted(kernel.job.launch):
            mutants = Mutants(kernel, args)
            symptoms.update({helper: list(map(mutants.symptom, calls)) for helper, calls in mutants.waits.items()})
        _launch(kernel, *args)

    monkeypatch.setattr(Kernel, "__call__", launch)
    return symptoms
