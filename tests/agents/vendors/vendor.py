"""What every mock vendor does: one API key, outages, signatures, a context window, and a record of each call."""

import base64
import contextlib
import json
import secrets
import string
import traceback
from dataclasses import dataclass, field

from aiohttp import web

from vendors.cache import PromptCache, count_tokens
from vendors.script import BrokenHistory
from vendors.shapes import objects

OUTPUT_TOKENS = 40


class Rejection(Exception):
    def __init__(self, message, status=400, code=None, param=None):
        self.message, self.status, self.code, self.param = message, status, code, param


def require(condition, message, **details):
    if not condition:
        raise Rejection(message, **details)


@dataclass
class Call:
    """One request, and what became of it."""

    path: str
    body: dict
    turn: int | None = None
    status: int = 200
    error: str = ""
    broken: bool = False  # the script could not go on, or the mock itself failed
    tolerated: bool = False
    issued: str | None = None  # the signature of this call's reasoning
    returned: set = field(default_factory=set)  # the earlier signatures that it brought back
    input_tokens: int = 0
    cache_reads: int = 0
    cache_writes: int = 0


@contextlib.asynccontextmanager
async def listening(routes, tls=None):
    """Serves `routes` on loopback, and yields the URL."""
    app = web.Application(client_max_size=32 << 20)
    app.add_routes(routes)
    runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        yield f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


class Vendor:
    """`down(turn)` says whether a turn meets an outage; its argument is None for calls outside the session's turns.

    `tolerates` names a field that this vendor accepts anywhere, as it would an option that it has just introduced.
    """

    def __init__(self, script, down=lambda turn: False, window=1_000_000, tolerates=None):
        self.script, self.down, self.window, self.tolerates = script, down, window, tolerates
        self.key = f"key-{secrets.token_hex(8)}"
        self.cache = PromptCache()
        self.calls = []
        self.signed = {}  # what each signature covers

    def post(self, path, answer):
        """A route whose `answer(call, request)` returns a JSON object, or a list of events to stream."""

        async def handle(request):
            try:
                with self.recording(request, await request.json()) as call:
                    result = answer(call, request)
            except Rejection as rejection:
                return web.json_response(self.error(rejection), status=rejection.status)
            if isinstance(result, dict):
                return web.json_response(result)
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            with contextlib.suppress(ConnectionError):
                await response.prepare(request)
                for event in result:
                    await response.write(server_sent(event))
            return response

        return web.post(path, handle)

    @contextlib.contextmanager
    def recording(self, request, body):
        call = Call(request.path, body)
        self.calls.append(call)
        for each in objects(body):
            call.tolerated |= each.pop(self.tolerates, None) is not None
        try:
            try:
                self.check_outage(None)
                require(self.key_of(request) == self.key, "Invalid API key.", status=401, code="invalid_api_key")
                yield call
            except Rejection:
                raise
            except Exception as error:
                call.broken = True
                reason = str(error) if isinstance(error, BrokenHistory) else traceback.format_exc(-2)
                raise Rejection(f"The mock cannot go on: {reason}") from error
        except Rejection as rejection:
            call.status, call.error = rejection.status, rejection.message
            raise

    def key_of(self, request):
        return request.headers.get("authorization", "").removeprefix("Bearer ")

    def check_outage(self, turn):
        if self.down(turn):
            raise self.overloaded()

    def begin(self, call, history):
        call.turn = history.turn
        self.check_outage(call.turn)

    def read_prompt(self, call, model, blocks, minimum, marks=None):
        call.input_tokens = count_tokens(blocks)
        if call.input_tokens > self.window:
            raise self.overflow(call.input_tokens)
        call.cache_reads, call.cache_writes = self.cache.use(model, blocks, minimum, marks)

    def sign(self, call, covered=None):
        # Real signatures are this long or longer, so they do not fit in an id.
        call.issued = base64.b64encode(secrets.token_bytes(451)).decode()
        self.signed[call.issued] = covered
        return call.issued

    def verify(self, call, signature, covered=None):
        """Accepts only this key's signatures. Some vendors accept other keys' too, but none promises to."""
        valid = signature in self.signed and self.signed[signature] == covered
        if valid:
            call.returned.add(signature)
        return valid


def server_sent(event):
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    return f"{name}data: {event if event == '[DONE]' else json.dumps(event)}\n\n".encode()


def new_id(prefix="", length=24):
    return prefix + "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))


def halves(text):
    """Streams split text anywhere."""
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]
