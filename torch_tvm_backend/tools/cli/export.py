"""`torch-tvm export`."""

import itertools
from pathlib import Path
from typing import Annotated, Any

import typer

from torch_tvm_backend.executor.file_format import read_manifest, weights_beside
from torch_tvm_backend.executor.signatures import Signature
from torch_tvm_backend.input_errors import as_input_error
from torch_tvm_backend.tools.cli.arguments import Model, ModelFlags, with_model_flags
from torch_tvm_backend.tools.models import InputError

EXAMPLES = """\b
Examples:
  torch-tvm export torchvision:resnet50 --dtype fp16 --batch 1,8 -o resnet50.so
  torch-tvm export hf:bert --shape 1..32x1..512 -o bert.so
  torch-tvm export model.pt2 --device cpu -o model.so
"""


@with_model_flags
def export(
    flags: ModelFlags,
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.so", help="The file to write.")],
) -> None:
    """Write a model as a TVM module that runs without PyTorch.

    A size in --shape may be a range. Several shapes or batch sizes share one file and one set of weights.
    """
    requests = flags.requests([model])
    if output.suffix != ".so" or not output.parent.is_dir() or output.is_dir():
        raise InputError(f"cannot write {output}; name a file that ends in .so, in a folder that exists")

    from torch_tvm_backend.exporting import grid, stages
    from torch_tvm_backend.tools.models.blueprint import KeywordCall, tensors_in
    from torch_tvm_backend.tools.models.loader import load_request

    first = load_request(requests[0])
    module: Any = first.module
    inputs, traffic = zip(
        *((each.inputs, each.traffic) for each in itertools.chain([first], map(load_request, requests[1:]))),
        strict=True,
    )
    inner, names = (module.module, module.names) if isinstance(module, KeywordCall) else (module, ())
    keeps_own_ranges = model.endswith(".pt2") and not (flags.shape or flags.batch)
    examples: list[Any] = list(inputs)
    if names and len(names) == len(first.inputs):  # so the inputs keep their names
        module, examples = inner, [dict(zip(names, each, strict=True)) for each in inputs]

    def grid_for(number: int, example: Any) -> grid.Grid:
        if not traffic[number]:
            return grid.grid_with(module, example, grid.axes_of_program(inner) if keeps_own_ranges else [])
        # Export has put keywords in the order of the model's parameters.
        in_order = [example.kwargs[name] for name in names] if example.kwargs else example
        return grid.Grid(module, example, zip(tensors_in(in_order), traffic[number].axes, strict=True))

    with as_input_error(f"cannot write {output}", "check its permissions and free space", OSError):
        manifest = read_manifest(stages.export_module(module, examples, output, flags.backend_options, grid_for))
    for path in [output] if manifest["weights"] == "embedded" else [output, weights_beside(output)]:
        print(f"Wrote {path}, {path.stat().st_size / 1e6:.1f} MB")
    print(f"It runs on {manifest['device']} ({manifest['arch']}), and matches eager.")
    for signature in map(Signature, manifest["functions"]):
        print(f"  {signature.name}{signature}")
