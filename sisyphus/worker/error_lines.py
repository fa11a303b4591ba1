"""Finds, in what a failed process wrote last, the line that says why."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sisyphus.base.notices import printable

_LONGEST = 300
_MOST_AFTER_A_TRACEBACK = 60  # lines of ordinary output. With more, the process has survived it
_MOST_AFTER_AN_ERROR = 10
_HEADER = "Traceback (most recent call last):"
_PREFIX = re.compile(r"^(?:\[(?:rank|default)\d+\]: ?)+|^ {2}[|+] ")  # torch's, torchrun's, and an exception group's
_EXCEPTION = re.compile(r"[A-Za-z_][\w.<>]*(:( .*)?)?")
_OF_A_LAUNCHER = re.compile(r"[\w.]*(ChildFailedError|CalledProcessError)\b")
_ERROR = re.compile(
    r"(error|exception)\b|\b(fatal|panic(ked)?|fail(ed|ure)|cannot|can't|could not|unable to|not found|no such|denied"
    r"|invalid|unbound variable|no space left|out of memory|segmentation fault)\b|what\(\):",
    re.IGNORECASE,
)
_NOISE = re.compile(
    r"\[W\d* |W\d{4} |\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\] (?!ERROR|CRITICAL)"  # glog's warnings, and our own notes
    r"|\s*(frame )?#\d+\b|Exception raised from |C\+\+ CapturedTraceback|Extension modules: "
    r"|\s+warnings\.warn\(|.*(Warning: |WARNING\b|\d%\||(it/s|s/it)[],])|\W*$"
)


class _Raised(NamedTuple):
    is_own: bool  # not a thread's, nor a launcher's report of its child
    line_number: int
    text: str


def with_cause(ending: str, output: str, trust_last_line: bool) -> str:
    """Adds to the words for a process's end what its `output` says. The last line may be all that there is."""
    # A carriage return ends a line too: a traceback often begins behind a progress bar.
    lines = [_PREFIX.sub("", printable(line[: 10 * _LONGEST])).rstrip() for line in output.splitlines()]
    lines = [line for line in lines if _HEADER in line or not _NOISE.match(line)]
    raised = list(_exceptions(lines))
    if raised and sum(not line[0].isspace() for line in lines[raised[-1].line_number :]) <= _MOST_AFTER_A_TRACEBACK:
        return f"{ending}: {max(raised).text}"
    lines = lines[: next((n for n, line in enumerate(lines) if line.startswith("Exception ignored")), None)]
    if errors := [line for line in lines[-_MOST_AFTER_AN_ERROR:] if _ERROR.search(line)]:
        return f"{ending}: {headline(errors[-1:])}"
    return f"{ending}. Its last line: {headline(lines[-1:])}" if lines and trust_last_line else ending


def headline(lines: Sequence[str]) -> str:
    """Of a message. A first line that ends with a colon only announces the next."""
    first, *rest = [line.strip() for line in lines if line.strip()] or [""]
    text = f"{first} {rest[0]}" if first.endswith(":") and rest else first
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."


def _exceptions(lines: list[str]) -> Iterator[_Raised]:
    introduction: str | None = None  # the line before the traceback that is being read
    for index, line in enumerate(lines):
        if line.endswith(_HEADER):
            introduction = lines[index - 1] if index else ""
        elif introduction is not None and _EXCEPTION.fullmatch(line):
            if "Exception ignored" not in introduction:
                is_own = "Exception in thread" not in introduction and not _OF_A_LAUNCHER.match(line)
                yield _Raised(is_own, index, headline(lines[index : index + 2]))
            introduction = None
