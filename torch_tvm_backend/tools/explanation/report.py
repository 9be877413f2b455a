"""The facts about one compiled model, and their layout as text."""

from __future__ import annotations

import io
from collections import Counter
from dataclasses import dataclass, field

from rich.console import Console

from ..text import Row, Table, count, figure, print_lines, print_table

_RUNNERS_UP = 2
PIPED_WIDTH = 120
_NARROW = 130  # columns; a terminal with fewer would wrap each row many times
_SLOWER_FACTOR, _SLOWER_US = 2.0, 5.0  # a race has caches and a clock of its own, so small gaps mean nothing

# The parts of a call that are not ops.
BEFORE_GRAPHS = "guards and Python before the first graph"
BETWEEN_GRAPHS = "Python, guards and eager ops between and after graphs"
WRAPPERS = "the graphs' wrappers"
RUNTIME = "allocating and launching"
COPIES = "copies in and out"
EAGER_KERNELS = "PyTorch's kernels outside the graphs"
GAPS = "gaps between kernels"
OVERLAP = "kernels that overlap"


@dataclass(frozen=True)
class RunnerUp:
    kernel: str
    us: float
    weights_us: float  # 0 under `freeze`

    def __str__(self) -> str:
        weights = f" + {figure(self.weights_us)} for weights" if self.weights_us else ""
        return f"{self.kernel}: {figure(self.us)}{weights}"


@dataclass(frozen=True)
class Op:
    """One fused op, or one call into PyTorch. Times are microseconds for one run; None if not measured."""

    modules: tuple[str, ...]
    summary: str
    kernel: str
    reason: str  # "record", "race", "heuristic", "fallback" or "support"
    us: float | None
    calls: int = 1  # runs in one call of the model
    race_us: float | None = None
    runners_up: tuple[RunnerUp, ...] = ()
    roofline_us: float | None = None
    fallback_reason: str = ""
    source: str = ""  # the line that it came from
    raced_at_this_size: bool = True  # and not at a typical one of its range
    kernel_names: tuple[str, ...] = ()  # as in torch.profiler, and in a dump
    untuned: bool = False  # it has several candidates, and none was timed
    float32_products: bool = False
    outside_cuda_graph: bool = False
    only_copies: bool = False

    @property
    def total_us(self) -> float:
        return (self.us or 0) * self.calls

    @property
    def slower_than_raced(self) -> bool:
        if self.us is None or self.race_us is None or not self.raced_at_this_size:
            return False
        return self.us > max(_SLOWER_FACTOR * self.race_us, self.race_us + _SLOWER_US)


@dataclass(repr=False)
class Explanation:
    device: str
    on_gpu: bool
    call_us: float
    graphs: int
    cuda_graphs: int
    ops: list[Op] = field(default_factory=list)
    weights_us: float = 0.0  # in each call, on work that depends on the weights alone
    graph_breaks: list[str] = field(default_factory=list)
    refused_captures: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    overheads: dict[str, float] = field(default_factory=dict)  # in each call; what overlaps is negative
    eager_us: float | None = None
    training: bool = False
    sizes: list[str] = field(default_factory=list)  # the range that served each, or the line that pinned it

    @property
    def total_us(self) -> float:
        return sum(op.total_us for op in self.ops) + self.weights_us

    @property
    def unattributed_us(self) -> float:
        """Negative if the parts, which are measured apart, take longer than the call."""
        return self.call_us - self.total_us - sum(self.overheads.values())

    def share(self, us: float) -> str:
        return f"{us / self.call_us:.1%}"

    def show(self, console: Console) -> None:
        replayed = f", {self.cuda_graphs} replayed as a CUDA graph" if self.on_gpu else ""
        in_eager = "" if self.eager_us is None else f", and in eager {figure(self.eager_us)} µs"
        where = f"{count(self.graphs, 'graph')} on {self.device}{replayed}."
        print_lines(console, [where, f"One call takes {figure(self.call_us)} µs{in_eager}."])
        if self.ops:
            print_table(console, self._table(brief=console.width < _NARROW))
        fallbacks = Counter((op.kernel, op.fallback_reason) for op in self.ops if op.fallback_reason)
        sources = {(op.kernel, op.fallback_reason): f", at {op.source}" for op in reversed(self.ops) if op.source}
        left = [f"{op[0]} ({count(times, 'place')}): {op[1]}{sources.get(op, '')}" for op, times in fallbacks.items()]
        sections = {"Sizes": self.sizes, "Left to PyTorch": left, "Failures": self.failures, "Advice": self.advice}
        for title, lines in sections.items():
            if lines:
                print_lines(console, ["", title], "bold")
                print_lines(console, [f"- {line}" for line in lines])

    def __repr__(self) -> str:
        text = io.StringIO()
        self.show(Console(file=text, width=PIPED_WIDTH, force_jupyter=False, color_system=None))
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _table(self, *, brief: bool) -> Table:
        parts = {"preparing weights": self.weights_us, **self.overheads}
        timed = [(op.total_us, self._op_row(op, brief)) for op in self.ops]
        timed += [(us, self._part_row(name, us)) for name, us in parts.items() if us]
        rows = [row for _, row in sorted(timed, key=lambda pair: -pair[0])]
        rows.append(self._part_row("not attributed", self.unattributed_us))
        notes = []
        if any(op.slower_than_raced for op in self.ops):
            notes.append("! marks an op that is much slower in the model than it was in its race.")
        if brief:
            notes.append("A wider terminal, or COLUMNS=200, also gets each kernel's config and its race.")
        return Table("The call, slowest part first", rows, notes, text_columns=4 if brief else 5)

    def _part_row(self, name: str, us: float) -> Row:
        us = round(us, 2) + 0.0  # a remainder may be a rounding error of either sign
        cells = {"Op": name, "µs": ("-" if us < 0 else "") + figure(abs(us)), "Share": self.share(us)}
        return dict.fromkeys(self._op_row(self.ops[0], brief=True)) | cells  # the columns keep an op's order

    def _op_row(self, op: Op, brief: bool) -> Row:
        first, *others = op.modules or [""]
        kernel = "PyTorch" if op.reason in ("fallback", "support") and not op.kernel_names else op.kernel
        return {
            "Module": f"{first} +{len(others)}" if others else first,
            "Op": op.summary + (f", run {op.calls} times" if op.calls > 1 else ""),
            "Kernel": kernel.partition(" ")[0] if brief else kernel,
            "Why": op.reason,
            "Runners-up, µs": None if brief else "; ".join(map(str, op.runners_up[:_RUNNERS_UP])),
            "Race µs": None if brief or op.race_us is None else figure(op.race_us),
            "µs": "" if op.us is None else ("! " if op.slower_than_raced else "") + figure(op.us),
            "Share": self.share(op.total_us),
            "Roofline": f"{op.roofline_us / op.us:.0%}" if op.us and op.roofline_us else "",
        }
