"""Describes whom a script's run is for, so that one user's id cannot return another user's answer."""

from __future__ import annotations

import decimal
import enum
import re
import uuid
from collections.abc import Iterator
from typing import Any

from ._calls import digest
from ._changes import parts_of
from ._http import SECRET_NAME
from ._objects import for_people

_TIME_NAME = re.compile(r"(^|_)(at|now|today|time|timestamp|deadline)$", re.IGNORECASE)
# A float that is larger than this is taken for `time.time()`.
_MIN_TIMESTAMP = 1e9


def _is_scalar(value: object) -> bool:
    if isinstance(value, float):
        return value < _MIN_TIMESTAMP
    return isinstance(value, str | int | enum.Enum | uuid.UUID | decimal.Decimal)


def fingerprint(value: object) -> object:
    """Digests a scalar, or each scalar field of an object. Secrets and times are left out, since they may change."""
    if _is_scalar(value):
        return digest(for_people(value))
    fields = {str(name): field for name, field in (parts_of(value) or {}).items() if _is_scalar(field)}
    kept = [name for name in fields if not (SECRET_NAME.search(name) or _TIME_NAME.search(name))]
    return {name: fingerprint(fields[name]) for name in kept} or None


def differences(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    """Names the parts in which two runs' inputs differ."""
    for name in sorted(old.keys() | new.keys()):
        before, after = old.get(name), new.get(name)
        if name != "input" and isinstance(before, dict) and isinstance(after, dict):
            yield from (f"{name}.{field}" for field in differences(before, after))
        elif before != after:
            yield name
