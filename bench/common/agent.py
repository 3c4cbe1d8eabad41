"""A coding agent's conversation, which grows by one tool call and its result on each call."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from bench.common.harness import compact
from bench.common.script import MARK, Script
from bench.common.texts import KINDS, name, phrase

TOOLS = 44
SYSTEM_BYTES = 12_000
NEW_TURNS = 24
Json: TypeAlias = dict[str, Any]


def schema(draw: random.Random, depth: int) -> Json:
    """An object, with others inside it down to `depth`."""

    def field() -> Json:
        shapes: list[Json] = [{"type": "string"}, {"type": "boolean"}, {"type": "integer", "minimum": 0}]
        shapes.append({"type": "string", "enum": sorted({name(draw) for _ in range(3)})})
        if depth:
            inner = schema(draw, depth - 1)
            shapes += [inner, {"type": "array", "items": inner}]
        return draw.choice(shapes) | {"description": phrase(draw, draw.randint(3, 12))}

    properties = {name(draw): field() for _ in range(draw.randint(1, 4))}
    return {"type": "object", "properties": properties, "required": [*properties][:1], "additionalProperties": False}


@functools.cache
def functions() -> list[Json]:
    draw = random.Random(0)
    return [
        {
            "name": f"{name(draw)}_{number}",
            "description": KINDS["prose"].excerpt(draw, draw.randint(80, 600)),
            "parameters": schema(draw, 2),
        }
        for number in range(TOOLS)
    ]


@dataclass(frozen=True)
class Turn:
    id: str
    remark: str
    tool: str
    arguments: Json
    result: str


def turns(draw: random.Random, labels: Iterator[str]) -> Iterator[Turn]:
    """Mostly files read and commands run, and sometimes an edit."""
    for label in labels:
        arguments = {"path": f"src/{name(draw)}.py", "line": draw.randrange(900)}
        if draw.random() < 0.3:
            arguments["text"] = KINDS["code"].excerpt(draw, draw.randint(100, 1200))
        kind = KINDS[draw.choice(["code", "code", "code", "escapes", "prose"])]
        result = f"Result {label}:\n{kind.excerpt(draw, draw.randint(100, 4000))}"
        remark = f"Step {label}. {phrase(draw, draw.randint(5, 40))}"
        yield Turn(f"call_{label}", remark, draw.choice(functions())["name"], arguments, result)


def chat_turn(turn: Turn) -> list[Json]:
    call = {"id": turn.id, "type": "function", "function": {"name": turn.tool, "arguments": compact(turn.arguments)}}
    return [
        {"role": "assistant", "content": turn.remark, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": turn.id, "content": turn.result},
    ]


def anthropic_turn(turn: Turn) -> list[Json]:
    call = {"type": "tool_use", "id": turn.id, "name": turn.tool, "input": turn.arguments}
    return [
        {"role": "assistant", "content": [{"type": "text", "text": turn.remark}, call]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": turn.id, "content": turn.result}]},
    ]


def responses_turn(turn: Turn) -> list[Json]:
    return [
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": turn.remark}]},
        {"type": "function_call", "call_id": turn.id, "name": turn.tool, "arguments": compact(turn.arguments)},
        {"type": "function_call_output", "call_id": turn.id, "output": turn.result},
    ]


def chat_opening(system: str, task: Json) -> Json:
    tools = [{"type": "function", "function": function} for function in functions()]
    return {"messages": [{"role": "system", "content": system}, task], "tools": tools}


def anthropic_opening(system: str, task: Json) -> Json:
    tools = [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions()]
    blocks = [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
    return {"max_tokens": 32_000, "messages": [task], "system": blocks, "tools": tools}


def responses_opening(system: str, task: Json) -> Json:
    tools = [{"type": "function"} | function for function in functions()]
    return {"instructions": system, "input": [task], "tools": tools, "store": False}


@dataclass(frozen=True)
class Dialect:
    path: str
    history: str
    opening: Callable[[str, Json], Json]
    turn: Callable[[Turn], list[Json]]


CHAT = Dialect("/v1/chat/completions", "messages", chat_opening, chat_turn)
ANTHROPIC = Dialect("/v1/messages", "messages", anthropic_opening, anthropic_turn)
RESPONSES = Dialect("/v1/responses", "input", responses_opening, responses_turn)


def conversation(dialect: Dialect, size: int, seed: int = 0, **fields: object) -> Script:
    """Bodies of `size` bytes on average. All seeds share the system prompt and tools, as a fleet's agents do.

    After `NEW_TURNS` calls it goes back to where it began, and takes new turns from there.
    """

    def written(turn: Turn) -> str:
        return "".join(f",{compact(item)}" for item in dialect.turn(turn))

    draw = random.Random(seed)
    system = KINDS["prose"].excerpt(random.Random(0), SYSTEM_BYTES)
    body: Json = fields | dialect.opening(system, {"role": "user", "content": KINDS["prose"].excerpt(draw, 600)})
    body[dialect.history].append(MARK)
    start, end = compact(body).split(f',"{MARK}"')
    new = [written(turn) for turn in turns(draw, itertools.repeat(MARK, NEW_TURNS))]
    room = size - len(start) - len(end) - sum(map(len, itertools.accumulate(new))) // NEW_TURNS
    earlier, more = [], map(written, turns(draw, (f"a{number}" for number in itertools.count())))
    while room > 0:
        earlier.append(next(more))
        room -= len(earlier[-1])
    return Script(start + "".join(earlier), new, end)
