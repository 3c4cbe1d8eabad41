"""`tidegate import litellm`: what it writes, what it reports, and that a gateway serves the result."""

import json
import re
import subprocess
import textwrap
from typing import NamedTuple

import anthropic
import openai
import pytest
import tomllib
import yaml
from conftest import BINARY
from helpers import MESSAGES, respond


class Imported(NamedTuple):
    text: str
    file: dict
    # Standard error, with wrapped lines joined.
    notes: str

    def targets(self, route):
        return self.file["routes"][route]["targets"]


def model(name, model, info=None, **params):
    return {"model_name": name, "litellm_params": {"model": model, **params}} | ({"model_info": info} if info else {})


def env(name):
    return f"os.environ/{name}"


@pytest.fixture
def run_import(tmp_path):
    """Runs the command on text, bytes or data, with only the given variables set."""

    def run_import(source, **variables):
        if isinstance(source, dict):
            source = yaml.safe_dump(source, sort_keys=False)
        path = tmp_path / "config.yaml"
        path.write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).encode())
        command = [BINARY, "import", "litellm", path]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, env={"HOME": tmp_path} | variables)

    return run_import


@pytest.fixture
def imported(run_import):
    def imported(source, **variables):
        done = run_import({"model_list": source} if isinstance(source, list) else source, **variables)
        assert done.returncode == 0, done.stderr
        # The file starts with all that standard error says.
        assert done.stdout.startswith("".join(f"# {line}".rstrip() + "\n" for line in done.stderr.splitlines()))
        return Imported(done.stdout, tomllib.loads(done.stdout), " ".join(done.stderr.split()))

    return imported


@pytest.fixture
def refused(run_import):
    def refused(source, **variables):
        done = run_import(source, **variables)
        assert (done.returncode, done.stdout) == (1, ""), done.stderr
        return " ".join(done.stderr.split())

    return refused


GPT = model("gpt", "openai/gpt-5.4")


def test_a_small_file_is_written_tidily_and_in_its_own_order(imported):
    result = imported("""
        model_list:
          - model_name: smart
            litellm_params: {model: anthropic/claude-haiku-4-5, rpm: 50, max_parallel_requests: "4"}
          - model_name: cheap
            litellm_params: {model: gpt-5.4-mini, api_key: os.environ/TEAM_KEY, timeout: 0.5}
        router_settings:
          fallbacks: [{smart: [cheap]}]
    """)
    assert result.text.partition("\n\n")[2] == textwrap.dedent("""\
        [providers.anthropic]
        kind = "anthropic"
        api_key_env = "ANTHROPIC_API_KEY"

        [[providers.anthropic.limits]]
        models = ["claude-haiku-4-5"]
        rpm = 50
        concurrency = 4

        [providers.openai]
        kind = "openai"
        api_key_env = "TEAM_KEY"
        timeouts = { reply = "0.5s" }

        [routes.smart]
        targets = ["anthropic/claude-haiku-4-5", "openai/gpt-5.4-mini"]

        [routes.cheap]
        targets = ["openai/gpt-5.4-mini"]
    """)
    assert "Imported 2 of 2 models" in result.notes and "Set ANTHROPIC_API_KEY, TEAM_KEY where" in result.notes


FOUNDRY = "https://lab.services.ai.azure.com"
ARN = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/abc"
COMPATIBLE = "openai-compatible"


