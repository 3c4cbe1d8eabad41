import os
import re
import signal
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import free_port, until

ROOT = Path(__file__).parent.parent
BINARY = str(Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug" / "tidegate")
QUICK_RETRIES = "[profiles.standard]\nmax_retries = 4\nbackoff = '20ms'\njitter = 0\n"
INHERITED = (
    r"(OPENAI|ANTHROPIC|GOOGLE|GEMINI|LANG(SMITH|CHAIN)|TIDEGATE|TEMPORAL|OTEL"
    r"|AWS|AZURE|GCE|CLOUDSDK|CLOUD_ML|IDENTITY|IMDS|MSI)_|\w+_PROXY$"
)


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=25, help="how often the crash test kills its worker")
    parser.addoption("--items", type=int, default=2000, help="how many items the killed batch has")


def pytest_sessionstart():
    """Restores signals that `nohup` or a background shell ignores, since the programs under test would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session")
def closed_address():
    """A loopback address that refuses connections, and that nothing else can take."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path, closed_address):
    """No test inherits a key, a cloud identity, a base URL or a proxy, or writes to the user's data directory."""
    for name in list(os.environ):
        if re.match(INHERITED, name.upper()):
            monkeypatch.delenv(name)
    # The clouds' SDKs would otherwise look in the home directory, and then ask the machine's metadata service.
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AZURE_CONFIG_DIR", "CLOUDSDK_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "no-cloud-settings"))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "no-google-credentials.json"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, closed_address)
    for name in ("AWS_ENDPOINT_URL_STS", "AZURE_POD_IDENTITY_AUTHORITY_HOST", "IDENTITY_ENDPOINT"):
        monkeypatch.setenv(name, f"http://{closed_address}")
    monkeypatch.setenv("IDENTITY_HEADER", "none")
    monkeypatch.setenv("AZURE_AUTHORITY_HOST", f"https://{closed_address}")
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "no-temporal.toml"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))


def run_command(*arguments, env=None, status=0):
    """Runs `tidegate`. Returns its output, or its error output if it is expected to fail."""
    command = [BINARY, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=os.environ | (env or {}))
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def create_key(keys_file, name, *flags):
    return run_command("keys", "create", name, *flags, "--keys", keys_file).strip()


class Server:
    """A `tidegate` process on a free port."""

    def __init__(self, arguments, log, env, program=(BINARY,)):
        self.log = log
        with log.open("w") as output:
            command = [*program, *arguments, "--listen", "127.0.0.1:0"]
            self.process = subprocess.Popen(command, stderr=output, env=os.environ | env)
        self.url = self.wait_for(r"listening on (https?://\S+)")[1]

    def wait_for(self, pattern):
        deadline = time.monotonic() + 60
        # The last line may be half written.
        while not (found := re.search(pattern, self.log.read_text().rpartition("\n")[0])):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.01)
        return found

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def start(tmp_path):
    servers = []

    def start(*arguments, config=None, env=None):
        if config is not None:
            path = tmp_path / f"{len(servers)}.toml"
            path.write_text(config)
            arguments = (*arguments, "--config", str(path))
        servers.append(Server(arguments, tmp_path / f"{len(servers)}.log", env or {}))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def sim(start):
    return start("sim", "--latency", "0.02", "--reply-tokens", "8")


@pytest.fixture
def gateway(start, sim):
    return start("serve", "--upstream", sim.url, config=QUICK_RETRIES)


@pytest.fixture
def serve_http():
    """Serves `handle(request)` on loopback, and returns the port."""
    servers = []

    def serve_http(handle, tls=None):
        methods = {f"do_{method}": handle for method in ("GET", "POST", "PUT", "PATCH", "DELETE", "CONNECT")}
        handler = type("Handler", (BaseHTTPRequestHandler,), methods | {"log_message": lambda *_: None})
        server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        servers.append(server)
        return server.server_port

    yield serve_http
    for server in servers:
        server.shutdown()
        server.server_close()


class Redis:
    def __init__(self, folder, lines, sentinel=False):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        config = folder / f"{self.port}.conf"
        config.write_text("\n".join(["bind 127.0.0.1", f"port {self.port}", f"dir {folder}", *lines]))
        self.command = [
            "redis-server",
            config,
            *(["--sentinel"] if sentinel else ["--save", "", "--dbfilename", f"{self.port}.rdb"]),
        ]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL)
        until(lambda: self.ask("ping"))

    def ask(self, *words):
        return subprocess.run(
            ["redis-cli", "-p", str(self.port), *map(str, words)], capture_output=True, text=True, timeout=30
        ).stdout

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def redis(tmp_path):
    servers = []

    def redis(*lines, sentinel=False):
        servers.append(Redis(tmp_path, lines, sentinel))
        return servers[-1]

    yield redis
    for server in servers:
        server.kill()
