"""Forward substitution that is written row by row, as in the chunks of a delta rule, becomes a triangular solve.

Before: for i in range(1, n): a[i, :i] += (a[i, :i, None] * a[:i, :i]).sum(0), where `a` is strictly lower triangular
After:  a = tril(solve_triangular(-a, eye(n), unitriangular=True), -1)

Such a loop has many spellings, but each is a polynomial in its inputs. So it is recognized by its values at one random
point, where two different polynomials almost surely differ.
"""

from __future__ import annotations

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ..compiler import plain_pytorch
from ..lowering.solves import MAX_ROWS
from .training.joint.editing import InsertBefore, calls, fake, is_contiguous, replace

aten = torch.ops.aten
_LEAST_ROWS = 8
_MASKING = {aten.neg, aten.tril, aten.triu, aten.masked_fill, aten.ones, aten.clone}
_POLYNOMIAL = {aten.select, aten.slice, aten.unsqueeze, aten.squeeze, aten.alias, aten.clone, aten.copy, aten.neg}
_POLYNOMIAL |= {aten.select_scatter, aten.slice_scatter, aten.mul, aten.add, aten.sub, aten.sum}


class _Other(Exception):
    """The steps compute something else."""


class _Trial:
    """Runs the steps from `first` on in float64, on at most two matrices along each axis of the batch."""

    def __init__(self, first: fx.Node) -> None:
        self._batch, self._generator = tuple(fake(first).shape[:-2]), torch.Generator().manual_seed(0)
        self._small = [1 if statically_known_true(size == 1) else 2 for size in self._batch]
        self.values: dict[fx.Node, torch.Tensor] = {}
        self._start(first)

    def _shape(self, node: fx.Node) -> list[int]:
        shape, rank = tuple(fake(node).shape), len(self._batch)
        keeps_batch = statically_known_true(sym_eq(shape[:rank], self._batch))
        if not keeps_batch or any(type(n) is not int for n in shape[rank:]):
            raise _Other
        return [*self._small, *shape[rank:]]

    def _call(self, node: fx.Node) -> torch.Tensor:
        if not all(isinstance(fake(each), torch.Tensor) for each in node.all_input_nodes):
            raise _Other
        kwargs = {**node.kwargs, "device": "cpu"} if "device" in node.kwargs else node.kwargs
        args, kwargs = fx.map_arg((node.args, kwargs), self.values.__getitem__)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _start(self, node: fx.Node) -> None:
        """Back through the ops that make a matrix triangular. Whatever they read is random."""
        if _packet(node) in _MASKING:
            for each in node.all_input_nodes:
                self._start(each)
            self.values[node] = self._call(node)
        elif isinstance(meta := node.meta.get("val"), torch.Tensor) and meta.dtype == torch.float32:
            drawn = torch.rand(self._shape(node), dtype=torch.float64, device="cpu", generator=self._generator)
            self.values[node] = drawn - 0.5
        else:
            raise _Other

    def run(self, node: fx.Node) -> torch.Tensor:
        if node not in self.values:
            if _packet(node) not in _POLYNOMIAL or "dtype" in node.kwargs:
                raise _Other
            for each in node.all_input_nodes:
                self.run(each)
            self.values[node] = self._call(node)
            if list(self.values[node].shape) != self._shape(node):
                raise _Other
        return self.values[node]


def _packet(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


@unset_fake_temporarily()
@plain_pytorch()
def _inverts(versions: list[fx.Node]) -> bool:
    try:
        trial = _Trial(versions[0])
        first, *_, last = map(trial.run, versions)  # in order, which keeps the recursion shallow
    except (_Other, RuntimeError, IndexError):  # the last two, if the steps depend on the batch's size
        return False
    identity = torch.eye(first.shape[-1], dtype=first.dtype, device="cpu")
    wanted = torch.linalg.solve_triangular(-first, identity, upper=False, unitriangular=True).tril(-1)
    return torch.allclose(last, wanted, rtol=1e-9, atol=1e-9)


def _solve(first: fx.Node, last: fx.Node) -> None:
    op, meta = InsertBefore(last), fake(last)
    places = op(aten.arange.default, meta.shape[-1], device=meta.device)
    on_diagonal = op(aten.eq.Tensor, op(aten.unsqueeze.default, places, 1), places)
    identity, matrix = op(aten._to_copy.default, on_diagonal, dtype=meta.dtype), op(aten.neg.default, first)
    inverse = op(aten.linalg_solve_triangular.default, matrix, identity, upper=False, unitriangular=True)
    replace(last, op(aten.clone.default, op(aten.tril.default, inverse, -1), memory_format=torch.contiguous_format))


def solve_substitutions(module: fx.GraphModule) -> None:
    for last in module.graph.find_nodes(op="call_function", target=aten.select_scatter.default):
        if any(calls(user, last.target) and user.args[0] is last for user in last.users):
            continue
        versions, meta = [last], fake(last)
        while calls(versions[0], last.target):
            versions.insert(0, versions[0].all_input_nodes[0])
        is_square = meta.dim() >= 2 and all(type(n) is int and n == meta.shape[-1] for n in meta.shape[-2:])
        fits = is_square and _LEAST_ROWS <= meta.shape[-1] <= min(len(versions), MAX_ROWS) and is_contiguous(last)
        if fits and meta.dtype == torch.float32 and _inverts(versions):
            _solve(versions[0], last)
            module.graph.eliminate_dead_code()
            module.recompile()
