"""What a process hears from others: messages, one JSON object a line, and signals."""

import array
import contextlib
import json
import os
import select
import signal
import socket
from collections.abc import Iterable, Sequence
from typing import Any

Message = dict[str, Any]

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_MOST_DESCRIPTORS = 253  # Linux's limit for one message
_ENCODER = json.JSONEncoder(default=str)


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._buffer = b""
        self._descriptors: list[int] = []
        self.is_open = True

    @classmethod
    def pair(cls) -> "tuple[Channel, Channel]":
        one, other = socket.socketpair()
        return cls(one), cls(other)

    @classmethod
    def inherited(cls, descriptor: int) -> "Channel":
        os.set_inheritable(descriptor, False)
        return cls(socket.socket(fileno=descriptor))

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: Message) -> None:
        self._connection.sendall(_encode(message))

    def send_while_listening(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        """For a side that sends many in a row: the other may read no more until its answers are taken.

        Those no longer make `fileno` readable, so call `receive` before waiting.
        """
        data = _encode(message)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
        while data:
            try:
                data, rights = data[self._connection.sendmsg([data], rights, socket.MSG_DONTWAIT) :], []
            except BlockingIOError:
                select.select([self._connection], [self._connection], [])
                self._fill(block=False)

    def receive(self, block: bool = False) -> list[Message]:
        """The messages that have arrived whole. With `block`, at least one unless the other side is gone."""
        self._fill(block)
        *lines, self._buffer = self._buffer.split(b"\n")
        return [json.loads(line) for line in lines]

    def take_descriptors(self, count: int) -> list[int]:
        """The oldest of those that came with messages."""
        taken, self._descriptors = self._descriptors[:count], self._descriptors[count:]
        return taken

    def _fill(self, block: bool) -> None:
        while self.is_open:
            waiting = block and b"\n" not in self._buffer
            try:
                room = socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS)
                data, rights, _, _ = self._connection.recvmsg(1 << 16, room, 0 if waiting else socket.MSG_DONTWAIT)
                self._descriptors += [number for _, _, numbers in rights for number in array.array("i", numbers)]
            except BlockingIOError:
                break
            except ConnectionError:
                data = b""
            self._buffer += data
            self.is_open = bool(data)

    def close(self) -> None:
        self.is_open = False
        self._connection.close()
        while self._descriptors:
            os.close(self._descriptors.pop())


def _encode(message: Message) -> bytes:
    return _ENCODER.encode(message).encode() + b"\n"


class Signals:
    """They only leave a note and wake the loop, which acts at a safe point."""

    def __init__(self, noted: Iterable[int] = ()) -> None:
        self.received: signal.Signals | None = None
        self.is_warned = False
        self._wakeups, self._waker = os.pipe()
        os.set_blocking(self._wakeups, False)
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        self._before: dict[int, Any] = {signal.SIGCHLD: signal.signal(signal.SIGCHLD, lambda *_: None)}
        for number in noted:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                self._before[number] = signal.signal(number, self._handle)

    def note_warning(self) -> None:
        """Schedulers send it to every process of a task, so it is one that harms none."""
        self._before[signal.SIGURG] = signal.signal(signal.SIGURG, lambda *_: setattr(self, "is_warned", True))

    def ignore(self, number: int) -> None:
        """With a handler, because children would inherit SIG_IGN."""
        self._before[number] = signal.signal(number, lambda *_: None)

    def _handle(self, number: int, frame: object) -> None:
        self.received = self.received or signal.Signals(number)

    def wait(self, timeout_s: float | None, sources: Iterable[int] = ()) -> list[int]:
        """Returns early when a signal arrives, a child ends or a source is readable. Those are in the result."""
        ready = select.select([self._wakeups, *sources], [], [], None if timeout_s is None else max(timeout_s, 0))[0]
        if self._wakeups in ready:
            with contextlib.suppress(BlockingIOError):
                os.read(self._wakeups, 4096)
        return ready

    def restore(self) -> None:
        """Also the first thing to do in a forked child."""
        signal.set_wakeup_fd(-1)
        for number, handler in self._before.items():
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else handler or signal.SIG_DFL)
        os.close(self._wakeups)
        os.close(self._waker)
