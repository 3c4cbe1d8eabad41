import uuid

import agents
import pytest
from agents import Agent, GuardrailFunctionOutput, RunHooks, Runner, SQLiteSession, function_tool, handoff
from agents.models import openai_provider
from agents.testing import ScriptedModel, assistant_message
from openai.types.responses import ResponseCustomToolCall
from tidegate import ConflictError
from tidegate.adapters.openai_agents import durable

from .conftest import effects
from .provider import script
from .shop import MODEL, Basket, charge, note, pack, refund, ship

pytestmark = pytest.mark.anyio

CHARGE, REFUND = ["charge", {"order": "1"}], ["refund", {"order": "1"}]
TOOLS = [function_tool(charge), function_tool(refund, needs_approval=True)]


@pytest.fixture(autouse=True)
def no_traces(monkeypatch):
    agents.set_tracing_disabled(True)
    monkeypatch.setattr(openai_provider, "_http_client", None)


async def test_handoffs_and_hooks_run_once(store, provider):
    class Hooks(RunHooks):
        def __init__(self):
            self.started = []

        async def on_agent_start(self, context, agent):
            self.started.append(note(f"start {agent.name}"))

    billing = Agent(name="billing", model=MODEL, tools=TOOLS)
    sales = Agent(name="sales", model=MODEL, handoffs=[handoff(billing, on_handoff=lambda it: pack(it.context, "a"))])
    triage = Agent(name="triage", model=MODEL, handoffs=[sales])
    prompt = script([["transfer_to_sales", {}]], [["transfer_to_billing", {}]], [CHARGE], [REFUND], answer="done")

    @store.define
    async def _(ctx):
        hooks = Hooks()
        result = await durable(Runner).run(triage, prompt, context=Basket(), hooks=hooks)
        return [result.last_agent is billing, result.context_wrapper.context.items, hooks.started[:3]]

    await store.item()
    assert await store.result("approve") == [True, ["a"], ["start triage", "start sales", "start billing"]]
    # The SDK starts an agent again after an approval.
    starts = ["start billing", "start billing", "start sales", "start triage"]
    assert effects() == ["charge 1", "pack a", "refund 1", *starts] and len(provider.requests) == 5


async def test_a_guardrail_that_calls_an_agent_trips_again_on_replay(store, provider):
    @agents.input_guardrail(run_in_parallel=False)
    async def check(context, agent, input):
        verdict = await Runner.run(Agent(name="judge", model=MODEL), script(answer=uuid.uuid4().hex))
        return GuardrailFunctionOutput(note(verdict.final_output), tripwire_triggered=True)

    @store.define
    async def _(ctx):
        with pytest.raises(agents.InputGuardrailTripwireTriggered) as tripped:
            await durable(Runner).run(Agent(name="shop", model=MODEL, input_guardrails=[check]), script())
        await ctx.ask("replay")
        return [tripped.value.guardrail_result.output.output_info]

    await store.item()
    assert await store.result("approve") == effects() and len(provider.requests) == 1


async def test_a_session_gets_each_item_once(store, tmp_path):
    agent, session = Agent(name="shop", model=MODEL, tools=TOOLS), SQLiteSession("1", tmp_path / "session.db")

    @store.define
    async def _(ctx):
        for prompt in (script([CHARGE]), script([REFUND]), script(answer="bye")):
            result = await durable(Runner).run(agent, prompt, session=session)
        return len(result.to_input_list())

    await store.item()
    assert await store.result("approve") == len(await session.get_items()) == 10
    assert effects() == ["charge 1", "refund 1"]


async def test_a_session_in_memory_gets_its_items_back_once(store, provider):
    async def chat(session, turns):
        runner, agent = durable(Runner, id="r", data_dir=store.folder), Agent(name="shop", model=MODEL, tools=TOOLS)
        for prompt in [script([CHARGE]), script(answer="bye")][:turns]:
            await runner.run(agent, prompt, session=session)
        return await session.get_items()

    before, restarted = await chat(SQLiteSession("u"), 1), SQLiteSession("u")
    after = await chat(restarted, 2)
    assert len(before) == 4 and after[:4] == before and len(provider.requests[-1]["items"]) == 5
    assert await chat(restarted, 2) == after and effects() == ["charge 1"]


async def test_a_tools_own_timeout_reaches_the_model(store):
    agent = Agent(name="shop", model=MODEL, tools=[function_tool(ship, timeout=0.05)])

    @store.define
    async def _(ctx):
        return (await durable(Runner).run(agent, script([["ship", {"order": "1", "pause": 5}]]))).final_output

    assert "timed out" in await store.result() and not effects()


async def test_a_custom_tool_is_a_step(store):
    call = ResponseCustomToolCall(type="custom_tool_call", call_id="1", name="sql", input="drop")
    model = ScriptedModel([[call], [assistant_message("done")]])
    agent = Agent(name="shop", model=model, tools=[agents.CustomTool("sql", "Runs SQL.", lambda _, text: note(text))])

    @store.define
    async def _(ctx):
        result = await durable(Runner).run(agent, "go")
        await ctx.ask("replay")
        return result.final_output

    await store.item()
    assert await store.result("approve") == "done" and effects() == ["drop"]


async def test_a_streamed_chat_completion_goes_on_after_an_approval(store):
    model = agents.OpenAIChatCompletionsModel(MODEL, openai_provider.AsyncOpenAI())

    @store.define
    async def _(ctx):
        result = durable(Runner).run_streamed(Agent(name="shop", model=model, tools=TOOLS), script([CHARGE], [REFUND]))
        names = [event.name async for event in result.stream_events() if event.type == "run_item_stream_event"]
        return [result.final_output, names.count("tool_output")]

    await store.item()
    assert await store.result("approve") == ["charge 1|refund 1", 2]


async def test_a_script_with_another_session_or_agent_conflicts(store):
    def run(agent, user):
        runner = durable(Runner, id="r", data_dir=store.folder)
        return runner.run(Agent(name=agent, model=MODEL), script(answer="hello"), session=SQLiteSession(user))

    await run("shop", "alice")
    with pytest.raises(ConflictError, match="differs in `session`;"):
        await run("shop", "bob")
    with pytest.raises(ConflictError, match="differs in `agent`;"):
        await run("bank", "alice")
