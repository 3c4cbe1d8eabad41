"""Adds the current scope's headers to the requests that HTTP clients send to a gateway.

SDKs and frameworks share one client between runs, and fix its default headers when they create it. So this module
patches the HTTP client's `send`, the one place that every call passes through while still in the caller's context.
Requests to other addresses are not changed.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import threading
from collections.abc import Callable
from typing import Any

from ._scope import SCOPE

# Each entry is a module, a class with a `send` method, and whether that class is a request rather than a client.
_PATCH_TARGETS = [
    ("httpx", "Client", False),
    ("httpx", "AsyncClient", False),
    ("httpx2", "Client", False),
    ("httpx2", "AsyncClient", False),
    ("requests", "Session", False),
    ("aiohttp", "ClientRequest", True),
]

_gateway_prefixes: tuple[str, ...] = ()
_patch_lock = threading.Lock()


def _add_scope_headers(request: Any, needs_byte_values: bool) -> bool:
    """Adds the scope's headers to a gateway request. Returns whether it asks the gateway for a reservation."""
    headers = SCOPE.get().headers()
    if not headers or not str(request.url).startswith(_gateway_prefixes):
        return False
    # httpx may have chosen ASCII from the existing headers, but scope names can hold any character.
    if getattr(request.headers, "encoding", None) == "ascii":
        request.headers.encoding = "utf-8"
    for name, value in headers:
        if name not in request.headers:
            request.headers.update({name: value.encode() if needs_byte_values else value})
    return "x-tidegate-reserve" in request.headers


def _mark_reservation_declared_if_ok(response: Any) -> None:
    if getattr(response, "status_code", 200) < 400:
        SCOPE.get().mark_reservation_declared()


def _wrap(send: Callable[..., Any], is_request_class: bool) -> Callable[..., Any]:
    def add_headers(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        request = arguments[0] if is_request_class else arguments[1] if len(arguments) > 1 else keywords["request"]
        return _add_scope_headers(request, needs_byte_values=not is_request_class)

    def sync_wrapper(*arguments: Any, **keywords: Any) -> Any:
        declares_reservation = add_headers(arguments, keywords)
        response = send(*arguments, **keywords)
        if declares_reservation:
            _mark_reservation_declared_if_ok(response)
        return response

    async def async_wrapper(*arguments: Any, **keywords: Any) -> Any:
        declares_reservation = add_headers(arguments, keywords)
        response = await send(*arguments, **keywords)
        if declares_reservation:
            _mark_reservation_declared_if_ok(response)
        return response

    return functools.wraps(send)(async_wrapper if inspect.iscoroutinefunction(send) else sync_wrapper)


def send_scope_headers_to(url: str) -> None:
    global _gateway_prefixes
    prefix = url.strip().rstrip("/").removesuffix("/v1") + "/"
    if prefix in _gateway_prefixes:
        return
    with _patch_lock:
        if not _gateway_prefixes:
            wrapped = set()
            for module, class_name, is_request_class in _PATCH_TARGETS:
                with contextlib.suppress(ImportError, AttributeError):
                    sender = getattr(importlib.import_module(module), class_name)
                    if sender not in wrapped:
                        sender.send = _wrap(sender.send, is_request_class)
                        wrapped.add(sender)
        _gateway_prefixes = (*_gateway_prefixes, prefix)
