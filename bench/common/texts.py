"""Kinds of text, and prompts made of them. All of it is drawn from fixed seeds, so runs stay comparable."""

from __future__ import annotations

import functools
import itertools
import json
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bench.common.harness import ROOT, compact

# Too long for a branch predictor to learn.
CORPUS_CHARACTERS = 400_000
ABROAD = "Zoë’s café — “naïve” über 20 €, привет, 你好世界 🙂\n"
Writer = Callable[[random.Random], str]


@functools.cache
def licence() -> list[str]:
    """Its words, in order. It supplies the English because it never changes."""
    return (ROOT / "LICENSE").read_text().split()


@functools.cache
def successors() -> dict[str, list[str]]:
    following = defaultdict(list)
    for word, successor in itertools.pairwise([*licence(), licence()[0]]):
        following[word].append(successor)
    return following


@functools.cache
def nouns() -> list[str]:
    return sorted(word for word in set(licence()) if re.fullmatch("[a-z]{4,}", word))


def phrase(draw: random.Random, words: int) -> str:
    """Each word follows the one before it somewhere in the licence."""
    chain = [draw.choice(licence())]
    while len(chain) < words:
        chain.append(draw.choice(successors()[chain[-1]]))
    return " ".join(chain)


def name(draw: random.Random) -> str:
    return "_".join(draw.choices(nouns(), k=draw.randint(1, 2)))


def fill(draw: random.Random, templates: tuple[str, ...]) -> str:
    """One of the templates, with a name for each `$n`, a number for each `$d` and a phrase for each `$p`."""
    blanks: dict[str, Callable[[], str]] = {
        "$n": lambda: name(draw),
        "$d": lambda: str(draw.randrange(10 ** draw.randint(1, 4))),
        "$p": lambda: phrase(draw, draw.randint(2, 9)).replace('"', ""),
    }
    return re.sub(r"\$[ndp]", lambda blank: blanks[blank[0]](), draw.choice(templates))


CODE = (
    'def $n($n: str, $n: int = $d) -> dict[str, float]:\n    """$p."""\n',
    "    for $n, $n in enumerate(self.$n[$d:]):\n        $n += $n * $d.0e-3\n",
    '    if $n not in ("$n", "$n"):\n        raise ValueError(f"$p: {$n!r}")\n',
    '    $n = re.findall(r\'(\\w+)="([^"]*)"\', $n.rstrip("\\r\\n"))\n',
    "    # $p\n",
    "    return {$n: $n($n) for $n in $n}\n\n\n",
    "pub fn $n(&mut self, $n: &[u8]) -> Result<Vec<u32>, Error> {\n    let $n = self.$n.get($d..)?;\n}\n\n",
    'func $n(ctx context.Context) error {\n\tif err != nil {\n\t\treturn fmt.Errorf("$p: %w", err)\n\t}\n}\n\n',
    "const $n = await $n.$n({ $n: '$n', $n: [$d, $d] });\n",
)
TERMINAL = (
    "\x1b[32mPASSED\x1b[0m tests\\$n\\test_$n.py::test_$n \x1b[2m[$d]\x1b[0m\r\n",
    '\x1b[1;31merror\x1b[0m: "$n" $p\r\n\t\x1b[34m-->\x1b[0m src\\$n.rs:$d\r\n',
    "C:\\Users\\$n\\AppData\\Local\\$n\\$n.dll\t$d\r\n",
)
RECORDS = (
    '{"id": $d, "$n": "$n", "tags": ["$n", "$n"], "path": "D:\\\\$n\\\\$n.txt"}',
    '{\n  "$n": {"$n": $d, "$n": null},\n  "message": "$p"\n}',
)


def prose(draw: random.Random) -> str:
    return " ".join(f"{phrase(draw, draw.randint(6, 30))}." for _ in range(draw.randint(1, 6))) + "\n\n"


def code(draw: random.Random) -> str:
    return fill(draw, CODE)


def tool_output(draw: random.Random) -> str:
    """A terminal's lines, or JSON, some of which is itself inside a JSON string."""
    record = fill(draw, RECORDS)
    return draw.choice([fill(draw, TERMINAL), fill(draw, TERMINAL), f"{record}\n", json.dumps({"body": record})])


# The letters, what stands between words, and what ends a sentence.
SCRIPTS = {
    "Cyrillic": (range(0x430, 0x450), " ", ". "),
    "Greek": (range(0x3B1, 0x3CA), " ", ". "),
    "Arabic": (range(0x627, 0x63B), " ", "، "),
    "Devanagari": (range(0x915, 0x94E), " ", "। "),
    "Hangul": (range(0xAC00, 0xB400), " ", ". "),
    "Han": (range(0x4E00, 0x5A00), "", "。"),
    "Hiragana": (range(0x3041, 0x3094), "", "。"),
}


def non_latin(draw: random.Random) -> str:
    """A paragraph of random words in one script, with a number or an emoji now and then."""
    letters, space, stop = draw.choice(list(SCRIPTS.values()))

    def word() -> str:
        if draw.random() < 0.03:
            return draw.choice([str(draw.randrange(3000)), chr(draw.randrange(0x1F600, 0x1F640))])
        return "".join(map(chr, draw.choices(letters, k=draw.randint(1, 9))))

    sentences = (space.join(word() for _ in range(draw.randint(3, 14))) for _ in range(draw.randint(1, 4)))
    return stop.join(sentences) + "\n"


def mixed(draw: random.Random) -> str:
    text = prose(draw) if draw.random() < 0.6 else "".join(code(draw) for _ in range(draw.randint(2, 8)))
    return text + ABROAD * (draw.random() < 0.2)


@functools.cache
def corpus(write: Writer) -> str:
    def pieces(draw: random.Random) -> Iterator[str]:
        length = 0
        while length < CORPUS_CHARACTERS:
            yield (piece := write(draw))
            length += len(piece)

    return "".join(pieces(random.Random(0)))


@dataclass(frozen=True)
class Kind:
    """With `ascii`, the JSON has a `\\u` escape for every other character, as `json.dumps` writes by default."""

    label: str
    write: Writer
    ascii: bool = False

    def dumps(self, body: object) -> str:
        return json.dumps(body) if self.ascii else compact(body)

    def excerpt(self, draw: random.Random, size: int) -> str:
        """Text that takes about `size` bytes as JSON."""
        start = draw.randrange(CORPUS_CHARACTERS - size)
        text = corpus(self.write)[start : start + size]
        return text[: max(1, size * size // len(self.dumps(text).encode()))]


MIXED = Kind("English and code", mixed)
KINDS = {
    "prose": Kind("English prose", prose),
    "code": Kind("source code", code),
    "escapes": Kind("tool output dense with escapes", tool_output),
    "utf8": Kind("non-Latin scripts", non_latin),
    "ascii": Kind("non-Latin scripts in `\\u` escapes", non_latin, ascii=True),
}


def messages(size: int, seed: int = 0, kind: Kind = MIXED) -> list[dict[str, str]]:
    """Turns that take about `size` bytes as JSON."""
    draw = random.Random(seed)
    turns: list[dict[str, str]] = []
    while size > 0:
        text = kind.excerpt(draw, min(draw.randint(1200, 3600), max(size, 40)))
        turns.append({"role": ("user", "assistant")[len(turns) % 2], "content": text})
        size -= len(kind.dumps(turns[-1]).encode())
    turns[-1]["role"] = "user"
    return turns
