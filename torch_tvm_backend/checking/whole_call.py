"""The `verify` option, for a call as a whole: its outputs and written inputs against those of the ATen graph.

Errors grow from layer to layer, and a tiny one may flip a choice such as an argmax. So a difference counts only if it
is larger than what noise in the last bits does to PyTorch's own run.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_map_only

from ..compat.torch_internals import tf32_switches
from ..deviations import distances
from ..errors import VerificationError
from ..lowering import RULES, fallback
from ..lowering.collectives import communicates
from ..lowering.nodes import origin_of
from ..lowering.registry import rule_name

_NOISY_RUNS, _MARGIN = 4, 4
_LAST_BITS = 4  # differences of this many units in the last place need no noisy run
_EPSILONS = {"fp16": 2**-10, "bf16": 2**-7, "fp8": 2**-3}
_TF32 = 2**-10
_LEAST_EPSILON = 2**-16  # long float32 sums differ by this much with their order
_PRODUCTS = ("mm", "conv", "linear", "attention")


def _epsilon(x: torch.Tensor) -> float:
    return max(torch.finfo(x.dtype).eps, _LEAST_EPSILON)


class _Reference(fx.Interpreter):
    """Unless the seed is 0, it disturbs each op's float operands by their rounding error."""

    def __init__(self, module: fx.GraphModule, in_products: float, seed: int) -> None:
        super().__init__(module)
        self._in_products, self._seed = in_products, seed
        self._generator = functools.cache(lambda device: torch.Generator(device).manual_seed(seed))

    def _disturbed(self, x: torch.Tensor, least: float) -> torch.Tensor:
        if not x.is_floating_point() or x.layout != torch.strided or x.itemsize < 2 or not x.numel():
            return x
        size = max(least, _epsilon(x))
        factors = torch.empty(x.shape, device=x.device).uniform_(
            1 - size, 1 + size, generator=self._generator(x.device)
        )
        return torch.empty_like(x).copy_(x * factors)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if "empty" in str(target):  # our kernels fill such memory
            result = target(*args, **kwargs)
            return result if torch.are_deterministic_algorithms_enabled() else result.zero_()
        moves_only = not isinstance(target, torch._ops.OpOverload) or target.is_view or target._schema.is_mutable
        if not self._seed or moves_only or "as_strided" in str(target):
            return target(*args, **kwargs)
        least = self._in_products if any(part in str(target) for part in _PRODUCTS) else 0
        return target(*tree_map_only(torch.Tensor, lambda x: self._disturbed(x, least), args), **kwargs)


def _is_scratch(node: Any) -> bool:
    """A library's further results, such as attention's seed, may be uninitialized."""
    if not isinstance(node, fx.Node) or node.target is not operator.getitem or not node.args[1]:
        return False
    source = node.all_input_nodes[0]
    return fallback.is_attention(source) or rule_name(source.target) not in RULES


def _worst_excess(got: torch.Tensor, want: torch.Tensor) -> float:
    """The largest difference beyond the last bits."""
    if got.shape != want.shape:
        return torch.inf
    excess = distances(got, want)
    if want.is_floating_point():
        excess -= want.double().nan_to_num(0, 0, 0).abs() * _LAST_BITS * _epsilon(want)
    return max(0.0, float(excess.max())) if excess.numel() else 0.0


def _private_copy(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def verified_call(
    run: Callable[[list[Any]], Sequence[Any]], module: fx.GraphModule, precision: str, args: list[Any]
) -> Sequence[Any]:
    """`run` stands for `module`. It may empty `args`, and overwrite those that were donated."""
    if communicates(module):  # the other ranks would not answer the reference's collectives
        return run(args)
    placeholders, updates = module.graph.find_nodes(op="placeholder"), fallback.updates_in(module.graph)
    written = {placeholders.index(update.args[0]): update for update in updates}
    gpus = {x.device for x in args if isinstance(x, torch.Tensor) and x.is_cuda}
    in_products = max(_EPSILONS.get(precision, 0), _TF32 * any(tf32_switches())) if gpus else 0
    returned: Any = module.graph.output_node().args[0]

    def reference(seed: int) -> list[Any]:
        own = [_private_copy(x) if n in written else x for n, x in enumerate(args)]
        with torch.random.fork_rng(gpus), torch.no_grad():
            results = _Reference(module, in_products, seed).run(*own)
        # A result may be a view of an input that the real call overwrites.
        return tree_map_only(torch.Tensor, torch.clone, [*results, *(own[n] for n in written)])

    wanted = reference(0)
    spreads = [0.0] * len(wanted)
    for seed in range(1, _NOISY_RUNS + 1):
        for number, (shaken, want) in enumerate(zip(reference(seed), wanted, strict=True)):
            if isinstance(want, torch.Tensor) and want.layout == torch.strided and want.numel():
                spread = float(distances(shaken, want).max()) if shaken.shape == want.shape else torch.inf
                spreads[number] = max(spreads[number], spread)
    state = [args[n] for n in written]
    results = run(args)
    subjects = [*(f"output {n}" for n in range(len(returned))), *(f"the write to input {n}" for n in written)]
    nodes = [*returned, *written.values()]
    for subject, node, got, want, spread in zip(subjects, nodes, [*results, *state], wanted, spreads, strict=True):
        is_checked = isinstance(want, torch.Tensor) and want.layout == torch.strided and not _is_scratch(node)
        if is_checked and (excess := _worst_excess(got, want)) > _MARGIN * spread:
            cause = f"it is {excess:.3g} away from PyTorch's run of the whole graph; rounding explains {spread:.3g}"
            raise VerificationError.about([origin_of(node)], subject, cause)
    return results
