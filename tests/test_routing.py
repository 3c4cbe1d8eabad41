"""Patterns, weights, several API keys, extra headers, the list of models, the flex tier, and `tidegate check`."""

import datetime
import json
import time
from collections import Counter

import anthropic
import openai
import pytest
from conftest import create_key, run_command
from google import genai
from helpers import MESSAGES, chat, respond

KEYS = {"KEY_A": "sk-first-secret", "KEY_B": "sk-second-secret"}
ANSWER = {
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "14:02"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 1_000_000, "completion_tokens": 0},
}
MESSAGE = {
    "type": "message",
    "role": "assistant",
    "content": [{"type": "text", "text": "14:02"}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 9, "output_tokens": 2},
}


class Vendor:
    """Answers chat and Messages calls, lists `models`, and keeps each call. `refuse` may return an error for one."""

    def __init__(self, serve_http, models):
        self.models, self.calls, self.refuse = models, [], lambda headers, body: None
        self.url = f"http://127.0.0.1:{serve_http(lambda request: self.answer(request))}"

    def answer(self, request):
        body = json.loads(request.rfile.read(int(request.headers.get("content-length", 0))) or "{}")
        del request.headers["content-length"]
        if request.path.endswith("/responses"):
            return respond(request, {"error": {"message": "Not found"}}, 404)
        if request.command == "POST":
            self.calls.append((request.headers, body))
        if error := self.refuse(request.headers, body):
            return respond(request, {"error": error[1]}, error[0])
        name = request.path.partition("?")[0].partition("/models/")[2]
        if request.command == "GET" and not name:
            return respond(request, {"data": [{"id": id} | facts for id, facts in self.models.items()]})
        if request.command == "GET":
            return respond(request, {"id": name} | self.models.get(name, {}), 200 if name in self.models else 404)
        answer = MESSAGE if "/messages" in request.path else ANSWER | {"service_tier": body.get("service_tier")}
        respond(request, answer | {"id": "a", "model": body["model"]})

    def sent(self, field):
        return [body.get(field) for _, body in self.calls]


@pytest.fixture
def main(serve_http):
    return Vendor(serve_http, {"gpt-5.4": {}, "gpt-5.4-mini": {}, "text-embedding-3-small": {}})


@pytest.fixture
def claude(serve_http):
    return Vendor(serve_http, {"claude-sonnet-5": {}})


@pytest.fixture
def providers(main, claude):
    """The file's providers. Settings that follow belong to `main`."""
    return f"""
        [guards]
        off = ["loop"]
        [providers.claude]
        kind = "anthropic"
        base_url = "{claude.url}"
        api_key_env = "KEY_B"
        [providers.main]
        kind = "openai"
        base_url = "{main.url}"
    """


@pytest.fixture
def serve(start, providers):
    return lambda more="", *flags: start("serve", *flags, config=providers + more, env=KEYS)


def served_by(gateway, model, headers=None, **fields):
    status, reply_headers, body = chat(gateway, headers, model=model, **fields)
    assert status == 200, body
    return reply_headers["x-tidegate-served-by"]


def test_exact_names_come_first_and_then_patterns_in_order(serve):
    gateway = serve("""
        [routes."team/*:*"]
        targets = ["main/{1}-{2}"]
        [routes."*"]
        targets = ["main/any.*"]
        [routes."team/a:b"]
        targets = ["claude/claude-sonnet-5"]
    """)
    assert served_by(gateway, "team/a:b") == "claude/claude-sonnet-5"
    assert served_by(gateway, "team/x/y:z") == "main/x/y-z"
    assert served_by(gateway, "other") == "main/any.other"
    assert served_by(gateway, "claude/claude-opus-5") == "claude/claude-opus-5"


def test_a_route_with_no_targets_refuses_its_calls(serve, main):
    gateway = serve(
        "[routes.private]\ntargets = []\n[routes.'onprem-*']\ntargets = []\n[routes.'*']\ntargets = ['main/*']\n"
    )
    assert [chat(gateway, model=model)[0] for model in ("private", "onprem-1", "other")] == [404, 404, 200]
    assert main.sent("model") == ["other"]


def test_a_stored_response_is_found_under_whichever_key_made_it(start, serve_http):
    def answer(request):
        is_owner = KEYS["KEY_B"] in request.headers["authorization"] and "resp_1" in request.path
        respond(
            request, {"id": "resp_1"} if is_owner else {"error": {"message": "Not found"}}, 200 if is_owner else 404
        )

    url = f"http://127.0.0.1:{serve_http(answer)}"
    config = f"[providers.main]\nkind = 'openai'\nbase_url = '{url}'\napi_key_env = ['KEY_A', 'KEY_B']\n"
    client = openai.OpenAI(base_url=start("serve", config=config, env=KEYS).url + "/v1", api_key="none")
    assert client.responses.retrieve("resp_1").id == "resp_1"
    client.responses.delete("resp_1")
    with pytest.raises(openai.NotFoundError):
        client.responses.delete("resp_2")


