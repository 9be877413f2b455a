"""The torch.compile backend: AOTAutograd in front, one CompiledGraph for each graph that it produces."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from ..compat import dynamo
from ..compat.aot_autograd import forward_metadata, is_aot_compiling, trace
from ..compat.torch_internals import any_autocast_enabled, forward_mode_is_on
from ..compat.torchao_guards import use_cheaper_guards
from ..decompositions import REGISTERED
from ..options import Options, parse_options
from ..toolchain.build_pool import start_pool
from ..toolchain.requirements import import_tvm, require_tvm
from .aliasing import returns_overlapping_view, without_shared_storage
from .bounds import OutOfBounds, guard_on_bounds
from .eager import with_eager_fallback
from .subclasses import PlainInputs, following_wrappers, returns_wrappers

if TYPE_CHECKING:
    from .graph_cache.saved import SavedGraph
    from .specialize import CompiledGraph


def _compiled(graph: fx.GraphModule, options: Options) -> CompiledGraph:
    import_tvm()
    from .specialize import CompiledGraph  # only after tracing, during which `require_tvm` makes this import quicker

    meta = forward_metadata()
    return CompiledGraph(graph, options, meta.static_input_indices if meta else [], _written(graph))


def _written(graph: fx.GraphModule) -> list[int]:
    """The inputs that the graph writes, or AOTAutograd after it. Effect tokens come before them all."""
    infos = meta.input_info if (meta := forward_metadata()) else []
    first = len(graph.graph.find_nodes(op="placeholder")) - len(infos)
    return [first + number for number, info in enumerate(infos) if info.mutates_data]


def _mark_views_of_inputs(graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
    from ..lowering import VIEW_OF_INPUT

    meta, outputs = forward_metadata(), _outputs(graph)
    if not meta or len(meta.output_info) != len(outputs) or len(meta.input_info) != len(inputs):
        return
    for info, node in zip(meta.output_info, outputs, strict=True):
        if info.output_type.name in ("alias_of_input", "is_input") and isinstance(node, fx.Node):
            node.meta[VIEW_OF_INPUT] = info.base_idx


def _partition(*args: Any, **kwargs: Any) -> tuple[fx.GraphModule, ...]:
    import_tvm()
    from .training.graphs import partition

    return partition(*args, **kwargs)


def _outputs(module: fx.GraphModule) -> Any:
    return module.graph.output_node().args[0]


def _needs_no_wrapper(inputs: int) -> bool:
    """Whether AOTAutograd's runtime wrapper would only pass arguments through, turn autocast off, advance the version
    counters of those that the graph writes, and mark the outputs' dynamic axes. It takes many microseconds a call."""
    meta = forward_metadata()
    if not meta or len(meta.input_info) != inputs:
        return False
    mutates = any(info.mutation_type.name == "MUTATED_OUT_GRAPH" or info.mutates_metadata for info in meta.input_info)
    plain_outputs = all(info.output_type.name == "non_alias" for info in meta.output_info)
    return plain_outputs and not (
        mutates or meta.tokens or meta.num_intermediate_bases or meta.grad_enabled_mutation is not None
    )


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    chosen = parse_options(options, mode)
    dynamo.guard_on_forward_mode()
    if forward_mode_is_on():
        return module.forward
    require_tvm()
    if not (chosen.cache_dir / "kernels").exists():
        _expect_builds(example_inputs, chosen)
    use_cheaper_guards()
    dynamo.omit_profiler_marks()
    dynamo.read_sizes_directly()
    _merge_equal_sizes(module)
    ahead_of_time = is_aot_compiling()
    key = _key(module, example_inputs, chosen, ahead_of_time)
    try:
        graph, run = _loaded(key, module, chosen) or _traced(key, module, example_inputs, chosen)
    except OutOfBounds:
        return module.forward  # which raises eager's own error
    except dynamo.TensorifyScalarRestartAnalysis:
        if key:
            from .graph_cache.saved import save_restart

            save_restart(key, module, chosen)
        raise
    if ahead_of_time:
        from .graph_cache.ahead_of_time import compiled_ahead_of_time

        return compiled_ahead_of_time(graph, example_inputs, chosen)
    return run


def _expect_builds(example_inputs: Sequence[Any], options: Options) -> None:
    """The build server takes seconds to start, which can pass while TVM is imported and the graph is traced."""
    if not options.cache_only and any(isinstance(x, torch.Tensor) and x.is_cuda for x in example_inputs):
        start_pool("cuda")


def _merge_equal_sizes(module: fx.GraphModule) -> None:
    """A range is a box, in which each symbol varies on its own."""
    if dynamo.tracing_context() and dynamo.backed_symbols(module):
        from ..compat.shape_env import merge_equal_symbols
        from ..lowering.attention import equate_attention_sizes

        equate_attention_sizes(module)
        merge_equal_symbols(dynamo.shape_env())


