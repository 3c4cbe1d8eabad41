"""The cells of the matrix."""

from cell import Cell
from clients import CLIENTS

CLIS = ["claude-code", "codex", "gemini-cli"]
SDKS = ["sdk-chat", "sdk-responses", "sdk-anthropic", "sdk-google"]
OUTAGES = ["start", "middle", "one-turn"]


def other_vendors(client):
    return [vendor for vendor in ("anthropic", "openai", "gemini") if vendor != CLIENTS[client].vendor]


def fallbacks(clients, variant="plain"):
    return [
        Cell(client, target, outage, variant)
        for client in clients
        for target in [*other_vendors(client), "second-key"]
        for outage in OUTAGES
    ]


GROUPS = {
    "control": [Cell(client) for client in CLIENTS],
    "plain": fallbacks(CLIS + SDKS),
    "planted": fallbacks(CLIS + SDKS, "planted"),
    "cache": [Cell(client, target, "start", "cache") for client in CLIS for target in other_vendors(client)],
    "websocket": fallbacks(["codex-ws"]) + [Cell("codex-ws", "anthropic", "middle", "planted")],
    "older-model": fallbacks(["codex-older"]) + [Cell("codex-older-ws", "gemini", outage) for outage in OUTAGES],
    "chat-vendors": [
        Cell(client, target, outage)
        for client in [*CLIS, "sdk-chat"]
        for target in ("deepseek", "mistral")
        for outage in OUTAGES
    ],
}
