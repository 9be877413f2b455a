"""Under `torch.compile`, a call of an op without a rule becomes a group, in which its decomposition races it.

This follows the passes, so that a call which wins has cost its neighbours nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import fx
from torch.utils._pytree import tree_leaves

from ..compat.aot_autograd import tracing_alone
from ..compat.decompositions import pytorch_decomposition
from ..ir import expr as E
from ..ir.graph import Graph
from ..ir.steps import Call, Step, copy, views_in
from ..ir.view import Role, View, allocate_strided
from ..ops.group import Group
from ..ops.group.decomposed import Decomposed
from .builder import Settings
from .indexing import INDEX_CHECK
from .nodes import map_nodes
from .registry import NO_RULE, Declined
from .standalone import DecomposingTranslator

_MOST_PARTS = 8  # each is a kernel to build, and more of them seldom beat PyTorch's one
# The first one's kernel refuses values that its decomposition takes. The others differ on NaN, infinity or overflow.
_UNLIKE_EAGER = {"binary_cross_entropy", "multi_margin_loss", "multilabel_margin_loss_forward", "std_mean"}
_UNLIKE_EAGER |= {"upsample_linear1d", "elu_backward", "logit_backward", "nll_loss_backward", "nll_loss2d_backward"}
_UNLIKE_EAGER |= {"smooth_l1_loss_backward", "soft_margin_loss_backward"}


def _operands(node: fx.Node, call: Call) -> dict[fx.Node, Any]:
    pairs = zip(tree_leaves((node.args, node.kwargs)), tree_leaves((call.args, call.kwargs)), strict=True)
    return {source: value for source, value in pairs if isinstance(source, fx.Node)}


def _may_race(node: fx.Node, call: Call) -> bool:
    if not (call.pure and call.capturable and call.function is node.target and pytorch_decomposition(node.target)):
        return False
    if call.name.split(".")[1] in _UNLIKE_EAGER or "empty" in call.name or all(each.static for each in call.reads()):
        return False
    is_dense = (isinstance(out, View) and out.covers_buffer and out.distinct == out.numel for out in call.outputs())
    return all(is_dense) and all(isinstance(each, View) for each in _operands(node, call).values())


def _own(view: View, role: Role) -> View:
    fresh = allocate_strided(view.dtype, view.shape, view.strides)
    fresh.buffer.role = role
    return fresh


def _lowered(node: fx.Node, call: Call, settings: Settings) -> Graph | None:
    """On buffers of its own, which are laid out as the call's."""
    translator = DecomposingTranslator(node.graph.owning_module, settings, ())  # type: ignore[arg-type]
    inputs = {source: _own(view, Role.INPUT) for source, view in _operands(node, call).items()}
    translator.values.update(inputs)
    try:
        with tracing_alone():
            results = tree_leaves(translator.decompose(node))
    except Declined:
        return None
    steps = translator.b.steps
    calls = [step for step in steps if isinstance(step, Call)]
    if translator.constants or any(settings.on_gpu or each.name != INDEX_CHECK for each in calls):
        return None
    nodes = E.walk(loop.value for step in steps for loop in step.inner_loops())
    # The integers may be indices. Unchecked, a bad one would pass, and a made-up one would stop a GPU in the race.
    if any(x.dtype in ("int32", "int64") for x in inputs.values()) and all(each.op != "checked" for each in nodes):
        return None
    pairs = zip(results, call.results, strict=True)
    copies = [copy(result, _own(view, Role.OUTPUT)) for result, view in pairs if isinstance(view, View)]
    return Graph([*inputs.values()], {}, [*steps, *copies], [each.out for each in copies])


def _group(form: Graph, node: fx.Node, call: Call) -> Group:
    reals = views_in((*_operands(node, call).values(), *call.outputs()))
    places = {own.buffer: real for own, real in zip(views_in((*form.inputs, *form.outputs)), reals, strict=True)}

    def placed(view: View) -> View:
        real = places.setdefault(view.buffer, replace(view, buffer=replace(view.buffer), offset=0))
        return replace(view, buffer=real.buffer, offset=real.offset + view.offset)

    parts = [replace(part.map_views(placed), origins=call.origins) for step in form.steps for part in step.members]
    return Group(tuple(parts), tuple(views_in(call.outputs())), Decomposed(call), origins=call.origins)


def race_decompositions(
    graph: Graph,
    module: fx.GraphModule,
    settings: Settings,
    optimize: Callable[[Graph], None],
    has_kernels: Callable[[Step], bool],
) -> None:
    """The graph's sizes must be fixed, since tracing a decomposition would add guards to them."""
    nodes, forms = {node.name: node for node in module.graph.nodes}, dict[str, Graph | None]()

    def raced(call: Step) -> Step:
        if not isinstance(call, Call) or call.fallback_reason != NO_RULE:
            return call
        if (node := nodes.get(call.origins[0].node)) is None or not _may_race(node, call):
            return call
        operands = _operands(node, call)
        layouts = [isinstance(x, View) and (x.dtype, x.shape, x.strides) for x in (*operands.values(), *call.results)]
        key = repr((call.name, map_nodes((node.args, node.kwargs), list(operands).index), layouts))
        if key not in forms:
            forms[key] = _lowered(node, call, settings)
            if new := forms[key]:
                optimize(new)
        group = (form := forms[key]) and _group(form, node, call)
        return group if group and len(group.parts) <= _MOST_PARTS and has_kernels(group) else call

    graph.steps = list(map(raced, graph.steps))
