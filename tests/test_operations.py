"""Running a gateway for a team: keys, TLS, signals, logs, metrics and traces, as processes."""

import json
import os
import signal
import ssl
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import trustme
from conftest import BINARY
from google import genai
from helpers import MESSAGES, chat, free_port, get, respond, stats, until
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

HOSTILE = 'a\t"b" \u009b2J <i>'


def tidegate(*arguments, **env):
    return subprocess.run([BINARY, *arguments], capture_output=True, text=True, timeout=60, env=os.environ | env)


def new_key(name, *flags):
    done = tidegate("keys", "create", name, *flags)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def limited(sim, limits):
    return f"[providers.main]\nkind = 'openai'\nbase_url = '{sim.url}'\n[[providers.main.limits]]\n{limits}\n"


def test_keys_are_created_listed_used_by_the_sdks_and_revoked(start, sim, tmp_path):
    assert tidegate("keys", "list", "--json").stdout == "[]\n"
    with ThreadPoolExecutor(8) as pool:
        key, *others = pool.map(lambda number: new_key(f"agent-{number}", "--tokens", "90000"), range(8))
    listed = json.loads(tidegate("keys", "list", "--json").stdout)
    assert len(listed) == 8 and listed[0]["period"] == "day" and "90000 tokens / day" in tidegate("keys", "list").stdout

    gateway = start("serve", "--upstream", sim.url, "--log-calls")
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key)
    assert client.chat.completions.create(model="sim", messages=MESSAGES).choices
    claude = anthropic.Anthropic(base_url=gateway.url, api_key=key)
    assert claude.messages.create(model="sim", messages=MESSAGES, max_tokens=50).content
    gemini = genai.Client(api_key=key, http_options={"base_url": gateway.url})
    assert gemini.models.generate_content(model="sim", contents="When?").text

    assert tidegate("keys", "revoke", "agent-0").returncode == 0
    time.sleep(1.1)
    with pytest.raises(openai.AuthenticationError, match="revoked"):
        client.chat.completions.create(model="sim", messages=MESSAGES)
    assert chat(gateway, bearer(others[0]))[0] == 200
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["create", "taken"], "already"),
        (["create", "two\nlines"], "a key's name"),
        (["create", "free", "--usd", "0"], "above zero"),
        (["create", "endless", "--usd", "inf"], "above zero"),
        (["create", "boss", "--role", "root"], "admin"),
        (["create", "reader", "--role", "viewer", "--usd", "5"], "only an agent's key"),
        (["revoke", "absent"], "no key of this name"),
    ],
)
def test_an_invalid_keys_command_leaves_the_key_file_unchanged(arguments, words, tmp_path):
    file = tmp_path / "keys.toml"
    new_key("taken", "--keys", file)
    before, done = file.read_text(), tidegate("keys", *arguments, "--keys", file)
    assert done.returncode != 0 and words in done.stderr and file.read_text() == before


def test_only_serve_with_keys_may_listen_beyond_loopback(tmp_path):
    everywhere = ("--listen", "0.0.0.0:0")
    assert "not a loopback address" in tidegate("check", *everywhere).stderr
    assert "cannot read" in tidegate("serve", "--keys", tmp_path / "mistyped.toml").stderr
    assert not list(tmp_path.rglob("keys.toml"))
    new_key("first")
    assert (tmp_path / "home/tidegate").stat().st_mode & 0o777 == 0o700
    assert "keys.toml" in tidegate("check", *everywhere).stdout
    assert "not a loopback address" in tidegate("run", *everywhere, "--", "true").stderr


def test_tls_is_served_and_its_certificate_can_be_replaced(start, sim, tmp_path):
    def issue():
        authority, context = trustme.CA(), ssl.create_default_context()
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(tmp_path / "chain.pem")
        issued.private_key_pem.write_to_path(tmp_path / "private.pem")
        authority.cert_pem.write_to_path(tmp_path / "roots.pem")
        authority.configure_trust(context)
        return context

    def health(context):
        return json.load(urllib.request.urlopen(f"{gateway.url}/healthz", context=context, timeout=5))["status"]

    first = issue()
    gateway = start("serve", "--upstream", sim.url, config="[server]\ntls_cert = 'chain.pem'\ntls_key = 'private.pem'")
    assert gateway.url.startswith("https://") and health(first) == "ok"
    second = issue()
    time.sleep(1.1)
    assert health(second) == "ok"
    (tmp_path / "private.pem").write_text("half a file")
    time.sleep(1.1)
    assert tidegate("status", "--url", gateway.url, SSL_CERT_FILE=str(tmp_path / "roots.pem")).returncode == 0
    gateway.wait_for("stays in force.*tls_key")


