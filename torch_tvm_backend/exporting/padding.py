"""Results whose length `nms` decides. Each is padded with zeros to its largest, and a further result is its length."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..compat.shape_env import expression

aten = torch.ops.aten
NMS = "torchvision.nms"
HINT = (
    "nms exports at the end of a model, on float32 boxes whose number does not depend on data. Its result may be cut "
    "to a maximum and may index tensors, whose rows may then be computed on one by one."
)
# Where its results keep the rows' axis, such an op computes each row from that row alone. So do pointwise ops.
_ROW_BY_ROW_OPS = (
    "__and__ __or__ alias amax amin argmax argmin cat chunk contiguous copy_ detach embedding flatten floor_divide "
    "index index_select linear max mean min reshape select slice split split_with_sizes squeeze stack sum to type_as "
    "unbind unsqueeze view where"
)
_ROW_BY_ROW = {getattr(aten, name) for name in _ROW_BY_ROW_OPS.split()}
_LOOKUPS = (aten.embedding, aten.index, aten.index_select)
_UNLIMITED = 2**62


class Length(NamedTuple):
    call: int  # the number of boxes that this one of the calls of nms keeps,
    limit: int  # or this, if that is less


class Padding(NamedTuple):
    axis: int  # all before it have size 1, so the values are the start of the padded tensor
    length: Length


Paddings = Mapping[int, Padding]  # by the results' numbers


def lengths_in(paddings: Paddings) -> list[Length]:
    """In the order in which they follow the model's own results."""
    return list(dict.fromkeys(each.length for each in paddings.values()))


@torch.library.custom_op("torch_tvm::survivors", mutates_args=())
def survivors(boxes: Tensor, threshold: float) -> Tensor:
    """Whether nms keeps each box, where they are given best first."""
    kept = torch.ops.torchvision.nms(boxes, -torch.arange(len(boxes)).to(boxes), threshold)
    return boxes.new_zeros(len(boxes), dtype=torch.bool).index_fill(0, kept, True)


survivors.register_fake(lambda boxes, threshold: boxes.new_empty(boxes.shape[:1], dtype=torch.bool))


