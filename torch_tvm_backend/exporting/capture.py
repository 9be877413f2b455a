"""`torch.export`, with assertions on tensors kept as ops, and errors that name their cause."""

from __future__ import annotations

import dis
import inspect
import operator
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, cast_symbool_to_symint_guardless
from torch.overrides import TorchFunctionMode

from ..errors import ExportError

_PYTORCH = Path(torch.__file__).parent
_BEFORE_JUMPS = ("TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN")
_ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
_OPERATORS = operator.attrgetter("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "add", "sub", "mul")(operator)
_ON_TENSORS: dict[Any, Any] = {each: each for each in _OPERATORS}
_ON_TENSORS |= {torch.sym_ite: torch.where, torch.sym_not: torch.logical_not}
_ON_TENSORS[cast_symbool_to_symint_guardless] = torch.clone  # a truth compares with 0 and 1 as it is


def _passing_truth(frame: Any) -> bool | None:
    """If the frame is testing an assertion's condition, the truth with which it goes on."""
    code = [each for each in dis.get_instructions(frame.f_code) if each.opname not in _BEFORE_JUMPS]

    def fails_from(offset: int) -> bool:
        first = next(each for each in code if each.offset >= offset)
        return first.opname == "LOAD_ASSERTION_ERROR" or first.argrepr.endswith("AssertionError")

    jump = next(each for each in code if each.offset >= frame.f_lasti)
    if not jump.opname.startswith("POP_JUMP") or fails_from(jump.offset + 1) == fails_from(jump.argval):
        return None
    return jump.opname.endswith("TRUE") == fails_from(jump.offset + 1)


def _assert_later(condition: torch.Tensor) -> None:
    torch.ops.aten._assert_async.msg(condition, "")  # AOTAutograd removes the overload without a message


class _PassingAssertions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "_assert" and torch.is_tensor(args[0]):  # no mode would see inside it
            return _assert_later(args[0])
        if func is torch.Tensor.__bool__:
            frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
            truth = _passing_truth(next(each for each in frames if each.f_code.co_name != "__torch_function__"))
            if truth is not None:
                _assert_later(args[0] if truth else args[0].logical_not())
                return truth
        return func(*args, **(kwargs or {}))


def _assert_classes(classes: torch.Tensor, count: int) -> None:
    _assert_later(((classes >= 0) & (classes < count)).all())


def assert_on_tensors(module: fx.GraphModule) -> None:
    """`torch._check(x.item() > 0)` becomes an assertion on `x > 0`, which needs no value in Python."""
    for region in module.children():
        if isinstance(region, fx.GraphModule):  # such as autocast's
            assert_on_tensors(region)
    graph, tensors = module.graph, dict[fx.Node, Any]()
    for node in list(graph.nodes):
        if node.target in _ITEMS:
            tensors[node] = node.args[0]
            if isinstance(node.meta.get("val"), torch.SymInt):  # Python's integers do not wrap around as narrow ones do
                with graph.inserting_before(node):
                    tensors[node] = graph.call_function(torch.ops.aten.to.dtype, (node.args[0], torch.int64))
        elif node.target is torch.ops.aten.one_hot.default and len(node.args) > 1 and node.args[1] != -1:
            with graph.inserting_before(node):  # torch 2.11 traces it without its check
                graph.call_function(_assert_classes, node.args)
        elif node.all_input_nodes and set(node.all_input_nodes) <= tensors.keys():
            with graph.inserting_before(node):
                operands = fx.map_arg(node.args, tensors.__getitem__)
                if node.target in _ON_TENSORS:
                    tensors[node] = graph.call_function(_ON_TENSORS[node.target], operands)
                elif node.target is torch.ops.aten._assert_scalar.default:
                    graph.call_function(torch.ops.aten._assert_async.msg, operands)
                    graph.erase_node(node)
    for node in reversed(tensors):
        if not node.users:
            graph.erase_node(node)
    module.recompile()


def captured(export: Callable[[], ExportedProgram]) -> ExportedProgram:
    try:
        try:
            return export()
        except GuardOnDataDependentSymNode:
            with _PassingAssertions():
                return export()
    except GuardOnDataDependentSymNode as error:
        frames = (each for each in traceback.extract_tb(error.__traceback__) if each.filename != __file__)
        own = [frame for frame in frames if not Path(frame.filename).is_relative_to(_PYTORCH)][-1:]
        where = "".join(f', at File "{frame.filename}", line {frame.lineno}:\n  {frame.line}' for frame in own)
        cause = f"a branch or a size depends on a tensor's values{where}"
        raise ExportError(f"torch.export cannot trace the model, because {cause}") from error
    except Exception as error:
        raise ExportError(f"torch.export cannot trace the model: {error}") from error
