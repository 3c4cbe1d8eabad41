"""Makes a LangGraph graph durable. Its nodes, tools, model calls and routing functions become steps."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import operator
import types
import uuid
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar, cast

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import ensure_config, var_child_runnable_config
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langchain_core.tools.base import _format_output
from langchain_core.tracers import BaseTracer
from langgraph._internal._config import ensure_config as ensure_graph_config
from langgraph._internal._config import patch_configurable
from langgraph._internal._constants import (
    CONFIG_KEY_CALL,
    CONFIG_KEY_CHECKPOINTER,
    CONFIG_KEY_RUNTIME,
    CONFIG_KEY_SCRATCHPAD,
)
from langgraph._internal._runnable import RunnableCallable, RunnableSeq
from langgraph.errors import GraphInterrupt
from langgraph.graph import END, START, message
from langgraph.graph._branch import BranchSpec
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel, _messages, _runner
from langgraph.pregel._call import get_runnable_for_task
from langgraph.pregel._retry import arun_with_retry
from langgraph.types import Interrupt, PregelExecutableTask, Send

from .._errors import InvalidInputError
from .._service import Effect
from .._tasks.attempts import _on_thread
from .._tasks.definitions import EXECUTION
from ._adapter import Adapter
from ._changes import is_new_to
from ._checkpoints import RunSaver
from ._inputs import fingerprint
from ._objects import RECORD_CLASSES
from ._patching import intercept
from ._steps import (
    ask,
    ask_approval,
    blocking,
    effect_of,
    emit_text,
    group,
    is_distributed,
    is_recording,
    model_step,
    new_key,
    note_names,
    record,
    stable_uuid,
    would_block_frame,
)
from ._updates import restore, shorten, value_in

__all__ = ["durable"]

GraphT = TypeVar("GraphT", bound=Pregel[Any, Any, Any, Any])

_MIDDLEWARE = "langchain.agents.middleware."

RECORD_CLASSES.add(Send)


def _intercept_both(owner: object, blocking_name: str, async_name: str) -> Callable[[Any], None]:
    """Intercepts both forms of a method with one async replacement."""

    def decorate(replacement: Any) -> None:
        intercept(owner, async_name)(replacement)

        @intercept(owner, blocking_name)
        def replace_blocking(original: Any, *arguments: Any, **keywords: Any) -> Any:
            if would_block_frame():
                return original(*arguments, **keywords)
            return blocking(lambda: replacement(_as_async(original), *arguments, **keywords))

    return decorate


def _as_async(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    return lambda *arguments, **keywords: _on_thread(functools.partial(function, *arguments, **keywords))


def _uuid4() -> uuid.UUID:
    """Message ids must be the same on replay, since a recorded update may name a message to replace or remove."""
    return stable_uuid(":message") if is_recording() else uuid.uuid4()


vars(message)["uuid"] = vars(_messages)["uuid"] = types.SimpleNamespace(**vars(uuid) | {"uuid4": _uuid4})
vars(_messages)["uuid4"] = _uuid4


class _EmitText(BaseCallbackHandler):
    run_inline = True
    has_streamed = False

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        self.has_streamed = True
        emit_text(str(chunk.text) if chunk else token)


def _prompt(model: BaseChatModel, messages: list[Any]) -> object:
    return [getattr(model, "model_name", None) or getattr(model, "model", None), *(it.content for it in messages)]


@_intercept_both(BaseChatModel, "_generate_with_cache", "_agenerate_with_cache")
async def _generate(generate: Any, model: BaseChatModel, messages: list[Any], *arguments: Any, **keywords: Any) -> Any:
    manager = keywords.get("run_manager")

    async def run() -> tuple[Any, str]:
        emitter = _EmitText()
        if manager:
            manager.handlers = [*manager.handlers, emitter]
        result = await generate(model, messages, *arguments, **keywords)
        if not emitter.has_streamed:
            emit_text("".join(generation.text for generation in result.generations[:1]))
        return result, uuid.uuid4().hex

    result, id = await model_step("model", run, prompt=_prompt(model, messages))
    if manager:
        # A callback that outlives a replay, such as one that counts tokens, must not see this answer twice.
        manager.handlers = [it for it in manager.handlers if isinstance(it, BaseTracer) or is_new_to(it, id)]
    return result


async def _record_stream(model: BaseChatModel, input: Any, chunks: Callable[[], Any]) -> list[Any]:
    """Records a stream as one chunk, since a chunk for each token would be many times the size of the answer."""

    def seen(chunk: Any) -> Any:
        emit_text(str(chunk.text))
        return chunk

    async def collect() -> list[Any]:
        stream = chunks()
        if isinstance(stream, AsyncIterator):
            parts = [seen(chunk) async for chunk in stream]
        else:
            parts = await _on_thread(lambda: list(map(seen, stream)))
        return [functools.reduce(operator.add, parts)]

    return await model_step("model", collect, prompt=_prompt(model, model._convert_input(input).to_messages()))


@intercept(BaseChatModel, "astream")
async def _astream(astream: Any, model: BaseChatModel, input: Any, *more: Any, **keywords: Any) -> AsyncIterator[Any]:
    for chunk in await _record_stream(model, input, lambda: astream(model, input, *more, **keywords)):
        yield chunk


@intercept(BaseChatModel, "stream")
def _stream(stream: Any, model: BaseChatModel, input: Any, *more: Any, **keywords: Any) -> Iterator[Any]:
    chunks = functools.partial(stream, model, input, *more, **keywords)
    yield from chunks() if would_block_frame() else blocking(lambda: _record_stream(model, input, chunks))


async def _answer(interrupt: Interrupt[Any]) -> Any:
    """Asks a person. LangChain's middleware for approvals gets one yes-or-no item for each tool call."""

    async def decide(request: dict[str, Any], id: object) -> dict[str, str]:
        return {"type": "approve" if await ask_approval(request["name"], str(id), request["args"]) else "reject"}

    match interrupt.value:
        case {"type": "tool_approval", "tool_call_id": id}:
            return await decide(interrupt.value, id)
        case {"action_requests": requests, "review_configs": _}:
            return {"decisions": await asyncio.gather(*map(decide, requests, itertools.count(1)))}
    is_yes_or_no = interrupt.response_schema == {"type": "boolean"}
    return await ask("interrupt", interrupt.value, answer=bool if is_yes_or_no else object)


