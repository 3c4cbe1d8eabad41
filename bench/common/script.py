"""The bodies that one caller sends, no two of which are alike. gateways/requests.lua follows a script for wrk."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

MARK = "@NUMBER@"


@dataclass(frozen=True)
class Script:
    """A body is `start`, the turns so far, and `end`.

    Each call adds a turn, with a new number in place of `MARK`. After the last turn, the first comes again.
    """

    start: str
    turns: list[str]
    end: str

    @staticmethod
    def of(body: str) -> Script:
        """The same body on each call, but for the number at its first mark."""
        start, end = body.split(MARK, 1)
        return Script(start, [MARK], end)

    def bodies(self) -> Iterator[bytes]:
        numbers, end = itertools.count(1), self.end.encode()
        while True:
            history = self.start.encode()
            for turn in self.turns:
                history += turn.replace(MARK, str(next(numbers))).encode()
                yield history + end

    def line(self) -> str:
        """As requests.lua reads it. JSON without indentation has no tab or line break."""
        return "\t".join([self.start, self.end, *self.turns])
