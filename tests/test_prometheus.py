"""The Grafana dashboard and the alert rules, on a real Prometheus that scrapes a gateway."""

import json
import math
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.error import URLError
from urllib.parse import urlencode, urlsplit

import pytest
import yaml
from conftest import ROOT
from helpers import chat, fault, free_port, get, until

RULES_FILE = ROOT / "deploy" / "prometheus-rules.yaml"
RULES = {rule["alert"]: rule["expr"] for rule in yaml.safe_load(RULES_FILE.read_text())["groups"][0]["rules"]}
PANELS = json.loads((ROOT / "deploy" / "grafana-dashboard.json").read_text())["panels"]
CONFIG = """
[providers.main]
kind = "openai"
base_url = "{good}"
limits = [{{ models = ["daily"], rpd = 1 }}, {{ models = ["slow"], rpm = 1 }}]

[providers.broken]
kind = "openai"
base_url = "{bad}"

[routes.smart]
targets = ["broken/sim", "main/sim"]

[[budgets]]
scope = "agent"
names = ["poor"]
period = "day"
tokens = 10

[guards]
loop_calls = 3
"""


@pytest.fixture
def scrape(tmp_path):
    """Starts Prometheus with the rules loaded, and returns a function that runs a query."""
    processes = []

    def scrape(gateway):
        server = SimpleNamespace(url=f"http://127.0.0.1:{free_port()}")
        job = {"job_name": "tidegate", "static_configs": [{"targets": [urlsplit(gateway.url).netloc]}]}
        config = {"global": {"scrape_interval": "250ms"}, "rule_files": [str(RULES_FILE)], "scrape_configs": [job]}
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        program = shutil.which("prometheus") or ROOT / "target" / "prometheus" / "bin" / "prometheus"
        command = [program, f"--web.listen-address={urlsplit(server.url).netloc}", "--log.level=error"]
        processes.append(subprocess.Popen(command, cwd=tmp_path))

        def query(expression):
            return get(server, f"/api/v1/query?{urlencode({'query': expression})}")["data"]["result"]

        def has_scraped():
            assert processes[-1].poll() is None, "Prometheus refused its configuration or the rules"
            try:
                return query("tidegate_store_up")
            except URLError:
                return False

        until(has_scraped, 60)
        return query

    yield scrape
    for process in processes:
        process.kill()
        process.wait()


def test_every_panel_has_data_and_every_alert_fires_only_for_its_cause(start, sim, redis, scrape):
    bad, store = start("sim", "--fault-rate", "1", "--faults", "overloaded"), redis()
    gateway = start("serve", "--redis", store.url, config=CONFIG.format(good=sim.url, bad=bad.url))
    numbers = iter(range(10_000))

    def call(model, agent=None, text=None, **headers):
        messages = [{"role": "user", "content": text or f"Question {next(numbers)}"}]
        named = {"x-tidegate-agent": agent or f"agent-{next(numbers)}"}
        return chat(gateway, named | headers, model=model, messages=messages, max_tokens=8 if text is None else 1)[0]

    def firing():
        return {name for name, expression in RULES.items() if query(expression)}

    def cause_trouble():
        for model, agent, text in [("smart", None, None), ("main/sim", "poor", None), ("main/sim", "stuck", "Again")]:
            call(model, agent, text)
        call("main/sim", **fault("context"))

    query = scrape(gateway)
    assert call("main/sim") == 200 and firing() == set()
    assert call("main/daily") == call("main/slow") == 200
    with ThreadPoolExecutor(1) as waiter:
        try:
            waiter.submit(call, "main/slow")
            until(lambda: cause_trouble() or firing() == set(RULES) - {"TidegateDown", "TidegateStoreDown"}, 25)
            expressions = [target["expr"] for panel in PANELS for target in panel["targets"]]
            for expression in expressions:
                series = query(re.sub(r"\$__\w+", "5m", expression))
                assert any(math.isfinite(float(each["value"][1])) for each in series), expression
            # One half of an `or` could name a metric that does not exist, and the alert would still have fired.
            assert all(query(name) for name in set(re.findall(r"tidegate_\w+", " ".join(RULES.values()))))
            store.kill()
            until(lambda: "TidegateStoreDown" in firing())
        finally:
            gateway.kill()
    until(lambda: "TidegateDown" in firing())


def test_every_legend_names_labels_that_its_query_keeps():
    for target in (target for panel in PANELS for target in panel["targets"]):
        kept = re.findall(r"\w+", " ".join(re.findall(r"by \(([^)]*)\)", target["expr"])))
        assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= set(kept), target
