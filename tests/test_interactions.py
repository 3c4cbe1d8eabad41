"""Gemini's Interactions API on a route whose primary has an outage, through the official SDK."""

import asyncio
import contextlib
import json
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from google import genai

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parent / "agents")
    from cell import OUTAGES, VENDORS, configuration
    from vendors.gemini import PLACEHOLDERS, Gemini
    from vendors.script import ANSWER, TASK, History, Script, Tool
    from vendors.vendor import halves, listening, new_id, require

MODEL = "gemini-3.1-pro-preview"
OTHER_VENDORS = [vendor for vendor in VENDORS if vendor != "gemini"]


def strings(*names):
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": list(names)}


TOOLS = [
    {"type": "function", "name": "read_file", "parameters": strings("file_path")},
    {"type": "function", "name": "edit_file", "parameters": strings("file_path", "old_string", "new_string")},
]


class Interactions(Gemini):
    """Knows only its own interactions and signatures, and requires a thought before each tool call."""

    def routes(self):
        self.stored = {}
        return [self.post("/{version:v1|v1beta}/interactions", self.interact)]

    def interact(self, call, _):
        body = call.body
        previous = body.get("previous_interaction_id")
        require(previous is None or previous in self.stored, "Requested entity was not found.", status=404)
        steps = self.stored.get(previous, []) + body["input"]
        history = History(
            tools=[Tool(tool["name"], tool["parameters"]) for tool in body["tools"]],
            texts=[part["text"] for step in steps for part in step.get("content", [])],
            calls=[json.dumps(step["arguments"]) for step in steps if step["type"] == "function_call"],
            results=[step["result"] for step in steps if step["type"] == "function_result"],
        )
        self.begin(call, history)
        has_thought = False
        for step in steps:
            if step["type"] == "thought":
                signature = step["signature"]
                require(signature in PLACEHOLDERS or self.verify(call, signature), "Corrupted thought signature.")
            require(has_thought or step["type"] != "function_call", "Request contains an invalid argument.")
            has_thought = step["type"] == "thought" or (has_thought and step["type"] == "model_output")
        reply = self.script.reply(history)
        if reply.tool:
            output = {"type": "function_call", "id": new_id(), "name": reply.tool.name, "arguments": reply.arguments}
        else:
            output = {"type": "model_output", "content": [{"type": "text", "text": reply.text}]}
        outputs = [{"type": "thought", "signature": self.sign(call)}, output]
        head = {"id": new_id("v1_"), "status": "requires_action" if reply.tool else "completed"}
        self.stored[head["id"]] = steps + outputs
        return list(events_of(head, outputs)) if body.get("stream") else head | {"steps": outputs}


def events_of(head, steps):
    yield {"event_type": "interaction.created", "interaction": head | {"status": "in_progress"}}
    for index, step in enumerate(steps):
        is_call = step["type"] == "function_call"
        yield {"event_type": "step.start", "index": index, "step": step | {"arguments": {}} if is_call else step}
        for half in halves(json.dumps(step["arguments"])) if is_call else []:
            yield {"event_type": "step.delta", "index": index, "delta": {"type": "arguments_delta", "arguments": half}}
        yield {"event_type": "step.stop", "index": index}
    yield {"event_type": "interaction.completed", "interaction": head}


def assemble(stream):
    """Builds an interaction from its deltas, as a client does."""
    steps, arguments = [], ""
    for event in (event.model_dump(exclude_none=True) for event in stream):
        match event:
            case {"event_type": "step.start", "index": index, "step": step}:
                assert index == len(steps)
                steps.append(step)
            case {"delta": {"type": "thought_signature", "signature": signature}, "index": index}:
                steps[index]["signature"] = signature
            case {"delta": {"type": "text"} as text, "index": index}:
                steps[index].setdefault("content", []).append(text)
            case {"delta": {"type": "arguments_delta", "arguments": more}}:
                arguments += more
            case {"event_type": "step.stop", "index": index} if arguments:
                steps[index]["arguments"], arguments = json.loads(arguments), ""
    assert event["event_type"] == "interaction.completed"
    return event["interaction"] | {"steps": steps}


