"""Fits an exception into a failed step's error, so that a replay can raise it again."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterator
from typing import Any

from .._tasks.mistakes import describe
from ._objects import decode, encode, is_response

# A failed step keeps 2,000 bytes of its error. The exception follows the message, after this separator.
_SEPARATOR = "\nexception: "
_MAX_BYTES = 2000
_SHORT_CHARS = 500


def _shorter_forms(stored: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Leaves out more and more: the end of a response's body, large attributes, and last a response's headers."""
    yield stored
    responses = {key: value for key, value in stored.items() if is_response(value)}
    for response in responses.values():
        response["body"] = response["body"][:_SHORT_CHARS]
    yield stored
    empty = {"$args": [], "$details": [], "$text": json.dumps(stored.get("$text", ""))[1:-1][:_SHORT_CHARS]}
    parts = [(stored, key, empty.get(key)) for key in stored if key not in ("$type", "$title", *responses)]
    parts += [(response["headers"], name, "") for response in responses.values() for name in response["headers"]]
    parts += [(response, "body", "") for response in responses.values()]
    for owner, key, replacement in sorted(parts, key=lambda part: -len(json.dumps(part[0][part[1]]))):
        owner[key] = replacement
        yield stored
    yield stored | dict.fromkeys(responses)


def to_message(error: Exception) -> str:
    head = describe(error).encode()[:300].decode(errors="ignore") + _SEPARATOR
    for stored in _shorter_forms(encode(error)):
        text = json.dumps(stored)
        if len(head.encode()) + len(text) > _MAX_BYTES:  # An SDK's exception has the body several times over.
            text = base64.b85encode(zlib.compress(text.encode())).decode()
        if len(head.encode()) + len(text) <= _MAX_BYTES:
            return head + text
    return head.removesuffix(_SEPARATOR)


def from_message(message: str) -> Exception | None:
    _, separator, text = message.rpartition(_SEPARATOR)
    if not separator:
        return None
    error: Exception = decode(json.loads(text if text.startswith('{"') else zlib.decompress(base64.b85decode(text))))
    return error
