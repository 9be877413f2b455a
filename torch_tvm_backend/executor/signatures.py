"""Finds the exported function that takes a call's arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from . import trees

Kind = tuple[str, tuple[Any, ...]]  # a dtype and a shape


def _axis(axis: Any) -> str:
    return "{min}..{max}/{step}".format(**axis).removesuffix("/1") if isinstance(axis, dict) else str(axis)


def spelled(name: str, dtype: Any, shape: Sequence[Any]) -> str:
    return f"{name}: {dtype}[{', '.join(map(_axis, shape))}]"


class Signature:
    """An entry of the manifest's "functions"."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        self.name, self.parameters, self.result = entry["name"], entry["parameters"], entry["result"]
        self.method = entry.get("method", "main")
        self.inputs, self.outputs = (
            {each["name"]: (each["dtype"], tuple(each["shape"])) for each in entry[side]}
            for side in ("inputs", "outputs")
        )
        self.varies = any(isinstance(axis, dict) for _, shape in self.inputs.values() for axis in shape)
        self.padded = {n: each["padded"] for n, each in enumerate(entry["outputs"]) if "padded" in each}
        self.writes: list[str] = entry["writes"]
        self.constants = {name: tree["constant"] for name, tree in self.parameters.items() if "constant" in tree}
        # Files of release 0.1.0 know only the parameters that their example gave.
        self._positional = entry.get("positional", list(self.parameters))
        defaults = entry.get("defaults", {name: self.parameters[name] for name in self.constants})
        self._trees = defaults | self.parameters  # what the example left out was compiled in with its default
        self._defaults = {name: trees.fill(tree, {}) for name, tree in defaults.items() if name in self.parameters}

    def __str__(self) -> str:
        tensors = (spelled(name, *kind) for name, kind in self.inputs.items())
        return f"({', '.join([*tensors, *(f'{name}={value!r}' for name, value in self.constants.items())])})"

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        """The call's arrays by name, bound as `forward` would. None if its constants are not those compiled in."""
        given, arrays = dict(zip(self._positional, args, strict=False)), {}  # type: ignore[var-annotated]
        if len(given) < len(args) or not given.keys().isdisjoint(kwargs):
            return None
        given = {**self._defaults, **given, **kwargs}
        if not self.parameters.keys() <= given.keys() <= self._trees.keys():
            return None
        if not all(trees.collect(self._trees[name], value, arrays) for name, value in given.items()):
            return None
        return {name: arrays[name] for name in self.inputs}

    def refusal(self) -> str:
        """What it takes, with what a caller may have overlooked."""
        notes = [
            f"{name} must be given" for name, value in self.constants.items() if self._defaults.get(name, ...) != value
        ]
        skipped = [name for name in self._positional if name not in self.parameters]
        if skipped and (later := self.parameters.keys() & self._positional[self._positional.index(skipped[0]) :]):
            notes.append(f"{skipped[0]} was not exported, so pass {', '.join(sorted(later))} by keyword")
        return f"{self} [{'; '.join(notes)}]" if notes else str(self)


def mismatch(signatures: Sequence[Signature], tensors: Mapping[str, Any], reasons: Sequence[str]) -> ValueError:
    given = ", ".join(spelled(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items())
    why = "".join(f"; {reason}" for reason in dict.fromkeys(reasons) if reason)
    return ValueError(f"the model takes {' or '.join(map(str, signatures))}, and was given ({given}){why}")
