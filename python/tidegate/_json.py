"""Encodes values as JSON. An error names the part that cannot be encoded."""

from __future__ import annotations

import json
from collections.abc import Mapping

from ._errors import invalid
from ._native import plain_json


def _to_plain_json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    # The SDKs' own message objects.
    if dump := getattr(value, "model_dump", None):
        return dump(mode="json", exclude_none=True)
    raise TypeError


_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=_to_plain_json).encode
_ENCODE_ERRORS = (TypeError, ValueError, RecursionError)


def encode(field: str, value: object, depth: int = 0) -> str:
    try:
        return plain_json(value) or _encode(value)
    except _ENCODE_ERRORS:
        pass
    # Find the innermost part that cannot be encoded. The depth limit stops at cycles.
    if depth < 8 and isinstance(value, Mapping):
        for key, item in value.items():
            encode(f"{field}.{key}", item, depth + 1)
    elif depth < 8 and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            encode(f"{field}[{index}]", item, depth + 1)
    raise invalid(field, "must be a finite number" if isinstance(value, float) else "cannot be written as JSON")
