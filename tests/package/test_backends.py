import asyncio
import contextlib
import copy
import logging
import pickle
from datetime import timedelta

import openai
import pytest
import tidegate
from helpers import MESSAGES, chat, fault, stats, until
from tidegate import BackendRateLimitError, BackendTransportError, End, OpenAIBackend, RetryPolicy, Text

BACKENDS = [OpenAIBackend, tidegate.AnthropicBackend, tidegate.GeminiBackend]
TOOLS = [{"type": "function", "function": {"name": "tides", "parameters": {"type": "object"}}}]


async def collect(stream):
    return [event async for event in stream]


@pytest.mark.parametrize("kind", BACKENDS)
@pytest.mark.parametrize("stream", [True, False])
def test_streaming_and_complete_return_text_and_usage_sync_and_async(sim, kind, stream):
    llm = kind("sim", base_url=sim.url, api_key="k")
    for events in (asyncio.run(collect(llm.chat(MESSAGES, stream=stream))), list(llm.chat(MESSAGES, stream=stream))):
        *texts, end = events
        assert isinstance(end, End) and end.usage.input > 0 and end.usage.output > 0
        assert "".join(event.text for event in texts) == end.reply.text != ""
    for reply in (asyncio.run(llm.complete(MESSAGES, stream=stream)), llm.complete_sync(MESSAGES, stream=stream)):
        assert reply.message == {"role": "assistant", "content": reply.text}
        assert (reply.stop, reply.attempts, reply.headers["X-Tidegate-Attempts"]) == ("natural", 1, "1")


@pytest.mark.parametrize("kind", BACKENDS)
def test_a_tool_call_and_its_result_round_trip(sim, kind):
    llm = kind("sim", base_url=sim.url)
    call, end = llm.chat(MESSAGES, tools=TOOLS)
    assert (call.name, call.arguments, end.reply.stop) == ("tides", {"query": "tide"}, "tool_calls")
    assert llm.complete_sync([*MESSAGES, end.reply.message, call.result({"high": "06:12"})], tools=TOOLS).text


def test_openai_sdk_messages_and_lone_surrogates_can_be_sent(provider):
    said = openai.types.chat.ChatCompletionMessage(role="assistant", content="潮 \ud83d")
    assert provider(["Yes", None]).backend().complete_sync((*MESSAGES, said, *MESSAGES)).text == "Yes"


def test_the_readme_example_sees_a_rate_limit_and_other_failures(provider):
    async def outcome(server):
        llm = OpenAIBackend("gpt-4o-mini", api_key="...", retry=RetryPolicy(max_retries=1), base_url=server.url)
        try:
            async for _ in llm.chat([{"role": "user", "content": "Hello"}]):
                pass
        except BackendRateLimitError as e:
            return e.retry_after
        except BackendTransportError as e:
            return e.status, e.headers["X-Request-Id"], e.kind

    throttled, refusing = provider((429, {"retry-after": "0.2"})), provider((401, {"x-request-id": "r1"}))
    assert (asyncio.run(outcome(throttled)), len(throttled.times)) == (0.2, 2)
    assert (asyncio.run(outcome(refusing)), len(refusing.times)) == ((401, "r1", "auth"), 1)


def test_retries_follow_the_policy(provider):
    server = provider((500, {}))
    for policy, sends in [(RetryPolicy(max_retries=0), 1), (RetryPolicy(backoff=timedelta(seconds=0.1), jitter=0), 4)]:
        with pytest.raises(BackendTransportError):
            server.backend(retry=policy).complete_sync(MESSAGES)
        assert len(server.times) == sends
    assert server.times[2] - server.times[1] >= 0.1 and server.times[3] - server.times[2] >= 0.2


def test_each_failure_has_its_type_and_survives_pickling(provider, configure):
    configure("[breaker]\nfailures = 1\n[[budgets]]\nscope = 'agent'\nnames = ['poor']\nperiod = 'day'\ntokens = 1")
    down = provider((500, {})).backend(1)
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    rut = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": "no"}] * 40
    for kind, llm, agent, messages in [
        (tidegate.QuotaExhaustedError, provider((429, {}, "insufficient_quota")).backend(), "a", MESSAGES),
        (tidegate.StreamBrokenError, provider(["High "]).backend(), "a", MESSAGES),
        (BackendTransportError, down, "a", MESSAGES),
        (tidegate.CircuitOpenError, down, "a", MESSAGES),
        (tidegate.BudgetError, provider(["Hi", ""]).backend(), "poor", MESSAGES),
        (tidegate.GuardError, down, "stuck", MESSAGES + rut),
    ]:
        with pytest.raises(BackendTransportError) as caught, tidegate.scope(agent=agent, profile="interactive"):
            # An open breaker lets a few new calls try.
            for _ in range(20 if kind is tidegate.CircuitOpenError else 0):
                with contextlib.suppress(BackendTransportError):
                    llm.complete_sync(messages)
            llm.complete_sync(messages)
        twin = pickle.loads(pickle.dumps(caught.value))
        assert (type(twin), str(twin), vars(twin)) == (kind, str(caught.value), vars(caught.value))


