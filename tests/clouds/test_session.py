"""Claude Code goes on working while its session moves from Anthropic to Bedrock to Vertex."""

import asyncio
import re

import pytest
from cell import running
from clients import CLIENTS
from vendors.messages import Anthropic
from vendors.script import ANSWER, Script
from vendors.vendor import listening

from clouds.callers import CALLER_KEY
from clouds.conftest import provider
from clouds.mocks.claude import CONTEXT_MANAGEMENT, PER_TURN

ROUTE = '[routes."claude-*"]\ntargets = ["claude/*", "aws/us.anthropic.*", "gcp/*"]\nfallback_after = "100ms"\n'


async def run_session(clouds, first_party):
    async with listening(first_party.routes()) as url:
        clouds.env["CLAUDE_KEY"] = first_party.key
        tables = provider("claude", kind="anthropic", base_url=url, api_key_env="CLAUDE_KEY")
        gateway = clouds.gateway(tables, clouds.aws(), clouds.gcp(), ROUTE, retries="")
        (home := clouds.folder / "agent").mkdir()
        command, env = CLIENTS["claude-code"].command(gateway.url, CALLER_KEY, home)
        async with running(command, env, home / "log", cwd=clouds.script.files[0].parent) as process:
            return await asyncio.wait_for(process.wait(), 60), (home / "log").read_text(), gateway.log.read_text()


@pytest.mark.parametrize("lacking", [set(), {CONTEXT_MANAGEMENT, PER_TURN}], ids=["current", "behind"])
def test_a_session_moves_from_cloud_to_cloud(clouds, lacking):
    (work := clouds.folder.resolve() / "work").mkdir()
    clouds.script = script = Script(work, reads=3)
    script.write_files()
    first_party, bedrock, vertex = Anthropic(script, lambda turn: (turn or 0) >= 1), clouds.bedrock, clouds.vertex
    bedrock.claude.vendor.down = lambda turn: (turn or 0) >= 3
    for cloud in (bedrock, vertex):
        # Anthropic's guide to thinking: a signature is good on all three platforms.
        cloud.claude.vendor.signed = first_party.signed
        cloud.claude.betas -= lacking

    status, output, log = asyncio.run(run_session(clouds, first_party))

    refusals = [[request.error for request in cloud.requests if request.status == 400] for cloud in (bedrock, vertex)]
    assert status == 0 and ANSWER in output and script.edited, (output, refusals)
    places = [first_party.calls, *([r.call for r in cloud.requests if r.status == 200] for cloud in (bedrock, vertex))]
    turns = [[call for call in calls if call.status == 200 and call.turn is not None] for calls in places]
    assert [[call.turn for call in calls] for calls in turns] == [[0], [1, 2], [3, 4]], refusals
    answered = sum(turns, [])
    for call in answered:
        assert call.returned == {earlier.issued for earlier in answered[: call.turn]}, f"turn {call.turn}"
    # Claude Code would hide a refusal, by sending the turn again with fewer features.
    assert re.findall(r'outcome="(\w+)"', log) == ["answered"] * script.turns, (log, refusals)
    for cloud, calls in zip((bedrock, vertex), turns[1:], strict=True):
        assert 400 not in cloud.statuses[cloud.statuses.index(200) :], "what a cloud refuses is remembered"
        assert all(call.cache_reads > 0.8 * call.input_tokens for call in calls[1:])
    # Bedrock does not say which beta it refuses, so one that is behind may cost others too.
    assert lacking or all(any(tool.get("defer_loading") for tool in call.body["tools"]) for call in answered)
