"""Configuration files with varied formatting, encodings and common mistakes."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import BINARY
from helpers import chat, respond, stats

CLEAN = """\
# The café's fleet
[providers.main]
kind = "openai"
base_url = "http://127.0.0.1:9/v1"

[[providers.main.limits]]
rpm = 500
tpm = 200_000

[profiles.nightly]
queue = "batch"
max_wait = "30s"
"""


def provider(url="http://127.0.0.1:9", more=""):
    return f"[providers.main]\nkind = 'openai'\nbase_url = '{url}'\n{more}\n"


def limited(limit, url="http://127.0.0.1:9"):
    return provider(url, f"[[providers.main.limits]]\n{limit}")


def edited(old, new):
    assert old in CLEAN
    return CLEAN.replace(old, new)


@pytest.fixture
def load(tmp_path):
    def load(content, *command):
        (tmp_path / "tidegate.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        arguments = [BINARY, *(command or ["check"]), "--config", "tidegate.toml"]
        return subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=20)

    return load


def cases(names, table):
    return pytest.mark.parametrize(names, table.values(), ids=table.keys())


def assert_refused(done, line, words):
    assert done.returncode == 1 and not done.stdout, done.stdout
    assert f"tidegate.toml:{line}:" in done.stderr and words in done.stderr, done.stderr


def test_check_prints_configured_values_and_defaults(load):
    printed = " ".join(load(CLEAN).stdout.split())
    for value in (
        "500 requests a minute (configured)",
        "200000 tokens a minute (configured)",
        "profile nightly queue batch, for at most 30s retries 7,",
        "max_body 64 MB",
    ):
        assert value in printed


@cases(
    "content",
    {
        "BOM": CLEAN.encode("utf-8-sig"),
        "CRLF": edited("\n", "\r\n"),
        "BOM and CRLF": edited("\n", "\r\n").encode("utf-8-sig"),
        "tabs": edited(" = ", "\t=\t").replace("\n", "\t\n\t"),
        "no final newline": CLEAN.rstrip(),
        "single quotes": edited('"', "'"),
        "duration as a number": edited('"30s"', "30"),
        "duration as a quoted number": edited('"30s"', '"30"'),
        "duration in words": edited('"30s"', '"30 seconds"'),
        "duration in minutes": edited('"30s"', '"0.5m"'),
        "quoted count": edited("500", '"500"'),
        "quoted count with underscores": edited("200_000", '"200_000"'),
        "trailing slash": edited('/v1"', '/v1/"'),
        "space after a URL": edited('/v1"', '/v1 "'),
    },
)
def test_formatting_variants_give_the_same_settings(load, content):
    done = load(content)
    assert done.returncode == 0, done.stderr
    assert done.stdout == load(CLEAN).stdout


@cases(
    ("content", "words"),
    {
        "UTF-16 from PowerShell": (("\ufeff" + edited("\n", "\r\n")).encode("utf-16-le"), "UTF-16"),
        "UTF-16, big end first": (("\ufeff" + CLEAN).encode("utf-16-be"), "UTF-16"),
        "Latin-1 comment": (CLEAN.encode("latin-1"), "UTF-8"),
    },
)
def test_a_non_utf8_file_is_read_or_refused_with_its_encoding(load, content, words):
    done = load(content)
    if done.returncode == 0:
        assert done.stdout == load(CLEAN).stdout
    else:
        assert_refused(done, 1, words)
        assert "save" in done.stderr


@cases(
    ("content", "line", "words"),
    {
        "duration without quotes": (edited('"30s"', "30s"), 12, "quote"),
        "duration in no unit": (edited('"30s"', '"half a minute"'), 12, 'such as 30, "30s"'),
        "curly double quotes": (edited('"openai"', "“openai”"), 3, "curly quotes"),
        "curly single quotes": (edited('"30s"', "‘30s’"), 12, "curly quotes"),
        "no-break space": (edited("rpm =", "rpm\u00a0="), 7, "no-break space"),
        "comma in a number": (edited("200_000", "200,000"), 8, "200_000"),
        "single brackets": (edited("[[providers.main.limits]]", "[providers.main.limits]"), 6, "double brackets"),
        "capitals": (edited('"openai"', '"OpenAI"'), 3, "expected one of `openai`"),
        "URL without a scheme": (edited("http://", ""), 4, "must start with http://"),
        "URL of an operation": (edited("/v1", "/v1/chat/completions"), 4, "leave out the `/chat/completions`"),
    },
)
def test_a_syntax_or_value_mistake_is_refused_with_its_cause(load, content, line, words):
    assert_refused(load(content), line, words)


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/"])
def test_a_call_arrives_at_the_same_path_however_the_url_ends(start, serve_http, ending):
    paths = []

    def answer(request):
        paths.append(request.path)
        respond(request, {"choices": [{"message": {"role": "assistant", "content": "Noon."}, "finish_reason": "stop"}]})

    gateway = start("serve", config=provider(f"http://127.0.0.1:{serve_http(answer)}{ending}"))
    assert chat(gateway)[0] == 200 and paths == ["/v1/chat/completions"]


@pytest.mark.parametrize("command", [["check"], ["serve", "--listen", "127.0.0.1:0"]], ids=["check", "serve"])
@cases(
    ("content", "line", "words"),
    {
        "misspelt key": (limited("rmp = 5"), 5, "unknown field `rmp`"),
        "misspelt table": (provider(more="[profile.nightly]"), 4, "unknown field `profile`"),
        "unset variable": (provider(more="api_key_env = 'TIDEGATE_UNSET'"), 4, "TIDEGATE_UNSET is not set"),
        "provider named twice": (provider(more=provider()), 4, "is given twice"),
        "route named twice": (provider(more="[routes.a]\ntargets = ['main/x']\n" * 2), 6, "is given twice"),
        "routes in a circle": (
            provider(more="[routes.a]\ntargets = ['main/x', 'b']\n[routes.b]\ntargets = ['a']"),
            5,
            "never a route",
        ),
        "limit that nothing reaches": (limited("rpm = 5\n[[providers.main.limits]]\ntpm = 9"), 6, "already covers"),
    },
)
def test_a_mistake_stops_check_and_serve_with_its_line_number(load, command, content, line, words):
    assert_refused(load(content, *command), line, words)


LIMITS = ["rpm", "tpm", "input_tpm", "output_tpm", "rpd", "tpd", "input_tpd", "output_tpd", "concurrency"]
BUDGET = "[[budgets]]\nscope = 'fleet'\nperiod = 'day'\n"


@cases(
    "content",
    {name: limited(f"{name} = 0") for name in LIMITS}
    | {name: f"{BUDGET}{name} = 0" for name in ("usd", "tokens")}
    | {"max_body": "[server]\nmax_body = 0", "timeout": "[timeouts]\nreply = 0"},
)
def test_a_limit_of_zero_is_refused(load, content):
    assert_refused(load(content), len(content.strip().splitlines()), "above zero")


@pytest.mark.parametrize("limit", ["rpm = 1", "rpd = 1", "tpm = 300", "tpd = 300", "input_tpm = 300"])
def test_a_configured_limit_is_enforced_and_max_wait_zero_never_queues(start, sim, limit):
    gateway = start("serve", config=limited(limit, sim.url) + "[profiles.standard]\nmax_wait = 0")
    two_hundred_tokens = [{"role": "user", "content": "tide " * 170}]
    assert [chat(gateway, messages=two_hundred_tokens, max_tokens=8)[0] for _ in range(2)] == [200, 429]
    assert stats(sim)["requests"] == 1


def test_a_configured_concurrency_limit_is_enforced(start):
    sim = start("sim", "--latency", "0.3")
    gateway = start("serve", config=limited("concurrency = 1", sim.url))
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(chat, [gateway] * 3))
    assert [status for status, _, _ in replies] == [200] * 3
    assert max(int(headers["x-tidegate-queued-ms"]) for _, headers, _ in replies) > 300
