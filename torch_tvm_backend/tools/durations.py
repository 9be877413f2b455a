"""Lengths of time, as people type them."""

import re

from ..input_errors import InputError

_SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_SECONDS |= {"d": 86400, "day": 86400}
_PART = rf"([0-9]{{1,9}}(?:\.[0-9]+)?) *({'|'.join(sorted(_SECONDS, key=len, reverse=True))})s? *"


def parse_duration(duration: str | float) -> float:
    """Seconds, from a number of them or from text such as 90s, 5m, 1h30m or 30d."""
    text = str(duration).strip().lower()
    text += "s" if re.fullmatch(r"[0-9.]+", text) else ""
    seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_PART, text))
    if not seconds or not re.fullmatch(f"({_PART})+", text) or re.search(r"[0-9 ][smhd]s", text):
        raise InputError(f"{duration!r} is not a length of time; write a positive one, such as 90s, 5m or 1h30m")
    return seconds
