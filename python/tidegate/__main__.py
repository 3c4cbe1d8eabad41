"""The `tidegate` command."""

import signal
import sys

from . import _native


def _connect(address: str, namespace: str | None) -> _native.TemporalApi:
    from .temporal._client import connect_for_cli

    return connect_for_cli(address, namespace)


def main() -> None:
    # Restore the default signal handlers, as the command and its children would get them from a shell.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["tidegate", *sys.argv[1:]], _connect))


if __name__ == "__main__":
    main()
