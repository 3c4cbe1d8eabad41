"""How each gateway is installed and set up. Every one has logging off and knows only a loopback upstream."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from bench.common.harness import ROOT, free_port
from bench.common.upstream import ANSWER, ANTHROPIC_ANSWER, ANTHROPIC_LIMITS, CLAUDE, LIMITS, MODEL

PINS = ROOT / "bench/gateways/pins"
INSTALLED = ROOT / "target/bench"
PROVIDER_KEY = "sk-benchmark"
RETRIES = 5
OURS, BARE, BASELINE = "Tidegate", "Tidegate, no configuration", "Tidegate, earlier build"
TRANSLATED = "translated"  # the model that a gateway sends on to Anthropic's API


@dataclass(frozen=True)
class Site:
    """Where a gateway runs. With `retries`, a peer retries a 429 itself."""

    folder: Path
    port: int
    upstream: int
    retries: bool


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    key: str = PROVIDER_KEY
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Gateway:
    name: str
    version: str
    launch: Callable[[Site], Launch]


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def install_wrk() -> None:
    if not shutil.which("wrk"):
        apt = ["apt-get"] if os.geteuid() == 0 else ["sudo", "apt-get"]
        output(*apt, "update")
        output(*apt, "install", "--yes", "--no-install-recommends", "wrk")


def find_nginx() -> str:
    """Debian's package is only unpacked, since installing it starts a server on every interface."""
    folder = INSTALLED / "nginx"
    if program := shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin:{folder}/usr/sbin"):
        return program
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["apt-get", "download", "nginx"], cwd=folder, check=True)
    output("dpkg-deb", "--extract", next(folder.glob("nginx_*.deb")), folder)
    return str(folder / "usr/sbin/nginx")


