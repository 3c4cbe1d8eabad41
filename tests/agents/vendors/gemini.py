"""Gemini's generateContent API. Model facts are from the model catalog of @ai-sdk/google."""

import base64
import json
import re
from typing import Required, TypedDict

from google.genai import types

from vendors.cache import count_tokens
from vendors.script import History, Tool
from vendors.shapes import mismatches, without
from vendors.vendor import OUTPUT_TOKENS, Rejection, Vendor, halves, new_id, require

LEVELS = {
    "gemini-3.1-pro-preview": {"low", "medium", "high"},
    "gemini-3.1-pro-preview-customtools": {"low", "medium", "high"},
    "gemini-3.5-flash-lite": {"minimal", "low", "medium", "high"},
}
# Google's guide to thought signatures publishes these, for calls that Gemini did not make. SDKs encode them as bytes.
PLACEHOLDERS = {"skip_thought_signature_validator", "context_engineering_is_the_way_to_go"}
PLACEHOLDERS |= {base64.b64encode(text.encode()).decode() for text in PLACEHOLDERS}
DATA = {"text", "inlineData", "fileData", "functionCall", "functionResponse", "executableCode", "codeExecutionResult"}
STATUSES = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 404: "NOT_FOUND", 503: "UNAVAILABLE"}


class Request(TypedDict, total=False):
    contents: Required[list[types.Content]]
    model: str
    systemInstruction: types.Content
    tools: list[types.Tool]
    toolConfig: types.ToolConfig
    generationConfig: types.GenerationConfig
    safetySettings: list[types.SafetySetting]
    cachedContent: str
    serviceTier: str


