"""A proxy that adds an unknown option at each level of a request, as next week's client would."""

import asyncio
import json

from aiohttp import web
from vendors.shapes import without

OPTION = "planted_option"
LISTS = ("messages", "input", "contents", "system", "content", "parts", "tools", "functionDeclarations")
SETTINGS = ("generationConfig", "thinkingConfig", "output_config", "reasoning", "function")


def plant(value):
    for name in LISTS:
        for inner in value[name] if isinstance(value.get(name), list) else []:
            plant(inner)
    for name in SETTINGS:
        if isinstance(value.get(name), dict):
            plant(value[name])
    value[OPTION] = {"level": 2}
    return value


def routes(session, upstream):
    async def forward(request):
        body = json.dumps(plant(await request.json()))
        headers = without({name.lower(): value for name, value in request.headers.items()}, "host", "content-length")
        async with session.post(upstream + request.path_qs, data=body, headers=headers) as reply:
            framing = ("content-length", "content-encoding", "transfer-encoding")
            headers = {name: value for name, value in reply.headers.items() if name.lower() not in framing}
            return web.Response(status=reply.status, headers=headers, body=await reply.read())

    async def forward_socket(request):
        handshake = ("host", "connection", "upgrade", "sec-websocket")
        headers = {name: value for name, value in request.headers.items() if not name.lower().startswith(handshake)}
        async with session.ws_connect(upstream + request.path_qs, headers=headers) as far:
            near = web.WebSocketResponse()
            await near.prepare(request)

            async def replies():
                async for message in far:
                    await near.send_str(message.data)
                await near.close()

            task = asyncio.create_task(replies())
            async for message in near:
                await far.send_json(plant(message.json()))
            task.cancel()
            return near

    return [web.post("/{path:.*}", forward), web.get("/v1/responses", forward_socket)]
