"""Claude as a cloud serves it: Anthropic's own rules, with fewer betas and fields."""

from types import SimpleNamespace

from vendors.messages import OLDER, SAMPLING, WORDING, Anthropic
from vendors.shapes import without
from vendors.vendor import Call, Rejection, require

NEW_VERSION = "2026-10-21"
TOOL_SEARCH, CONTEXT_MANAGEMENT = "tool-search-tool-2025-10-19", "context-management-2025-06-27"
PER_TURN = "per-turn-control-2026-07-01"
# Those that Claude Code sends when it calls either cloud itself, and three that are reported to work.
BETAS = {
    "claude-code-20250219",
    "effort-2025-11-24",
    "interleaved-thinking-2025-05-14",
    "thinking-token-count-2026-05-13",
    PER_TURN,
    TOOL_SEARCH,
    CONTEXT_MANAGEMENT,
    "context-1m-2025-08-07",
    "token-counting-2024-11-01",
}
FIRST_PARTY_FIELDS = {"service_tier", "inference_geo", "container", "mcp_servers", "speed"}
# The vendor's mock knows a model of each generation.
SAME_RULES = {"claude-sonnet-5": "claude-sonnet-5-6", "claude-haiku-4-5-20251001": "claude-haiku-4-5"}


class Claude:
    def __init__(self, script):
        self.vendor = Anthropic(script)
        self.betas, self.unknown_fields = set(BETAS), set(FIRST_PARTY_FIELDS)

    def create(self, request, model, body, betas):
        return self.ask(self.vendor.create, request, model, body, betas) | {"model": model}

    def count(self, request, model, body, betas):
        return self.ask(self.vendor.count, request, model, body, betas)["input_tokens"]

    def ask(self, method, request, model, body, betas):
        for path in self.extra_fields(body, betas):
            raise extra(path)
        request.call = Call(request.path, without(body, "stream") | {"model": SAME_RULES.get(model, model)})
        headers = {"anthropic-version"} | ({"anthropic-beta"} if betas else set())
        return method(request.call, SimpleNamespace(headers=headers))

    def extra_fields(self, body, betas):
        yield from sorted(body.keys() & self.unknown_fields)
        if "context_management" in body and CONTEXT_MANAGEMENT not in betas:
            yield "context_management"
        for i, tool in enumerate(body.get("tools", [])):
            if "defer_loading" in tool and TOOL_SEARCH not in betas:
                yield f"tools.{i}.custom.defer_loading"
        for i, message in enumerate(body.get("messages", [])):
            if "output_config" in message and PER_TURN not in betas:
                yield f"messages.{i}.output_config"


def extra(path):
    return Rejection(f"{path}: {WORDING['unknown']}")


def without_version(body, model, cloud_version):
    """Checks `anthropic_version`, and returns the rest of the body."""
    version = body.get("anthropic_version")
    require(version, f"anthropic_version: {WORDING['missing']}")
    require(version in (NEW_VERSION, cloud_version), f"Invalid API version: {version}")
    if version == NEW_VERSION:
        require(SAME_RULES.get(model) not in OLDER, f"{model} does not support API version {version}")
        for name in body.keys() & SAMPLING:
            raise extra(name)
    return without(body, "anthropic_version")


def header_betas(request):
    return [beta.strip() for line in request.headers.getall("anthropic-beta", []) for beta in line.split(",")]
