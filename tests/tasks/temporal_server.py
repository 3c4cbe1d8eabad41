"""A real Temporal server on loopback, and a TLS proxy for it."""

import asyncio
import contextlib
import shutil
import signal
import ssl
import subprocess
import threading
import uuid

import hpack
import trustme
from conftest import ROOT
from helpers import free_port, until

PROGRAM = shutil.which("temporal") or str(ROOT / "target" / "temporal" / "bin" / "temporal")


class Temporal:
    def __init__(self, folder):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.command = [PROGRAM, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(self.port)]
        self.command += [
            "--db-filename",
            folder / "temporal.db",
            "--sqlite-pragma",
            "journal_mode=WAL",
            "--sqlite-pragma",
            "synchronous=OFF",
        ]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        until(lambda: "SERVING" in self.ask("operator", "cluster", "health"), seconds=90)

    def ask(self, *words):
        return subprocess.run(
            [PROGRAM, *words, "--address", self.address], capture_output=True, text=True, timeout=60
        ).stdout

    def new_namespace(self):
        name = uuid.uuid4().hex
        until(lambda: "registered" in self.ask("operator", "namespace", "create", "-n", name))
        until(lambda: "Total" in self.ask("workflow", "count", "-n", name))
        return name

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        self.process.wait()


class TlsFront:
    """A TLS-terminating proxy that records the `authorization` header of every request."""

    def __init__(self, port, folder):
        authority, self.target, self.heard = trustme.CA(), port, set()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("localhost", "127.0.0.1").configure_cert(context)
        context.set_alpn_protocols(["h2"])
        self.loop = asyncio.new_event_loop()
        self.server = self.loop.run_until_complete(asyncio.start_server(self.serve, "127.0.0.1", 0, ssl=context))
        self.address = f"127.0.0.1:{self.server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    async def serve(self, reader, writer):
        upstream_reader, upstream = await asyncio.open_connection("127.0.0.1", self.target)

        async def answers():
            while data := await upstream_reader.read(65536):
                writer.write(data)

        answering, decoder = asyncio.create_task(answers()), hpack.Decoder()
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            upstream.write(await reader.readexactly(24))
            while head := await reader.readexactly(9):
                frame = await reader.readexactly(int.from_bytes(head[:3], "big"))
                if head[3] == 1:
                    self.heard.add(dict(decoder.decode(frame)).get("authorization"))
                upstream.write(head + frame)
        answering.cancel()
        upstream.close()
        writer.close()

    def close(self):
        self.loop.call_soon_threadsafe(self.server.close)
