"""Stores the HTTP request and response that an exception carries, without their credentials."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

SECRET_NAME = re.compile(
    r"secret|passw|credential|cookie|authorization|signature|token(?!s)|(api|access|private|subscription).?key",
    re.IGNORECASE,
)
MAX_BODY_BYTES = 16_000
_LIBRARIES = ("httpx", "httpx2", "requests")
# These describe the body as it was sent, and the stored one is decoded and may be cut short.
_FRAMING_HEADERS = ("content-encoding", "content-length", "transfer-encoding")


def safe_headers(headers: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in headers.items() if not SECRET_NAME.search(str(name))}


def _describe_request(request: Any) -> dict[str, Any]:
    url = urlsplit(str(getattr(request, "url", "")))
    url = url._replace(netloc=url.netloc.rpartition("@")[2], query="", fragment="")
    return {"method": getattr(request, "method", "GET"), "url": url.geturl()}


def to_json(value: Any) -> dict[str, Any] | None:
    """Returns `None` for anything but a request or a response of a known library."""
    for name in _LIBRARIES:
        if (library := sys.modules.get(name)) is None:
            continue
        if isinstance(value, getattr(library, "PreparedRequest", library.Request)):
            return {"library": name} | _describe_request(value)
        if isinstance(value, library.Response):
            fields, headers = vars(value), safe_headers(value.headers)
            return _describe_request(fields.get("_request") or fields.get("request")) | {
                "library": name,
                "status": value.status_code,
                "headers": {key: item for key, item in headers.items() if key.lower() not in _FRAMING_HEADERS},
                # Not `content`, which would read a stream. Latin-1 keeps any bytes.
                "body": (fields.get("_content") or b"")[:MAX_BODY_BYTES].decode("latin-1"),
            }
    return None


def from_json(stored: dict[str, Any]) -> Any:
    if stored["library"] not in _LIBRARIES or (library := sys.modules.get(stored["library"])) is None:
        return None
    if is_requests := stored["library"] == "requests":
        request = library.PreparedRequest()
        request.method, request.url = stored["method"], stored["url"]
    else:
        request = library.Request(stored["method"], stored["url"])
    if "status" not in stored:
        return request
    body = stored["body"].encode("latin-1")
    if not is_requests:
        headers = {name: value.encode() for name, value in stored["headers"].items()}
        return library.Response(stored["status"], headers=headers, content=body, request=request)
    response = library.Response()
    response.status_code, response.url, response.request = stored["status"], stored["url"], request
    response._content = body
    response.headers.update(stored["headers"])
    return response
