"""A provider that fails as each request's text tells it to, and records the calls that it answered."""

import contextlib
import http.client
import json
import select
import socket
import socketserver
import struct
import threading
import time
from itertools import accumulate

TOKENS_A_CALL = 20
USAGE = {"prompt_tokens": 10, "completion_tokens": 10, "total_tokens": TOKENS_A_CALL}
OK = b"HTTP/1.1 200 OK\r\n"


def completion(choice, **more):
    return json.dumps({"id": "chatcmpl-1", "choices": [{"index": 0} | choice]} | more).encode()


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def event(data):
    return chunk(b"data: %s\n\n" % data)


def healthy(stream):
    """Returns a valid reply in two halves. The first half already has content."""
    kind = b"text/event-stream" if stream else b"application/json"
    head = OK + b"content-type: %s\r\ntransfer-encoding: chunked\r\n\r\n" % kind
    if stream:
        last = completion({"delta": {"content": "noon."}, "finish_reason": "stop"}, usage=USAGE)
        return head + event(completion({"delta": {"content": "At "}})), event(last) + event(b"[DONE]") + chunk(b"")
    whole = completion({"message": {"role": "assistant", "content": "At noon."}, "finish_reason": "stop"}, usage=USAGE)
    return head + chunk(whole[:40]), chunk(whole[40:]) + chunk(b"")


def reset(peer):
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    peer.close()


def close(peer):
    peer.shutdown(socket.SHUT_WR)


def endless(data, gap=0.05):
    def send(peer):
        while not select.select([peer], [], [], gap)[0]:
            peer.sendall(data)

    return send


HALF = object()
# Each fault is a list of steps: bytes to send, `HALF` (the first half of a valid reply) or a function. Silence follows.
FAULTS = {
    "resets": {
        "reset at once": [reset],
        "reset in the headers": [OK + b"content-ty", reset],
        "reset in the body": [HALF, reset],
        "closed at once": [close],
        "closed in the body": [HALF, close],
        "ended in the body": [HALF, chunk(b""), close],
        "shorter than declared": [OK + b"content-length: 5000\r\n\r\n{", close],
    },
    "stalls": {
        "silent": [],
        "silent in the body": [HALF],
        "silent in an error's body": [b"HTTP/1.1 500 Oops\r\ncontent-length: 5000\r\n\r\n{"],
        "dripped headers": [OK + b"x-slow: ", endless(b"a")],
        "only pings": [HALF, endless(chunk(b": ping\n\n"))],
        "an event with no end": [HALF, chunk(b"data: "), endless(chunk(b"a"))],
    },
    "garbage": {
        "not HTTP": [bytes(range(256))],
        "no such status": [b"HTTP/1.1 999 What\r\ncontent-length: 0\r\n\r\n", close],
        "two lengths": [OK + b"content-length: 2\r\ncontent-length: 3\r\n\r\n{}"],
        "an absurd length": [OK + b"content-length: 9000000000000000000\r\n\r\n{", close],
        "a web page": [OK + b"content-type: text/html\r\ncontent-length: 6\r\n\r\n<html>", close],
        "endless headers": [OK, endless(b"x-more: %s\r\n" % (b"a" * 8000), gap=0.001)],
        "endless interim replies": [endless(b"HTTP/1.1 100 Continue\r\n\r\n")],
        "a bad chunk size": [HALF, b"zz\r\nnonsense\r\n"],
        "an event that is not JSON": [HALF, event(b'{"choices": [{'), event(b"[DONE]"), chunk(b""), close],
        "an event that is not text": [HALF, event(b"\xff\xfe\x00\x80"), chunk(b""), close],
    },
}
SCRIPTS = {name: script for family in FAULTS.values() for name, script in family.items()}
SCRIPTS["a flood"] = [HALF, endless(event(completion({"delta": {"content": "tide " * 20_000}})), gap=0.001)]


class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError, ValueError):
            while self.rfile.readline():
                length = int(http.client.parse_headers(self.rfile).get("content-length", 0))
                request = json.loads(self.rfile.read(length))
                name, _, fault = request["messages"][0]["content"].partition(": ")
                first, last = healthy(request["stream"])
                if fault:
                    return self.misbehave(fault, first, request["stream"])
                self.answer(name, first, last)

    def answer(self, name, first, last):
        began = time.monotonic()
        self.request.sendall(first)
        # A call that the gateway has dropped is not recorded, since its slot is free even if this thread notices late.
        if not select.select([self.request], [], [], 0.03)[0]:
            ended = time.monotonic()
            if not select.select([self.request], [], [], 0)[0]:
                self.server.answers.append((name, began, ended))
                self.request.sendall(last)

    def misbehave(self, fault, half, stream):
        self.server.faults_met.add((fault, stream))
        self.server.misbehaving.add(self)
        try:
            for step in SCRIPTS[fault]:
                if callable(step):
                    # Gives the gateway time to relay the bytes sent so far.
                    time.sleep(0.02)
                    if step is reset:
                        self.rfile.close()
                    step(self.request)
                else:
                    self.request.sendall(half if step is HALF else step)
            self.request.recv(1)
        finally:
            self.server.misbehaving.discard(self)


class Provider(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.answers, self.faults_met, self.misbehaving = [], set(), set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def answered(self, kind):
        return [name for name, *_ in self.answers if name.startswith(kind)]

    def peak_concurrency(self, but):
        spans = [span for name, *span in self.answers if not name.startswith(but)]
        changes = sorted(change for began, ended in spans for change in ((began, 1), (ended, -1)))
        return max(accumulate(change for _, change in changes))
