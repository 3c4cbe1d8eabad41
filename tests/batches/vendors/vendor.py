"""What the mocks share: running jobs, the bill, and scripted faults."""

import contextlib
import itertools
import json
import re
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlsplit


class Refusal(Exception):
    def __init__(self, status, message, code=None):
        self.status, self.message, self.code = status, message, code


class HangUp(Exception):
    """Closes the connection without a reply."""


@dataclass
class Job:
    id: str
    # Each request's id and body.
    requests: list
    details: dict
    created: float = field(default_factory=time.time)
    # `running`, `completed`, `expired`, `cancelled` or `failed`.
    state: str = "running"
    is_cancelling: bool = False
    is_foreign: bool = False
    # By id: the HTTP status, and the answer if there is one.
    results: dict = field(default_factory=dict)

    def count(self, succeeded):
        return sum((status == 200) == succeeded for status, _ in self.results.values())


@dataclass
class Reply:
    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


class Vendor:
    key = "key-kept-out-of-files"

    def __init__(self):
        self.url, self.lock, self.numbers = None, threading.RLock(), itertools.count(1)
        self.jobs, self.files, self.requests = {}, {}, []
        # The most requests that running jobs may have between them.
        self.queue_limit = 10**9
        # While this is set, jobs run only this share of their requests.
        self.stall_at = None
        self.answer_words, self.job_seconds = 3, 0
        # By prompt: the statuses that it gets before it succeeds.
        self.failures = defaultdict(list)
        # By event: what to do the next times that it happens.
        self.faults = defaultdict(list)
        # The bill, what ordinary calls would have cost, and how often each prompt was paid for in each way.
        self.usd, self.list_usd, self.batched, self.ordinary = 0, 0, Counter(), Counter()

    def happen(self, event):
        if self.faults[event] and (fault := self.faults[event].pop(0)):
            fault()

    def run(self, body, paid):
        prompt = self.prompt_of(body)
        if self.failures.get(prompt):
            return self.failures[prompt].pop(0), None
        tokens = (len(prompt) // 4 + 8, self.answer_words + len(prompt) % 5)
        usd = sum(count * price for count, price in zip(tokens, self.prices, strict=True)) / 1e6
        if paid is not None:
            paid[prompt] += 1
            self.list_usd += usd
            self.usd += usd / 2 if paid is self.batched else usd
        return 200, self.answer(f"Re: {prompt}" + " so" * self.answer_words, *tokens)

    def call(self, body):
        status, answer = self.run(body, self.ordinary)
        if status != 200:
            raise Refusal(status, "As scripted.")
        return answer

    def has_room(self, count):
        running = (job for job in self.jobs.values() if job.state == "running")
        return count + sum(len(job.requests) for job in running) <= self.queue_limit

    def add_job(self, requests, **details):
        job = Job(f"{self.job_prefix}{next(self.numbers)}", requests, details)
        self.jobs[job.id] = job
        return job

    def add_foreign_job(self, count):
        """Adds a job that belongs to someone else in the account."""
        with self.lock:
            job = self.add_job([(f"theirs-{number}", self.body("Theirs")) for number in range(count)])
            job.is_foreign = True
            return job

    def own_jobs(self):
        return [job for job in self.jobs.values() if not job.is_foreign]

    def job(self, id):
        if id not in self.jobs:
            raise Refusal(404, "No such batch.")
        return self.jobs[id]

    def advance(self):
        for job in self.jobs.values():
            if job.state == "running" and job.is_cancelling:
                job.state = "cancelled"
            elif job.state == "running" and time.time() > job.created + self.job_seconds:
                end = len(job.requests) if self.stall_at is None else int(len(job.requests) * self.stall_at)
                for id, body in job.requests[len(job.results) : end]:
                    job.results[id] = self.run(body, None if job.is_foreign else self.batched)
                job.state = "completed" if len(job.results) == len(job.requests) else "running"

    def end_jobs(self, state):
        """Ends the running jobs where they have stalled, and lets later ones finish."""
        with self.lock:
            for job in self.jobs.values():
                job.state = state if job.state == "running" else job.state
            self.stall_at = None

    def page(self, after, size):
        """A page of the jobs, newest first, and whether there are more."""
        ids = list(reversed(self.jobs))
        start = ids.index(after) + 1 if after else 0
        return [self.describe(self.jobs[id]) for id in ids[start : start + size]], start + size < len(ids)

    def route(self, request, body):
        url = urlsplit(request.path)
        request.query, request.body = dict(parse_qsl(url.query)), body
        self.requests.append(f"{request.command} {url.path}")
        self.authorise(request)
        for pattern, event, handler in self.routes():
            if found := re.fullmatch(pattern, f"{request.command} {url.path}"):
                self.happen(f"before {event}")
                self.advance()
                reply = handler(request, *found.groups())
                self.happen(f"after {event}")
                return reply if isinstance(reply, Reply) else Reply(reply)
        raise Refusal(404, f"No such path: {url.path}")

    def handle(self, request):
        length = int(request.headers.get("content-length", 0))
        body = request.rfile.read(length)
        with contextlib.suppress(HangUp, ConnectionError):
            if len(body) < length:
                raise HangUp
            try:
                with self.lock:
                    reply = self.route(request, body)
            except Refusal as refusal:
                reply = Reply(self.error(refusal.status, refusal.message, refusal.code), refusal.status)
            is_file = isinstance(reply.body, bytes)
            data = reply.body if is_file else json.dumps(reply.body).encode()
            request.send_response(reply.status)
            content_type = "application/octet-stream" if is_file else "application/json"
            for name, value in {"content-type": content_type, "content-length": len(data), **reply.headers}.items():
                request.send_header(name, value)
            request.end_headers()
            request.wfile.write(data[: len(data) // 2])
            if is_file and data and "results" in reply.headers.get("content-disposition", ""):
                self.happen("half of the results")
            request.wfile.write(data[len(data) // 2 :])


def results_file(lines):
    """Results come in no particular order."""
    data = "".join(json.dumps(line) + "\n" for line in reversed(list(lines))).encode()
    return Reply(data, headers={"content-disposition": "attachment; filename=results.jsonl"})


def require(condition, message, status=400):
    if not condition:
        raise Refusal(status, message)
