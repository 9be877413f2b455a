"""Symmetric weights, told from the others by their zero points' values, which a traced graph does not show."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import fx

from ..lowering import ALL_ZEROS


def mark_zero_points(module: fx.GraphModule, args: Sequence[Any]) -> None:
    given = dict(zip(module.graph.find_nodes(op="placeholder"), args, strict=False))
    for node in module.graph.nodes:
        if str(node.target) != "quantized_decomposed.dequantize_per_channel.default":
            continue
        source = node.args[2]
        if source is not None and source.op in ("placeholder", "get_attr"):
            values = given[source] if source.op == "placeholder" else operator.attrgetter(source.target)(module)
            source.meta[ALL_ZEROS] = not values.any()
