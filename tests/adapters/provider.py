"""An OpenAI server whose model follows a script. It speaks Chat Completions and Responses, with or without streaming.

The last user message is the script, as JSON: `{"turns": [[[tool, arguments], ...], ...]}`. Each turn is one reply with
those tool calls. The reply after the last turn is `answer`, or else the results of all the calls, joined by `|`.
"""

import contextlib
import json
import time
import uuid


def script(*turns, **more):
    return json.dumps({"turns": turns} | more)


def _text(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _chat(text, calls, is_streamed):
    calls = [{"index": n, "id": id, "type": "function", "function": call} for n, (id, call) in enumerate(calls)]
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": "gpt-5.4-mini"}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    message = {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})
    end = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    if not is_streamed:
        return head | {"object": "chat.completion", "choices": [end | {"message": message}], "usage": usage}
    deltas = [message] if calls else [{"role": "assistant", "content": part} for part in (text[:2], text[2:])]
    head |= {"object": "chat.completion.chunk"}
    chunks = [head | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    return [*chunks, head | {"choices": [end | {"delta": {}}], "usage": usage}]


def _responses(text, calls, is_streamed):
    output = [{"type": "function_call", "id": f"fc_{id}", "call_id": id} | call for id, call in calls]
    content = [{"type": "output_text", "text": text, "annotations": []}]
    message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    head = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": time.time(), "model": "gpt-5.4-mini"}
    response = head | {"status": "completed", "output": output or [message], "usage": usage}
    if not is_streamed:
        return response
    delta = {"type": "response.output_text.delta", "item_id": "msg_1", "output_index": 0, "content_index": 0}
    return [
        {"type": "response.created", "response": head | {"output": []}},
        *(delta | {"delta": part} for part in ([] if calls else [text[:2], text[2:]])),
        *({"type": "response.output_item.done", "output_index": n, "item": it} for n, it in enumerate(output)),
        {"type": "response.completed", "response": response},
    ]


class Provider:
    def __init__(self):
        self.requests = []
        self.failures = 0
        self.latency = 0

    def _reply(self, body):
        items = body.get("messages") or body["input"]
        start = max(n for n, item in enumerate(items) if item.get("role") == "user")
        plan, since = json.loads(_text(items[start]["content"])), items[start + 1 :]
        results = [it for it in since if it.get("role") == "tool" or it.get("type") == "function_call_output"]
        turn = len({(it.get("tool_call_id") or it["call_id"]).split("_")[1] for it in results})
        self.requests.append({"run": plan.get("run"), "turn": turn, "at": time.time(), "items": items})
        calls = [
            (f"call_{turn}_{uuid.uuid4().hex[:8]}", {"name": name, "arguments": json.dumps(arguments)})
            for name, arguments in [*plan["turns"], []][turn]
        ]
        text = plan.get("answer") or "|".join(_text(it.get("content") or it.get("output", "")) for it in results)
        return (_chat if "messages" in body else _responses)(None if calls else text, calls, body.get("stream"))

    def handle(self, request):
        # The caller may have been killed, before or after it sent the whole request.
        with contextlib.suppress(ConnectionError, json.JSONDecodeError):
            body = json.loads(request.rfile.read(int(request.headers.get("content-length", 0))))
            status, reply = (400, {"error": {"message": "not now"}}) if self.failures else (200, self._reply(body))
            self.failures = max(self.failures - 1, 0)
            time.sleep(self.latency)
            is_stream = isinstance(reply, list)
            data = "".join(f"data: {json.dumps(it)}\n\n" for it in reply) if is_stream else json.dumps(reply)
            request.send_response(status)
            request.send_header("content-type", "text/event-stream" if is_stream else "application/json")
            request.send_header("content-length", str(len(data)))
            request.end_headers()
            request.wfile.write(data.encode())
