"""Checks the admin API's OpenAPI document against a gateway with traffic and tasks."""

import asyncio
import http.client
import json
from contextlib import closing, suppress
from urllib.parse import quote, urlencode, urlsplit

import pytest
import tidegate
from conftest import QUICK_RETRIES, ROOT, create_key
from helpers import chat, fault, get, until
from jsonschema import Draft202012Validator
from openapi_spec_validator import OpenAPIV31SpecValidator

DOCUMENT = json.loads((ROOT / "crates" / "gateway" / "src" / "openapi.json").read_text())
OPERATIONS = {
    operation["operationId"]: (method.upper(), path, operation)
    for path, methods in DOCUMENT["paths"].items()
    for method, operation in methods.items()
}
CONFIG = """
[providers.main]
kind = "openai"
api_key_env = "KEY"
limits = [{ rpm = 600, tpm = 100_000, input_tpd = 900_000, concurrency = 8 }]

[[budgets]]
scope = "fleet"
period = "month"
usd = 50

[[budgets]]
scope = "agent"
period = "day"
tokens = 500_000

[guards]
loop_calls = 5
"""


def closed(schema):
    """Forbids extra fields, which the document allows, so that an undocumented field fails the test."""
    if isinstance(schema, list):
        return [closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {name: closed(each) for name, each in schema.items()}
    return inner | ({"additionalProperties": False} if "properties" in schema else {})


COMPONENTS = closed(DOCUMENT["components"])


def check(value, schema):
    Draft202012Validator(closed(schema) | {"components": COMPONENTS}).validate(value)


def roles(operation):
    return [role for way in operation["security"] for role in way.get("key", [])]


class Api:
    """Calls operations by their ids, and checks each request and reply against the document."""

    def __init__(self, gateway, keys):
        self.gateway, self.keys, self.answered, self.parameters = gateway, keys, set(), set()

    def send(self, id, body, role, arguments):
        """Returns the reply's status, media type and text, unchecked."""
        method, path, _ = OPERATIONS[id]
        in_query = {name: value for name, value in arguments.items() if f"{{{name}}}" not in path}
        path = path.format(**{name: quote(str(value), safe="") for name, value in arguments.items()})
        query = urlencode({name: "true" if value is True else value for name, value in in_query.items()})
        headers = {"authorization": f"Bearer {self.keys[role]}"} if role in self.keys else {}
        with closing(http.client.HTTPConnection(urlsplit(self.gateway.url).netloc, timeout=30)) as connection:
            connection.request(method, f"{path}?{query}".rstrip("?"), body and json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.headers.get_content_type(), reply.read().decode()

    def __call__(self, id, body=None, /, *, status=200, role=None, **arguments):
        *_, operation = OPERATIONS[id]
        parameters = {each["name"]: each for each in operation.get("parameters", [])}
        if status == 200:
            for name, value in arguments.items():
                check(value, parameters[name]["schema"])
                self.parameters.add((id, name))
            if body is not None:
                check(body, operation["requestBody"]["content"]["application/json"]["schema"])
        got, media, text = self.send(id, body, role or next(iter(roles(operation)), None), arguments)
        assert got == status, f"{id}: {text}"
        described = operation["responses"][str(status)]
        if "$ref" in described:
            described = DOCUMENT["components"]["responses"][described["$ref"].rpartition("/")[2]]
        value = json.loads(text) if media == "application/json" else text
        check(value, described["content"][media]["schema"])
        if status == 200:
            self.answered.add(id)
        return value


@pytest.fixture
def api(start, tmp_path):
    keys = {"agent": create_key(tmp_path / "keys.toml", "agent", "--shared", "--usd", "5", "--period", "day")}
    keys |= {role: create_key(tmp_path / "keys.toml", role, "--role", role) for role in ("viewer", "admin")}
    sim = start("sim", "--latency", "0.02", "--reply-tokens", "8", "--rpm", "900")
    flags = ("--keys", tmp_path / "keys.toml", "--data-dir", tmp_path / "state", "--record-prompts")
    gateway = start("serve", "--upstream", sim.url, *flags, config=CONFIG + QUICK_RETRIES, env={"KEY": "sk-test"})
    api = Api(gateway, keys)
    api.sim = sim
    return api


async def create_runs(data_dir, provider):
    """Creates runs that completed or were undone, and runs that need a person."""
    ask = tidegate.OpenAIBackend("gpt-4o-mini", base_url=provider + "/v1", api_key="sk-test").step("ask")

    @tidegate.step(effect="idempotent", retry=tidegate.RetryPolicy(max_retries=1, backoff=0.01, jitter=0), timeout=30)
    async def book(step, order):
        if order == "failed":
            raise ConnectionError("no answer")
        return "x" * 3000

    async def look(step, order):
        raise ConnectionError("no answer")

    @tidegate.step(effect="at_most_once", reconcile=look)
    async def charge(step, order):
        raise ConnectionError("the line went dead")

    @tidegate.step(effect="idempotent")
    async def unbook(step, order):
        return None

    @tidegate.task
    async def rest(ctx, order):
        await ctx.sleep("nap", 0.01)
        with suppress(tidegate.Unanswered):
            await ctx.event("paid", timeout=0.01)

    @tidegate.task(name="invoice", calls=1, tokens=100)
    async def invoice(ctx, order):
        await ctx.step("plan", ask, [{"role": "user", "content": order}])
        await ctx.child("rest", rest, order)
        await ctx.step("book", book, order, undo=unbook)
        if order == "undone":
            raise ValueError("refused")
        if order == "in_doubt":
            await ctx.step("pay", charge, order)
        return order == "completed" or await ctx.ask("approve", {"order": order}, timeout=3600)

    tidegate.configure()
    async with tidegate.Tasks([invoice, rest], data_dir=data_dir) as tasks:
        with tidegate.scope(agent="billing", profile="batch"):
            orders = ("completed", "undone", "failed", "in_doubt", "question")
            runs = [await tasks.start(invoice, order, id=order) for order in orders]
        for run in runs:
            await asyncio.wait_for(run.wait(), 60)


def use_calls(api):
    def call(agent, more=None):
        headers = {"authorization": f"Bearer {api.keys['agent']}", "x-tidegate-agent": agent} | (more or {})
        return chat(api.gateway, headers, model="gpt-4o-mini", max_tokens=3)[0]

    assert call("planner", {"x-tidegate-task": "a/b", "x-tidegate-reserve": "calls=3"}) == 200
    assert api("release", task="a/b") == {"released": True}
    assert call("patient", fault("overloaded*1")) == 200
    assert call("wordy", fault("context")) == 400
    until(lambda: call("stuck") == 429)

    until(lambda: api("status", history=True, limit=5)["pools"][0]["history"]["waiting"])
    [pool] = api("status")["pools"]
    assert {limit["source"] for limit in pool["limits"]} == {"configuration", "headers"} and pool["users"]
    assert api("listAgents", sort="usd", limit=2)["count"] == 4
    assert {"answered", "failed"} <= {each["state"] for each in api("listCalls", limit=50)["calls"]}
    [retried] = api("listCalls", troubled=True, agent="patient")["calls"]
    assert "high water" in api("showCall", id=retried["id"])["prompt"]
    api("showCall", id=10**6, status=404)
    api("listCalls", limit="many", status=400)
    assert {budget["scope"] for budget in api("listBudgets", limit=20)["budgets"]} == {"fleet", "key", "agent"}
    assert [stop["name"] for stop in api("listStops", limit=5)["stopped"]] == ["stuck"]
    assert {item["kind"] for item in api("listAttention")["items"]} == {"guards", "calls"}
    assert api("resetGuards", name="stuck", id="0") == {"reset": False}
    assert api("resetGuards", name="stuck") == {"reset": True}
    assert api("listCalls", key="agent", task="a/b", outcome="answered")["calls"][0]["agent"] == "planner"
    assert api("listCalls", id=f"1,{retried['id']}")["calls"] == [retried]
    api("listCalls", outcome="fine", status=400)
    by = "hour,day,month,team,key,agent,model"
    [row] = api("reportUsage", since="2020-01", until="2999-01-01", by=by, key="agent", agent="patient")["rows"]
    assert api("reportUsage", model=row["model"], by="agent", limit=1)["rows"][1]["agent"] == "(other)"
    assert api("reportUsage", team="none", by="team", format="csv").count("\n") == 1
    api("reportUsage", since="yesterday", status=400)
    assert api("fit", {"model": "gpt-4o-mini", "calls": 2, "tokens": 100, "dialect": "openai"})["fits"]
    assert not api("fit", {"model": "gpt-4o-mini", "tokens": 10**9})["fits"]
    api("fit", {"modle": "gpt-4o-mini"}, status=400)
    assert api("resetPools", {"pool": pool["name"]}) == {"pools": [pool["name"]]}
    api("resetPools", {"pool": "none"}, status=404)


def use_tasks(api):
    assert api("listRuns", state="completed", task="invoice", limit=5)["runs"][0]["id"] == "completed"
    items = {item["reason"]: item for item in api("listItems", limit=10, offset=0)["items"]}
    assert set(items) == {"failed", "in_doubt", "question"}
    decision = {"run": "question", "step": "approve", "entry": items["question"]["entry"], "choice": "answer"}
    assert api("listItems", task="invoice", reason="failed", search="fail")["count"] == 1
    assert [run["id"] for run in api("listRuns", search="rest", parent="undone")["runs"]] == ["undone/rest"]
    api("decide", decision | {"value": "no"}, status=400)
    assert not api("decide", decision | {"value": True, "by": "Ada", "why": "within budget"})["early"]
    api("decide", {"run": "completed", "choice": "approve"}, status=409)
    assert api("retryRun", run="failed")["run"] == "failed"
    assert api("cancelRun", {"by": "Ada", "why": "too late"}, run="in_doubt")["run"] == "in_doubt"
    for id in ("showRun", "auditRun", "cancelRun", "retryRun", "followRun"):
        api(id, run="none", status=404)
    assert api("startRun", {"task": "invoice", "id": "named", "input": "rope"})["new"]
    api("startRun", {"task": "invoice", "id": "named"}, status=409)
    assert not api("sendEvent", {"name": "paid", "id": "1", "value": 5}, run="named")["duplicate"]
    api("sendEvent", {"name": "paid"}, run="completed", status=409)
    assert api("followRun", run="completed", after=0).endswith('event: end\ndata: {"state":"completed"}\n\n')

    runs = [run["id"] for run in api("listRuns")["runs"]]
    assert "completed/rest" in runs and len(api("listRuns", after=runs[0])["runs"]) == len(runs) - 1
    kinds = {step["kind"] for run in runs for step in api("showRun", run=run)["steps"]}
    assert kinds == {"step", "sleep", "question", "event", "child", "undo"}
    entries = [line["entry"] for run in runs for line in api("auditRun", run=run, limit=200, offset=0)["entries"]]
    assert {"spent", "attempt_failed", "reconciled", "undoing", "asked"} <= {each["event"]["type"] for each in entries}
    assert any("stored" in each for each in entries)


def test_the_document_is_valid_openapi():
    assert not list(OpenAPIV31SpecValidator(DOCUMENT).iter_errors())


def test_the_gateway_serves_a_document_with_the_same_paths(gateway):
    assert get(gateway, "/tidegate/v1/openapi.json").get("paths", {}).keys() == DOCUMENT["paths"].keys()


def test_every_operation_answers_as_described(api, tmp_path):
    use_calls(api)
    asyncio.run(create_runs(tmp_path / "state", api.sim.url))
    use_tasks(api)
    assert api("health") == api("readiness") == {"status": "ok", "replicas": 1}
    assert api("metrics").endswith("# EOF\n")
    api("openapi")
    assert api.answered == set(OPERATIONS)
    described = {(id, each["name"]) for id, (*_, what) in OPERATIONS.items() for each in what.get("parameters", [])}
    assert api.parameters == described


def test_every_operation_requires_its_documented_roles(api):
    for id, (_, _, operation) in OPERATIONS.items():
        if allowed := roles(operation):
            inside = {each["name"]: 1 for each in operation.get("parameters", []) if each["in"] == "path"}
            assert api(id, role="nobody", status=401, **inside)["error"]["code"] == "auth"
            for role in set(api.keys) - set(allowed):
                api(id, role=role, status=403, **inside)
    assert api("status", role="admin")["you"] == {"name": "admin", "role": "admin", "team": None}


def test_a_confined_viewer_finds_nothing_of_another_teams_on_any_route(start, redis, tmp_path):
    """Every name of the other team's has "rival" in it, and its calls go through both replicas."""
    keys_file, store = tmp_path / "keys.toml", redis()
    limits = ("--shared", "--usd", "5", "--rpm", "500", "--expires", "2d")
    keys = {name: create_key(keys_file, name, "--team", name, *limits) for name in ("ours", "rival")}
    keys["lapsed"] = create_key(keys_file, "rival-lapsed", "--team", "rival", "--expires", "2s")
    keys["confined"] = create_key(keys_file, "confined", "--role", "viewer", "--team", "ours")
    keys["viewer"] = create_key(keys_file, "viewer", "--role", "viewer")
    sim = start("sim", "--latency", "0.02", "--reply-tokens", "8")
    config = CONFIG + "".join(
        f"[[budgets]]\nscope = '{scope}'\nperiod = 'day'\nusd = 9\n" for scope in ("team", "task")
    )
    flags = ("--keys", keys_file, "--redis", store.url, "--data-dir", tmp_path / "state", "--record-prompts")
    gateways = [start("serve", "--upstream", sim.url, *flags, config=config, env={"KEY": "sk-test"}) for _ in range(2)]
    api = Api(gateways[0], keys)

    def call(gateway, team, agent, more=None):
        headers = {"authorization": f"Bearer {keys[team]}", "x-tidegate-agent": f"{team}-{agent}"} | (more or {})
        messages = [{"role": "user", "content": f"A plan of {team}"}]
        return chat(gateway, headers, model=f"{team}-model", messages=messages, max_tokens=3)

    for gateway in gateways:
        for team in ("ours", "rival"):
            assert call(gateway, team, "planner", {"x-tidegate-task": f"{team}-task"})[0] == 200
            assert call(gateway, team, "wordy", fault("context"))[0] == 400
    until(lambda: call(gateways[1], "ours", "stuck")[0] == call(gateways[1], "rival", "stuck")[0] == 429)
    until(lambda: call(gateways[1], "lapsed", "late")[0] == 401)
    asyncio.run(create_runs(tmp_path / "state", sim.url))
    until(
        lambda: (
            api("reportUsage", by="team")["total"]["calls"]
            == api("status")["totals"]["calls"] - api("status")["totals"]["failed"]
        )
    )

    rival_calls = [each["id"] for each in api("listCalls", key="rival")["calls"]]
    guesses = {
        "team": "rival",
        "key": "rival",
        "agent": "rival-planner",
        "task": "rival-task",
        "model": "main/rival-model",
    }
    guesses |= {"id": rival_calls[0], "name": "rival-stuck", "run": "completed", "history": "true", "troubled": "true"}
    guesses |= {"by": "team,key,agent,model", "format": "csv", "sort": "usd", "outcome": "failed"}
    open_routes, telling_routes = set(), set()
    for id, (_, _, operation) in OPERATIONS.items():
        parameters = operation.get("parameters", [])
        in_path = {each["name"]: guesses[each["name"]] for each in parameters if each["in"] == "path"}
        extras = [{each["name"]: guesses[each["name"]]} for each in parameters if each["name"] in guesses]
        for arguments in [in_path, *(in_path | extra for extra in extras)]:
            status, _, text = api.send(id, None, "confined", arguments)
            assert "rival" not in text, (id, arguments)
            open_routes |= {id} if status == 200 else set()
            telling_routes |= {id} if "rival" in api.send(id, None, "viewer", arguments)[2] else set()
    listings = {"status", "listAttention", "reportUsage", "listAgents", "listCalls", "listBudgets", "listStops"}
    assert open_routes == listings | {"health", "readiness", "openapi"}
    assert telling_routes == listings | {"metrics", "showCall"}

    # Nor does a sum or a count give the other team away.
    own_calls = api("listCalls", role="confined")["calls"]
    assert own_calls == api("listCalls", key="ours")["calls"] and api(
        "showCall", role="confined", id=own_calls[0]["id"]
    )
    status, usage = api("status", role="confined"), api("reportUsage", role="confined")["total"]
    assert (status["totals"]["calls"], status["pool_count"]) == (len(own_calls), 0)
    assert status["totals"]["usd"] == pytest.approx(usage["usd"]) == sum(each["usd"] or 0 for each in own_calls)
    budgets = api("listBudgets", role="confined")
    assert {each["scope"] for each in budgets["budgets"]} == {"team", "key", "agent", "task"}
    assert budgets["count"] == len(budgets["budgets"])
    assert (api("listAgents", role="confined")["count"], api("listStops", role="confined")["count"]) == (3, 1)
    titles = {item["title"] for item in api("listAttention", role="confined")["items"]}
    assert {"1 tripped guard", "2 calls failed as context_length", "1 expiring key"} <= titles


def test_a_gateway_with_no_keys_and_no_tasks_answers_as_described(gateway):
    api = Api(gateway, {})
    assert chat(gateway)[0] == 200
    assert api("status")["you"] is None and api("listAgents")["agents"][0]["name"] is None
    assert api("showCall", id=api("listCalls")["calls"][0]["id"])["prompt"] is None
    assert api("listRuns") == {"runs": []} and api("listItems") == {"items": [], "count": 0}
