"""Models to call."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeAlias

from . import _native
from ._chat import Chat
from ._errors import invalid
from ._gateway import original_variable
from ._policy import RetryPolicy, native_policy
from ._process import start_log
from ._replies import Reply
from ._scope import SCOPE
from ._waiting import block, wait

if TYPE_CHECKING:
    from datetime import timedelta

Message: TypeAlias = Mapping[str, Any]
"""One turn, in the shape of OpenAI's chat API whichever provider it goes to."""


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    # The SDKs' own message objects.
    if dump := getattr(value, "model_dump", None):
        return dump(mode="json", exclude_none=True)
    raise TypeError


_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=_plain).encode
_NOT_JSON = (TypeError, ValueError, RecursionError)


def _json(field: str, value: object, depth: int = 0) -> str:
    try:
        return _encode(value)
    except _NOT_JSON:
        pass
    # Finds the innermost part that is at fault. A cycle has none.
    if depth < 8 and isinstance(value, Mapping):
        for key, item in value.items():
            _json(f"{field}.{key}", item, depth + 1)
    elif depth < 8 and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _json(f"{field}[{index}]", item, depth + 1)
    raise invalid(field, "must be a finite number" if isinstance(value, float) else "cannot be written as JSON")


class Backend:
    """What all kinds of backend can do. It is safe to share between threads, tasks and forked processes.

    Options are the fields of OpenAI's chat API. `tools`, `tool_choice`, `parallel_tool_calls`, `response_format`,
    `max_tokens`, `temperature`, `top_p` and `stop` are translated for the provider, and any other goes as it is.
    `stream=False` asks the provider for the answer in one piece.
    """

    _vendor: ClassVar[str]

    def __init__(
        self,
        model: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        retry: RetryPolicy | None = None,
        max_wait: float | timedelta | None = None,
        timeout: float | timedelta | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """`max_wait` bounds a call's waiting for limits and retries, and `timeout` the provider's silence.

        The key in the vendor's usual variable is not sent to a `base_url` that is given here.
        """
        self.model = model
        fields = {
            "model": model,
            "api_key": api_key,
            "base_url": base_url,
            "retry": None if retry is None else native_policy(retry),
            "max_wait": max_wait,
            "timeout": timeout,
            "headers": headers,
        }
        self._native = _native.Backend(self._vendor, fields, original_variable)

    def __deepcopy__(self, memo: object) -> Backend:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a backend is not pickled, since that would store its key; make one in each process")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r})"

    def _prepare(self, messages: Sequence[Message], options: dict[str, Any]) -> _native.Call:
        start_log()
        own = {"stream": options.pop("stream", None), "headers": options.pop("headers", None)}
        encoded = [(name, _json(name, value)) for name, value in options.items()]
        return self._native.prepare(SCOPE.get(), _json("messages", messages), encoded, own)

    def chat(self, messages: Sequence[Message], **options: Any) -> Chat:
        """The answer as a stream of `Text`, `ToolCall` and `End` events, for `async for` or for `for`."""
        return Chat(self._prepare(messages, options).chat())

    async def complete(self, messages: Sequence[Message], **options: Any) -> Reply:
        """The whole answer."""
        return await wait(self._prepare(messages, options).complete())

    def complete_sync(self, messages: Sequence[Message], **options: Any) -> Reply:
        """The whole answer, blocking this thread until it is there."""
        return block(self._prepare(messages, options).complete())


class OpenAIBackend(Backend):
    """OpenAI, or any server with its chat API, such as Ollama, vLLM or Groq."""

    _vendor = "openai"


class AnthropicBackend(Backend):
    """Anthropic's messages API."""

    _vendor = "anthropic"


class GeminiBackend(Backend):
    """Google's Gemini API."""

    _vendor = "gemini"


class RouteBackend(Backend):
    """A route from the file given to `configure`, with its fallbacks and its cache. `model` is the route's name."""

    _vendor = "route"
