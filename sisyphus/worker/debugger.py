"""Calls a task's method under pdb, for `tk.debug`."""

import os
import sys
from collections.abc import Callable
from typing import Any

VARIABLE = "UPHILL_DEBUG"
AT_START, ON_ERROR = "start", "error"


class Quit(BaseException):
    pass


def caller() -> Callable[..., Any]:
    """What calls the method with its arguments. Ask before the environment is cleaned."""
    when = os.environ.pop(VARIABLE, None)

    def call(method: Callable[..., Any], *args: Any) -> None:
        if when is None:
            method(*args)
        else:
            _debug(method, args, stop_at_start=when == AT_START)

    return call


def _debug(method: Callable[..., Any], args: tuple[Any, ...], stop_at_start: bool) -> None:
    import bdb
    import pdb
    import traceback

    has_quit = False

    class Debugger(pdb.Pdb):
        def set_quit(self) -> None:
            nonlocal has_quit
            has_quit = True
            super().set_quit()

    try:
        Debugger().runcall(method, *args) if stop_at_start else method(*args)
    except bdb.BdbQuit:
        has_quit = True
    except Exception as error:
        print("".join(traceback.format_exception_only(error)), end="", file=sys.stderr)
        pdb.post_mortem(error.__traceback__)
        raise
    if has_quit:  # runcall returns as if all had gone well, and the task would count as finished
        raise Quit
