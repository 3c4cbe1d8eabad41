"""A real Postgres server on loopback, and a proxy that breaks its connections."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import uuid
from pathlib import Path

import trustme
from conftest import ROOT
from helpers import free_port, until

CANDIDATES = [shutil.which("postgres"), *Path("/usr/lib/postgresql").glob("*/bin/postgres")]
PROGRAMS = Path(next(filter(None, CANDIDATES), ROOT / "target/postgres/bin/postgres")).resolve().parent
PASSWORD = "pw-of-the-tests"
# Postgres refuses to run as root.
AS_USER = {"user": "nobody"} if os.geteuid() == 0 else {}


class Postgres:
    def __init__(self, *settings):
        self.port, self.folder, self.settings = (
            free_port(),
            Path(tempfile.mkdtemp(prefix="tidegate-postgres-")),
            settings,
        )
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.folder / "ca.pem")
        authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(self.folder / "server.pem")
        (self.folder / "server.pem").chmod(0o600)
        (self.folder / "password").write_text(PASSWORD)
        for path in (self.folder, *self.folder.iterdir()) if AS_USER else ():
            shutil.chown(path, **AS_USER)
        flags = [
            "--no-sync",
            "--auth=scram-sha-256",
            "--username=tests",
            "--pwfile=password",
            "-E",
            "UTF8",
            "--locale=C",
        ]
        subprocess.run(
            [PROGRAMS / "initdb", "data", *flags], cwd=self.folder, check=True, capture_output=True, **AS_USER
        )
        self.start()

    def start(self):
        certificate = self.folder / "server.pem"
        settings = [f"port={self.port}", "listen_addresses=127.0.0.1", "unix_socket_directories=", "ssl=on"]
        settings += [f"ssl_cert_file={certificate}", f"ssl_key_file={certificate}", *self.settings]
        command = [PROGRAMS / "postgres", "-D", "data", *(f"--{setting}" for setting in settings)]
        self.process = subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL, **AS_USER)
        until(lambda: self.psql(self.url("postgres"), "SELECT 1").returncode == 0)

    def url(self, database):
        return f"postgresql://tests:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def psql(self, url, statement):
        command = [PROGRAMS / "psql", "-XAtc", statement, url]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    def new_database(self):
        name = f"d{uuid.uuid4().hex}"
        self.psql(self.url("postgres"), f"CREATE DATABASE {name}").check_returncode()
        return self.url(name)

    def stop(self, how=signal.SIGQUIT):
        """SIGQUIT is a crash, after which the server recovers from its log. SIGINT is a clean shutdown."""
        self.process.send_signal(how)
        self.process.wait()

    def remove(self):
        self.stop()
        shutil.rmtree(self.folder)


class Proxy:
    """Forwards connections. `on_request(data)` may return "before" or "after" to cut one before or after `data`."""

    def __init__(self, url, port, on_request):
        self.listener, self.port, self.on_request = socket.create_server(("127.0.0.1", 0)), port, on_request
        self.url = url.replace(f":{port}/", f":{self.listener.getsockname()[1]}/") + "?sslmode=disable"
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while client := self.listener.accept()[0]:
                threading.Thread(target=self.forward, args=(client,), daemon=True).start()

    def forward(self, client):
        def answer():
            with contextlib.suppress(OSError):
                while data := server.recv(65536):
                    with contextlib.suppress(OSError):
                        client.sendall(data)
                client.shutdown(socket.SHUT_RDWR)

        with client, socket.create_connection(("127.0.0.1", self.port)) as server, contextlib.suppress(OSError):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (answering := threading.Thread(target=answer, daemon=True)).start()
            while data := client.recv(65536):
                if cut := self.on_request(data):
                    client.shutdown(socket.SHUT_RDWR)
                if cut != "before":
                    server.sendall(data)
                if cut:
                    break
            server.shutdown(socket.SHUT_WR)
            answering.join()

    def close(self):
        self.listener.close()
