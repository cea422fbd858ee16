"""A log's times, as seconds."""

import math
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from serve.bench.traffic.fields import decoded

# No log lasts three thousand years, so from here on a number counts from 1970 in a finer unit.
_UNITS_FROM = {1e17: 1e-9, 1e14: 1e-6, 1e11: 1e-3}


def as_seconds(written: Any, in_milliseconds: bool) -> float | None:
    """None unless it is a number or in ISO 8601. A date with no zone is taken as UTC."""
    value = decoded(written)
    if type(value) is int and 10**13 <= value < 10**14:  # a date's digits, run together
        value = f"{value // 10**6}T{value % 10**6:06}"
    with suppress(ValueError, OverflowError):
        if isinstance(value, str):
            moment = datetime.fromisoformat(value.strip().upper().removesuffix(" UTC"))
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        if type(value) in (int, float) and math.isfinite(value):
            unit = next((unit for least, unit in _UNITS_FROM.items() if value >= least), None)
            return float(value * (unit or (1e-3 if in_milliseconds else 1)))
    return None
