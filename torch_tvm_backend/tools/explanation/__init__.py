"""What became of each op of a model, where the time goes, and what to do about it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...toolchain.requirements import import_tvm
from ..models.keywords import split_inputs
from .report import Explanation


def explain(
    model: Callable[..., Any],
    *inputs: Any,
    options: Mapping[str, Any] | None = None,
    dump: str | os.PathLike[str] | None = None,
    train: bool = False,
    **keywords: Any,
) -> Explanation:
    """Compile `model` with the backend's `options`, and time each op on `inputs`. Print the result to read it.

    Inputs may also be given by name, or as one mapping such as a tokenizer's. Axes that are marked as dynamic are
    compiled so. With `train`, gradients are on, and `model` is a function that takes a whole training step. It is
    called many times. `dump` names a folder for the Relax, TIR and CUDA source. Like `torch._dynamo.explain`, this
    resets Dynamo, so other functions compile again.
    """
    import_tvm()
    from .gather import gather

    inputs, keywords = split_inputs(model, inputs, keywords)
    return gather(model, inputs, options or {}, None if dump is None else Path(dump), keywords=keywords, train=train)
