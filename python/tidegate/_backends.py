"""Backends: clients for a model or a configured route."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeAlias

from . import _native
from ._chat import Chat
from ._gateway import original_env_var
from ._policy import RetryPolicy, native_policy
from ._process import start_log_forwarding
from ._replies import Reply
from ._scope import SCOPE
from ._tasks.definitions import Step, StepInfo, step
from ._waiting import wait, wait_sync

if TYPE_CHECKING:
    from datetime import timedelta

Message: TypeAlias = Mapping[str, Any]
"""One message, in OpenAI's chat format for every provider."""


class Backend:
    """The base class of all backends. It is safe to share between threads, tasks and forked processes.

    Call options are the fields of OpenAI's chat API. `tools`, `tool_choice`, `parallel_tool_calls`, `response_format`,
    `max_tokens`, `temperature`, `top_p` and `stop` are translated for the provider; others are sent unchanged.
    `stream=False` requests a non-streaming response from the provider.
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
        """Creates a backend for `model`.

        `max_wait` limits how long a call waits for rate limits and between attempts. `timeout` limits how long one
        attempt waits for the provider's response, or for the next chunk of it.

        The API key in the vendor's environment variable is not sent to a `base_url` given here.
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
        self._native = _native.Backend(self._vendor, fields, original_env_var)

    def __deepcopy__(self, memo: object) -> Backend:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a backend is not pickled, since that would store its key; make one in each process")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r})"

    def _prepare(self, messages: Sequence[Message], options: dict[str, Any]) -> _native.Call:
        start_log_forwarding()
        call_fields = {"stream": options.pop("stream", None), "headers": options.pop("headers", None)}
        return self._native.prepare(SCOPE.get(), messages, options, call_fields)

    def chat(self, messages: Sequence[Message], **options: Any) -> Chat:
        """Streams the answer as `Text`, `ToolCall` and `End` events. Iterate with `async for` or `for`."""
        return Chat(self._prepare(messages, options).chat())

    async def complete(self, messages: Sequence[Message], **options: Any) -> Reply:
        """Returns the complete answer."""
        return await wait(self._prepare(messages, options).complete())

    def complete_sync(self, messages: Sequence[Message], **options: Any) -> Reply:
        """Returns the complete answer, blocking this thread until it arrives."""
        return wait_sync(self._prepare(messages, options).complete())

    def step(self, name: str) -> Step[Any, dict[str, Any]]:
        """Creates a durable step that makes one model call, so that a recorded answer is never paid for again.

        Its input is the messages, or a dict of `messages` and options. Its result is the `Reply` as a dict.
        """

        async def call(_: StepInfo, request: Any) -> dict[str, Any]:
            options = dict(request) if isinstance(request, Mapping) else {"messages": request}
            reply = await self.complete(options.pop("messages", None), **options)
            return {name: value for name, value in asdict(replace(reply, headers={})).items() if name != "headers"}

        return step(effect="none", name=name)(call)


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
    """A route from the file given to `configure`, with its fallbacks and its cache.

    `model` is the route's name, a name that matches a pattern, or `provider/model`, as for Bedrock and Vertex.
    """

    _vendor = "route"
