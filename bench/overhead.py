"""CPU per request, for Tidegate and for nginx as a plain proxy. Needs Linux, two cores, nginx and wrk.

Each proxy runs pinned to one core. The load and the upstream share another. All traffic stays on loopback.
"""

from __future__ import annotations

import argparse
import contextlib
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import ROOT, conversation, free_port, running

CONNECTIONS = 16
NGINX = """
daemon off; master_process off; pid {dir}/nginx.pid; error_log {dir}/nginx.log;
events {{}}
http {{
  access_log off; keepalive_requests 100000000; client_body_buffer_size 1m;
  client_body_temp_path {dir}; proxy_temp_path {dir};
  fastcgi_temp_path {dir}; uwsgi_temp_path {dir}; scgi_temp_path {dir};
  upstream provider {{ server 127.0.0.1:{upstream}; keepalive 64; keepalive_requests 100000000; }}
  server {{
    listen 127.0.0.1:{port};
    location / {{
      proxy_pass http://provider; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    }}
  }}
}}
"""
WRK = """
wrk.method = "POST"
wrk.body = io.open("{body}"):read("*a")
wrk.headers["content-type"] = "application/json"
wrk.headers["authorization"] = "Bearer sk-benchmark-key"
wrk.headers["x-bench"] = "{mode}"
"""


CASES = {
    "1 KB": (conversation(1000, False), "whole"),
    "100 KB": (conversation(100_000, False), "whole"),
    "200 chunks at once": (conversation(1000, True), "burst"),
    "200 chunks, 5 ms apart": (conversation(1000, True), "paced"),
}


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def resident_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def microseconds_per_request(pid: int, port: int, script: Path, seconds: int) -> float:
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    command = ["taskset", "-c", "1", "wrk", "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "--timeout=10s", "-s"]
    before = cpu_seconds(pid)
    report = subprocess.run([*command, str(script), url], check=True, capture_output=True, text=True).stdout
    done = re.search(r"(\d+) requests in", report)
    if not done or "Non-2xx" in report or "Socket errors" in report:
        raise SystemExit(report)
    return (cpu_seconds(pid) - before) / int(done[1]) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=5, help="length of each run")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each case; the median is reported")
    arguments = parser.parse_args()
    subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder, upstream, nginx_port, our_port = Path(scratch), free_port(), free_port(), free_port()
        stack.enter_context(running(1, upstream, [sys.executable, str(ROOT / "bench/upstream.py"), str(upstream)]))
        (folder / "nginx.conf").write_text(NGINX.format(dir=folder, upstream=upstream, port=nginx_port))
        nginx = ["nginx", "-e", f"{folder}/nginx.log", "-c", f"{folder}/nginx.conf"]
        ours = [str(ROOT / "target/release/tidegate"), "serve", "--listen", str(our_port), "--data-dir", scratch]
        ours += ["--upstream", f"http://127.0.0.1:{upstream}"]
        proxies = [
            (stack.enter_context(running(0, port, command)), port)
            for port, command in ((nginx_port, nginx), (our_port, ours))
        ]
        idle = [resident_megabytes(pid) for pid, _ in proxies]
        print("| | nginx | Tidegate | ratio |\n|---|---|---|---|")
        for name, (body, mode) in CASES.items():
            (folder / "body.json").write_text(body)
            script = folder / "load.lua"
            script.write_text(WRK.format(body=folder / "body.json", mode=mode))
            rounds = [
                [microseconds_per_request(pid, port, script, arguments.seconds) for pid, port in proxies]
                for _ in range(arguments.rounds)
            ]
            floor, cost = (statistics.median(column) for column in zip(*rounds, strict=True))
            print(f"| {name} | {floor:,.0f} µs | {cost:,.0f} µs | {cost / floor:.2f} |", flush=True)
        print(f"| idle memory | {idle[0]:.0f} MB | {idle[1]:.0f} MB | {idle[1] / idle[0]:.2f} |")


if __name__ == "__main__":
    main()