async def _answering_interrupts(run: Callable[[RunnableConfig], Awaitable[Any]], config: RunnableConfig | None) -> Any:
    """Runs a node or a tool again after each `interrupt`, as LangGraph does, but without stopping the graph."""
    config = ensure_config(config)
    scratchpad = config["configurable"].get(CONFIG_KEY_SCRATCHPAD)
    answers: list[Any] = []
    tasks: list[Any] = []
    start_task: Any = config["configurable"].get(CONFIG_KEY_CALL)

    def call_once(numbers: Iterator[int], *arguments: Any, **keywords: Any) -> Any:
        """Starts a `@task`, unless the code started it before the interrupt."""
        if (number := next(numbers)) == len(tasks):
            tasks.append(start_task(*arguments, **keywords))
        return tasks[number]

    while scratchpad:
        fresh = dataclasses.replace(scratchpad, resume=list(answers), interrupt_counter=itertools.count().__next__)
        call = functools.partial(call_once, itertools.count())
        config = patch_configurable(config, {CONFIG_KEY_SCRATCHPAD: fresh, CONFIG_KEY_CALL: call})
        token = var_child_runnable_config.set(config)
        try:
            return await run(config)
        except GraphInterrupt as interruption:
            if not interruption.args[0]:
                raise
            interrupt = interruption.args[0][0]
        finally:
            var_child_runnable_config.reset(token)
        answers.append(await _answer(interrupt))
    return await run(config)


def _context_of(config: RunnableConfig) -> object:
    return getattr(config["configurable"].get(CONFIG_KEY_RUNTIME), "context", None)