def install(pins: Path, folder: Path, *commands: list[str | Path]) -> None:
    """Runs the commands in a new `folder`, unless these pins are what it holds."""
    stamp = folder / "installed"
    if stamp.exists() and stamp.read_bytes() == pins.read_bytes():
        return
    print(f"installing {folder.name}", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for command in commands:
        subprocess.run(command, cwd=folder, check=True)
    shutil.copy(pins, stamp)


def from_pypi(name: str) -> tuple[str, str]:
    """The program and its version."""
    pins, venv = PINS / f"{name}.txt", INSTALLED / name
    install(pins, venv, [sys.executable, "-m", "venv", venv], [venv / "bin/pip", "install", "--quiet", "-r", pins])
    return str(venv / "bin" / name), re.findall(rf"^{name}==(.+)", pins.read_text(), re.MULTILINE)[0]


NGINX = """
daemon off; pid nginx.pid; {processes}
events {{}}
http {{
  access_log off; keepalive_requests 100000000; client_body_buffer_size 1m;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  {http}
}}
"""
NGINX_PROXY = """
  upstream provider {{ {servers} keepalive 64; keepalive_requests 100000000; }}
  server {{
    listen 127.0.0.1:{port} reuseport;
    location / {{
      proxy_pass http://provider; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_buffering off; proxy_buffer_size 64k; proxy_buffers 4 64k;
      proxy_next_upstream error http_429 non_idempotent;
    }}
  }}
"""
# `return` alone would answer before the body has come. The mirror makes nginx read it first.
NGINX_ANSWER = """
    location = {path} {{ mirror /read; try_files /none @{path}; }}
    location @{path} {{ default_type application/json; {headers} return 200 '{answer}'; }}
"""


def launch_nginx(site: Site, http: str, workers: int = 1) -> Launch:
    # Workers of root's nginx would otherwise run as a user who cannot read the folder.
    several = f"worker_processes {workers};" + " user root;" * (os.geteuid() == 0)
    config = NGINX.format(processes="master_process off;" if workers == 1 else several, http=http)
    (site.folder / "nginx.conf").write_text(config)
    return Launch([find_nginx(), "-e", "stderr", "-p", str(site.folder), "-c", "nginx.conf"])


def nginx(workers: int = 1) -> Gateway:
    def launch(site: Site) -> Launch:
        # nginx tries each server once, so a retry needs another entry.
        servers = f"server 127.0.0.1:{site.upstream} max_fails=0; " * (1 + RETRIES * site.retries)
        return launch_nginx(site, NGINX_PROXY.format(servers=servers, port=site.port), workers)

    banner = subprocess.run([find_nginx(), "-v"], check=True, capture_output=True, text=True).stderr
    return Gateway("nginx", re.findall(r"/([\d.]+)", banner)[0], launch)


def nginx_upstream(site: Site) -> Launch:
    """The static upstream's whole answers, for less CPU."""
    locations = "location = /read { return 204; }"
    answers = {"/v1/chat/completions": (ANSWER, LIMITS), "/v1/messages": (ANTHROPIC_ANSWER, ANTHROPIC_LIMITS)}
    for path, (answer, limits) in answers.items():
        headers = " ".join(f"add_header {name} {value};" for name, value in limits.items())
        locations += NGINX_ANSWER.format(path=path, headers=headers, answer=answer)
    return launch_nginx(site, f"server {{ listen 127.0.0.1:{site.port}; {locations} }}")


def vllm_router() -> Gateway:
    program, version = from_pypi("vllm-router")

    def launch(site: Site) -> Launch:
        command = [program, "--host=127.0.0.1", f"--port={site.port}", "--log-level=error"]
        command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
        command += [f"--worker-urls=http://127.0.0.1:{site.upstream}", "--worker-startup-check-interval=1"]
        # The default policy indexes every prompt, and the default rate limit is within wrk's reach.
        command += ["--policy=round_robin", "--rate-limit-tokens-per-second=10000000", "--disable-circuit-breaker"]
        retries = [f"--retry-max-retries={1 + RETRIES}", "--retry-initial-backoff-ms=1000"]
        retries += ["--retry-backoff-multiplier=2"]
        return Launch(command + (retries if site.retries else ["--disable-retries"]), {"HF_HUB_OFFLINE": "1"})

    return Gateway("vllm-router", version, launch)


def portkey() -> Gateway:
    pins, folder = PINS / "portkey", INSTALLED / "portkey"
    lock = pins / "package-lock.json"
    npm: list[str | Path] = ["npm", "ci", "--silent", "--ignore-scripts", "--no-audit", "--no-fund"]
    install(lock, folder, ["cp", pins / "package.json", lock, "."], npm)
    package = folder / "node_modules/@portkey-ai/gateway"

    def launch(site: Site) -> Launch:
        command = ["node", "--require", str(pins / "loopback.cjs"), str(package / "build/start-server.js")]
        config: dict[str, object] = {"provider": "openai", "api_key": PROVIDER_KEY}
        config["custom_host"] = f"http://127.0.0.1:{site.upstream}/v1"
        if site.retries:
            config["retry"] = {"attempts": RETRIES}
        headers = {"x-portkey-config": json.dumps(config, separators=(",", ":"))}
        return Launch([*command, f"--port={site.port}", "--headless"], {"NODE_ENV": "production"}, headers=headers)

    return Gateway("Portkey", json.loads((package / "package.json").read_text())["version"], launch)


LITELLM_ENVIRONMENT = {
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOG": "CRITICAL",
    "LITELLM_TELEMETRY_DISABLED": "True",
    "REPEATED_STREAMING_CHUNK_LIMIT": "1000",  # the upstream's chunks are all alike, which it takes for a fault
    "HF_HUB_OFFLINE": "1",
} | {
    f"LITELLM_LOCAL_{download}": "True"
    for download in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
}


def litellm() -> Gateway:
    program, version = from_pypi("litellm")

    def launch(site: Site) -> Launch:
        url = f"http://127.0.0.1:{site.upstream}"
        targets = {
            MODEL: {"model": f"openai/{MODEL}", "api_base": f"{url}/v1", "api_key": PROVIDER_KEY},
            TRANSLATED: {"model": f"anthropic/{CLAUDE}", "api_base": url, "api_key": PROVIDER_KEY},
        }
        config = {
            "model_list": [{"model_name": name, "litellm_params": target} for name, target in targets.items()],
            "litellm_settings": {"disable_hf_tokenizer_download": True},
            "router_settings": {"num_retries": RETRIES * site.retries, "disable_cooldowns": True},
            "general_settings": {"master_key": PROVIDER_KEY, "disable_spend_logs": True, "disable_error_logs": True},
        }
        (site.folder / "litellm.yaml").write_text(json.dumps(config))
        command = [program, "--config=litellm.yaml", "--host=127.0.0.1", f"--port={site.port}"]
        return Launch(command, LITELLM_ENVIRONMENT)

    return Gateway("LiteLLM", version, launch)


PEERS: dict[str, Callable[[], Gateway]] = {
    "nginx": nginx,
    "vllm-router": vllm_router,
    "portkey": portkey,
    "litellm": litellm,
}

# Every check is made, and none refuses.
EVERYTHING_ON = """
[server]
keys = "keys.toml"

[providers.main]
kind = "openai"
base_url = "http://127.0.0.1:{upstream}"
api_key_env = "PROVIDER_KEY"

[[providers.main.limits]]
rpm = 100_000_000
tpm = 1_000_000_000_000

[providers.claude]
kind = "anthropic"
base_url = "http://127.0.0.1:{upstream}"
api_key_env = "PROVIDER_KEY"

[[providers.claude.limits]]
rpm = 100_000_000
tpm = 1_000_000_000_000

[routes.{route}]
targets = ["claude/{claude}"]

[[budgets]]
scope = "fleet"
period = "month"
usd = 1_000_000

[guards]
min_usd = 1_000_000
"""


def tidegates(binary: Path) -> tuple[Gateway, Gateway]:
    """With everything on, and with no configuration."""

    def serve(site: Site) -> list[str]:
        return [str(binary), "serve", f"--listen=127.0.0.1:{site.port}", "--data-dir=data"]

    def configured(site: Site) -> Launch:
        config = EVERYTHING_ON.format(upstream=site.upstream, route=TRANSLATED, claude=CLAUDE)
        (site.folder / "tidegate.toml").write_text(config)
        create = [str(binary), "keys", "create", "bench", "--usd=1000000", "--keys=keys.toml"]
        key = subprocess.run(create, cwd=site.folder, check=True, capture_output=True, text=True).stdout.strip()
        return Launch([*serve(site), "--config=tidegate.toml"], {"PROVIDER_KEY": PROVIDER_KEY}, key)

    def bare(site: Site) -> Launch:
        return Launch([*serve(site), f"--upstream=http://127.0.0.1:{site.upstream}"])

    version = output(binary, "--version").split()[-1]
    return Gateway(OURS, version, configured), Gateway(BARE, version, bare)