def _padded_nms(boxes: Tensor, scores: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """The indices and their number. The padding repeats the first, so that it fails no check that the rest passes."""
    order = scores.sort(descending=True, stable=True).indices
    kept = survivors(boxes[order], threshold)
    flags, ranks = kept.float().sort(descending=True, stable=True)
    return order[ranks * flags.long()], kept.sum()


def _zero_beyond(x: Tensor, axis: int, length: Tensor) -> Tensor:
    beyond = torch.arange(x.shape[axis], device=x.device) >= length
    return x.masked_fill(beyond.view(-1, *[1] * (x.dim() - axis - 1)), 0)


def _axis_of(value: Any) -> int | None:
    """The one that data sizes, if there is one and all before it have size 1."""
    axes = [n for n, size in enumerate(value.shape) if free_unbacked_symbols(size)] if torch.is_tensor(value) else []
    return axes[0] if len(axes) == 1 and all(expression(size) == 1 for size in value.shape[: axes[0]]) else None


def _rows_of(node: fx.Node) -> set[Any]:
    """The data-dependent size of each of its results, or None."""
    values = tree_leaves(node.meta.get("val"))
    return {None if (axis := _axis_of(x)) is None else expression(x.shape[axis]) for x in values}


def _length_after(node: fx.Node, lengths: Mapping[fx.Node, Length]) -> Length | None:
    """None if the padding could change its other rows."""
    sources, op = [each for each in node.all_input_nodes if each in lengths], getattr(node.target, "overloadpacket", 0)
    (length, *others), x = {lengths[each] for each in sources}, sources[0].meta["val"]
    if others or None in (rows := _rows_of(node)):
        return None
    if op is aten.slice:
        args: Any = [*node.args, *(0, None, None, 1)[len(node.args) - 1 :]]
        _, axis, start, end, step = args
        if axis % x.dim() == _axis_of(x):
            is_head = not start and step == 1 and (end is None or (isinstance(end, int) and end > 0))
            return length._replace(limit=min(length.limit, end or _UNLIMITED)) if is_head else None
    if op in _LOOKUPS and node.args[0] in sources and any(each in sources for each in tree_leaves(node.args[1:])):
        return None
    if op is aten.squeeze and (len(node.args) < 2 or node.meta["val"].dim() != x.dim() - 1):  # a length may be 1
        return None
    is_known = op in _ROW_BY_ROW or node.target is operator.getitem
    is_known = is_known or torch.Tag.pointwise in getattr(node.target, "tags", ())
    return length if is_known and rows == _rows_of(sources[0]) else None


def _is_tracings_own(node: fx.Node, lengths: Mapping[fx.Node, Length]) -> bool:
    """Whether it serves only assertions that hold for any length. torchvision tells the tracer that it is over 1."""
    if node.target is not aten._assert_scalar.default:
        return not torch.is_tensor(node.meta.get("val")) and all(_is_tracings_own(n, lengths) for n in node.users)
    most = {size: each.limit for source, each in lengths.items() for size in _rows_of(source) if size.is_Symbol}
    condition = node.all_input_nodes[0].meta["val"].node.expr
    return all(condition.subs(ends) is sympy.true for ends in (dict.fromkeys(most, 2), most))


def pad_results(module: fx.GraphModule, returned: Sequence[fx.Node]) -> Paddings:
    """Rewrites the graph, unless the model uses a length. `returned` has all its results, sizes among them."""
    graph, output = module.graph, module.graph.output_node()
    calls = [node for node in graph.nodes if str(node.target) == f"{NMS}.default"]
    metas = [each.meta["val"] for node in calls for each in node.all_input_nodes]
    if not calls or any(x.dtype != torch.float32 or free_unbacked_symbols(x) or not x.numel() for x in metas):
        return {}
    lengths = {node: Length(number, _UNLIMITED) for number, node in enumerate(calls)}
    on_sizes: list[fx.Node] = []
    for node in list(graph.nodes)[:-1]:
        if node.target is aten.sym_size.int and not free_unbacked_symbols(node.meta["val"]):
            continue
        if any(
            each in on_sizes or (each in lengths and node.target is aten.sym_size.int) for each in node.all_input_nodes
        ):
            on_sizes.append(node)
        elif any(each in lengths for each in node.all_input_nodes):
            if (length := _length_after(node, lengths)) is None:
                return {}
            lengths[node] = length
    if any(node in returned or not _is_tracings_own(node, lengths) for node in on_sizes):
        return {}
    for node in reversed(on_sizes):
        graph.erase_node(node)
    for node in lengths:
        node.meta.pop("unbacked_bindings", None)
    counts = []
    for node in calls:
        with graph.inserting_before(node):
            both = graph.call_function(_padded_nms, node.args)
            counts.append(graph.call_function(operator.getitem, (both, 1)))
        node.target, node.args = operator.getitem, (both, 0)
    given: Any = output.args[0]
    results = list(given)
    paddings = {n: Padding(_axis_of(x.meta["val"]) or 0, lengths[x]) for n, x in enumerate(results) if x in lengths}
    with graph.inserting_before(output):
        cut = {n: graph.call_function(torch.clamp_max, (counts[n.call], n.limit)) for n in lengths_in(paddings)}
        for number, (axis, length) in paddings.items():
            results[number] = graph.call_function(_zero_beyond, (results[number], axis, cut[length]))
    output.args = ((*results, *cut.values()),)
    module.recompile()
    return paddings


class BoxCounts(TorchFunctionMode):
    """How many boxes each call of nms in eager is given."""

    def __init__(self) -> None:
        self.counts: list[int] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if str(func).removesuffix(".default") == NMS:
            self.counts.append(len(args[0]))
        return func(*args, **(kwargs or {}))


def padded(outputs: Mapping[str, Tensor], paddings: Paddings, box_counts: Sequence[int]) -> dict[str, Tensor]:
    """Eager's results as the file gives them."""
    results, names, lengths = dict(outputs), list(outputs), {}
    for number, (axis, length) in paddings.items():
        x = outputs[names[number]]
        lengths[length] = x.new_tensor(x.shape[axis], dtype=torch.int64)
        missing = min(box_counts[length.call], length.limit) - x.shape[axis]
        results[names[number]] = torch.cat([x, x.new_zeros(*x.shape[:axis], missing, *x.shape[axis + 1 :])], axis)
    return results | {f"length.{number}": each for number, each in enumerate(lengths.values())}
