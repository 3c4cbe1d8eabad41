"""Mistral, which forbids unknown fields. The field names are those of ChatCompletionRequest in its SDK."""

import re

from vendors.chat import ChatVendor
from vendors.vendor import Rejection, new_id, require

FIELDS = {
    *("model", "messages", "temperature", "top_p", "max_tokens", "stream", "stop", "random_seed", "metadata", "n"),
    *("response_format", "tools", "tool_choice", "presence_penalty", "frequency_penalty", "prediction"),
    *("parallel_tool_calls", "reasoning_effort", "prompt_mode", "prompt_cache_key", "safe_prompt", "guardrails"),
}
MESSAGE_FIELDS = {
    "system": {"role", "content"},
    "user": {"role", "content"},
    "assistant": {"role", "content", "tool_calls", "prefix"},
    "tool": {"role", "content", "tool_call_id", "name"},
}


class Mistral(ChatVendor):
    cache_minimum = 64

    def error(self, rejection):
        error = super().error(rejection)["error"] | {"object": "error"}
        if rejection.status == 422:
            detail = {"type": "extra_forbidden", "loc": ["body", rejection.param], "msg": rejection.message}
            error |= {"message": {"detail": [detail]}, "param": None}
        return error

    def call_id(self):
        return new_id(length=9)

    def check_chat(self, call):
        body, previous = call.body, None
        require(body["model"].startswith("mistral-"), f"Invalid model: {body['model']}", code="invalid_model")
        forbid_others(body, FIELDS)
        for message in body["messages"]:
            role = message["role"]
            require(role in MESSAGE_FIELDS, f"Input tag '{role}' is not expected", status=422, param="messages")
            forbid_others(message, MESSAGE_FIELDS[role])
            # The request validator of mistral-common.
            ordered = (previous, role) not in (("tool", "user"), ("tool", "system"), ("assistant", "system"))
            require(ordered, f"Unexpected role '{role}' after role '{previous}'")
            for id in (each["id"] for each in message.get("tool_calls") or []):
                valid = re.fullmatch(r"[a-zA-Z0-9]{9}", id)
                require(valid, f"Tool call id was {id} but must be a-z, A-Z, 0-9, with a length of 9.")
            previous = role
        last = previous in ("user", "tool") or body["messages"][-1].get("prefix")
        require(last, f"Expected last role User or Tool (or Assistant with prefix True) for serving but got {previous}")


def forbid_others(value, known):
    for name in sorted(value.keys() - known):
        raise Rejection(f"Extra inputs are not permitted: {name}", status=422, param=name)
