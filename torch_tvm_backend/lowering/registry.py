"""The table of lowering rules, by overload name."""

from collections.abc import Callable
from typing import Any, TypeVar

Rule = Callable[..., Any]
RuleT = TypeVar("RuleT", bound=Rule)

RULES: dict[str, Rule] = {}
SIZED_BY_DATA: set[Rule] = set()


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


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)
