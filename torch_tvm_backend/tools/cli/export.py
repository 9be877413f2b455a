"""`torch-tvm export`."""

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
  torch-tvm export model.pt2 --device cpu -o model.so
"""


@with_model_flags
def export(
    flags: ModelFlags,
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.so", help="The file to write.")],
) -> None:
    """Write a model as a TVM module that runs without PyTorch.

    Several shapes or batch sizes share one file and one set of weights.
    """
    requests = flags.requests([model])
    if any(request.has_ranges for request in requests):
        raise InputError("an export takes fixed shapes; repeat --shape for each one, in place of a range")
    if output.suffix != ".so" or not output.parent.is_dir() or output.is_dir():
        raise InputError(f"cannot write {output}; name a file that ends in .so, in a folder that exists")

    from torch_tvm_backend.exporting import stages
    from torch_tvm_backend.tools.models.blueprint import KeywordCall
    from torch_tvm_backend.tools.models.loader import load_request

    first = load_request(requests[0])
    module: Any = first.module
    examples: list[Any] = [first.inputs, *(load_request(each).inputs for each in requests[1:])]
    if isinstance(module, KeywordCall) and len(module.names) == len(first.inputs):  # so the inputs keep their names
        module, examples = module.module, [dict(zip(module.names, each, strict=True)) for each in examples]
    with as_input_error(f"cannot write {output}", "check its permissions and free space", OSError):
        manifest = read_manifest(stages.export(module, examples, output, flags.backend_options))
    for path in [output] if manifest["weights"] == "embedded" else [output, weights_beside(output)]:
        print(f"Wrote {path}, {path.stat().st_size / 1e6:.1f} MB")
    print(f"It runs on {manifest['device']} ({manifest['arch']}), and matches eager.")
    for signature in map(Signature, manifest["functions"]):
        print(f"  {signature.name}{signature}")
