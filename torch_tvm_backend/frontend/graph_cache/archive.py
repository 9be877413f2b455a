"""The files of saved graphs. They are code, like the kernels beside which they lie, and are trusted as those are."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import fx

from ...cache import artifacts
from ...cache.files import digest, write_atomically
from ...lowering import VIEW_OF_INPUT
from ...options import Options
from ...plan.names import name_of, resolve
from ...plan.plan import Named
from ...toolchain.build_job import is_intact, seal
from ...toolchain.built import BuiltKernels, NotCached, built_kernels
from ...toolchain.machine import target_for

_NAMED = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket, torch.memory_format, torch.layout)
_KEPT_META = ("stack_trace", VIEW_OF_INPUT)


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, kernels: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._kernels = {id(function): name for name, function in kernels.items()}

    def persistent_id(self, item: Any) -> tuple[str, str] | None:
        if id(item) in self._kernels:
            return "kernel", self._kernels[id(item)]
        named = name_of(item) if isinstance(item, _NAMED) else None
        return ("named", named.name) if named else None

    def reducer_override(self, item: Any) -> Any:
        """FX's own pickle of a subgraph traces it again, which fails where `__torch_function__` is off."""
        return (rebuilt, (flattened(item),)) if isinstance(item, fx.GraphModule) else NotImplemented


class _Reader(pickle.Unpickler):
    def __init__(self, content: bytes, kernels: BuiltKernels) -> None:
        super().__init__(io.BytesIO(content))
        self._kernels = kernels

    def persistent_load(self, reference: tuple[str, str]) -> Any:
        kind, name = reference
        return self._kernels.named(name) if kind == "kernel" else resolve(Named(name))


class Archive:
    """An entry holds any data and the kernels in it. It is stale once a tuning record that it came from changes."""

    def __init__(self, root: Path, kernels: BuiltKernels) -> None:
        self._root, self.kernels = root, kernels
        self.files: dict[str, None] = {}  # all that the entries so far need, as paths within the cache

    def _path(self, key: str) -> Path:
        return self.kernels.folder / f"tvm_saved_{key[:16]}.graph"

    def _state_of(self, records: list[str]) -> str:
        return digest(artifacts.contents(self._root, records))

    def _note(self, key: str, kernels: list[str], records: list[str]) -> None:
        names = [f"kernels/{self._path(key).name}", *(f"kernels/{name}.so" for name in kernels), *records]
        self.files |= dict.fromkeys(names)
        artifacts.announce(self._root, names)

    def save(self, key: str, data: Any, kernels: Mapping[str, Any], records: list[str]) -> bool:
        """False for data that holds a closure, or if the cache cannot be written."""
        file = io.BytesIO()
        try:
            _Writer(file, kernels).dump(data)
            entry = key, file.getvalue(), list(kernels), records, self._state_of(records)
            write_atomically(self._path(key), seal(pickle.dumps(entry)))
        except (pickle.PicklingError, AttributeError, TypeError, OSError):
            return False
        self._note(key, list(kernels), records)
        return True

    def has(self, key: str) -> bool:
        return self._path(key).exists()

    def load(self, key: str) -> Any:
        """None if it is missing, damaged or stale, or one of its kernels is."""
        if not is_intact(path := self._path(key)):
            return None
        with contextlib.suppress(OSError, NotCached):
            whole_key, content, kernels, records, state = pickle.loads(path.read_bytes())
            if (whole_key, state) == (key, self._state_of(records)):
                data = _Reader(content, self.kernels).load()
                self._note(key, kernels, records)
                with contextlib.suppress(OSError):
                    os.utime(path)  # the least recently used files are the first to go
                return data
        return None


def archive_for(options: Options, device: torch.device) -> Archive:
    return Archive(options.cache_dir, built_kernels(options.cache_dir, target_for(device)))


class _Result(str):
    """The name of a node, among another's arguments."""

    __slots__ = ()


def flattened(module: fx.GraphModule) -> list[tuple[Any, ...]]:
    """Without the fake tensors, which are worked out again if a plan is missing."""
    rows = []
    for node in module.graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: _Result(source.name))
        meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
        constant = getattr(module, node.target) if node.op == "get_attr" else None
        rows.append((node.name, node.op, node.target, args, kwargs, meta, constant))
    return rows


def rebuilt(rows: list[tuple[Any, ...]]) -> fx.GraphModule:
    graph, nodes, constants = fx.Graph(), dict[str, fx.Node](), {}
    for name, op, target, args, kwargs, meta, constant in rows:
        args, kwargs = fx.node.map_aggregate((args, kwargs), lambda x: nodes[x] if isinstance(x, _Result) else x)
        nodes[name] = graph.create_node(op, target, args, kwargs, name)
        nodes[name].meta = dict(meta)
        if op == "get_attr":
            constants[target] = constant
    return fx.GraphModule(constants, graph)
