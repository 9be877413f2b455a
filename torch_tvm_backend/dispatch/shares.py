"""Which of a graph's ops take too little of its time on a GPU to be worth a thorough race."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from ..ir.canonical import Canonical
from ..ir.instances import typical
from ..ir.steps import Loop, Step
from ..ir.view import Buffer, View

_MINOR_SHARE = 1 / 16
_FLOPS_PER_BYTE, _BYTES_PER_LAUNCH = 150, 2**23  # of equal time


def bytes_moved(step: Step) -> int:
    """Each element counts once. A loop that picks rows from a table reads no more elements than it has points."""
    most = math.prod(step.shape) if isinstance(step, Loop) else math.inf
    touched: Counter[Buffer] = Counter()
    for view in (*step.inputs(), *step.outputs()):
        if isinstance(view, View):
            touched[view.buffer] += int(min(view.distinct, most)) * view.itemsize
    return sum(min(size, buffer.nbytes) for buffer, size in touched.items())


def _work(step: Step) -> float:
    """Its time, roughly, as the bytes that could be copied meanwhile."""
    step = typical(step)
    flops = sum(getattr(part, "flops", 0) for part in step.members)
    return _BYTES_PER_LAUNCH + max(bytes_moved(step), flops / _FLOPS_PER_BYTE)


def minor_ops(forms: Sequence[Canonical[Step]]) -> set[str]:
    """The texts of those, from a form for each of the graph's steps."""
    counts, steps = Counter(form.text for form in forms), {form.text: form.step for form in forms}
    work = {text: counts[text] * _work(step) for text, step in steps.items()}
    least = _MINOR_SHARE * sum(work.values())
    return {text for text, each in work.items() if each < least}
