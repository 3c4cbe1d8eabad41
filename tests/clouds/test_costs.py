"""Calls to the clouds have prices, through the gateway and through the Python library."""

import csv
import io
import os
import subprocess
import sys

import pytest
from conftest import run_command
from helpers import until
from vendors.vendor import OUTPUT_TOKENS

from clouds.callers import ANSWER, ask, gpt
from clouds.mocks.bedrock import HAIKU, NOVA, PROFILE_ARN, SONNET
from clouds.mocks.vertex import GEMINI

# List prices in dollars for a million tokens of input and of output. A regional profile of Claude costs a tenth more.
PRICES = {
    "aws/global.anthropic.claude-sonnet-5": (2, 10),
    f"aws/{SONNET}": (2.2, 11),
    f"aws/{PROFILE_ARN}": (2.2, 11),
    f"aws/{HAIKU}": (1.1, 5.5),
    "gcp/claude-sonnet-5": (2, 10),
    "gcp/claude-haiku-4-5@20251001": (1, 5),
    f"gcp/{GEMINI}": (2, 12),
    "foundry/claude-sonnet-5": (2, 10),
    f"aws/{NOVA}": (0.8, 3.2),
}
LIBRARY = """
import sys, tidegate
tidegate.configure(sys.argv[1])
for model in sys.argv[2:]:
    reply = tidegate.RouteBackend(model).complete_sync([{"role": "user", "content": "When is high water?"}])
    print(reply.served_by, reply.text, reply.usage.output, reply.cost > 0 and not reply.cost_is_estimated)
"""


def test_usage_has_each_clouds_prices(clouds):
    gateway = clouds.gateway(clouds.aws(), clouds.gcp(), clouds.foundry())
    for model in PRICES:
        assert ask(gpt(gateway), model) == ask(gpt(gateway), model, stream=True) == ANSWER

    def rows():
        report = run_command("usage", "--format", "csv", "--by", "model", "--url", gateway.url)
        return {row["model"]: row for row in csv.DictReader(io.StringIO(report))}

    until(lambda: sum(int(row["calls"]) for row in rows().values()) == 2 * len(PRICES))
    found, expected = {}, {}
    for model, row in rows().items():
        found[model] = int(row["output_tokens"]), float(row["usd"]), float(row["estimated_usd"])
        usd = (int(row["input_tokens"]) * PRICES[model][0] + 2 * OUTPUT_TOKENS * PRICES[model][1]) / 1e6
        expected[model] = 2 * OUTPUT_TOKENS, pytest.approx(usd, abs=1e-8), 0
    assert found == expected


def test_the_python_library_calls_each_cloud(clouds):
    config = clouds.write("tidegate.toml", clouds.aws() + clouds.gcp() + clouds.foundry())
    models = [f"aws/{SONNET}", "gcp/claude-sonnet-5", f"gcp/{GEMINI}", "foundry/claude-sonnet-5", f"aws/{NOVA}"]
    # A process of its own, because root certificates are read once.
    command = [sys.executable, "-c", LIBRARY, config, *models]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=os.environ | clouds.env)
    assert done.stdout.splitlines() == [f"{model} {ANSWER} {OUTPUT_TOKENS} True" for model in models], done.stderr
