"""The receivers in NOTIFY, as a manager, a worker or the doctor deals with them."""

import contextlib
import json
import subprocess
import time
from collections.abc import Iterable
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.base.process import host_name
from sisyphus.base.settings_files import call_of_main
from sisyphus.notifications.events import Event
from sisyphus.notifications.mailbox import Mailbox, folder_for
from sisyphus.notifications.messages import Message
from sisyphus.notifications.wishes import Wishes

_EXIT_PATIENCE_S = 8


class Receiver:
    def __init__(self, index: int, urls: list[str]) -> None:
        self.name = f"NOTIFY[{index}]"
        self.sender: subprocess.Popen[bytes] | None = None  # until its result is taken
        self._url, self._secrets = urls[index], urls
        self.mailbox = Mailbox(folder_for(self._url))

    def put(self, event: Event) -> None:
        """A task may have printed its settings."""
        self.mailbox.put(event._replace(cause=self._hidden(event.cause), log_tail=[*map(self._hidden, event.log_tail)]))

    def _hidden(self, text: str) -> str:
        for url in self._secrets:
            text = text.replace(url, "...")
        return text

    def start_sending(self, gather_s: float = 0) -> None:
        self._start({"folder": self.mailbox.folder, "setup": f"{host_name()}:{gs.BASE_DIR}", "gather_s": gather_s})

    def start_trial(self, message: Message | None) -> None:
        """Without a message, only the URL's form is checked."""
        self._start({} if message is None else {"message": message})

    def _start(self, order: dict[str, Any]) -> None:
        """In a session of its own, so that it may outlast this process."""
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        command = call_of_main(f"{__package__}.sender")
        self.sender = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=nowhere, start_new_session=True)
        assert self.sender.stdin is not None
        with contextlib.suppress(BrokenPipeError), self.sender.stdin as stdin:
            stdin.write(json.dumps(order | {"url": self._url}).encode())

    def result(self, timeout_s: float | None = 0) -> str | None:
        """What went wrong, which is empty after a success. None unless a sender has ended since the last call."""
        if self.sender is None:
            return None
        try:
            self.sender.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return None
        assert self.sender.stdout is not None
        with self.sender.stdout as stdout:
            said, self.sender = stdout.read().decode(errors="replace"), None
        return said.splitlines()[-1] if said else "it gave no answer in time"


def receivers_of(wishes: Wishes) -> list[Receiver]:
    return [Receiver(index, wishes.urls) for index, url in enumerate(wishes.urls) if url not in wishes.urls[:index]]


def try_out(receivers: list[Receiver], message: Message | None = None) -> list[str]:
    """What is wrong with each."""
    for receiver in receivers:
        receiver.start_trial(message)
    return [receiver.result(timeout_s=None) or "" for receiver in receivers]


def await_senders(receivers: Iterable[Receiver]) -> list[str]:
    """Before an exit, and not for long. Returns what the user should know."""
    deadline, remarks = time.monotonic() + _EXIT_PATIENCE_S, []
    for receiver in receivers:
        if fault := receiver.result(max(0, deadline - time.monotonic())):
            remarks.append(f"Nothing was sent to {receiver.name}: {fault}. The next manager tries again.")
        elif receiver.sender is not None:
            remarks.append(f"{receiver.name} is slow to answer. If the message is lost, the next manager sends it.")
    return remarks
