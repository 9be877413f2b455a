"""`torch-tvm explain`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from torch_tvm_backend.input_errors import as_input_error
from torch_tvm_backend.toolchain.requirements import require_tvm_cuda
from torch_tvm_backend.tools.cli.arguments import Model, ModelFlags, with_model_flags
from torch_tvm_backend.tools.cli.console import results_console
from torch_tvm_backend.tools.models import InputError, ModelRequest
from torch_tvm_backend.tools.models.parsing import OptionValue
from torch_tvm_backend.tools.progress import progress_line
from torch_tvm_backend.tools.text import print_lines

EXAMPLES = """\b
Examples:
  torch-tvm explain torchvision:resnet18
  torch-tvm explain net.py:build --shape 8x3x64x64 --options freeze=true --dump source
"""


@with_model_flags
def explain(
    flags: ModelFlags,
    model: Model,
    dump: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write the Relax, TIR and CUDA source there.")
    ] = None,
    train: Annotated[bool, typer.Option("--train", help="Explain a training step, as bench --train takes it.")] = False,
) -> None:
    """Show each op's kernel and time, and how to gain more."""
    requests = flags.requests([model], train)
    if dump is not None:
        if len(requests) > 1:
            raise InputError("--dump takes one run; give one --shape and one --batch")
        with as_input_error(f"cannot make the folder {dump}", "give --dump another", OSError):
            dump.mkdir(parents=True, exist_ok=True)
    from torch_tvm_backend.tools.explanation.gather import gather
    from torch_tvm_backend.tools.explanation.report import PIPED_WIDTH
    from torch_tvm_backend.tools.models.loader import load_request, run_eagerly

    console = results_console(PIPED_WIDTH)
    for request in requests:
        with progress_line() as show:
            show(f"{request.name}: loading")
            loaded = load_request(request)
            run_eagerly(loaded)
            if loaded.device.type == "cuda":
                require_tvm_cuda()
            show(f"{request.name}: compiling and timing")
            how_to_tune = "--options tune=full" if train else _warmup_command(request, flags.backend_options)
            explanation = gather(loaded.module, loaded.inputs, {}, flags.backend_options, dump, train, how_to_tune)
        print_lines(console, [request.name], "bold")
        explanation.show(console)


def _warmup_command(request: ModelRequest, options: dict[str, OptionValue]) -> str:
    flags = {
        "--shape": "+".join(map(str, request.inputs)),
        "--batch": request.batch,
        "--dtype": request.dtype,
        "--device": request.device,
        "--options": ",".join(f"{name}={value}" for name, value in options.items() if name != "tune"),
    }
    given = [word for flag, value in flags.items() if value for word in (flag, str(value))]
    return shlex.join(["torch-tvm", "warmup", request.spec, *given, *(["--pretrained"] if request.pretrained else [])])
