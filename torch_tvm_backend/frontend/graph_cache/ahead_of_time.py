"""`torch.compile(...).aot_compile()`: a saved graph, with the files that it needs, as one string of bytes."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...cache import artifacts
from ...compat.dynamo import SerializableCallable
from ...dispatch.background import background
from ...errors import CompileError
from ...options import Options, default_cache_dir
from ...toolchain.requirements import import_tvm


class CompiledAheadOfTime(SerializableCallable):
    def __init__(self, graph: Any, options: Options) -> None:
        self._graph, self._options, self._run = graph, options, graph.unwrapped()
        graph.stand_in = None  # Dynamo's graph is not saved

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self._run(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: CompiledAheadOfTime) -> bytes:
        from .keys import machine_key

        graph, options = fn._graph, fn._options
        files = artifacts.contents(options.cache_dir, graph.archive.files)
        return pickle.dumps(
            (graph.key, graph.header.info.device, options, machine_key([graph.header.info.device]), files)
        )

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> CompiledAheadOfTime:
        import_tvm()
        from .keys import machine_key
        from .saved import SavedGraph

        key, device, options, machine, files = pickle.loads(data)
        if machine != machine_key([device]):
            raise CompileError(
                "this function was compiled for another kind of device, or by another release of torch-tvm-backend, "
                "TVM or PyTorch. Run aot_compile again here."
            )
        options = replace(options, cache_dir=default_cache_dir().absolute())
        for name, content in files.items():
            artifacts.restore(options.cache_dir, name, content)
        if (graph := SavedGraph.load(key, device, options)) is None:
            raise CompileError(f"torch-tvm-backend could not load this function's kernels from {options.cache_dir}")
        return cls(graph, options)


def compiled_ahead_of_time(graph: Any, example_inputs: Sequence[Any], options: Options) -> CompiledAheadOfTime:
    """Compiles for the examples' shapes now, without running the graph."""
    if graph is not None:
        graph.runner_for([x.node.hint if isinstance(x, torch.SymInt) else x for x in example_inputs])
        background.wait()
    if graph is None or not graph.is_saved:
        raise CompileError(
            "torch-tvm-backend cannot save this graph for aot_compile. It has to be compiled under torch.no_grad(), "
            "use only PyTorch's own ops and plain tensors, and return no view of an input."
        )
    return CompiledAheadOfTime(graph, options)
