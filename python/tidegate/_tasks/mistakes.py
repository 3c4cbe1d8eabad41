"""Distinguishes programming errors from deliberate failures, and formats both."""

from __future__ import annotations

import asyncio
import dis
import sysconfig
import traceback
from pathlib import Path
from types import TracebackType

from .._errors import InvalidInputError, StepFailed, TidegateError
from .._retry_class import BUGS, with_causes

_PACKAGE_DIR = str(Path(__file__).parent.parent) + "/"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_RAISE_OPCODES = (dis.opmap["RAISE_VARARGS"], dis.opmap["RERAISE"])

# These errors count as bugs even if the code catches them or raises them explicitly.
_ALWAYS_BUGS = (*BUGS, AttributeError, InvalidInputError)
_PROGRAMMING_ERRORS = (*_ALWAYS_BUGS, TypeError, LookupError, ArithmeticError, AssertionError)


def _is_third_party(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


def _is_stdlib(file: str) -> bool:
    return file.startswith((_STANDARD_LIBRARY, "<frozen ")) and not _is_third_party(file)


def is_user_code(file: str) -> bool:
    return not (file.startswith(_PACKAGE_DIR) or _is_third_party(file) or _is_stdlib(file))


def is_always_bug(error: BaseException | None) -> bool:
    return isinstance(error, _ALWAYS_BUGS)


def is_from_library(error: BaseException) -> bool:
    """Whether a library raised the error, or an adapter raised it again from a step's record."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(files) and not is_user_code(files[-1]) and not isinstance(error, InvalidInputError)


def is_programming_error(error: BaseException) -> bool:
    members = getattr(error, "exceptions", None)
    if isinstance(members, tuple):
        return any(map(is_programming_error, members))
    return isinstance(error, _PROGRAMMING_ERRORS)


def is_deliberate_failure(error: BaseException) -> bool:
    """Whether a task's code failed on purpose: a call failed or timed out, or the code ran a `raise` statement.

    An error that Python itself raises, such as the `ValueError` from `int("x")`, is a bug.
    """
    members = getattr(error, "exceptions", None)
    if isinstance(members, tuple):
        return all(map(is_deliberate_failure, members))
    if any(map(is_always_bug, (*with_causes(error), error.__context__))):
        return False
    if isinstance(error, TidegateError | TimeoutError | asyncio.TimeoutError):
        return not is_programming_error(error)
    origin = error.__traceback__
    while origin and origin.tb_next:
        origin = origin.tb_next
    if origin is None or isinstance(error, asyncio.CancelledError):
        return False
    code, library = origin.tb_frame.f_code, origin.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    if code.co_code[origin.tb_lasti] not in _RAISE_OPCODES or _is_stdlib(code.co_filename) or library == "pydantic":
        return False
    # A custom exception class counts as deliberate, whatever it derives from.
    return type(error).__module__ != "builtins" or not is_programming_error(error)


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


def describe(error: BaseException) -> str:
    """Formats the error. If it passed through the user's code, adds the innermost such file and line."""
    if isinstance(error, StepFailed):
        return _printable(str(error) if error.step is None else f"the step {error.step!r} failed: {error}")
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    frames = [(file, line) for file, line in frames if not file.startswith(_PACKAGE_DIR) and not _is_stdlib(file)]
    user_frames = [(file, line) for file, line in frames if not _is_third_party(file)] or frames
    location = "".join(f" ({Path(file).name}:{line})" for file, line in user_frames[-1:])
    if isinstance(error, TidegateError):
        return _printable(f"{error}{location if isinstance(error, InvalidInputError) else ''}")
    return _printable(f"{type(error).__name__}: {error}".removesuffix(": ") + location)


def format_traceback(error: BaseException) -> str:
    first: TracebackType | None = error.__traceback__
    while first and first.tb_frame.f_code.co_filename.startswith(_PACKAGE_DIR):
        first = first.tb_next
    return _printable("".join(traceback.format_exception(type(error), error, first)).rstrip())
