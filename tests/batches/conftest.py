import json
import os
import subprocess
from collections import Counter

import pytest
from conftest import BINARY, run_command
from helpers import until

from .vendors import Anthropic, Gemini, OpenAI
from .vendors.vendor import HangUp

VIA = ("--via", "batch-api")
every_vendor = pytest.mark.parametrize("vendor", [OpenAI, Anthropic, Gemini], indirect=True)


def only(*vendors):
    return pytest.mark.parametrize("vendor", vendors, indirect=True)


@pytest.fixture
def serve_vendor(serve_http, monkeypatch):
    def serve_vendor(kind):
        vendor = kind()
        vendor.url = f"http://127.0.0.1:{serve_http(lambda request: vendor.handle(request))}"
        for name, value in vendor.environment().items():
            monkeypatch.setenv(name, value)
        return vendor

    # A request that is meant for a vendor's real address stops here.
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{serve_http(lambda request: request.send_error(403))}")
    return serve_vendor


@pytest.fixture
def vendor(request, serve_vendor):
    return serve_vendor(getattr(request, "param", OpenAI))


class Batch:
    """A user's files, and the command that is run on them."""

    def __init__(self, folder, vendor):
        self.vendor, self.folder, self.process, self.flags = vendor, folder, None, ["--lost-job-wait", "0.3"]
        self.input, self.output, self.log = folder / "in.jsonl", folder / "out.jsonl", folder / "log"
        self.errors, self.state = folder / "out.errors.jsonl", folder / "out.jsonl.state"

    def line(self, number, vendor=None, **fields):
        vendor = vendor or self.vendor
        # Anthropic would refuse this custom_id.
        return {"custom_id": f"№ {number}", "url": vendor.path, "body": vendor.body(f"Item {number}") | fields}

    def write(self, lines):
        lines = (self.line(line) if isinstance(line, int) else line for line in lines)
        self.input.write_text("".join(json.dumps(line) + "\n" for line in lines))

    def configure(self, text):
        (self.folder / "tidegate.toml").write_text(text)
        self.flags += ["--config", self.folder / "tidegate.toml"]

    def command(self, *flags):
        return [BINARY, "batch", self.input, self.output, *self.flags, *flags]

    def start(self, *flags):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(self.command(*flags), stdout=log, stderr=log, env=os.environ)

    def wait(self, status=0, seconds=30):
        assert self.process.wait(seconds) == status, self.log.read_text()
        return self.log.read_text()

    def run(self, *flags, status=0):
        self.start(*flags)
        return self.wait(status)

    def stall(self, *flags, share=0.5):
        """Starts the command, and returns once its job has run a share of its requests."""
        self.vendor.stall_at = share
        self.start(*VIA, *flags)
        until(lambda: any(job.results for job in self.vendor.own_jobs()))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def kill_and_hang_up(self):
        self.kill()
        raise HangUp

    def read(self, file):
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def failures(self):
        return {line["custom_id"]: line["error"]["message"] for line in self.read(self.errors)}

    def usage(self):
        return json.loads(run_command("usage", "--format", "json"))["total"]

    def assert_answered_once(self, numbers):
        """Checks the output against the input, and the ledger against the vendor's bill."""
        vendor, lines = self.vendor, self.read(self.output)
        assert Counter(line["custom_id"] for line in lines) == Counter(f"№ {number}" for number in numbers)
        for line in lines:
            assert vendor.text_of(line["response"]["body"]).startswith(f"Re: Item {line['custom_id'][2:]} so")
        assert vendor.batched + vendor.ordinary == Counter(f"Item {number}" for number in numbers)
        usage = self.usage()
        assert (usage["calls"], usage["usd"], usage["estimated_usd"]) == (len(lines), pytest.approx(vendor.usd), 0)
        assert not vendor.files and not (self.state / "jobs.db").exists()


@pytest.fixture
def batch(tmp_path, vendor):
    batch = Batch(tmp_path, vendor)
    yield batch
    if batch.process:
        batch.kill()
