"""What the tests of attention share."""

import emulator
import torch
from support import compile_and_run, only_family
from torch._dynamo.backends.common import aot_autograd

from torch_tvm_backend import compiler
from torch_tvm_backend.ops.attention import Attention
from torch_tvm_backend.options import parse_options


def run_on(family, function, *args, pick=None, **options):
    with only_family(family, pick):
        run = compile_and_run(function, *args, tune="off", **options)
    assert run.kernels[family] >= 1 and not run.fallbacks
    return run


def attention_steps(steps):
    return [step for step in steps if isinstance(step, Attention)]


def optimized_steps(function, *args, **kwargs):
    """The steps that reach the dispatcher on a GPU. No kernel is built: the graph runs in PyTorch."""
    steps = []

    def backend(module, _):
        def run(inputs):  # outside the tracer's fake mode, as the real backend compiles
            cpu, options = torch.device("cpu"), parse_options(None, None)
            steps.extend(compiler.optimized(module, cpu, emulator.small_gpu(), options, ()).steps)
            return module(*inputs)

        run._boxed_call = True
        return run

    with torch.no_grad():
        torch.compile(function, backend=aot_autograd(fw_compiler=backend), fullgraph=True)(*args, **kwargs)
    return steps
