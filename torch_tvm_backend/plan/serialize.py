"""A plan as JSON. Like a built kernel it is code, so read only one that you trust."""

from __future__ import annotations

import base64
import json
import math
from dataclasses import fields
from typing import Any

import torch

from ..ir.size import Atom, Size, Symbol
from ..ir.view import Layout, Role, extent
from .plan import FORMAT, Foreign, FunctionCall, KernelLaunch, Named, Plan, Slot, Whole, Window, slots_in

_KINDS = Plan, Slot, Layout, KernelLaunch, FunctionCall, Whole, Window, Named, Symbol, Atom
_RECORDS = {kind.__name__: kind for kind in _KINDS}
_FROM_TEXT: dict[str, Any] = {"role": Role, "float": float, "complex": complex, "device": torch.device}


class PlanError(ValueError):
    pass


def _encode_tensor(tensor: torch.Tensor) -> list[Any]:
    memory = tensor.as_strided((extent(tensor.shape, tensor.stride()),), (1,)).resolve_conj().resolve_neg()
    content = base64.b64encode(memory.cpu().view(torch.uint8).numpy().tobytes()).decode()
    return [str(tensor.dtype).removeprefix("torch."), str(tensor.device), [*tensor.shape], [*tensor.stride()], content]


def _decode_tensor(dtype: str, device: str, shape: list[int], strides: list[int], content: str) -> torch.Tensor:
    memory = torch.tensor(bytearray(base64.b64decode(content)), dtype=torch.uint8, device=device)
    return memory.view(getattr(torch, dtype)).as_strided(shape, strides)


def _encode(item: Any) -> Any:
    """What JSON has no form for becomes an object whose one key says what it is."""
    if isinstance(item, Role | torch.device | complex) or (isinstance(item, float) and not math.isfinite(item)):
        return {type(item).__name__.lower(): str(item)}
    if isinstance(item, Size):
        return {"size": _encode(tuple(item.terms.items()))}
    if isinstance(item, int | float | str | None):
        return item
    if isinstance(item, list | tuple):
        return [*map(_encode, item)] if isinstance(item, tuple) else {"list": [*map(_encode, item)]}
    if isinstance(item, dict):
        return {"dict": {key: _encode(part) for key, part in item.items()}}
    if type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout == torch.strided:
        return {"tensor": _encode_tensor(item.detach())}
    if type(item) in _RECORDS.values():
        return {type(item).__name__: {field.name: _encode(getattr(item, field.name)) for field in fields(item)}}
    what = "its function" if isinstance(item, Foreign) else f"an argument of type {type(item).__name__}"
    raise PlanError(f"{what} exists only in this process")


def _decode(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(_decode, data))
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "list":
        return [*map(_decode, content)]
    if kind == "size":
        return Size(dict(_decode(content)))
    if kind == "tensor":
        return _decode_tensor(*content)
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](content)
    return (dict if kind == "dict" else _RECORDS[kind])(**{key: _decode(part) for key, part in content.items()})


def to_json(plan: Plan) -> str:
    constants, obstacles = dict(plan.constants), []
    for number, call in plan.calls().items():
        try:
            _encode((call, *(constants.get(slot) for slot in slots_in((call.args, call.kwargs)))))
        except PlanError as error:
            obstacles.append(f"step {number} calls {call.name}, and {error}")
    if obstacles:
        raise PlanError(f"this plan cannot be written as JSON: {'; '.join(obstacles)}")
    return json.dumps({"format": FORMAT, "plan": _encode(plan)}, allow_nan=False)


def from_json(text: str) -> Plan:
    try:
        data = json.loads(text)
        if data["format"] == FORMAT:
            return _decode(data["plan"])
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise PlanError(f"this is not a plan ({error!r})") from None
    raise PlanError(f"this plan's format is {data['format']}, and this release reads {FORMAT}")
