"""Filling the cache ahead of time."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from ...input_errors import InputError
from ...options import parse_options
from ..durations import parse_duration
from ..models import load
from ..models.blueprint import KeywordCall, split_inputs
from ..models.traffic import Traffic, axes_of_dynamic_shapes
from .report import Report
from .run import warm, with_varying_axes


def warmup(
    model: Callable[..., Any] | str,
    inputs: Any = None,
    *,
    dynamic_shapes: Any = None,
    budget: str | float = "5m",
    options: Mapping[str, Any] | None = None,
    ray: str | None = None,
    progress: bool = True,
    **keywords: Any,
) -> Report:
    """Search for the model's fastest kernels, and keep them in the cache for `torch.compile(backend="tvm")`.

    `model` is a module, a function, or a MODEL as the command line takes it, such as "torchvision:resnet18".
    `inputs` is a tensor, a tuple of arguments or a mapping of them by name, or a list of these for several shapes.
    Further keywords are inputs too. `dynamic_shapes` gives ranges of sizes, as in `torch.export`, each with a maximum.
    `budget` is seconds, or text such as "90s" or "5m". `options` are those that you will give to `torch.compile`.
    `ray` is the address of a Ray cluster to spread the work over.
    """
    start, seconds, chosen = time.monotonic(), parse_duration(budget), parse_options(options)
    if isinstance(model, str):
        loaded = load(model)
        model, inputs = loaded.module, loaded.inputs if inputs is None else inputs
    inputs = () if inputs is None and keywords else inputs
    if not callable(model) or inputs is None or (isinstance(inputs, list) and not inputs):
        raise InputError("warmup needs a module or a function and its inputs, as in warmup(model, (x,))")
    calls = []
    for each in inputs if isinstance(inputs, list) else [inputs]:
        positional, named = split_inputs(model, each if isinstance(each, tuple) else (each,), keywords)
        calls.append((KeywordCall(model, list(named)) if named else model, (*positional, *named.values())))
    if dynamic_shapes is None:
        return warm(calls, chosen, start, seconds, ray=ray, progress=progress, unsearched=with_varying_axes(calls))
    ranged = [(call, Traffic(args, axes_of_dynamic_shapes(call, args, dynamic_shapes))) for call, args in calls]
    return warm(ranged, chosen, start, seconds, ray=ray, progress=progress)
