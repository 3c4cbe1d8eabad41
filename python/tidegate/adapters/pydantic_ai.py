"""Makes a Pydantic AI agent durable, through Pydantic AI's interface for durable execution."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import copy
import dataclasses
import functools
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from contextvars import ContextVar
from datetime import datetime, timezone
from typing import Any, TypeVar, cast

from pydantic_ai import Agent, AgentRunResultEvent, RunContext, UserError, _output, _system_prompt, _utils
from pydantic_ai import durable_exec as engine
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.durable_exec._toolset import DurableMCPToolset
from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models import Model
from pydantic_ai.tools import DeferredToolRequests, DeferredToolResults
from pydantic_ai.toolsets import AbstractToolset, DynamicToolset
from pydantic_ai.usage import RunUsage

from .._errors import InvalidInputError
from .._service import Effect
from .._tasks.closures import Kind
from .._tasks.context import Context
from .._tasks.definitions import EXECUTION
from ._adapter import Adapter
from ._calls import ATTEMPT, CALLER, Recorder, digest
from ._inputs import fingerprint
from ._objects import for_people
from ._patching import intercept
from ._steps import (
    ask_approval,
    current_recorder,
    effect_of,
    emit_text,
    group,
    note_names,
    parse_arguments,
    record,
    stable_uuid,
    unique_name,
)

__all__ = ["TidegateDurability", "durable"]

AgentT = TypeVar("AgentT", bound=AbstractAgent[Any, Any])


class _Sessions:
    """Keeps each MCP session open from the first step that uses it until the agent's run ends."""

    _closing: set[asyncio.Task[Any]] = set()

    def __init__(self) -> None:
        self._unopened: dict[str | None, AbstractToolset[Any] | None] = {}
        self._stack = contextlib.AsyncExitStack()
        self._loop: asyncio.AbstractEventLoop | None = None

    def add(self, toolset: AbstractToolset[Any]) -> None:
        self._unopened.setdefault(toolset.id, toolset)

    async def open(self, id: str) -> None:
        if toolset := self._unopened.get(id):
            self._unopened[id], self._loop = None, asyncio.get_running_loop()
            await self._stack.enter_async_context(toolset)

    def close(self) -> None:
        self._unopened.clear()
        if self._loop and not self._loop.is_closed():
            # A task's code cannot do I/O, so the loop that runs the steps closes them.
            task = contextvars.Context().run(self._loop.create_task, self._stack.aclose())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)


_SESSIONS: ContextVar[_Sessions | None] = ContextVar("tidegate.mcp_sessions", default=None)


async def _record(name: str, function: Callable[[], Awaitable[Any]], kind: Kind, *rest: Any, **more: Any) -> Any:
    async def with_threads() -> Any:
        _utils._disable_threads.set(False)
        return await function()

    return await record(name, with_threads, kind, *rest, **more)


def _now() -> datetime:
    """The time for messages' timestamps. A task's code may pass them to a step, so they must be the same on replay."""
    recorder = Recorder.current()
    return datetime.fromtimestamp((recorder and recorder.time) or time.time(), timezone.utc)


async def _start_clock() -> datetime:
    await _record("clock", functools.partial(asyncio.sleep, 0), "none")
    return _now()


def _prompt(messages: Sequence[Any]) -> list[object]:
    return [str(getattr(part, "content", None) or getattr(part, "args", "")) for it in messages for part in it.parts]


