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
  torch-tvm export torchvision:resnet18 --dtype fp16 --target sm_87+aarch64 -o orin.so
"""
_TARGET_HELP = (
    "Another machine: x86-64-v2, -v3 or -v4, aarch64, a GPU such as sm_75, or a pair such as sm_87+aarch64. "
    "For int8 there are also x86-64-v3+vnni, x86-64-v4+vnni and aarch64+dotprod."
)
_KEEP_HELP = "With --target, store the example's own inputs for `check`, and not made-up ones."


@with_model_flags
def export(
    flags: ModelFlags,
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.so", help="The file to write.")],
    target: Annotated[str | None, typer.Option("--target", metavar="TARGET", help=_TARGET_HELP)] = None,
    keep_inputs: Annotated[bool, typer.Option("--keep-inputs", help=_KEEP_HELP)] = False,
) -> None:
    """Write a model as a TVM module that runs without PyTorch.

    A size in --shape may be a range. Several shapes or batch sizes share one file and one set of weights.
    """
    if target is not None:
        if flags.device not in (None, "cpu"):
            raise InputError("with --target the model stays on the CPU; leave --device out")
        flags.device = "cpu"
    requests = flags.requests([model])
    if output.suffix != ".so" or not output.parent.is_dir() or output.is_dir():
        raise InputError(f"cannot write {output}; name a file that ends in .so, in a folder that exists")

    from torch_tvm_backend.exporting import grid, stages
    from torch_tvm_backend.toolchain.destinations import parse_destination
    from torch_tvm_backend.tools.models.blueprint import KeywordCall, tensors_in
    from torch_tvm_backend.tools.models.loader import load_request

    if target is not None:
        parse_destination(target).cross_compiler()  # for their errors, before the model is loaded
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
        stages.export_module(module, examples, output, flags.backend_options, grid_for, target, keep_inputs)
    manifest = read_manifest(output)
    for path in [output] if manifest["weights"] == "embedded" else [output, weights_beside(output)]:
        print(f"Wrote {path}, {path.stat().st_size / 1e6:.1f} MB")
    print(
        stages.not_run(output, manifest) or f"It runs on {manifest['device']} ({manifest['arch']}), and matches eager."
    )
    for signature in map(Signature, manifest["functions"]):
        print(f"  {signature.name}{signature}")