@pytest.mark.parametrize(
    ("name", "params", "target", "provider"),
    [
        ("o3", {}, "openai/o3", {"kind": "openai", "api_key_env": "OPENAI_API_KEY"}),
        ("claude-x", {}, "anthropic/claude-x", {"kind": "anthropic", "api_key_env": "ANTHROPIC_API_KEY"}),
        ("gemini/gemini-x", {}, "gemini/gemini-x", {"kind": "gemini", "api_key_env": "GEMINI_API_KEY"}),
        ("together_ai/a/b", {}, "together_ai/a/b", {"kind": "together", "api_key_env": "TOGETHER_API_KEY"}),
        ("a/b", {"custom_llm_provider": "groq"}, "groq/a/b", {"kind": "groq", "api_key_env": "GROQ_API_KEY"}),
        ("ollama_chat/qwen3:4b", {}, "ollama/qwen3:4b", {"kind": "ollama"}),
        (
            "openai/a/b",
            {"api_base": "https://openrouter.ai/api/v1/", "api_key": "${KEY}"},
            "openrouter/a/b",
            {"kind": "openrouter", "api_key_env": "KEY"},
        ),
        (
            "openai/a/b",
            {"api_base": "http://gpu:8000/v1/chat/completions", "api_key": "EMPTY"},
            "gpu/a/b",
            {"kind": COMPATIBLE, "base_url": "http://gpu:8000/v1"},
        ),
        (
            "hosted_vllm/a",
            {"api_base": "http://gpu/v1"},
            "hosted_vllm/a",
            {"kind": COMPATIBLE, "base_url": "http://gpu/v1"},
        ),
        (
            "fireworks_ai/kimi",
            {"api_key": env("KEY")},
            "fireworks_ai/accounts/fireworks/models/kimi",
            {"kind": COMPATIBLE, "base_url": "https://api.fireworks.ai/inference/v1", "api_key_env": "KEY"},
        ),
        (
            "gemini/gemini-embedding-001",
            {"api_key": env("KEY")},
            "gemini/gemini-embedding-001",
            {
                "kind": COMPATIBLE,
                "base_url": "https://generativelanguage.googleapis.com/v1beta/openai",
                "api_key_env": "KEY",
            },
        ),
        (
            "azure/x",
            {"api_base": f"{FOUNDRY}/openai/deployments/prod?api-version=2024-10-21", "base_model": "azure/gpt-5.4"},
            "azure/prod",
            {"kind": "azure", "base_url": FOUNDRY, "api_key_env": "AZURE_API_KEY", "deployments": {"prod": "gpt-5.4"}},
        ),
        (
            "azure/prod",
            {"api_base": FOUNDRY, "tenant_id": env("AZURE_TENANT_ID"), "client_id": "c", "client_secret": "s"},
            "azure/prod",
            {"kind": "azure", "base_url": FOUNDRY, "auth": "entra"},
        ),
        (
            "azure_ai/claude-x",
            {"api_base": f"{FOUNDRY}/anthropic/v1/messages"},
            "azure_ai/claude-x",
            {"kind": "anthropic", "base_url": f"{FOUNDRY}/anthropic", "api_key_env": "AZURE_AI_API_KEY"},
        ),
        (
            "azure_ai/Phi-4",
            {"api_base": f"{FOUNDRY}/models", "api_key": env("KEY")},
            "azure_ai/Phi-4",
            {"kind": "azure", "base_url": FOUNDRY, "api_key_env": "KEY"},
        ),
        (
            "bedrock/converse/us.amazon.nova-pro-v1:0",
            {"aws_region_name": "us-east-2", "aws_access_key_id": env("AWS_ACCESS_KEY_ID")},
            "bedrock/us.amazon.nova-pro-v1:0",
            {"kind": "bedrock", "region": "us-east-2"},
        ),
        (
            "anthropic.claude-x",
            {"model_id": ARN, "aws_access_key_id": env("ID"), "aws_secret_access_key": env("SECRET")},
            f"bedrock/{ARN}",
            {
                "kind": "bedrock",
                "region": "eu-west-1",
                "access_key_id_env": "ID",
                "secret_access_key_env": "SECRET",
                "deployments": {ARN: "anthropic.claude-x"},
            },
        ),
        (
            "bedrock/invoke/anthropic.claude-x",
            {"aws_region_name": env("AWS_REGION"), "aws_profile_name": "lab", "aws_role_name": "arn:aws:iam::1:role/r"},
            "bedrock/anthropic.claude-x",
            {"kind": "bedrock", "aws_profile": "lab", "role_arn": "arn:aws:iam::1:role/r"},
        ),
        ("gemini-x", {}, "vertex_ai/gemini-x", {"kind": "vertex"}),
        (
            "vertex_ai/claude-x@2025",
            {"vertex_project": "lab", "vertex_location": "us-east5", "vertex_credentials": "/keys/google.json"},
            "vertex_ai/claude-x@2025",
            {"kind": "vertex", "project": "lab", "region": "us-east5", "credentials_file": "/keys/google.json"},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_becomes_a_provider_and_a_target(imported, name, params, target, provider):
    result = imported([model("m", name, **params)])
    assert result.targets("m") == [target]
    assert result.file["providers"] == {target.partition("/")[0]: provider}


@pytest.mark.parametrize(
    ("name", "params", "reason"),
    [
        ("sagemaker/x", {}, "no provider for `sagemaker`"),
        ("llama3", {}, "names no provider"),
        ("auto_router/x", {}, "does not choose a model"),
        ("bedrock/amazon.titan-embed-text-v2:0", {}, "only chat models"),
        ("openai/whisper-1", {}, "routes serve chat and embedding models"),
        ("bedrock/agent/A/B", {}, "only a model's id or ARN"),
        ("vertex_ai/imagen-4", {}, "only Gemini's and Claude's"),
        ("azure/prod", {}, "no `api_base`"),
        ("gemini-x", {"vertex_project": "<YOUR PROJECT>"}, "expected a project's id"),
        ("openai/x", {"extra_headers": {"Host": "other"}}, "sets this header itself"),
        ("openai/x", {"api_base": env("PRIVATE_URL")}, "PRIVATE_URL has to go into the file"),
        ("openai/x", {"api_base": "gpu:8000"}, "must start with http"),
        ("gemini/x", {"api_base": "https://h/v1/publishers/google"}, "does not lead to"),
        ("openai/x", {"litellm_credential_name": "gone"}, "`gone` is not in `credential_list`"),
        ("openai/x", {"mock_response": "hello"}, "`mock_response`"),
        ("openai/*", {}, "that its `model_name` lacks"),
        ("openai/", {}, "no name after the provider"),
        (["openai/x"], {}, "`model` is not text"),
    ],
)
def test_a_model_that_cannot_be_served_is_left_out_with_its_reason(imported, name, params, reason):
    result = imported([model("odd", name, temperature=1, **params), GPT])
    refusal = {} if "whisper" in name else {"odd": {"targets": []}}
    assert result.file["routes"] == {"gpt": {"targets": ["openai/gpt-5.4"]}} | refusal
    assert list(result.file["providers"]) == ["openai"]
    assert "Imported 1 of 2 models" in result.notes and re.search(f"- odd: [^-]*{re.escape(reason)}", result.notes)
    assert "temperature" not in result.notes


def test_a_name_that_was_left_out_is_not_caught_by_a_pattern(imported):
    private = [model("private", "sagemaker/x"), model("lab/*", "sagemaker/*"), model("gpt", "sagemaker/x")]
    result = imported({
        "model_list": [*private, GPT, model("*", "openai/*")],
        "router_settings": {"model_group_alias": {"old": "private"}, "fallbacks": [{"gpt": ["private", "lab/x"]}]},
    })  # fmt: skip
    routes = {name: result.targets(name) for name in result.file["routes"]}
    assert routes == {"gpt": ["openai/gpt-5.4"], "private": [], "old": [], "lab/*": [], "*": ["openai/{1}"]}
    assert "private, old, lab/*: its route has no targets" in result.notes


def test_what_changes_meaning_is_reported(imported):
    result = imported({
        "model_list": [
            GPT, model("vectors", "hosted_vllm/bge", {"mode": "embedding"}, api_base="http://gpu/v1"),
            model("pro", "openai/responses/gpt-5.4-pro"), model("base", "text-completion-openai/x"),
            model("wrong", "openai/claude-haiku-4-5"),
        ],
        "litellm_settings": {"default_fallbacks": ["gpt"]},
    })  # fmt: skip
    assert result.targets("vectors") == ["hosted_vllm/bge"] and "fallback gpt (of vectors)" in result.notes
    assert re.search(r"\(of pro\): [^;]* /v1/responses;.*\(of base\): [^;]* /v1/completions;", result.notes)
    assert re.search(r"api_key \(of vectors\): [^.]* the API key that the caller sends", result.notes)
    assert "Fix this in the new file: route `wrong`" in result.notes


def test_every_setting_that_is_not_carried_over_is_named(imported):
    entry = model("gpt", "gpt-5.4", {"made_up_1": 1}, made_up_2=2, rpm="many", input_cost_per_token=1e-6)
    result = imported({
        "model_list": [entry | {"made_up_3": 3}],
        "credential_list": [{"credential_name": "spare", "credential_values": {"api_key": "x"}}],
        "router_settings": {"made_up_4": False, "content_policy_fallbacks": [{"gpt": ["b"]}], "fallbacks": ["b"]},
        "litellm_settings": {"made_up_5": [1], "cache": True, "cache_params": {"type": "s3", "made_up_6": 1}},
        "general_settings": {"made_up_7": {"a": 1}, "alerting": ["email"]},
        "made_up_8": "x",
    })  # fmt: skip
    left_out = result.notes.partition("Settings that were not carried over:")[2]
    others = ["rpm (of gpt): expected a number", "input_cost_per_token (of gpt)", "credential_list.spare"]
    others += ["content_policy_fallbacks", "router_settings.fallbacks: expected", "settings.cache:", "alerting.email"]
    assert [name for name in [*(f"made_up_{n}" for n in range(1, 9)), *others] if name not in left_out] == []


def test_deployments_of_one_name_are_ranked_by_order_and_weight(imported):
    def at(host, **params):
        return model("m", "hosted_vllm/x", api_base=f"http://{host}/v1", **params)

    result = imported([
        at("d", order=2), at("a", order=1, weight=0.75), at("b", order=1, weight=0.25), at("c", order=1), at("e"),
    ])  # fmt: skip
    a, b, c, d, e = (f"hosted_vllm-{host}/x" for host in "abcde")
    assert result.file["routes"]["m"] == {"targets": [[a, b], c, d, e], "weights": {a: 3, b: 1}}


def test_keys_that_serve_the_same_models_share_a_provider(imported):
    same = [model("m", "groq/x", api_key=env(key), rpm=30) for key in ("A", "B")]
    result = imported([*same, model("other", "groq/y", api_key=env("C"))])
    assert result.file["providers"] == {
        "groq": {"kind": "groq", "api_key_env": ["A", "B"], "limits": [{"models": ["x"], "rpm": 30}]},
        "groq-2": {"kind": "groq", "api_key_env": "C"},
    }
    assert (result.targets("m"), result.targets("other")) == (["groq/x"], ["groq-2/y"])


def test_limits_and_prices_are_kept_by_model_with_narrow_ones_first(imported):
    costs = {"input_cost_per_token": 3e-7, "output_cost_per_token": 1.1e-6, "cache_read_input_token_cost": 3e-8}
    result = imported([
        model("all/*", "groq/*", rpm=5),
        model("a", "groq/x", costs | {"max_input_tokens": 8192}, rpm=10, itpm=7),
        model("b", "groq/x", input_cost_per_token=0, output_cost_per_token=0) | {"rpm": 20},
    ])  # fmt: skip
    assert result.file["providers"]["groq"]["limits"] == [{"models": ["x"], "rpm": 20, "input_tpm": 7}, {"rpm": 5}]
    assert result.file["prices"] == {"groq/x": {"input": 0.3, "output": 1.1, "cache_read": 0.03, "max_input": 8192}}
    assert "differ in their limits" in result.notes and "differ in their prices" in result.notes


def test_fallbacks_are_tried_in_the_order_that_litellm_tries_them(imported):
    fallbacks = [{"a": ["b", "c", "gone"]}, {"b": ["d", "a"]}, {"any/special": ["any/other"]}]
    result = imported({
        "model_list": [*(model(name, f"groq/{name}") for name in "abcdez"), model("any/*", "groq/*")],
        "router_settings": {"fallbacks": fallbacks, "model_group_alias": {"old": "b", "older": {"model": "e"}}},
        "litellm_settings": {"default_fallbacks": ["z"], "context_window_fallbacks": [{"c": ["e"]}]},
    })  # fmt: skip
    routes = {name: " ".join(result.targets(name)).replace("groq/", "") for name in result.file["routes"]}
    assert routes == {
        "a": "a b d c",
        "b": "b d a c",
        "c": "c z e",
        "d": "d z",
        "e": "e z",
        "z": "z",
        "old": "b d a c",
        "older": "e z",
        "any/special": "special other",
        "any/*": "{1} z",
    }
    assert "gone: named in a fallback or alias" in result.notes


def test_wildcards_become_patterns_with_the_narrowest_first(imported):
    result = imported([
        model("anthropic/*", "anthropic/*"), model("team/*/v*", "groq/*-*"), model("anthropic/claude-3*", "groq/x"),
    ])  # fmt: skip
    assert [(name, route["targets"]) for name, route in result.file["routes"].items()] == [
        ("anthropic/claude-3*", ["groq/x"]),
        ("anthropic/*", ["anthropic/{1}"]),
        ("team/*/v*", ["groq/{1}-{2}"]),
        ("claude-*", ["anthropic/claude-{1}"]),
    ]


def test_the_wildcard_for_any_provider_covers_those_with_keys(imported, refused):
    assert list(imported([model("*", "*")], XAI_API_KEY="k").file["routes"]) == ["xai/*"]
    assert "set the API keys" in refused({"model_list": [model("*", "*")]})


def test_the_general_settings_carry_over(imported):
    router = {"num_retries": 2, "retry_after": 3, "timeout": 45, "stream_timeout": 9, "allowed_fails": 2}
    router |= {"cooldown_time": 30, "redis_host": "cache", "redis_port": 6380, "default_max_parallel_requests": 8}
    result = imported({
        "model_list": [GPT],
        "router_settings": router,
        "litellm_settings": {"num_retries": 9, "max_budget": 70, "budget_duration": "7d"},
        "general_settings": {"alerting": ["slack"], "master_key": env("MASTER"), "max_request_size_mb": 10},
    })  # fmt: skip
    assert result.file.pop("providers")["openai"]["limits"] == [{"models": ["gpt-5.4"], "concurrency": 8}]
    assert result.file == {
        "routes": {"gpt": {"targets": ["openai/gpt-5.4"]}},
        "profiles": {"standard": {"max_retries": 2, "backoff": "3s"}},
        "timeouts": {"reply": "45s", "first_content": "9s"},
        "breaker": {"failures": 3, "cooldown": "30s"},
        "budgets": [{"scope": "fleet", "period": "day", "usd": 10}],
        "alerts": {"webhook_env": "SLACK_WEBHOOK_URL"},
        "server": {"redis": "redis://cache:6380", "max_body": "10MB"},
    }
    for note in ("tidegate keys create", "became $10 for each day", "num_retries: `router_settings` overrides it"):
        assert note in result.notes


def test_values_come_from_credentials_anchors_and_variables(imported):
    source = """
        environment_variables: {HOST: gpu, KEY: os.environ/REAL_KEY}
        credential_list:
          - credential_name: lab
            credential_values: {api_base: "http://${HOST}:${PORT:-8000}/v1", api_key: os.environ/KEY}
        x-shared: &shared {litellm_credential_name: lab, model: openai/a}
        model_list:
          - {model_name: a, litellm_params: *shared}
          - {model_name: b, litellm_params: {<<: *shared, model: openai/b, api_base: os.environ/OTHER}}
          - {model_name: c, litellm_params: {model: gemini/c}}
          - {model_name: d, litellm_params: {model: vertex_ai/gemini-d}}
        litellm_settings: {vertex_project: lab, vertex_location: europe-west4}
    """
    result = imported(source, OTHER="http://spare/v1", HOST="overridden", GOOGLE_API_KEY="k")
    assert result.file["providers"] == {
        "gpu": {"kind": COMPATIBLE, "base_url": "http://gpu:8000/v1", "api_key_env": "REAL_KEY"},
        "spare": {"kind": COMPATIBLE, "base_url": "http://spare/v1", "api_key_env": "REAL_KEY"},
        "gemini": {"kind": "gemini", "api_key_env": "GOOGLE_API_KEY"},
        "vertex_ai": {"kind": "vertex", "project": "lab", "region": "europe-west4"},
    }
    assert result.targets("b") == ["spare/b"] and "OTHER: read during the import" in result.notes


def test_includes_are_merged_once_each(imported, refused, tmp_path):
    (tmp_path / "more").mkdir()
    second = {"include": ["third.yaml", "../config.yaml"], "model_list": [model("b", "groq/b")]}
    (tmp_path / "more/second.yaml").write_text(yaml.safe_dump(second))
    third = {"model_list": [model("c", "groq/c")], "router_settings": {"timeout": 7}}
    (tmp_path / "more/third.yaml").write_text(yaml.safe_dump(third))
    result = imported({"include": ["more/second.yaml"], "model_list": [GPT], "router_settings": {"num_retries": 1}})
    assert list(result.file["routes"]) == ["gpt", "b", "c"]
    assert result.file["timeouts"] == {"reply": "7s"} and "profiles" not in result.file
    assert "router_settings: given more than once" in result.notes
    assert re.search("`include`: cannot read .*gone.yaml", refused({"include": ["gone.yaml"]}))


def test_no_secret_is_printed(imported, refused):
    secret, random = "hunter2", "q7Zr81LmW0xA5vTn3KdY9cEb"
    headers = {"Helicone-Auth": f"Bearer {secret}", "X-Odd": random, "X-Title": "tides", "X-Org": env("ORG")}
    headers |= {"X-Pwd": f"{secret}-pwd", "Referer": f"https://u:{secret}@host/"}
    result = imported(
        {
            "environment_variables": {"DEFINED": secret},
            "model_list": [
                model("a", "groq/a", api_key=f"{secret}-a", extra_headers=headers, **{f"api_key:sk-{secret}": 1}),
                model("b", "groq/b", api_key=f"{secret}-b"),
                model("c", "groq/c", api_key=env(f"sk-{secret}")),
                model("d", "groq/d", api_key=f"${{KEY:-{secret}}}"),
                model("e", "groq/e", api_key=env("DEFINED")),
                model("f", "groq/f", api_base=f"https://user:{secret}@host/v1"),
                model("g", "groq/g", api_base=env("URL")),
                model("h", "groq/h", api_base=f"https://host/{random}/v1"),
                model("i", "bedrock/x", aws_access_key_id=f"{secret}-id", aws_secret_access_key=f"{secret}-key"),
                model("j", "gemini-x", vertex_credentials=json.dumps({"private_key": secret})),
                model("k", "gemini-x", vertex_credentials={"private_key": secret}),
                model("l", "azure/x", api_base=FOUNDRY, client_secret=secret),
            ],
            "router_settings": {"redis_host": "cache", "redis_password": secret},
            "general_settings": {"master_key": secret, "database_url": f"postgresql://u:{secret}@db"},
        },
        URL=f"https://host/v1?key={secret}",
    )
    assert secret not in result.text and random not in result.text
    assert result.file["providers"]["groq"] == {
        "kind": "groq",
        "api_key_env": "TIDEGATE_GROQ_API_KEY",
        "headers": {"x-title": "tides"},
        "headers_env": {"helicone-auth": "TIDEGATE_HELICONE_AUTH", "x-odd": "TIDEGATE_X_ODD", "x-org": "ORG"}
        | {"x-pwd": "TIDEGATE_X_PWD", "referer": "TIDEGATE_REFERER"},
    }
    assert re.search(r"api_key \(of b\): [^.]* put it in TIDEGATE_GROQ_API_KEY_2\.", result.notes)
    assert "put `redis://:PASSWORD@cache:6379` in TIDEGATE_REDIS_URL" in result.notes
    message = refused(f"model_list:\n  - api_key: {secret}\n   api_base: [{secret}\n")
    assert "line 3" in message and secret not in message


def test_text_from_the_file_stays_text(imported):
    name, key = 'a "b" \\ #c [é]', 'x\n[server]\nlisten = "0.0.0.0:1"\r\x1b[2J'
    result = imported({"model_list": [model(name, 'groq/"x"'), model("two\nlines", "groq/x")], key: 1})
    assert result.file["routes"] == {name: {"targets": ['groq/"x"']}} and "server" not in result.file
    assert "\x1b" not in result.text and r"two\nlines: its name has a control character" in result.notes


PLAIN = yaml.safe_dump({"model_list": [GPT], "router_settings": {"timeout": 5}})
CONFIG_MAP = {"kind": "ConfigMap", "data": {"config.yaml": PLAIN}}


@pytest.mark.parametrize(
    "source",
    [
        b"\xef\xbb\xbf" + PLAIN.replace("\n", "\r\n").encode(),
        f"---\n{PLAIN}...\n",
        json.dumps(yaml.safe_load(PLAIN), indent=1),
        yaml.safe_dump_all([{"kind": "Service"}, CONFIG_MAP]),
        {"replicaCount": 2, "proxy_config": yaml.safe_load(PLAIN)},
    ],
    ids=["BOM and CRLF", "markers", "JSON", "ConfigMap", "Helm values"],
)
def test_a_file_gives_the_same_result_however_it_is_saved_or_wrapped(imported, source):
    assert imported(source).file == imported(PLAIN).file


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "has no `model_list`"),
        ("services: {litellm: {image: x}}", "has no `model_list`"),
        ("model_list: []", "lists no models"),
        ("model_list: {a: b}", "`model_list` is not a list"),
        ("model_list: [7]", "entry 1: it has no `model_name`"),
        ("model_list:\n{{- range .Values.models }}\n- a: b\n{{- end }}", "helm template"),
        (yaml.safe_dump_all([CONFIG_MAP, CONFIG_MAP]), "several LiteLLM configurations"),
        (PLAIN.encode("utf-16"), "save it as UTF-8"),
        (b"#" * (5 << 20), "over 4 MB"),
        (ALIAS_BOMB, "too large"),
        ("[" * 10_000, "recursion limit"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 32 else "",
)
def test_a_file_that_cannot_be_imported_gets_a_reason(refused, source, message):
    assert message in refused(source)


def test_one_anchor_can_serve_a_thousand_models(imported):
    entries = "".join(f"- {{model_name: m{n}, litellm_params: {{<<: *key, model: groq/m{n}}}}}\n" for n in range(1000))
    result = imported(f"key: &key {{api_key: os.environ/KEY}}\nmodel_list:\n{entries}")
    assert len(result.file["routes"]) == 1000 and result.targets("m999") == ["groq/m999"]


def test_sdks_call_the_same_names_through_a_gateway_that_runs_the_imported_file(imported, serve_http, sim, start):
    calls = []

    def provider(request):
        body = json.loads(request.rfile.read(int(request.headers["content-length"])))
        del request.headers["content-length"]
        key = request.headers["api-key"] or request.headers["authorization"]
        calls.append((request.path, body["model"], key, request.headers["x-title"]))
        if request.path.startswith("/down"):
            return respond(request, {"error": {"message": "down"}}, 503)
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "At noon."}}
        usage = {"prompt_tokens": 1000, "completion_tokens": 100}
        vectors = [{"index": 0, "embedding": [0.5]}]
        respond(request, {"id": "c", "model": body["model"], "choices": [choice], "data": vectors, "usage": usage})

    mock = f"http://127.0.0.1:{serve_http(provider)}"
    azure = {"api_base": env("AZURE_URL"), "api_key": "literal-key", "api_version": "2024-10-21"}
    costs = {"input_cost_per_token": 2e-6, "output_cost_per_token": 1e-5}
    config = {
        "model_list": [
            model("team/smart", "hosted_vllm/big", api_base=f"{mock}/down/v1", api_key=env("GPU_KEY")),
            model("backup", "azure/prod", costs, extra_headers={"X-Title": "tides"}, **azure),
            model("vectors", "azure/embed", **azure),
            model("local/*", "openai/org/*", api_base=f"{mock}/v1", api_key=env("GPU_KEY")),
            model("sonnet", "anthropic/claude-haiku-4-5", api_base=sim.url),
        ],
        "router_settings": {"fallbacks": [{"team/smart": ["backup"]}], "num_retries": 0},
    }
    keys = {"GPU_KEY": "gpu-key", "TIDEGATE_AZURE_API_KEY": "azure-key", "ANTHROPIC_API_KEY": "claude-key"}
    result = imported(config, AZURE_URL=mock)
    assert {provider["base_url"].split(":")[1] for provider in result.file["providers"].values()} == {"//127.0.0.1"}
    gateway = start("serve", config=result.text, env=keys)

    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="old-master-key", max_retries=0)
    reply = client.chat.completions.with_raw_response.create(model="team/smart", messages=MESSAGES)
    assert reply.parse().choices[0].message.content == "At noon."
    assert float(reply.headers["x-tidegate-cost-usd"]) == pytest.approx(0.003)
    assert client.embeddings.create(model="vectors", input="tide").data[0].embedding == [0.5]
    claude = anthropic.Anthropic(base_url=gateway.url, api_key="old-master-key", max_retries=0)
    assert claude.messages.create(model="local/qwen:4b", messages=MESSAGES, max_tokens=9).content[0].text == "At noon."
    assert calls == [
        ("/down/v1/chat/completions", "big", "Bearer gpu-key", None),
        ("/openai/v1/chat/completions", "prod", "azure-key", "tides"),
        ("/openai/v1/embeddings", "embed", "azure-key", None),
        ("/v1/chat/completions", "org/qwen:4b", "Bearer gpu-key", None),
    ]
    chunks = list(client.chat.completions.create(model="sonnet", messages=MESSAGES, stream=True))
    assert chunks[0].model == "claude-haiku-4-5" and any(chunk.choices[0].delta.content for chunk in chunks[:-1])
