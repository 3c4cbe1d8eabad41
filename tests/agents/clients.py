"""Starts each real client with an empty home, a loopback address, and telemetry and updates off."""

import json
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vendors.script import TASK

HERE = Path(__file__).parent
PROGRAMS = HERE / "node_modules" / ".bin"
CODEX_DEFAULT = "gpt-6.3-astra"


def claude_code(url, key, home, model):
    env = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": key,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_TELEMETRY": "1",
    }
    return [PROGRAMS / "claude", "-p", TASK, "--permission-mode", "acceptEdits"], env


def codex(url, key, home, model, websocket=False):
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(f"""
model_provider = "loopback"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features = {{ plugins = false, apps = false }}

[model_providers.loopback]
name = "loopback"
base_url = "{url}/v1"
env_key = "OPENAI_API_KEY"
supports_websockets = {json.dumps(websocket)}
""")
    # Codex's sandbox needs user namespaces, which containers often lack. The only commands are the script's.
    command = [PROGRAMS / "codex", "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", TASK]
    return command + ([] if model == CODEX_DEFAULT else ["--model", model]), {"OPENAI_API_KEY": key}


def gemini_cli(url, key, home, model):
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": False},
        "telemetry": {"enabled": False},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    }
    (home / ".gemini").mkdir()
    (home / ".gemini" / "settings.json").write_text(json.dumps(settings))
    env = {
        "GOOGLE_GEMINI_BASE_URL": url,
        "GEMINI_API_KEY": key,
        "GEMINI_CLI_TRUST_WORKSPACE": "true",
        "GEMINI_CLI_NO_RELAUNCH": "true",
    }
    return [PROGRAMS / "gemini", "-p", TASK, "--approval-mode", "auto_edit"], env


def ai_sdk(provider, url, key, home, model):
    return ["node", HERE / "ai-sdk.js", provider, url, model, TASK], {"API_KEY": key}


@dataclass
class Client:
    vendor: str
    model: str
    prepare: Any
    side_models: tuple = ()

    def command(self, url, key, home):
        """The command and its whole environment."""
        command, env = self.prepare(url, key, home, self.model)
        return command, env | {"HOME": str(home), "TMPDIR": str(home), "PATH": os.environ["PATH"], "NO_COLOR": "1"}


# The three CLIs choose their own models, so these names follow their releases.
CLIENTS = {
    "claude-code": Client("anthropic", "claude-opus-5-6", claude_code),
    "codex": Client("openai", CODEX_DEFAULT, codex),
    "gemini-cli": Client("gemini", "gemini-3.1-pro-preview-customtools", gemini_cli, ("gemini-3.5-flash-lite",)),
    "sdk-chat": Client("openai", "gpt-5.2", partial(ai_sdk, "chat")),
    "sdk-responses": Client("openai", "gpt-6.2-sol", partial(ai_sdk, "responses")),
    "sdk-anthropic": Client("anthropic", "claude-opus-5-6", partial(ai_sdk, "anthropic")),
    "sdk-google": Client("gemini", "gemini-3.1-pro-preview", partial(ai_sdk, "google")),
    "codex-ws": Client("openai", CODEX_DEFAULT, partial(codex, websocket=True)),
    "codex-older": Client("openai", "gpt-5.5", codex),
    "codex-older-ws": Client("openai", "gpt-5.5", partial(codex, websocket=True)),
}
