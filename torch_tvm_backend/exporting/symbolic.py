"""Tracing with symbolic sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from ..axes import Axes, Varying
from ..compat.shape_env import env_of, merge_equal_symbols, thaw
from ..lowering.attention import equate_attention_sizes


@dataclass(frozen=True)
class SymbolicAxes:
    """The input tensors in order, with their axes that are to be symbolic. As in Dynamo, any guard is allowed."""

    inputs: Sequence[tuple[torch.Tensor, Axes]]

    def export(self, model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], **how: Any) -> ExportedProgram:
        shapes = ShapesCollection()
        for tensor, axes in self.inputs:
            shapes[tensor] = dict.fromkeys(axes, Dim.AUTO)
        program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes, **how)  # type: ignore[arg-type]
        thaw(env_of(program.graph_module))
        metas = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
        fakes, first = list(filter(torch.is_tensor, metas))[-len(self.inputs) :], dict[Varying, Any]()
        for fake, (_, axes) in zip(fakes, self.inputs, strict=True):
            for axis, varying in axes.items():
                bool(fake.shape[axis] == first.setdefault(varying, fake.shape[axis]))  # the guard makes them one symbol
        return program

    def arguments(self, module: fx.GraphModule) -> list[Any]:
        """For AOTAutograd, whose guards then join those of `torch.export`."""
        equate_attention_sizes(module)
        merge_equal_symbols(env_of(module))
        return [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
