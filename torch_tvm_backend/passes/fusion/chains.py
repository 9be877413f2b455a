"""Joins small batched products and triangular solves, and the element-wise loops around them, into chains.

for i in range(n): v = u[i] - w[i] @ s; s = s * decay[i] + (k * g)[i].mT @ v  ->  s = chain(u, w, decay, k, g)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.hazards import Uses, conflicts, write_alike
from ...ir.size import hint
from ...ir.steps import Loop, Step, copy, views_in
from ...ir.target import Target
from ...ir.view import View
from ...ops.chain import Chain, Chained, Link, Matrices, held
from ...ops.contraction import Matmul
from ...ops.group import Group
from ...ops.triangular_solve import TriangularSolve
from .loops import is_cheap

_TYPES = ("float32", "bfloat16")  # float16 would overflow on the inputs that a check makes up for a long chain
_MAX_LINKS = 32
_MAX_SIDE, _MAX_SOLVED = 128, 64  # rows and columns of a left operand, which lies in shared memory whole
_MIN_BATCH = 4
_LONG = 4  # so many links save more in launches than tensor cores would in arithmetic
_MAX_EPILOGUE_NODES = 40


@dataclass(frozen=True)
class _Member:
    """A product or a solve, with the loop that it has absorbed."""

    numbers: list[int]
    left: View
    right: View
    epilogue: Loop
    triangle: tuple[bool, bool] | None

    def flat(self, view: View) -> View | None:
        """A view over the epilogue's points, with one axis for the batch."""
        flat = view.reshape((self.left.shape[0], *self.epilogue.shape[-2:]))
        return flat and flat.expand(flat.shape)


def _with_consumer(uses: Uses, member: _Member) -> _Member:
    """The usual fusion has left it, because it cuts the batch into several axes."""
    out, (source,) = member.epilogue.out, member.numbers
    for number in uses.readers[out.buffer]:
        loop = uses.steps[number]
        if not isinstance(loop, Loop) or not loop.is_elementwise or loop.shape[-2:] != out.shape[1:]:
            continue
        host = domain.reshape(member.epilogue, loop.shape) if loop.out.numel == out.numel else None
        is_private = source in dict(uses.private_producers(number, Step)) and loop.out.dtype in _TYPES
        if host and is_private and E.loads(loop.value, out.buffer) == [E.load(host.out)]:
            value = E.substitute(loop.value, {E.load(host.out): host.value})
            if len(E.walk(value)) <= _MAX_EPILOGUE_NODES:
                return replace(member, numbers=[source, number], epilogue=Loop(loop.out, value))
    return member


def _member(uses: Uses, number: int) -> _Member | None:
    step = uses.steps.get(number)
    if isinstance(step, Matmul) and not step.epilogue.place:
        member = _Member([number], step.x, step.weight, step.epilogue, None)
    elif isinstance(step, TriangularSolve):
        member = _Member(
            [number], step.matrix, step.right, Loop(step.out, E.ACCUMULATOR), (step.upper, step.unit_diagonal)
        )
    else:
        return None
    (batch, rows, depth), columns = member.left.shape, member.right.shape[2]
    if not all(view.dtype in _TYPES for view in (member.left, member.right, member.epilogue.out)):
        return None
    if not all(isinstance(n, int) for n in (rows, depth, columns)) or hint(batch) < _MIN_BATCH:
        return None
    if rows % 8 or depth % 8 or columns % 16 or max(rows, depth) > (_MAX_SOLVED if member.triangle else _MAX_SIDE):
        return None
    return _with_consumer(uses, member) if member.epilogue.value.dtype == "float32" else None


def _reads_own_results(links: list[Link]) -> bool:
    """From memory, where other blocks may or may not have written them yet."""
    chain = Chain(tuple(links))
    return not set(chain.reads()).isdisjoint(chain.writes())


