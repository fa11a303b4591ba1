"""Messages between two related processes, one JSON object a line."""

import array
import json
import os
import select
import socket
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]

_MOST_DESCRIPTORS = 253  # Linux's limit for one message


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
    return json.dumps(message, default=str).encode() + b"\n"
