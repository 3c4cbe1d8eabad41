"""Values as JSON, with an error that names the part that is not."""

from __future__ import annotations

import json
from collections.abc import Mapping

from ._errors import invalid
from ._native import plain_json


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    # The SDKs' own message objects.
    if dump := getattr(value, "model_dump", None):
        return dump(mode="json", exclude_none=True)
    raise TypeError


_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=_plain).encode
_NOT_JSON = (TypeError, ValueError, RecursionError)


def encode(field: str, value: object, depth: int = 0) -> str:
    try:
        return plain_json(value) or _encode(value)
    except _NOT_JSON:
        pass
    # Finds the innermost part that is at fault. A cycle has none.
    if depth < 8 and isinstance(value, Mapping):
        for key, item in value.items():
            encode(f"{field}.{key}", item, depth + 1)
    elif depth < 8 and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            encode(f"{field}[{index}]", item, depth + 1)
    raise invalid(field, "must be a finite number" if isinstance(value, float) else "cannot be written as JSON")
