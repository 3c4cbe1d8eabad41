"""A gateway inside the process, for programs that keep their SDK or framework."""

from __future__ import annotations

import os
import threading

from . import _native
from ._process import start_log_forwarding
from ._scope import DualContextManager
from ._waiting import wait_sync

# The environment variables that each open gateway sets, and their values before the first one opened.
_open_gateways: list[dict[str, str]] = []
_originals: dict[str, str | None] = {}
_env_lock = threading.RLock()


def original_env_var(name: str) -> str | None:
    """An environment variable as it would be with no gateway open."""
    return _originals.get(name, os.environ.get(name))


def _update_environment() -> None:
    newest_overrides = _open_gateways[-1] if _open_gateways else {}
    _originals.update({name: original_env_var(name) for name in newest_overrides})
    for name, value in (_originals | newest_overrides).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if not _open_gateways:
        _originals.clear()


class Gateway(DualContextManager["Gateway"]):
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
        start_log_forwarding()
        self._server = wait_sync(_native.open_gateway(self._fields, original_env_var))
        self._env_vars = dict(self._server.env_vars(original_env_var))
        self.url = self._env_vars["TIDEGATE_URL"]
        self.base_url = self.url + "/v1"
        send_scope_headers_to(self.url)
        with _env_lock:
            _open_gateways.append(self._env_vars)
            _update_environment()
        return self

    def __exit__(self, *error: object) -> None:
        server, self._server = self._server, None
        if server is not None:
            with _env_lock:
                _open_gateways.remove(self._env_vars)
                _update_environment()
            wait_sync(server.close())


def gateway(*, upstream: str | None = None, port: int | None = None) -> Gateway:
    """Runs a gateway on loopback inside a `with` block. It shares rate limits with the process's backends.

    Inside the block, the SDKs' base-URL environment variables point at the gateway, so clients created there need no
    change. Calls are forwarded to `upstream` if given, else to the configured providers, else to where those variables
    pointed before.
    """
    return Gateway(upstream, port)
