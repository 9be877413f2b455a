"""Cross-entropy straight from the logits: the log-probabilities and their gradient are never stored.

Before: nll_loss(log_softmax(x), label), which saves log_softmax(x)
After:  m = amax(x); s = sum(exp(x - m)); loss = m - x[label] + log(s); dx = (exp(x - m) / s - one_hot(label)) * dloss
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from .editing import VIEWS, InsertBefore, calls, fake, has_shape, is_contiguous, replace, sole_user
from .padding import pad, pad_columns, read_padded

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # ATen's reductions
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class _Loss:
    """The nodes of one cross-entropy. In inference it has no gradients."""

    log_softmax: fx.Node
    nll: fx.Node
    nll_gradient: fx.Node | None = None
    gradient: fx.Node | None = None


def _is_cast(node: Any) -> bool:
    if not calls(node, aten._to_copy.default):
        return False
    source, result = fake(node.args[0]), fake(node)
    return source.dtype in _FLOATS and result.dtype in _FLOATS and source.device == result.device


def _uncast(node: Any) -> Any:
    return node.args[0] if _is_cast(node) else node


def _log_softmax_of(nll: Any) -> fx.Node | None:
    """If the two make a cross-entropy of a matrix's rows."""
    log_softmax = _uncast(nll.args[0]) if calls(nll, aten.nll_loss_forward.default) else None
    if not calls(log_softmax, aten._log_softmax.default) or not is_contiguous(log_softmax):
        return None
    meta, is_along_rows = fake(log_softmax), log_softmax.args[1] in (1, -1)  # type: ignore[union-attr]
    is_plain = meta.dim() == 2 and meta.dtype in _FLOATS and fake(nll.args[1]).dtype == torch.int64
    eager_accepts = nll.args[2] is None or fake(nll.args[2]).dtype == fake(nll.args[0]).dtype
    return log_softmax if is_plain and is_along_rows and eager_accepts and meta.numel() else None


def _match(gradient: fx.Node) -> _Loss | None:
    nll_gradient, log_softmax = _uncast(gradient.args[0]), gradient.all_input_nodes[1]
    if not calls(nll_gradient, aten.nll_loss_backward.default) or not is_contiguous(gradient):
        return None
    total_weight = nll_gradient.args[6]
    nll = total_weight.args[0] if calls(total_weight, operator.getitem) else None
    return _Loss(log_softmax, nll, nll_gradient, gradient) if nll and _log_softmax_of(nll) is log_softmax else None


def _chain_to_logits(log_softmax: fx.Node) -> list[fx.Node]:
    """The operand of `log_softmax`, then each node of which that is a view or an upcast."""
    chain = [log_softmax.all_input_nodes[0]]
    while calls(node := chain[-1], *VIEWS) or (_is_cast(node) and fake(node).dtype == torch.float32):
        if not is_contiguous(node.args[0]):
            break
        chain.append(node.all_input_nodes[0])
    return chain


def _added_tangent(user: fx.Node, gradient: fx.Node) -> fx.Node | None:
    """Logits that the graph returns get a gradient from the caller too."""
    terms = user.all_input_nodes if calls(user, aten.add.Tensor) and not user.kwargs else []
    given = (term for term in terms if term.op == "placeholder" and is_contiguous(term))
    return next((term for term in given if has_shape(term, fake(gradient).shape)), None)


def _logits_gradient(gradient: fx.Node, like: torch.Tensor) -> tuple[fx.Node | None, list[fx.Node]]:
    """The logits' gradient, once it has their shape and dtype, if nothing else reads it on the way. Also the tangents
    that have been added to it."""
    node, tangents = gradient, []
    while user := sole_user(node):
        if tangent := _added_tangent(user, node):
            tangents.append(tangent)
        elif not calls(user, *VIEWS) and not _is_cast(user):
            break
        node = user
    return node if has_shape(node, like.shape) and fake(node).dtype == like.dtype else None, tangents


def _cast(op: InsertBefore, node: fx.Node, dtype: torch.dtype = torch.float32) -> fx.Node:
    return node if fake(node).dtype == dtype else op(aten._to_copy.default, node, dtype=dtype)


