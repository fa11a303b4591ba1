"""Questions to the user, commands for them to paste, and the cells of tables."""

import functools
import os
import shlex
import sys
from collections.abc import Sequence
from typing import TextIO

from sisyphus.base.notices import printable
from sisyphus.job import Job, created_jobs
from sisyphus.loader import loading
from sisyphus.model.config_names import is_config

_LONG_FORMS = {"yes": "y", "no": "n", "never": "n"}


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


def cell_text(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else " ".join(printable(str(value)).split())


def sis_command(*words: str | Job, configs: Sequence[str] | None = None) -> str:
    """To paste into a shell. By default it names the configs that this process was given."""
    configs = loading.named if configs is None else configs
    typed = [_short_id(word) if isinstance(word, Job) else word for word in words]
    if all(map(_is_config, configs)):
        return shlex.join(["sis", *typed, *configs])
    # A function that is made at run time would be taken for a job.
    return shlex.join(["sis", *(word for name in configs for word in ("--config", name)), *typed])


_is_config = functools.cache(is_config)


def _short_id(job: Job) -> str:
    """Classes of one name in two modules give ids with the same end."""
    end = job._sis_id().rpartition("/")[2]
    return end if sum(job_id.endswith(f"/{end}") for job_id in list(created_jobs)) == 1 else job._sis_id()
