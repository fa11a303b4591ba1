"""The manager's side of the fork server, which starts workers on this machine."""

import contextlib
import os
import socket
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base.descendants import terminate_worker
from sisyphus.base.errors import UserError
from sisyphus.base.invocation import default_command
from sisyphus.base.ipc import Channel, Message
from sisyphus.base.process import ProcessId, environment_changes

_SERVERS_EXIT_S = 1


class WorkerCommand(NamedTuple):
    argv: list[str]
    env: dict[str, str]  # on top of the manager's
    output: str
    ends_with_us: bool = False  # it is told to stop if this process dies


class Launcher:
    """Knows workers by the key given to `start`. One process may serve several keys, one after the other."""

    def __init__(self) -> None:
        self._command = default_command()
        self._server: subprocess.Popen[bytes] | None = None
        self._channel: Channel | None = None
        self._processes: dict[int, ProcessId | None] = {}  # None until the server has answered
        self._unwatched: dict[int, int | None] = {}  # no server will report their end. With the output of each
        self._ended: list[tuple[int, int | None]] = []
        self._has_answered = False
        self._server_env = dict(os.environ)

    def prepare(self) -> Channel:
        if self._channel is None:
            ours, theirs = socket.socketpair()
            self._server = subprocess.Popen(
                [*self._command, gs.CMD_WORKER, "--fork-server", str(theirs.fileno())],
                cwd=gs.BASE_DIR,
                env=self._server_env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            theirs.close()
            self._channel = Channel(ours)
        return self._channel

    def start(self, commands: Mapping[int, WorkerCommand], descriptors: Sequence[int] = ()) -> None:
        """In one message, so that a manager's death cannot start only some nodes of a task.

        The workers keep `descriptors` open for as long as they live.
        """
        message: Message = {"workers": [self._describe(key, command) for key, command in commands.items()]}
        message["descriptors"] = len(descriptors)
        try:
            self.prepare().send_while_listening(message, descriptors)
        except ConnectionError:
            self._read()
            self.prepare().send_while_listening(message, descriptors)
        self._processes |= dict.fromkeys(commands)

    def _describe(self, key: int, command: WorkerCommand) -> Message:
        prefix = [*self._command, gs.CMD_WORKER]
        can_fork = command.argv[: len(prefix)] == prefix
        return {
            "key": key,
            "argv": command.argv,
            "arguments": command.argv[len(prefix) :] if can_fork else None,
            "env": environment_changes(self._server_env, os.environ | command.env),
            "cwd": gs.BASE_DIR,
            "output": command.output,
            "ends_with_us": command.ends_with_us,
        }

    def watch(self, key: int, pid: int) -> None:
        """A worker that another manager has started, until it has ended or its output tells of another task."""
        self._processes[key] = self._unwatched[key] = None
        with contextlib.suppress(OSError):  # it has just ended
            process = self._processes[key] = ProcessId.of(pid)
            self._unwatched[key] = process.output()

    def terminate(self, key: int) -> None:
        """Sends SIGTERM, which reaches no later task of the same process."""
        if key not in self._unwatched and self._channel is not None:
            with contextlib.suppress(ConnectionError):
                self._channel.send_while_listening({"terminate": key})
                return
            self._read()
        if key in self._unwatched and (process := self._if_at_work(key)) is not None:
            terminate_worker(process.pid)

    def _if_at_work(self, key: int) -> ProcessId | None:
        process, output = self._processes[key], self._unwatched[key]
        if process is None or not process.is_alive():
            return None
        return process if output is None or process.output() in (output, None) else None

    def process(self, key: int) -> ProcessId | None:
        while self._processes.get(key, ...) is None and key not in self._unwatched and self._channel is not None:
            self._read(block=True)
        return self._processes.get(key)

    def reports(self, key: int) -> bool:
        return key not in self._unwatched

    def sources(self) -> list[int]:
        return [] if self._channel is None else [self._channel.fileno()]

    def ended(self) -> list[tuple[int, int | None]]:
        """The workers that have ended since the last call, each with its exit status if that is known."""
        self._read()
        for key in list(self._unwatched):
            if self._if_at_work(key) is None:
                self._forget(key, None)
        ended, self._ended = self._ended, []
        return ended

    def close(self) -> None:
        """Workers that have a task live on, and end with it."""
        if self._channel is not None and self._server is not None:
            self._channel.close()
            if None not in self._processes.values():  # or it may be between two nodes of a task
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._server.wait(_SERVERS_EXIT_S if self._has_answered else 0)  # it ends the idle workers
                self._server.kill()
            self._server.wait()
        self._channel = self._server = None
        self._unwatched = dict.fromkeys(self._processes) | self._unwatched

    def _read(self, block: bool = False) -> None:
        if self._channel is None:
            return
        for message in self._channel.receive(block):
            self._has_answered = True
            if "started" in message:
                self._processes[message["key"]] = ProcessId(*message["started"])
            else:
                self._forget(message["key"], message["status"])
        if not self._channel.is_open:
            status = self._server.wait() if self._server is not None else 0
            self.close()
            if status > 0 and not self._has_answered:
                raise UserError(
                    f"No local worker can start: `{' '.join(self._command)}` exited with status {status}. "
                    "Its message is above. Repair the installation of Uphill for this Python."
                )

    def _forget(self, key: int, status: int | None) -> None:
        del self._processes[key]
        self._unwatched.pop(key, None)
        self._ended.append((key, status))
