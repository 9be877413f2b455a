"""All that a model holds at one moment, to see what a call changes and to undo it."""

from __future__ import annotations

import enum
import sys
from collections import deque
from collections.abc import Collection, Iterator
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from ..runtime.frame import flat

_SCALARS = (int, float, complex, str, bytes, enum.Enum, np.generic, type(None))
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # paths skip these, as qualified names do


def _parts(item: Any) -> dict[Any, Any]:
    if isinstance(item, dict):
        return dict(item)
    if isinstance(item, list | tuple | deque):
        return dict(enumerate(item))
    return {part: part for part in item} if isinstance(item, set) else {}


def _attributes(item: Any) -> dict[str, Any]:
    """Loggers, threads, functions and PyTorch's own helpers belong to the whole process, and show none."""
    kind = type(item)
    package = str(kind.__module__).partition(".")[0]
    is_shared = package == "torch" or package in sys.stdlib_module_names or isinstance(item, type | ModuleType)
    if is_shared and not isinstance(item, nn.Module | torch.Tensor | SimpleNamespace):
        return {}
    members = (pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType) and hasattr(item, name)]
    return {**(vars(item) if kind.__dictoffset__ else {}), **{name: getattr(item, name) for name in slots}}


def contents(root: Any) -> Iterator[tuple[str, Any]]:
    """Each object that the root reaches, with its path, as in `layers.0.state.1`."""
    seen, queue = {}, deque([("", root)])
    while queue:
        path, item = queue.popleft()
        yield path, item
        if not isinstance(item, _SCALARS) and id(item) not in seen:
            seen[id(item)] = item
            owner = path.rpartition(".")[0] if path.rpartition(".")[2] in _MODULE_TABLES else path
            parts = (*_parts(item).items(), *_attributes(item).items())
            queue += ((f"{owner}.{name}".lstrip("."), part) for name, part in parts)


def has_own_memory(item: Any) -> bool:
    """Whether it is a tensor that holds its values itself."""
    if not torch.is_tensor(item) or hasattr(item, "__tensor_flatten__") or nn.parameter.is_lazy(item):
        return False
    is_plain = item.layout == torch.strided and not (item.is_nested or item.is_quantized)
    return is_plain and item.untyped_storage().device.type != "meta" and item.untyped_storage().nbytes() > 0


def _bytes(item: Any) -> torch.Tensor | None:
    """On the CPU, so that a GPU needs no room for a second model. A tensor's may be a view."""
    if isinstance(item, np.ndarray) and not item.dtype.hasobject:
        return torch.from_numpy(np.frombuffer(item.tobytes(), np.uint8).copy())
    if not has_own_memory(item) or item.is_conj() or item.is_neg():
        return None
    return flat(item.detach()).view(torch.uint8).cpu()


class _Saved:
    """One object's own content, without that of its parts."""

    def __init__(self, item: Any, *, values: bool) -> None:
        self.item, self._parts, self._attributes = item, _parts(item), _attributes(item)
        self._memory = item.data if has_own_memory(item) else None
        content = _bytes(item) if values else None
        self._bytes = None if content is None else content.clone()

    def equals(self, item: Any) -> bool:
        """By value: `item` is whatever has the same path now."""
        if self._bytes is not None:
            return (content := _bytes(item)) is not None and torch.equal(self._bytes, content)
        if isinstance(item, _SCALARS):
            return type(self.item) is type(item) and repr(self.item) == repr(item)
        return type(self.item) is type(item)

    def restore(self, *, values: bool) -> None:
        item = self.item
        if _differ(_parts(item), self._parts):
            item.clear()
            if isinstance(item, list | deque):
                item.extend(self._parts.values())
            else:
                item.update(self._parts)
        if _differ(now := _attributes(item), self._attributes):
            for name in now.keys() - self._attributes.keys():
                object.__delattr__(item, name)
            for name, value in self._attributes.items():
                if name not in now or now[name] is not value:
                    object.__setattr__(item, name, value)
        if self._memory is not None and memory_of(item) != memory_of(self._memory):
            item.data = self._memory
        if values and self._bytes is not None and not self.equals(item):
            if isinstance(item, np.ndarray):
                item[...] = self._bytes.numpy().view(item.dtype).reshape(item.shape)
            else:
                with torch.inference_mode(item.is_inference()):
                    flat(item.detach()).view(torch.uint8).copy_(self._bytes)


def _differ(now: dict[Any, Any], before: dict[Any, Any]) -> bool:
    return list(now) != list(before) or any(now[key] is not value for key, value in before.items())


def memory_of(tensor: torch.Tensor) -> object:
    if hasattr(tensor, "__tensor_flatten__"):
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class Snapshot:
    """Tensors whose paths are in `skipped` are not copied, and their values count as unchanged."""

    def __init__(self, root: Any, skipped: Collection[str] = ()) -> None:
        self._root, self._by_path = root, {}
        self._saved: dict[int, _Saved] = {}
        for path, item in contents(root):
            if id(item) not in self._saved:
                self._saved[id(item)] = _Saved(item, values=path not in skipped)
            self._by_path[path] = self._saved[id(item)]

    def changes(self) -> list[str]:
        """The paths at which something came, went or has another value."""
        now, before = dict(contents(self._root)), self._by_path
        return [
            path for path in before | now if path not in now or path not in before or not before[path].equals(now[path])
        ]

    def restore(self, *, parameters: bool = True) -> None:
        """Comparing the values of all `parameters` takes long."""
        for each in self._saved.values():
            each.restore(values=parameters or not isinstance(each.item, nn.Parameter))
