"""The torch.compile backend: AOTAutograd in front, one CompiledGraph for each graph that it produces."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from ..options import Options, parse_options
from ..toolchain.requirements import import_tvm, require_tvm
from .aliasing import eager_on_overlap, kept_apart
from .transforms import forward_mode_is_on, recompile_when_forward_mode_changes

if TYPE_CHECKING:
    from .specialize import CompiledGraph


def _metadata() -> Any:
    """What AOTAutograd has found out about the graph that it is compiling."""
    context = torch._guards.TracingContext.try_get()
    return context and context.fw_metadata


def _compiled(graph: fx.GraphModule, options: Options) -> CompiledGraph:
    import_tvm()
    from .specialize import CompiledGraph  # only after tracing, during which `require_tvm` makes this import quicker

    return CompiledGraph(graph, options, meta.static_input_indices if (meta := _metadata()) else [], _written(graph))


def _written(graph: fx.GraphModule) -> list[int]:
    """The inputs that the graph writes, or AOTAutograd after it. Effect tokens come before them all."""
    infos = meta.input_info if (meta := _metadata()) else []
    first = len(graph.graph.find_nodes(op="placeholder")) - len(infos)
    return [first + number for number, info in enumerate(infos) if info.mutates_data]


def _mark_views_of_inputs(graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
    from ..lowering import VIEW_OF_INPUT

    meta, outputs = _metadata(), _outputs(graph)
    if not meta or len(meta.output_info) != len(outputs) or len(meta.input_info) != len(inputs):
        return
    for info, node in zip(meta.output_info, outputs, strict=True):
        if info.output_type.name in ("alias_of_input", "is_input") and isinstance(node, fx.Node):
            node.meta[VIEW_OF_INPUT] = info.base_idx


def _partition(*args: Any, **kwargs: Any) -> tuple[fx.GraphModule, ...]:
    import_tvm()
    from .training import partition

    return partition(*args, **kwargs)


def _outputs(module: fx.GraphModule) -> Any:
    return module.graph.output_node().args[0]


def _needs_no_wrapper(inputs: int) -> bool:
    """Whether AOTAutograd's runtime wrapper would only pass arguments through, and advance the version counters of
    those that the graph writes. It takes many microseconds a call."""
    meta = _metadata()
    if not meta or len(meta.input_info) != inputs or torch._C._is_any_autocast_enabled():
        return False
    mutates = any(info.mutation_type.name == "MUTATED_OUT_GRAPH" or info.mutates_metadata for info in meta.input_info)
    plain_outputs = all(info.output_type.name == "non_alias" and not info.dynamic_dims for info in meta.output_info)
    return plain_outputs and not (
        mutates or meta.tokens or meta.num_intermediate_bases or meta.grad_enabled_mutation is not None
    )


def _without_wrapper(compiled: CompiledGraph) -> Callable[..., Any]:
    run, written = compiled.call_unboxed, list(_metadata().mutated_graph_handled_indices_seen_by_autograd)

    def run_and_count(*args: Any) -> Sequence[Any]:
        torch.autograd.graph.increment_version(list(map(args.__getitem__, written)))
        return run(*args)

    return run_and_count if written else run


@contextlib.contextmanager
def _marked_as_compiling() -> Iterator[None]:
    """Else, in torch 2.11 and 2.12, compiled functions raise in all other threads while AOTAutograd traces."""
    if not hasattr(torch.compiler, "_is_compiling_flag"):  # it is gone from 2.16
        yield
        return
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    chosen = parse_options(options, mode)
    recompile_when_forward_mode_changes()
    if forward_mode_is_on():
        return module.forward
    require_tvm()
    from ..lowering.attention import unblock_fused_attention
    from .decompositions import training_decompositions

    unblock_fused_attention(module)
    training = replace(chosen, freeze=False)  # weights change at every step
    direct: list[Callable[..., Any]] = []
    written: list[int] = []
    ordinary = (
        all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in example_inputs) and not torch.is_grad_enabled()
    )
    ordinary = ordinary and not any(True for _ in (*module.parameters(), *module.buffers()))

    def inference(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        _mark_views_of_inputs(graph, inputs)
        written.extend(_written(graph))
        compiled = _compiled(graph, chosen)
        metas = [getattr(output, "meta", {}).get("val") for output in _outputs(graph)]
        same_outputs = len(metas) == len(_outputs(module)) and all(isinstance(m, torch.Tensor) for m in metas)
        if ordinary and same_outputs and len(inputs) == len(example_inputs) and _needs_no_wrapper(len(inputs)):
            direct.append(_without_wrapper(compiled))
        return compiled

    def forward(graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        written.extend(_written(graph))
        return _compiled(graph, training)

    def backward(graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        from .training import BackwardGraph

        if meta := _metadata():  # it spares a retained graph's tensors, so AOTAutograd need not refuse one
            meta.bw_donated_idxs = []
        compiled = BackwardGraph(graph, replace(training, precision="torch"))  # gradients underflow in float16

        def run(args: list[Any]) -> Sequence[Any]:  # Dynamo wraps it, and needs a function for that
            return compiled(args)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    with _marked_as_compiling():
        wrapped = aot_autograd(
            fw_compiler=forward,
            bw_compiler=backward,
            inference_compiler=inference,
            partition_fn=_partition,
            decompositions=training_decompositions(),
            keep_inference_input_mutations=True,
        )(module, kept_apart(example_inputs))
    run = direct[0] if direct else wrapped
    return eager_on_overlap(run, module) if written else run
