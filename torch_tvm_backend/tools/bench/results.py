"""What a benchmark found. These fields are the JSON format."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch_tvm_backend.input_errors import InputError, as_input_error
from torch_tvm_backend.tools.models.parsing import OptionValue

FORMAT_VERSION = 1


@dataclass
class ContenderResult:
    name: str
    backend: str
    options: dict[str, OptionValue] = field(default_factory=dict)
    status: Literal["ok", "wrong", "crashed"] = "ok"
    notes: list[str] = field(default_factory=list)
    error: float | None = None
    within_bound: bool | None = None
    round_ms: list[float] = field(default_factory=list)
    median_ms: float | None = None
    host_ms: float | None = None
    p99_ms: float | None = None  # this and the next are for traffic, where a round's time is the mean of its requests
    first_sight_ms: float | None = None
    speedup: float | None = None
    speedup_interval: list[float] | None = None
    first_call_s: float | None = None
    cold_first_call_s: float | None = None
    warm_first_call_s: float | None = None
    peak_memory_bytes: int | None = None
    first_call_peak_bytes: int | None = None
    kernel_us: dict[str, float] = field(default_factory=dict)

    def update(self, notes: Sequence[str] = (), **fields: Any) -> None:
        """Notes that explain a new status come first."""
        vars(self).update(fields, notes=[*notes, *self.notes] if "status" in fields else [*self.notes, *notes])


@dataclass
class ModelResult:
    name: str
    spec: str
    shapes: list[list[int]] = field(default_factory=list)
    dtype: str | None = None
    reference: Literal["float64", "eager"] | None = None
    failure: str | None = None
    best_peer: str | None = None
    contenders: list[ContenderResult] = field(default_factory=list)

    @property
    def batch(self) -> int:
        return self.shapes[0][0] if self.shapes and self.shapes[0] else 1

    def contender(self, name: str | None) -> ContenderResult | None:
        return next((contender for contender in self.contenders if contender.name == name), None)


@dataclass(frozen=True)
class Method:
    rounds: int = 7
    calls: int = 20
    jobs: int = 1


@dataclass
class Results:
    method: Method
    environment: dict[str, str] = field(default_factory=dict)
    models: list[ModelResult] = field(default_factory=list)

    @property
    def contender_names(self) -> list[str]:
        return list(dict.fromkeys(contender.name for model in self.models for contender in model.contenders))


def to_json(results: Results) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **asdict(results)}, indent=1, allow_nan=False) + "\n"


def read_results(path: Path) -> Results:
    fix = "give a file written by: torch-tvm bench --output FILE.json"
    with as_input_error(f"cannot read {path}", fix, OSError):
        content = path.read_bytes()
    with as_input_error(f"{path} holds no benchmark results", fix):
        data = json.loads(content)
        if (version := data["format_version"]) == FORMAT_VERSION:
            return Results(Method(**data["method"]), dict(data["environment"]), list(map(_read_model, data["models"])))
    raise InputError(f"{path} has format version {version!r}, and this release reads {FORMAT_VERSION}; {fix}")


def _read_model(data: dict[str, Any]) -> ModelResult:
    contenders = [ContenderResult(**fields) for fields in data["contenders"]]
    if unknown := [each.status for each in contenders if each.status not in ("ok", "wrong", "crashed")]:
        raise ValueError(f"the status {unknown[0]!r} is not ok, wrong or crashed")
    if not all(time > 0 for contender in contenders for time in contender.round_ms):
        raise ValueError("a time is not positive")
    return ModelResult(**{**data, "contenders": contenders})
