"""A gateway inside the process, for programs that keep their SDK or framework."""

from __future__ import annotations

import os
import threading

from . import _native
from ._process import start_log
from ._scope import Block
from ._waiting import block

# The environment variables that each open gateway sets, and their values before the first one opened.
_open: list[dict[str, str]] = []
_originals: dict[str, str | None] = {}
_changing = threading.RLock()


def original_variable(name: str) -> str | None:
    """An environment variable as it would be with no gateway open."""
    return _originals.get(name, os.environ.get(name))


def _point_at_latest() -> None:
    latest = _open[-1] if _open else {}
    _originals.update({name: original_variable(name) for name in latest})
    for name, value in (_originals | latest).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if not _open:
        _originals.clear()


class Gateway(Block["Gateway"]):
    """An in-process gateway, as returned by `gateway()`."""

    url: str
    """The base URL for Anthropic's and Google's SDKs."""
    base_url: str
    """The base URL for OpenAI's SDK."""

    def __init__(self, upstream: str | None, port: int | None) -> None:
        self._fields = {"upstream": upstream, "port": port}
        self._server: _native.Gateway | None = None

    def __enter__(self) -> Gateway:
        from ._clients import send_scope_headers_to

        if self._server is not None:
            raise RuntimeError("this gateway is open already")
        start_log()
        self._server = block(_native.open_gateway(self._fields, original_variable))
        self._variables = dict(self._server.variables(original_variable))
        self.url = self._variables["TIDEGATE_URL"]
        self.base_url = self.url + "/v1"
        send_scope_headers_to(self.url)
        with _changing:
            _open.append(self._variables)
            _point_at_latest()
        return self

    def __exit__(self, *error: object) -> None:
        server, self._server = self._server, None
        if server is not None:
            with _changing:
                _open.remove(self._variables)
                _point_at_latest()
            block(server.close())


def gateway(*, upstream: str | None = None, port: int | None = None) -> Gateway:
    """Runs a gateway on loopback inside a `with` block. It shares rate limits with the process's backends.

    Inside the block, the SDKs' base-URL environment variables point at the gateway, so clients created there need no
    change. Calls are forwarded to `upstream` if given, else to the configured providers, else to where those variables
    pointed before.
    """
    return Gateway(upstream, port)
