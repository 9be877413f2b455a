"""From a module and one example of its inputs to the ATen graph that `torch.compile` would hand over."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_map_only

from ..compat.aot_autograd import functional_graph
from ..decompositions import REGISTERED
from ..errors import ExportError
from ..executor.trees import Tree, tree_of
from ..frontend.bounds import OutOfBounds, guard_on_bounds
from ..frontend.substitution import solve_substitutions
from ..lowering.attention import unblock_fused_attention
from ..lowering.fallback import updates_in
from .capture import assert_on_tensors, captured
from .padding import Paddings, pad_results
from .snapshots import memory_of
from .symbolic import SymbolicAxes

aten = torch.ops.aten


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copy(self) -> Example:
        """Each tensor is contiguous, as the exported function takes it, and shares no memory with another."""
        return tree_map_only(torch.Tensor, lambda x: x.detach().clone(memory_format=torch.contiguous_format), self)


@dataclass(frozen=True)
class Argument:
    """One of the ATen graph's. The model's own have their qualified names, which are the same at every shape."""

    name: str
    value: Any
    is_input: bool
    is_written: bool


@dataclass(frozen=True)
class Traced:
    module: fx.GraphModule
    arguments: list[Argument]
    paddings: Paddings


def _signature(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.forward).parameters


def examples_in(inputs: Any, model: nn.Module) -> list[Example]:
    def example(given: Any) -> Example:
        if isinstance(given, Example):
            return given
        if isinstance(given, Mapping):  # a tokenizer's order need not be that of the model's parameters
            return Example((), {name: given[name] for name in _signature(model) if name in given} | dict(given))
        if isinstance(given, torch.Tensor | tuple):
            return Example(given if isinstance(given, tuple) else (given,), {})
        raise TypeError(f"inputs must be a tensor, a tuple, a dict or a list of these, not {type(given).__name__}")

    if isinstance(inputs, list) and not inputs:
        raise ValueError("inputs is an empty list; give one example for each set of shapes")
    return [example(each).copy() for each in (inputs if isinstance(inputs, list) else [inputs])]


def flatten(value: Any, name: str) -> tuple[Tree, dict[str, torch.Tensor]]:
    try:
        return tree_of(value, name, torch.is_tensor)
    except TypeError as error:
        raise ExportError(f"cannot export the model, because {error}") from None


def _positional(model: nn.Module, example: Example) -> list[str]:
    names = [name for name, each in _signature(model).items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return names + [f"input_{number}" for number in range(len(names), len(example.args))]


def flat_inputs(model: nn.Module, example: Example) -> tuple[dict[str, Tree], dict[str, torch.Tensor]]:
    """A tree for each parameter that the example gives, and all its tensors by name."""
    given = dict(zip(_positional(model, example), example.args, strict=False)) | example.kwargs
    flat = {name: flatten(value, name) for name, value in given.items()}
    tensors = {name: tensor for _, each in flat.values() for name, tensor in each.items()}
    return {name: tree for name, (tree, _) in flat.items()}, tensors


def binding(model: nn.Module, example: Example, examples: Sequence[Example]) -> dict[str, Any]:
    """For the example's entry in the manifest. A constant that has no default is its own, if all `examples` agree."""
    trees = [flat_inputs(model, each)[0] for each in examples]
    agreed = {name: tree for name, tree in trees[0].items() if all(each.get(name) == tree for each in trees)}
    defaults = {name: tree for name, tree in agreed.items() if "constant" in tree}
    for name, parameter in _signature(model).items():
        if parameter.default is not parameter.empty:
            defaults.pop(name, None)
            with contextlib.suppress(TypeError):  # the manifest can hold only constants
                defaults[name] = tree_of(parameter.default, name, lambda _: False)[0]
    parameters = flat_inputs(model, example)[0]
    return {"parameters": parameters, "positional": _positional(model, example), "defaults": defaults}


def _as_dynamo_has_it(module: fx.GraphModule) -> None:
    """The graph returns tensors alone, each contiguous and with memory of its own."""
    graph, output = module.graph, module.graph.output_node()
    assert_on_tensors(module)
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        node.target = nn.functional.scaled_dot_product_attention
    for node in graph.nodes:
        node.meta["example_value"] = node.meta.get("val")
    results: Any = output.args[0]
    with graph.inserting_before(output):
        tensors = (node for node in results if isinstance(node, fx.Node) and torch.is_tensor(node.meta.get("val")))
        settings: dict[str, Any] = {"memory_format": torch.contiguous_format}
        copies = {graph.call_function(aten.clone.default, (node,), settings): node for node in tensors}
    for copy, node in copies.items():
        copy.meta["val"] = node.meta["val"]
    output.args = (tuple(copies),)
    unblock_fused_attention(module)
    module.recompile()


