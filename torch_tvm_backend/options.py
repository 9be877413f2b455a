"""The backend's options."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_CHOICES: dict[str, tuple[Any, ...]] = {
    "tune": ("quick", "off", "full"),
    "freeze": (False, True),
    "precision": ("torch", "fp16", "bf16"),
    "cuda_graphs": (True, False),
    "strict": (False, True),
}
_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {},
    "max-autotune": {"tune": "full"},
    "max-autotune-no-cudagraphs": {"tune": "full", "cuda_graphs": False},
    "lite": {"tune": "off"},
}


@dataclass(frozen=True)
class Options:
    cache_dir: Path
    tune: str = "quick"
    freeze: bool = False
    precision: str = "torch"
    cuda_graphs: bool = True
    strict: bool = False


def default_cache_dir() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("TORCH_TVM_CACHE_DIR") or user_cache / "torch-tvm-backend").expanduser()


def parse_options(options: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
    if (mode or "default") not in _MODES:
        raise ValueError(f"unknown mode {mode!r} for the tvm backend; the modes are {', '.join(_MODES)}")
    given = {**_MODES[mode or "default"], **(options or {})}
    folder = given.pop("cache_dir", None)
    if folder is not None and not (isinstance(folder, str | os.PathLike) and os.fspath(folder)):
        raise ValueError(f"the tvm backend's option 'cache_dir' must be a path, not {folder!r}")
    for name, value in given.items():
        if name not in _CHOICES:
            raise ValueError(
                f"unknown option {name!r} for the tvm backend; the options are {', '.join([*_CHOICES, 'cache_dir'])}"
            )
        if not any(type(value) is type(choice) and value == choice for choice in _CHOICES[name]):
            valid = ", ".join(map(repr, _CHOICES[name]))
            raise ValueError(f"the tvm backend's option {name!r} cannot be {value!r}; its values are {valid}")
    return Options(Path(default_cache_dir() if folder is None else folder).expanduser().absolute(), **given)
