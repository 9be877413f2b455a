"""The backend's options."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .input_errors import InputError

_CHOICES: dict[str, tuple[Any, ...]] = {
    "tune": ("quick", "off", "full"),
    "freeze": (False, True),
    "precision": ("torch", "fp16", "bf16", "fp8"),
    "cuda_graphs": (True, False),
    "capture_collectives": (False, True),
    "strict": (False, True),
    "verify": (False, True),
    "background": (True, False),
    "cache_only": (False, True),
}
# The options of PyTorch's own tvm backend: for each value, the effort that comes nearest to it.
_STOCK: dict[str, dict[Any, str | None]] = {
    "pipeline": {None: None, "default": None, "default_build": None, "zero": None, "static_shape_tuning": "full"},
    "scheduler": {None: None, "default": None, "auto_scheduler": "full", "meta_schedule": "full"},
    "opt_level": {0: "off", 1: None, 2: None, 3: None, 4: None},
}
_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {},
    "max-autotune": {"tune": "full"},
    "max-autotune-no-cudagraphs": {"tune": "full", "cuda_graphs": False},
    "lite": {"tune": "off"},
    "freeze": {"freeze": True},  # for callers that always pass a mode, as transformers' CompileConfig does
}


@dataclass(frozen=True)
class Options:
    cache_dir: Path
    tune: str = "quick"
    freeze: bool = False
    precision: str = "torch"
    cuda_graphs: bool = True
    strict: bool = False
    verify: bool = False
    pipeline: Callable[[Any], Any] | None = None  # the user's own Relax pass
    background: bool = True
    cache_only: bool = False
    capture_collectives: bool = False


def default_cache_dir() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("TORCH_TVM_CACHE_DIR") or user_cache / "torch-tvm-backend").expanduser()


def _check(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        valid = ", ".join(map(repr, choices)) + (", or a Relax pass" if name == "pipeline" else "")
        raise InputError(f"the tvm backend's option {name!r} cannot be {value!r}; its values are {valid}")


def _take_stock_options(given: dict[str, Any]) -> dict[str, Any]:
    """Remove them from `given`, and return ours that stand for them."""
    ours: dict[str, Any] = {"pipeline": given.pop("pipeline")} if callable(given.get("pipeline")) else {}
    for name, efforts in _STOCK.items():
        if name in given:
            _check(name, given[name], efforts)
            ours |= {"tune": effort} if (effort := efforts[given.pop(name)]) else {}
    trials = given.pop("trials", 1)
    if type(trials) is not int or trials < 0:
        raise InputError(f"the tvm backend's option 'trials' must be a whole number, not {trials!r}")
    return ours if trials else ours | {"tune": "off"}


def parse_options(options: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
    if (mode or "default") not in _MODES:
        raise InputError(f"unknown mode {mode!r} for the tvm backend; the modes are {', '.join(_MODES)}")
    given = {**_MODES[mode or "default"], **(options or {})}
    folder = given.pop("cache_dir", None)
    if folder is not None and not (isinstance(folder, str | os.PathLike) and os.fspath(folder)):
        raise InputError(f"the tvm backend's option 'cache_dir' must be a path, not {folder!r}")
    implied = _take_stock_options(given)
    for name, value in given.items():
        if name not in _CHOICES:
            names = ", ".join([*_CHOICES, "cache_dir", *_STOCK, "trials"])
            raise InputError(f"unknown option {name!r} for the tvm backend; the options are {names}")
        _check(name, value, _CHOICES[name])
    cache_dir = Path(default_cache_dir() if folder is None else folder).expanduser().absolute()
    return Options(cache_dir, **implied | given)