class _Operation(engine.BoundDurableOperation[Any, Any, Any]):
    def __init__(self, operation: engine.DurableOperation[Any, Any, Any]) -> None:
        self._operation = operation

    @property
    def operation(self) -> engine.DurableOperation[Any, Any, Any]:
        return self._operation

    async def _run(self, params: Any) -> object:
        id = self._operation.operation_id
        if sessions := _SESSIONS.get():
            await sessions.open(getattr(id, "toolset_id", ""))
        with engine.durable_unit_scope():
            result = await self._operation.handler(params)
        if isinstance(id, engine.ModelRequestId) and not id.streaming:
            emit_text(result.text)
        return self._operation.result_codec.dump(result)

    async def _call_tool(self, params: Any) -> object:
        context: RunContext[Any] = params.ctx
        call, name = context._tool_call, context.tool_name or params.name

        async def run() -> tuple[object, RunUsage | None]:
            # An agent that the tool calls adds to this usage. Parallel tools each get a copy.
            usage, before = copy.deepcopy(context.usage), copy.deepcopy(context.usage)
            payload = await self._run(dataclasses.replace(params, ctx=dataclasses.replace(context, usage=usage)))
            return payload, None if usage == before else usage - before

        # Validated arguments may have defaults that differ on replay, so the model's own are recorded.
        arguments = call.args_as_dict() if call else params.tool_args
        input = {"tool": name, "arguments": arguments}
        result = await _record(f"{name}.{context.tool_call_id}", run, effect_of(name), input, (context.deps,))
        if not isinstance(result, tuple):  # A person's answer.
            return {"kind": "tool_return", "result": result}
        if result[1]:
            context.usage.incr(result[1])
        return result[0]

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        run = functools.partial(self._run, params)
        match id := self._operation.operation_id:
            case engine.ToolsetCallToolId():
                payload = await self._call_tool(params)
            case engine.ModelRequestId():
                note_names(tool.name for tool in params.model_request_parameters.function_tools)
                payload = await _record("model", run, "request", identity=CALLER.get() and _prompt(params.messages))
            case engine.ToolsetValidateToolArgumentsId():
                name = f"validate.{params.name}.{params.ctx.tool_call_id}"
                payload = await _record(name, run, "none", None, (params.ctx.deps,))
            case engine.CapabilityOperationId():
                name = f"{id.capability_id}.{id.operation}"
                payload = await _record(name, run, effect_of(name), None, (params.run_context.deps,))
            case engine.EventStreamHandlerId():
                payload = await _record("event_stream_handler", run, effect_of("event_stream_handler"))
            case _:
                payload = await _record(_REQUEST_NAMES.get(type(id), "request"), run, "request")
        return self._operation.result_codec.load(payload)


_REQUEST_NAMES: dict[type, str] = {
    engine.ToolsetGetToolsId: "list_tools",
    engine.ToolsetGetInstructionsId: "get_instructions",
    engine.ModelCompactMessagesId: "compact_messages",
    engine.ModelCountTokensId: "count_tokens",
    engine.ModelCancelSuspendedResponseId: "cancel_response",
}


class _Backend(engine.DurableOperationBackend[dict[str, Any]]):
    def bind(self, operation: engine.DurableOperation[Any, Any, Any]) -> _Operation:
        return _Operation(operation)

    def config_for_tool(self, operation: object, *, tool: object, tool_name: str) -> dict[str, Any]:
        return {}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()

    def execution_attempt(self) -> int:
        return attempt.attempt if (attempt := ATTEMPT.get()) else 1