def _rewrite(loss: _Loss) -> None:
    _, target, weight, reduction, ignored = loss.nll.args
    shape, device = fake(loss.log_softmax).shape, fake(loss.log_softmax).device
    op, chain = InsertBefore(loss.nll), _chain_to_logits(loss.log_softmax)
    source = chain[-1]
    dlogits, tangents = _logits_gradient(loss.gradient, fake(source)) if loss.gradient else (None, [])
    has_other_readers = any(sum(user.op != "output" for user in node.users) > 1 for node in chain)
    dlogits = None if has_other_readers or not has_shape(source, shape) else dlogits
    padded = pad_columns(source, -math.inf) if dlogits else None  # a -inf logit changes no sum and gets no gradient
    logits = padded or (source if len(chain) == 1 else op(aten.view.default, source, [op.size(target, 0), -1]))
    classes = shape[1] if padded else op.size(logits, 1)

    zero = op(aten.scalar_tensor.default, 0, dtype=torch.float32, device=device)
    is_valid = op(aten.ne.Scalar, target, ignored)
    every_class = op(aten.arange.default, classes, dtype=torch.int64, device=device)
    # The lookup refuses a target that is out of range.
    label = op(aten.index_select.default, every_class, 0, op(aten.mul.Tensor, target, is_valid))
    row_weight = _cast(op, is_valid)
    if weight is not None:
        row_weight = op(aten.where.self, is_valid, _cast(op, op(aten.index_select.default, weight, 0, label)), zero)
    is_valid, label, row_weight = (op(aten.unsqueeze.default, each, 1) for each in (is_valid, label, row_weight))

    row_max = _cast(op, op(aten.amax.default, logits, [1], True))
    row_max.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)  # as float32, so that it fuses with the sum
    total = op(aten.sum.dim_IntList, op(aten.exp.default, op(aten.sub.Tensor, logits, row_max)), [1], True)
    margin = op(aten.sub.Tensor, row_max, op(aten.gather.default, logits, 1, label))
    losses = op(aten.mul.Tensor, op(aten.add.Tensor, margin, op(aten.log.default, total)), row_weight)
    losses, total_weight = op(aten.where.self, is_valid, losses, zero), op(aten.sum.default, row_weight)
    result = op(aten.view.default, losses, [-1]) if reduction == _NONE else op(aten.sum.default, losses)
    result = op(aten.div.Tensor, result, total_weight) if reduction == _MEAN else result
    for user in list(loss.nll.users):
        if user.args[1] == 0:
            user.replace_all_uses_with(_cast(op, result, fake(user).dtype))
    if not (loss.gradient and loss.nll_gradient):
        return

    op = InsertBefore(loss.gradient)
    factor = _cast(op, loss.nll_gradient.all_input_nodes[0])
    factor = op(aten.unsqueeze.default, factor, 1) if reduction == _NONE else factor
    factor = op(aten.div.Tensor, factor, total_weight) if reduction == _MEAN else factor
    factor = op(aten.where.self, is_valid, op(aten.mul.Tensor, factor, row_weight), zero)
    power = op(aten.exp.default, op(aten.sub.Tensor, logits, row_max))
    columns = op(aten.arange.default, op.size(logits, 1), dtype=torch.int32, device=device)
    at_label = op(aten.where.self, op(aten.eq.Tensor, columns, _cast(op, label, torch.int32)), factor, zero)
    gradient = op(aten.sub.Tensor, op(aten.mul.Tensor, power, op(aten.div.Tensor, factor, total)), at_label)
    if padded and dlogits:
        for tangent in tangents:
            matrix = op(aten.view.default, tangent, [-1, classes])
            gradient = op(aten.add.Tensor, gradient, pad(op, matrix, 1, fake(padded).shape[1]))
        read_padded(dlogits, _cast(op, gradient, fake(dlogits).dtype))
    else:
        replace(loss.gradient, _cast(op, gradient, fake(loss.gradient).dtype))


def fuse_cross_entropy(graph: fx.Graph) -> None:
    for gradient in graph.find_nodes(op="call_function", target=aten._log_softmax_backward_data.default):
        if loss := _match(gradient):
            _rewrite(loss)


def fuse_validation_losses(module: fx.GraphModule) -> None:
    """For a graph without gradients, where nothing else reads the log-probabilities."""
    for nll in module.graph.find_nodes(op="call_function", target=aten.nll_loss_forward.default):
        if (log_softmax := _log_softmax_of(nll)) and sole_user(log_softmax) and sole_user(nll.all_input_nodes[0]):
            _rewrite(_Loss(log_softmax, nll))
            module.graph.eliminate_dead_code()
            module.recompile()
