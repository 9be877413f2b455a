"""The arguments that every command with a MODEL shares."""

from collections.abc import Sequence
from typing import Annotated

import typer

from torch_tvm_backend import options
from torch_tvm_backend.input_errors import InputError
from torch_tvm_backend.tools.models.parsing import (
    OptionValue,
    parse_batches,
    parse_device,
    parse_dtype,
    parse_inputs,
    parse_options,
    split_ranges,
)
from torch_tvm_backend.tools.models.specs import SPEC_FORMS, ModelRequest, split_spec

Model = Annotated[str, typer.Argument(metavar="MODEL", help=f"It is {SPEC_FORMS}.", show_default=False)]
Models = Annotated[list[str] | None, typer.Argument(metavar="MODEL", help=f"Each is {SPEC_FORMS}.", show_default=False)]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="SHAPE",
        help="The input's shape, such as 1x3x224x224. Join several inputs with +. Each may have a dtype, and "
        "integers a limit, as in 1x128:int64:30522. Sizes may be ranges, as in 1..16x8..512. "
        "Repeat for one run per shape.",
    ),
]
Batches = Annotated[
    str | None, typer.Option("--batch", metavar="N,N,...", help="One run for each of these batch sizes.")
]
Dtype = Annotated[
    str | None, typer.Option("--dtype", metavar="DTYPE", help="fp32, fp16, bf16 or fp64. Default: the model's own.")
]
Device = Annotated[
    str | None, typer.Option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N. Default: a GPU if there is one.")
]
BackendOptions = Annotated[
    list[str] | None,
    typer.Option("--options", metavar="NAME=VALUE,...", help="Options for the tvm backend, such as freeze=true."),
]
Pretrained = Annotated[
    bool, typer.Option("--pretrained", help="Load the published weights of a torchvision:, timm: or hf: model.")
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Log each step, with the compilers' own output.")]


def model_requests(
    specs: Sequence[str],
    shapes: Sequence[str] | None,
    batches: str | None,
    dtype: str | None,
    device: str | None,
    pretrained: bool = False,
) -> list[ModelRequest]:
    """One request for each combination of model, shape and batch size."""
    for spec in specs:
        split_spec(spec)
    shape_sets = [(*parse_inputs(top), ranges) for top, ranges in map(split_ranges, shapes or ())] or [((), (), ())]
    if batches is not None and any(ranges for _, _, ranges in shape_sets):
        raise InputError("--batch does not go with a range; put the batch sizes in --shape, as in 1..16x8..512")
    batch_sizes = (None,) if batches is None else parse_batches(batches)
    dtype = None if dtype is None else parse_dtype(dtype)
    device = None if device is None else parse_device(device)
    requests = (
        ModelRequest(spec, shape_set, dtype, device, batch, input_types=types, pretrained=pretrained, ranges=ranges)
        for spec in specs
        for shape_set, types, ranges in shape_sets
        for batch in batch_sizes
    )
    return list(dict.fromkeys(requests))


def backend_options(texts: Sequence[str] | None) -> dict[str, OptionValue]:
    chosen = {name: value for text in texts or () for name, value in parse_options(text).items()}
    options.parse_options(chosen)  # for its errors
    return chosen
