"""OpenAI's Responses API, with its stored responses and items."""

import json
import re
import secrets
import time

from openai.types.responses.response_create_params import ResponseCreateParamsBase

from vendors.openai_rules import check_length, check_schema, check_settings, check_shape
from vendors.script import History, Tool
from vendors.shapes import without
from vendors.vendor import OUTPUT_TOKENS, halves, new_id, require

# The SDK marks these as required because replies always have them. Codex and the AI SDK leave them out.
OPTIONAL = frozenset({"id", "status", "annotations", "strict", "detail", "type", "logprobs"})
PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
CALLS = ("function_call", "custom_tool_call")
OUTPUTS = ("function_call_output", "custom_tool_call_output")
NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")


class Responses:
    def __init__(self, vendor):
        self.vendor = vendor
        self.conversations = {}  # every item up to each stored response
        self.items = {}
        self.reasoning_before = {}

    def create(self, call, body, held=None, generate=True):
        check_shape(documented(body), ResponseCreateParamsBase, OPTIONAL)
        items = self.resolve(body, self.conversations | (held or {}))
        tools = [*body.get("tools", []), *(t for i in items if i["type"] == "additional_tools" for t in i["tools"])]
        history = history_of(body, items, tools)
        self.vendor.begin(call, history)
        effort = check_settings(body, (body.get("reasoning") or {}).get("effort"))
        check_options(body, tools)
        check_items(items)
        self.check_reasoning(call, items)
        prompt = [without(item, "id", "status", "encrypted_content") for item in items]
        self.vendor.read_prompt(call, body["model"], [*body.get("tools", []), body.get("instructions"), *prompt], 1024)
        output = []
        if generate and not (body.get("prompt_cache_options") or {}).get("prewarm"):
            output = [item_of(self.vendor.script.reply(history))]
            if effort != "none":
                output.insert(0, self.reasoning(call))
        else:
            call.turn = None
        id, stored = f"resp_{secrets.token_hex(24)}", body.get("store") is not False
        if held is not None:
            held[id] = items + output
        if stored:
            self.conversations[id] = items + output
            self.items |= {item["id"]: item for item in output}
            if len(output) == 2:
                self.reasoning_before[output[1]["id"]] = output[0]["id"]
        return {
            "id": id,
            "object": "response",
            "created_at": int(time.time()),
            "model": body["model"],
            "status": "completed",
            "error": None,
            "incomplete_details": None,
            "store": stored,
            "output": output,
            "usage": {
                "input_tokens": call.input_tokens,
                "input_tokens_details": {"cached_tokens": call.cache_reads},
                "output_tokens": OUTPUT_TOKENS if output else 0,
                "output_tokens_details": {"reasoning_tokens": OUTPUT_TOKENS // 2 if call.issued else 0},
                "total_tokens": call.input_tokens + (OUTPUT_TOKENS if output else 0),
            },
        }

    def reasoning(self, call):
        id, wanted = f"rs_{secrets.token_hex(24)}", (call.body.get("reasoning") or {}).get("summary")
        summary = [{"type": "summary_text", "text": "I will take the next step."}] if wanted else []
        return {"type": "reasoning", "id": id, "summary": summary, "encrypted_content": self.vendor.sign(call, id)}

    def resolve(self, body, conversations):
        """The whole conversation, with references replaced by what they name."""
        previous, given = body.get("previous_response_id"), body.get("input", [])
        require(
            not previous or previous in conversations,
            f"Previous response with id '{previous}' not found.",
            code="previous_response_not_found",
            param="previous_response_id",
        )
        items = list(conversations.get(previous, []))
        for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
            kind = item.get("type") or ("message" if "role" in item else "item_reference")
            if kind == "item_reference" or (kind == "reasoning" and not item.get("encrypted_content")):
                require(item.get("id") in self.items, f"Item with id '{item.get('id')}' not found.", status=404)
                item = self.items[item["id"]]
            items.append({"type": kind} | item)
        return items

    def check_reasoning(self, call, items):
        ids = {item.get("id") for item in items}
        for item, following in zip(items, [*items[1:], {"role": "user"}], strict=False):
            id = item.get("id")
            needed = self.reasoning_before.get(id, id)
            require(needed in ids, f"Item '{id}' was provided without its required 'reasoning' item: '{needed}'.")
            if item["type"] == "reasoning":
                content = item["encrypted_content"]
                valid = self.vendor.verify(call, content, id or self.vendor.signed.get(content))
                message = f"The encrypted content for item {id} could not be verified."
                require(valid, message, code="invalid_encrypted_content")
                require(not item.get("content"), "Invalid 'content': array too long. Expected maximum length 0.")
                followed = following.get("role", "assistant") == "assistant"
                require(followed, f"Item '{id}' of type 'reasoning' was provided without its required following item.")


def documented(body):
    """The request without the fields that Codex sends and the SDK lacks."""
    body, extra = without(body, "client_metadata"), {"message": "id", "custom_tool_call": "status"}
    if isinstance(body.get("input"), list):
        body["input"] = [without(item, extra.get(item.get("type", "message"))) for item in body["input"]]
    return body


def flatten(tools, namespace=None):
    for tool in tools:
        if tool["type"] == "namespace":
            yield from flatten(tool["tools"], tool["name"])
        elif tool["type"] in ("function", "custom"):
            yield tool, namespace


def history_of(body, items, tools):
    return History(
        tools=[Tool(tool["name"], tool.get("parameters"), namespace) for tool, namespace in flatten(tools)],
        texts=[json.dumps(item["content"]) for item in items if item["type"] == "message"],
        calls=[item.get("arguments") or item.get("input", "") for item in items if item["type"] in CALLS],
        results=[json.dumps(item["output"]) for item in items if item["type"] in OUTPUTS],
        schema=body.get("text", {}).get("format", {}).get("schema"),
    )


def check_options(body, tools):
    require((body.get("max_output_tokens") or 16) >= 16, "Invalid 'max_output_tokens': expected a value >= 16.")
    for tool, _ in flatten(tools):
        require(NAME.fullmatch(tool["name"]), f"Invalid tool name '{tool['name']}': string does not match pattern.")
        check_schema(tool["name"], tool.get("parameters") or {}, tool.get("strict"))
    if any(tool.get("defer_loading") for tool in body.get("tools", [])):
        require(any(tool["type"] == "tool_search" for tool in tools), "Deferred tools require tools.tool_search.")
    if "schema" in (output := body.get("text", {}).get("format", {})):
        check_schema(output["name"], output["schema"], output.get("strict"))


def check_items(items):
    ids = [item["id"] for item in items if item.get("id")]
    require(len(set(ids)) == len(ids), "Duplicate item found. Remove duplicate items from your input and try again.")
    pending = set()
    for i, item in enumerate(items):
        kind, id, prefix = item["type"], item.get("id"), PREFIXES.get(item["type"], "")
        for name in ("id", "call_id"):
            check_length(item.get(name), f"input[{i}].{name}")
        valid = id is None or (id.startswith(prefix) and NAME.fullmatch(id))
        require(valid, f"Invalid 'input[{i}].id': '{id}'. Expected an ID that begins with '{prefix}'.")
        if item.get("role") == "assistant" and isinstance(item["content"], list):
            valid = all(part.get("type") in ("output_text", "refusal") for part in item["content"])
            require(valid, "Invalid value: 'input_text'. Supported values are: 'output_text' and 'refusal'.")
        if kind in CALLS:
            require(NAME.fullmatch(item["name"]), f"Invalid 'input[{i}].name': string does not match pattern.")
            pending.add((f"{kind}_output", item["call_id"]))
        if kind in OUTPUTS:
            require(
                (kind, item["call_id"]) in pending, f"No tool call found for output with call_id {item['call_id']}."
            )
            pending.remove((kind, item["call_id"]))
    require(not pending, f"No tool output found for function call {[id for _, id in pending]}.")


def item_of(reply):
    if not reply.tool:
        text = {"type": "output_text", "text": reply.text, "annotations": []}
        item = {"type": "message", "role": "assistant", "content": [text]}
    else:
        item = {"call_id": new_id("call_"), "name": reply.tool.name}
        if reply.tool.namespace:
            item["namespace"] = reply.tool.namespace
        if reply.tool.parameters is None:
            item |= {"type": "custom_tool_call", "input": reply.arguments}
        else:
            item |= {"type": "function_call", "arguments": json.dumps(reply.arguments)}
    return item | {"id": f"{PREFIXES[item['type']]}_{secrets.token_hex(24)}", "status": "completed"}


def events_of(response):
    begun = response | {"status": "in_progress", "output": [], "usage": None}
    events = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for index, item in enumerate(response["output"]):
        empty, inner = item_events(item)
        events.append(
            ("output_item.added", {"output_index": index, "item": without(item, "encrypted_content") | empty})
        )
        events += [(name, fields | {"output_index": index, "item_id": item["id"]}) for name, fields in inner]
        events.append(("output_item.done", {"output_index": index, "item": item}))
    events.append(("completed", {"response": response}))
    return [{"type": f"response.{name}", "sequence_number": i, **fields} for i, (name, fields) in enumerate(events)]


def item_events(item):
    """The fields that are empty when the item is added, and the events that fill them."""

    def filling(name, field, text, **at):
        return [
            *((f"{name}.delta", {"delta": half, **at}) for half in halves(text)),
            (f"{name}.done", {field: text, **at}),
        ]

    def parts(field, part_name, text_name):
        events = []
        for index, part in enumerate(item[field]):
            at = {f"{field}_index": index}
            events.append((f"{part_name}.added", {"part": part | {"text": ""}, **at}))
            events += [*filling(text_name, "text", part["text"], **at), (f"{part_name}.done", {"part": part, **at})]
        return events

    if item["type"] == "reasoning":
        return {"summary": []}, parts("summary", "reasoning_summary_part", "reasoning_summary_text")
    if item["type"] == "message":
        return {"content": [], "status": "in_progress"}, parts("content", "content_part", "output_text")
    field = "arguments" if item["type"] == "function_call" else "input"
    return {field: "", "status": "in_progress"}, filling(f"{item['type']}_{field}", field, item[field])
