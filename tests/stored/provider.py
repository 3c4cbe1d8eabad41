"""A provider and a webhook at addresses that never change, since a pool's id is a hash of its provider's address.

It is reached as an HTTPS proxy on loopback, and answers for every host itself.
"""

import contextlib
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme

USAGE = {"prompt_tokens": 20, "completion_tokens": 10, "total_tokens": 30}
LIMITS = {
    f"x-ratelimit-{field}-{resource}": value
    for resource, limit in (("requests", 500), ("tokens", 300_000))
    for field, value in (("limit", limit), ("remaining", limit - 1), ("reset", "120ms"))
}
ERRORS = {
    "down": (500, {"message": "It is down."}),
    "invalid": (400, {"message": "It is invalid."}),
    "no credit": (429, {"message": "There is no credit.", "code": "insufficient_quota"}),
    "quota": (429, {"message": "The day's quota is used up. Please try again in 2h."}),
    "limit": (429, {"message": "Rate limit reached on requests per min: Limit 600. Please try again in 50ms."}),
    "concurrency": (429, {"message": "Too many concurrent requests. Please try again in 50ms."}),
}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        with contextlib.suppress(OSError), self.server.tls.wrap_socket(self.connection, server_side=True) as tunnel:
            Handler(tunnel, self.client_address, self.server)

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, body, status=200, headers=None):
        data = json.dumps(body).encode()
        self.begin(status, {"content-type": "application/json", "content-length": len(data), **(headers or {})})
        self.wfile.write(data)

    def do_POST(self):
        provider, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/alerts":
            provider.alerts.append(body)
            return self.reply({}, 503 if provider.faults.get("alerts") else 200)
        if self.path.endswith("/embeddings"):
            return self.reply({"data": [{"index": at, "embedding": [1, 0]} for at in range(len(body["input"]))]})
        prompt = body["messages"][0]["content"]
        fault = provider.faults.get(prompt)
        provider.prompts.append(prompt)
        if fault in ERRORS:
            return self.reply({"error": ERRORS[fault][1]}, ERRORS[fault][0])
        if fault == "cut":
            return None
        text = f"{prompt} {provider.era}"
        if body.get("stream"):
            return self.stream(text, slow=fault == "slow")
        if fault == "slow":
            provider.released.wait()
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        self.reply({"choices": [choice], "usage": USAGE}, headers=LIMITS if body["model"] == "headers" else None)

    def stream(self, text, slow):
        def send(delta, finish_reason=None, **more):
            chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}], **more}
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

        self.begin(200, {"content-type": "text/event-stream"})
        send({"content": text})
        while slow and not self.server.released.wait(0.5):
            send({"content": "."})
        send({}, "stop", usage=USAGE)
        self.wfile.write(b"data: [DONE]\n\n")


class Provider(ThreadingHTTPServer):
    """Answers with the prompt followed by `era`, unless the prompt is in `faults`. Programs reach it through `env`."""

    def __init__(self, folder, era):
        super().__init__(("127.0.0.1", 0), Handler)
        self.era, self.faults, self.prompts, self.alerts, self.released = era, {}, [], [], threading.Event()
        authority, self.tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("main.test", "spare.test", "alerts.test").configure_cert(self.tls)
        authority.cert_pem.write_to_path(folder / "roots.pem")
        self.env = {
            "HTTPS_PROXY": f"http://127.0.0.1:{self.server_port}",
            "NO_PROXY": "127.0.0.1",
            "SSL_CERT_FILE": str(folder / "roots.pem"),
            "PROVIDER_KEY": "sk-test",
            "OPENAI_API_KEY": "sk-test",
        }
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()
