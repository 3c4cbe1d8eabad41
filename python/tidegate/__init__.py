"""LLM calls and tools that queue for their quota, retry only what can succeed, and fall back."""

from ._backends import AnthropicBackend, Backend, GeminiBackend, Message, OpenAIBackend, RouteBackend
from ._chat import Chat
from ._errors import (
    BackendRateLimitError,
    BackendTransportError,
    BudgetError,
    CircuitOpenError,
    GuardError,
    Interrupt,
    InvalidInputError,
    NodeTimeoutError,
    QuotaExhaustedError,
    StreamBrokenError,
    Throttled,
    TidegateError,
)
from ._gateway import Gateway, gateway
from ._native import VERSION as __version__
from ._policy import RetryPolicy
from ._process import close, configure
from ._replies import End, Event, Reply, Text, ToolCall, Usage
from ._reserve import reserve
from ._retry import with_retry
from ._scope import headers, scope
from ._service import Service, idempotency_key
from ._timeout import with_timeout

__all__ = [
    "AnthropicBackend",
    "Backend",
    "BackendRateLimitError",
    "BackendTransportError",
    "BudgetError",
    "Chat",
    "CircuitOpenError",
    "End",
    "Event",
    "Gateway",
    "GeminiBackend",
    "GuardError",
    "Interrupt",
    "InvalidInputError",
    "Message",
    "NodeTimeoutError",
    "OpenAIBackend",
    "QuotaExhaustedError",
    "Reply",
    "RetryPolicy",
    "RouteBackend",
    "Service",
    "StreamBrokenError",
    "Text",
    "Throttled",
    "TidegateError",
    "ToolCall",
    "Usage",
    "__version__",
    "close",
    "configure",
    "gateway",
    "headers",
    "idempotency_key",
    "reserve",
    "scope",
    "with_retry",
    "with_timeout",
]