def test_a_cut_or_closed_stream_never_ends_as_a_success(provider):
    stream = provider(["High ", "water"]).backend().chat(MESSAGES)
    assert [next(stream), next(stream)] == [Text("High "), Text("water")]
    with pytest.raises(tidegate.StreamBrokenError) as caught:
        next(stream)
    assert caught.value.partial.text == "High water"
    with pytest.raises(tidegate.TidegateError):
        next(stream)

    with provider(["High ", 0.5, ""]).backend().chat(MESSAGES) as stream:
        next(stream)
    with pytest.raises(tidegate.TidegateError, match="closed"):
        list(stream)


NAN = float("nan")


@pytest.mark.parametrize(
    ("field", "make"),
    [
        *[
            (name, lambda name=name, bad=bad: RetryPolicy(**{name: bad}))
            for name in ("max_retries", "backoff", "factor", "max_backoff", "jitter")
            for bad in (-1, NAN, "1")
        ],
        ("max_retries", lambda: RetryPolicy(max_retries=1.5)),
        ("backoff", lambda: RetryPolicy(backoff=timedelta(seconds=-1))),
        ("max_wait", lambda: local(max_wait=NAN)),
        ("timeout", lambda: local(timeout=-1)),
        ("retry", lambda: local(retry=3)),
        ("headers", lambda: local(headers={"x": 1})),
        ("api_key", lambda: OpenAIBackend("m")),
        ("route", lambda: tidegate.RouteBackend("smart")),
        ("messages", lambda: local().chat("Hello")),
        ("messages[1].role", lambda: local().chat([*MESSAGES, {"content": "Hi"}])),
        ("messages[0].content", lambda: local().chat([{"role": "user", "content": b"Hi"}])),
        ("temperature", lambda: local().chat(MESSAGES, temperature=NAN)),
        ("max_tokens", lambda: local().chat(MESSAGES, max_tokens=-1)),
        ("seconds", lambda: tidegate.with_timeout(NAN)),
        ("seconds", lambda: tidegate.with_timeout(print, -1)),
        ("policy", lambda: tidegate.with_retry(print, 3)),
        ("agent", lambda: tidegate.scope(agent="a\nb")),
        ("tokens", lambda: tidegate.reserve(local(), tokens=-5).__enter__()),
        ("rpm", lambda: tidegate.Service("s", rpm=NAN)),
        ("effect", lambda: tidegate.Service("s").tool(effect="safe")),
        ("config", lambda: tidegate.configure("missing.toml")),
        ("upstream", lambda: tidegate.gateway(upstream="localhost").__enter__()),
    ],
)
def test_bad_input_is_an_error_at_once_that_names_the_field(field, make):
    with pytest.raises(ValueError) as caught:
        make()
    assert caught.value.field == field and field in str(caught.value)


def local(**settings):
    return OpenAIBackend("m", base_url="http://127.0.0.1:9", **settings)


def test_an_api_key_is_never_shown_or_pickled():
    llm = local(api_key="sk-very-secret")
    assert "secret" not in repr(llm) + repr(vars(llm)) and copy.deepcopy(llm) is llm
    with pytest.raises(TypeError, match="key"):
        pickle.dumps(llm)


def test_a_route_falls_back(sim, provider, configure):
    down = provider((503, {}))
    configure(
        f"[providers.a]\nkind = 'openai-compatible'\nbase_url = '{down.url}'\n"
        f"[providers.b]\nkind = 'anthropic'\nbase_url = '{sim.url}'\n[routes.smart]\ntargets = ['a/m', 'b/claude']"
    )
    reply = tidegate.RouteBackend("smart", retry=RetryPolicy(max_retries=1)).complete_sync(MESSAGES)
    assert (reply.served_by, reply.attempts) == ("b/claude", 2)


def test_backends_share_a_limit_with_a_gateway_through_redis(start, sim, redis, configure):
    toml = f"[providers.main]\nkind = 'openai'\nbase_url = '{sim.url}'\n[[providers.main.limits]]\nrpd = 4\n"
    store, llm = redis(), OpenAIBackend("sim", base_url=sim.url + "/v1")
    gateway = start("serve", "--redis", store.url, config=toml)
    configure(toml, redis=store.url)
    for _ in range(2):
        assert llm.complete_sync(MESSAGES).text and chat(gateway)[0] == 200
    with pytest.raises(tidegate.QuotaExhaustedError):
        llm.complete_sync(MESSAGES)
    assert (chat(gateway)[0], stats(sim)["requests"]) == (429, 4)
    tidegate.close()


def test_a_reservation_is_checked_up_front_and_released(sim, configure):
    configure(f"[providers.main]\nkind = 'openai'\nbase_url = '{sim.url}'\n[[providers.main.limits]]\ntpd = 30_000\n")
    llm = OpenAIBackend("sim", base_url=sim.url)

    async def task():
        with tidegate.reserve(llm, calls=6, tokens=20_000):
            await llm.complete(MESSAGES)
            with pytest.raises(tidegate.QuotaExhaustedError, match="20000"), tidegate.scope(task="other"):
                async with tidegate.reserve(llm, calls=6, tokens=20_000):
                    await llm.complete(MESSAGES)

    for _ in range(2):
        asyncio.run(task())
    assert stats(sim)["requests"] == 2


def test_retries_reach_the_logging_module(sim, caplog):
    caplog.set_level(logging.INFO, "tidegate")
    llm = OpenAIBackend("sim", base_url=sim.url, retry=RetryPolicy(backoff=0))
    llm.complete_sync(MESSAGES, headers=fault("overloaded*1"))
    until(lambda: "class=overloaded" in caplog.text)