def test_a_model_goes_to_the_vendor_that_it_belongs_to(serve, main, claude):
    gateway = serve()
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="sk-callers-own")
    for model in ("claude-sonnet-5", "gpt-5.4", "unheard-of"):
        assert client.chat.completions.create(model=model, messages=MESSAGES).choices[0].message.content == "14:02"
    assert (claude.sent("model"), main.sent("model")) == (["claude-sonnet-5"], ["gpt-5.4", "unheard-of"])
    assert "sk-callers-own" not in str(claude.calls[0][0])


def test_a_model_from_a_pattern_cannot_change_the_path(start, main):
    config = f"[providers.g]\nkind = 'gemini'\nbase_url = '{main.url}'\n[routes.'*']\ntargets = ['g/*']\n"
    gateway = start("serve", config=config)
    assert [chat(gateway, model=model)[0] for model in ("../../files/x", "a:delete?x=", "a%2Fb")] == [400] * 3
    assert not main.calls


def test_weights_divide_the_calls_even_when_they_share_a_prompt(serve):
    gateway = serve("[routes.split]\ntargets = [['main/old', 'main/new']]\nweights = { 'main/old' = 4 }\n")
    system = {"role": "system", "content": "Answer from the tide tables. " * 400}
    prompts = ([system, {"role": "user", "content": f"Port {number}?"}] for number in range(300))
    counts = Counter(served_by(gateway, "split", messages=messages) for messages in prompts)
    # The mean is 60, and these bounds are five standard deviations away.
    assert 25 <= counts["main/new"] <= 95 and counts.total() == 300


def test_each_key_has_its_own_limit_and_a_rejected_key_is_passed_over(serve, main):
    gateway = serve("api_key_env = ['KEY_A', 'KEY_B']\n[[providers.main.limits]]\nrpd = 3\n")
    assert [chat(gateway, model="gpt-5.4")[0] for _ in range(7)] == [200] * 6 + [429]
    assert Counter(headers["authorization"] for headers, _ in main.calls) == {
        f"Bearer {key}": 3 for key in KEYS.values()
    }

    gateway = serve("api_key_env = ['KEY_A', 'KEY_B']\n")
    main.refuse = lambda headers, _: KEYS["KEY_A"] in headers["authorization"] and (401, {"code": "invalid_api_key"})
    assert [chat(gateway, model="gpt-5.4")[0] for _ in range(10)] == [200] * 10


def test_extra_headers_are_sent_and_secret_ones_are_never_shown(serve, main, claude):
    gateway = serve("headers = { x-team = 'tides' }\nheaders_env = { x-proxy-auth = 'KEY_A' }\n")
    main.refuse = lambda headers, _: (400, {"message": f"bad proxy token {headers['x-proxy-auth']}"})
    assert "bad proxy token [redacted]" in chat(gateway, {"x-team": "mine"}, model="gpt-5.4")[2]
    assert [main.calls[0][0][name] for name in ("x-team", "x-proxy-auth")] == ["tides", KEYS["KEY_A"]]
    assert served_by(gateway, "claude-sonnet-5") and "x-proxy-auth" not in claude.calls[0][0]


def test_every_sdk_lists_the_models_that_it_can_call(serve):
    gateway = serve("api_key_env = 'KEY_A'\n[routes.smart]\ntargets = ['main/gpt-5.4']\n")
    chat_models = {"smart", "gpt-5.4", "gpt-5.4-mini", "claude-sonnet-5"}
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none")
    assert {model.id for model in client.models.list()} == chat_models | {"text-embedding-3-small"}
    assert client.models.retrieve("smart").id == "smart"

    client = anthropic.Anthropic(base_url=gateway.url, api_key="none")
    assert {model.id for model in client.models.list()} == chat_models
    for model in chat_models:
        assert client.messages.create(model=model, max_tokens=9, messages=MESSAGES).content[0].text == "14:02"

    client = genai.Client(api_key="none", http_options={"base_url": gateway.url})
    assert {model.name.removeprefix("models/") for model in client.models.list()} == chat_models


def test_the_list_leaves_out_what_a_key_may_not_call_and_survives_an_outage(serve, main, tmp_path):
    key = create_key(tmp_path / "keys.toml", "ann", "--route", "smart", "--route", "gpt-*", "--except", "*-mini")
    gateway = serve(
        "api_key_env = 'KEY_A'\n[routes.smart]\ntargets = ['main/gpt-5.4']\n", "--keys", tmp_path / "keys.toml"
    )
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key)
    assert [model.id for model in client.models.list()] == ["smart", "gpt-5.4"]
    main.refuse = lambda *_: (503, {"message": "down"})
    assert [model.id for model in client.models.list()] == ["smart"]


def test_listing_models_still_shows_that_the_callers_key_is_wrong(serve, main):
    main.refuse = lambda *_: (401, {"code": "invalid_api_key"})
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{serve().url}/v1", api_key="sk-wrong").models.list()


CHEAP = "[profiles.cheap]\nqueue = 'batch'\ntier = 'flex'\nfallback_after = '3s'\nbackoff = '100ms'\n"
AS_CHEAP = {"x-tidegate-profile": "cheap"}


