"""An op without a rule. Its parts are PyTorch's decomposition of it, and the call into PyTorch is their rival."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...ir.steps import Call
from . import Group, Pattern


@dataclass(frozen=True, eq=False)
class Decomposed(Pattern):
    """On the CPU, some parts may be calls that check indices."""

    call: Call
    label = "Decomposed"

    def key_terms_of(self, group: Group) -> dict[str, Any]:
        """A call's function may print with its address, which differs in each process."""
        parts = tuple((part.name, *part.args) if isinstance(part, Call) else part for part in group.parts)
        return {"op": self.call.name, "operands": tuple(self.call.inputs()), "parts": parts, "results": group.results}

    def summary_of(self, group: Group) -> str:
        return self.call.summary()