class Gemini(Vendor):
    def routes(self):
        return [
            self.post("/v1beta/models/{model}:{method:generateContent|streamGenerateContent}", self.generate),
            self.post("/v1beta/models/{model}:countTokens", self.count),
        ]

    def key_of(self, request):
        return request.headers.get("x-goog-api-key") or request.query.get("key")

    def error(self, rejection):
        return {"error": {"code": rejection.status, "message": rejection.message, "status": STATUSES[rejection.status]}}

    def overloaded(self):
        return Rejection("The model is overloaded. Please try again later.", 503)

    def overflow(self, tokens):
        return Rejection(
            f"The input token count ({tokens}) exceeds the maximum number of tokens allowed ({self.window})."
        )

    def count(self, call, request):
        for name in call.body.keys() - {"contents", "generateContentRequest"}:
            raise Rejection(f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.')
        body = call.body.get("generateContentRequest", call.body)
        check_shape(body, request.match_info["model"])
        return {"totalTokens": count_tokens(prompt_of(body))}

    def generate(self, call, request):
        body, model = call.body, request.match_info["model"]
        check_shape(body, model)
        history = history_of(body)
        self.begin(call, history)
        check_settings(body, model)
        check_contents(body["contents"])
        self.check_signatures(call)
        self.read_prompt(call, model, prompt_of(body), 4096)
        reply = self.script.reply(history)
        parts = [{"text": half} for half in halves(reply.text)]
        if reply.tool:
            parts = [{"functionCall": {"id": new_id(length=8), "name": reply.tool.name, "args": reply.arguments}}]
        parts[-1]["thoughtSignature"] = self.sign(call)
        if body.get("generationConfig", {}).get("thinkingConfig", {}).get("includeThoughts"):
            parts.insert(0, {"text": "I will take the next step.", "thought": True})
        usage = {
            "promptTokenCount": call.input_tokens,
            "candidatesTokenCount": OUTPUT_TOKENS // 2,
            "thoughtsTokenCount": OUTPUT_TOKENS // 2,
            "totalTokenCount": call.input_tokens + OUTPUT_TOKENS,
        } | ({"cachedContentTokenCount": call.cache_reads} if call.cache_reads else {})
        common = {"usageMetadata": usage, "modelVersion": model, "responseId": new_id()}

        def chunk(parts, **end):
            return {"candidates": [{"content": {"role": "model", "parts": parts}, "index": 0, **end}], **common}

        if request.match_info["method"] == "generateContent":
            return chunk(parts, finishReason="STOP")
        require(request.query.get("alt") == "sse", "This mock streams only with alt=sse.")
        return [*(chunk([part]) for part in parts), chunk([{"text": ""}], finishReason="STOP")]

    def check_signatures(self, call):
        contents = call.body["contents"]
        for part in (part for content in contents for part in content["parts"]):
            if (signature := part.get("thoughtSignature")) and signature not in PLACEHOLDERS:
                require(self.verify(call, signature), "Corrupted thought signature.")
        # The same guide: the first call of each step is checked, back to the last user content that is no tool result.
        for content in reversed(contents):
            if content.get("role") != "model" and not parts_with("functionResponse", content):
                break
            for part in parts_with("functionCall", content)[:1]:
                require(part.get("thoughtSignature"), "Function call is missing a thought_signature.")


def parts_with(kind, *contents):
    return [part for content in contents for part in content["parts"] if kind in part]


def declarations(body):
    return [each for tool in body.get("tools", []) for each in tool.get("functionDeclarations", [])]


def prompt_of(body):
    parts = [without(part, "thoughtSignature") for content in body["contents"] for part in content["parts"]]
    return [*body.get("systemInstruction", {}).get("parts", []), *body.get("tools", []), *parts]


def history_of(body):
    contents, config = body["contents"], body.get("generationConfig", {})
    return History(
        tools=[Tool(d["name"], d.get("parametersJsonSchema") or d.get("parameters", {})) for d in declarations(body)],
        texts=[part["text"] for part in parts_with("text", *contents)],
        calls=[json.dumps(part["functionCall"].get("args")) for part in parts_with("functionCall", *contents)],
        results=[json.dumps(part["functionResponse"]) for part in parts_with("functionResponse", *contents)],
        schema=config.get("responseJsonSchema") or config.get("responseSchema"),
    )


def check_shape(body, model):
    require(model in LEVELS, f"models/{model} is not found for API version v1beta", status=404)
    for kind, path in mismatches(body, Request):
        where = ".".join(map(str, path))
        unknown = f"Invalid JSON payload received. Unknown name \"{path[-1]}\" at '{where}': Cannot find field."
        raise Rejection(unknown if kind == "unknown" else f"Invalid value at '{where}'")
    require(body["contents"], "contents is not specified")
    require(all(content.get("parts") for content in body["contents"]), "contents.parts must not be empty.")


def check_settings(body, model):
    config = body.get("generationConfig", {})
    thinking = config.get("thinkingConfig", {})
    level = thinking.get("thinkingLevel", "high")
    require(level.lower() in LEVELS[model], f"Thinking level {level} is not supported for this model.")
    both = {"thinkingLevel", "thinkingBudget"} <= thinking.keys()
    require(not both, "You can only set only one of thinking budget and thinking level.")
    disabled = thinking.get("thinkingBudget") == 0 and "pro" in model
    require(not disabled, "Budget 0 is invalid. This model only works in thinking mode.")
    require(config.get("maxOutputTokens", 1) > 0, "max_output_tokens must be positive.")
    require(not (config.get("presencePenalty") or config.get("frequencyPenalty")), "Penalty is not enabled")
    calling = body.get("toolConfig", {}).get("functionCallingConfig")
    require(not calling or declarations(body), "Function calling config is set without function_declarations.")
    names = [each["name"] for each in declarations(body)]
    require(len(set(names)) == len(names), "Duplicate function declaration found")
    for name in names:
        require(re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_.:-]{0,127}", name), f"Invalid function name: {name}")


def check_contents(contents):
    pending, previous = [], None
    for content in [*contents, {"parts": []}]:
        role = content.get("role", "user")
        require(role in ("user", "model"), "Please use a valid role: user, model.")
        for part in content["parts"]:
            # Gemini's own replies can end with a signature on empty text.
            filled = any(part.get(name) for name in DATA) or part.get("thoughtSignature")
            require(filled, "parts.data: required oneof field 'data' must have one initialized field")
        results = [part["functionResponse"] for part in parts_with("functionResponse", content)]
        require(all(result.get("name") for result in results), "function_response.name: Name cannot be empty.")
        require(pending or not results, "Please ensure that function response turn comes after a function call turn.")
        require(
            len(results) == len(pending),
            "Please ensure that the number of function response parts is equal to the number of function call parts.",
        )
        pending = parts_with("functionCall", content)
        require(previous or not pending, "Please ensure that function call turn comes immediately after a user turn.")
        previous = role