def _drop_effects(module: fx.GraphModule) -> None:
    """Only weights can be factorized, so a factorization's check for errors has passed in the example's own call."""
    graph, output = module.graph, module.graph.output_node()
    effects = [node for node in graph.nodes if str(node.target) == "with_effects"]
    if others := {str(node.args[1]) for node in effects} - {"aten._linalg_check_errors.default"}:
        raise ExportError(f"cannot export the model, because these ops have side effects: {', '.join(sorted(others))}")
    if effects:  # their token is the graph's first argument and its first result
        results: Any = output.args[0]
        output.args = (tuple(results[1:]),)
        for node in reversed(effects):
            for each in (*node.users, node):
                graph.erase_node(each)
        graph.erase_node(graph.find_nodes(op="placeholder")[0])
        module.recompile()


def _functional(module: fx.GraphModule, values: list[Any]) -> fx.GraphModule:
    # With oneDNN on, an LSTM would be one op of that library's.
    recurrent = module.graph.find_nodes(op="call_function", target=aten.lstm.input)
    without_onednn = torch.backends.mkldnn.flags(False, None, None, None) if recurrent else contextlib.nullcontext()
    try:
        with without_onednn:
            module = functional_graph(module, values, REGISTERED)
    except Exception as error:
        raise ExportError(f"PyTorch cannot make a functional graph of the model: {error}") from error
    try:
        guard_on_bounds(module)
    except OutOfBounds as error:
        raise ExportError(f"cannot export the model, because {error}") from None
    _drop_effects(module)
    solve_substitutions(module)
    return module


def _plain_tensors(name: str, value: Any) -> list[tuple[str, Any]]:
    """AOTAutograd passes a subclass, such as a quantized weight, as the tensors inside it."""
    if not hasattr(value, "__tensor_flatten__"):
        return [(name, value)]
    parts = value.__tensor_flatten__()[0]
    return [pair for part in parts for pair in _plain_tensors(f"{name}.{part}", getattr(value, part))]


def name_alike(traces: Sequence[Traced]) -> None:
    """Gives each of the model's tensors one name of its own in all traces. One trace numbers those that have none."""
    names: dict[object, str] = {}
    taken: set[str] = set()
    for arguments in (traced.arguments for traced in traces):
        for number, each in enumerate(arguments):
            if each.is_input:
                continue
            if (memory := memory_of(each.value)) not in names:
                name = each.name
                while name in taken:
                    name += "_"
                taken.add(names.setdefault(memory, name))
            arguments[number] = replace(each, name=names[memory])


def trace(model: nn.Module, example: Example, symbolic: SymbolicAxes | None = None) -> Traced:
    inputs = iter(flat_inputs(model, example)[1].items())
    program = captured(partial(symbolic.export if symbolic else torch.export.export, model, *example, strict=False))
    module, own = program.graph_module, {**program.state_dict, **program.constants}
    given: list[tuple[str, Any, bool]] = []
    by_memory: dict[object, fx.Node] = {}
    for spec, node in zip(program.graph_signature.input_specs, module.graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind is not InputKind.USER_INPUT:
            value = own[str(spec.target)]
            if (first := by_memory.setdefault(memory_of(value), node)) is node:
                given.append((str(spec.target), value.detach(), False))
            else:  # a tied weight, or a cache that is both a buffer and an attribute
                node.replace_all_uses_with(first)
                module.graph.erase_node(node)
        elif torch.is_tensor(node.meta.get("val")):
            given.append((*next(inputs), True))
        else:  # its value is compiled in
            module.graph.erase_node(node)
    returned = module.graph.output_node().all_input_nodes
    _as_dynamo_has_it(module)
    paddings = pad_results(module, returned)
    module = _functional(module, symbolic.arguments(module) if symbolic else [value for _, value, _ in given])
    plain = [(*pair, is_input) for name, value, is_input in given for pair in _plain_tensors(name, value)]
    nodes, written = module.graph.find_nodes(op="placeholder"), {each.args[0] for each in updates_in(module.graph)}
    if len(nodes) != len(plain):
        raise ExportError("cannot export the model, because a buffer that it writes shares memory with another")
    arguments = [Argument(*each, node in written) for each, node in zip(plain, nodes, strict=True)]
    return Traced(module, arguments, paddings)
