"""Checks the NOTIFY settings, and sends a test."""

from collections.abc import Iterator

from sisyphus import global_settings as gs
from sisyphus.backend.values import Finding, error, ok
from sisyphus.base.errors import UserError
from sisyphus.base.process import host_name
from sisyphus.notifications import wishes
from sisyphus.notifications.messages import Message
from sisyphus.notifications.receivers import receivers_of, try_out


def check_receivers(send: bool) -> Iterator[Finding]:
    try:
        wished = wishes.from_settings()
    except UserError as problem:
        yield error(str(problem), "")
        return
    if send and not wished.urls:
        yield error("NOTIFY is empty, so there is nobody to send a test to.", "Add to settings.py: NOTIFY = [URL]")
    body = f"This is a test from {host_name()}:{gs.BASE_DIR}. You will hear of: {', '.join(wished.kinds) or 'nothing'}."
    receivers = receivers_of(wished)
    faults = try_out(receivers, Message("Uphill: a test", body, wishes.DONE) if send else None)
    for receiver, fault in zip(receivers, faults, strict=True):
        if fault:
            yield error(f"{receiver.name}: {fault}.", "Check its URL against Apprise's list, and the way to its host.")
        else:
            yield ok(f"{receiver.name} has taken a test." if send else f"{receiver.name} is valid. --notify tests it.")
