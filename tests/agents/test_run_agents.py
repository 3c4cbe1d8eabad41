"""`tidegate run` needs no set-up for a coding agent, and sends its credential only where the agent would have."""

import json
import os
import re
import subprocess

import pytest
from launch import BINARY, Launch, run_agent
from matrix import CLIS
from vendors.script import ANSWER

UNUSED = "http://127.0.0.1:9"


@pytest.mark.parametrize("client", CLIS)
def test_an_agent_with_only_a_key_ends_its_session_and_is_named_in_status(client, tmp_path):
    code, output, mock, tasks = run_agent(client, tmp_path, Launch.forget_address)
    assert code == 0 and ANSWER in output and mock.script.edited, output
    assert re.search(r"tidegate: [34] calls: [34] answered", output), output
    [task] = tasks
    assert task["name"] and task["agent"]


def name_the_server_in_settings(launch):
    (launch.home / ".claude").mkdir()
    settings = {"env": {"ANTHROPIC_BASE_URL": launch.url}}
    (launch.home / ".claude" / "settings.json").write_text(json.dumps(settings))
    launch.env["ANTHROPIC_BASE_URL"] = UNUSED


def name_another_server_for_the_sdk(launch):
    launch.env["OPENAI_BASE_URL"] = UNUSED


def name_the_server_on_the_command_line(launch):
    config = launch.home / ".codex" / "config.toml"
    config.write_text(config.read_text().replace(launch.url, UNUSED))
    launch.command += ["-c", f"model_providers.loopback.base_url={launch.url}/v1"]


@pytest.mark.parametrize(
    ("client", "change"),
    [
        ("claude-code", name_the_server_in_settings),
        ("codex", name_another_server_for_the_sdk),
        ("codex", name_the_server_on_the_command_line),
    ],
)
def test_calls_go_through_the_gateway_to_the_server_in_the_agents_own_settings(client, change, tmp_path):
    code, output, _, _ = run_agent(client, tmp_path, change)
    assert code == 0 and "tidegate: 3 calls: 3 answered" in output, output


@pytest.fixture
def stand_in(tmp_path):
    """Runs a program with an agent's name that makes no call. Returns its variables, and the gateway's messages."""

    def run(name, *flags, files=None, env=None):
        for path, text in ({name: "#!/bin/sh\nenv", "work/empty": ""} | (files or {})).items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        (tmp_path / name).chmod(0o755)
        env = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]} | (env or {})
        command = [BINARY, "run", *flags, "--", tmp_path / name]
        done = subprocess.run(command, env=env, cwd=tmp_path / "work", capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return dict(line.split("=", 1) for line in done.stdout.splitlines()), done.stderr

    return run


def test_claude_code_keeps_the_features_that_it_has_without_a_gateway(stand_in):
    names = ["ENABLE_TOOL_SEARCH", "CLAUDE_CODE_ENABLE_FINE_GRAINED_TOOL_STREAMING"]
    names.append("_CLAUDE_CODE_ASSUME_FIRST_PARTY_BASE_URL")

    def features(*flags, env=None):
        return list(map(stand_in("claude", *flags, env=env)[0].get, names))

    assert features(env={"ENABLE_TOOL_SEARCH": "false"}) == ["false", "1", "1"]
    assert features("--upstream", UNUSED) == ["true", "1", None]
    assert features(env={"ANTHROPIC_BASE_URL": UNUSED}) == [None, None, None]


def test_the_programs_that_codex_runs_keep_their_own_openai_address(stand_in):
    files = {".codex/config.toml": f'openai_base_url = "{UNUSED}"'}
    assert "OPENAI_BASE_URL" not in stand_in("codex", files=files)[0]


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({".gemini/settings.json": '/* a */ {"security": {"auth": {"selectedType": "oauth-personal"}}}'}, "oauth"),
        ({".gemini/.env": f"\ufeffGOOGLE_GEMINI_BASE_URL={UNUSED}"}, ".env sets GOOGLE_GEMINI_BASE_URL"),
        ({"work/.gemini/settings.json": '{"tools": {"sandbox": "docker"}} // b'}, "sandbox"),
    ],
)
def test_gemini_cli_is_left_alone_with_a_reason_if_the_gateway_cannot_serve_it(stand_in, files, reason):
    env, messages = stand_in("gemini", files=files)
    assert re.search(f"will not go through the gateway: .*{reason}", messages)
    assert not [name for name in env if "GEMINI" in name]


def test_a_projects_own_server_is_left_for_claude_code_to_trust(stand_in):
    files = {"work/.claude/settings.json": json.dumps({"env": {"ANTHROPIC_BASE_URL": UNUSED}})}
    env, messages = stand_in("claude", files=files)
    assert "settings.json sets ANTHROPIC_BASE_URL" in messages and not [name for name in env if "CLAUDE" in name]
