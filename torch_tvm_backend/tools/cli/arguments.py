"""The arguments that every command with a MODEL shares."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from torch_tvm_backend.input_errors import InputError
from torch_tvm_backend.options import parse_options
from torch_tvm_backend.tools.cli.console import configure_logging
from torch_tvm_backend.tools.models import parsing
from torch_tvm_backend.tools.models.specs import SPEC_FORMS, ModelRequest, split_spec

Model = Annotated[str, typer.Argument(metavar="MODEL", help=f"It is {SPEC_FORMS}.", show_default=False)]
Models = Annotated[list[str] | None, typer.Argument(metavar="MODEL", help=f"Each is {SPEC_FORMS}.", show_default=False)]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Log each step, with the compilers' own output.")]
_SHAPE_HELP = (
    "The input's shape, such as 1x3x224x224. Join several inputs with +. Each may have a dtype, and integers a limit,"
    " as in 1x128:int64:30522. Sizes may be ranges, as in 1..16x8..512. Repeat for one run per shape."
)


@dataclass
class ModelFlags:
    shape: Annotated[list[str] | None, typer.Option("--shape", metavar="SHAPE", help=_SHAPE_HELP)] = None
    batch: Annotated[str | None, typer.Option(metavar="N,N,...", help="One run for each of these batch sizes.")] = None
    dtype: Annotated[
        str | None, typer.Option("--dtype", metavar="DTYPE", help="fp32, fp16, bf16 or fp64. Default: the model's own.")
    ] = None
    device: Annotated[
        str | None, typer.Option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N. Default: a GPU, if any.")
    ] = None
    options: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE,...", help="The tvm backend's options, such as freeze=true.")
    ] = None
    pretrained: Annotated[
        bool, typer.Option("--pretrained", help="Load the published weights of a torchvision:, timm: or hf: model.")
    ] = False
    verbose: Verbose = False

    def __post_init__(self) -> None:
        self.dtype = None if self.dtype is None else parsing.parse_dtype(self.dtype)
        self.device = None if self.device is None else parsing.parse_device(self.device)
        self.backend_options = parsing.parse_options(",".join(self.options)) if self.options else {}
        parse_options(self.backend_options)  # for its errors

    def requests(self, specs: Sequence[str], train: bool = False) -> list[ModelRequest]:
        """One for each combination of model, shape and batch size."""
        for spec in specs:
            split_spec(spec)
        requests = [
            ModelRequest(spec, inputs, self.dtype, self.device, batch, train, self.pretrained)
            for spec in specs
            for inputs in [parsing.parse_inputs(text) for text in self.shape or ()] or [()]
            for batch in ([None] if self.batch is None else parsing.parse_batches(self.batch))
        ]
        if any(request.batch and request.has_ranges for request in requests):
            raise InputError("--batch does not go with a range; put the batch sizes in --shape, as in 1..16x8..512")
        return list(dict.fromkeys(requests))


def with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads flags off a signature, so the fields of `ModelFlags` take the place of the first parameter."""
    shared, (_, *own) = inspect.signature(ModelFlags).parameters, inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(**given: Any) -> None:
        configure_logging(given["verbose"])
        command(ModelFlags(**{name: given.pop(name) for name in shared}), **given)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*shared.values(), *own)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run