async def _in_step(run: Callable[[RunnableConfig], Awaitable[Any]], config: RunnableConfig) -> Any:
    """Runs a node or a tool apart from the graph's scheduler and checkpointer, since a replay does not run it."""
    loop, counter = asyncio.get_running_loop(), itertools.count()

    def start_task(function: Any, input: Any, retry_policy: Any = None, timeout: Any = None, **_: Any) -> Any:
        code: Any = cast(RunnableSeq, get_runnable_for_task(function)).steps[0]
        step = _AsStep(code, code.name, "at_most_once") if is_recording() else code
        task = PregelExecutableTask(
            code.name, input, step, deque(), config, (), (), None, code.name, (), timeout=timeout
        )
        call = arun_with_retry(task, retry_policy)
        is_async = asyncio._get_running_loop() is not None
        return asyncio.create_task(call) if is_async else asyncio.run_coroutine_threadsafe(call, loop)

    changes: dict[str, Any] = {CONFIG_KEY_CHECKPOINTER: None, CONFIG_KEY_CALL: start_task}
    if scratchpad := config["configurable"].get(CONFIG_KEY_SCRATCHPAD):
        changes[CONFIG_KEY_SCRATCHPAD] = dataclasses.replace(scratchpad, interrupt_counter=counter.__next__)
    config = patch_configurable(config, changes)
    var_child_runnable_config.set(config)
    try:
        return await run(config)
    except GraphInterrupt:
        if scratchpad and next(counter) <= len(scratchpad.resume):
            raise InvalidInputError("a graph that this step calls was interrupted; add that graph as a node") from None
        raise


def _model_arguments(tool: BaseTool, tool_input: object) -> object:
    """Leaves out injected arguments, such as the graph's whole state."""
    if not isinstance(tool_input, dict):
        return tool_input
    is_open = isinstance(tool.args_schema, dict) or not tool.args_schema
    fields = tool_input if is_open else getattr(tool.tool_call_schema, "model_fields", tool_input)
    return {name: value for name, value in tool._filter_injected_args(tool_input).items() if name in fields}


@_intercept_both(BaseTool, "run", "arun")
async def _run_tool(run: Any, tool: BaseTool, tool_input: Any, *more: Any, **keywords: Any) -> Any:
    call_id = keywords.get("tool_call_id")
    name = f"{tool.name}.{call_id}" if call_id else tool.name
    input = {"tool": tool.name, "arguments": _model_arguments(tool, tool_input)}
    key = new_key(name, input)

    async def run_as_step(config: RunnableConfig) -> Any:
        async def call() -> tuple[Any]:
            return (await _in_step(lambda it: run(tool, tool_input, *more, **keywords | {"config": it}), config),)

        result = await record(name, call, effect_of(tool.name), input, (_context_of(config),), key=key)
        return result[0] if isinstance(result, tuple) else _format_output(result, None, call_id, tool.name, "success")

    return await _answering_interrupts(run_as_step, keywords.get("config"))


for _kind in (StructuredTool, Tool):
    # These would hand a blocking tool to a thread before its step has begun.
    intercept(_kind, "ainvoke")(lambda _, *arguments, **keywords: BaseTool.ainvoke(*arguments, **keywords))


def _module_of(runnable: object) -> str:
    function = (runnable.func or runnable.afunc) if isinstance(runnable, RunnableCallable) else None
    return getattr(function, "__module__", None) or ""


def _is_framework_code(runnable: object) -> bool:
    """Whether this only arranges calls to models, tools and other nodes, and so can run again on replay."""
    modules = ("langgraph.", "langchain.agents.factory", f"{_MIDDLEWARE}human_in_the_loop")
    return isinstance(runnable, Pregel | ToolNode) or _module_of(runnable).startswith(modules)


def _default_effect(node: object) -> Effect:
    """LangChain's own middleware has no effects, except for its shell. `types` wraps a user's functions."""
    module = _module_of(node)
    is_built_in = module.startswith(_MIDDLEWARE) and not module.endswith((".types", ".shell_tool"))
    return "none" if is_built_in else "at_most_once"


