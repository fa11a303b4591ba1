"""Runs short commands on other hosts with ssh, pdsh or mpirun, and never waits for one."""

import contextlib
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base.errors import BadValue, UserError
from sisyphus.engines.hosts.pool import Host

PACKAGES = {"ssh": "openssh-client", "pdsh": "pdsh", "mpirun": "openmpi-bin"}

_MOST_AT_ONCE = 32
_MOST_PER_HOST = 4  # sshd starts to drop connections at ten that have not yet logged in
_PATIENCE_IN_TIMEOUTS = 8
_NO_CONNECTION = re.compile(
    r"(?<!plm:)\bssh: .*"  # Open MPI 5 begins harmless warnings of its own with plm:ssh:
    r"|.*Permission denied \(.*|Host key verification failed.*|Connection (closed|reset|timed out|to) .*"
)
_BAD_OPTION = re.compile(
    r".*(unknown option|option requires an|Bad port|Can't open user config|command-line:? line 0).*"
)
_SHOWN_CHARACTERS = 600


class RemoteCommand(NamedTuple):
    argv: list[str]
    env: dict[str, str]  # on top of the manager's


class Failure(NamedTuple):
    message: str
    was_reached: bool  # then the host, or the runner, is set up wrongly, and waiting is unlikely to help


class Runner:
    """Each host gets a process of its own, so that a failure names its host and spares the others."""

    def __init__(self, program: str, arguments: Sequence[str] | str) -> None:
        if program not in PACKAGES:
            raise BadValue(f"HostsEngine has no runner {program!r}. Choose from: {', '.join(PACKAGES)}.")
        self.program = program
        self._arguments = shlex.split(arguments) if isinstance(arguments, str) else list(map(str, arguments))

    def check(self) -> None:
        if shutil.which(self.program) is None:
            raise UserError(
                f"The runner {self.program} is not on this machine's PATH. Install it (on Debian and Ubuntu: "
                f"apt install {PACKAGES[self.program]}), or choose another of: {', '.join(PACKAGES)}."
            )

    def render(self, host: Host, argv: Sequence[str]) -> RemoteCommand:
        """The user's options come first, because ssh keeps the first value that it is given."""
        timeout_s = max(1, math.ceil(gs.WAIT_PERIOD_SSH_TIMEOUT))
        ssh = ["-o", "BatchMode=yes", "-o", f"ConnectTimeout={timeout_s}", *(["-l", host.user] if host.user else [])]
        if self.program == "ssh":
            return RemoteCommand(["ssh", *self._arguments, *ssh, "-T", "--", host.name, shlex.join(argv)], {})
        if self.program == "pdsh":
            env = {"PDSH_RCMD_TYPE": os.environ.get("PDSH_RCMD_TYPE", "ssh")}
            env |= _appended("PDSH_SSH_ARGS_APPEND", ssh[:4])
            target = f"{host.user}@{host.name}" if host.user else host.name
            remote = shlex.join(argv).replace("%", "%%")  # pdsh would expand %h, %u and %n
            return RemoteCommand(["pdsh", "-S", "-N", *self._arguments, "-w", target, remote], env)
        options = [*self._arguments, "--host", host.name, "-np", "1"]
        if not any(word.lstrip("-").startswith("bind-to") for word in self._arguments):
            options = ["--bind-to", "none", *options]
        # Open MPI 4 reads the first and 5 the second, where a user may still have set only the first.
        old, new = "OMPI_MCA_plm_rsh_args", "PRTE_MCA_plm_ssh_args"
        env = _appended(old, ssh) | _appended(new, ssh, default=os.environ.get(old, ""))
        return RemoteCommand(["mpirun", *options, *argv], env)


def _appended(variable: str, words: Sequence[str], default: str = "") -> dict[str, str]:
    return {variable: " ".join([os.environ.get(variable, default), *words]).strip()}


class _Request(NamedTuple):
    host: Host
    argv: Sequence[str]
    is_wanted: Callable[[], bool]
    on_end: Callable[[Failure | None], None]


class _Connection:
    def __init__(self, request: _Request, command: RemoteCommand) -> None:
        self.request = request
        self._program = command.argv[0]
        self._patience_s = _PATIENCE_IN_TIMEOUTS * max(1, gs.WAIT_PERIOD_SSH_TIMEOUT)
        self._began = time.monotonic()
        self._output = tempfile.TemporaryFile()  # unlike a pipe, it lets the command outlive the manager
        self.process = subprocess.Popen(
            command.argv,
            env=os.environ | command.env,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            start_new_session=True,
        )

    def has_ended(self) -> bool:
        if self.process.poll() is None and time.monotonic() > self._began + self._patience_s:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        return self.process.returncode is not None

    def failure(self) -> Failure | None:
        with self._output:
            self._output.seek(0)
            text = self._output.read().decode(errors="replace")
        status = self.process.returncode
        if status == 0:
            return None
        if status < 0:
            return Failure(f"{self._program} was ended after {time.monotonic() - self._began:.0f} s", False)
        if found := _NO_CONNECTION.search(text):
            return Failure(found[0].strip(), False)
        if found := _BAD_OPTION.search(text):
            return Failure(f"{self._program} refuses its options ({found[0].strip()}). Check runner_args", True)
        said = " ".join(re.sub(r"-{10,}", " ", text).split())[:_SHOWN_CHARACTERS]
        is_own_failure = status >= 254 and self._program != "mpirun"  # not that of the remote command
        return Failure(f"{self._program} exited with status {status}: {said}".removesuffix(": "), not is_own_failure)


class Connections:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._waiting: deque[_Request] = deque()
        self._open: list[_Connection] = []

    @property
    def has_backlog(self) -> bool:
        return bool(self._waiting)

    def run(
        self, host: Host, argv: Sequence[str], is_wanted: Callable[[], bool], on_end: Callable[[Failure | None], None]
    ) -> None:
        """Only `advance` opens the connection, and later calls `on_end`."""
        self._waiting.append(_Request(host, argv, is_wanted, on_end))

    def advance(self) -> None:
        for connection in [one for one in self._open if one.has_ended()]:
            self._open.remove(connection)
            connection.request.on_end(connection.failure())
        load = Counter(connection.request.host.name for connection in self._open)
        requests, self._waiting = self._waiting, deque()
        for request in filter(lambda request: request.is_wanted(), requests):
            if len(self._open) >= _MOST_AT_ONCE or load[request.host.name] >= _MOST_PER_HOST:
                self._waiting.append(request)
                continue
            load[request.host.name] += 1
            try:
                self._open.append(_Connection(request, self._runner.render(request.host, request.argv)))
            except OSError as error:
                request.on_end(Failure(f"{self._runner.program} could not be started: {error.strerror}", True))
