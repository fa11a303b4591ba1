"""Calls the hooks of jobs and paths ahead of their time. Only for a process that does nothing afterwards."""

import logging
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from sisyphus.base import notices
from sisyphus.index.recorder import Recorder

_Result = TypeVar("_Result")

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_EFFECTS = {
    *(f"os.{name}" for name in ("mkdir", "remove", "rename", "rmdir", "link", "symlink", "truncate", "utime")),
    *(f"os.{name}" for name in ("chmod", "chown", "kill", "killpg", "exec", "fork", "posix_spawn", "system")),
    *("subprocess.Popen", "socket.connect", "socket.sendto", "socket.bind", "sqlite3.connect", "builtins.input"),
}


class NoAnswer(Exception):
    """The text completes "a hook"."""


class _Stopped(BaseException):
    """No hook takes it for an error that it can handle."""


class Rehearsal:
    """What a hook reads joins the dependencies of the load. It is stopped before it changes anything."""

    def __init__(self, recorder: Recorder) -> None:
        self.notices: list[tuple[str, str, str]] = []  # of the last call, as `notices.warn` takes them
        self._recorder = recorder
        self._is_on = False
        self._fault: str | None = None
        sys.dont_write_bytecode = True
        sys.addaudithook(self._audit)
        for module, name in ((time, "sleep"), (os, "mkfifo"), (os, "mknod")):  # no audit event tells of these
            setattr(module, name, self._stopping(getattr(module, name)))

    def answer(self, hook: Callable[[], _Result]) -> _Result:
        """Raises NoAnswer unless it would be the same for as long as the dependencies are."""
        recorder = self._recorder
        recorder.clock_readers.clear()
        known, self._fault, self._is_on = len(recorder.warnings), None, True
        try:
            with notices.collected() as self.notices:
                result = hook()
        except (Exception, SystemExit, _Stopped) as error:
            self._fault = self._fault or f"raised {error!r}"
        finally:
            self._is_on = False
        self.notices += [(text, text, "") for _, text in recorder.warnings[known:]]
        del recorder.warnings[known:]
        fault, recorder.obstacle = self._fault or recorder.obstacle, None
        if fault is not None or recorder.clock_readers:
            raise NoAnswer(fault or "looks at the clock")
        return result

    def warnings(self) -> list[tuple[int, str]]:
        """The last call's notices, as they would have been logged."""
        firsts = {(kind, where): message for kind, message, where in reversed(self.notices)}
        lines = (f"{where}: {message}" if where else message for (_, where), message in reversed(firsts.items()))
        return [(logging.WARNING, line) for line in lines]

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if (event in _EFFECTS or (event == "open" and args[2] & _WRITING)) and self._is_on:
            self._stop(event)

    def _stop(self, event: str) -> NoReturn:
        self._fault = f"would have an effect ({event})"
        raise _Stopped

    def _stopping(self, function: Callable[..., _Result]) -> Callable[..., _Result]:
        def stopping(*args: Any, **kwargs: Any) -> _Result:
            return self._stop(function.__name__) if self._is_on else function(*args, **kwargs)

        return stopping