class TidegateDurability(engine.BaseDurabilityCapability[Any]):
    """The capability that `durable` adds to each run. An agent that is built with it needs no `durable` in a task."""

    engine_spec = engine.DurabilityEngineSpec(
        engine_name="Tidegate",
        durable_unit_noun="step",
        durable_container_noun="task",
        codec=engine.JSON_CODEC,
        toolset_lifecycles={"function": "enter-always", "mcp": "enter-outside-durable", "dynamic": "enter-never"},
        _records_unit_failures=True,
        _suspends_by_ending_run=True,
    )
    _records_wrapper_toolset_leaves = True

    @property
    def in_durable_context(self) -> bool:
        return current_recorder() is not None

    def get_durable_operation_backend(self) -> _Backend:
        return _Backend()

    def get_run_clock(self) -> Callable[[], datetime] | None:
        return _now if EXECUTION.get() else None

    async def get_run_start_time(self, run_id: str) -> datetime | None:
        return await _start_clock() if EXECUTION.get() else None

    def get_default_run_id(self) -> str | None:
        return str(stable_uuid(":run")) if EXECUTION.get() else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return engine.conversation_id_from_run_id(run_id) if EXECUTION.get() else None

    async def durable_sleep(self, seconds: float) -> None:
        execution = EXECUTION.get()
        await (Context(execution, "").sleep(unique_name("sleep"), seconds) if execution else asyncio.sleep(seconds))

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        if not self.in_durable_context:
            return await handler()
        with contextlib.ExitStack() as stack:
            stack.enter_context(group(self.name))
            if EXECUTION.get():
                await _start_clock()
                stack.enter_context(_utils.override_now_utc(_now))
                stack.enter_context(_utils.disable_threads())
            stack.callback(_SESSIONS.reset, _SESSIONS.set(sessions := _Sessions()))
            stack.callback(sessions.close)
            return await super().wrap_run(ctx, handler=handler)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not self.in_durable_context:
            return None
        calls = requests.approvals
        asked = (ask_approval(it.tool_name, it.tool_call_id, parse_arguments(it.args_as_json_str())) for it in calls)
        answers = await asyncio.gather(*asked)
        return requests.build_results(approvals={it.tool_call_id: ok for it, ok in zip(calls, answers, strict=True)})

    def _model_stream_event_handler(self) -> Any:
        handler = super()._model_stream_event_handler()

        async def emitting(events: AsyncIterable[Any]) -> AsyncIterator[Any]:
            async for event in events:
                if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    emit_text(event.part.content)
                elif isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                    emit_text(event.delta.content_delta)
                yield event

        async def handle(ctx: RunContext[Any], events: AsyncIterable[Any]) -> None:
            events = emitting(events)
            if handler:
                await handler(ctx, events)
            async for _ in events:
                pass

        return handle

    # Steps are closures, so the methods below lift the rules that toolsets and models be registered and have ids.

    def _wrap_and_register_leaf(self, ts: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return ts

    def _wrap_other_leaf_toolset(self, ts: AbstractToolset[Any]) -> Any:
        return self._build_dynamic_toolset(DynamicToolset(lambda _: ts, id=ts.id)) if ts._executes_tools else None

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        def wrap(leaf: Any) -> AbstractToolset[Any]:
            if type(leaf).__name__ == "MCPToolset" and (leaf.id is None or leaf.id in ids):
                leaf.id = f"mcp-{id(leaf):x}"  # Pydantic AI caches a server's tools by id.
            ids.add(leaf.id)
            return self._wrap_leaf_toolset(leaf) or leaf

        ids: set[str | None] = set()
        return toolset.visit_and_replace(wrap) if self.in_durable_context else None

    def _bind_models(self, agent: AbstractAgent[Any, Any]) -> None:
        with contextlib.suppress(UserError) if agent.model is None else contextlib.nullcontext():
            super()._bind_models(agent)

    def _find_model_id(self, model: Model) -> str | None:
        if not self._registered_model_id(model)[0]:
            self._models_by_id[f"instance-{id(model):x}"] = model
        return super()._find_model_id(model)


@intercept(Agent, "_bind_run_capabilities")
def _add_capability(bind: Any, agent: Agent[Any, Any], capabilities: list[Any]) -> Any:
    """This also reaches an agent that another agent's tool calls."""
    if TidegateDurability.from_agent(agent):
        return bind(agent, capabilities)
    # Not the agent's own name, which Pydantic AI may infer differently in another process.
    return bind(agent, [*capabilities, TidegateDurability(name="agent")])


@intercept(DurableMCPToolset, "get_tools")
async def _list_mcp_tools(get_tools: Any, toolset: DurableMCPToolset[Any], ctx: RunContext[Any]) -> Any:
    if sessions := _SESSIONS.get():
        sessions.add(toolset.wrapped)
    return await get_tools(toolset, ctx)


# Other engines run the functions below as workflow code. Agents use them for I/O, so here they are steps.


async def _record_function(function: Any, run: Any, ctx: RunContext[Any], default: Effect) -> Any:
    if ctx.partial_output:
        return await run()
    name = getattr(function, "__name__", "function")
    return await _record(name, run, effect_of(name, default), None, (ctx.deps,))


@intercept(_system_prompt.SystemPromptRunner, "run")
async def _run_instructions(run: Any, runner: Any, ctx: RunContext[Any]) -> Any:
    return await _record_function(runner.function, functools.partial(run, runner, ctx), ctx, "none")


@intercept(_output.OutputValidator, "validate")
async def _validate_output(validate: Any, validator: Any, result: object, run_context: RunContext[Any]) -> Any:
    run = functools.partial(validate, validator, result, run_context)
    return await _record_function(validator.function, run, run_context, "none")


@intercept(_output, "execute_output_function")
async def _run_output_function(execute: Any, schema: Any, *, run_context: RunContext[Any], **more: Any) -> Any:
    run = functools.partial(execute, schema, run_context=run_context, **more)
    return await _record_function(schema.function, run, run_context, "at_most_once")


class _Events:
    """Stands in for the stream that `run_stream_events` gives."""

    def __init__(self, events: AsyncIterator[Any]) -> None:
        self._events = events
        self.result: Any = None

    def __aiter__(self) -> _Events:
        return self

    async def __anext__(self) -> Any:
        event = await anext(self._events)
        if isinstance(event, AgentRunResultEvent):
            self.result = event.result
        return event


class _DurableAgent(Adapter):
    def __init__(self, agent: Any, **settings: Any) -> None:
        super().__init__(**settings)
        self._agent = agent

    def __getattr__(self, name: str) -> Any:
        return getattr(self._agent, name)

    async def __aenter__(self) -> _DurableAgent:
        if not EXECUTION.get():
            await self._agent.__aenter__()
        return self

    async def __aexit__(self, *error: object) -> None:
        if not EXECUTION.get():
            await self._agent.__aexit__(*error)

    def _starter(self, method: str, prompt: Any, options: dict[str, Any]) -> Callable[[], Any]:
        """A script's own `usage` outlives a replay, so each execution starts by resetting it."""
        usage = None if self._is_in_run() else options.get("usage")
        initial = copy.deepcopy(usage)

        def start() -> Any:
            if usage is not None:
                usage.__dict__ = vars(copy.deepcopy(initial))
            # A name that is inferred here would be that of a variable of this module, and would change the identity.
            return getattr(self._agent, method)(prompt, **{"infer_name": False} | options)

        return start

    def _identity(self, options: dict[str, Any]) -> dict[str, object]:
        parts = [part for message in options.get("message_history") or () for part in message.parts]
        prompts = [for_people(part.content) for part in parts if part.part_kind == "user-prompt"]
        history = digest(prompts) if prompts else None
        return {"agent": self._agent.name, "deps": fingerprint(options.get("deps")), "message_history": history}

    async def run(self, user_prompt: Any = None, **options: Any) -> Any:
        return await self.call(self._starter("run", user_prompt, options), user_prompt, **self._identity(options))

    def run_sync(self, user_prompt: Any = None, **options: Any) -> Any:
        return self._block(lambda: self.run(user_prompt, **options))

    @contextlib.asynccontextmanager
    async def iter(self, user_prompt: Any = None, **options: Any) -> AsyncIterator[Any]:
        if not self._is_in_run():
            raise InvalidInputError("`iter` lets the caller steer the run, so call it inside a `@tidegate.task`")
        with self._adapted():
            async with self._agent.iter(user_prompt, **options) as run:
                yield run

    @contextlib.asynccontextmanager
    async def run_stream(self, user_prompt: Any = None, **options: Any) -> AsyncIterator[Any]:
        start = self._starter("run_stream", user_prompt, options)

        async def finish() -> Any:
            async with start() as result:
                await result.get_output()
            return result

        if self._is_in_run():
            with self._adapted():
                async with start() as result:
                    yield result
        else:
            yield await self.call(finish, user_prompt, **self._identity(options))

    def run_stream_sync(self, *_: object, **__: object) -> Any:
        raise InvalidInputError("`run_stream_sync` cannot be made durable; use `run_stream` or `run_sync`")

    @contextlib.asynccontextmanager
    async def run_stream_events(self, user_prompt: Any = None, **options: Any) -> AsyncIterator[_Events]:
        start = self._starter("run_stream_events", user_prompt, options)

        async def events() -> AsyncIterator[Any]:
            async with start() as stream:
                async for event in stream:
                    yield event

        async with contextlib.aclosing(self.stream(events, user_prompt, **self._identity(options))) as stream:
            yield _Events(stream)


def durable(agent: AgentT, **settings: Any) -> AgentT:
    """Returns a stand-in for `agent` whose runs are durable. `settings` are those of `Adapter`."""
    return cast(AgentT, _DurableAgent(agent, **settings))
