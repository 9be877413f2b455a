"""`torch-tvm warmup`."""

import itertools
import time
from collections.abc import Iterator
from typing import Annotated

import typer

from torch_tvm_backend.cache import inventory
from torch_tvm_backend.options import parse_options
from torch_tvm_backend.tools.cli.arguments import ModelFlags, Models, with_model_flags
from torch_tvm_backend.tools.cli.console import print_error
from torch_tvm_backend.tools.durations import parse_duration
from torch_tvm_backend.tools.models import InputError

EXAMPLES = """\b
Examples:
  torch-tvm warmup torchvision:resnet50 --dtype fp16 --batch 1,8 --budget 5m
  torch-tvm warmup net.py:build --options freeze=true --ray auto
  torch-tvm warmup hf:bert --shape 1..16x8..512
  torch-tvm warmup --imported
"""


@with_model_flags
def warmup(
    flags: ModelFlags,
    models: Models = None,
    budget: Annotated[str, typer.Option(metavar="TIME", help="For all models together, such as 90s or 1h.")] = "5m",
    imported: Annotated[
        bool, typer.Option("--imported", help="Tune the workloads that `cache import` recovered from old logs.")
    ] = False,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Spread the work over this Ray cluster.")] = None,
) -> None:
    """Search for a model's fastest kernels, and keep them in the cache.

    Stop it at any time. Running it again goes on from there.
    """
    start, seconds = time.monotonic(), parse_duration(budget)
    if not models and not imported:
        raise InputError("no MODEL was given; name one, as in torch-tvm warmup torchvision:resnet18")
    requests = flags.requests(models or ())
    chosen = parse_options(flags.backend_options)

    from torch_tvm_backend.tools.models.loader import load_request, resolve_device
    from torch_tvm_backend.tools.warming.imported import as_call
    from torch_tvm_backend.tools.warming.run import Call, warm

    workloads = list(inventory.workloads(chosen.cache_dir)) if imported else []
    if imported and not workloads:
        raise InputError(f"{chosen.cache_dir} has no imported workloads; run torch-tvm cache import LOG first")
    calls: Iterator[Call] = itertools.chain(
        ((model.module, model.traffic or model.inputs) for model in map(load_request, requests)),
        (as_call(workload, resolve_device(flags.device), flags.dtype) for workload in workloads),
    )
    try:
        print(warm(calls, chosen, start, seconds, ray=ray, progress=not flags.verbose))
    except KeyboardInterrupt:
        print_error("interrupted; finished trials are saved, and the same command goes on from here")
        raise typer.Exit(130) from None
