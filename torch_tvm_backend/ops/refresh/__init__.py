"""The step that keeps frozen weights true on a GPU, and the form of its table."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...ir.steps import Loop, Step
from ...ir.view import Opaque, View

ROW = 256  # samples that a group compares at once, one for each thread of its block


@dataclass(frozen=True)
class Recipes:
    """The distinct loops that prepare weights, in canonical form. Their buffers are no operands of the step."""

    loops: tuple[Loop, ...] = field(repr=False)
    text: str


@dataclass(frozen=True)
class TableForm:
    """A table of int64 words, in three parts:

    - for each group, `rows` rows of samples: a word's address, then its mask in the high half and its bits in the low;
      or with `samples_apart`, the address of those rows;
    - for each group the number of its first job, and last the count of all jobs;
    - for each job, the number of its recipe, then the address of each of that recipe's buffers.
    """

    groups: int
    rows: int
    jobs: int
    operands: int  # the most that a recipe has
    samples_apart: bool = False  # as they must be where programs share a group

    @property
    def starts(self) -> int:
        return self.groups * (1 if self.samples_apart else self.rows * ROW * 2)

    @property
    def first_job(self) -> int:
        return self.starts + self.groups + 1

    @property
    def size(self) -> int:
        return max(self.first_job + self.jobs * (1 + self.operands), self.rows * ROW * 2)


@dataclass(frozen=True, eq=False)
class Refresh(Step):
    """Compares samples of each group's weights with the table, and where one differs, redoes the group's jobs.

    It may write any prepared weight, so it precedes every other step. Without recipes it only takes the samples.
    """

    table: View
    form: TableForm
    recipes: Recipes

    def outputs(self) -> list[View | Opaque]:
        return [self.table]

    def summary(self) -> str:
        return "check for changed weights"
