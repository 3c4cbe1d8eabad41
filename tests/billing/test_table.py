"""The price table, and the script that renews it."""

import json
import re
import runpy
from datetime import UTC, datetime

from conftest import ROOT

TABLE = json.loads((ROOT / "crates/engine/src/config/prices.json").read_text())["models"]


def test_renewing_takes_current_prices_and_keeps_models_that_the_source_dropped():
    models = json.loads(json.dumps(TABLE))
    changes = [
        {"effective_at": "2027-01-01T00:00:00Z", "input_cost_per_token": 2e-6},
        {"effective_at": "2027-03-01T00:00:00Z", "input_cost_per_token": 9e-6},
    ]
    entry = {"litellm_provider": "gemini", "input_cost_per_token": 1e-6, "output_cost_per_token": 4e-6}
    entries = {
        "gemini/new": entry | {"scheduled_pricing": changes, "input_cost_per_token_flex": 1e-6},
        "gemini/unpriced": {"litellm_provider": "gemini"},
        "codex-auto-review": entry | {"litellm_provider": "openai"},
    }
    runpy.run_path(str(ROOT / "scripts/renew-prices"))["renew"](models, entries, datetime(2027, 2, 1, tzinfo=UTC))
    price = models["gemini"]["new"]["price"]
    assert (price["input"], price["output"], price["factors"]) == (2, 4, {"flex": 0.5})
    assert "unpriced" not in models["gemini"] and "is_guess" not in models["openai"]["codex-auto-review"]
    assert models["anthropic"] == TABLE["anthropic"]


def test_the_docs_and_examples_name_no_retiring_model():
    # A cloud's date is only the earliest possible one.
    makers = [rows for vendor, rows in TABLE.items() if vendor not in ("bedrock", "vertex")]
    retiring = {name for rows in makers for name, row in rows.items() if "retires" in row}
    pages = ["README.md", "docs/*.md", "examples/*.py", "crates/tidegate/examples/*", "crates/cli/src/demo/*"]
    text = " ".join(file.read_text() for pattern in pages for file in ROOT.glob(pattern))
    named = set(re.findall(r"(?:gpt|claude|gemini)-[\w.-]*\w", text))
    assert "gpt-4o" in retiring and named and not named & retiring
