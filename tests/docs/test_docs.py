"""Runs the examples in the README and the manual. A new block fails until a test runs it or NOT_RUN excuses it."""

import json
import re
import shutil
import subprocess

import pytest
import tomllib
import trustme
from conftest import BINARY, ROOT
from helpers import MESSAGES, chat, respond, stats, until
from tasks.conftest import postgres  # noqa: F401
from tasks.temporal_server import Temporal

from .blocks import BLOCKS, find

NOT_RUN = {
    ("README.md", "cargo run"): "compiles; test_serve.py runs the demo",
    ("dashboard.md", "demo --dashboard"): "goes on until interrupted; tests/dashboard runs both",
    ("benchmarks.md", "bench/run gateways"): "a benchmark",
    ("benchmarks.md", "bench/run cache router"): "a benchmark",
    ("benchmarks.md", "bench/run cache llama"): "a benchmark",
    ("coding-agents.md", "tidegate run -- claude"): "interactive; tests/agents runs each agent in this way",
    ("libraries.md", "cargo add"): "needs the repository's public address",
    ("libraries.md", "use tidegate::"): "Rust",
    ("temporal.md", "tidegate_temporal::Temporal"): "Rust; the crate's doctest compiles the same line",
    ("benchmarks.md", "--test gateway fleets"): "runs other tests",
    ("benchmarks.md", "SEEDS="): "runs other tests",
    ("benchmarks.md", "--kills"): "runs other tests",
    ("benchmarks.md", "--test pairs"): "runs other tests",
    ("deploying.md", "docker build"): "needs a Docker engine",
    ("deploying.md", "kubectl apply"): "needs a cluster; test_deploy.py runs the manifests' settings",
}
RUN = []


def runs(page, words):
    """Selects the page's one code block that contains `words`. The test gets its text as the `block` fixture."""

    def mark(test):
        RUN.append((page, words))
        test.runs = (page, words)
        return test

    return mark


CONFIGURATIONS = [block for block in BLOCKS if block.language == "toml" and "~/.codex" not in block.text]


def test_every_block_is_run_or_excused():
    known = {find(*name) for name in [*RUN, *NOT_RUN]} | set(CONFIGURATIONS)
    # Blocks in these languages show data or output, not code.
    code = [block for block in BLOCKS if block.language not in ("", "text", "json", "mermaid")]
    assert not [str(block) for block in code if block not in known]


