import asyncio
import uuid

import pydantic
import pytest
import tidegate
from pydantic_ai import AbstractToolset, Agent, FunctionToolset, ModelRetry, Tool
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.models.openai import OpenAIChatModel
from tidegate.adapters.pydantic_ai import TidegateDurability, durable

from .conftest import effects
from .provider import script
from .shop import MODEL, charge, note, refund, ship

pytestmark = pytest.mark.anyio

NAME = f"openai-chat:{MODEL}"
CHARGE, REFUND = ["charge", {"order": "1"}], ["refund", {"order": "1"}]


async def output_of(run):
    return (await run).output


@pytest.mark.parametrize("model", [lambda: NAME, lambda: OpenAIChatModel(MODEL)])
async def test_models_and_toolsets_need_no_ids_and_can_be_given_to_the_run(store, provider, model):
    agent = Agent(toolsets=[lambda _: FunctionToolset([ship])])
    prompt = script([CHARGE, ["ship", {"order": "1"}]])
    store.define_replayed(
        lambda: output_of(durable(agent).run(prompt, model=model(), toolsets=[FunctionToolset([charge])]))
    )
    await store.item()
    assert await store.result("approve") == "charge 1|ship 1"
    assert effects() == ["charge 1", "ship 1"] and len(provider.requests) == 2


async def test_output_functions_and_validators_run_once(store):
    async def book(order: str) -> str:
        return await ship(order)

    agent = Agent(NAME, output_type=book)

    @agent.output_validator
    def check(output):
        if note("check") and effects().count("check") == 1:
            raise ModelRetry("again")
        return output

    store.define_replayed(
        lambda: output_of(durable(agent).run(script(*([["final_result", {"order": n}]] for n in "12"))))
    )
    await store.item()
    assert await store.result("approve") == "ship 2" and effects() == ["check", "check", "ship 1", "ship 2"]


async def test_an_argument_with_a_random_default_does_not_disagree_with_the_journal(store):
    class Order(pydantic.BaseModel):
        id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)

    def place(order: Order) -> Order:
        note(str(order.id))
        return order

    store.define_replayed(lambda: output_of(durable(Agent(NAME, tools=[place])).run(script([["place", {}]]))))
    await store.item()
    assert await store.result("approve") == f'{{"id":"{effects()[0]}"}}' and len(effects()) == 1


@tidegate.step(effect="at_most_once")
async def save_messages(step, messages: str):
    note("saved")


async def test_a_runs_messages_are_the_same_on_replay(store):
    @store.define
    async def _(ctx):
        result = await durable(Agent(NAME, tools=[charge])).run(script([CHARGE]), timeout=60)
        await ctx.step("save", save_messages, result.all_messages_json().decode())
        await ctx.ask("replay")

    await store.item()
    await store.result("approve")
    assert effects() == ["charge 1", "saved"]


async def test_a_tools_exception_ends_the_agents_run_as_itself(store):
    class Declined(Exception):
        def __init__(self, *, code):
            super().__init__(f"declined with {code}")
            self.code = code

    def pay():
        raise Declined(code=note("51"))

    @store.define
    async def _(ctx):
        with pytest.raises(Declined, match="declined with 51") as raised:
            await durable(Agent(NAME, tools=[pay])).run(script([["pay", {}]]))
        await ctx.ask("replay")
        return raised.value.code

    await store.item()
    assert [await store.result("approve")] == effects()


async def test_a_failed_model_call_falls_back(store, provider):
    provider.failures = 1
    agent = Agent(NAME, capabilities=[ModelFallback(OpenAIChatModel("spare"))])
    store.define_replayed(lambda: output_of(durable(agent).run(script(answer="done"))))
    await store.item()
    assert await store.result("approve") == "done" and len(provider.requests) == 1


async def test_concurrent_runs_of_an_agent_with_the_capability_keep_their_own_results(store):
    tools = [ship, Tool(refund, requires_approval=True)]
    agent = Agent(NAME, name="shop", tools=tools, capabilities=[TidegateDurability()])

    async def stream(prompt):
        async with agent.run_stream(prompt) as result:
            return "".join([text async for text in result.stream_text(delta=True)])

    @store.define
    async def _(ctx):
        slow = script([["ship", {"order": "slow", "pause": 0.1}]], [REFUND])
        return await asyncio.gather(stream(slow), stream(script([["ship", {"order": "quick"}]])))

    await store.item()
    assert await store.result("approve") == ["ship slow|refund 1", "ship quick"] and len(effects()) == 3


async def test_a_toolset_of_the_users_own_class_has_steps(store):
    class Custom(AbstractToolset):
        id = None

        async def get_tools(self, ctx):
            return await FunctionToolset([charge]).get_tools(ctx)

        async def call_tool(self, name, arguments, ctx, tool):
            return note(name)

    async def iterate():
        async with durable(Agent(NAME, toolsets=[Custom()])).iter(script([CHARGE])) as run:
            async for _ in run:
                pass
        return run.result.output

    store.define_replayed(iterate)
    await store.item()
    assert [await store.result("approve")] == effects() == ["charge"]


async def test_a_script_can_read_a_streamed_result(store):
    async with durable(Agent(NAME, tools=[charge]), id="1", data_dir=store.folder).run_stream(script([CHARGE])) as run:
        assert [text async for text in run.stream_text()] == ["charge 1"]
