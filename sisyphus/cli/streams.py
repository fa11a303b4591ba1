"""Stdout and stderr when they are closed, full, or a pipe that nobody reads any more."""

import contextlib
import errno
import io
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from sisyphus.base import notices
from sisyphus.base.errors import UserError


class AnswerLost(UserError):
    """The fault of no line of code, so it is shown without a traceback."""


class _Outlet(io.FileIO):
    """Drops what cannot be written, unless that is the command's answer: a lost log line must not end a manager."""

    def __init__(self, descriptor: int, name: str, is_closed: bool, is_answer: bool) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self.name = name
        self.is_answer = is_answer
        self._is_closed = is_closed

    def write(self, data: Any) -> int:
        try:
            if self._is_closed:
                raise OSError(errno.EBADF, "It is closed")
            return super().write(data)
        except OSError as error:
            if self.is_answer and isinstance(error, BrokenPipeError):
                raise  # as with `| head`, which needs no comment
            fault = f"Stdout cannot be written: {error.strerror}. What was to be printed there is lost"
            if self.is_answer:
                raise AnswerLost(f"{fault}. Send it to a terminal, or to a file on a disk with room.") from None
            if self.name == "<stdout>" and notices.is_new("stdout is lost"):
                logging.warning("%s, but the work goes on.", fault)
            return len(data)


def fill_closed() -> None:
    """Or the next file to be opened would get the number of a standard stream, and with it all that is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def guard() -> None:
    """From now on, trouble with stderr is passed over, and trouble with stdout is an error with a message."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError):
            stream.flush()
    if sys.stdout is sys.__stdout__:  # or the settings have their own idea
        sys.stdout = answer_stream(1)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _text(_Outlet(2, "<stderr>", sys.__stderr__ is None, is_answer=False), sys.__stderr__)


def unguard() -> None:
    """For a worker, whose task expects Python's own streams. One that was closed leads to /dev/null."""
    if _outlet_of(sys.stdout) is not None:
        sys.stdout = sys.__stdout__ or open(1, "w", closefd=False)
    if _outlet_of(sys.stderr) is not None:
        sys.stderr = sys.__stderr__ or open(2, "w", closefd=False)


def answer_stream(descriptor: int) -> TextIO:
    """For stdout, or a copy of it. Closing the stream leaves the descriptor open."""
    return _text(_Outlet(descriptor, "<stdout>", sys.__stdout__ is None, is_answer=True), sys.__stdout__)


def _text(outlet: _Outlet, like: io.TextIOWrapper | None) -> TextIO:
    if like is None:
        return io.TextIOWrapper(io.BufferedWriter(outlet), "utf-8", "backslashreplace")
    is_prompt = like.line_buffering or like.write_through
    buffer: Any = outlet if like.write_through else io.BufferedWriter(outlet)
    return io.TextIOWrapper(
        buffer, like.encoding, like.errors, line_buffering=is_prompt, write_through=like.write_through
    )


def make_dispensable(stream: TextIO) -> None:
    """What cannot be written to it is dropped from now on."""
    if (outlet := _outlet_of(stream)) is not None:
        outlet.is_answer = False


def _outlet_of(stream: TextIO) -> _Outlet | None:
    buffer = getattr(stream, "buffer", None)
    raw = getattr(buffer, "raw", buffer)
    return raw if isinstance(raw, _Outlet) else None


def abandon(stream: TextIO) -> None:
    """At the end. If it fails, that has been said."""
    notices.is_new("stdout is lost")
    make_dispensable(stream)
    try:
        stream.flush()
    except OSError:  # Python's own stream would fail once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def stdout_for_the_answer_alone() -> Iterator[TextIO]:
    """Meanwhile, whatever else prints, such as a config or its child process, goes to stderr."""
    sys.stdout.flush()
    descriptor, usual = os.dup(1), sys.stdout
    answer = answer_stream(descriptor)
    assert isinstance(answer, io.TextIOWrapper)
    answer.reconfigure(errors="backslashreplace", newline="")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    try:
        yield answer
    finally:
        abandon(answer)
        sys.stdout = usual
        os.dup2(descriptor, 1)
        os.close(descriptor)
