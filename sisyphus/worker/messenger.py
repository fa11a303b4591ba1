"""A worker's part in notifications. It leaves its events in the mailboxes, and sends them if no manager will."""

import contextlib
import os
import shlex
import subprocess
from collections.abc import Iterator

from sisyphus import global_settings as gs
from sisyphus.attempts.claims import ClaimedAttempt
from sisyphus.attempts.policy import decide
from sisyphus.base import filesystem
from sisyphus.base.errors import UserError
from sisyphus.base.notices import note
from sisyphus.notifications import events, wishes
from sisyphus.notifications.receivers import Receiver, await_senders, receivers_of
from sisyphus.store.records import Step
from sisyphus.store.task_files import TaskFiles

_LONGEST_GATHERING_S = 3  # an allocation waits for it
_ALIAS = "ALIAS: "


class Messenger:
    def __init__(self, files: TaskFiles, claimed: ClaimedAttempt) -> None:
        self._files, self._claimed = files, claimed
        self._receivers: list[Receiver] = []
        self._senders: list[subprocess.Popen[bytes]] = []

    def pids(self) -> set[int]:
        self._senders = [sender for sender in self._senders if sender.poll() is None]
        return {sender.pid for sender in self._senders}

    def tell(self) -> None:
        """Of what is on record by now."""
        with self._harmless():
            wished = wishes.from_settings()
            history = self._files.history()
            decision = decide(self._claimed.spec.policy, history)
            has_failed = history.open_attempt is None and decision.step is Step.FAIL
            failure, since = decision.why if has_failed else None, self._claimed.claim.time
            if found := list(events.ends_of(self._files, history, failure, wished.kinds, since)):
                self._receivers = self._receivers or receivers_of(wished)
                for receiver in self._receivers:
                    self._hand_to(receiver, found, min(wished.delay_s, _LONGEST_GATHERING_S))

    def _hand_to(self, receiver: Receiver, found: list[events.Event], gather_s: float) -> None:
        known = receiver.mailbox.keys()
        new = [event for event in found if event.key not in known]
        for event in new:
            receiver.put(self._described(event))
        if new and not receiver.mailbox.is_attended():
            receiver.start_sending(gather_s)
            self._senders += filter(None, [receiver.sender])

    def finish(self) -> None:
        """The end of an allocation ends its senders too."""
        with self._harmless():
            for remark in await_senders(self._receivers):
                note(self._files.log, remark)

    def _described(self, event: events.Event) -> events.Event:
        """A worker knows no config, so its commands name the job by its folder."""
        folder = self._files.job_folder
        info = filesystem.tail(f"{folder}/{gs.JOB_INFO}", 0).splitlines()
        name = next((line.removeprefix(_ALIAS) for line in info if line.startswith(_ALIAS)), os.path.basename(folder))
        verbs = ("logs", "retry") if event.kind == wishes.FAILED else ("logs",)
        return events.described(event, name, [shlex.join(["sis", verb, os.path.relpath(folder)]) for verb in verbs])

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UserError) as error:
            note(self._files.log, f"This worker sends no notification: {error}")
