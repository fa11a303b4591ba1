"""Puts events into words: one in full, or several as a digest. It is all plain text."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sisyphus.base.notices import counted, printable
from sisyphus.notifications.events import Event
from sisyphus.notifications.wishes import DONE, FAILED, KINDS, RESTARTED, STUCK

_WORDS = {FAILED: "failed", RESTARTED: "restarted", STUCK: "stuck", DONE: "all outputs done"}
_MOST_LISTED = 30
_LONGEST_NAME = 100


class Message(NamedTuple):
    title: str
    body: str
    kind: str  # of the gravest event


def message_of(events: Sequence[Event], setup: str) -> Message:
    """A job's events of one kind, such as those of an array's ids, count as one."""
    times = Counter((event.kind, event.name) for event in events)
    latest = {(event.kind, event.name): event for event in sorted(events, key=lambda event: event.time)}
    shown = sorted(latest.values(), key=lambda event: (KINDS.index(event.kind), event.name))
    lines = [line for event in shown[:_MOST_LISTED] for line in _lines(event, times[event.kind, event.name])]
    if len(shown) > _MOST_LISTED:
        lines += [f"And {len(shown) - _MOST_LISTED} more.", ""]
    lines.append(f"The setup is {setup}.")
    if logged := next((event for event in shown if event.log_tail), None):
        lines += ["", f"The end of {logged.log}:", *(f"  {line}" for line in logged.log_tail)]
    title = f"Uphill in {_plain(os.path.basename(setup))}: {_summary(shown)}"
    return Message(title, printable("\n".join(lines)), shown[0].kind)


def _lines(event: Event, times: int) -> Iterator[str]:
    subject = "All outputs are done" if event.kind == DONE else f"{event.name} {_WORDS[event.kind]}"
    yield f"{subject}{f' ({times} times), last' if times > 1 else ''}: {event.cause}"
    if event.blocks:
        yield f"  It {event.blocks}."
    yield from (f"  $ {command}" for command in event.commands)
    yield ""


def _summary(events: list[Event]) -> str:
    parts = []
    for kind, count in Counter(event.kind for event in events).items():
        name = next(event.name for event in events if event.kind == kind)
        subject = "" if kind == DONE else _plain(name) if count == 1 else counted(count, "job")
        parts.append(f"{subject} {_WORDS[kind]}".strip())
    return ", ".join(parts)


def _plain(name: str) -> str:
    """Each service reads a title in its own way, so a name in it keeps only what means nothing to any."""
    return re.sub(r"[^\w./=+-]+", " ", name)[-_LONGEST_NAME:].strip()
