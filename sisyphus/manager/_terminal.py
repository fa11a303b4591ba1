"""Questions to the user, and what may be written to a terminal."""

import os
import re
import shlex
import sys
from typing import TextIO

from sisyphus.loader import config_manager

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b\n]*\x07|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LONG_FORMS = {"yes": "y", "no": "n", "never": "n"}


def printable(text: str) -> str:
    """A log or a job's name must not be able to steer the user's terminal."""
    return _ESCAPES.sub("", text)


def ask(prompt: str) -> str | None:
    """The answer in lower case, with yes and no as one letter. None at the end of the input."""
    try:
        answer = input(prompt).strip().lower()
    except (EOFError, RuntimeError):  # the latter if stdin is closed
        print(flush=True)
        return None
    if not someone_is_typing():
        print(printable(answer), flush=True)  # as a terminal would, so that the next line is a line of its own
    return _LONG_FORMS.get(answer, answer)


def someone_is_typing() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and _is_in_foreground(sys.stdin.fileno())


def can_redraw(stream: TextIO) -> bool:
    capable = stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
    return capable and _is_in_foreground(stream.fileno())


def _is_in_foreground(terminal: int) -> bool:
    """After `sis manager &`, the terminal is the shell's: reading would stop us, and redrawing erase its prompt."""
    try:
        return os.tcgetpgrp(terminal) == os.getpgrp()
    except OSError:  # not our controlling terminal, so no shell shares it with us
        return True


def sis_command(*words: str) -> str:
    """To paste into a shell. It names the configs that this process was given."""
    return shlex.join(["sis", *words, *config_manager._loaded])
