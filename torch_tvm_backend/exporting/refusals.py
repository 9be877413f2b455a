"""The one error that lists what an exported module would need PyTorch for."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import ExportError
from ..ir.steps import Call, Origin, Step
from ..ir.view import Opaque
from .padding import HINT, NMS


def _causes(steps: Sequence[Step]) -> list[Step]:
    """Without those that only go on with a value which no kernel can hold, such as one whose size depends on data."""
    made = {value for step in steps for value in step.writes() if isinstance(value, Opaque)}
    return [step for step in steps if made.isdisjoint(step.reads())]


def _reason(step: Step) -> str:
    if isinstance(step, Call):
        return step.fallback_reason or "it ends in a call into PyTorch"
    return f"only a library runs {step.summary()}"


def _line(op: str, steps: Sequence[Step]) -> str:
    step = max(steps, key=lambda step: bool(getattr(step, "fallback_reason", "")))  # a call may bring a copy along
    origin = next(iter(step.origins), Origin("", op))
    others = len({each.origins[0].node for each in steps if each.origins} - {origin.node})
    where = f" in {origin.module}" * bool(origin.module) + f", at {origin.source}" * bool(origin.source)
    return f"{op} ({_reason(step)}){where}" + f", and {others} more" * bool(others)


def refusal(steps: Sequence[Step], hint: str) -> ExportError:
    by_op: dict[str, list[Step]] = {}
    for step in _causes(steps):
        by_op.setdefault(step.origins[0].op if step.origins else step.summary(), []).append(step)
    listed = "".join(f"\n  {_line(*pair)}" for pair in by_op.items())
    hint += f"\n{HINT}" * any(op.startswith(NMS) for op in by_op)
    return ExportError(f"cannot export the model, because these ops need PyTorch:{listed}{hint}")
