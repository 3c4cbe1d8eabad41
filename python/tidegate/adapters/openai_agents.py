"""Makes an agent of the OpenAI Agents SDK durable."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import dataclasses
import functools
import inspect
import types
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any, cast

import agents
from agents import Agent, AgentBase, Runner, RunResultStreaming
from agents.items import ToolApprovalItem
from agents.mcp.util import MCPUtil
from agents.run import AgentRunner
from agents.run_internal import run_loop, session_persistence, tool_execution, turn_resolution
from agents.tool import _FunctionToolInvocationResult

from .._errors import InvalidInputError
from .._tasks.definitions import EXECUTION
from ._adapter import Adapter
from ._changes import is_new_to
from ._inputs import fingerprint
from ._objects import encode
from ._patching import intercept
from ._steps import ask_approval, effect_of, emit_text, group, model_step, note_names, parse_arguments, record, step

__all__ = ["durable"]

_TEXT_DELTA = "response.output_text.delta"
_SESSION_WRITES = ("add_items", "pop_item", "clear_session")


async def _await_result(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    result = function(*arguments, **keywords)
    return await result if inspect.isawaitable(result) else result


def _bound(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Callable[[], Any]:
    return functools.partial(_await_result, function, *arguments, **keywords)


def _prompt(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> object:
    return arguments[:2] or [keywords.get("system_instructions"), keywords.get("input")]


async def _get_response(get_response: Any, model: object, *arguments: Any, **keywords: Any) -> Any:
    async def run() -> Any:
        response = await get_response(model, *arguments, **keywords)
        emit_text("".join(agents.ItemHelpers.extract_text(item) or "" for item in response.output))
        return response

    return await model_step("model", run, prompt=_prompt(arguments, keywords))


async def _stream_response(stream: Any, model: object, *arguments: Any, **keywords: Any) -> AsyncIterator[Any]:
    async def collect() -> list[tuple[Any, Any]]:
        events: list[tuple[Any, Any]] = []
        async for event in stream(model, *arguments, **keywords):
            if event.type == _TEXT_DELTA:
                emit_text(event.delta)
            last = events[-1][0] if events else None
            # Deltas are joined, since an event for each token would be many times the size of the answer.
            if last and _continues(last, event):
                events[-1] = last.model_copy(update={"delta": last.delta + event.delta}), None
            else:
                events.append((event, getattr(event, "_agents_control", None)))
        return events

    for event, control in await model_step("model", collect, prompt=_prompt(arguments, keywords)):
        if control:
            object.__setattr__(event, "_agents_control", control)
        yield event


def _continues(last: Any, event: Any) -> bool:
    fields = ("type", "item_id", "output_index", "content_index", "summary_index")
    is_text = isinstance(getattr(event, "delta", None), str) and "audio" not in event.type
    return is_text and all(getattr(last, name, None) == getattr(event, name, None) for name in fields)


@intercept(run_loop, "get_model")
def _get_model(get_model: Any, *arguments: Any) -> Any:
    model = get_model(*arguments)
    intercept(type(model), "get_response")(_get_response)
    intercept(type(model), "stream_response")(_stream_response)
    return model


@intercept(tool_execution, "_invoke_function_tool_with_metadata")
async def _invoke_tool(invoke: Any, *, function_tool: Any, context: Any, arguments: str, **more: Any) -> Any:
    tool, name = function_tool.name, f"{function_tool.name}.{context.tool_call_id}"
    if function_tool._is_agent_tool:
        with group(name):
            return await invoke(function_tool=function_tool, context=context, arguments=arguments, **more)

    async def run() -> Any:
        result = await invoke(function_tool=function_tool, context=context, arguments=arguments)
        try:
            encode(result)
        except (InvalidInputError, RecursionError):
            return dataclasses.replace(result, output=str(result.output))  # The model would get this text anyway.
        return result

    input = {"tool": tool, "arguments": parse_arguments(arguments)}
    result = await step(name, run, effect=effect_of(tool), input=input, shared=(context.context,))
    return result if isinstance(result, _FunctionToolInvocationResult) else _FunctionToolInvocationResult(result)


@intercept(MCPUtil, "_list_tools_with_span")
async def _list_mcp_tools(list_tools: Any, *arguments: Any) -> Any:
    return await record("list_tools", _bound(list_tools, *arguments), "request")


def _as_step(tool: str, function: Callable[..., Any], describe: Callable[..., object]) -> Callable[..., Any]:
    async def call(*arguments: Any) -> Any:
        input = {"tool": tool, "arguments": describe(*arguments)}
        return await step(tool, _bound(function, *arguments), input=input)

    return call


def _editor_with_steps(tool: agents.ApplyPatchTool) -> object:
    def describe(operation: Any) -> object:
        return {"type": operation.type, "path": operation.path, "diff": operation.diff}

    names = ("create_file", "update_file", "delete_file")
    return types.SimpleNamespace(**{name: _as_step(tool.name, getattr(tool.editor, name), describe) for name in names})


def _with_steps(tool: Any) -> Any:
    """Adapts the tools that run locally and are not function tools."""
    if isinstance(tool, agents.FunctionTool):
        return tool
    adapted = copy.copy(tool)
    if isinstance(tool, agents.ShellTool | agents.LocalShellTool) and tool.executor:
        adapted.executor = _as_step(tool.name, tool.executor, lambda request: request.data.action)
    elif isinstance(tool, agents.CustomTool):
        adapted.on_invoke_tool = _as_step(tool.name, tool.on_invoke_tool, lambda _, text: text)
    elif isinstance(tool, agents.ApplyPatchTool):
        adapted.editor = _editor_with_steps(tool)
    elif isinstance(tool, agents.ComputerTool):
        raise InvalidInputError("a `ComputerTool` cannot be made durable, since a replay cannot restore its screen")
    else:
        return tool
    return adapted


@intercept(AgentBase, "get_all_tools")
async def _get_all_tools(get_all_tools: Any, agent: Any, *arguments: Any, **keywords: Any) -> Any:
    tools = await get_all_tools(agent, *arguments, **keywords)
    note_names(tool.name for tool in [*tools, *agent.tools])
    note_names(it.tool_name for it in getattr(agent, "handoffs", ()) if isinstance(it, agents.Handoff))
    return list(map(_with_steps, tools))


@intercept(Agent, "get_system_prompt")
async def _get_instructions(get_system_prompt: Any, agent: Agent[Any], context: Any) -> Any:
    run = _bound(get_system_prompt, agent, context)
    if not callable(agent.instructions):
        return await run()
    return await step("instructions", run, effect=effect_of("instructions", "none"), shared=(context.context,))


async def _run_guardrail(run: Any, guardrail: Any, *arguments: Any, **keywords: Any) -> Any:
    function, name = guardrail.guardrail_function, guardrail.get_name()

    async def check(first: Any, *rest: Any) -> Any:
        context = getattr(first, "context", None)  # A tool's guardrail gets the tool's context inside its data.
        shared = context.context if isinstance(context, agents.RunContextWrapper) else context
        return await step(name, _bound(function, first, *rest), effect=effect_of(name, "none"), shared=(shared,))

    result = await run(dataclasses.replace(guardrail, guardrail_function=check), *arguments, **keywords)
    return dataclasses.replace(result, guardrail=guardrail) if hasattr(result, "guardrail") else result


for _kind in (agents.InputGuardrail, agents.OutputGuardrail, agents.ToolInputGuardrail, agents.ToolOutputGuardrail):
    intercept(_kind, "run")(_run_guardrail)


async def _run_hook(hook: Any, hooks: object, *arguments: Any, **keywords: Any) -> None:
    context = arguments[0] if arguments else keywords["context"]
    await step(hook.__name__, _bound(hook, hooks, *arguments, **keywords), shared=(hooks, context.context))


def _adapt_hooks(hooks: object) -> None:
    for name in dir(hooks):
        if name.startswith("on_") and not getattr(hooks, name).__module__.startswith("agents."):
            intercept(type(hooks), name)(_run_hook)


def _with_callback_step(handoff: Any, call_id: str) -> Any:
    invoke, target = handoff.on_invoke_handoff, handoff._agent_ref and handoff._agent_ref()
    with contextlib.suppress(AttributeError, IndexError, KeyError):  # With no callback, there is nothing to record.
        if inspect.getclosurevars(invoke.args[0]).nonlocals["on_handoff"] is None:
            _adapt_hooks(target.hooks)
            return handoff

    async def hand_off(context: Any, arguments: str) -> Any:
        async def run() -> None:
            if await invoke(context, arguments) is not target:
                raise InvalidInputError("a handoff that chooses its agent as it runs cannot be recorded")

        if target is None:
            raise InvalidInputError("a `Handoff` built by hand cannot be recorded; build it with `handoff(agent)`")
        tool = handoff.tool_name
        input = {"tool": tool, "arguments": parse_arguments(arguments)}
        await step(f"{tool}.{call_id}", run, effect=effect_of(tool), input=input, shared=(context.context,))
        _adapt_hooks(target.hooks)
        return target

    adapted = copy.copy(handoff)
    adapted.on_invoke_handoff = hand_off
    return adapted


@intercept(turn_resolution, "execute_handoffs")
async def _execute_handoffs(execute: Any, *, run_handoffs: list[Any], **more: Any) -> Any:
    first, *ignored = run_handoffs
    first = dataclasses.replace(first, handoff=_with_callback_step(first.handoff, first.tool_call.call_id))
    return await execute(run_handoffs=[first, *ignored], **more)


async def _write_to_memory(session: object, name: str, write: Callable[[], Any]) -> Any:
    """Makes a recorded write again if this session has not had it, as after a restart."""

    async def run() -> tuple[Any, str]:
        result, id = await write(), uuid.uuid4().hex
        is_new_to(session, id)
        return result, id

    result, id = await step(name, run, effect=effect_of(name, "none"))
    if is_new_to(session, id):
        await write()
    return result


@intercept(session_persistence, "_call_session_method")
async def _call_session(call: Any, method: Any, *arguments: Any, **keywords: Any) -> Any:
    run, name = _bound(call, method, *arguments, **keywords), f"session.{method.__name__}"
    session = getattr(method, "__self__", None)
    if method.__name__ in _SESSION_WRITES and getattr(session, "_is_memory_db", False):
        return await _write_to_memory(session, name, run)
    if method.__name__ != "get_items":
        return await step(name, run)
    # Each turn reads the whole conversation, so only what follows the previous read is recorded.
    state = execution.adapter_state if (execution := EXECUTION.get()) else {}
    key = name, getattr(session, "session_id", None)
    known: list[Any] = state.get(key, [])

    async def read() -> tuple[int, list[Any]]:
        items = await run()
        return (len(known), items[len(known) :]) if items[: len(known)] == known else (0, items)

    kept, new = await record(name, read, "request")
    state[key] = known[:kept] + new
    return copy.deepcopy(state[key])


def _start(start: Any, runner: AgentRunner, agent: Agent[Any], input: Any, **options: Any) -> Any:
    """This also reaches an agent that a tool or a guardrail calls."""
    _adapt_hooks(options.get("hooks"))
    _adapt_hooks(agent.hooks)
    return start(runner, agent, input, **options)


@intercept(AgentRunner, "run")
async def _run(run: Any, runner: AgentRunner, agent: Agent[Any], input: Any, **options: Any) -> Any:
    with group(agent.name):
        return await _start(run, runner, agent, input, **options)


@intercept(AgentRunner, "run_streamed")
def _run_streamed(run: Any, runner: AgentRunner, agent: Agent[Any], input: Any, **options: Any) -> Any:
    with group(agent.name):
        return _start(run, runner, agent, input, **options)


async def _ask(item: ToolApprovalItem) -> bool:
    arguments = parse_arguments(item.arguments) if item.arguments else getattr(item.raw_item, "action", item.raw_item)
    return await ask_approval(item.name or "tool", item.call_id or "call", arguments)


async def _decide(result: Any) -> Any:
    """Asks about each call that needs approval, and returns the state from which the run goes on."""
    state = result.to_state()
    items = state.get_interruptions()
    for item, is_approved in zip(items, await asyncio.gather(*map(_ask, items)), strict=True):
        (state.approve if is_approved else state.reject)(item)
    return state


def _resuming(options: dict[str, Any]) -> dict[str, Any]:
    """The state has the context, with the approvals in it."""
    return {name: value for name, value in options.items() if name != "context"}


def _identity(agent: Agent[Any], options: dict[str, Any]) -> dict[str, object]:
    context = options.get("context")
    return {
        "agent": agent.name,
        "context": fingerprint(context.context if isinstance(context, agents.RunContextWrapper) else context),
        "session": getattr(options.get("session"), "session_id", None),
        "conversation_id": options.get("conversation_id"),
        "previous_response_id": options.get("previous_response_id"),
    }


class _StreamedRun:
    """Stands in for the result of `run_streamed`, across the runs that approvals split it into."""

    def __init__(self, adapter: Adapter, agent: Agent[Any], input: Any, options: dict[str, Any]) -> None:
        self._result: RunResultStreaming | None = None

        async def events() -> AsyncIterator[Any]:
            result = self._result = Runner.run_streamed(agent, input, **options)
            while True:
                async for event in result.stream_events():
                    yield event
                if not result.interruptions:
                    return
                result = self._result = Runner.run_streamed(agent, await _decide(result), **_resuming(options))

        self._events = adapter.stream(events, input, **_identity(agent, options))

    def stream_events(self) -> AsyncIterator[Any]:
        return self._events

    def __getattr__(self, name: str) -> Any:
        if self._result is None:
            raise InvalidInputError(f"a durable run starts when `stream_events()` is read, so it has no `{name}` yet")
        return getattr(self._result, name)


class _DurableRunner(Adapter):
    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> Any:
        async def run() -> Any:
            result = await Runner.run(starting_agent, input, **options)
            while result.interruptions:
                result = await Runner.run(starting_agent, await _decide(result), **_resuming(options))
            return result

        return await self.call(run, input, **_identity(starting_agent, options))

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> Any:
        return self._block(lambda: self.run(starting_agent, input, **options))

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **options: Any) -> _StreamedRun:
        return _StreamedRun(self, starting_agent, input, options)


def durable(runner: type[Runner], **settings: Any) -> type[Runner]:
    """Returns a stand-in for `Runner` whose runs are durable. `settings` are those of `Adapter`."""
    if runner is not Runner:
        raise InvalidInputError("pass the SDK's `Runner`, as in `await durable(Runner).run(agent, input)`")
    return cast("type[Runner]", _DurableRunner(**settings))
