import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from conftest import BINARY
from helpers import free_port

from .blocks import find

# Examples use `await` outside a function, as a notebook does.
RUN_PYTHON = """
import ast, asyncio, sys, tidegate
scope = {"__name__": "__main__", "asyncio": asyncio, "tidegate": tidegate}
if started := eval(compile(sys.stdin.read(), "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), scope):
    asyncio.run(started)
"""

# Runs servers in the background and waits until they listen, as a reader would with a second terminal.
SHELL_PRELUDE = """
tidegate() {
  case $1 in
    serve) local address=$GATEWAY ;;
    sim) local address=$SIM ;;
    *) command tidegate "$@"; return ;;
  esac
  command tidegate "$@" --listen "$address" &
  until (: < "/dev/tcp/${address/://}") 2>/dev/null; do kill -0 $!; sleep 0.02; done
}
"""


class Reader:
    """Runs the examples as a reader would: in an empty folder, with the simulator as every provider."""

    def __init__(self, folder, sim):
        self.folder, self.shells = folder, []
        self.gateway, self.sim = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
        self.env = os.environ | {
            "PATH": os.pathsep.join([str(Path(BINARY).parent), str(Path(sys.executable).parent), os.environ["PATH"]]),
            "HOME": str(folder),
            "OPENAI_BASE_URL": sim.url + "/v1",
            # Keeps an example that uses a vendor's real address from leaving this machine.
            "HTTPS_PROXY": sim.url,
            "NO_PROXY": "127.0.0.1,localhost",
        }
        self.env |= {f"{name}_API_KEY": "test" for name in ("OPENAI", "AZURE_OPENAI", "ANTHROPIC", "GEMINI")}

    def use(self, gateway):
        self.gateway = gateway.url.removeprefix("http://")

    def here(self, text):
        return text.replace("127.0.0.1:8787", self.gateway).replace("127.0.0.1:8788", self.sim)

    def python(self, *parts):
        code = self.here("\n".join(map(textwrap.dedent, parts)))
        command = [sys.executable, "-c", RUN_PYTHON]
        done = subprocess.run(
            command, input=code, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def sh(self, script):
        # Output goes to files, since a server that the script leaves running would hold a pipe open.
        out, err = (self.folder / f"shell-{len(self.shells)}.{name}" for name in ("out", "err"))
        command = ["bash", "-euo", "pipefail", "-c", SHELL_PRELUDE + self.here(script)]
        env = self.env | {"GATEWAY": self.gateway, "SIM": self.sim}
        with out.open("w") as stdout, err.open("w") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            self.shells.append(subprocess.Popen(command, cwd=self.folder, env=env, start_new_session=True, **streams))
        assert self.shells[-1].wait(60) == 0, script + out.read_text() + err.read_text()
        return out.read_text()

    def leave(self):
        for shell in self.shells:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


@pytest.fixture
def reader(tmp_path, sim):
    reader = Reader(tmp_path, sim)
    yield reader
    reader.leave()


@pytest.fixture
def block(request):
    """The text of the code block that the test's `@runs` decorator selects."""
    return find(*request.function.runs).text
