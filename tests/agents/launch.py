"""Runs a real coding agent under `tidegate run`, against a mock of its vendor."""

import asyncio
import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from cell import VENDORS, running
from clients import CLIENTS
from vendors.script import Script
from vendors.vendor import listening

BINARY = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[2] / "target")) / "debug" / "tidegate"


@dataclass
class Launch:
    """A test changes these before the agent starts. At first the agent's own settings name the mock, at `url`."""

    home: Path
    url: str
    mock: object
    command: list
    env: dict
    flags: list

    def forget_address(self):
        """Leaves the agent as a person would have it, with only a key, and gives the mock's address to the gateway."""
        self.flags += ["--upstream", self.url]
        self.env = {name: value for name, value in self.env.items() if not re.search("BASE_URL|NO_RELAUNCH", name)}
        if (path := self.home / ".codex" / "config.toml").exists():
            path.write_text(path.read_text().replace('model_provider = "loopback"', ""))
        if (path := self.home / ".gemini" / "settings.json").exists():
            path.write_text(json.dumps(json.loads(path.read_text()) | {"security": {}}))

    def configure(self, text):
        (self.home / "tidegate.toml").write_text(text)
        self.flags += ["--config", self.home / "tidegate.toml"]


def run_agent(name, folder, change):
    """Returns the exit status, the output, the mock, and the tasks that `tidegate status` showed meanwhile."""
    return asyncio.run(session(CLIENTS[name], folder.resolve(), change))


async def session(client, folder, change):
    home, work, log, tasks = folder / "home", folder / "work", folder / "log", []
    home.mkdir()
    work.mkdir()
    script = Script(work)
    script.write_files()
    # Codex sends this field only with its built-in provider.
    mock = VENDORS[client.vendor][0](script, tolerates="internal_chat_message_metadata_passthrough")
    async with listening(mock.routes()) as url:
        command, env = client.command(url, mock.key, home)
        # Codex fetches feature flags even with analytics off. The mock refuses to be a proxy, so nothing leaves.
        launch = Launch(home, url, mock, command, env | {"HTTPS_PROXY": url}, [])
        change(launch)
        reply = script.reply

        def read_status_and_reply(history):
            tasks[:] = status(launch.env)
            return reply(history)

        script.reply = read_status_and_reply
        async with running([BINARY, "run", *launch.flags, "--", *launch.command], launch.env, log, work) as process:
            code = await asyncio.wait_for(process.wait(), 60)
    return code, log.read_text(), mock, tasks


def status(env):
    return json.loads(subprocess.check_output([BINARY, "status", "--json"], env=env, timeout=30))["tasks"]
