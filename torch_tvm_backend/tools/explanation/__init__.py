"""What became of each op of a model, where the time goes, and what to do about it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...toolchain.requirements import import_tvm
from .report import Explanation


def explain(
    model: Callable[..., Any],
    *inputs: Any,
    options: Mapping[str, Any] | None = None,
    dump: str | os.PathLike[str] | None = None,
) -> Explanation:
    """Compile `model` with the backend's `options`, and time each op on `inputs`. Print the result to read it.

    The model is called many times, without gradients. `dump` names a folder for the Relax, TIR and CUDA source.
    Like `torch._dynamo.explain`, this resets Dynamo, so functions that were compiled earlier will compile again.
    """
    import_tvm()
    from .gather import gather

    return gather(model, inputs, options or {}, None if dump is None else Path(dump))
