"""Contenders that export the model to a file, and run that."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_tvm_backend
from torch_tvm_backend.axes import Axes
from torch_tvm_backend.tools.bench.contenders import AOT_INDUCTOR, EXPORTED, ONNX_RUNTIME, Contender
from torch_tvm_backend.tools.models.blueprint import Inputs

Runner = Callable[..., Any]


def _exported(module: nn.Module, inputs: Inputs, axes: Sequence[Axes], contender: Contender, folder: Path) -> Runner:
    from torch_tvm_backend.exporting import grid, stages

    path = stages.export_module(
        module, inputs, folder / "model.so", contender.options, lambda _, example: grid.grid_with(module, example, axes)
    )
    return torch_tvm_backend.load(path)


def _aot_inductor(module: nn.Module, inputs: Inputs, contender: Contender, folder: Path) -> Runner:
    settings = {"freezing": True, **contender.options}
    package = torch._inductor.aoti_compile_and_package(
        torch.export.export(module, inputs), package_path=str(folder / "model.pt2"), inductor_configs=settings
    )
    return torch._inductor.aoti_load_package(package)


def _onnx_runtime(module: nn.Module, inputs: Inputs, contender: Contender, folder: Path) -> Runner:
    import onnxruntime as runtime

    device = tree_leaves(inputs)[0].device
    provider = "CUDAExecutionProvider" if device.type == "cuda" else "CPUExecutionProvider"
    if provider not in runtime.get_available_providers():
        raise RuntimeError("this ONNX Runtime has no CUDA; replace it with: pip install onnxruntime-gpu")
    torch.onnx.export(module, inputs, folder / "model.onnx", dynamo=True, verbose=False)
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    provider_options = {"device_id": device.index} if device.type == "cuda" else {}
    session = runtime.InferenceSession(
        folder / "model.onnx", settings, providers=[(provider, {**provider_options, **contender.options})]
    )
    names, results = ([each.name for each in some] for some in (session.get_inputs(), session.get_outputs()))

    def run(*arguments: Any) -> list[torch.Tensor]:
        """Through DLPack, so that no tensor is copied or leaves its device."""
        tensors = (leaf.contiguous() for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor))
        binding = session.io_binding()
        for name, tensor in zip(names, tensors, strict=True):
            binding.bind_ortvalue_input(name, runtime.OrtValue.from_dlpack(tensor))
        for name in results:
            binding.bind_output(name, device.type, device.index or 0)
        if device.type == "cuda":  # it has a stream of its own
            torch.cuda.current_stream(device).synchronize()
        session.run_with_iobinding(binding)
        return [torch.from_dlpack(value) for value in binding.get_outputs()]

    return run


_BUILDERS = {AOT_INDUCTOR: _aot_inductor, ONNX_RUNTIME: _onnx_runtime}


def build(module: nn.Module, inputs: Inputs, axes: Sequence[Axes], contender: Contender) -> Runner:
    """Each runtime has read the file, or made its own copy, once it has loaded it."""
    if axes and contender.backend != EXPORTED:
        raise NotImplementedError("it is exported for fixed shapes, and cannot take traffic")
    with tempfile.TemporaryDirectory(prefix="torch-tvm-bench-", ignore_cleanup_errors=True) as folder:
        if contender.backend == EXPORTED:
            return _exported(module, inputs, axes, contender, Path(folder))
        return _BUILDERS[contender.backend](module, inputs, contender, Path(folder))
