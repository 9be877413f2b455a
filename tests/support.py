"""What the tests share."""

import contextlib
import copy
import math
import pickle
from collections import Counter
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.dispatch import candidates
from torch_tvm_backend.dispatch.search.workbench import Workbench
from torch_tvm_backend.ops.group import pattern_of
from torch_tvm_backend.ops.group.decomposed import Decomposed


@dataclass
class Run:
    function: object
    output: object
    compilations: list

    @property
    def choices(self):
        return [choice for compilation in self.compilations for choice in compilation.choices]

    @property
    def kernels(self):
        """How many fused ops each family of kernels ran."""
        return Counter(c.winner.family for c in self.choices if c.winner and not pattern_of(c.step, Decomposed))

    @property
    def fallbacks(self):
        """The ops that no rule took, even where a decomposition has won its race: that depends on the timing."""
        steps = (c.step.pattern.call if pattern_of(c.step, Decomposed) else c.step for c in self.choices)
        return [step.name for step in steps if getattr(step, "fallback_reason", "")]


def compile_and_run(function, *args, grad=False, dynamic=False, **options):
    compiled = torch.compile(function, backend="tvm", dynamic=dynamic, options={"strict": True, **options})
    with observe() as compilations, torch.set_grad_enabled(grad):
        output = compiled(*args)
    assert compilations, "nothing was compiled"
    return Run(compiled, output, compilations)


@contextlib.contextmanager
def only_family(name, pick=None, beside=()):
    """Offer only this family's conv, matmul or sort kernels, and of its configs only those that `pick` returns."""
    families = {
        key: family
        for key, family in candidates.FAMILIES.items()
        if key in (name, *beside, "loop", "reduce", "staged", "scan", "cpu_loop", "bundle")
    }
    if pick:
        offer = families[name].configs
        families[name] = replace(families[name], configs=lambda step, target: (c := offer(step, target)) and pick(c))
    with mock.patch.dict(candidates.FAMILIES, families, clear=True):
        yield


class InProcessWorker:
    """A search's worker that sees the test's patches, such as the emulator, and starts at once."""

    def __init__(self, setup):
        self._bench = Workbench(setup)

    def start(self, seconds):
        pass

    def call(self, request, seconds):
        method, arguments = pickle.loads(request)
        return getattr(self._bench, method)(*arguments)

    def close(self):
        pass


def in_float64(function, *args):
    function = copy.deepcopy(function).double() if isinstance(function, torch.nn.Module) else function
    with torch.no_grad():
        return function(*tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, args))


def relative_errors(got, want):
    """One for each output, so that a large right one cannot hide a small wrong one. NaN counts as infinite."""
    errors = []
    for ours, exact in zip(tree_leaves(got), tree_leaves(want), strict=True):
        distance = (ours.double() - exact.double()).where(ours != exact, 0).norm()
        error = distance / exact.double().nan_to_num(0, 0, 0).norm() if distance else distance
        errors.append(float(error.nan_to_num(math.inf, math.inf)))
    return errors


def relative_error(got, want):
    """That of the worst output."""
    return max(relative_errors(got, want))


def assert_as_accurate_as_eager(got, function, *args, slack=1e-6):
    """The project's bound: against float64, each output has at most twice eager's error."""
    want = in_float64(function, *args)
    with torch.no_grad():
        eager = function(*args)
    for ours, theirs in zip(tree_leaves(got), tree_leaves(eager), strict=True):
        assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device)
        assert all(size == 1 or a == b for size, a, b in zip(ours.shape, ours.stride(), theirs.stride(), strict=True))
    for number, (ours, theirs) in enumerate(zip(relative_errors(got, want), relative_errors(eager, want), strict=True)):
        assert math.isfinite(theirs), f"eager's output {number} has NaN or overflows, so it sets no bound"
        assert ours <= 2 * theirs + slack, f"output {number} is off by {ours:.2g}, and eager's by {theirs:.2g}"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_after(count, values):
    """Parameters of which only the first `count` run without --slow."""
    return [value if n < count else slow(value) for n, value in enumerate(values)]
