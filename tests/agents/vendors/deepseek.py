"""DeepSeek, which thinks by default and ignores fields that it does not know."""

from vendors.chat import ChatVendor
from vendors.vendor import require


class DeepSeek(ChatVendor):
    cache_minimum = 64

    def routes(self):
        return [*super().routes(), self.post("/chat/completions", self.complete)]

    def reasoning(self, call):
        return {"reasoning_content": self.sign(call)} if thinks(call.body) else {}

    def chat_usage(self, call):
        hits, misses = call.cache_reads, call.input_tokens - call.cache_reads
        return super().chat_usage(call) | {"prompt_cache_hit_tokens": hits, "prompt_cache_miss_tokens": misses}

    def check_chat(self, call):
        body = call.body
        require(body["model"] in ("deepseek-v4-pro", "deepseek-v4-flash"), "Model Not Exist")
        for message in body["messages"]:
            require(message["role"] in ("system", "user", "assistant", "tool"), f"unknown variant `{message['role']}`")
            for part in message["content"] if isinstance(message.get("content"), list) else []:
                require(part["type"] == "text", f"unknown variant `{part['type']}`, expected `text`")
            # DeepSeek's guide to thinking mode. The text is not signed, so any string passes.
            reasoning = message.get("reasoning_content")
            missing = thinks(body) and message.get("tool_calls") and reasoning is None
            require(not missing, "The `reasoning_content` in the thinking mode must be passed back to the API.")
            self.verify(call, reasoning)
        for tool in body.get("tools", []):
            require(tool["type"] == "function", f"unknown variant `{tool['type']}`, expected `function`")
        # github.com/deepseek-ai/DeepSeek-V3/issues/1376
        forced = body.get("tool_choice", "auto") not in ("auto", "none")
        require(not (forced and thinks(body)), "Thinking mode does not support this tool_choice")
        schema = body.get("response_format", {}).get("type") == "json_schema"
        require(not schema, "This response_format type is unavailable now")


def thinks(body):
    return body.get("thinking", {}).get("type") != "disabled"
