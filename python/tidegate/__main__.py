"""The `tidegate` command."""

import signal
import sys

from . import _native


def main() -> None:
    # The command and its children get these as they would from a shell.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["tidegate", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