class _Builder:
    def __init__(self, uses: Uses) -> None:
        self.uses, self.members, self.links = uses, list[_Member](), list[Link]()
        self._results: dict[View | None, int] = {}

    @property
    def numbers(self) -> list[int]:
        return [number for member in self.members for number in member.numbers]

    def _link(self, member: _Member) -> Link:
        def from_chain(value: E.Expr, flat: Callable[[View], View | None]) -> E.Expr:
            views = {load: flat(load.attr) for load in E.loads(value) if load.plain_view}
            found = {load: held(self._results[view]) for load, view in views.items() if view and view in self._results}
            return E.substitute(value, found)

        left, right, epilogue = E.load(member.left), E.load(member.right), member.epilogue
        return Link(
            Matrices(member.left.shape, left),
            Matrices(member.right.shape, from_chain(right, lambda view: view)),
            Matrices(epilogue.shape, from_chain(epilogue.value, member.flat)),
            epilogue.out,
            member.triangle,
        )

    def _deferred(self, numbers: list[int]) -> list[int] | None:
        """The steps in between that must follow the chain. None if the chain needs one of those."""
        steps, deferred = self.uses.steps, list[int]()
        for number in range(min(numbers), max(numbers) + 1):
            earlier = deferred if number in numbers else [*deferred, *(n for n in numbers if n < number)]
            if any(conflicts(steps[n], steps[number]) for n in earlier):
                if number in numbers:
                    return None
                deferred.append(number)
        return deferred

    def add(self, member: _Member) -> bool:
        link = self._link(member)
        if _reads_own_results([*self.links, link]) or len(self.links) == _MAX_LINKS:
            return False
        if self.members:
            first, numbers = self.members[0], [*self.numbers, *member.numbers]
            shares = any(member.left == other.left or member.right == other.right for other in self.members)
            is_alike = first.right.shape[::2] == member.right.shape[::2]
            if not is_alike or not (shares or link.right.links or link.result.links):
                return False
            if any(write_alike(member.epilogue, other.epilogue) for other in self.members):
                return False
            overtaken = ((a, b) for a in self.numbers for b in member.numbers if a > b)  # by an absorbed loop
            if any(conflicts(self.uses.steps[a], self.uses.steps[b]) for a, b in overtaken):
                return False
            if self._deferred(numbers) is None:
                return False
        self._results[member.flat(member.epilogue.out)] = len(self.links)
        self.members.append(member)
        self.links.append(link)
        return True

    def _inline_producers(self, target: Target) -> list[int]:
        """Cheap loops that only the chain's operands read."""
        uses, numbers, taken = self.uses, self.numbers, []
        for buffer in Chain(tuple(self.links)).reads():
            source = uses.sole_writer(buffer)
            if (
                source is None
                or not isinstance(loop := uses.steps[source], Loop)
                or uses.is_needed_beyond(buffer, numbers)
            ):
                continue
            if (
                not loop.is_elementwise
                or not is_cheap(loop, target)
                or not uses.may_move(source, max(numbers), along=numbers)
            ):
                continue
            # A solve's matrix stays an operand, since a check has to make up one that is well conditioned.
            links = [each if each.triangle else replace(each, left=_inlined(each.left, loop)) for each in self.links]
            links = [replace(each, right=_inlined(each.right, loop)) for each in links]
            if buffer not in Chain(tuple(links)).reads() and not _reads_own_results(links):
                self.links = links
                taken.append(source)
        return taken

    def finish(self, target: Target, has_kernel: Callable[[Step], bool]) -> bool:
        """Puts the chain in the graph, if it is worth that."""
        uses, numbers = self.uses, sorted([*self._inline_producers(target), *self.numbers])
        parts = [uses.steps[number] for number in numbers]
        is_exact = all(part.x.dtype == "float32" and not part.tf32 for part in parts if isinstance(part, Matmul))
        if len(self.links) < _LONG and not (is_exact and len(parts) > 1):
            return False
        unstored = (link.out and not uses.is_needed_beyond(link.out.buffer, numbers) for link in self.links)
        chain = Chain(
            tuple(replace(link, out=None) if drop else link for link, drop in zip(self.links, unstored, strict=True))
        )
        if not has_kernel(group := Group.of(Chained(chain), parts, views_in(chain.outputs()))):
            return False
        deferred = self._deferred(self.numbers) or []
        *ahead, last = group, *(uses.steps[number] for number in deferred)
        uses.fuse([*numbers, *deferred], numbers[-1], last)
        uses.commit({numbers[-1]: ahead})
        return True


def _inlined(operand: Matrices, producer: Loop) -> Matrices:
    view = operand.value.plain_view
    if view is None or view.buffer is not producer.out.buffer or not producer.out.covers_buffer:
        return operand
    loop = domain.inlined(copy(view, view), producer)
    keeps_matrices = loop and loop.shape[-2:] == view.shape[-2:] and loop.value.dtype == "float32"
    return Matrices(loop.shape, loop.value) if loop and keeps_matrices else operand


def chain_products(graph: Graph, target: Target, has_kernel: Callable[[Step], bool]) -> None:
    builder = _Builder(Uses(graph))
    for step in [step for step in graph.steps if isinstance(step, Matmul | TriangularSolve)]:
        if (member := _member(builder.uses, graph.steps.index(step))) and not builder.add(member) and builder.members:
            builder = _Builder(Uses(graph) if builder.finish(target, has_kernel) else builder.uses)
            if member := _member(builder.uses, graph.steps.index(step)):
                builder.add(member)
    if builder.members:
        builder.finish(target, has_kernel)