@pytest.mark.parametrize("example", CONFIGURATIONS, ids=str)
def test_every_configuration_in_the_docs_is_valid(example, tmp_path, monkeypatch):
    for variable in re.findall(r'"([A-Z][A-Z0-9_]+)"', example.text):
        scheme = "redis" if "REDIS" in variable else "http"
        monkeypatch.setenv(variable, f"{scheme}://127.0.0.1:9" if "URL" in variable else "sk-a-secret")
    text = example.text.replace('= "/', f'= "{tmp_path}/')
    certificate = trustme.CA().issue_cert("localhost")
    contents = {
        "api_key_file": b"sk-a-secret\n",
        "tls_cert": certificate.cert_chain_pems[0].bytes(),
        "tls_key": certificate.private_key_pem.bytes(),
    }
    for setting, name in re.findall(r'^(keys|api_key_file|tls_cert|tls_key) = "(.+?)"', text, re.M):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if setting == "keys":
            subprocess.run([BINARY, "keys", "create", "a", "--keys", tmp_path / name], check=True, capture_output=True)
        else:
            (tmp_path / name).write_bytes(contents[setting])
    (tmp_path / "example.toml").write_text(text)
    done = subprocess.run([BINARY, "check", "--config", tmp_path / "example.toml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def each_option(synopsis, values):
    """Expands a synopsis into commands: one with no options, and one for each option."""
    synopsis = " ".join(synopsis.split())
    option = r"\[(--[\w-]+) (\w+)\]"
    yield re.sub(option, "", synopsis)
    for found in re.finditer(option, synopsis):
        yield re.sub(option, "", synopsis.replace(found[0], f"{found[1]} {values.get(found[1], found[2])}"))


@pytest.fixture
def options(sim, redis, tmp_path):
    (tmp_path / "FILE").write_text("[timeouts]\nconnect = 5")
    return {"--upstream": sim.url, "--redis": redis().url, "--listen": "127.0.0.1:0", "--profile": "batch"}


@pytest.fixture
def agent(tmp_path):
    """Copies the example `agent.py` into the reader's folder."""
    shutil.copy(ROOT / "examples" / "agent.py", tmp_path)


def documents(output):
    """Yields each JSON value in concatenated output."""
    decoder = json.JSONDecoder()
    while output := output.strip():
        value, end = decoder.raw_decode(output)
        output = output[end:]
        yield value


# The command


@runs("README.md", "tidegate run -- python agent.py")
def test_the_readme_runs_an_agent_and_a_gateway(block, reader, agent, sim):
    reader.env["TIDEGATE_URL"] = f"http://{reader.gateway}"
    output = reader.sh(block)
    assert "verdict: ok" in output and "0 running, 0 waiting" in output and stats(sim)["served"] == 4


@runs("README.md", "examples/invoice.py")
def test_the_readmes_task_resumes_when_it_is_approved(block, reader):
    shutil.copytree(ROOT / "examples", reader.folder / "examples")
    program, approval = (line.split("#")[0] for line in block.replace("8790", "0").splitlines())
    script = f"{program} > said & until grep -qs waiting said; do sleep 0.05; done; {approval}; wait $!; cat said"
    assert reader.sh(script).endswith("receipt for order-17\n")


@runs("dashboard.md", "tidegate keys create")
def test_the_documented_admin_key_can_read_the_admin_api(block, reader):
    ask = 'curl -fH "Authorization: Bearer $(cat key)" http://127.0.0.1:8787/tidegate/v1/status'
    assert json.loads(reader.sh(block.replace("FILE", "FILE > key", 1) + ask))["you"] == {
        "name": "ada",
        "role": "admin",
        "team": None,
    }


@runs("clients.md", "tidegate run [")
def test_run_takes_each_of_its_options(block, reader, options, sim):
    call = json.dumps({"model": "sim", "messages": MESSAGES})
    (reader.folder / "call.sh").write_text(f"curl -f $OPENAI_BASE_URL/chat/completions -d '{call}'")
    commands = list(each_option(block.replace("COMMAND...", "sh call.sh"), options))
    for command in commands:
        assert json.loads(reader.sh(command))["choices"]
    assert stats(sim)["served"] == len(commands) > 1


@runs("litellm.md", "tidegate import litellm")
@runs("litellm.md", "model_list:")
def test_a_litellm_configuration_is_imported_as_shown(reader):
    (reader.folder / "config.yaml").write_text(find("litellm.md", "model_list:").text)
    # The example's providers are the real ones, so the gateway is pointed at the simulator.
    upstream = reader.env.pop("OPENAI_BASE_URL")
    commands = find("litellm.md", "tidegate import litellm").text.replace("serve", f"serve --upstream {upstream}")
    call = json.dumps({"model": "smart", "messages": MESSAGES})
    assert '"choices"' in reader.sh(f"{commands}curl -f http://127.0.0.1:8787/v1/chat/completions -d '{call}'")
    assert (reader.folder / "tidegate.toml").read_text().endswith(find("litellm.md", "[routes.smart]").text)


@runs("batches.md", "tidegate batch")
def test_batch_answers_the_example_request_with_each_of_its_options(block, reader, options, sim):
    (reader.folder / "in.jsonl").write_text(find("batches.md", "custom_id").text.splitlines()[0])
    commands = list(each_option(block, options))
    for command in commands:
        answer = json.loads(reader.sh(f"{command}\ncat out.jsonl; rm out.jsonl").splitlines()[-1])
        assert (answer["custom_id"], answer["response"]["status_code"]) == ("a", 200)
    assert stats(sim)["served"] == len(commands) > 1


@runs("simulator.md", "tidegate sim")
def test_an_agent_runs_against_the_simulator(block, reader, agent):
    output = reader.sh(block.replace("tidegate sim", "tidegate sim --latency 0.02").replace(" &\n", "\n"))
    assert "verdict: ok" in output and json.loads(output.splitlines()[-1])["served"] >= 4


@runs("resume.md", "tidegate run --resume")
def test_a_resumed_agent_pays_for_nothing_and_its_answers_are_removed(block, reader, agent, sim):
    output = reader.sh(block)
    assert output.count("verdict: ok") == 2 and stats(sim)["served"] == 4
    assert re.search(r"harbour +4 ", output) and "Removed `harbour`" in output


@runs("scheduling.md", "tidegate run")
def test_a_batch_runs_against_a_self_hosted_server(block, reader, agent, sim):
    output = reader.sh(block.replace("http://127.0.0.1:8000/v1", sim.url).replace("agents.py", "agent.py"))
    assert "verdict: ok" in output and stats(sim)["served"] == 4


@runs("sharing.md", "/tidegate/v1/fit")
def test_fit_says_whether_a_task_would_start(block, reader, start, sim):
    for tokens, fits in ((30_000, True), (10_000, False)):
        config = f"[providers.main]\nkind = 'openai'\n[[providers.main.limits]]\ntpd = {tokens}"
        reader.use(start("serve", "--upstream", sim.url, "--data-dir", reader.folder / str(tokens), config=config))
        assert json.loads(reader.sh(block))["fits"] is fits


@runs("guards.md", "curl")
def test_a_stopped_agent_is_listed_and_reset(block, reader, start, sim):
    reader.use(gateway := start("serve", "--upstream", sim.url, config="[guards]\nloop_calls = 3"))
    name = {"x-tidegate-agent": "research-7"}
    until(lambda: chat(gateway, name)[0] == 429)
    assert "research-7" in json.dumps(next(documents(reader.sh(block))))
    assert chat(gateway, name)[0] == 200


@runs("deploying.md", "tidegate keys create")
def test_the_keys_for_a_cluster_have_their_roles(block, reader, start, sim):
    research, operator = reader.sh(block).split()
    reader.use(gateway := start("serve", "--upstream", sim.url, "--keys", reader.folder / "keys.toml"))
    assert chat(gateway, {"authorization": f"Bearer {research}"})[0] == 200 and chat(gateway)[0] == 401
    assert "tidegate_" in reader.sh(f"curl -f -H 'authorization: Bearer {operator}' http://127.0.0.1:8787/metrics")


@runs("security.md", "tidegate keys revoke")
def test_keys_are_made_listed_and_revoked(block, reader, start, sim):
    crawler, dana, listing = reader.sh(block).split("\n", 2)
    assert "crawler" in listing and "dana" in listing and crawler not in listing
    gateway = start("serve", "--upstream", sim.url, "--keys", reader.folder / "keys.toml")
    assert [chat(gateway, {"authorization": f"Bearer {key}"})[0] for key in (crawler, dana)] == [401, 403]


@runs("teams.md", "tidegate keys rotate")
def test_a_key_moves_to_another_team_and_is_rotated(block, reader):
    assert re.search(r"update +crawler +rpm 600 -> none, team search -> ads\n.* rotate +crawler", reader.sh(block))


@runs("usage.md", "tidegate usage")
def test_usage_is_reported_from_the_default_data_directory(block, reader, gateway):
    assert chat(gateway)[0] == 200
    until(lambda: "MONTH" in reader.sh("tidegate usage"))
    assert "MONTH" in reader.sh(block) and "/sim,1," in (reader.folder / "usage.csv").read_text()


@runs("operations.md", "tidegate status")
def test_status_shows_who_has_called(block, reader, gateway):
    assert chat(gateway, {"x-tidegate-agent": "harbour"})[0] == 200
    reader.env["TIDEGATE_URL"] = gateway.url
    for_people, brace, rest = reader.sh(block).partition("{")
    assert "harbour" in for_people and "harbour" in json.dumps(json.loads(brace + rest))


@runs("limits.md", "tidegate reset")
def test_reset_names_the_pools(block, reader, gateway):
    assert chat(gateway)[0] == 200
    reader.env["TIDEGATE_URL"] = gateway.url
    assert reader.sh(block.replace("openai", "upstream")).count("Reset upstream/") == 2


@runs("operations.md", "tidegate completions")
def test_bash_loads_the_completions(block, reader):
    assert "tidegate" in reader.sh(block + "source tidegate.bash; complete -p tidegate")


# Clients


@runs("clients.md", "openai.AzureOpenAI")
def test_each_sdk_reaches_the_gateway(block, reader, gateway, sim):
    reader.use(gateway)
    calls = f"""
        for client in (gpt, azure):
            print(client.chat.completions.create(model="sim", messages={MESSAGES}).choices[0].message.content)
        print(claude.messages.create(model="sim", max_tokens=9, messages={MESSAGES}).content[0].text)
        print(gemini.models.generate_content(model="sim", contents="Hello").text)
    """
    output = reader.python("import anthropic, openai\nfrom google import genai", block, calls)
    assert re.fullmatch(r"(ok.*\n){4}", output) and stats(sim)["served"] == 4


@pytest.fixture
def named(start, sim, reader):
    """Starts a gateway with Tidegate keys and API keys. Returns a function that fetches its budgets."""
    key = reader.sh("tidegate keys create team --shared --keys keys.toml").strip()
    viewer = reader.sh("tidegate keys create viewer --role viewer --keys keys.toml").strip()
    reader.env |= dict.fromkeys(("TIDEGATE_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"), key)
    config = "".join(f"[providers.{kind}]\nkind = '{kind}'\napi_key_env = 'KEY'\n" for kind in ("openai", "anthropic"))
    config += "".join(
        f"[[budgets]]\nscope = '{scope}'\nperiod = 'day'\ntokens = 900000\n" for scope in ("agent", "task")
    )
    arguments = ("serve", "--upstream", sim.url, "--keys", reader.folder / "keys.toml")
    reader.use(start(*arguments, config=config, env={"KEY": "sk-test"}))
    return lambda: reader.sh(f"curl -f -H 'authorization: Bearer {viewer}' http://127.0.0.1:8787/tidegate/v1/budgets")


@runs("clients.md", "ChatAnthropic")
def test_langchain_calls_carry_the_agent_and_task_names(block, reader, named, sim):
    calls = """
        for model in (gpt, claude):
            print(model.invoke("Hello").text, any(chunk.usage_metadata for chunk in model.stream("Hi")))
    """
    assert re.fullmatch(r"(ok.* True\n){2}", reader.python(block, calls))
    assert "research" in named() and "report-7" in named()


@runs("clients.md", "ANTHROPIC_AUTH_TOKEN")
def test_claude_codes_documented_variables_name_its_calls(block, reader, named):
    """Claude Code is too large to install here, so curl sends the same request."""
    call = json.dumps({"model": "sim", "max_tokens": 9, "messages": MESSAGES})
    headers = '-H "authorization: Bearer $ANTHROPIC_AUTH_TOKEN" -H "$ANTHROPIC_CUSTOM_HEADERS"'
    claude = f"claude() {{ curl -f $ANTHROPIC_BASE_URL/v1/messages?beta=true {headers} -d '{call}'; }}\n"
    assert json.loads(reader.sh(claude + block))["content"] and "review" in named()


@runs("clients.md", "~/.codex")
def test_codexs_documented_settings_name_its_calls(block, reader, named):
    """Codex is not installed here, so curl sends the same request."""
    settings = tomllib.loads(block)
    provider = settings["model_providers"][settings["model_provider"]]
    headers = provider["http_headers"] | {name: f"${value}" for name, value in provider["env_http_headers"].items()}
    headers["authorization"] = f"Bearer ${provider['env_key']}"
    flags = " ".join(f'-H "{name}: {value}"' for name, value in headers.items())
    call = json.dumps({"model": "sim", "input": "Hello"})
    assert json.loads(reader.sh(f"TASK=fix-9; curl -f {provider['base_url']}/responses {flags} -d '{call}'"))["output"]
    assert "codex" in named() and "fix-9" in named()


@runs("coding-agents.md", "codex -c")
def test_each_coding_agents_documented_command_reaches_the_gateway(block, reader, named):
    """curl stands in for the agents, which tests/agents runs."""
    call = json.dumps({"model": "sim", "max_tokens": 9, "messages": MESSAGES})
    agents = f"""
    curl() {{ command curl -H "authorization: Bearer $TIDEGATE_KEY" "$@"; }}
    claude() {{ curl -f $ANTHROPIC_BASE_URL/v1/messages -d '{call}'; }}
    codex() {{ curl -f ${{2#openai_base_url=}}/responses -d '{{"model": "sim", "input": "Hello"}}'; }}
    gemini() {{
      curl -f $GOOGLE_GEMINI_BASE_URL/v1beta/models/sim:generateContent -H "$GEMINI_CLI_CUSTOM_HEADERS" \\
        -d '{{"contents": [{{"parts": [{{"text": "Hello"}}]}}]}}'
    }}
    """
    assert reader.sh(agents + block).count('"usage') == 3 and "fix-9" in named()


@runs("sharing.md", "x-tidegate-reserve")
def test_a_reservation_is_granted_in_full_or_refused(block, reader, start, sim):
    config = "[providers.main]\nkind = 'openai'\n[[providers.main.limits]]\nrpd = 8"
    reader.use(start("serve", "--upstream", sim.url, config=config))
    before = f"import openai\nclient, messages = openai.OpenAI(base_url='http://127.0.0.1:8787/v1'), {MESSAGES}"
    another = f"try: exec({block.replace('invoice-17', 'invoice-18')!r})\nexcept openai.RateLimitError: print('no')"
    assert reader.python(before, block, another) == "no\n" and stats(sim)["served"] == 1


# The Python package

LLM = f"llm, messages = tidegate.OpenAIBackend('gpt-5.4-mini'), {MESSAGES}"


@runs("python.md", "except BackendRateLimitError")
def test_the_streaming_example_prints_its_answer_or_its_error(block, reader, serve_http):
    assert reader.python(block).startswith("ok")
    port = serve_http(lambda request: respond(request, {"error": {"message": "No such model."}}, 404))
    reader.env["OPENAI_BASE_URL"] = f"http://127.0.0.1:{port}/v1"
    assert reader.python(block).startswith("404 ")


@runs("python.md", "@payments.tool")
def test_a_tool_is_retried_with_the_same_idempotency_key(block, reader, serve_http):
    keys = []

    def pay(request):
        keys.append(request.headers["idempotency-key"])
        respond(request, {"paid": True}, 200 if len(keys) > 1 else 503)

    before = f"import requests\nfrom tidegate import RetryPolicy\nURL = 'http://127.0.0.1:{serve_http(pay)}'"
    assert reader.python(before, block, "await summarise([])\nprint(charge({'id': 17}))") == "{'paid': True}\n"
    assert keys == ["charge-17"] * 2


@runs("python.md", "tidegate.scope(")
def test_a_scope_names_the_calls_in_it(block, reader):
    inside = "print(llm.complete_sync(messages).text, *tidegate.headers().values())"
    words = reader.python(LLM, block.replace("...", inside)).split()
    assert {"ok.", "billing", "invoice-17", "batch"} <= set(words)


@runs("python.md", "tidegate.gateway()")
def test_an_sdk_goes_through_the_gateway_in_the_process(block, reader):
    call = f"client.chat.completions.with_raw_response.create(model='sim', messages={MESSAGES})"
    assert reader.python("import openai", f"{block}    print({call}.headers['x-tidegate-attempts'])") == "1\n"


# Durable tasks

INVOICE = """
    order = {"cents": 12_000}

    @tidegate.step(effect="none")
    async def make_plan(step, order): return "pay in full"

    @tidegate.step(effect="idempotent")
    async def refund(step, order): print("refunded")
"""


@runs("tasks.md", "async def invoice")
def test_a_task_waits_for_its_answer_and_runs_once(block, reader):
    before = """
        async def approve():
            while True:
                await asyncio.sleep(0.1)
                command = await asyncio.create_subprocess_shell("tidegate inbox approve order-17 --data-dir state >&2")
                await command.wait()
    """
    block = block.replace("order): ...", "order): print('charged'); return 'receipt'")
    person = "person = asyncio.create_task(approve())"
    assert reader.python(INVOICE, before, person, block) == "charged\nreceipt\n"
    assert reader.python(INVOICE, block) == "receipt\n"


ORDERS = """
    @tidegate.step(effect="at_most_once")
    async def charge(step, number):
        if number == 18:
            raise ConnectionError("the line went dead")

    @tidegate.task
    async def invoice(ctx, number):
        return await ctx.step("pay", charge, number) or await ctx.ask("approve", number)

    async with tidegate.Tasks([invoice], data_dir="state") as tasks:
        for number in (17, 18):
            run = await tasks.start(invoice, number, id=f"order-{number}")
            print(await run.%s())
"""


@runs("inbox.md", "tidegate inbox approve")
def test_the_inbox_commands_answer_a_question_and_resolve_a_step_in_doubt(block, reader):
    assert reader.python(ORDERS % "wait") == "needs_person\n" * 2
    assert "in_doubt" in reader.sh(block).replace("in doubt", "in_doubt")
    assert reader.python(ORDERS % "result") == "True\n{'receipt': 88}\n"


@runs("inbox.md", "skip --all")
def test_many_runs_are_cancelled_together(block, reader):
    reader.python(ORDERS % "wait")
    assert "order-17 is now `cancelled`" in reader.sh(block)


@runs("tasks.md", "pydantic.BaseModel")
def test_a_tasks_input_is_parsed_into_its_pydantic_model(block, reader):
    after = """
        @tidegate.task
        async def job(ctx, order: Order):
            return str(order.price + 1)

        async with tidegate.Tasks([job, bill], data_dir="state") as tasks:
            print(await (await tasks.start(job, {"price": "0.10", "due": "2027-01-07T09:00:00"})).result())
    """
    assert reader.python("import datetime, decimal, uuid, pydantic", block, after) == "1.10\n"


BOOK_BERTH = "def book_berth(port: str): ..."


@runs("frameworks.md", "run_sync")
def test_a_durable_script_is_not_paid_for_twice(block, reader, sim):
    output, served = reader.python(BOOK_BERTH, block), stats(sim)["served"]
    assert output.startswith("ok.") and (reader.python(BOOK_BERTH, block), stats(sim)["served"]) == (output, served)


@runs("frameworks.md", "@tidegate.task")
def test_an_agent_runs_in_a_task(block, reader):
    start = find("frameworks.md", "run_sync").text.partition("result =")[0]
    after = """
        async with tidegate.Tasks([arrival]) as tasks:
            print(await (await tasks.start(arrival, "Dover")).wait())
    """
    assert reader.python(BOOK_BERTH, start, block, after) == "completed\n"


@runs("frameworks.md", "adapters.Adapter")
def test_another_framework_is_adapted(block, reader):
    before = """
        async def call_model(prompt):
            return {"tool": "book"}

        def call_tool(plan):
            print("booked")
            return "berth 4"

        async def approve():
            async with tidegate.Tasks() as tasks:
                while not (items := await tasks.inbox()):
                    await asyncio.sleep(0.05)
                await tasks.decide(items[0], "approve")

        person = asyncio.create_task(approve())
    """
    assert reader.python(before, block) + reader.python(before, block) == "booked\nberth 4\nberth 4\n"


@runs("inbox.md", "tidegate audit")
def test_the_audit_trail_is_exported_and_verified(block, reader):
    reader.python(ORDERS % "wait")
    reader.sh(block)
    trail = (reader.folder / "trail.jsonl").read_text()
    assert "order-17" in trail and all("hash" in line for line in documents(trail))


@runs("batches.md", "tasks.map")
def test_a_map_lists_what_failed_and_repeats_nothing(block, reader, sim):
    before = """
        ask, documents = llm.step("ask"), ["tides", "", "winds"]

        @tidegate.task
        async def summarise(ctx, text):
            if not text:
                raise ValueError("empty")
            return (await ctx.step("ask", ask, [{"role": "user", "content": text}]))["text"]

        tasks = await tidegate.Tasks([summarise], data_dir="state").__aenter__()
    """
    output = reader.python(LLM, before, block, "await tasks.__aexit__(None, None, None)")
    assert re.match(r"1 failed .*empty", output) and "tides ok" in output and "winds ok" in output
    assert stats(sim)["served"] == 2


@pytest.fixture
def temporal(tmp_path):
    server = Temporal(tmp_path)
    yield server
    server.stop()


@runs("events.md", "step.emit")
def test_a_run_emits_tokens_takes_an_event_and_is_scheduled(block, reader):
    after = """
        async with tidegate.Tasks(data_dir="state") as tasks:
            print(await tasks.run("quote-17").result(), (await tasks.schedules())[0].zone)
    """
    assert re.fullmatch(r"1 ok.*\n(\d+ .*\n)*{'cents': 1200} Europe/Paris\n", reader.python(LLM, block, after))


@runs("events.md", "tidegate.Client(")
def test_a_blocking_client_starts_a_task_by_name(block, reader):
    before = """
        import threading

        @tidegate.task
        async def quote(ctx, goods):
            return await ctx.event("paid")

        async def work():
            async with tidegate.Tasks([quote], data_dir="state") as tasks:
                await tasks.serve()

        threading.Thread(target=asyncio.run, args=(work(),), daemon=True).start()
    """
    assert reader.python(before, block) == "{'cents': 800}\n"


@runs("postgres.md", "postgres=")
def test_a_run_is_stored_in_postgres(block, reader, postgres):  # noqa: F811
    before, url = "order = 'rope'\n@tidegate.task\nasync def invoice(ctx, order): return order", postgres.new_database()
    assert reader.python(before, block.replace("postgresql://app@db.internal/shop", url)) == "rope\n"
    assert postgres.psql(url, "SELECT id, state FROM tidegate.runs").stdout == "order-17|completed\n"


@runs("temporal.md", "tasks.serve()")
def test_a_worker_serves_a_run_on_temporal(block, reader, redis, temporal):
    store = redis()
    block = block.replace("redis://redis.internal", store.url).replace("temporal.internal:7233", temporal.address)
    before = """
        import os
        ask = tidegate.OpenAIBackend("gpt-5.4-mini").step("ask")

        @tidegate.task
        async def invoice(ctx, text):
            return (await ctx.step("ask", ask, [{"role": "user", "content": text}]))["text"]

        async def client():
            while "tasks" not in globals():
                await asyncio.sleep(0.02)
            print(await (await tasks.start(invoice, "rope", id="order-17")).result(), flush=True)
            tidegate.close()
            os._exit(0)

        started = asyncio.create_task(client())
    """
    assert reader.python(before, block.replace('"agents"', '"default"')).startswith("ok")
    assert "tidegate" in store.ask("keys", "*")


@runs("temporal.md", "@activity.defn")
def test_a_temporal_activity_returns_an_answer_or_a_non_retryable_error(block, reader):
    after = """
        from temporalio.exceptions import ApplicationError
        from temporalio.testing import ActivityEnvironment

        print(await ActivityEnvironment().run(summarise, "tides"))
        llm = tidegate.OpenAIBackend("gpt-5.4-mini", headers={"x-sim-fault": "bad-key"})
        try:
            await ActivityEnvironment().run(summarise, "tides")
        except ApplicationError as error:
            print(error.type, error.non_retryable)
    """
    assert re.fullmatch(r"ok.*\nauth True\n", reader.python(LLM, block, after))
