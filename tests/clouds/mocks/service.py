"""What every mock service does: it serves from its own thread, records each request, and fails when told to."""

import asyncio
import contextlib
import json
import threading
import traceback
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from aiohttp import web
from vendors.vendor import Call, Rejection, listening

HANG_UP = object()  # in a stream, drops the connection


@dataclass
class Request:
    method: str
    path: str  # as it was sent, still percent-encoded
    query: str
    headers: Mapping
    data: bytes
    identity: str | None = None  # the credential that was accepted
    status: int = 200
    error: str = ""
    call: Call | None = None  # what the model made of it

    @cached_property
    def body(self):
        return json.loads(self.data)


class Service:
    """A subclass has `answer(request)` and `error(rejection, request)`.

    An answer is a response, a JSON object, or a stream as a list of bytes.
    """

    stream_type = "text/event-stream"
    tls = None

    def __init__(self):
        self.requests, self.crashes, self.faults = [], [], deque()
        self.outage = None  # a rejection for every request
        self.delay = 0

    def fail(self, *faults):
        """Each fault meets one request. It is a `Rejection`, or a function that rewrites the pieces of a stream."""
        self.faults.extend(faults)

    @property
    def statuses(self):
        return [request.status for request in self.requests]

    def authenticate(self, request):
        return None

    async def handle(self, incoming):
        path, _, query = incoming.raw_path.partition("?")
        request = Request(incoming.method, path, query, incoming.headers, await incoming.read())
        self.requests.append(request)
        await asyncio.sleep(self.delay)
        try:
            request.identity = self.authenticate(request)
            fault = self.faults.popleft() if self.faults else self.outage
            if isinstance(fault, Rejection):
                raise fault
            answer = await self.answer(request)
        except Rejection as rejection:
            request.status, request.error = rejection.status, rejection.message
            return self.error(rejection, request)
        except Exception:
            request.status = 500
            self.crashes.append(traceback.format_exc())
            raise
        if isinstance(answer, list):
            return await self.stream(incoming, fault(answer) if fault else answer)
        return web.json_response(answer) if isinstance(answer, dict) else answer

    async def stream(self, incoming, pieces):
        response = web.StreamResponse(headers={"content-type": self.stream_type})
        with contextlib.suppress(ConnectionError):
            await response.prepare(incoming)
            for piece in pieces:
                if piece is HANG_UP:
                    await asyncio.sleep(0.05)
                    incoming.transport.close()
                elif isinstance(piece, float):
                    await asyncio.sleep(piece)
                else:
                    await response.write(piece)
        return response

    def __enter__(self):
        self.loop = asyncio.new_event_loop()
        self.server = listening([web.route("*", "/{path:.*}", self.handle)], self.tls)
        self.url = self.loop.run_until_complete(self.server.__aenter__())
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self.server.__aexit__(None, None, None), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()
        assert not self.crashes, self.crashes[0]