def test_sighup_applies_new_limits_to_a_waiting_call_and_ignores_an_invalid_file(start, sim, tmp_path):
    gateway = start("serve", config=limited(sim, "rpm = 1\nrpd = 2"))
    config = gateway.log.with_suffix(".toml")
    assert chat(gateway)[0] == 200
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(chat, gateway)
        until(lambda: get(gateway, "/tidegate/v1/status")["waiting"] == 1)
        config.write_text(limited(sim, "rmp = 600"))
        gateway.process.send_signal(signal.SIGHUP)
        gateway.wait_for("stays in force.*unknown field `rmp`")
        assert not waiter.done()
        config.write_text(limited(sim, "rpm = 600\nrpd = 2"))
        gateway.process.send_signal(signal.SIGHUP)
        assert waiter.result(5)[0] == 200
    assert chat(gateway)[1]["x-tidegate-error"] == "quota_exhausted"


def test_sigterm_finishes_a_stream_and_tells_a_queued_call_to_retry(start):
    sim = start("sim", "--latency", "3")
    gateway = start("serve", config=limited(sim, "concurrency = 1"))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(chat, gateway, stream=True)
        until(lambda: stats(sim)["requests"])
        queued = pool.submit(chat, gateway)
        until(lambda: get(gateway, "/tidegate/v1/status")["waiting"] == 1)
        gateway.process.terminate()
        status, headers, _ = queued.result()
        assert (status, headers["retry-after"], headers["x-should-retry"]) == (503, "1", None)
        assert running.result()[2].endswith("data: [DONE]\n\n")
    assert gateway.process.wait(10) == 0 and stats(sim)["requests"] == 1


def test_status_names_the_binding_limit_and_escapes_caller_supplied_text(start, sim):
    admin, agent = new_key("root", "--role", "admin"), new_key("crawler", "--usd", "5")
    gateway = start("serve", "--log-calls", config=limited(sim, "rpm = 500\ntpm = 100"))
    headers = bearer(agent) | {"x-tidegate-agent": HOSTILE.encode()}
    assert chat(gateway, headers, model="gpt-4o", max_tokens=60)[0] == 200
    assert "TIDEGATE_KEY" in tidegate("status", "--url", gateway.url).stderr
    text = tidegate("status", TIDEGATE_URL=gateway.url, TIDEGATE_KEY=admin).stdout
    [binding] = [line for line in text.splitlines() if line.startswith("  >")]
    assert "100 tokens/minute (configuration)" in binding and "key crawler" in text and "$5.00" in text
    gateway.wait_for("outcome")
    assert not {"\t", "\u009b"} & set(text + gateway.log.read_text())
    data = json.loads(tidegate("status", "--json", "--url", gateway.url, TIDEGATE_KEY=admin).stdout)
    assert (data["agents"][0]["name"], data["inbox"], data["totals"]["calls"]) == (HOSTILE, [], 1)
    assert "is `tidegate serve` running?" in tidegate("status", "--url", f"http://127.0.0.1:{free_port()}").stderr


def test_logs_and_metrics_parse_and_prompts_are_kept_only_if_asked_for(start, sim):
    for flags in ([], ["--record-prompts"]):
        gateway = start("serve", "--log-format", "json", "--log-calls", *flags, config=limited(sim, "tpm = 90000"))
        chat(gateway, {"x-tidegate-agent": HOSTILE.encode()}, model='gpt"4\\')
        gateway.wait_for("outcome")
        [call] = [line for line in map(json.loads, gateway.log.read_text().splitlines()) if line["message"] == "call"]
        assert (call["agent"], call["outcome"]) == (HOSTILE, "answered")
        assert ("high water" in (get(gateway, f"/tidegate/v1/calls/{call['id']}")["prompt"] or "")) == bool(flags)
        assert "high water" not in gateway.log.read_text()
    families = text_string_to_metric_families(urllib.request.urlopen(gateway.url + "/metrics").read().decode())
    samples = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert samples["tidegate_tokens_total", 'main/gpt"4\\', "output"] == call["output_tokens"]
    assert samples["tidegate_limit", "main/*", "tokens", "minute", "configuration"] == 90000


