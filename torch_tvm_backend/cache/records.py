"""The tuning record format: one line of JSON for each fused op on each device and toolchain."""

from __future__ import annotations

import functools
import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from .files import digest
from .lines import MAX_LINE_BYTES

FORMAT = 1
EFFORTS = ("off", "quick", "full")
UNFUSED = "apart"  # the family that runs the parts of a group one by one
MAX_RECORD_BYTES = MAX_LINE_BYTES
_MAX_MICROSECONDS = 1e12


class InvalidRecord(ValueError):
    pass


class NewerRecord(InvalidRecord):
    """Written by a later release. It must be left as it is."""


@dataclass(frozen=True)
class Trial:
    family: str
    config: dict[str, Any]
    us: float | None = None  # None if it was checked but not timed
    weights_us: float = 0.0  # preparing its weights, which `freeze` does only once
    error: str = ""  # why it cannot be used
    checked_with: str = ""  # a digest of the kernels' source with which it last ran here

    @functools.cached_property
    def label(self) -> str:
        return label(self.family, self.config)


@dataclass(frozen=True)
class Record:
    op: str  # a digest of the op with its shapes, strides, dtypes, scalars and precision switches
    summary: str
    device: str
    arch: str
    toolchain: str
    effort: str
    trials: tuple[Trial, ...]
    checked: bool = True  # False until its winners have matched PyTorch on this machine

    @property
    def key(self) -> str:
        return record_key(self.op, self.device, self.toolchain)

    def from_elsewhere(self) -> Record:
        """The same measurements, without the claim that they were checked on this machine."""
        return replace(self, trials=tuple(replace(trial, checked_with="") for trial in self.trials), checked=False)

    def to_line(self) -> str:
        defaults = asdict(Trial("", {}))
        trials = [{k: v for k, v in asdict(t).items() if k == "config" or v != defaults[k]} for t in self.trials]
        return json.dumps({"format": FORMAT, **asdict(self), "trials": trials}, separators=(",", ":"))


def label(family: str, config: dict[str, Any]) -> str:
    """A candidate's identity as text. Unlike ==, it tells 8 from 8.0."""
    return f"{family} {json.dumps(config, sort_keys=True)}"


def merged(record: Record, other: Record) -> Record:
    """Both records' trials. Where they have tried the same candidate, a timing beats none, and then `record` wins."""
    trials = {trial.label: trial for trial in other.trials}
    trials |= {t.label: t for t in record.trials if t.us is not None or t.error or t.label not in trials}
    effort = max(record.effort, other.effort, key=EFFORTS.index)
    return replace(record, effort=effort, trials=tuple(trials.values()), checked=record.checked and other.checked)


def record_key(op: str, device: str, toolchain: str) -> str:
    return digest(op, device, toolchain)


def _field(data: dict[str, Any], name: str, kind: type, default: Any = ...) -> Any:
    value = data.get(name, default)
    if kind is float and value is not default:
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < _MAX_MICROSECONDS:
            raise InvalidRecord(f'"{name}" is not a time')
    elif value is ... or (value is not default and not isinstance(value, kind)):
        raise InvalidRecord(f'"{name}" is missing or is not a {kind.__name__}')
    elif kind is str and name != "error" and not value.isprintable():
        raise InvalidRecord(f'"{name}" has characters that cannot be printed')
    return value


def _trial(data: Any) -> Trial:
    if not isinstance(data, dict):
        raise InvalidRecord("a trial is not an object")
    times = _field(data, "us", float, None), _field(data, "weights_us", float, 0.0)
    error, checked_with = _field(data, "error", str, ""), _field(data, "checked_with", str, "")
    option = _field(data, "family", str), _field(data, "config", dict)
    if option == ("bundle", {"together": False}):  # format 1 has this second spelling of a group's parts
        option = UNFUSED, {"vendor": False}
    return Trial(*option, *times, error, checked_with)


def parse_record(line: str | bytes) -> Record:
    if len(line) > MAX_RECORD_BYTES:
        raise InvalidRecord(f"it is longer than {MAX_RECORD_BYTES} bytes")
    try:
        data = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InvalidRecord(f"it is not JSON ({error})") from None
    return record_from_json(data)


def record_from_json(data: Any) -> Record:
    if not isinstance(data, dict):
        raise InvalidRecord("it is not a JSON object")
    version = _field(data, "format", int)
    if version != FORMAT:
        raise (NewerRecord if version > FORMAT else InvalidRecord)(
            f"its format is {version}, and this release reads {FORMAT}"
        )
    if data.get("effort") not in EFFORTS:
        raise InvalidRecord(f'"effort" is not one of {EFFORTS}')
    op, summary, device, arch, toolchain = (
        _field(data, n, str) for n in ("op", "summary", "device", "arch", "toolchain")
    )
    trials = tuple(map(_trial, _field(data, "trials", list)))
    return Record(op, summary, device, arch, toolchain, data["effort"], trials, _field(data, "checked", bool, False))