class _AsStep(Runnable[Any, Any]):
    """Runs a node, or the function of a conditional edge, as a step. Without a default effect, it is no step."""

    def __init__(self, inner: Runnable[Any, Any], name: str, default: Effect | None) -> None:
        self._inner, self._name = inner, name
        self._effect = effect_of(name, default) if default and not _is_framework_code(inner) else None

    def invoke(self, input: Any, config: RunnableConfig | None = None, **keywords: Any) -> Any:
        if would_block_frame():
            return self._inner.invoke(input, config)
        return blocking(lambda: self._run(_as_async(self._inner.invoke), self._effect, input, config))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **keywords: Any) -> Any:
        inner, effect = self._inner, self._effect
        if not (effect and isinstance(inner, RunnableCallable) and inner.func and not inner.afunc):
            try:
                return await self._run(inner.ainvoke, effect, input, config)
            except NotImplementedError as error:
                if effect or isinstance(inner, Pregel) or not str(error).startswith("Asynchronous implementation of"):
                    raise
            # The node's middleware is blocking. On Temporal the step includes its tools, so it has their effects.
            effect = "at_most_once" if isinstance(inner, ToolNode) and is_distributed() else "none"
        return await self._run(_as_async(inner.invoke), effect, input, config)

    async def _run(
        self, invoke: Callable[..., Awaitable[Any]], effect: Effect | None, state: Any, config: RunnableConfig | None
    ) -> Any:
        if effect is None:
            return await _answering_interrupts(functools.partial(invoke, state), config)
        name, key = self._name, new_key(self._name, None)

        async def run_as_step(config: RunnableConfig) -> Any:
            async def call() -> tuple[Any]:
                return (shorten(await _in_step(functools.partial(invoke, state), config), state),)

            result = await record(name, call, effect, {"node": name}, (state, _context_of(config)), key=key)
            return restore(result[0], state) if isinstance(result, tuple) else result

        return await _answering_interrupts(run_as_step, config)


def _with_routing_step(writer: Any) -> Any:
    branch = getattr(getattr(writer, "func", None), "__self__", None)
    if isinstance(branch, BranchSpec):
        branch = branch._replace(path=_AsStep(branch.path, branch.path.name or "route", "none"))
        writer = copy.copy(writer)
        writer.func, writer.afunc = branch._route, branch._aroute
    return writer


def _with_step(task: Any) -> Any:
    if not isinstance(task.proc, RunnableSeq):
        return task
    proc = copy.copy(task.proc)
    node, *writers = map(_with_routing_step, proc.steps)
    if any(getattr(write, "channel", None) == END for write in getattr(writers[-1], "writes", ())):
        # An `@entrypoint` is written to be replayed, and its tasks are the steps.
        if EXECUTION.get() and getattr(node, "func", None):
            raise InvalidInputError("an `@entrypoint` must be defined with `async def` to be durable")
        node = _AsStep(node, task.name, None)
    elif task.name != START:
        node = _AsStep(node, task.name, _default_effect(node))
    proc.steps = [node, *writers]
    return dataclasses.replace(task, proc=proc)


def _group_of(task: Any) -> contextlib.AbstractContextManager[None]:
    """Names a node's steps by its superstep, and by its place among the `Send`s or tasks of that superstep."""

    def numbers(path: Any) -> list[str]:
        if isinstance(path, tuple):
            return [number for part in path for number in numbers(part)]
        return [str(path)] if type(path) is int else []

    return group(".".join([str(task.config["metadata"].get("langgraph_step")), task.name, *numbers(task.path)]))


@intercept(_runner, "arun_with_retry")
async def _arun_task(run: Any, task: Any, *arguments: Any, **keywords: Any) -> Any:
    with _group_of(task):
        return await run(_with_step(task), *arguments, **keywords)


@intercept(_runner, "run_with_retry")
def _run_task(run: Any, task: Any, *arguments: Any, **keywords: Any) -> Any:
    with _group_of(task):
        return run(_with_step(task), *arguments, **keywords)


def _names_in(graph: Any) -> Iterator[str]:
    """Yields the names of a graph's nodes and tools, and of its subgraphs'."""
    for name, node in graph.nodes.items():
        yield name
        yield from getattr(node.bound, "tools_by_name", ())
        for subgraph in node.subgraphs:
            if isinstance(subgraph, Pregel):
                yield from _names_in(subgraph)