def run_session(client, stream, store):
    """Returns the answer. With `store`, each call sends only its new steps."""
    steps, earlier = [{"type": "user_input", "content": [{"type": "text", "text": TASK}]}], {}
    for status in ("requires_action", "requires_action", "completed"):
        reply = client.interactions.create(model=MODEL, input=steps, tools=TOOLS, stream=stream, store=store, **earlier)
        reply = assemble(reply) if stream else reply.model_dump(exclude_none=True)
        assert reply["status"] == status
        results = [
            {
                "type": "function_result",
                "call_id": step["id"],
                "result": Path(step["arguments"]["file_path"]).read_text(),
            }
            for step in reply["steps"]
            if step["type"] == "function_call"
        ]
        if store:
            steps, earlier = results, {"previous_interaction_id": reply["id"]}
        else:
            steps = steps + reply["steps"] + results
    return "".join(part["text"] for part in reply["steps"][-1]["content"])


@pytest.fixture
def route(start, tmp_path):
    """Starts a route's two mock vendors and its gateway. Returns a client, and the calls that each vendor gets."""
    script, loop, servers = Script(tmp_path), asyncio.new_event_loop(), contextlib.AsyncExitStack()
    script.write_files()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def wait_for(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(30)

    def route(vendor, outage):
        fallback = Interactions if vendor == "gemini" else VENDORS[vendor][0]
        mocks = {
            "primary": Interactions(script, OUTAGES[outage]),
            # After an outage of one turn the fallback goes down, so that the session has to return.
            "fallback": fallback(script, lambda turn: outage == "one-turn" and turn == 2),
        }
        urls = {name: wait_for(servers.enter_async_context(listening(mock.routes()))) for name, mock in mocks.items()}
        caller = SimpleNamespace(model=MODEL, side_models=[], vendor="gemini")
        config = configuration(caller, {"primary": "gemini", "fallback": vendor}, urls)
        gateway = start("serve", config=config, env={f"{name.upper()}_KEY": mock.key for name, mock in mocks.items()})
        client = servers.enter_context(genai.Client(api_key="key", http_options={"base_url": gateway.url}))
        return client, {name: mock.calls for name, mock in mocks.items()}

    yield route
    wait_for(servers.aclose())
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def answered(calls):
    """Who answered each turn, by initial, and with which call. No call may have been rejected."""
    assert [call.error for each in calls.values() for call in each if 400 <= call.status < 500] == []
    turns = {call.turn: (name[0], call) for name in calls for call in calls[name] if call.status == 200}
    return "".join(turns[turn][0] for turn in sorted(turns)), [turns[turn][1] for turn in sorted(turns)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("store", [False, True])
@pytest.mark.parametrize("vendor", OTHER_VENDORS)
def test_a_session_runs_at_another_vendor_with_its_reasoning(route, vendor, store, stream):
    client, calls = route(vendor, "start")
    assert run_session(client, stream, store) == ANSWER
    served, turns = answered(calls)
    assert served == "fff" and calls["primary"]
    assert {turn.issued for turn in turns[:2] if turn.issued} == turns[2].returned


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("vendor", ["anthropic", "openai"])
def test_a_session_leaves_gemini_and_comes_back(route, vendor, stream):
    client, calls = route(vendor, "one-turn")
    assert run_session(client, stream, store=False) == ANSWER
    served, turns = answered(calls)
    assert (served, turns[2].returned) == ("pfp", {turns[0].issued})


@pytest.mark.parametrize("stream", [False, True])
def test_a_session_moves_to_a_second_key(route, stream):
    client, calls = route("gemini", "middle")
    assert run_session(client, stream, store=False) == ANSWER
    served, turns = answered(calls)
    assert (served, turns[2].returned) == ("pff", {turns[1].issued})


def test_gemini_continues_a_translated_interaction(route, monkeypatch):
    monkeypatch.setitem(OUTAGES, "first-turn", lambda turn: turn == 0)
    client, calls = route("anthropic", "first-turn")
    assert run_session(client, stream=False, store=True) == ANSWER
    served, turns = answered(calls)
    assert served == "fpp"
    assert ["previous_interaction_id" in turn.body for turn in turns] == [False, False, True]


@pytest.mark.parametrize("vendor", OTHER_VENDORS)
def test_structured_output_and_a_thinking_level_are_accepted(route, vendor):
    client, calls = route(vendor, "start")
    output = {"type": "text", "mime_type": "application/json", "schema": strings("port")}
    options = {"response_format": output, "generation_config": {"thinking_level": "high"}}
    client.interactions.create(model=MODEL, input="Name a port.", **options)
    served, [call] = answered(calls)
    assert served == "f" and "required" in json.dumps(call.body)
