"""Calls LLMs and tools within their rate limits, with retries and fallbacks, and runs durable tasks."""

import importlib
from typing import TYPE_CHECKING

from ._backends import AnthropicBackend, Backend, GeminiBackend, Message, OpenAIBackend, RouteBackend
from ._chat import Chat
from ._errors import (
    BackendRateLimitError,
    BackendTransportError,
    BudgetError,
    CircuitOpenError,
    ConflictError,
    GuardError,
    Interrupt,
    InvalidInputError,
    NodeTimeoutError,
    NoSuchRunError,
    QuotaExhaustedError,
    RunFailed,
    StepFailed,
    StoreError,
    StreamBrokenError,
    Throttled,
    TidegateError,
    Unanswered,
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
from ._tasks.definitions import Happened, NotHappened, Step, StepInfo, Task, step, task
from ._timeout import with_timeout

if TYPE_CHECKING:
    from ._tasks.batch import Batch, Finished, Summary
    from ._tasks.blocking import BlockingRun, Client
    from ._tasks.client import Tasks
    from ._tasks.context import Context
    from ._tasks.run import Run
    from ._tasks.views import Item, Progress, RunInfo, Schedule, Transition
else:

    def __getattr__(name: str) -> object:
        # These need asyncio, which takes longer to import than all the rest of the package.
        for module in ("views", "context", "batch", "client", "blocking") if name in __all__ else ():
            if found := getattr(importlib.import_module(f"._tasks.{module}", __name__), name, None):
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "AnthropicBackend",
    "Backend",
    "BackendRateLimitError",
    "BackendTransportError",
    "Batch",
    "BlockingRun",
    "BudgetError",
    "Chat",
    "CircuitOpenError",
    "Client",
    "ConflictError",
    "Context",
    "End",
    "Event",
    "Finished",
    "Gateway",
    "GeminiBackend",
    "GuardError",
    "Happened",
    "Interrupt",
    "InvalidInputError",
    "Item",
    "Message",
    "NoSuchRunError",
    "NodeTimeoutError",
    "NotHappened",
    "OpenAIBackend",
    "Progress",
    "QuotaExhaustedError",
    "Reply",
    "RetryPolicy",
    "RouteBackend",
    "Run",
    "RunFailed",
    "RunInfo",
    "Schedule",
    "Service",
    "Step",
    "StepFailed",
    "StepInfo",
    "StoreError",
    "StreamBrokenError",
    "Summary",
    "Task",
    "Tasks",
    "Text",
    "Throttled",
    "TidegateError",
    "ToolCall",
    "Transition",
    "Unanswered",
    "Usage",
    "__version__",
    "close",
    "configure",
    "gateway",
    "headers",
    "idempotency_key",
    "reserve",
    "scope",
    "step",
    "task",
    "with_retry",
    "with_timeout",
]