def test_a_trace_goes_from_the_caller_through_the_gateway_to_the_provider(start, serve_http):
    trace, parent, spans, seen = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7", [], []

    def collect(request):
        assert (request.path, request.headers["x-team"]) == ("/v1/traces", "harbour")
        export = ExportTraceServiceRequest.FromString(request.rfile.read(int(request.headers["content-length"])))
        spans.extend(span for group in export.resource_spans for scope in group.scope_spans for span in scope.spans)
        request.send_response(200)
        request.end_headers()

    def provide(request):
        seen.append(request.headers["traceparent"])
        usage = {"prompt_tokens": 12, "completion_tokens": 3}
        respond(request, {"choices": [{}], "usage": usage}, 200 if len(seen) > 1 else 500)

    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{serve_http(collect)}",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-team=harbour",
    }
    gateway = start("serve", "--upstream", f"http://127.0.0.1:{serve_http(provide)}", env=env)
    assert chat(gateway, {"traceparent": f"00-{trace}-{parent}-01"}, max_tokens=9)[0] == 200
    assert chat(gateway, {"traceparent": f"00-{trace}-{parent}-00"})[0] == 200
    gateway.process.terminate()
    gateway.process.wait(10)
    [span] = spans
    assert (span.name, span.kind) == ("chat sim", span.SPAN_KIND_CLIENT)
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (trace, parent)
    assert seen[:2] == [f"00-{trace}-{span.span_id.hex()}-01"] * 2
    values = {pair.key: pair.value.string_value or pair.value.int_value for pair in span.attributes}
    # The failed attempt reported its usage too.
    expected = {"provider.name": "openai", "usage.input_tokens": 24, "usage.output_tokens": 6, "request.max_tokens": 9}
    assert {name: values[f"gen_ai.{name}"] for name in expected} == expected and "high water" not in str(span)
    assert [event.name.removeprefix("tidegate.") for event in span.events] == ["sent", "failed", "backoff", "sent"]


def test_no_secret_shows_when_connections_fail(start, redis, tmp_path):
    secrets = ["sk-from-a-file", "a-store-password", "a-webhook-path", "a-key-in-a-query"]
    store, nobody = redis(f"requirepass {secrets[1]}"), f"127.0.0.1:{free_port()}"
    (tmp_path.parent / f"{tmp_path.name}.key").write_text(secrets[0])
    config = f"""
        server.redis_env = 'STORE'
        alerts.webhook_env = 'HOOK'
        breaker.failures = 1
        providers.main = {{kind = 'openai', base_url = 'http://{nobody}', api_key_file = '../{tmp_path.name}.key'}}
        providers.google = {{kind = 'gemini', base_url = 'http://{nobody}'}}
        profiles.standard.max_retries = 0
    """
    env = {"STORE": f"redis://:{secrets[1]}@127.0.0.1:{store.port}", "HOOK": f"http://{nobody}/{secrets[2]}"}
    gateway = start("serve", "--log-calls", config=config, env=env | {"RUST_LOG": "trace"})
    shown = [chat(gateway)[2]]
    with pytest.raises(urllib.error.HTTPError) as failure:
        urllib.request.urlopen(f"{gateway.url}/v1beta/models/m:generateContent?key={secrets[3]}", b"{}")
    store.kill()
    gateway.wait_for("(?s)(?=.*webhook did not take)(?=.*store_down)")
    shown += [failure.value.read().decode(), gateway.log.read_text()]
    for path in ("/metrics", "/tidegate/v1/status", "/tidegate/v1/calls", "/tidegate/v1/agents"):
        shown.append(urllib.request.urlopen(gateway.url + path).read().decode())
    shown.append(tidegate("check", "--config", gateway.log.with_suffix(".toml"), **env).stdout)
    assert "could not connect" in shown[0] and "store " in shown[-1]
    assert not [secret for secret in secrets if secret in "".join(shown)]


def test_bash_completions_complete_a_subcommand():
    script = tidegate("completions", "bash").stdout
    ask = "COMP_WORDS=(tidegate keys rev); COMP_CWORD=2; _tidegate tidegate rev keys; echo $COMPREPLY"
    assert subprocess.run(["bash"], input=f"{script}\n{ask}", capture_output=True, text=True).stdout == "revoke\n"
