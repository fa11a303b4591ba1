"""A process that delivers to one receiver, with Apprise. It reads its order, and prints what went wrong.

So the URL is in no argument list, what Apprise logs goes nowhere, and a receiver that hangs holds up nobody.
"""

import json
import logging
import re
import signal
import sys
import time
from typing import Any

from sisyphus.notifications.mailbox import LONGEST_TURN_S, Mailbox
from sisyphus.notifications.messages import Message, message_of
from sisyphus.notifications.wishes import DONE, FAILED

_ANSWER_TIMEOUT_S = 30  # to give up on a slow receiver would send it the message again
_KEPT_S = 7 * 24 * 3600
_PAUSE_S = 0.2
_SPARE_CHARACTERS = 100
_TYPES = {FAILED: "failure", DONE: "success"}
# Apprise passes plain text to these as it is, but they draw it as Markdown, with links and mentions.
_DRAW_MARKDOWN = ("Mattermost", "Discord", "Guilded", "Rocket.Chat", "Zulip", "Google Chat")


class Undelivered(Exception):
    """Its text holds nothing of the URL."""


class _Statuses(logging.Handler):
    """Of all that Apprise logs, only an HTTP status is sure to be no secret."""

    last = ""

    def emit(self, record: logging.LogRecord) -> None:
        if match := re.search(r"error=([1-5]\d\d)\b", record.getMessage()):
            self.last = match[1]


def main() -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(LONGEST_TURN_S)
    order = json.load(sys.stdin)
    try:
        if "folder" in order:
            _send_due(order["url"], Mailbox(order["folder"]), order["setup"], order["gather_s"])
        elif "message" in order:
            deliver(order["url"], Message(*order["message"]))
        else:
            _service(order["url"])
    except Undelivered as error:
        print(error)
    except Exception as error:
        print(f"sending ended with {type(error).__name__}")
    else:
        print()


def _send_due(url: str, mailbox: Mailbox, setup: str, gather_s: float) -> None:
    while (turn := mailbox.take_turn()) is None:
        if not mailbox.due_keys():
            return
        time.sleep(_PAUSE_S)
    signal.alarm(LONGEST_TURN_S)
    try:
        time.sleep(gather_s if mailbox.due_keys() else 0)
        events = mailbox.due()
        if fresh := [event for event in events if time.time() - event.time < _KEPT_S]:
            deliver(url, message_of(fresh, setup))
        mailbox.mark_sent(events)
    finally:
        mailbox.end_turn(turn)


def _service(url: str) -> Any:
    import apprise

    service = apprise.Apprise.instantiate(url)
    if service is None:
        raise Undelivered("Apprise does not understand it")
    return service


def deliver(url: str, message: Message) -> None:
    import apprise

    service, statuses = _service(url), _Statuses()
    service.socket_read_timeout = max(service.socket_read_timeout, _ANSWER_TIMEOUT_S)
    body = message.body[: max(service.body_maxlen - len(message.title) - _SPARE_CHARACTERS, _SPARE_CHARACTERS)]
    body_format = apprise.NotifyFormat.TEXT
    if str(service.service_name) in _DRAW_MARKDOWN:
        body = "```\n{}\n```".format(re.sub("`{2,}", "`", body))
        body_format = service.resolve_format(body_format)  # so that Apprise does not escape the fence
    logging.getLogger("apprise").addHandler(statuses)
    kind = apprise.NotifyType(_TYPES.get(message.kind, "warning"))
    if not apprise.Apprise(service).notify(body, message.title, kind, body_format=body_format):
        fault = f"answered with HTTP status {statuses.last}" if statuses.last else "cannot be reached, or has refused"
        raise Undelivered(f"the receiver ({service.service_name}) {fault}")
