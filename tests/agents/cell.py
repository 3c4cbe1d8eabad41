"""Runs one client's session, through a route whose primary has an outage, and judges it."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import planting
from clients import CLIENTS
from vendors.deepseek import DeepSeek
from vendors.gemini import Gemini
from vendors.messages import Anthropic
from vendors.mistral import Mistral
from vendors.openai_api import OpenAI
from vendors.script import ANSWER, Script
from vendors.vendor import listening

# Each vendor's mock, and the model that a route falls back to there.
VENDORS = {
    "anthropic": (Anthropic, "claude-sonnet-5-6"),
    "openai": (OpenAI, "gpt-6.2-sol"),
    "gemini": (Gemini, "gemini-3.1-pro-preview"),
    "deepseek": (DeepSeek, "deepseek-v4-pro"),
    "mistral": (Mistral, "mistral-large-latest"),
}
# Whether the primary is down on a turn. Turn 1 brings the first tool result, and None is a side call.
OUTAGES = {
    "none": lambda turn: False,
    "start": lambda turn: True,
    "middle": lambda turn: turn is not None and turn >= 1,
    "one-turn": lambda turn: turn == 1,
}
# The only setting that is not a default. It shortens each turn's wait for the target that is down.
FALLBACK_AFTER = "100ms"
MIN_CACHE_SHARE = 0.8


@dataclass(frozen=True)
class Cell:
    client: str
    target: str | None = None  # a vendor or "second-key"; with None, the client calls its vendor directly
    outage: str = "none"
    variant: str = "plain"  # or "planted", or "cache" for ten turns

    def __str__(self):
        return f"{self.client}/{self.target or 'direct'}/{self.outage}/{self.variant}"


@dataclass
class Result:
    cell: Cell
    faults: list
    rejections: list
    served: str  # who answered each turn: P for the primary, F for the fallback
    cache_share: float
    seconds: float
    output: str
    log: str
    calls: dict

    def explain(self):
        lines = [*self.faults, *self.rejections, "client:", self.output[-800:], "gateway:", self.log[-800:]]
        return "\n".join(lines)


def run(cell, binary, timeout=60):
    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(session(cell, binary, Path(folder).resolve(), timeout))


async def session(cell, binary, folder, timeout):
    client, home, work, log = CLIENTS[cell.client], folder / "home", folder / "work", folder / "gateway.log"
    home.mkdir()
    work.mkdir()
    log.touch()
    script = Script(work, reads=8 if cell.variant == "cache" else 1)
    script.write_files()
    kinds = {"primary": client.vendor}
    if cell.target:
        kinds["fallback"] = client.vendor if cell.target == "second-key" else cell.target
    # After an outage of one turn the fallback goes down, so that the session has to return.
    down = {"primary": OUTAGES[cell.outage], "fallback": lambda turn: cell.outage == "one-turn" and (turn or 0) >= 2}
    # A vendor knows its own new option under every key.
    mocks = {
        name: VENDORS[kind][0](script, down[name], tolerates=planting.OPTION if kind == client.vendor else None)
        for name, kind in kinds.items()
    }
    async with contextlib.AsyncExitStack() as stack:
        urls = {name: await stack.enter_async_context(listening(mock.routes())) for name, mock in mocks.items()}
        url = urls["primary"]
        if cell.target:
            (folder / "tidegate.toml").write_text(configuration(client, kinds, urls))
            env = {f"{name.upper()}_KEY": mock.key for name, mock in mocks.items()} | {"HOME": str(folder)}
            url = await stack.enter_async_context(gateway(binary, folder / "tidegate.toml", env, log))
        if cell.variant == "planted":
            http = await stack.enter_async_context(aiohttp.ClientSession())
            url = await stack.enter_async_context(listening(planting.routes(http, url)))
        command, env = client.command(url, mocks["primary"].key, home)
        began = time.monotonic()
        async with running(command, env, folder / "client.log", cwd=work) as process:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), timeout)
            status = process.returncode
        seconds = time.monotonic() - began
    calls = {name: mock.calls for name, mock in mocks.items()}
    return judge(cell, script, calls, status, seconds, (folder / "client.log").read_text(), log.read_text())


def configuration(client, kinds, urls):
    text = ""
    for name, kind in kinds.items():
        text += f'[providers.{name}]\nkind = "{kind}"\nbase_url = "{urls[name]}"\napi_key_env = "{name.upper()}_KEY"\n'
    for model in (client.model, *client.side_models):
        other = model if kinds["fallback"] == client.vendor else VENDORS[kinds["fallback"]][1]
        targets = json.dumps([f"primary/{model}", f"fallback/{other}"])
        text += f'[routes."{model}"]\ntargets = {targets}\nfallback_after = "{FALLBACK_AFTER}"\n'
    return text


@contextlib.asynccontextmanager
async def running(command, env, log, cwd=None):
    """Runs a program in a process group of its own, so that its children end with it."""
    with log.open("w") as output:
        process = await asyncio.create_subprocess_exec(
            *command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


@contextlib.asynccontextmanager
async def gateway(binary, config, env, log):
    async with running([binary, "serve", "--config", config, "--listen", "127.0.0.1:0"], env, log) as process:
        deadline = time.monotonic() + 60
        while not (found := re.search(r"listening on (http://\S+)\s", log.read_text())):
            assert process.returncode is None and time.monotonic() < deadline, log.read_text()
            await asyncio.sleep(0.01)
        yield found[1]


def judge(cell, script, calls, status, seconds, output, log):
    every = [(name, call) for name in calls for call in calls[name]]
    answered = {call.turn: (name, call) for name, call in every if call.status == 200 and call.turn is not None}
    served = "".join(answered[turn][0][0].upper() if turn in answered else "-" for turn in range(script.turns))
    expected = {"none": "PPP", "start": "FFF", "middle": "PFF", "one-turn": "PFP"}[cell.outage]
    expected = expected.ljust(script.turns, expected[-1])
    turns = [call for _, call in answered.values()]
    share = sum(call.cache_reads for call in turns) / max(1, sum(call.input_tokens for call in turns))
    checks = {
        "the client did not end in time" if status is None else f"the client exited with {status}": status == 0,
        "the client did not print the final answer": ANSWER in output,
        "the file was not edited": script.edited,
        f"the turns were served as {served}, not {expected}": served == expected,
        "a mock could not go on from the history": not any(call.broken for _, call in every),
    }
    for turn, (name, call) in answered.items():
        next_name, following = answered.get(turn + 1, (None, None))
        if call.issued and next_name == name:
            checks[f"the {name}'s reasoning of turn {turn} did not come back"] = call.issued in following.returned
    if cell.variant == "cache":
        checks[f"only {share:.0%} of input tokens were cache reads"] = share >= MIN_CACHE_SHARE
    if cell.variant == "planted" and cell.outage != "start":
        checks["the planted options did not reach the primary"] = any(call.tolerated for call in calls["primary"])
    if cell.client.endswith("-ws"):
        checks["Codex gave up its WebSocket"] = "falling back from websockets" not in output.lower()
    faults = [fault for fault, passed in checks.items() if not passed]
    rejections = [
        f"{name} sent {call.status} on {call.path}, turn {call.turn}: {call.error}"
        for name, call in every
        if 400 <= call.status < 500
    ]
    return Result(cell, faults, list(dict.fromkeys(rejections)), served, share, seconds, output, log, calls)