class _DurableGraph(Adapter):
    def __init__(self, graph: Any, **settings: Any) -> None:
        super().__init__(**settings)
        self._graph = graph

    def __getattr__(self, name: str) -> Any:
        if name in ("batch", "abatch", "batch_as_completed", "abatch_as_completed", "stream_events"):
            raise InvalidInputError(f"`{name}` cannot be made durable; use `ainvoke` or `astream` for each input")
        return getattr(RunSaver.attach(self._graph), name)

    def with_config(self, *arguments: Any, **keywords: Any) -> _DurableGraph:
        configured = object.__new__(_DurableGraph)
        vars(configured).update(vars(self), _graph=self._graph.with_config(*arguments, **keywords))
        return configured

    async def _events(self, method: str, input: Any, config: Any, options: dict[str, Any]) -> AsyncIterator[Any]:
        graph, input = RunSaver.attach(self._graph), _copy_input(input)
        note_names(_names_in(graph))
        breakpoints = graph.interrupt_before_nodes, graph.interrupt_after_nodes
        can_pause = any((*breakpoints, options.get("interrupt_before"), options.get("interrupt_after")))
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(group(graph.name))
            if isinstance(graph.checkpointer, RunSaver):
                await stack.enter_async_context(graph.checkpointer.saving(self._thread_id(config)))
            while True:
                result = getattr(graph, method)(input, config, **options)
                if inspect.isawaitable(result):
                    yield await result
                else:
                    async for event in result:
                        yield event
                if not (can_pause and graph.checkpointer and await _may_continue(await graph.aget_state(config))):
                    break
                input = None

    def _identity(self, config: Any, options: dict[str, Any]) -> dict[str, object]:
        context = fingerprint(options.get("context"))
        return {"graph": self._graph.name, "thread_id": self._thread_id(config), "context": context}

    def _stream(self, method: str, input: Any, config: Any, options: dict[str, Any]) -> Any:
        events = functools.partial(self._events, method, input, config, options)
        return Adapter.stream(self, events, input, **self._identity(config, options))

    def _thread_id(self, config: Any) -> str | None:
        id = ensure_graph_config(self._graph.config, config)["configurable"].get("thread_id")
        return None if id is None else str(id)

    async def ainvoke(self, input: Any, config: Any = None, **options: Any) -> Any:
        async def run() -> Any:
            return [result async for result in self._events("ainvoke", input, config, options)][-1]

        return await self.call(run, input, **self._identity(config, options))

    def invoke(self, input: Any, config: Any = None, **options: Any) -> Any:
        return self._block(lambda: self.ainvoke(input, config, **options))

    def astream(self, input: Any, config: Any = None, **options: Any) -> Any:
        return self._stream("astream", input, config, options)

    def astream_events(self, input: Any, config: Any = None, **options: Any) -> Any:
        return self._stream("astream_events", input, config, options)

    def stream(self, input: Any, config: Any = None, **options: Any) -> Any:  # type: ignore[override]
        return self._stream_sync(self.astream(input, config, **options))


def _copy_input(value: Any) -> Any:
    """A graph changes its input, if only by giving messages ids, and a replay must start from the original."""
    if type(value) is dict:
        return {key: _copy_input(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_copy_input, value))
    return value.model_copy() if isinstance(value, BaseMessage) else value


async def _may_continue(state: Any) -> bool:
    """Asks about a graph that has stopped at `interrupt_before` or `interrupt_after`."""
    if not state.next:
        return False
    last = (value_in(state.values, "messages") or [None])[-1]
    calls = [{"tool": call["name"], "arguments": call["args"]} for call in getattr(last, "tool_calls", ())]
    return bool(await ask("continue", {"next": state.next, "calls": calls}))


def durable(graph: GraphT, **settings: Any) -> GraphT:
    """Returns a stand-in for a compiled graph whose runs are durable. `settings` are those of `Adapter`."""
    if not isinstance(graph, Pregel):
        raise InvalidInputError("pass a compiled graph, as in `durable(builder.compile())`")
    return cast(GraphT, _DurableGraph(graph, **settings))
