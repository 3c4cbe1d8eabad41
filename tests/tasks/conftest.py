import asyncio
import json
import os
import pty
import select
import subprocess
import sys
from pathlib import Path

import pytest
import tidegate
from conftest import BINARY
from helpers import until

from .postgres_server import Postgres
from .temporal_server import Temporal, TlsFront


def op(do, name=None, *ops, **more):
    return {"do": do, "name": name, **({"ops": list(ops)} if ops else {}), **more}


class Worker:
    def __init__(self, command, log, env):
        self.log = log
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True, env=env
            )

    def reply(self):
        assert select.select([self.process.stdout], [], [], 60)[0], self.log.read_text()
        line = self.process.stdout.readline()
        assert line, self.log.read_text()
        return json.loads(line)

    def ask(self, do, id, **more):
        print(json.dumps({"do": do, "id": id} | more), file=self.process.stdin, flush=True)
        return self.reply()

    def start(self, *ops, id="run", task="script", file=None):
        return self.ask("start", id, task=task, input={"file": str(file)} if file else {"ops": ops})

    def wait(self, id="run"):
        return self.ask("wait", id)

    def result(self, id="run"):
        return self.ask("result", id)

    def close(self):
        self.process.communicate(timeout=60)
        assert self.process.returncode == 0, self.log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()


class Site:
    """One task store, with its workers, the ledger that their steps write to, and helpers to run the CLI on it."""

    def __init__(self, folder, command, server, database):
        self.folder, self.command, self.server, self.workers = folder, command, server, []
        self.place = {"data_dir": str(folder / "state")}
        if database:
            self.database, self.place = database, {"postgres": database.new_database()}
        if server:
            self.place = {"temporal": server.address, "namespace": server.new_namespace()}
        self.ledger_path = folder / "ledger.jsonl"
        self.ledger_path.touch()

    @property
    def flags(self):
        return [f"--{name.replace('_', '-')}={value}" for name, value in self.place.items()]

    def client(self):
        return tidegate.Client(**self.place)

    def worker(self, machine="here", **settings):
        """Workers on different machines cannot see each other's temporary files."""
        (temporary := self.folder / machine).mkdir(exist_ok=True)
        settings = {"ledger": str(self.ledger_path), "provider": "http://127.0.0.1:9/v1"} | self.place | settings
        if self.server:
            settings.setdefault("lease", 3)
        self.workers.append(
            Worker(
                [*self.command, json.dumps(settings)],
                self.folder / f"worker-{len(self.workers)}.log",
                os.environ | {"TMPDIR": str(temporary)},
            )
        )
        assert self.workers[-1].reply() == "ready"
        return self.workers[-1]

    def restart(self, **settings):
        self.workers[-1].kill()
        return self.worker(**settings)

    def ledger(self, what=None):
        lines = [json.loads(line) for line in self.ledger_path.read_text().split("\n")[:-1]]
        return [line for line in lines if what in (None, line["what"])]

    def steps(self, what):
        return [line["step"] for line in self.ledger(what)]

    def until_ledger(self, what, step, times=1):
        until(lambda: self.steps(what).count(step) >= times)

    def start_without_worker(self, count, *ops):
        @tidegate.task(name="script")
        async def script(ctx, input): ...

        async def start():
            async with tidegate.Tasks(**self.place) as tasks:
                return [(await tasks.start(script, {"ops": ops}, id=f"run-{number}")).id for number in range(count)]

        return asyncio.run(start())

    def on_terminal(self, typed, *words):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, f"{typed}\n".encode())
        said = self.run(*words, stdin=terminal).stderr
        os.close(keyboard), os.close(terminal)
        return said

    def run(self, *words, stdin=subprocess.DEVNULL):
        return subprocess.run(
            [BINARY, *map(str, words), *self.flags],
            stdin=stdin,
            capture_output=True,
            text=True,
            timeout=120,
            env=os.environ | {"TMPDIR": str(self.folder / "here")},
        )

    def cli(self, *words):
        done = self.run(*words, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def refused(self, *words):
        done = self.run(*words)
        assert done.returncode != 0, done.stdout
        return done.stderr

    def show(self, id="run"):
        return self.cli("tasks", "show", id)

    def until_state(self, state, id="run"):
        until(lambda: self.show(id)["state"] == state)

    def item(self, reason):
        found = []
        until(lambda: found.extend(item for item in self.cli("inbox") if item["reason"] == reason) or found)
        return found[0]

    def trail(self, id="run"):
        lines = map(json.loads, self.run("audit", "export", id).stdout.splitlines())
        return [line["entry"] for line in lines if "entry" in line]


def open_site(folder, language, server=None, database=None):
    example = Path(BINARY).parent / "examples" / ("temporal_worker" if server else "embedded_worker")
    command = [sys.executable, str(Path(__file__).parent / "worker.py")] if language == "python" else [str(example)]
    site = Site(folder, command, server, database)
    yield site
    for worker in site.workers:
        worker.kill()


@pytest.fixture
def within(tmp_path):
    """Opens `Tasks` in this process and runs `work(tasks)`."""

    def within(definitions, work, **settings):
        async def main():
            async with tidegate.Tasks(definitions, data_dir=tmp_path, **settings) as tasks:
                return await asyncio.wait_for(work(tasks), 60)

        return asyncio.run(main())

    return within


@pytest.fixture(scope="session")
def temporal(tmp_path_factory):
    server = Temporal(tmp_path_factory.mktemp("temporal"))
    yield server
    server.stop()


@pytest.fixture(params=["python", "rust"])
def language(request):
    return request.param


@pytest.fixture(scope="session")
def postgres():
    server = Postgres("fsync=off")
    yield server
    server.remove()


def open_store(request, folder, language):
    servers = {"sqlite": {}, "postgres": {"database": "postgres"}, "temporal": {"server": "temporal"}}[request.param]
    return open_site(folder, language, **{role: request.getfixturevalue(name) for role, name in servers.items()})


@pytest.fixture(params=["sqlite", "postgres", "temporal"])
def site(request, language, tmp_path):
    yield from open_store(request, tmp_path, language)


@pytest.fixture(params=["sqlite", "postgres", "temporal"])
def store(request, tmp_path):
    """Like `site`, for tests that do not depend on the worker's language."""
    yield from open_store(request, tmp_path, "python")


@pytest.fixture(params=["sqlite", "postgres"])
def local(request, language, tmp_path):
    yield from open_store(request, tmp_path, language)


@pytest.fixture
def embedded(tmp_path):
    """A Python worker on SQLite, for tests that do not depend on the worker's language."""
    yield from open_site(tmp_path, "python")


@pytest.fixture
def remote(language, tmp_path, temporal):
    yield from open_site(tmp_path, language, temporal)


@pytest.fixture
def remote_alone(language, tmp_path):
    """A site with its own Temporal server, which the test may kill."""
    server = Temporal(tmp_path)
    yield from open_site(tmp_path, language, server)
    server.stop()


@pytest.fixture
def tls_front(tmp_path):
    fronts = []

    def tls_front(port):
        fronts.append(front := TlsFront(port, tmp_path))
        return front.address, lambda: front.heard

    yield tls_front
    for front in fronts:
        front.close()