def _key(module: fx.GraphModule, example_inputs: Sequence[Any], options: Options, ahead_of_time: bool) -> str | None:
    """The key under which AOTAutograd is skipped too."""
    if torch.is_grad_enabled() or not dynamo.tracing_context():
        return None
    import_tvm()
    from .graph_cache.keys import graph_key, is_wanted

    return graph_key(module, example_inputs, options) if ahead_of_time or is_wanted() else None


def _loaded(key: str | None, module: fx.GraphModule, options: Options) -> tuple[SavedGraph, Callable[..., Any]] | None:
    if key is None:
        return None
    from .graph_cache.keys import main_device
    from .graph_cache.saved import SavedGraph

    graph = SavedGraph.load(key, main_device(module), options)
    if graph is None or not graph.guards_hold(module):
        return None
    return graph, with_eager_fallback(graph.unwrapped(), graph, module)


def _traced(
    key: str | None, module: fx.GraphModule, example_inputs: Sequence[Any], chosen: Options
) -> tuple[SavedGraph | None, Callable[..., Any]]:
    from ..lowering.attention import unblock_fused_attention
    from .training.decompositions import training_decompositions

    _expect_builds(example_inputs, chosen)
    unblock_fused_attention(module)
    training = replace(chosen, freeze=False, background=False)  # weights change at every step
    direct: list[Callable[..., Any]] = []  # the inference graph, if it can do without the runtime wrapper
    saved: list[SavedGraph] = []
    graphs: list[CompiledGraph] = []  # the inference graph, or the forward one
    earlier_guards = len(dynamo.shape_env().guards) if key else 0
    plain_inputs, under_autocast = PlainInputs(example_inputs), any_autocast_enabled()
    ordinary = not torch.is_grad_enabled() and not any(True for _ in (*module.parameters(), *module.buffers()))
    ordinary = ordinary and not returns_wrappers(module)

    def inference(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        import_tvm()
        from .substitution import solve_substitutions
        from .training.joint.cross_entropy import fuse_validation_losses

        guard_on_bounds(graph)
        solve_substitutions(graph)
        fuse_validation_losses(graph)
        _mark_views_of_inputs(graph, inputs)
        written = _written(graph)
        metas = [getattr(output, "meta", {}).get("val") for output in _outputs(graph)]
        plain_outputs = all(isinstance(m, torch.Tensor | torch.SymInt) for m in metas)
        same_signature = len(metas) == len(_outputs(module)) and plain_inputs.match(len(inputs), written)
        if not (ordinary and plain_outputs and same_signature and _needs_no_wrapper(len(inputs))):
            graphs.append(_compiled(graph, chosen))
            return graphs[0]
        from .graph_cache.saved import Header, SavedGraph, unwrapped
        from .graph_info import graph_info

        meta = forward_metadata()
        version_bumps = list(meta.mutated_graph_handled_indices_seen_by_autograd)
        axes = {n: set(info.dynamic_dims) for n, info in enumerate(meta.output_info) if info.dynamic_dims}
        if key and (facts := graph_info(graph, meta.static_input_indices, written)).device:
            saved.append(SavedGraph(key, Header(facts, version_bumps, axes, under_autocast), chosen, graph))
        graphs.append(saved[0] if saved else _compiled(graph, chosen))
        direct.append(plain_inputs.passed_to(unwrapped(graphs[0], version_bumps, axes, under_autocast)))
        return graphs[0]

    def forward(graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        from .training.handle import packing_forward, without_handle

        guard_on_bounds(graph)
        graphs.append(_compiled(without_handle(graph), training))
        return packing_forward(graph, graphs[0])

    def backward(graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        from .training.backward import BackwardGraph
        from .training.handle import unpacking_backward, without_handle

        if meta := forward_metadata():  # we decide on donation in each call, so `retain_graph` need not be refused
            meta.bw_donated_idxs = []
        exact = replace(training, precision="torch")  # gradients underflow in float16
        return unpacking_backward(graph, BackwardGraph(without_handle(graph), exact).run)

    wrapped = trace(
        module,
        without_shared_storage(example_inputs),
        dense_tangents=returns_overlapping_view(module),
        fw_compiler=forward,
        bw_compiler=backward,
        inference_compiler=inference,
        partition_fn=_partition,
        decompositions=training_decompositions() | REGISTERED,
        keep_inference_input_mutations=True,
    )
    run = direct[0] if direct else wrapped
    if graphs and graphs[0].caches_weights:
        run = following_wrappers(run, module, example_inputs, graphs[0].c_library)
    for graph in saved:
        graph.record_guards(module, earlier_guards)
    return next(iter(saved), None), with_eager_fallback(run, graphs[0], module) if graphs else run
