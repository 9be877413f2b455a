"""Finds the exported function that takes a call's arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from . import trees


def _spelled(name: str, dtype: Any, shape: Sequence[int]) -> str:
    return f"{name}: {dtype}{list(shape)}"


class Signature:
    """An entry of the manifest's "functions"."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        self.name, self.parameters, self.result = entry["name"], entry["parameters"], entry["result"]
        self.inputs, self.outputs = (
            {each["name"]: (each["dtype"], tuple(each["shape"])) for each in entry[side]}
            for side in ("inputs", "outputs")
        )
        self.writes: list[str] = entry["writes"]
        self.constants = {name: tree["constant"] for name, tree in self.parameters.items() if "constant" in tree}

    def __str__(self) -> str:
        tensors = (_spelled(name, *kind) for name, kind in self.inputs.items())
        return f"({', '.join([*tensors, *(f'{name}={value!r}' for name, value in self.constants.items())])})"

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        """The call's arrays by name. Constants were compiled in, so they may be left out but must not differ."""
        given, arrays = dict(zip(self.parameters, args, strict=False)), {}  # type: ignore[var-annotated]
        if len(given) < len(args) or not given.keys().isdisjoint(kwargs):
            return None
        given = {**self.constants, **given, **kwargs}
        if given.keys() != self.parameters.keys():
            return None
        return arrays if all(trees.collect(tree, given[n], arrays) for n, tree in self.parameters.items()) else None

    def takes(self, tensors: Mapping[str, Any]) -> bool:
        return self.inputs == {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def mismatch(signatures: Sequence[Signature], tensors: Mapping[str, Any]) -> ValueError:
    given = ", ".join(_spelled(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items())
    return ValueError(f"the model takes {' or '.join(map(str, signatures))}, and was given ({given})")