def test_flex_is_half_price_and_leaves_a_callers_own_tier_alone(serve, main):
    gateway = serve(CHEAP)
    costs = [chat(gateway, headers, model="gpt-5.4-mini")[1]["x-tidegate-cost-usd"] for headers in (None, AS_CHEAP)]
    assert float(costs[0]) == 2 * float(costs[1]) > 0
    served_by(gateway, "gpt-5.4", AS_CHEAP, service_tier="priority")
    served_by(gateway, "gpt-5.4", AS_CHEAP, service_tier=None)
    served_by(gateway, "gpt-5.4", AS_CHEAP | {"x-stainless-retry-count": "1"})
    assert main.sent("service_tier") == [None, "flex", "priority", "flex", None]


@pytest.mark.parametrize(("refuses_for", "tier"), [(1, "flex"), (60, None)])
def test_flex_is_retried_until_it_has_refused_for_long_enough(serve, main, refuses_for, tier):
    gateway, started = serve(CHEAP), time.monotonic()
    busy = (429, {"code": "flex_unavailable", "message": "Resource unavailable."})
    main.refuse = lambda _, body: "service_tier" in body and time.monotonic() - started < refuses_for and busy
    served_by(gateway, "gpt-5.4", AS_CHEAP)
    assert main.sent("service_tier")[-2:] == ["flex", tier]
    assert time.monotonic() - started >= min(refuses_for, 3)


def test_a_model_with_no_flex_tier_is_asked_once(serve, main, claude):
    gateway = serve(CHEAP)
    main.refuse = lambda _, body: "service_tier" in body and (400, {"param": "service_tier", "message": "Unsupported."})
    for model in ("gpt-4.1", "gpt-4.1", "claude-sonnet-5"):
        served_by(gateway, model, AS_CHEAP)
    assert (main.sent("service_tier"), claude.sent("service_tier")) == (["flex", None, None], [None])


VENDORS = """
[providers.main]
kind = "openai"
[providers.claude]
kind = "anthropic"
[providers.aws]
kind = "bedrock"
region = "us-east-1"
[routes."gpt-*"]
targets = ["main/*"]
"""


@pytest.mark.parametrize(
    ("route", "problem"),
    [
        ("[routes.a]\ntargets = ['main/gpt-5.4', 'claude/claude-sonnet-5']", "give provider `claude` an `api_key_env`"),
        ("[routes.a]\ntargets = ['main/claude-sonnet-5']", "is a model of `anthropic`"),
        ("[routes.'claude-*']\ntargets = ['aws/eu.anthropic.*']", "is for another continent"),
        ("[routes.gpt-5.4]\ntargets = ['main/gpt-5.4']", "needs quotes"),
        ("[routes.a]\ntargets = ['main/gpt-5.4', 'main/text-embedding-3-small']", "not both for embeddings"),
        ("[routes.'gpt-5*']\ntargets = ['main/*']", "`gpt-*` comes first"),
        ("[routes.a]\ntargets = ['main/*']", "the route's name must have such a `*`"),
        ("[routes.'a*']\ntargets = ['main/{2}']", "the route's name must have such a `*`"),
        ("[routes.a]\ntargets = ['main/x', 'main/y']\nweights = { 'main/x' = 2 }", "nested list"),
    ],
)
def test_check_finds_a_route_that_cannot_work(tmp_path, route, problem):
    (tmp_path / "tidegate.toml").write_text(VENDORS)
    run_command("check", "--config", tmp_path / "tidegate.toml")
    (tmp_path / "tidegate.toml").write_text(VENDORS + route)
    assert problem in run_command("check", "--config", tmp_path / "tidegate.toml", status=1)


def test_a_live_check_tries_each_target_once_and_names_a_model_that_shuts_down(tmp_path, providers, main, claude):
    soon = datetime.date.today() + datetime.timedelta(days=20)
    main.models["gpt-4.1"] = {"shutdown_date": str(soon)}
    claude.models["claude-sonnet-5"] = {"retires_at": "2099-01-01T00:00:00Z"}
    routes = (
        "[routes.a]\ntargets = ['main/gpt-4.1', 'claude/claude-sonnet-5']\n[routes.b]\ntargets = ['main/gpt-4.1']\n"
    )
    (tmp_path / "tidegate.toml").write_text(providers + routes)
    command = ("check", "--live", "--config", tmp_path / "tidegate.toml")
    lines = run_command(*command, env=KEYS).partition("live check")[2].splitlines()[1:]
    assert [" answered in " in line for line in lines] == [True, True]
    assert [f"it shuts down on {soon}" in line for line in lines] == [False, True] and "shuts" not in lines[0]
    assert len(main.calls) == len(claude.calls) == 1

    claude.refuse = lambda *_: (529, {"type": "overloaded_error", "message": "Overloaded"})
    assert "claude/claude-sonnet-5 failed with 529: Overloaded" in run_command(*command, env=KEYS, status=1)
    assert len(claude.calls) == 2
