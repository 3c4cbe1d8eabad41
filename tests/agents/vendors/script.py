"""The scripted model: it reads files, edits the last one and answers, deciding only from the history."""

import json
import re
from dataclasses import dataclass, field

TASK = "Read the notes, then change red to blue."
ANSWER = "The colour is blue now."
BEFORE, AFTER = "colour = red", "colour = blue"


class BrokenHistory(Exception):
    """The request is valid, but a real model could not have gone on from it."""


@dataclass
class Tool:
    name: str
    parameters: dict | None = None  # None for a freeform tool
    namespace: str | None = None


@dataclass
class History:
    """What the model needs of a request, in any dialect."""

    tools: list[Tool] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[str] = field(default_factory=list)  # the arguments of each call
    results: list[str] = field(default_factory=list)
    schema: dict | None = None

    @property
    def turn(self):
        """The number of the session's turn, from 0, or None for a side call such as a request for a title."""
        return len(self.calls) if self.tools and any(TASK in text for text in self.texts) else None


@dataclass
class Reply:
    text: str = ""
    tool: Tool | None = None
    arguments: dict | str = ""


class Script:
    def __init__(self, folder, reads=1):
        self.files = [folder / f"note-{number}.txt" for number in range(reads)]
        self.turns = reads + 2

    def write_files(self):
        for file in self.files:
            file.write_text(f"{BEFORE}\ncontent of {file.stem}\n" + "a line that pads the file\n" * 10)

    @property
    def edited(self):
        return self.files[-1].read_text().startswith(AFTER)

    def reply(self, history):
        turn = history.turn
        if turn is None:
            return Reply(json.dumps(example(history.schema)) if history.schema else "A side answer.")
        if len(history.results) != turn or turn >= self.turns:
            raise BrokenHistory(f"{turn} tool calls have {len(history.results)} results")
        for file, call in zip([*self.files, self.files[-1]], history.calls, strict=False):
            if file.name not in call:
                raise BrokenHistory(f"the call for {file.name} came back as {call[:300]}")
        for file, result in zip(self.files, history.results, strict=False):
            if f"content of {file.stem}" not in result:
                raise BrokenHistory(f"the content of {file.name} is not in its tool result: {result[:300]}")
        if turn < len(self.files):
            return call_first(history.tools, ways_to_read(str(self.files[turn])))
        if turn == len(self.files):
            return call_first(history.tools, ways_to_edit(str(self.files[-1])))
        return Reply(ANSWER)


def ways_to_read(path):
    command = {"cmd": f"cat {path}", "login": False}
    return {
        "Read": {"file_path": path},
        "read_file": {"file_path": path},
        "exec_command": command,
        "exec": f"text((await tools.exec_command({json.dumps(command)})).output);",
    }


def ways_to_edit(path):
    change = {"file_path": path, "old_string": BEFORE, "new_string": AFTER}
    patch = f"*** Begin Patch\n*** Update File: {path}\n@@\n-{BEFORE}\n+{AFTER}\n*** End Patch\n"
    return {
        "Edit": change,
        "edit_file": change,
        "replace": change | {"instruction": "Change the colour."},
        "apply_patch": patch,
        "exec": f"text(await tools.apply_patch({json.dumps(patch)}));",
    }


def call_first(tools, ways):
    for name, arguments in ways.items():
        # A translator may put a namespace before the name.
        for tool in (tool for tool in tools if re.fullmatch(rf"(.+[_.:-])?{name}", tool.name)):
            if isinstance(arguments, str) and tool.parameters is None:
                return Reply(tool=tool, arguments=arguments)
            named = {"input": arguments} if isinstance(arguments, str) else arguments
            if named.keys() <= (tool.parameters or {}).get("properties", {}).keys():
                return Reply(tool=tool, arguments=named)
    raise BrokenHistory(f"none of {list(ways)} is offered with its parameters: {[tool.name for tool in tools]}")


def example(schema):
    """A value that fits a JSON schema."""
    if "enum" in schema:
        return schema["enum"][0]
    kind = str(schema.get("type", "object")).lower()
    if kind == "object":
        return {name: example(inner) for name, inner in schema.get("properties", {}).items()}
    return {"array": [], "boolean": False, "integer": 90, "number": 90}.get(kind, "text")
