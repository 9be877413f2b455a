"""The table of lowering rules, by overload name."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

Rule = Callable[..., Any]
RuleT = TypeVar("RuleT", bound=Rule)

NO_RULE = "no lowering"
RULES: dict[str, Rule] = {}
SIZED_BY_DATA: set[Rule] = set()
# Export tries these, in this order, for a call that `RULES` leaves to PyTorch.
PLAIN_RULES: dict[str, Rule] = {}
DECOMPOSITIONS: dict[str, Rule] = {}


class Declined(Exception):
    """The rule does not cover this use of the op, so PyTorch runs it. The message says why."""


def full_name(overload: str) -> str:
    """ "relu" and "add.Tensor" are ATen's; another namespace is given as in "torchvision::nms"."""
    namespace, _, name = overload.rpartition("::")
    return f"{namespace or 'aten'}.{name if '.' in name else name + '.default'}"


def rule_name(op: Any) -> str:
    """A higher-order op prints without its namespace."""
    return full_name(f"higher_order::{op}") if getattr(op, "namespace", "") == "higher_order" else str(op)


def lowers(*overloads: str, sized_by_data: bool = False) -> Callable[[RuleT], RuleT]:
    """A rule takes a Builder and the op's arguments, with views for tensors, and returns the op's views.

    It may return None for a result that it does not compute; the op is then lowered only where that is unused.
    If its result is `sized_by_data`, it ends in a call into PyTorch, and returns that call's opaque value.
    """

    def register(rule: RuleT) -> RuleT:
        RULES.update(dict.fromkeys(map(full_name, overloads), rule))
        if sized_by_data:
            SIZED_BY_DATA.add(rule)
        return rule

    return register


def _entered_in(table: dict[str, Rule], *overloads: str) -> Callable[[RuleT], RuleT]:
    def register(rule: RuleT) -> RuleT:
        table.update(dict.fromkeys(map(full_name, overloads), rule))
        return rule

    return register


lowers_plainly = partial(_entered_in, PLAIN_RULES)
decomposes = partial(_entered_in, DECOMPOSITIONS)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)
